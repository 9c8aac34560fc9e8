"""Array-likes whose rows are sparse, as a lazy AnnData's are."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.allocation import stretches
from ndbatch.arrays import Rows, native, pointers_for
from ndbatch.columns import Csr, CsrSpec
from ndbatch.sources.array_like import SparseRows, answer, chunks_of, open_array_like
from ndbatch.sources.behind import files_behind
from ndbatch.sources.memory.csr import check_form, check_indices
from ndbatch.sources.protocol import JOB_BYTES, Hints, RowGroups, Source
from ndbatch.stats import count_read

# Without chunks to go by, the rows are counted this many at a time.
_COUNTED_ROWS = 2**10


def open_dense_or_sparse(title: str, array: Any, layout: str) -> Source:
    """Return the source for an array-like, by whether its rows are sparse."""
    try:
        return open_array_like(title, array, layout)
    except SparseRows:
        return _SparseLike(title, array, layout)


class _SparseLike(Source):
    """A buffer needs the rows' lengths beforehand, so they are all read once, to count them."""

    spec: CsrSpec

    def __init__(self, title: str, array: Any, layout: str) -> None:
        check_form(title, shape := tuple(map(int, array.shape)), layout)
        self._title, self._array, self._watched = title, array, files_behind(title, array)
        chunks = (chunks_of(array) or [None])[0]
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
            f"indexing of a sparse {type(array).__name__}",
            foreign=True,
            threads=int(bool(chunks)),
            thread_bound=not chunks,
            work_bytes=3 * max(JOB_BYTES, size),
        )
        groups = RowGroups.at(edges, size) if chunks else RowGroups(1)
        super().__init__(spec, hints, reads=self._watched, groups=groups)

    def take(self, rows: Rows) -> Csr:
        matrix, pointers = self._matrix(rows), pointers_for(self.spec.lengths(rows))
        if not np.array_equal(matrix.indptr, pointers) or matrix.dtype != self.spec.dtype:
            raise ValueError(
                f"{self._title} gave other rows than when the iterator was built. Build a new one "
                "after changing it."
            )
        check_indices(self._title, indices := matrix.indices[: pointers[-1]], self.spec.shape[1])
        assert self.groups is not None
        chunks = len(np.unique(self.groups.of(rows))) if self.groups.edges is not None else 0
        count_read(self.spec.bytes_of(rows), chunks)
        return self.spec.column(matrix.data[: pointers[-1]].copy(), indices.copy(), pointers)

    def _matrix(self, rows: Rows | slice) -> Any:
        matrix = scipy.sparse.csr_matrix(
            answer(self._title, self._array, rows, self._watched), copy=True
        )
        matrix.sum_duplicates()
        return matrix
