"""pandas, polars, Arrow and Hugging Face tables and columns, by position. None is imported."""

from __future__ import annotations

from typing import Any

from ndbatch.sources.layouts import require_rows_first
from ndbatch.sources.libraries import is_from
from ndbatch.sources.protocol import Source
from ndbatch.sources.tables import arrow, hugging_face, pandas, polars
from ndbatch.sources.tables.pandas import is_index, is_one_array
from ndbatch.sources.tables.stack import Opener, meaning_of, stacked, stacks

__all__ = [
    "Opener",
    "columns_of",
    "is_column",
    "is_one_array",
    "is_table",
    "meaning_of",
    "open_table",
    "stacked",
    "stacks",
]

_TABLES = [
    (is_from({"pandas"}, {"DataFrame"}), pandas.columns_of),
    (is_from({"polars"}, {"DataFrame"}), polars.columns_of),
    (is_from({"pyarrow"}, {"Table", "RecordBatch"}), arrow.columns_of),
    (is_from({"datasets"}, {"Dataset"}), hugging_face.columns_of),
]
_COLUMNS = [
    (pandas.is_column, pandas.open_column),
    (is_from({"polars"}, {"Series"}), polars.open_column),
    (is_from({"pyarrow"}, {"Array", "ChunkedArray"}), arrow.open_column),
    (is_from({"datasets"}, {"Column"}), hugging_face.open_column),
]


def is_table(value: Any) -> bool:
    """Say whether `value` is a table of named columns."""
    return any(recognises(value) for recognises, _ in _TABLES)


def is_column(value: Any) -> bool:
    """Say whether `value` is one column of such a table."""
    return any(recognises(value) for recognises, _ in _COLUMNS)


def columns_of(table: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it. pandas' unnamed index is none."""
    columns = next(split for recognises, split in _TABLES if recognises(table))(table)
    return [(name, opener) for name, opener in columns if not is_index(name)] or columns


def open_table(title: str, value: Any, layout: str) -> Source:
    """Return the source for a table, or for a column."""
    if is_one_array(value):
        return pandas.open_array(title, value, layout)
    if is_table(value):
        return stacked(title, len(value), columns_of(value), layout)
    source = next(opener for recognises, opener in _COLUMNS if recognises(value))(value, title)
    if len(source.spec.shape) > 1:
        require_rows_first(title, "a column of arrays", layout)
    return source
