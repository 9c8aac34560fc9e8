"""Unfiltered datasets, through a memory map."""

from __future__ import annotations

import math
import mmap
import weakref
from abc import abstractmethod

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, ranges, rows_first, spelled_out
from ndbatch.columns import Column, Dense, DenseSpec
from ndbatch.columns.protocol import gather_runs, overlapping
from ndbatch.sources.hdf5.chunks import contiguous_axes
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.protocol import Crop, Hints, Reshape, Source, Strided
from ndbatch.storage.bytes import MOST_MAPS, axes_of, grid_places, map_bytes, request_rows
from ndbatch.storage.layout import Piece, Tile, row_runs, tiles

_ROUTE = "HDF5 fast path: memory map"
CHUNKS_ROUTE = f"{_ROUTE} of unfiltered chunks"
# A map needs no descriptor, so even a file that is not held open keeps its own. Beyond `MOST_MAPS`
# such a file is mapped for each read.
_MAPPED: weakref.WeakSet[Source] = weakref.WeakSet()


class _Mapped(Source):
    """A dataset that lies unfiltered in `size` bytes of its file, from `offset` on."""

    def __init__(self, handle: Handle, axis: int, route: str, offset: int, size: int) -> None:
        dataset = handle.dataset
        spec = DenseSpec(rows_first(dataset.shape, axis), dataset.dtype)
        # The thread works out the next span's order, and gathers beside the loop's thread.
        hints = Hints(route, paged=True, stable=True, threads=1)
        chunk = rows_first(dataset.chunks, axis) if dataset.chunks else ()
        piece = Piece(spec, chunk[0] if chunk else None, sides=chunk[1:])
        super().__init__(spec, hints, reads=[handle], pieces=[piece])
        self._handle, self._axis, self._place = handle, axis, (offset, size)
        self._map: Array | None = None
        mapped = self._bytes()  # Not every file system can map.
        if handle.held_open or len(_MAPPED) < MOST_MAPS:
            self._map = mapped
            _MAPPED.add(self)

    def take_runs(self, starts: Rows, stops: Rows) -> Column:
        if len(self.spec.shape) > 1:
            return super().take_runs(starts, stops)
        return Dense(gather_runs(self._bytes(), *self._locate(starts, stops), self.spec.dtype))

    @abstractmethod
    def _locate(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        """Return where runs of a one-axis dataset lie in the map, and their numbers of values."""

    def _bytes(self) -> Array:
        # Bytes, because a dataset can start anywhere and np.take copies an unaligned array whole.
        if self._map is not None:
            self._handle.check()
            return self._map
        with self._handle.descriptor() as descriptor:
            return map_bytes(descriptor, *self._place)


class MappedDataset(_Mapped, Strided):
    """A contiguous dataset."""

    def __init__(self, handle: Handle, axis: int, offset: int) -> None:
        self._stored_shape = (*handle.dataset.shape, handle.dataset.dtype.itemsize)
        super().__init__(handle, axis, _ROUTE, offset, math.prod(self._stored_shape))
        self._axes = contiguous_axes(self._stored_shape, axis)

    def array(self) -> Array:
        stored = np.ndarray(self._stored_shape[:-1], self.spec.dtype, self._bytes())
        return np.moveaxis(stored, self._axis, 0) if self._axis else stored

    def take(self, rows: Rows) -> Dense:
        taken = self._bytes().reshape(self._stored_shape).take(rows, self._axis)
        taken = taken.view(self.spec.dtype)[..., 0]
        return Dense(np.moveaxis(taken, self._axis, 0) if self._axis else taken)

    def read_into(self, rows: RowList, out: Array) -> None:
        if self._axis:
            return super().read_into(rows, out)
        stored = self._bytes().reshape(self._stored_shape[0], -1)
        room = out.reshape(len(out), -1).view(np.uint8)
        stored.take(spelled_out(rows), 0, room, "clip")  # The default mode gathers into a copy.

    def request(self, starts: Rows, stops: Rows) -> int:
        return request_rows(self._handle.request, self._place[0], self._axes, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        rows = reshape(whole := self.array())
        offset = self._place[0] + rows.ctypes.data - whole.ctypes.data
        return request_rows(self._handle.request, offset, axes_of(rows), starts, stops)

    def _locate(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        return starts * self.spec.dtype.itemsize, stops - starts


class MappedChunks(_Mapped):
    """A dataset of unfiltered chunks that all exist, at `offsets`, which it takes over."""

    def __init__(self, handle: Handle, axis: int, offsets: Rows) -> None:
        dataset, low = handle.dataset, int(offsets.min())
        size = int(offsets.max()) + math.prod(dataset.chunks) * dataset.dtype.itemsize - low
        super().__init__(handle, axis, CHUNKS_ROUTE, low, size)
        self._chunk = rows_first(dataset.chunks, axis)
        offsets -= low
        self._grid = np.ascontiguousarray(offsets)
        self._offsets = self._grid.reshape(len(offsets), -1)
        (self._tile,) = tiles(self.spec.shape[1:], self._chunk[1:], offsets.size)
        self._first_row, run = row_runs(dataset.chunks, axis)
        self._run = np.dtype((np.void, run * dataset.dtype.itemsize))

    def take(self, rows: Rows) -> Dense:
        return Dense(np.ascontiguousarray(self._gathered(rows, self._offsets, self._tile)))

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        for tile in tiles(self.spec.shape[1:], self._chunk[1:], self._grid.size, crop):
            offsets = self._grid[(slice(None), *tile.chunks)]
            for stretch in self.stretches(rows):
                tile.of(out[stretch])[...] = self._gathered(rows[stretch], offsets, tile)

    def request(self, starts: Rows, stops: Rows) -> int:
        bands, low, high = self._in_bands(starts, stops)
        first = last = self._first_row
        size, asked = self._run.itemsize, 0
        if self._chunk[0] * size < 2 * mmap.PAGESIZE:  # A row's runs leave few pages out.
            first, last = first[:1], last[-1:]
        for chunks, runs in grid_places((self._offsets.shape[1], len(first)), len(bands)):
            offsets = self._offsets[bands[:, None], chunks] + self._place[0]
            begin = offsets + (low[:, None] + first[runs]) * size
            end = offsets + (high[:, None] + last[runs]) * size
            asked += self._handle.request(begin.ravel(), end.ravel())
        return asked

    def _locate(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        chunks, low, high = self._in_bands(starts, stops)
        return self._offsets[chunks, 0] + low * self.spec.dtype.itemsize, high - low

    def _gathered(self, rows: Rows, offsets: Rows, tile: Tile) -> Array:
        """Return one tile of the rows, given the `offsets` of its chunks in every band."""
        bands, within = np.divmod(rows, self._chunk[0])
        in_chunk = (within[:, None, None] + self._first_row) * self._run.itemsize
        addresses = offsets[bands].reshape(len(rows), -1, 1) + in_chunk
        stored = overlapping(self._bytes(), self._run)[addresses]
        return tile.merge(stored.view(np.uint8), self.spec.dtype, self._chunk[1:])

    def _in_bands(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows, Rows]:
        """Cut runs where bands end. Return their bands, and their starts and stops there."""
        length = self._chunk[0]
        first, end = starts // length, (stops - 1) // length + 1
        bands, counts = ranges(first, end), end - first
        tops = bands * length
        low, high = starts.repeat(counts) - tops, stops.repeat(counts) - tops
        return bands, np.maximum(low, 0), np.minimum(high, length)
