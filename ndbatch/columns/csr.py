"""The rows of a sparse matrix."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import (
    Array,
    DType,
    Matrix,
    Recycler,
    RowList,
    Rows,
    csr,
    index_dtype,
    pointers_for,
    ranges,
    scipy_holds,
)
from ndbatch.columns.dense import Dense
from ndbatch.columns.protocol import MEMORY, Column, Cut, Space, UnevenSpec, take_runs

# Row lengths are examined this many at a time, since a matrix on disk can be very tall.
_STRIDE = 2**16
# By process, because a fork may inherit a lock that is taken.
_PACKING_LOCKS: dict[int, threading.Lock] = {}


@dataclass(frozen=True, eq=False)
class CsrSpec(UnevenSpec):
    """A matrix whose rows are delivered as scipy's class `kind`."""

    kind: Any = scipy.sparse.csr_matrix
    #: Whether rows may store fewer values than `pointers` says, as when columns are left out.
    bounded: bool = False

    @property
    def working_dtype(self) -> DType:
        """The dtype that the values are held in. scipy has no routines for 16-bit floats."""
        return self.dtype if scipy_holds(self.dtype) else np.dtype(np.float32)

    @property
    def value_bytes(self) -> int:
        return self.working_dtype.itemsize + index_dtype(self.shape[1]).itemsize

    def offsets(self, rows: Rows) -> Rows:
        return self.pointers.take(rows).astype(np.int64)

    def allocate(self, rows: RowList, space: Space = MEMORY) -> Csr:
        stored = self.values_in(rows)
        dtype = index_dtype(stored, self.shape[1], len(rows))
        data, indices = (
            space.array((stored,), t, self.bounded) for t in (self.working_dtype, dtype)
        )
        if self.bounded:
            return _Packed(self, data, indices, np.zeros(len(rows) + 1, dtype))
        return Csr(self, data, indices, space.holding(self.pointers_of(rows, dtype)), True)

    def joined(self, specs: Sequence[CsrSpec]) -> CsrSpec:
        return replace(super().joined(specs), bounded=any(spec.bounded for spec in specs))

    def column(self, data: Array, indices: Array, pointers: Array) -> Csr:
        """Return rows of this matrix, given in any dtypes."""
        dtype = index_dtype(len(data), self.shape[1], len(pointers))
        data = data.astype(self.working_dtype, copy=False)
        return Csr(self, data, indices.astype(dtype, copy=False), pointers.astype(dtype))

    def stored_bound(self, batch_rows: int) -> int:
        """Return a count of stored values that a batch exceeds rarely or never."""
        rows, longest, squares = self.shape[0], 0, 0.0
        for start in range(0, rows, _STRIDE):
            lengths = np.diff(self.pointers[start : start + _STRIDE + 1]).astype(np.float64)
            longest, squares = max(longest, int(lengths.max())), squares + float((lengths**2).sum())
        mean = int(self.pointers[-1]) / rows
        deviation = math.sqrt(max(0.0, squares / rows - mean**2))
        certain = batch_rows * longest
        likely = math.ceil(batch_rows * mean + 6 * deviation * math.sqrt(batch_rows))
        return max(1, certain if certain <= 2 * likely else likely)


@dataclass(slots=True, eq=False)
class Csr(Column):
    """Rows as they are stored. Their indices are sorted, and duplicates summed, on delivery."""

    spec: CsrSpec
    data: Array
    indices: Array
    pointers: Array
    #: Whether the indices are known to be sorted, with no duplicates.
    canonical: bool = False

    def count(self) -> int:
        return len(self.pointers) - 1

    def take(self, slots: Rows) -> Csr:
        starts, stops = self.pointers.take(slots), self.pointers[1:].take(slots)
        ends, dtype = pointers_for(stops - starts), self.pointers.dtype
        # Repeated rows can outgrow the index type. scipy would copy indices of another type whole.
        if not _GATHERS or ends[-1] >= 2**31 or self.indices.dtype != dtype:
            runs = starts.astype(np.int64), stops.astype(np.int64)
            return self.spec.column(
                take_runs(self.data, *runs), take_runs(self.indices, *runs), ends
            )
        data, indices = np.empty(ends[-1], self.data.dtype), np.empty(ends[-1], dtype)
        scipy.sparse._sparsetools.csr_row_index(
            len(slots), slots.astype(dtype), self.pointers, self.indices, self.data, indices, data
        )
        return Csr(self.spec, data, indices, ends.astype(dtype), self.canonical)

    def put(self, starts: Rows, stops: Rows, rows: Csr, space: Space) -> None:
        # Rows that are kept are then checked once, and not in each epoch.
        unknown = self.canonical and not rows.canonical
        if unknown and not rows.matrix(0, len(rows.pointers)).has_canonical_format:
            self.canonical = False
        for place, values in zip(
            self.places(starts, stops), (rows.data, rows.indices), strict=True
        ):
            space.write(*place, values)

    def places(self, starts: Rows, stops: Rows) -> list[tuple[Array, Rows, Rows]]:
        low, high = self.pointers[starts].astype(np.int64), self.pointers[stops].astype(np.int64)
        return [(self.data, low, high), (self.indices, low, high)]

    @classmethod
    def concat(cls, columns: Sequence[Csr]) -> Csr:
        arrays = zip(*((c.data, c.indices, np.diff(c.pointers)) for c in columns), strict=True)
        data, indices, lengths = map(np.concatenate, arrays)
        return columns[0].spec.column(data, indices, pointers_for(lengths))

    def cut(self, how: Cut) -> list[Matrix]:
        self.make_canonical()
        if how.convert is not None:
            self.data = how.convert(self.data)
        starts = range(0, len(self.pointers) - 1, how.batch_size)
        return [self.matrix(start, start + how.batch_size) for start in starts]

    def row(self, slot: int) -> Matrix:
        self.make_canonical()
        own = self.take(np.array([slot]))
        return own.matrix(0, 1)

    def densified(self, recycler: Recycler | None = None) -> Dense:
        self.make_canonical()
        matrix = self.matrix(0, len(self.pointers))
        out = None if recycler is None else recycler.empty(matrix.shape, matrix.dtype)
        return Dense(matrix.toarray(out=out))

    def converted(self, convert: Callable[[Array], Array], spec: CsrSpec) -> Csr:
        data = convert(self.data).astype(spec.working_dtype, copy=False)
        return Csr(spec, data, self.indices, self.pointers, self.canonical)

    def make_canonical(self) -> None:
        """Sort each row's indices, and sum its duplicates, in place."""
        if not self.canonical:
            whole = self.matrix(0, len(self.pointers))
            whole.sum_duplicates()
            self.data, self.indices, self.pointers = whole.data, whole.indices, whole.indptr
            self.canonical = True

    def matrix(self, start: int, stop: int) -> Matrix:
        """Return these slots as a matrix that shares the column's memory."""
        pointers = self.pointers[start : stop + 1]
        stored = slice(pointers[0], pointers[-1])
        data, indices = self.data[stored], self.indices[stored]
        return csr(self.spec.kind, data, indices, pointers - stored.start, self.spec.shape[1])


class _Packed(Csr):
    """Slots for rows of unknown lengths. They are laid end to end as they arrive.

    So only the start of `data` and `indices` is written, and the rest takes no memory.
    """

    def __init__(self, spec: CsrSpec, data: Array, indices: Array, pointers: Array) -> None:
        super().__init__(spec, data, indices, pointers)
        self._places, self._count = np.full(len(pointers) - 1, -1, pointers.dtype), 0

    def take(self, slots: Rows) -> Csr:  # type: ignore[override]
        return super().take(self._places.take(slots))

    def put(self, starts: Rows, stops: Rows, rows: Csr, space: Space) -> None:
        slots = ranges(starts, stops)
        with _PACKING_LOCKS.setdefault(os.getpid(), threading.Lock()):
            new = np.flatnonzero(self._places.take(slots) < 0)  # A job may be run again.
            rows = rows if len(new) == len(slots) else rows.take(new)
            first, count = int(self.pointers[self._count]), self._count + len(new)
            run = np.array([first]), np.array([first + len(rows.data)])
            space.write(self.data, *run, rows.data)
            space.write(self.indices, *run, rows.indices)
            self.pointers[self._count + 1 : count + 1] = rows.pointers[1:].astype(np.int64) + first
            self._count, self._places[slots[new]] = count, np.arange(self._count, count)

    def places(self, starts: Rows, stops: Rows) -> list[tuple[Array, Rows, Rows]]:
        slots = self._places.take(ranges(starts, stops))
        return super().places(slots[slots >= 0], slots[slots >= 0] + 1)


def _gather_works() -> bool:
    """scipy's `A[rows]` spends half its time on checks. The routine behind it is private, so see
    that this version has it as we know it.
    """
    pointers, indices = np.array([[0, 1, 3], [0, 0, 1]], np.int32)
    found, data = np.empty(3, np.int32), np.empty(3)
    try:
        scipy.sparse._sparsetools.csr_row_index(
            2, np.array([1, 0], np.int32), pointers, indices, np.array([1.0, 2, 3]), found, data
        )
    except (AttributeError, TypeError, ValueError):
        return False
    return (found.tolist(), data.tolist()) == ([0, 1, 0], [2, 3, 1])


_GATHERS = _gather_works()
