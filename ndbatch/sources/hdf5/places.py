"""Where in its file a dataset that h5py reads has its rows, so that they can be requested ahead.

A wrong place would only waste a read, so this needs none of the checks of the direct readers.
"""

from __future__ import annotations

import math
from contextlib import suppress

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows, disjoint, ranges, rows_first, run_edges
from ndbatch.sources.hdf5.chunk_index import list_chunks, mostly_written
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.storage.pages import grid_places, request_rows
from ndbatch.storage.tiles import grid

#: libhdf5 lets a heap grow to this size, unless a single row needs more.
HEAP_BYTES = 2**16


class StoredPlaces:
    """The places of a dataset's elements. Its chunks are listed when they are first needed."""

    def __init__(self, handle: Handle, axis: int) -> None:
        self._handle, self._axis, self._chunk = handle, axis, handle.dataset.chunks
        self._offset = 0
        self._unlisted = bool(self._chunk)
        self._tables: tuple[Rows, Array] | None = None
        if not self._chunk and (size := handle.dataset.id.get_storage_size()):
            self._offset = handle.dataset.id.get_offset()
            self._axes = contiguous_axes((*handle.shape, size // math.prod(handle.shape)), axis)

    def request(self, starts: Rows, stops: Rows) -> int:
        """As `Source.request`."""
        handle = self._handle
        if not handle.lends_descriptor:
            return 0
        if self._offset:
            return request_rows(handle.request, self._offset, self._axes, starts, stops)
        if (tables := self.tables()) is None:
            return 0
        (offsets, sizes), length, asked = tables, self._chunk[self._axis], 0
        bands = ranges(*disjoint(starts // length, (stops - 1) // length + 1))
        for band, *cells in grid_places((len(bands), *offsets.shape[1:])):
            chunks = (bands[band], *cells)
            asked += handle.request(offsets[chunks], offsets[chunks] + sizes[chunks])
        return asked

    def tables(self) -> tuple[Rows, Array] | None:
        """Return each chunk's offset and size, on a grid with the batch axis first."""
        if self._unlisted and self._handle.lends_descriptor:
            self._unlisted = False
            with suppress(Exception):  # An odd file can make this fail, and h5py may still read it.
                self._tables = self._listed()
        return self._tables

    def _listed(self) -> tuple[Rows, Array] | None:
        handle, counts = self._handle, grid(self._handle.shape, self._chunk)
        with handle.opened() as dataset:
            if not mostly_written(dataset, counts):
                return None
            offsets, sizes = np.zeros(counts, np.int64), np.zeros(counts, np.uint32)
            # Before HDF5 2, addresses count from the end of the user block.
            base = handle.user_block * (h5py.version.hdf5_version_tuple < (2,))

            def note(masks: Rows, addresses: Rows, lengths: Rows, corners: Rows) -> None:
                inside = (corners < handle.shape).all(1)
                places = tuple((corners[inside] // self._chunk).T)
                offsets[places], sizes[places] = addresses[inside] + base, lengths[inside]

            list_chunks(dataset, note)
        return np.moveaxis(offsets, self._axis, 0), np.moveaxis(sizes, self._axis, 0)


class HeapPlaces:
    """The heaps that hold variable-length rows. libhdf5 reads a whole heap for any row in it."""

    def __init__(self, handle: Handle, runs: list[Array]) -> None:
        """Take what `runs` returned for each stretch of the rows, in order."""
        self._handle = handle
        self._first_rows, addresses, largest = np.concatenate(
            [np.zeros((3, 0), np.int64), *runs], 1
        )
        # A heap ends where the next one starts, at the latest.
        known = np.append(np.unique(addresses), handle.file_size)
        following = known[known[:-1].searchsorted(addresses, "right")]
        largest[:] = np.minimum(following, addresses + largest + HEAP_BYTES)
        self._offsets, self._ends = addresses, largest

    @staticmethod
    def runs(first_row: int, addresses: Rows, sizes: Rows) -> Array:
        """Return the first row, the heap and the largest row's bytes of each run in one heap."""
        filled = np.flatnonzero(sizes)
        firsts = filled[run_edges(addresses[filled])[:-1]] if len(filled) else filled
        return np.stack([firsts + first_row, addresses[firsts], np.maximum.reduceat(sizes, firsts)])

    def request(self, starts: Rows, stops: Rows) -> int:
        """As `Source.request`."""
        if not self._handle.lends_descriptor:
            return 0
        low = (self._first_rows.searchsorted(starts, "right") - 1).clip(0)
        runs = ranges(*disjoint(low, self._first_rows.searchsorted(stops)))
        base = self._handle.user_block
        return self._handle.request(self._offsets[runs] + base, self._ends[runs] + base)


def contiguous_axes(shape: tuple[int, ...], axis: int) -> list[tuple[int, int]]:
    """Return the stride and length of each axis of an array of bytes, with `axis` first."""
    strides = tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))
    return list(zip(rows_first(strides, axis), rows_first(shape, axis), strict=True))
