"""Contiguous datasets, through a memory map."""

from __future__ import annotations

import math
import mmap

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import DirectSource, rows_first
from ndbatch.sources.hdf5.handle import Handle


class MappedSource(DirectSource):
    """A dataset whose values lie in one run of the file, starting at `offset`."""

    route = "HDF5 fast path: memory map"

    def __init__(self, handle: Handle, axis: int, offset: int) -> None:
        self._handle, self._axis, self._offset = handle, axis, offset
        self._stored_shape = handle.dataset.shape
        self.shape, self.dtype = rows_first(self._stored_shape, axis), handle.dataset.dtype
        self._bytes: Array | None = None
        self._mapped()  # Not every file system can map.
        self.release()

    def take(self, rows: Rows) -> Array:
        self._handle.check()
        # No local holds the map, or the traceback of a Ctrl-C would keep its descriptor open.
        taken = self._mapped().take(rows, self._axis).view(self.dtype)[..., 0]
        return np.moveaxis(taken, self._axis, 0) if self._axis else taken

    def release(self) -> None:
        self._bytes = None

    def _mapped(self) -> Array:
        # Bytes, because a dataset can start anywhere and np.take copies an unaligned array whole.
        if (mapped := self._bytes) is None:
            shape = (*self._stored_shape, self.dtype.itemsize)
            lead = self._offset % mmap.ALLOCATIONGRANULARITY
            with self._handle.descriptor() as descriptor:
                length, start = lead + math.prod(shape), self._offset - lead
                pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start)
            mapped = self._bytes = np.frombuffer(pages, np.uint8, offset=lead).reshape(shape)
        return mapped
