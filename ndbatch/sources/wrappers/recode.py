"""Categorical codes as other codes, or as the names that they stand for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows
from ndbatch.columns import Column, Dense, DenseSpec, dense_array
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.protocol import Source
from ndbatch.sources.wrappers.base import RowWise
from ndbatch.sources.wrappers.convert import Converted


@dataclass(frozen=True, eq=False)
class Recoding:
    """Puts `new[i]` in place of the code `old[i]`. The old codes ascend."""

    title: str
    old: Rows
    new: Array

    @classmethod
    def of(cls, title: str, new: Mapping[int, Any], dtype: DType) -> Recoding:
        """Return the recoding that puts `new[code]` in place of each code."""
        old = sorted(new)
        return cls(title, np.array(old), np.fromiter(map(new.get, old), dtype, len(old)))

    def __call__(self, codes: Array) -> Array:
        codes = np.where(codes == codes, codes, -1) if codes.dtype.kind in "fO" else codes
        places = self.old.searchsorted(codes).clip(0, len(self.old) - 1)
        if (unnamed := self.old[places] != codes).any():
            raise ValueError(
                f"{self.title} has the code {codes[unnamed][0]}, which has no name, so it cannot "
                "be matched with the other pieces. Leave its rows out, or use that piece by itself."
            )
        new: Array = self.new[places]
        return new


def recoded(source: Source, recoding: Recoding) -> Source:
    """Return the source with all its values recoded."""
    if isinstance(source, CategoricalSource):  # Its codes are in memory, and all have names.
        return source.recoded(recoding)
    return Converted(source, source.spec.retyped(recoding.new.dtype), recoding, may_fail=True)


def with_recoded(source: Source, recodings: Mapping[str | int, Recoding]) -> Source:
    """The same for some fields by name, or for some places on the last axis."""
    return _Columns(source, recodings) if recodings else source


def as_names(title: str, source: Source, name_of: Mapping[int, Any]) -> Source:
    """Return categorical codes as their names."""
    spec, count = source.spec, source.spec.shape[0]
    assert isinstance(spec, DenseSpec)
    missing = np.zeros(spec.shape, bool) if spec.missing is None else spec.missing
    if count and -1 not in name_of:
        missing = missing | (dense_array(source.take(np.arange(count))) == -1)
    recoding = Recoding.of(title, {-1: "", **name_of}, np.dtype(object))
    spec = DenseSpec(spec.shape, recoding.new.dtype, missing if missing.any() else None)
    return Converted(source, spec, recoding, may_fail=not isinstance(source, CategoricalSource))


class _Columns(RowWise):
    def __init__(self, inner: Source, recodings: Mapping[str | int, Recoding]) -> None:
        super().__init__(inner, inner.spec)
        self._recodings = recodings
        self.hints = replace(self.hints, stable=False)  # As for a `Converted` that may fail.

    def changed(self, column: Column) -> Column:
        values = dense_array(column).copy()
        for key, recoding in self._recodings.items():
            own = values[key] if isinstance(key, str) else values[..., key]
            np.copyto(own, recoding(own), "unsafe", where=own == own)
        return Dense(values)
