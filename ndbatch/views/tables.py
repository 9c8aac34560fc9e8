"""Tables whose columns have dtypes of their own, as stored rows."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.lazy import cached_property
from ndbatch.sources import Source, tables, wrappers
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin, Outline
from ndbatch.sources.tables.stack import table_dtype
from ndbatch.views.digest import digest_of
from ndbatch.views.stored import Stored, Wanted, narrowed


class Table(Stored):
    """All of a table. A column that is not chosen is never refused."""

    tabular = True

    def __init__(self, value: Any) -> None:
        self._value, objects = value, np.dtype(object)
        columns = self._openable()
        dtypes = [each.spec.dtype if each and tables.stacks(each) else objects for each in columns]
        nullable = any(each and getattr(each.spec, "missing", None) is not None for each in columns)
        shape = (len(value), len(dtypes))
        outline = Outline("dense", shape, table_dtype(dtypes), self._labelled(), nullable)
        super().__init__(type(value).__name__, outline)

    @cached_property
    def columns(self) -> list[Any]:
        """The names of its columns."""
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
        digests = [each and digest_of(each) for each in self._openable()]
        return Origin([self.name, str(self.outline), ascii(self.columns), digests], None)

    def of_columns(self, names: str | list[str]) -> Stored:
        return _Columns(self, names)

    def _labelled(self) -> Meaning:
        return tables.meaning_of(self.columns, self._openable())

    def _openable(self) -> list[Source | None]:
        """Return each column's source, or None for one that is refused."""
        found: list[Source | None] = [None] * len(self.columns)
        for place in range(len(found)):
            with suppress(TypeError, ValueError):
                found[place] = self.column(place)
        return found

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
        super().__init__(table.name, Outline.of(self._source.spec, self._labelled()))

    @cached_property
    def _source(self) -> Source:
        table, place_of = self._table, {n: place for place, n in enumerate(self._table.columns)}
        if isinstance(self._names, str):
            return table.column(place_of[self._names])
        return table.stack(table.name, [place_of[name] for name in self._names])

    def _labelled(self) -> Meaning:
        return self._source.meaning

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, self._source, wanted)

    def origin(self) -> Origin:
        return Origin([self.name, str(self.outline), digest_of(self._source)], None)

    def of_columns(self, names: str | list[str]) -> Stored:
        return _Columns(self._table, names)
