"""Lists of numbers or strings, and ranges."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows, at
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Hints, Source

# numpy pads every string to the longest. That is done at once if it adds this many characters a row
# at most, and otherwise a block at a time.
_MOST_PADDING = 16


def open_list(title: str, values: Sequence[Any], layout: str) -> Source:
    """Return the source for a list of numbers or of strings, with every value as it was."""
    if isinstance(values, range) and values and max(map(abs, (values[0], values[-1]))) < 2**62:
        return _Range(values)
    kinds = set(map(type, values))
    for text, code, nul in ((str, "U", "\0"), (bytes, "S", b"\0")):
        if kinds and all(issubclass(kind, text) for kind in kinds):
            return _texts(values, code, nul)
    if not all(issubclass(kind, numbers.Number | np.generic) for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(
            f"{title} is a list of {names}, which is ambiguous. For one input with these as its "
            "rows, pass np.asarray(...) of it, or Ragged(...) if they differ in length. For "
            "several inputs, pass a dict of arrays."
        )
    array = np.asarray(values)
    rounded = array.dtype.kind == "f" and any(
        isinstance(value, numbers.Integral) and int(value) != int(stored)
        for value, stored in zip(values, array.tolist(), strict=True)
    )
    if array.dtype.kind in "SU" or rounded:
        raise ValueError(
            f"{title} is a list whose values would change as one {array.dtype} array. "
            "Pass np.asarray(..., dtype=...) with the dtype that you mean."
        )
    return ArraySource(array)


def _texts(values: Sequence[Any], code: str, nul: Any) -> Source:
    objects, width = np.fromiter(values, object, len(values)), max(1, *map(len, values))
    if any(value.endswith(nul) for value in values):  # numpy's strings drop trailing NULs.
        return ArraySource(objects)
    if width > sum(map(len, values)) / len(values) + _MOST_PADDING:
        return _Texts(objects, np.dtype(f"{code}{width}"))
    array = np.asarray(values)
    # numpy spells some subclasses otherwise, such as an enum's members.
    return ArraySource(array if array.tolist() == list(values) else objects)


class _Texts(Source):
    def __init__(self, objects: Array, dtype: DType) -> None:
        super().__init__(
            DenseSpec(objects.shape, dtype), Hints("in memory", in_memory=True), reads=()
        )
        self._objects = objects

    def take(self, rows: Rows) -> Dense:
        return Dense(self._objects.take(rows).astype(self.spec.dtype))


class _Range(Source):
    def __init__(self, values: range) -> None:
        spec = DenseSpec((len(values),), np.dtype(np.int64))
        super().__init__(spec, Hints("in memory", in_memory=True), reads=())
        self._values = values

    def take(self, rows: Rows) -> Dense:
        return Dense(at(self._values, rows).astype(np.int64))
