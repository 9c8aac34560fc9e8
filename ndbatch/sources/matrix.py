"""Sparse matrices: scipy's, and those on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, csr, disjoint, index_dtype, is_number, native, pointers_for
from ndbatch.columns import Csr, CsrSpec, dense_array
from ndbatch.machine import require_memory
from ndbatch.sources.memory import ColumnSource
from ndbatch.sources.outline import require_rows_first
from ndbatch.sources.protocol import JOB_BYTES, Hints, RowGroups, Source
from ndbatch.sources.watched import files_mapped_by
from ndbatch.storage.bytes import map_of
from ndbatch.storage.layout import Piece

# --------------------------------------------------------------------------------------------------
# scipy's sparse matrices, and the checks that matrices on disk share with them.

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


# --------------------------------------------------------------------------------------------------
# CSR matrices on disk. Only their row pointers are held in memory.

# A row can lie across two chunks, so the chunk at a group's edge is decoded for both groups. With
# this many chunks in a group, that adds a quarter at most.
_GROUP_CHUNKS = 4
_UNCHUNKED_GROUP_VALUES = 2**14


def matrix_route(arrays: Sequence[Source]) -> str:
    """Say how a matrix whose values and columns are these is read."""
    return f"{' and '.join(dict.fromkeys(a.hints.route for a in arrays))}, as a sparse matrix"


class MatrixSource(Source):
    """A matrix whose stored values, and their columns, are two sources with one axis."""

    spec: CsrSpec

    def __init__(
        self,
        title: str,
        shape: tuple[int, ...],
        layout: str,
        arrays: tuple[Source, Source],
        pointers: Array,
    ) -> None:
        check_form(title, shape, layout)
        data, indices = (array.spec for array in arrays)
        flat = len(data.shape) == len(indices.shape) == 1 and is_number(data.dtype)
        if not flat or not {indices.dtype.kind, pointers.dtype.kind} <= set("iu"):
            raise ValueError(
                f"{title} is not a valid CSR matrix: its data must be numbers, and its indices and "
                "indptr integers, each on one axis. Build it again."
            )
        check_pointers(title, pointers, shape[0], min(data.shape[0], indices.shape[0]))
        self._title, self._arrays = title, arrays
        spec = CsrSpec(shape, native(data.dtype), pointers)
        chunk = max(array.pieces[0].chunk or 0 for array in arrays)
        hints, groups = Hints.over(arrays, matrix_route(arrays)), None
        if any(array.groups for array in arrays):
            values = _GROUP_CHUNKS * chunk or _UNCHUNKED_GROUP_VALUES
            # The two arrays are decoded one after the other.
            size = min(values, int(pointers[-1])) * max(data.dtype.itemsize, indices.dtype.itemsize)
            groups = replace(RowGroups.of_values(pointers, values), decoded_bytes=size)
            # An array's stored, decoded and unshuffled chunks, beside the job's rows.
            # A remote matrix is read two groups at a time.
            hints = replace(hints, work_bytes=4 * max(JOB_BYTES, size * (1 + hints.remote)))
        else:
            hints = replace(hints, threads=0, holds_gil=True)
        super().__init__(
            spec, hints, reads=arrays, groups=groups, pieces=[Piece(spec, chunk or None)]
        )

    def take(self, rows: Rows) -> Csr:
        starts, stops = self.spec.offsets(rows), self.spec.offsets(rows + 1)
        lengths = stops - starts
        if (filled := np.count_nonzero(lengths)) < len(rows):
            starts, stops = starts[lengths > 0], stops[lengths > 0]
        if filled and self.groups:  # Rows that follow one another are read as one run.
            starts, stops = disjoint(starts, stops)
        data, indices = [
            dense_array(array.take_runs(starts, stops)) if filled else np.empty(0, array.spec.dtype)
            for array in self._arrays
        ]
        check_indices(self._title, indices, self.spec.shape[1])
        return self.spec.column(data, indices, pointers_for(lengths))

    def request(self, starts: Rows, stops: Rows) -> int:
        starts, stops = self.spec.offsets(starts), self.spec.offsets(stops)
        if not (filled := stops > starts).any():
            return 0
        return sum(array.request(starts[filled], stops[filled]) for array in self._arrays)
