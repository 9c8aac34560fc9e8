"""Every other dataset, through h5py."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Iterable

import h5py
import numpy as np

from ndbatch.arrays import Array, RowList, Rows, picked, ranges, rows_first, runs_of, spelled_out
from ndbatch.columns import Column, DenseSpec, object_bytes
from ndbatch.sources.chunked import STRIDE, GroupedDataset, groups_holding
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.places import StoredPlaces
from ndbatch.sources.hdf5.sizes import require_some_chunks
from ndbatch.sources.hdf5.verify_chunks import ChunkVerifier
from ndbatch.sources.protocol import JOB_BYTES, Crop, Hints, RowGroups, Source
from ndbatch.stats import count_read
from ndbatch.storage.pieces import Piece
from ndbatch.storage.tiles import Tile, chunk_starts, grid, tiles
from ndbatch.text import as_text

# Reading this much more costs about as much as one more call of h5py.
_SLICE_BYTES = 2**16
# libhdf5 holds at least this much for each chunk of a read, however small the chunk is.
_CHUNK_BYTES = 2**8
_OBJECT_GROUP_BYTES = 4 * JOB_BYTES


class SlicedDataset(GroupedDataset):
    """A dataset read in slices, which h5py serves many times as fast as lists of rows."""

    _tiles: list[Tile] | None

    def __init__(self, handle: Handle, axis: int, reason: str) -> None:
        dataset = handle.dataset
        self._handle, self._axis, self._verifier = handle, axis, ChunkVerifier(handle, axis)
        self._places = StoredPlaces(handle, axis)
        self._decodes = h5py.check_string_dtype(dataset.dtype.base) is not None
        dtype = np.dtype(object) if self._decodes else dataset.dtype.base
        self.spec = spec = DenseSpec(
            rows_first((*dataset.shape, *dataset.dtype.shape), axis), dtype
        )
        trailing = spec.shape[1 : dataset.ndim]
        self._chunk = rows_first(dataset.chunks, axis) if dataset.chunks else (1, *trailing)
        row_bytes, rows = spec.row_bytes, self._chunk[0]
        if dtype.hasobject:
            self._divide(1, row_bytes, trailing)  # For now, to read the sample.
            row_bytes += object_bytes(self.take, range(spec.shape[0]))
        if not dataset.chunks:
            rows = max(1, _SLICE_BYTES // max(1, row_bytes))
        elif dataset.dtype.hasobject:
            # The chunk holds only the objects' addresses, so it is cheap to read in several groups.
            rows = max(1, min(rows, _OBJECT_GROUP_BYTES // max(1, row_bytes)))
        chunk_bytes = self._divide(rows, row_bytes, trailing)
        lost = handle.linked and handle.linked.first_fault
        hints = Hints(
            f"HDF5 through h5py, because {reason}" + f"; some rows are lost: {lost}" * bool(lost),
            paged=handle.lends_descriptor,
            # A virtual dataset's values, or external ones, are in files that we do not watch.
            stable=handle.read_only and not dataset.is_virtual and not dataset.external,
            threads=1,  # h5py has one lock.
            work_bytes=3 * max(JOB_BYTES, chunk_bytes),
        )
        sides = (*self._chunk[1:], *dataset.dtype.shape) if dataset.chunks else ()
        piece = Piece(spec, dataset.chunks and self._chunk[0], dtype.hasobject, sides)
        super().__init__(spec, hints, reads=[handle], groups=self.groups, pieces=[piece])
        if dataset.chunks and not dataset.dtype.shape:
            self.chunk_starts = chunk_starts(trailing, self._chunk[1:])

    def read_into(self, rows: RowList, out: Array) -> None:
        if self._tiles is None:  # A row may be far wider than any crop that is read of it.
            trailing = self.spec.shape[1 : len(self._chunk)]
            with self._handle.opened((0, range(0))) as dataset:
                count = math.prod(grid(trailing, self._chunk[1:]))
                require_some_chunks("The input", dataset, _CHUNK_BYTES * count)
            self._tiles = list(tiles(trailing, self._chunk[1:], self._tile_chunks))
        self._read_tiles(rows, self._tiles, out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        if len(crop) >= len(self._chunk):  # h5py reads an element that is an array whole.
            return super().read_crop(rows, crop, out)
        needed = tiles(self.spec.shape[1:], self._chunk[1:], self._tile_chunks, crop)
        self._read_tiles(rows, list(needed), out)

    def undecoded(self) -> Source:
        twin = copy.copy(self)
        twin._decodes = False
        return twin

    def take_runs(self, starts: Rows, stops: Rows) -> Column:
        if self._handle.linked:  # Whole groups may have rows that are lost, and not wanted.
            return self.take(ranges(starts, stops))
        return super().take_runs(starts, stops)

    def read_whole(self, groups: Rows, out: Array) -> None:
        length = self.groups.rows
        with self._handle.opened() as dataset:
            self._verifier.verify(dataset, groups)
            for low, high in runs_of(groups - np.arange(len(groups))):
                found = dataset[groups[low] * length : (groups[high - 1] + 1) * length]
                out[low * length :][: len(found)] = found
                count_read(found.nbytes, bool(dataset.chunks) * (high - low))

    def request(self, starts: Rows, stops: Rows) -> int:
        # A slice may take in the rows between those that are wanted. Without chunks, libhdf5 also
        # reads about a group's length from wherever it starts.
        length = self.groups.rows
        stops = -(-stops // length) * length if self.chunked else stops + length
        return self._places.request(starts // length * length, stops.clip(0, self.spec.shape[0]))

    def _read_tiles(self, rows: RowList, needed: Iterable[Tile], out: Array) -> None:
        groups, axis, done = groups_holding(rows, self.groups.rows), self._axis, 0
        with self._handle.opened((axis, rows)) as dataset:
            self._verifier.verify(dataset, groups_holding(rows, self._chunk[0]))
            # One slice serves each run of neighbouring groups.
            for _, high in runs_of(groups - np.arange(len(groups))):
                end = (int(groups[high - 1]) + 1) * self.groups.rows
                own = slice(done, done := bisect.bisect_left(rows, end, done, key=int))
                wanted = rows[own]
                first = int(wanted[0])
                bands = int(wanted[-1]) // self._chunk[0] - first // self._chunk[0] + 1
                for tile in needed:
                    box, kept = tile.trimmed()
                    key = list(box)
                    key.insert(axis, slice(first, int(wanted[-1]) + 1))
                    values = dataset[tuple(key)]
                    values = np.moveaxis(values, axis, 0) if axis else values
                    count_read(values.nbytes, bool(dataset.chunks) * bands * math.prod(tile.counts))
                    step = max(1, min(STRIDE, JOB_BYTES * len(values) // max(1, values.nbytes)))
                    for low in range(0, len(wanted), step):
                        found = values[spelled_out(wanted[low : low + step]) - first]
                        tile.of(out[own])[low : low + step] = self._plain(picked(found, kept))

    def _divide(self, rows: int, row_bytes: int, trailing: tuple[int, ...]) -> int:
        """Set the groups and the tiles, and return what a group reads of one chunk."""
        size = rows * math.prod(self._chunk[1:]) * (row_bytes // max(1, math.prod(trailing)))
        self._tile_chunks = JOB_BYTES // max(_CHUNK_BYTES, size)
        self._tiles = None if all(trailing) else []
        self.groups = RowGroups(rows, rows * row_bytes)
        return size

    def _plain(self, values: Array) -> Array:
        if not self._decodes:
            return values
        return np.array(list(map(as_text, values.ravel().tolist())), object).reshape(values.shape)
