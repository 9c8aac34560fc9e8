"""Hugging Face datasets and their columns, as the Arrow tables beneath them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from ndbatch.arrays import Rows, at
from ndbatch.columns import Column
from ndbatch.sources.libraries import is_from
from ndbatch.sources.meaning import Categories, Meaning
from ndbatch.sources.protocol import Source
from ndbatch.sources.tables import arrow
from ndbatch.sources.tables.stack import Opener

_is_class_label = is_from({"datasets"}, {"ClassLabel"})


def columns_of(dataset: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column that the dataset's format shows, and what opens it."""
    # They are in the table's order, since `shuffle` and `select` may sort the format's own list.
    shown = dataset.format
    names = set(dataset.column_names if shown["output_all_columns"] else shown["columns"])
    return [(n, partial(_open, dataset, [n])) for n in dataset.column_names if n in names]


def open_column(column: Any, title: str) -> Source:
    """Return the source for `dataset[name]`, or for a member of that."""
    names: list[str] = []
    while hasattr(column, "column_name"):
        names, column = [column.column_name, *names], column.source
    return _open(column, names, title)


def _open(dataset: Any, names: list[str], title: str) -> Source:
    if dataset.format["type"] == "custom":
        raise TypeError(
            f"{title} is from a Hugging Face dataset with a transform, which would not be applied. "
            "Pass the dataset to DataLoader, or drop the transform with .with_format(None)."
        )
    feature = dataset.features
    for name in names:
        feature = _inside_lists(feature)[name]
    if (decoded := _decoded(feature)) is not None:
        raise TypeError(
            f"{title} is a Hugging Face {type(decoded).__name__}, which only that library can "
            "decode. Pass the dataset to DataLoader or, for the stored bytes, cast the column to "
            f"{type(decoded).__name__}(decode=False)."
        )
    source = _values(dataset, names, title)
    if _is_class_label(leaf := _inside_lists(feature)) and source.spec.dtype.kind == "i":
        source.meaning = Meaning(Categories(list(leaf.names), numbered=True))
    elif nested := frozenset(_class_names(feature, ())):
        source.meaning = Meaning(nested=nested)
    return source


def _inside_lists(feature: Any) -> Any:
    while isinstance(feature, list) or hasattr(feature, "feature"):
        feature = feature[0] if isinstance(feature, list) else feature.feature
    return feature


def _class_names(feature: Any, path: tuple[str, ...]) -> Iterator[Any]:
    """Yield the path and the names of each `ClassLabel` in a feature."""
    if isinstance(feature := _inside_lists(feature), dict):
        for name, each in feature.items():
            yield from _class_names(each, (*path, name))
    elif _is_class_label(feature):
        yield path, tuple(feature.names)


def _decoded(feature: Any) -> Any:
    """Return a feature, or one inside it, whose values the dataset decodes as they are read."""
    if isinstance(feature := _inside_lists(feature), dict):
        return next(filter(None, map(_decoded, feature.values())), None)
    return feature if getattr(feature, "decode", False) else None


def _values(dataset: Any, names: list[str], title: str) -> Source:
    column = dataset.data.column(names[0])
    for name in names[1:]:
        column = sys.modules["pyarrow.compute"].struct_field(column, name)
    # `shuffle`, `select` and `filter` leave the table as it is, and note the rows.
    if dataset._indices is None:
        return arrow.open_column(column, title)
    rows = dataset._indices.column(0).to_numpy().astype("int64")
    try:
        return _Chosen(arrow.open_column(column, title), rows)
    except ValueError:  # The lists with gaps may be among the rows that were dropped.
        return arrow.open_column(column.take(rows), title)


class _Chosen(Source):
    def __init__(self, inner: Source, rows: Rows) -> None:
        super().__init__(inner.spec.chosen(rows), inner.hints, reads=[inner])
        self._inner, self._rows = inner, rows

    def take(self, rows: Rows) -> Column:
        return self._inner.take(at(self._rows, rows))
