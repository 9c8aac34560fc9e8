"""Sparse matrices in a zarr store, or behind an array-like."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.allocation import stretches
from ndbatch.arrays import Rows, native, pointers_for
from ndbatch.columns import Csr, CsrSpec
from ndbatch.sources.array_like import SparseRows, alone, answer, open_array_like
from ndbatch.sources.genes import gene_names
from ndbatch.sources.libraries import is_from, package_of
from ndbatch.sources.matrix import MatrixSource
from ndbatch.sources.memory.csr import check_form, check_indices
from ndbatch.sources.protocol import JOB_BYTES, Hints, RowGroups, Source

_is_group = is_from({"zarr"}, {"Group"})
# Without chunks to go by, the rows are counted this many at a time.
_COUNTED_ROWS = 2**10


def is_zarr_group(value: Any) -> bool:
    """Say whether `value` is a group in a zarr store, or AnnData's wrapper of one."""
    return _is_group(_unwrapped(value))


def open_zarr_matrix(title: str, value: Any, layout: str) -> Source:
    """Return the source for a CSR matrix that AnnData wrote to a zarr store."""
    group = _unwrapped(value)
    if (kind := group.attrs.get("encoding-type")) != "csr_matrix":
        remedy = "Read it with anndata.io.read_elem(), and pass that."
        raise TypeError(
            f"{title} is the zarr group {group.path!r} ({kind or 'plain'}), which is not an "
            f"AnnData CSR matrix. {remedy if kind else 'Pass one of its arrays.'}"
        )
    data, indices = (open_array_like(title, group[name], "N") for name in ("data", "indices"))
    with alone():
        shape, pointers = tuple(map(int, group.attrs["shape"])), group["indptr"][:]
    return MatrixSource(
        f"{title}, zarr group {group.path!r},", shape, layout, (data, indices), pointers
    )


def zarr_gene_names(value: Any, count: int) -> list[str] | None:
    """Return the names of the columns of a matrix, dense or sparse, in a zarr store."""
    if package_of(type(item := _unwrapped(value))) != "zarr" or not item.path:
        return None
    with alone():
        return gene_names(
            sys.modules["zarr"].open_group(item.store, mode="r").get, item.path, count
        )


def open_dense_or_sparse(title: str, array: Any, layout: str) -> Source:
    """Return the source for an array-like, by whether its rows are sparse."""
    try:
        return open_array_like(title, array, layout)
    except SparseRows:
        return _SparseLike(title, array, layout)


def _unwrapped(value: Any) -> Any:
    return getattr(value, "group", value) if package_of(type(value)) == "anndata" else value


class _SparseLike(Source):
    """A buffer needs the rows' lengths beforehand, so they are all read once, to count them."""

    spec: CsrSpec

    def __init__(self, title: str, array: Any, layout: str) -> None:
        check_form(title, shape := tuple(map(int, array.shape)), layout)
        self._title, self._array = title, array
        chunks = (getattr(array, "chunks", None) or [None])[0]
        if isinstance(chunks, tuple):  # dask lists each chunk's rows.
            edges = np.unique(pointers_for(np.array(chunks)))
        else:
            step = chunks if isinstance(chunks, int) else _COUNTED_ROWS
            edges = np.array([0, *(stretch.stop for stretch in stretches(shape[0], step))])
        lengths = []
        for rows in map(slice, edges.tolist(), edges[1:].tolist()):
            lengths.append(np.diff((matrix := self._matrix(rows)).indptr))
        spec = CsrSpec(shape, native(matrix.dtype), pointers_for(np.concatenate(lengths)))
        size = int(spec.run_bytes(edges[:-1], edges[1:]).max()) if chunks else 0
        hints = Hints(
            f"indexing of a sparse {type(array).__name__}, a span at a time",
            foreign=True,
            threads=int(bool(chunks)),
            thread_bound=not chunks,
            scratch_bytes=3 * max(JOB_BYTES, size),
        )
        groups = RowGroups.at(edges, size) if chunks else RowGroups(1)
        super().__init__(spec, hints, reads=(), groups=groups)

    def take(self, rows: Rows) -> Csr:
        matrix, pointers = self._matrix(rows), pointers_for(self.spec.lengths(rows))
        if not np.array_equal(matrix.indptr, pointers) or matrix.dtype != self.spec.dtype:
            raise ValueError(
                f"{self._title} gave other rows than when the iterator was built. Build a new one "
                "after changing it."
            )
        check_indices(self._title, indices := matrix.indices[: pointers[-1]], self.spec.shape[1])
        return self.spec.column(matrix.data[: pointers[-1]].copy(), indices.copy(), pointers)

    def _matrix(self, rows: Rows | slice) -> Any:
        matrix = scipy.sparse.csr_matrix(answer(self._title, self._array, rows), copy=True)
        matrix.sum_duplicates()
        return matrix
