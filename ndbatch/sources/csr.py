"""Sparse rows: scipy's matrices, and what sparse sources on disk share with them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Array, Column, DType, Rows, csr, native, scipy_holds
from ndbatch.sources.base import DirectSource, Source, allocate, runs_of


class CsrSource(DirectSource):
    """A sparse matrix, whose rows come with sorted indices and no duplicates."""

    def __init__(self, title: str, matrix: Any, layout: str) -> None:
        check_form(title, matrix.shape, layout)
        self.route = "in memory, sparse"
        if matrix.format != "csr":
            self.route += f" (converted once from {matrix.format.upper()} to CSR)"
            matrix = matrix.tocsr()
        self.shape, self.dtype = tuple(map(int, matrix.shape)), native(matrix.dtype)
        check_pointers(
            title, matrix.indptr, self.shape[0], min(len(matrix.indices), len(matrix.data))
        )
        stored = slice(matrix.indptr[-1])
        check_indices(title, matrix.indices[stored], self.shape[1])
        # scipy caches facts on a matrix and trusts them, so work on a new one over the same arrays.
        # Its routines would copy an array that is strided or byte-swapped at every call.
        values = np.require(matrix.data[stored], working_dtype(self.dtype), ["C", "A"])
        narrow = max(matrix.indices.itemsize, matrix.indptr.itemsize) <= 4
        indices, self.pointers = (
            np.require(array, index_dtype(*self.shape) if narrow else np.int64, ["C", "A"])
            for array in (matrix.indices[stored], matrix.indptr)
        )
        self._matrix = csr(type(matrix), values, indices, self.pointers, self.shape[1])
        self._canonical = bool(self._matrix.has_canonical_format)

    def take(self, rows: Rows) -> Column:
        return _take(self._matrix, rows, self._canonical)


class SparseStore:
    """Room for the `held` rows of a sparse source, which are written as they are read."""

    def __init__(self, source: Source, held: range | Array) -> None:
        assert source.pointers is not None
        pointers = pointers_for(row_lengths(source.pointers, held))
        stored, columns = int(pointers[-1]), source.shape[1]
        pointers = pointers.astype(index_dtype(stored, columns, len(held)), copy=False)
        values = allocate((stored,), working_dtype(source.dtype))
        indices = allocate((stored,), pointers.dtype)
        self._matrix = csr(scipy.sparse.csr_matrix, values, indices, pointers, columns)

    def put(self, slots: Rows, values: Array, indices: Array) -> None:
        """Write the rows `slots`, given their stored values and columns end to end."""
        matrix, done = self._matrix, 0
        for low, high in runs_of(slots - np.arange(len(slots))):
            start, stop = int(matrix.indptr[slots[low]]), int(matrix.indptr[slots[high - 1] + 1])
            part = slice(done, done := done + stop - start)
            matrix.data[start:stop], matrix.indices[start:stop] = values[part], indices[part]

    def take(self, slots: Rows, axis: int = 0) -> Column:
        """Return the rows `slots`, as an array's `take` would."""
        return _take(self._matrix, slots, canonical=False)


def working_dtype(dtype: DType) -> DType:
    """Return the dtype to index sparse values in. scipy has no routines for 16-bit floats."""
    return native(dtype) if scipy_holds(native(dtype)) else np.dtype(np.float32)


def index_dtype(*counts: int) -> DType:
    """Return the narrowest of scipy's index types that holds these numbers."""
    return np.dtype(np.int32 if max(counts) < 2**31 else np.int64)


def row_lengths(pointers: Array, rows: range | Array) -> Array:
    """Return the number of stored values in each of `rows`."""
    if isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step)
    lengths: Array = pointers[1:].take(rows) - pointers.take(rows)
    return lengths


def pointers_for(lengths: Array) -> Rows:
    """Return where rows of these lengths start when laid end to end, and where they end."""
    pointers = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=pointers[1:])
    return pointers


def stored_bound(pointers: Array, batch_rows: int) -> int:
    """Return a count of stored values that a batch exceeds rarely or never."""
    rows, longest, squares = len(pointers) - 1, 0, 0.0
    for start in range(0, rows, 2**16):  # In pieces, since a matrix on disk can be very tall.
        lengths = np.diff(pointers[start : start + 2**16 + 1]).astype(np.float64)
        longest, squares = max(longest, int(lengths.max())), squares + float((lengths**2).sum())
    mean = int(pointers[-1]) / rows
    deviation = math.sqrt(max(0.0, squares / rows - mean**2))
    certain = batch_rows * longest
    likely = math.ceil(batch_rows * mean + 6 * deviation * math.sqrt(batch_rows))
    return max(1, certain if certain <= 2 * likely else likely)


def _take(matrix: Column, rows: Rows, canonical: bool) -> Column:
    taken = (_gather if _GATHERS else operator.getitem)(matrix, rows)
    if not canonical:
        taken.sum_duplicates()
    return taken


def _gather(matrix: Column, rows: Rows) -> Column:
    """Return `matrix[rows]` by the routine behind it, without checks that take half its time."""
    pointers = matrix.indptr
    ends = pointers_for(row_lengths(pointers, rows))
    if ends[-1] >= 2**31:  # Repeated rows can outgrow the index type.
        return matrix[rows]
    data, indices = np.empty(ends[-1], matrix.data.dtype), np.empty(ends[-1], pointers.dtype)
    scipy.sparse._sparsetools.csr_row_index(
        len(rows), rows.astype(pointers.dtype), pointers, matrix.indices, matrix.data, indices, data
    )
    return csr(type(matrix), data, indices, ends.astype(pointers.dtype), matrix.shape[1])


def _gather_works() -> bool:
    """The routine is private to scipy, so see that this version has it as we know it."""
    matrix, rows = scipy.sparse.csr_matrix([[1.0, 0.0], [2.0, 3.0]]), np.array([1, 0, 1])
    try:
        taken, expected = _gather(matrix, rows), matrix[rows]
    except (AttributeError, TypeError, ValueError):
        return False
    parts = ("data", "indices", "indptr")
    return all(np.array_equal(getattr(taken, part), getattr(expected, part)) for part in parts)


_GATHERS = _gather_works()


def check_form(title: str, shape: tuple[int, ...], layout: str) -> None:
    """Refuse a sparse input that is not a matrix with its rows first."""
    if len(shape) != 2:
        raise ValueError(
            f"{title} is sparse with shape {shape}, but only two axes can be batched. "
            "Reshape it to (rows, columns)."
        )
    if layout[0] != "N":
        raise ValueError(
            f"{title} is sparse, which needs N first in layout, not {layout!r}. "
            "Transpose it, and use a layout such as 'NT'."
        )


def check_pointers(title: str, pointers: Array, rows: int, room: int) -> None:
    """Refuse row pointers that would make scipy or torch read outside their arrays."""
    if pointers.shape != (rows + 1,) or pointers[0] != 0 or pointers[-1] > room:
        raise _invalid(title, f"its indptr does not run over {rows} rows of {room} stored values")
    if (pointers[1:] < pointers[:-1]).any():
        raise _invalid(title, "its indptr decreases")


def check_indices(title: str, indices: Array, columns: int) -> None:
    """Refuse column numbers that would make scipy or torch read outside their arrays."""
    if len(indices) and ((low := indices.min()) < 0 or (high := indices.max()) >= columns):
        raise _invalid(title, f"it has column {low if low < 0 else high} of {columns}")


def _invalid(title: str, fault: str) -> ValueError:
    return ValueError(f"{title} is not a valid CSR matrix: {fault}. Build it again.")
