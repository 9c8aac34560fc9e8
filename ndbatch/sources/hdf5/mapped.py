"""Unfiltered datasets, through a memory map."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import weakref

import numpy as np

from ndbatch.arrays import Array, DType, Rows, ranges
from ndbatch.sources.base import DirectSource, rows_first
from ndbatch.sources.hdf5.allow import require
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.tiles import row_runs, tiles

# Runs shorter than this are gathered by numpy, a value at a time, and longer ones by slicing.
_LONG_RUN = 32


class _Mapped(DirectSource):
    """A dataset that lies unfiltered in `size` bytes of its file, from `offset` on."""

    useful_threads = 1  # It works out the next span's order while the loop's thread gathers.

    def __init__(self, handle: Handle, axis: int, offset: int, size: int) -> None:
        self._handle, self._axis, self._place = handle, axis, (offset, size)
        self.shape, self.dtype = rows_first(handle.dataset.shape, axis), handle.dataset.dtype
        self._map: Array | None = None
        mapped = self._bytes()  # Not every file system can map.
        if handle.lasting:  # The number of maps is limited too.
            self._map = mapped

    def check(self) -> None:
        self._handle.check()

    def _bytes(self) -> Array:
        # Bytes, because a dataset can start anywhere and np.take copies an unaligned array whole.
        if self._map is not None:
            self._handle.check()
            return self._map
        with self._handle.descriptor() as descriptor:
            return map_bytes(descriptor, *self._place)


class MappedSource(_Mapped):
    """A contiguous dataset."""

    route = "HDF5 fast path: memory map"

    def __init__(self, handle: Handle, axis: int, offset: int) -> None:
        self._stored_shape = (*handle.dataset.shape, handle.dataset.dtype.itemsize)
        super().__init__(handle, axis, offset, math.prod(self._stored_shape))

    def take(self, rows: Rows) -> Array:
        taken = self._bytes().reshape(self._stored_shape).take(rows, self._axis)
        taken = taken.view(self.dtype)[..., 0]
        return np.moveaxis(taken, self._axis, 0) if self._axis else taken

    def runs(self, starts: Rows, stops: Rows) -> Array:
        """Return `dataset[start:stop]` for each pair, end to end, of a one-axis dataset."""
        return gather_runs(self._bytes(), starts * self.dtype.itemsize, stops - starts, self.dtype)


class MappedChunks(_Mapped):
    """A dataset of unfiltered chunks that all exist, at `offsets`."""

    route = "HDF5 fast path: memory map of unfiltered chunks"

    def __init__(self, handle: Handle, axis: int, offsets: Rows) -> None:
        dataset, low = handle.dataset, int(offsets.min())
        chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        super().__init__(handle, axis, low, int(offsets.max()) + chunk_bytes - low)
        chunk = rows_first(dataset.chunks, axis)
        self.chunk_rows, self.unit_rows, self._trailing = chunk[0], chunk[0], chunk[1:]
        self._offsets = (offsets - low).reshape(len(offsets), -1)
        (self._tile,) = tiles(self.shape[1:], self._trailing, offsets.size)
        self._first_row, run = row_runs(dataset.chunks, axis)
        self._run_bytes = run * self.dtype.itemsize

    def take(self, rows: Rows) -> Array:
        bands, within = np.divmod(rows, self.unit_rows)
        in_chunk = (within[:, None, None] + self._first_row) * self._run_bytes
        addresses = self._offsets.take(bands, 0)[:, :, None] + in_chunk
        picked = _at_any_byte(self._bytes(), np.dtype(f"V{self._run_bytes}"))[addresses]
        merged = self._tile.merge(picked.view(np.uint8), self.dtype, self._trailing)
        return np.ascontiguousarray(merged)

    def runs(self, starts: Rows, stops: Rows) -> Array:
        """Return `dataset[start:stop]` for each pair, end to end, of a one-axis dataset."""
        length = self.unit_rows
        # Cut the runs where they cross from one chunk to the next.
        first, end = starts // length, (stops - 1) // length + 1
        chunks = ranges(first, end)
        low = np.maximum(np.repeat(starts, end - first) - chunks * length, 0)
        high = np.minimum(np.repeat(stops, end - first) - chunks * length, length)
        addresses = self._offsets[chunks, 0] + low * self.dtype.itemsize
        return gather_runs(self._bytes(), addresses, high - low, self.dtype)


def gather_runs(memory: Array, addresses: Rows, lengths: Rows, dtype: DType) -> Array:
    """Return the `lengths[i]` values that start at byte `addresses[i]`, end to end."""
    total, size = int(lengths.sum()), dtype.itemsize
    if not total:
        return np.empty(0, dtype)
    if total < _LONG_RUN * len(lengths):
        before = (np.cumsum(lengths) - lengths) * size
        each = np.repeat(addresses - before, lengths) + np.arange(0, total * size, size)
        values: Array = _at_any_byte(memory, dtype)[each]
        return values
    slices = map(slice, addresses.tolist(), (addresses + lengths * size).tolist())
    return np.frombuffer(bytearray().join(map(memory.data.__getitem__, slices)), dtype)


def _at_any_byte(memory: Array, dtype: DType) -> Array:
    """Return a view in which element `i` is the value that starts at byte `i`."""
    return np.ndarray((len(memory) - dtype.itemsize + 1,), dtype, memory.data, strides=(1,))


def map_bytes(descriptor: int, offset: int, size: int) -> Array:
    """Return part of a file as a read-only array, which is unmapped when it is dropped.

    This calls the C library because, before Python 3.13, `mmap.mmap` holds a descriptor for as
    long as the map lives.
    """
    require(ctypes.sizeof(ctypes.c_long) == 8, "memory maps need a 64-bit system")
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    lead = offset % mmap.ALLOCATIONGRANULARITY
    length = lead + size
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_ubyte * length).from_address(address)
    weakref.finalize(pages, libc.munmap, address, length).atexit = False
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8, offset=lead)
