"""Tables whose columns have dtypes of their own, as stored rows."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.lazy import cached_property
from ndbatch.sources import Source, tables, wrappers
from ndbatch.sources.outline import Origin, Outline
from ndbatch.sources.tables.stack import table_dtype
from ndbatch.views.stored import Stored, Wanted, narrowed


class Table(Stored):
    """All of a table. A column that is not chosen is never refused."""

    tabular = True

    def __init__(self, value: Any) -> None:
        self._value, dtypes, nullable = value, [], False
        for place in range(len(self.columns)):
            dtypes.append(np.dtype(object))
            with suppress(TypeError, ValueError):
                own = Outline.of(self.column(place).spec)
                nullable |= own.nullable
                if len(own.shape) == 1 and own.categories is None:
                    dtypes[-1] = own.dtype
        shape = (len(value), len(dtypes))
        outline = Outline("dense", shape, table_dtype(dtypes), None, nullable)
        super().__init__(type(value).__name__, outline)

    @cached_property
    def columns(self) -> list[Any]:
        return [name for name, _ in self._openers]

    def column(self, place: int, title: str = "") -> Source:
        """Return one column's source."""
        if place not in self._opened:
            name, opener = self._openers[place]
            self._opened[place] = opener(
                title or f"Column {name!r} of {type(self._value).__name__}"
            )
        return self._opened[place]

    def stack(self, title: str, places: Any) -> Source:
        """Return some columns side by side."""
        chosen = [(self.columns[place], partial(self.column, place)) for place in places]
        return tables.stacked(title, len(self._value), chosen, "N")

    def open(self, title: str, wanted: Wanted) -> Source:
        source = wrappers.converted(title, self.stack(title, wanted.axes[0]), self.outline.dtype)
        return narrowed(title, source, replace(wanted, axes=(range(len(wanted.axes[0])),)))

    def origin(self) -> Origin:
        return Origin([self.name, str(self.outline), ascii(self.columns)], None)

    def of_columns(self, names: str | list[str]) -> Stored:
        return _Columns(self, names)

    @cached_property
    def _openers(self) -> list[tuple[Any, tables.Opener]]:
        return tables.columns_of(self._value)

    @cached_property
    def _opened(self) -> dict[int, Source]:
        return {}


class _Columns(Stored):
    """One column of a table, or several."""

    def __init__(self, table: Table, names: str | list[str]) -> None:
        self._table, self._names, self.tabular = table, names, not isinstance(names, str)
        super().__init__(table.name, Outline.of(self._source.spec))

    @cached_property
    def _source(self) -> Source:
        table, place_of = self._table, {n: place for place, n in enumerate(self._table.columns)}
        if isinstance(self._names, str):
            return table.column(place_of[self._names])
        return table.stack(table.name, [place_of[name] for name in self._names])

    @cached_property
    def columns(self) -> list[Any] | None:
        return None if isinstance(self._names, str) else self._names

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, self._source, wanted)

    def origin(self) -> Origin:
        return self._table.origin()

    def of_columns(self, names: str | list[str]) -> Stored:
        return _Columns(self._table, names)
