"""CSR matrices on disk. Only their row pointers are held in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Array, Column, Rows, csr, is_number, native, ranges
from ndbatch.sources import csr as sparse
from ndbatch.sources.base import JOB_BYTES, DirectSource, Request, SlowSource, Source
from ndbatch.sources.hdf5.mapped import MappedChunks, MappedSource, gather_runs

# A row can lie across two chunks, so a chunk at a unit's edge is decoded for both units.
_CHUNKS_IN_UNIT = 4
_UNCHUNKED_UNIT_VALUES = 2**14
_MOST_UNIT_ROWS = 2**16


class StagedMatrix(SlowSource):
    """A matrix whose stored values and their columns are the one-axis sources given."""

    pointers: Array

    def __init__(
        self,
        title: str,
        shape: tuple[int, ...],
        layout: str,
        data: Source,
        indices: Source,
        pointers: Array,
    ) -> None:
        sparse.check_form(title, shape, layout)
        flat = len(data.shape) == len(indices.shape) == 1 and is_number(data.dtype)
        if not flat or not {indices.dtype.kind, pointers.dtype.kind} <= set("iu"):
            raise ValueError(
                f"{title} is not a valid CSR matrix: its data must be numbers, and its indices and "
                "indptr integers, each on one axis. Build it again."
            )
        sparse.check_pointers(title, pointers, shape[0], min(data.shape[0], indices.shape[0]))
        self._title, self._arrays = title, (data, indices)
        self.shape, self.dtype, self.pointers = shape, native(data.dtype), pointers
        self.mapped = all(isinstance(array, DirectSource) for array in self._arrays)
        self.stable = all(getattr(array, "stable", True) for array in self._arrays)
        self.useful_threads = max(array.useful_threads for array in self._arrays)
        routes = dict.fromkeys(array.route for array in self._arrays)
        self.route = f"{' and '.join(routes)}, as a sparse matrix"

        stored = max(1, int(self.pointers[-1]))
        chunk = max(array.chunk_rows or 0 for array in self._arrays)
        self.chunk_rows = max(1.0, chunk * shape[0] / stored) if chunk else None
        self._unit_values = min(stored, int(_CHUNKS_IN_UNIT * chunk) or _UNCHUNKED_UNIT_VALUES)
        starts = np.searchsorted(
            self.pointers, np.arange(0, stored, self._unit_values, dtype=pointers.dtype)
        )
        # Empty rows cost row numbers too, so a unit has a bound on its rows.
        also = np.append(np.arange(0, shape[0], _MOST_UNIT_ROWS), shape[0])
        self.unit_edges = np.union1d(starts.clip(0, shape[0]), also)
        self.unit_rows = max(1, shape[0] // max(1, len(self.unit_edges) - 1))

    @property
    def unit_bytes(self) -> int:
        # The two arrays are decoded one after the other.
        values = self._unit_values * max(array.dtype.itemsize for array in self._arrays)
        return values + 64 * self.unit_rows

    @property
    def scratch_bytes(self) -> int:
        return 5 * max(JOB_BYTES, self.unit_bytes)

    def check(self) -> None:
        self._arrays[0].check()

    def read(self, request: Request, store: sparse.SparseStore) -> None:
        # One unit is a few chunks, so its rows are few enough to take at once.
        slots = ranges(request.starts, request.stops)
        store.put(slots, *self.stored(request.rows(slots)))

    def stored(self, rows: Rows) -> tuple[Array, Array]:
        """Return the values and the checked columns of `rows`, end to end."""
        starts, stops = self.pointers.take(rows), self.pointers[1:].take(rows)
        filled = stops > starts
        starts, stops = starts[filled].astype(np.int64), stops[filled].astype(np.int64)
        values, indices = (_runs(array, starts, stops) for array in self._arrays)
        sparse.check_indices(self._title, indices, self.shape[1])
        return values, indices


def _runs(array: Any, starts: Rows, stops: Rows) -> Array:
    """Return `array[start:stop]` for each pair, end to end. None of them is empty."""
    if isinstance(array, MappedSource | MappedChunks):
        return array.runs(starts, stops)
    if not len(starts):
        return np.empty(0, array.dtype)
    first, within = np.divmod(starts, array.unit_rows)
    units = np.unique(ranges(first, (stops - 1) // array.unit_rows + 1))
    # A run's units are neighbours among those loaded, so it is in one piece there.
    loaded = array.whole(units)
    addresses = (units.searchsorted(first) * array.unit_rows + within) * loaded.itemsize
    return gather_runs(loaded.view(np.uint8), addresses, stops - starts, loaded.dtype)


class MappedMatrix(DirectSource):
    """A matrix whose arrays are both mapped, so that nothing is gained by reading ahead."""

    def __init__(self, matrix: StagedMatrix) -> None:
        self._matrix = matrix
        self.shape, self.dtype, self.route = matrix.shape, matrix.dtype, matrix.route
        self.pointers, self.chunk_rows = matrix.pointers, matrix.chunk_rows
        self.unit_rows, self.unit_edges = matrix.unit_rows, matrix.unit_edges

    def take(self, rows: Rows) -> Column:
        values, indices = self._matrix.stored(rows)
        pointers = sparse.pointers_for(sparse.row_lengths(self._matrix.pointers, rows))
        index_dtype = sparse.index_dtype(len(values), self.shape[1])
        taken = csr(
            scipy.sparse.csr_matrix,
            values.astype(sparse.working_dtype(self.dtype), copy=False),
            indices.astype(index_dtype, copy=False),
            pointers.astype(index_dtype),
            self.shape[1],
        )
        taken.sum_duplicates()
        return taken
