"""The one reader of chunks. HDF5 and zarr each give it a table of chunks, and their codecs."""

from __future__ import annotations

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    at,
    disjoint,
    ranges,
    rows_first,
    run_edges,
    spelled_out,
)
from ndbatch.columns import Column, Dense, DenseSpec
from ndbatch.columns.protocol import take_runs
from ndbatch.lazy import cached_property
from ndbatch.sources.protocol import JOB_BYTES, Crop, File, Hints, RowGroups, Source
from ndbatch.stats import count_read
from ndbatch.storage import codecs
from ndbatch.storage.bytes import Bytes, grid_places
from ndbatch.storage.layout import Piece, Tile, chunk_starts, chunks_holding, grid, row_runs, tiles

#: Rows are picked from a group this many at a time, since one group can have a billion.
STRIDE = 2**14
#: The offset of a chunk that only the format's own library can be trusted with.
ASK_LIBRARY = -1
# Below this size a chunk costs more in Python than in decoding, and threads fight for the GIL.
_THREADED_CHUNK_BYTES = 2**12
# A chunk's Python objects take about this much while it is decoded, however small it is.
_LEAST_CHUNK_BYTES = 2**9
# An array without chunks is read in ranges of about this size, or in rows that are not too wide.
_RANGE_BYTES, _WHOLE_ROW_BYTES = 2**14, 2**17


class GroupedDataset(Source):
    """A dense dataset whose row groups are of one length."""

    spec: DenseSpec
    groups: RowGroups

    @abstractmethod
    def read_into(self, rows: RowList, out: Array) -> None:
        """Read ascending rows, of any number of groups."""

    @abstractmethod
    def read_whole(self, groups: Rows, out: Array) -> None:
        """Read these groups of a one-axis dataset, each at its full length."""

    def take(self, rows: Rows) -> Dense:
        out = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        self.read_into(rows, out)
        return Dense(out)

    def take_runs(self, starts: Rows, stops: Rows) -> Column:
        dtype, length = self.spec.dtype, self.groups.rows
        if len(self.spec.shape) > 1 or dtype.hasobject:
            return super().take_runs(starts, stops)
        first, within = np.divmod(starts, length)
        groups = _distinct(ranges(first, (stops - 1) // length + 1))
        self.read_whole(groups, values := np.empty(len(groups) * length, dtype))
        # A run's groups are neighbours among those read, so it is unbroken there.
        places = groups.searchsorted(first) * length + within
        if len(places) == 1:
            return Dense(values[places[0] :][: stops[0] - starts[0]])
        return Dense(take_runs(values, places, places + stops - starts))


def groups_holding(rows: RowList, length: int) -> Rows:
    """Return the groups, of `length` rows each, that hold ascending `rows`."""
    first, last = int(rows[0]) // length, int(rows[-1]) // length
    if first == last or isinstance(rows, range):
        return np.arange(first, last + 1)
    return _distinct(spelled_out(rows) // length)


def _distinct(ascending: Rows) -> Rows:
    return ascending[run_edges(ascending)[:-1]]


class Extents(NamedTuple):
    """Where some chunks lie in one file. The size of a chunk that ends the file may be a bound."""

    file: Bytes
    offsets: Sequence[int]
    sizes: Sequence[int]


class ChunkTable(ABC):
    """Where an array's chunks are. They are numbered in C order, with the rows' `axis` first."""

    def __init__(
        self, shape: tuple[int, ...], chunk: tuple[int, ...], dtype: DType, axis: int
    ) -> None:
        self.shape, self.chunk, self.dtype, self.axis = shape, chunk, dtype, axis
        #: The number of chunks along each axis, with the rows' first.
        self.counts = rows_first(grid(shape, chunk), axis)

    @abstractmethod
    def locate(self, numbers: Rows) -> Iterator[Extents]:
        """Yield where these chunks are, in their order."""

    @abstractmethod
    def from_library(self, box: tuple[slice, ...], fault: Exception | None) -> Array:
        """Return one chunk's values as the library reads them, or raise for our `fault` with it."""

    def fetch(self, numbers: Rows) -> tuple[list[Any], list[int]]:
        """Return each chunk's stored bytes, or `None` to ask the library, and its filter mask."""
        chunks: list[Any] = []
        for file, offsets, sizes in self.locate(numbers):
            edges = [0, *itertools.accumulate(sizes)]
            lead = codecs.HEADER_ROOM * len(sizes)
            room = np.empty(lead + edges[-1], np.uint8).data[lead:]
            try:
                room = room[: file.read_into(offsets, sizes, room)]
            except FileNotFoundError:
                offsets = [ASK_LIBRARY] * len(sizes)
            found: Iterable[Any] = map(room.__getitem__, map(slice, edges, edges[1:]))
            if ASK_LIBRARY in offsets:
                found = (
                    None if n == ASK_LIBRARY else c for n, c in zip(offsets, found, strict=True)
                )
            chunks += found
        return chunks, [0] * len(chunks)

    def cells(self, numbers: Rows) -> list[Rows]:
        """Return the places of these chunks along each stored axis."""
        first, *cells = np.unravel_index(numbers, self.counts)
        cells.insert(self.axis, first)
        return cells

    def box(self, number: int) -> tuple[slice, ...]:
        """Return the elements of a chunk."""
        sides = zip(self.cells(np.array([number])), self.chunk, self.shape, strict=True)
        return tuple(slice(low := int(n[0]) * step, min(low + step, end)) for n, step, end in sides)


class ChunkedArray(GroupedDataset):
    """An array of any chunk shape. Its row group is a band of chunks."""

    def __init__(
        self, table: ChunkTable, decoder: codecs.Decoder, hints: Hints, reads: Sequence[File]
    ) -> None:
        self._table, self._decoder = table, decoder
        spec = DenseSpec(rows_first(table.shape, table.axis), table.dtype)
        chunk, chunk_bytes = rows_first(table.chunk, table.axis), decoder.chunk_bytes
        self._trailing = chunk[1:]
        self._whole_rows = not table.axis and chunk[1:] == spec.shape[1:]
        hints = replace(
            hints,
            threads=sys.maxsize if chunk_bytes >= _THREADED_CHUNK_BYTES else 1,
            # Chunks as stored and as decoded, and rows as picked, merged and returned.
            work_bytes=2 * max(JOB_BYTES, chunk_bytes) + 3 * JOB_BYTES,
        )
        groups = RowGroups(chunk[0], math.prod(table.counts[1:]) * chunk_bytes)
        piece = Piece(spec, chunk[0], sides=chunk[1:])
        super().__init__(spec, hints, reads=reads, groups=groups, pieces=[piece])
        self.chunk_starts = chunk_starts(spec.shape[1:], chunk[1:])

    def read_into(self, rows: RowList, out: Array) -> None:
        bands, length = groups_holding(rows, self.groups.rows), self.groups.rows
        if self._whole_rows and len(rows) == len(bands) * length:
            return self.read_whole(bands, out)
        self._read_tiles(rows, bands, self._tiles, out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        bands = groups_holding(rows, self.groups.rows)
        self._read_tiles(rows, bands, self._tiles_of(crop), out)

    def read_whole(self, groups: Rows, out: Array) -> None:
        plain, planes = out.reshape(len(groups), -1).view(np.uint8), self._decoder.planes
        if planes == 1:
            self._decoded(groups, plain)
            return
        decoded = self._decoded(groups).reshape(len(groups), planes, -1)
        for plane in range(planes):
            plain[:, plane::planes] = decoded[:, plane]

    def request(self, starts: Rows, stops: Rows) -> int:
        return self.request_crop(starts, stops, [*map(range, self.spec.shape[1:])])

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        length, asked = self.groups.rows, 0
        bands = ranges(*disjoint(starts // length, (stops - 1) // length + 1))
        sides = [bands, *map(chunks_holding, crop, self._trailing)]
        for places in grid_places(tuple(map(len, sides))):
            numbers = np.ravel_multi_index(tuple(map(at, sides, places)), self._table.counts)
            for file, offsets, sizes in self._table.locate(np.asarray(numbers)):
                with suppress(FileNotFoundError):
                    asked += file.will_need(offsets, sizes)
        return asked

    @cached_property
    def _tiles(self) -> list[Tile]:
        return list(self._tiles_of(()))

    def _tiles_of(self, crop: Crop) -> Iterator[Tile]:
        most = JOB_BYTES // max(_LEAST_CHUNK_BYTES, self._decoder.chunk_bytes)
        return tiles(self.spec.shape[1:], self._trailing, most, crop)

    def _read_tiles(self, rows: RowList, bands: Rows, needed: Iterable[Tile], out: Array) -> None:
        length = self.groups.rows
        for tile in needed:
            numbers = bands
            for side, count in zip(tile.chunks, self._table.counts[1:], strict=True):
                numbers = (numbers[:, None] * count + np.arange(side.start, side.stop)).ravel()
            decoded = self._decoded(numbers).reshape(-1)
            step = max(1, min(STRIDE, JOB_BYTES * len(bands) * length // len(decoded)))
            for low in range(0, len(rows), step):
                band, within = np.divmod(spelled_out(rows[low : low + step]), length)
                picked = self._pick(decoded, tile, bands.searchsorted(band), within)
                tile.of(out)[low : low + step] = picked
            del decoded  # Before the next one is made.

    def _decoded(self, numbers: Rows, out: Array | None = None) -> Array:
        """Return a line of bytes for each of these chunks, in `out` if that is given."""
        size, step = self._decoder.chunk_bytes, JOB_BYTES // _LEAST_CHUNK_BYTES
        if out is None and len(numbers) == 1:
            return np.frombuffer(self._chunks(numbers)[0], np.uint8)[None]
        out = np.empty((len(numbers), size), np.uint8) if out is None else out
        for low in range(0, len(numbers), step):
            lines = out[low : low + step]
            # numpy would let go of the GIL for each chunk, and wait to get it back.
            room = lines.reshape(-1).data
            for place, chunk in enumerate(self._chunks(numbers[low : low + step], lines)):
                room[place * size : (place + 1) * size] = chunk
        return out

    def _chunks(self, numbers: Rows, out: Array | None = None) -> list[Any]:
        """Return these chunks decoded, or none if they have been decoded into `out`."""
        (stored, masks), together = self._table.fetch(numbers), self._decoder.together
        if all(stored) and not any(masks):
            with suppress(ValueError):  # Then find the chunk at fault.
                done = together and out is not None and together(stored, out)
                chunks = [] if done else self._decoder.decode(stored)
                count_read(sum(map(len, stored)), len(stored))
                return chunks
        return [
            self._one_chunk(*each) for each in zip(numbers.tolist(), stored, masks, strict=True)
        ]

    def _one_chunk(self, number: int, stored: Any, mask: int) -> Any:
        try:
            if stored is not None:
                (chunk,) = self._decoder.decode([stored], mask)
                count_read(len(stored), 1)
                return chunk
            values = self._table.from_library(self._table.box(number), None)
        except ValueError as fault:
            if stored is None:
                raise
            values = self._table.from_library(self._table.box(number), fault)
        count_read(values.nbytes, 1)
        whole = np.zeros(self._table.chunk, self.spec.dtype)
        whole[tuple(map(slice, values.shape))] = values
        return codecs.shuffled(self._decoder.planes, whole.reshape(-1).view(np.uint8))

    def _pick(self, decoded: Array, tile: Tile, which: Rows, within: Rows) -> Array:
        """Return the tile of row `within[i]` of decoded band `which[i]`, for each i."""
        cells, planes = math.prod(tile.counts), self._decoder.planes
        first_row, run = row_runs(self._table.chunk, self._table.axis)
        plane_runs = len(first_row) * self.groups.rows
        # `decoded` is in the order (band, chunk, plane, run).
        runs = decoded.reshape(-1, run * self.spec.dtype.itemsize // planes)
        in_band = (np.arange(cells)[:, None] * (planes * plane_runs) + first_row).ravel()
        wanted = (which * (cells * planes * plane_runs) + within)[:, None] + in_band
        if planes == 1:
            return tile.merge(runs.take(wanted, 0), self.spec.dtype, self._trailing)
        # A plane at a time is several times as fast as one transposing copy.
        picked = np.empty((*wanted.shape, run, planes), np.uint8)
        for plane in range(planes):
            picked[..., plane] = runs[plane * plane_runs :].take(wanted, 0)
        return tile.merge(picked, self.spec.dtype, self._trailing)


def contiguous_array(
    file: Bytes,
    offset: int,
    shape: tuple[int, ...],
    dtype: DType,
    axis: int,
    hints: Hints,
    reads: Sequence[File],
) -> Source:
    """Return an array that lies as it is in a file, for one that cannot be mapped."""
    table = _Ranges(file, offset, shape, dtype, axis)
    size = math.prod(table.chunk) * dtype.itemsize

    def padded(chunks: list[Any]) -> list[Any]:
        return [each if len(each) == size else bytes(each).ljust(size, b"\0") for each in chunks]

    source = ChunkedArray(table, codecs.Decoder("", size, [(0, padded)]), hints, reads)
    # Orders follow the stored chunks, and it has none.
    source.pieces, source.chunked = (Piece(source.spec),), False
    return source


class _Ranges(ChunkTable):
    """Cuts such an array into ranges of its bytes, which are read as chunks are."""

    def __init__(
        self, file: Bytes, offset: int, shape: tuple[int, ...], dtype: DType, axis: int
    ) -> None:
        strides = [math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(len(shape))]
        small = (
            s <= (_RANGE_BYTES if n < axis else _WHOLE_ROW_BYTES) for n, s in enumerate(strides)
        )
        cut = next((n for n, fits in enumerate(small) if fits), len(shape) - 1)
        length = min(shape[cut], max(1, _RANGE_BYTES // strides[cut]))
        super().__init__(shape, (*[1] * cut, length, *shape[cut + 1 :]), dtype, axis)
        self._file, self._offset, self._strides, self._cut = file, offset, strides, cut

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        corners, cut = np.array(self.cells(numbers)).T * self.chunk, self._cut
        sizes = np.minimum(self.chunk[cut], self.shape[cut] - corners[:, cut]) * self._strides[cut]
        yield Extents(self._file, (corners @ self._strides + self._offset).tolist(), sizes.tolist())

    def from_library(self, box: tuple[slice, ...], fault: Exception | None) -> Array:
        raise OSError(f"A range of an array cannot be read: {fault}")
