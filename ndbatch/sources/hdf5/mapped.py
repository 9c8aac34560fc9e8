"""Contiguous datasets, through a memory map."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import weakref

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import DirectSource, rows_first
from ndbatch.sources.hdf5.allow import require
from ndbatch.sources.hdf5.handle import Handle


class MappedSource(DirectSource):
    """A dataset whose values lie in one run of the file, starting at `offset`."""

    route = "HDF5 fast path: memory map"
    useful_threads = 1  # It works out the next span's order while the loop's thread gathers.

    def __init__(self, handle: Handle, axis: int, offset: int) -> None:
        self._handle, self._axis = handle, axis
        dataset = handle.dataset
        self.shape, self.dtype = rows_first(dataset.shape, axis), dataset.dtype
        # Bytes, because a dataset can start anywhere and np.take copies an unaligned array whole.
        shape = (*dataset.shape, self.dtype.itemsize)
        with handle.descriptor() as descriptor:
            self._bytes = map_bytes(descriptor, offset, math.prod(shape)).reshape(shape)

    def take(self, rows: Rows) -> Array:
        self._handle.check()
        taken = self._bytes.take(rows, self._axis).view(self.dtype)[..., 0]
        return np.moveaxis(taken, self._axis, 0) if self._axis else taken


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
