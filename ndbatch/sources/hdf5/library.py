"""Every other dataset, through h5py."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES, Request, SlowSource, rows_first, runs_of
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.tiles import tiles
from ndbatch.sources.hdf5.vetting import Vetting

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
        self._vetting = Vetting(handle, axis)
        self.unit_rows = dataset.chunks[axis] if dataset.chunks else 1  # For `_object_bytes`.
        self._row_bytes = super().row_bytes + self._object_bytes(trailing)
        slab_rows = max(1, _SLAB_BYTES // max(1, self._row_bytes))
        chunk = rows_first(dataset.chunks, axis) if dataset.chunks else (slab_rows, *trailing)
        self.unit_rows, self.chunk_rows = chunk[0], chunk[0] if dataset.chunks else None
        element_bytes = self._row_bytes // max(1, math.prod(trailing))
        self._chunk_bytes = math.prod(chunk) * element_bytes
        most = JOB_BYTES // max(1, self._chunk_bytes)
        self._tiles = list(tiles(trailing, chunk[1:], most)) if all(trailing) else []

    @property
    def row_bytes(self) -> int:
        return self._row_bytes

    @property
    def scratch_bytes(self) -> int:
        return 3 * max(JOB_BYTES, self._chunk_bytes)

    def check(self) -> None:
        self._handle.check()

    def read(self, request: Request, store: Array) -> None:
        with self._handle.opened() as dataset:
            self._vetting.vet(dataset, request.units)
            # One slice serves each run of neighbouring units.
            for low, high in runs_of(request.units - np.arange(len(request.units))):
                part = request.part(low, high)
                ends = [(rows.min(), rows.max()) for rows, _ in part.pieces()]
                first, last = int(np.min(ends)), int(np.max(ends))
                for tile in self._tiles:
                    values = self._slab(dataset, first, last + 1, tile.elements)
                    for rows, slots in part.pieces(
                        JOB_BYTES * len(values) // max(1, values.nbytes)
                    ):
                        tile.put(store, slots, self._plain(values[rows - first]))

    def whole(self, units: Rows) -> Array:
        """Return these units of a one-axis dataset, end to end and each at its full length."""
        length = self.unit_rows
        values = np.zeros(len(units) * length, self.dtype)
        with self._handle.opened() as dataset:
            self._vetting.vet(dataset, units)
            for low, high in runs_of(units - np.arange(len(units))):
                slab = dataset[units[low] * length : (units[high - 1] + 1) * length]
                values[low * length :][: len(slab)] = slab
        return values

    def _slab(self, dataset: Any, start: int, stop: int, trailing: tuple[slice, ...]) -> Array:
        values: Array = dataset[
            (*trailing[: self._axis], slice(start, stop), *trailing[self._axis :])
        ]
        return np.moveaxis(values, self._axis, 0) if self._axis else values

    def _plain(self, values: Array) -> Array:
        if not self._strings:
            return values
        return np.array(list(map(decoded, values.ravel().tolist())), object).reshape(values.shape)

    def _object_bytes(self, trailing: tuple[int, ...]) -> int:
        """Estimate, from rows spread over the dataset, the memory of one row's Python objects."""
        if not self.dtype.hasobject or 0 in self.shape:
            return 0
        whole = tuple(slice(0, length) for length in trailing)
        rows = range(0, self.shape[0], -(-self.shape[0] // _SAMPLED_ROWS))
        sample = []
        for row in rows:
            with suppress(OSError), self._handle.opened() as dataset:  # Its batch will say so.
                self._vetting.vet(dataset, np.array([row // self.unit_rows]))
                sample.append(self._plain(self._slab(dataset, row, row + 1, whole)))
        return sum(sys.getsizeof(item) for row in sample for item in row.flat) // len(rows)


def decoded(text: bytes) -> str:
    """Decode a string. Files that declare ASCII often hold UTF-8, and escapes keep other bytes."""
    return text.decode("utf-8", "surrogateescape")
