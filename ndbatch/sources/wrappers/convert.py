"""Rows in another dtype: promoted for a join, renumbered, or cut down to some fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows
from ndbatch.casting import may_round, promoted
from ndbatch.columns import Column, DenseSpec, RowSpec, dense_array
from ndbatch.sources.protocol import Crop, Source
from ndbatch.sources.wrappers.base import RowWise


def converted(title: str, source: Source, dtype: DType) -> Source:
    """Return the source promoted to `dtype`. An integer that this would round is an error."""
    if source.spec.dtype == dtype:
        return source
    convert = partial(promoted, title, dtype=dtype)
    return _Converted(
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
    return _Converted(source, source.spec.retyped(dtype), convert, rounds)


def relabelled(source: Source, categories: list[Any], dtype: DType) -> Source:
    """Return categorical codes as codes into `categories`, which has all of the source's own."""
    spec = source.spec
    assert isinstance(spec, DenseSpec) and spec.categories is not None
    if (spec.categories, spec.dtype) == (categories, dtype):
        return source
    code_of = {name: code for code, name in enumerate(categories)}
    codes = np.array([*map(code_of.get, spec.categories), -1], dtype)
    spec = replace(spec, dtype=dtype, categories=categories)
    return _Converted(source, spec, lambda values: codes[values.astype(np.int64)], False)


def as_names(source: Source) -> Source:
    """Return categorical codes as the names that they stand for."""
    spec = source.spec
    assert isinstance(spec, DenseSpec) and spec.categories is not None
    names = np.fromiter([*spec.categories, ""], object)
    missing = dense_array(source.take(np.arange(spec.shape[0]))) < 0 if spec.shape[0] else None
    spec = DenseSpec(
        spec.shape, names.dtype, None, missing if missing is None or missing.any() else None
    )
    return _Converted(source, spec, lambda values: names[values.astype(np.int64)], False)


class _Converted(RowWise):
    def __init__(
        self, inner: Source, spec: RowSpec, convert: Callable[[Array], Array], may_fail: bool
    ) -> None:
        super().__init__(inner, spec)
        self._convert = convert
        if may_fail:
            # A cache would convert a whole group at once, and so fail at another row's batch.
            self.hints = replace(self.hints, stable=False)

    def changed(self, column: Column) -> Column:
        return column.converted(self._convert, self.spec)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        self.inner.read_crop(rows, crop, stored := np.empty(out.shape, self.inner.spec.dtype))
        out[...] = self._convert(stored)
