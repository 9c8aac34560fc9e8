"""scipy's sparse matrices, and the checks that matrices on disk share with them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Array, csr, index_dtype, native
from ndbatch.columns import Csr, CsrSpec
from ndbatch.limits import require_memory
from ndbatch.sources.layouts import require_rows_first
from ndbatch.sources.memory.columns import ColumnSource
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.watched import files_mapped_by
from ndbatch.storage.pages import map_of

# What a row of a matrix in a file takes while its pointers are read and checked.
_INDEX_BYTES = 10


def open_sparse(title: str, matrix: Any, layout: str) -> Source:
    """Return the source for a scipy matrix of any format."""
    check_form(title, matrix.shape, layout)
    route = "in memory, sparse"
    if matrix.format != "csr":
        route += f" (converted once from {matrix.format.upper()} to CSR)"
        matrix = matrix.tocsr()
    shape = tuple(map(int, matrix.shape))
    arrays = (matrix.data, matrix.indices, matrix.indptr)
    files = [file for array in arrays for file in files_mapped_by(title, array)]
    for file in files:
        file.check()
    check_pointers(title, matrix.indptr, shape[0], min(len(matrix.indices), len(matrix.data)))
    stored = slice(matrix.indptr[-1])
    check_indices(title, matrix.indices[stored], shape[1])
    # scipy's routines would copy an array that is strided or byte-swapped at every call.
    narrow = max(matrix.indices.itemsize, matrix.indptr.itemsize) <= 4
    indices, pointers = (
        np.require(array, index_dtype(*shape) if narrow else np.int64, ["C", "A"])
        for array in (matrix.indices[stored], matrix.indptr)
    )
    spec = CsrSpec(shape, native(matrix.dtype), pointers, type(matrix))
    data = np.require(matrix.data[stored], spec.working_dtype, ["C", "A"])
    # scipy caches this fact on a matrix and trusts it, so ask a new one over the same arrays.
    canonical = csr(spec.kind, data, indices, pointers, shape[1]).has_canonical_format
    hints = Hints(route, in_memory=True, paged=any(map_of(a) is not None for a in (data, indices)))
    return ColumnSource(spec, Csr(spec, data, indices, pointers, bool(canonical)), hints, files)


def check_form(title: str, shape: tuple[int, ...], layout: str) -> None:
    """Refuse a sparse input that is not a matrix with its rows first."""
    if len(shape) != 2:
        raise ValueError(
            f"{title} is sparse with shape {shape}, but only two axes can be batched. "
            "Reshape it to (rows, columns)."
        )
    require_rows_first(title, "sparse", layout)


def check_pointer_count(title: str, shape: tuple[int, ...] | None, rows: int) -> None:
    """Refuse stored row pointers of this `shape`, before they are read."""
    if shape != (rows + 1,):
        raise _invalid(title, f"its indptr has shape {shape}, and so does not run over {rows} rows")
    remedy = "Join fewer rows or, if the matrix is not that tall, write it again."
    require_memory(f"The index of the {rows:,} rows of {title}", _INDEX_BYTES * rows, remedy)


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
