"""polars frames and series.

Each is converted when it is opened, since polars can hang in a forked worker.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import pointers_for
from ndbatch.sources.meaning import Categories
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Source
from ndbatch.sources.ragged import ragged_source
from ndbatch.sources.tables.stack import Opener


def columns_of(frame: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it."""
    return [(column.name, partial(open_column, column)) for column in frame.get_columns()]


def open_column(series: Any, title: str) -> Source:
    """Return the source for a series."""
    polars, dtype = sys.modules["polars"], series.dtype
    if arbitrary := dtype == polars.Categorical:
        series = series.cast(polars.String)
        series = series.cast(dtype := polars.Enum(series.drop_nulls().unique().sort()))
    if dtype == polars.Enum:
        codes = series.to_physical().cast(polars.Int64).fill_null(-1)
        categories = Categories(dtype.categories.to_list(), arbitrary=arbitrary)
        return CategoricalSource.named(title, codes.to_numpy(), categories)
    missing = series.is_null().to_numpy() if series.null_count() else None
    if _is_number(dtype):
        if dtype.is_float() or missing is None:
            return ArraySource(series.to_numpy())
        return ArraySource(series.fill_null(strategy="zero").to_numpy(), missing=missing)
    if dtype.is_temporal():
        return ArraySource(series.to_numpy())
    inner = dtype
    while inner == polars.Array:
        inner = inner.inner
    if _is_number(inner):
        shape = (len(series), *dtype.shape)
        return ArraySource(_inner_values(series, series.reshape((-1,)), title).reshape(shape))
    if dtype == polars.List and _is_number(dtype.inner):
        lengths = series.list.len().fill_null(0)
        values = _inner_values(series, series.filter(lengths > 0).explode(), title)
        pointers = pointers_for(lengths.to_numpy())
        return ragged_source(values[: pointers[-1]], pointers, np.zeros((), values.dtype))
    return ArraySource(np.fromiter(series, object, len(series)), missing=missing)


def _is_number(dtype: Any) -> bool:
    return bool(dtype.is_integer() or dtype.is_float() or dtype == sys.modules["polars"].Boolean)


def _inner_values(series: Any, values: Any, title: str) -> Any:
    if series.null_count() or (values.null_count() and not values.dtype.is_float()):
        raise ValueError(
            f"{title} has a list that is missing, or a missing value in one. Drop those rows, or "
            "fill them, in polars first."
        )
    return values.to_numpy()
