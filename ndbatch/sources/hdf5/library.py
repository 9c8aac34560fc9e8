"""Every other dataset, through h5py."""

from __future__ import annotations

import itertools
import math
import sys

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES, SlowSource, rows_first
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.tiles import tiles

# Reading this much more costs about as much as one more call of h5py.
_SLAB_BYTES = 2**16
_SAMPLED_ROWS = 16


class LibrarySource(SlowSource):
    """A dataset read in slices, which h5py serves many times as fast as lists of rows."""

    useful_threads = 1  # h5py has one lock.

    def __init__(self, handle: Handle, axis: int, reason: str) -> None:
        dataset = handle.dataset
        self._handle, self._axis = handle, axis
        self.route = f"HDF5 through h5py, because {reason}"
        # A virtual dataset's values, or external ones, are in files that we do not watch.
        self.stable = handle.read_only and not dataset.is_virtual and not dataset.external
        self._strings = h5py.check_string_dtype(dataset.dtype.base) is not None
        self.shape = rows_first((*dataset.shape, *dataset.dtype.shape), axis)
        self.dtype = np.dtype(object) if self._strings else dataset.dtype.base
        trailing = self.shape[1 : dataset.ndim]
        self._row_bytes = super().row_bytes + self._object_bytes(trailing)
        slab_rows = max(1, _SLAB_BYTES // max(1, self._row_bytes))
        chunk = rows_first(dataset.chunks, axis) if dataset.chunks else (slab_rows, *trailing)
        self.unit_rows = chunk[0]
        element_bytes = self._row_bytes // max(1, math.prod(trailing))
        self._chunk_bytes = math.prod(chunk) * element_bytes
        self._tiles = list(tiles(trailing, chunk[1:], self._chunk_bytes)) if all(trailing) else []

    @property
    def row_bytes(self) -> int:
        return self._row_bytes

    @property
    def scratch_bytes(self) -> int:
        return 3 * max(JOB_BYTES, self._chunk_bytes)

    def check(self) -> None:
        self._handle.check()

    def read(self, rows: Rows, out: Array, slots: Rows) -> None:
        # One slice serves each run of neighbouring units.
        edges = [0, *(np.flatnonzero(np.diff(rows // self.unit_rows) > 1) + 1).tolist(), len(rows)]
        for low, high in itertools.pairwise(edges):
            first, last = int(rows[low]), int(rows[high - 1])
            for tile in self._tiles:
                values = self._slab(first, last + 1, tile.elements)
                step = max(1, JOB_BYTES * len(values) // max(1, values.nbytes))
                for start in range(low, high, step):
                    part = slice(start, min(start + step, high))
                    tile.put(out, slots[part], self._plain(values[rows[part] - first]))

    def _slab(self, start: int, stop: int, trailing: tuple[slice, ...]) -> Array:
        key = (*trailing[: self._axis], slice(start, stop), *trailing[self._axis :])
        values: Array = self._handle.read(key)
        if values.shape[: len(key)] != tuple(side.stop - side.start for side in key):
            raise OSError(
                f"Cannot read {self._handle}: it has shrunk to shape {self._handle.dataset.shape}. "
                "Build a new iterator after resizing it."
            )
        return np.moveaxis(values, self._axis, 0) if self._axis else values

    def _plain(self, values: Array) -> Array:
        if not self._strings:
            return values
        # Files that declare ASCII often hold UTF-8, and escapes keep any other bytes whole.
        texts = [text.decode("utf-8", "surrogateescape") for text in values.ravel().tolist()]
        return np.array(texts, object).reshape(values.shape)

    def _object_bytes(self, trailing: tuple[int, ...]) -> int:
        """Estimate, from rows spread over the dataset, the memory of one row's Python objects."""
        if not self.dtype.hasobject or 0 in self.shape:
            return 0
        whole = tuple(slice(0, length) for length in trailing)
        rows = range(0, self.shape[0], -(-self.shape[0] // _SAMPLED_ROWS))
        objects = [self._plain(self._slab(row, row + 1, whole)).ravel().tolist() for row in rows]
        return sum(sys.getsizeof(item) for row in objects for item in row) // len(rows)
