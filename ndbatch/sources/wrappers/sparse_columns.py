"""Some columns of a sparse matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ndbatch.arrays import RowList, index_dtype, is_all, spelled_out
from ndbatch.columns import Column, Csr, CsrSpec
from ndbatch.limits import require_memory
from ndbatch.sources.protocol import Source
from ndbatch.sources.wrappers.base import RowWise


def with_columns(source: Source, columns: RowList) -> Source:
    """Return a source of these columns, none of them twice. A column of -1 is all zeros."""
    return source if is_all(columns, source.spec.shape[1]) else _Columns(source, columns)


class _Columns(RowWise):
    spec: CsrSpec

    def __init__(self, inner: Source, columns: RowList) -> None:
        spec, remedy = inner.spec, "Choose them in transform=."
        require_memory(
            f"To choose among {spec.shape[1]:,} columns",
            8 * spec.shape[1] + 40 * len(columns),
            remedy,
        )
        columns = spelled_out(columns)
        assert isinstance(spec, CsrSpec)
        places = np.flatnonzero(columns >= 0)
        self._drops = len(places) < spec.shape[1]
        self._ascends = bool((np.diff(columns[places]) > 0).all())
        # Where each stored column goes, or -1.
        self._places = np.full(spec.shape[1], -1, index_dtype(len(columns)))
        self._places[columns[places]] = places
        shape, bounded = (spec.shape[0], len(columns)), spec.bounded or self._drops
        super().__init__(inner, replace(spec, shape=shape, bounded=bounded))

    def changed(self, column: Column) -> Csr:
        assert isinstance(column, Csr)
        data, indices, pointers = column.data, self._places.take(column.indices), column.pointers
        if self._drops:
            kept = np.flatnonzero(indices >= 0)
            data, indices, pointers = (
                data.take(kept),
                indices.take(kept),
                kept.searchsorted(pointers),
            )
        rows = self.spec.column(data, indices, pointers)
        rows.canonical = column.canonical and self._ascends
        return rows
