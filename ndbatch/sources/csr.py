"""scipy sparse matrices and arrays."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Column, Rows, csr, native, scipy_holds
from ndbatch.sources.base import DirectSource


class CsrSource(DirectSource):
    """A sparse matrix, whose rows come with sorted indices and no duplicates."""

    def __init__(self, title: str, matrix: Any, layout: str) -> None:
        if len(matrix.shape) != 2:
            raise ValueError(
                f"{title} is sparse with shape {matrix.shape}, but only two axes can be batched. "
                "Reshape it to (rows, columns)."
            )
        if layout[0] != "N":
            raise ValueError(
                f"{title} is sparse, which needs N first in layout, not {layout!r}. "
                "Transpose it, and use a layout such as 'NT'."
            )
        self.route = "in memory, sparse"
        if matrix.format != "csr":
            self.route += f" (converted once from {matrix.format.upper()} to CSR)"
            matrix = matrix.tocsr()
        _check_structure(title, matrix)
        # scipy caches facts on a matrix and trusts them, so work on a new one over the same arrays.
        # Its routines would copy an array that is strided or byte-swapped at every call.
        values = np.require(matrix.data, native(matrix.dtype), ["C", "A"])
        if not scipy_holds(values.dtype):
            raise TypeError(
                f"{title} is sparse with dtype {values.dtype}, which scipy cannot index. "
                "Build it as float32, and deliver it with dense=True and dtype=."
            )
        narrow = max(matrix.indices.itemsize, matrix.indptr.itemsize) <= 4
        index_dtype = np.int32 if narrow and max(matrix.shape) < 2**31 else np.int64
        indices, pointers = (
            np.require(a, index_dtype, ["C", "A"]) for a in (matrix.indices, matrix.indptr)
        )
        stored = slice(pointers[-1])
        self._matrix = csr(type(matrix), values[stored], indices[stored], pointers, matrix.shape[1])
        self._canonical = bool(self._matrix.has_canonical_format)
        self.shape, self.dtype = tuple(map(int, matrix.shape)), self._matrix.dtype

    @property
    def row_bytes(self) -> int:
        index_bytes: int = self._matrix.indices.itemsize
        stored: float = self._matrix.nnz / max(1, self.shape[0])
        return math.ceil(stored * (self.dtype.itemsize + index_bytes) + index_bytes)

    def stored_bound(self, batch_rows: int) -> int:
        """Return a count of stored values that a batch exceeds rarely or never."""
        lengths = np.diff(self._matrix.indptr)
        certain = batch_rows * int(lengths.max())
        likely = math.ceil(batch_rows * lengths.mean() + 6 * lengths.std() * math.sqrt(batch_rows))
        return max(1, certain if certain <= 2 * likely else likely)

    def take(self, rows: Rows) -> Column:
        taken = (_gather if _GATHERS else operator.getitem)(self._matrix, rows)
        if not self._canonical:
            taken.sum_duplicates()
        return taken


def _gather(matrix: Column, rows: Rows) -> Column:
    """Return `matrix[rows]` by the routine behind it, without checks that take half its time."""
    pointers = matrix.indptr
    ends = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(pointers[1:].take(rows) - pointers.take(rows), out=ends[1:])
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


def _check_structure(title: str, matrix: Any) -> None:
    """Refuse what would make scipy or torch read outside their arrays."""
    rows, columns = matrix.shape
    pointers, room = matrix.indptr, min(len(matrix.indices), len(matrix.data))
    fault = None
    if len(pointers) != rows + 1 or pointers[0] != 0 or pointers[-1] > room:
        fault = f"its indptr does not run over {rows} rows of {room} stored values"
    elif (pointers[1:] < pointers[:-1]).any():
        fault = "its indptr decreases"
    elif pointers[-1]:
        indices = matrix.indices[: pointers[-1]]
        low, high = indices.min(), indices.max()
        if low < 0 or high >= columns:
            fault = f"it has column {low if low < 0 else high} of {columns}"
    if fault:
        raise ValueError(f"{title} is not a valid CSR matrix: {fault}. Build it again.")
