"""From the stored rows that were gathered to a view's own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, picked, spelled_out
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec, RowSpec
from ndbatch.views.recipe import Recipe
from ndbatch.views.step import Block


@dataclass(frozen=True, eq=False)
class Finish:
    """A `SourceView`'s `finish`."""

    title: str
    recipe: Recipe
    #: The rows as the source has them, and as the view does.
    stored: RowSpec
    spec: RowSpec
    #: Where the view's places are among the source's, on each later axis. `None` if they are all.
    #: Dense rows arrive cut down to these.
    picks: list[RowList] | None

    def __call__(self, column: Column, rows: Rows) -> Column:
        if isinstance(column, Csr):
            column = self._columns(column)
        if not isinstance(column, Dense):
            if not self.recipe.steps:
                return column
            return column.converted(
                lambda v: self._stepped(v.astype(self.stored.dtype), None, rows).values, self.spec
            )
        block = self._stepped(self._shaped(column.values, rows), self._missing(rows), rows)
        assert isinstance(self.spec, DenseSpec)
        if (missing := block.missing) is not None:
            known = self.spec.missing  # Those are for a later step to fill.
            if (missing if known is None else missing & ~known[rows]).any():
                raise self._has_gaps()
        return Dense(np.ascontiguousarray(block.values))

    def gaps(self, rows: Rows) -> Array | None:
        """Return where these rows are missing once the steps are done, without reading them."""
        missing = self._missing(rows) if self.recipe.nullable else None
        if missing is None:
            return None
        blank = np.zeros(missing.shape, self.stored.dtype)
        return self._stepped(blank, missing, rows, blank=True).missing

    def _has_gaps(self) -> ValueError:
        if not ((unpack := self.recipe.stored.unpack) and unpack.leaves_gaps):
            return has_gaps(self.title, self.spec)
        return ValueError(
            f"{self.title} has a gap, which integers cannot mark: a _FillValue, a missing_value, "
            f"or a step that was never written. Use .fillna(value) on the view of "
            f"{self.recipe.stored.name}. Or pass open_hdf5() or view() unpack=True for floats with "
            "NaN, or unpack=False for the stored values."
        )

    def _stepped(
        self, values: Array, missing: Array | None, rows: Rows, blank: bool = False
    ) -> Block:
        block = Block(self.title, values, missing, rows, self.recipe.rows, blank)
        for step in (None, *self.recipe.steps):
            if step is not None:
                step.apply(block)
            if block.missing is not None and block.values.dtype.kind not in "biuOSTU":
                block.values[block.missing] = "NaT" if block.values.dtype.kind in "mM" else np.nan
                block.missing = None
        return block

    def _shaped(self, values: Array, rows: Rows) -> Array:
        shape = self.spec.shape[1 : len(self.spec.shape) - len(self.recipe.added)]
        return (values if all(shape) else values[:0]).reshape(len(rows), *shape)

    def _missing(self, rows: Rows) -> Array | None:
        if not isinstance(self.stored, DenseSpec) or self.stored.missing is None:
            return None
        missing = self.stored.missing[self.recipe.rows.stored(rows)]
        return self._shaped(picked(missing, self.picks or ()), rows)

    def _columns(self, column: Csr) -> Column:
        column.make_canonical()  # Duplicates are summed in the stored dtype.
        if self.picks is not None:
            (places,) = self.picks
            matrix = column.matrix(0, len(column.pointers))[:, spelled_out(places)]
            width = replace(column.spec, shape=(column.spec.shape[0], len(places)))
            column = width.column(matrix.data, matrix.indices, matrix.indptr)
            column.make_canonical()
        if isinstance(self.spec, CsrSpec):
            return column
        return Dense(column.densified().values.astype(self.stored.dtype, copy=False))


def has_gaps(title: str, spec: RowSpec, of: str = "") -> ValueError:
    """Return the error for missing values. `of` spells the view of an input that is not one."""
    floats = f", or {of}.astype('float64') to get NaN" * (spec.dtype.kind in "biuf")
    return ValueError(
        f"{title} has missing values, which a batch cannot mark. Use {of}.fillna(value){floats}."
    )
