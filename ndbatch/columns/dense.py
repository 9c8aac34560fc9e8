"""Rows of one shape."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, picked, spelled_out
from ndbatch.columns.protocol import MEMORY, Column, Cut, RowSpec, Space

_SAMPLED_ROWS = 16


class Dense(Column):
    """An array with its rows first."""

    __slots__ = ("values",)

    def __init__(self, values: Array) -> None:
        self.values = values

    def count(self) -> int:
        return len(self.values)

    def take(self, slots: Rows) -> Dense:
        return Dense(self.values.take(slots, 0))

    def put(self, starts: Rows, stops: Rows, rows: Dense, space: Space) -> None:
        space.write(self.values, starts, stops, rows.values)

    def places(self, starts: Rows, stops: Rows) -> list[tuple[Array, Rows, Rows]]:
        return [(self.values, starts, stops)]

    @classmethod
    def concat(cls, columns: Sequence[Dense]) -> Dense:
        arrays = [column.values for column in columns]
        return Dense(np.concatenate(arrays, dtype=arrays[0].dtype))

    def cut(self, how: Cut) -> Any:
        size, axis, convert, _ = how
        values = self.values if convert is None else convert(self.values)
        count = len(values)
        if count <= size and not axis:
            return [values]
        if not (count % size or axis):
            # Iterating over an array makes its views twice as fast as slicing does.
            return values.reshape(count // size, size, *values.shape[1:])
        batches = [values[start : start + size] for start in range(0, count, size)]
        return [np.moveaxis(batch, 0, axis).copy() for batch in batches] if axis else batches

    def row(self, slot: int) -> Any:
        return self.values[slot]

    def samples(self) -> Array:
        return self.values

    def converted(self, convert: Callable[[Array], Array], spec: RowSpec) -> Dense:
        return Dense(convert(self.values))

    def room(self, start: int, stop: int) -> Array:
        return self.values[start:stop]


@dataclass(frozen=True, eq=False)
class DenseSpec(RowSpec):
    """The rows of an array."""

    #: True where a nullable input has no value, if it has such gaps. What is stored there is junk.
    missing: Array | None = None

    @property
    def row_bytes(self) -> int:
        """The memory for one row, without any Python objects that it refers to."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def run_bytes(self, starts: Rows, stops: Rows) -> Rows:
        return (stops - starts) * self.row_bytes

    def bytes_of(self, rows: RowList) -> int:
        return len(rows) * self.row_bytes

    def allocate(self, rows: RowList, space: Space = MEMORY) -> Dense:
        return Dense(space.array((len(rows), *self.shape[1:]), self.dtype))

    def chosen(self, rows: RowList) -> DenseSpec:
        missing = None if self.missing is None else picked(self.missing, [rows], 0)
        missing = missing if missing is None or missing.any() else None
        return replace(super().chosen(rows), missing=missing)

    def cropped(self, axes: Sequence[RowList]) -> DenseSpec:
        """Describe these places on the later axes only."""
        missing = None if self.missing is None else picked(self.missing, axes)
        return replace(self, shape=(self.shape[0], *map(len, axes)), missing=missing)

    def joined(self, specs: Sequence[DenseSpec]) -> DenseSpec:
        if all(spec.missing is None for spec in specs):
            return super().joined(specs)
        masks = [np.zeros(s.shape, bool) if s.missing is None else s.missing for s in specs]
        return replace(super().joined(specs), missing=np.concatenate(masks))


def dense_array(column: Column) -> Array:
    """Return the array of a column that is known to be dense."""
    assert isinstance(column, Dense)
    return column.values


def object_bytes(take: Callable[[Rows], Column], rows: RowList, together: bool = False) -> int:
    """Estimate the memory of the Python objects in one of `rows`, from a few spread over them.

    They are read one by one, since each may be large, unless a server makes it better `together`.
    """
    sample, total = rows[:: max(1, -(-len(rows) // _SAMPLED_ROWS))], 0
    for own in spelled_out(sample).reshape((1, -1) if together else (-1, 1)):
        try:
            total += sum(map(sys.getsizeof, dense_array(take(own)).flat))
        except ConnectionError:  # Each of the others would take as long to fail.
            break
        except Exception:  # The batch that needs the row will report it.
            continue
    return total // max(1, len(sample))
