"""A table's columns side by side, in their common dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import Array, DType, Rows
from ndbatch.casting import holds_integers, may_round
from ndbatch.columns import Dense, DenseSpec, dense_array
from ndbatch.sources.layouts import batch_axis
from ndbatch.sources.meaning import Columns, Meaning
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.strided import Strided

#: From a column's title to its source.
Opener = Callable[[str], Source]

# One array is the faster to gather from. It is made if it takes at most this many times the
# columns' own memory, or little in all.
_MOST_GROWTH, _SMALL_BYTES = 2, 2**22


def stacked(title: str, rows: int, columns: Sequence[tuple[Any, Opener]], layout: str) -> Source:
    """Return the table of these columns, each given as its name and what opens it."""
    sources = [opener(f"Column {name!r} of {title}") for name, opener in columns]
    for (name, _), source in zip(columns, sources, strict=True):
        if not stacks(source):
            flat = isinstance(source.spec, DenseSpec) and not source.spec.shape[1:]
            kind = "categorical" if flat else "nested"
            raise TypeError(
                f"{title} has the {kind} column {name!r}. Pass that column as an input of its "
                f"own, such as view(table)[{name!r}], and the others as view(table)[[names]]."
            )
    table = _Table(rows, sources)
    dtype = table.spec.dtype
    for (name, _), source in zip(columns, sources, strict=True):
        parts = stretches(rows * may_round(source.spec.dtype, dtype))
        values = (dense_array(source.take(np.arange(s.start, s.stop))) for s in parts)
        if not all(holds_integers(dtype, each) for each in values):
            raise ValueError(
                f"{title} mixes dtypes, and {dtype} would round the integers in column {name!r}. "
                f"Pass that column as an input of its own, such as view(table)[{name!r}]."
            )
    axis, size = batch_axis(title, table.spec.shape, layout), table.spec.bytes_of(range(rows))
    own = sum(source.spec.bytes_of(range(rows)) for source in sources)
    held = all(isinstance(source, Strided) for source in sources) and not dtype.hasobject
    found: Source = table
    if axis or not size or size <= max(_SMALL_BYTES, _MOST_GROWTH * own * held):
        array = np.empty(table.spec.shape, dtype)
        for stretch in stretches(rows):
            array[stretch] = table.take(np.arange(stretch.start, stretch.stop)).values
        found = ArraySource(array, axis, table.spec.missing)
    if not axis:
        found.meaning = meaning_of([name for name, _ in columns], sources)
    return found


def stacks(column: Source) -> bool:
    """Say whether a column can stand beside others. Codes can, if they are numbers as well."""
    spec, categories = column.spec, column.meaning.categories
    flat = isinstance(spec, DenseSpec) and not spec.shape[1:]
    return flat and (categories is None or categories.numbered)


def meaning_of(names: Sequence[Any], columns: Sequence[Source | None]) -> Meaning:
    """Return the meaning of a table. A column that cannot be opened is None."""
    opened = [(name, each) for name, each in zip(names, columns, strict=True) if each]
    coded = {n: c for n, each in opened if stacks(each) and (c := each.meaning.categories)}
    nested = (((str(n), *at), own) for n, each in opened for at, own in each.meaning.nested)
    return Meaning(coded=coded, columns=Columns.of(names), nested=frozenset(nested))


def table_dtype(dtypes: Sequence[DType]) -> DType:
    """Return the dtype of a table whose columns have these."""
    distinct = set(dtypes)
    numeric = all(dtype.kind in "biufc" for dtype in distinct)
    return np.result_type(*distinct or [float]) if numeric else np.dtype(object)


class _Table(Source):
    spec: DenseSpec

    def __init__(self, rows: int, columns: list[Source]) -> None:
        self._columns, missing = columns, None
        specs = [column.spec for column in columns if isinstance(column.spec, DenseSpec)]
        if any(spec.missing is not None for spec in specs):
            present = np.zeros(rows, bool)
            missing = np.stack([present if s.missing is None else s.missing for s in specs], 1)
        spec = DenseSpec((rows, len(specs)), table_dtype([s.dtype for s in specs]), missing)
        super().__init__(spec, Hints("in memory, by column", in_memory=True), reads=columns)

    def take(self, rows: Rows) -> Dense:
        out = np.empty((len(rows), len(self._columns)), self.spec.dtype)
        for place, column in enumerate(self._columns):
            values = dense_array(column.take(rows))
            out[:, place] = _objects(column, values, rows) if out.dtype.hasobject else values
        return Dense(out)


def _objects(column: Source, values: Array, rows: Rows) -> Array:
    if (own := getattr(column, "objects", None)) is not None:
        objects: Array = own(rows)
        return objects
    # numpy turns nanosecond times into bare integers when it makes objects of them.
    return np.fromiter(values, object, len(values)) if values.dtype.kind in "mM" else values
