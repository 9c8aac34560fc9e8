"""Rows in another dtype: promoted for a join, or cut down to some fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ndbatch.arrays import Array, DType, Rows
from ndbatch.casting import may_round, promoted
from ndbatch.columns import Column, RowSpec
from ndbatch.sources.protocol import Crop, Source
from ndbatch.sources.wrappers.base import RowWise


def converted(title: str, source: Source, dtype: DType) -> Source:
    """Return the source promoted to `dtype`. An integer that this would round is an error."""
    if source.spec.dtype == dtype:
        return source
    convert = partial(promoted, title, dtype=dtype)
    return Converted(
        source, source.spec.retyped(dtype), convert, may_round(source.spec.dtype, dtype)
    )


def with_fields(title: str, source: Source, names: Sequence[str], dtype: DType) -> Source:
    """Return the compound's fields `names` as the fields of `dtype`, one for one."""
    stored, pairs = source.spec.dtype, list(zip(dtype.names or (), names, strict=True))
    if stored == dtype and tuple(names) == dtype.names:
        return source

    def convert(values: Array) -> Array:
        out = np.zeros(values.shape, dtype)
        for new, old in pairs:
            out[new] = promoted(f"Field {old!r} of {title}", values[old], dtype[new].base)
        return out

    rounds = any(may_round(stored[old].base, dtype[new].base) for new, old in pairs)
    return Converted(source, source.spec.retyped(dtype), convert, rounds)


class Converted(RowWise):
    """The same rows, with each value converted by itself."""

    def __init__(
        self, inner: Source, spec: RowSpec, convert: Callable[[Array], Array], may_fail: bool
    ) -> None:
        super().__init__(inner, spec)
        self._convert, self.chunk_starts = convert, inner.chunk_starts
        if may_fail:
            # To keep it would convert a whole group at once, and so fail at another row's batch.
            self.hints = replace(self.hints, stable=False)

    def changed(self, column: Column) -> Column:
        return column.converted(self._convert, self.spec)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        self.inner.read_crop(rows, crop, stored := np.empty(out.shape, self.inner.spec.dtype))
        out[...] = self._convert(stored)
