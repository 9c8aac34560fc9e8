"""The datasets that only h5py can read."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    consecutive,
    is_number,
    picked,
    pointers_for,
    ranges,
    rows_first,
    runs_of,
    spelled_out,
)
from ndbatch.columns import Column, DenseSpec, RaggedRows, RaggedSpec, object_bytes
from ndbatch.machine import require_memory
from ndbatch.sources.chunked import STRIDE, GroupedDataset, groups_holding
from ndbatch.sources.hdf5 import allow_list, encodings
from ndbatch.sources.hdf5.chunks import (
    HEAP_BYTES,
    HeapPlaces,
    StoredPlaces,
    decoder_of,
    list_chunks,
    stored_raw,
)
from ndbatch.sources.hdf5.encodings import require_some_chunks
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.verify import ChunkVerifier, stored_size
from ndbatch.sources.outline import require_rows_first
from ndbatch.sources.protocol import JOB_BYTES, Crop, Hints, RowGroups, Source
from ndbatch.stats import count_read
from ndbatch.storage.layout import Piece, Tile, chunk_starts, grid, tiles
from ndbatch.text import as_text

# --------------------------------------------------------------------------------------------------
# Every other dataset, through h5py.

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
        self._places, self._in_chunks = StoredPlaces(handle, axis), bool(dataset.chunks)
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
            remote=handle.remote,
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
        starts = groups * self.groups.rows
        request = partial(self.request, starts, starts + self.groups.rows)
        self._handle.reading(partial(self._read_groups, groups, out), request)

    def _read_groups(self, groups: Rows, out: Array) -> None:
        length = self.groups.rows
        with self._handle.opened() as dataset:
            self._verifier.verify(dataset, groups)
            for run in consecutive(groups):
                found = dataset[run.start * length : run.stop * length]
                out[: len(found)] = found
                out = out[len(run) * length :]
                count_read(found.nbytes, bool(dataset.chunks) * len(run))

    def request(self, starts: Rows, stops: Rows) -> int:
        # A slice may take in the rows between those that are wanted. Without chunks, libhdf5 also
        # reads about a group's length from wherever it starts.
        length = self.groups.rows
        stops = -(-stops // length) * length if self._in_chunks else stops + length
        return self._places.request(starts // length * length, stops.clip(0, self.spec.shape[0]))

    def _read_tiles(self, rows: RowList, needed: Iterable[Tile], out: Array) -> None:
        def request() -> None:
            starts = groups_holding(rows, self.groups.rows) * self.groups.rows
            self.request(starts, starts + self.groups.rows)

        self._handle.reading(partial(self._read_slices, rows, needed, out), request)

    def _read_slices(self, rows: RowList, needed: Iterable[Tile], out: Array) -> None:
        groups, axis, done = groups_holding(rows, self.groups.rows), self._axis, 0
        with self._handle.opened((axis, rows)) as dataset:
            self._verifier.verify(dataset, groups_holding(rows, self._chunk[0]))
            # One slice serves each run of neighbouring groups.
            for run in consecutive(groups):
                end = run.stop * self.groups.rows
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


# --------------------------------------------------------------------------------------------------
# Datasets of variable-length numbers, as ragged rows.

ROUTE = "HDF5 through h5py, because its rows differ in length"
# What a row takes while the lengths are read, and then in pointers and in the plan.
_INDEX_BYTES = 20
# Chunks of this many rows at most are never divided into groups.
_FEW_ROWS = 8
# h5py returns an array for each row, which takes this much beside its values.
_ARRAY_BYTES = 128


def values_dtype(dataset: Any) -> DType | None:
    """Return the dtype of the values in a dataset's variable-length rows, if it has such rows."""
    base = h5py.check_vlen_dtype(dataset.dtype)
    # `base in (None, ...)` would not do, since numpy finds float64 equal to None.
    return None if base is None or base is str or base is bytes else np.dtype(base)


class RaggedDataset(Source):
    """The values lie in heaps that only libhdf5 can walk. The dataset itself holds the lengths."""

    spec: RaggedSpec

    def __init__(self, title: str, handle: Handle, dtype: DType, layout: str) -> None:
        dataset = handle.dataset
        if dataset.ndim != 1 or not is_number(dtype):
            raise TypeError(
                f"{title}, {handle}, has shape {dataset.shape} and variable-length elements of "
                f"{dtype}. Only one axis of rows of numbers can be batched: store it that way."
            )
        if not dtype.isnative:
            raise TypeError(
                f"{title}, {handle}, has variable-length rows in a foreign byte order ({dtype}), "
                "which h5py reads wrongly. Store them in this machine's order."
            )
        require_rows_first(title, "ragged", layout)
        remedy = "If it has not that many rows, write the file again."
        require_memory(
            f"The index of the {len(dataset):,} rows of {title}, {handle},",
            _INDEX_BYTES * len(dataset),
            remedy,
        )
        encodings.require_some_chunks(title, dataset, 8 * len(dataset))
        self._handle, self._verifier = handle, ChunkVerifier(handle, 0)
        self._chunk_rows = rows = dataset.chunks[0] if dataset.chunks else max(1, len(dataset))
        self._places, self._heaps = StoredPlaces(handle, 0), HeapPlaces(handle, [])
        every = partial(self._places.request, np.array([0]), np.array([len(dataset)]))
        lengths = handle.reading(partial(self._lengths, dtype.itemsize), every)
        shape = (len(lengths), int(lengths.max(initial=0)))
        spec = RaggedSpec(shape, dtype, pointers_for(lengths), np.zeros((), dtype))
        groups, most = RowGroups(rows), min(rows, JOB_BYTES // _ARRAY_BYTES)
        if not dataset.chunks:  # Neighbours mostly share a heap, which is read whole for any row.
            groups = RowGroups.of_values(spec.pointers, HEAP_BYTES // dtype.itemsize, most)
        elif rows > _FEW_ROWS and rows * (shape[1] * dtype.itemsize + _ARRAY_BYTES) > JOB_BYTES:
            # A chunk holds only the rows' addresses, so it is cheap to read in several groups.
            groups = RowGroups.of_values(spec.pointers, JOB_BYTES // dtype.itemsize, most)
        hints = Hints(
            ROUTE,
            paged=handle.lends_descriptor,
            remote=handle.remote,
            stable=handle.read_only and not dataset.is_virtual and not dataset.external,
            threads=1,  # h5py has one lock.
            work_bytes=4 * JOB_BYTES,
        )
        piece = Piece(spec, dataset.chunks and dataset.chunks[0])
        super().__init__(spec, hints, reads=[handle], groups=groups, pieces=[piece])

    def take(self, rows: Rows) -> RaggedRows:
        return self._handle.reading(partial(self._take, rows), lambda: self.request(rows, rows + 1))

    def _take(self, rows: Rows) -> RaggedRows:
        spec = self.spec
        taken = spec.allocate(rows)
        # As points, any rows take one call. A list of them would become a hyperslab for each.
        calls = (taken.starts * spec.value_bytes + np.arange(len(rows)) * _ARRAY_BYTES) // JOB_BYTES
        with self._handle.opened((0, rows)) as dataset:
            self._verifier.verify(dataset, chunks := groups_holding(rows, self._chunk_rows))
            for low, high in runs_of(calls):
                points, found = dataset.id.get_space(), np.empty(high - low, dataset.dtype)
                points.select_elements(rows[low:high, None].astype(np.uint64))
                dataset.id.read(h5py.h5s.create_simple(found.shape), points, found)
                arrays = found.tolist()
                if list(map(len, arrays)) != spec.lengths(rows[low:high]).tolist():
                    raise OSError("its rows have changed in length. Build a new iterator.")
                if filled := list(filter(len, arrays)):
                    room = taken.values[taken.starts[low] : taken.stops[high - 1]]
                    np.concatenate(filled, out=room, casting="unsafe")
        count_read(taken.values.nbytes, self.chunked and len(chunks))
        return taken

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._places.request(starts, stops) + self._heaps.request(starts, stops)

    def _lengths(self, itemsize: int) -> Rows:
        """Return the rows' lengths, and note their heaps where the stored elements can be read."""
        count = len(self._handle.dataset)
        with suppress(allow_list.NotAllowed, ValueError):
            each, runs, done = [], [], 0
            for elements in self._stored_elements():
                each.append(elements["length"].copy())
                row_bytes = each[-1].astype(np.int64) * itemsize
                runs.append(HeapPlaces.runs(done, elements["heap"].astype(np.int64), row_bytes))
                done += len(elements)
            self._heaps = HeapPlaces(self._handle, runs)
            return np.concatenate(each, dtype=np.int64)[:count]
        # Then every row that was written has to be read once.
        lengths, step = np.zeros(count, np.int64), 1
        with self._handle.opened((0, range(0))) as dataset:
            for start, stop in self._written(dataset):
                self._verifier.verify(dataset, groups_holding(range(start, stop), self._chunk_rows))
                while start < stop:
                    found = list(map(len, dataset[start : min(start + step, stop)]))
                    lengths[start : (start := start + len(found))] = found
                    step = max(1, min(2 * step, 2**12, JOB_BYTES // (1 + max(found))))
        return lengths

    def _written(self, dataset: Any) -> list[tuple[int, int]]:
        """Return runs that have every row that was written. The others are empty."""
        count, rows = len(dataset), self._chunk_rows
        elsewhere = dataset.is_virtual or dataset.external
        if not count or not (dataset.chunks and hasattr(dataset.id, "chunk_iter")):
            return [(0, count)] if count and (elsewhere or dataset.id.get_storage_size()) else []
        corners = [np.zeros(0, np.int64)]
        list_chunks(dataset, lambda *listed: corners.append(listed[3][:, 0]))
        runs = consecutive(np.unique(np.concatenate(corners)) // rows)
        return [(r.start * rows, min(r.stop * rows, count)) for r in runs if r.start * rows < count]

    def _stored_elements(self) -> Iterator[Array]:
        """Yield the stored elements, each of which opens with its row's length and heap."""
        dataset = self._handle.dataset
        size = stored_size(dataset)
        formats = ["<u4", f"<u{min(size - 8, 8)}"]
        element = np.dtype({"names": ["length", "heap"], "formats": formats, "itemsize": size})
        if dataset.chunks is None:
            allow_list.direct_reading(self._handle)
            start = allow_list.contiguous_offset(self._handle, size)
            end = start + len(dataset) * size
            for offset in range(start, end, size << 16):
                yield np.frombuffer(
                    self._handle.stored(offset, min(size << 16, end - offset)), element
                )
            return
        allow_list.require(self._handle.read_only, "its chunks may not have been flushed")
        allow_list.require(allow_list.every_chunk_exists(dataset), "it is partly written")
        decoder = decoder_of(dataset, size)
        allow_list.require(decoder.planes == 1, "its bytes are shuffled")
        with self._handle.opened():
            if not decoder.filtered:
                self._verifier.verify(dataset, np.arange(-(-len(dataset) // self._chunk_rows)))
            for row in range(0, len(dataset), self._chunk_rows):
                mask, stored = dataset.id.read_direct_chunk((row,))
                if decoder.filtered:
                    allow_list.require(
                        not stored_raw(dataset, (row,), len(stored), decoder.chunk_bytes), "unsure"
                    )
                    (stored,) = decoder.decode([stored], mask)
                yield np.frombuffer(stored, element)
