"""pandas frames, series, indexes and arrays."""

from __future__ import annotations

import re
import sys
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.layouts import batch_axis
from ndbatch.sources.libraries import is_from
from ndbatch.sources.meaning import Categories
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.tables import arrow
from ndbatch.sources.tables.stack import Opener
from ndbatch.sources.watched import files_mapped_by, watched

_is_pandas = is_from({"pandas"})
_is_frame = is_from({"pandas"}, {"DataFrame"})
_INDEX = re.compile(r"__index_level_\d+__")


def is_column(value: Any) -> bool:
    """Say whether `value` is a series, an index or an array."""
    return _is_pandas(value) and getattr(value, "ndim", None) == 1 and hasattr(value, "shape")


def is_one_array(value: Any) -> bool:
    """Say whether `value` is a frame whose columns are all of one numpy dtype."""
    dtypes = set(value.dtypes) if _is_frame(value) else {None}
    alike = len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    return alike and not (
        value.columns.dtype.kind == "O" and any(map(is_index, value.columns.tolist()))
    )


def is_index(name: Any) -> bool:
    """Say whether this is the name under which pandas stores an index that has none."""
    return isinstance(name, str) and _INDEX.fullmatch(name) is not None


def open_array(title: str, frame: Any, layout: str) -> Source:
    """Return the source for a frame that `is_one_array`."""
    array, axis = np.asarray(frame), batch_axis(title, frame.shape, layout)
    return watched(ArraySource(array, axis), files_mapped_by(title, array))


def columns_of(frame: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it."""
    return [(name, partial(open_column, column)) for name, column in frame.items()]


def open_column(column: Any, title: str) -> Source:
    """Return the source for a series, an index or an array."""
    if column.dtype.name == "category":
        categorical = getattr(column, "array", column)
        categories = Categories(categorical.categories.tolist())
        return CategoricalSource.named(title, categorical.codes, categories)
    if hasattr(column.dtype, "pyarrow_dtype"):
        stored = sys.modules["pyarrow"].array(array := getattr(column, "array", column))
        if arrow.is_categorical(stored):
            return arrow.open_column(stored, title)
        if arrow.nests_gaps_in_integers(stored):  # numpy would make floats of the others.
            return _Column(column, np.fromiter(array, object, len(array)))
    if column.dtype.name.startswith("Sparse"):
        return _Sparse(getattr(column, "array", column))
    dtype = getattr(column.dtype, "numpy_dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        return _Column(column, np.asarray(column))
    # A nullable column: left to itself, pandas would make objects or floats of it.
    if dtype.kind == "f":
        return _Column(column, column.to_numpy(dtype, na_value=np.nan))
    values = column.to_numpy(dtype, na_value=dtype.type(0))
    return ArraySource(np.asarray(values), missing=np.asarray(column.isna()))


class _Column(ArraySource):
    def __init__(self, column: Any, values: Array) -> None:
        super().__init__(values)
        self._column = column

    def objects(self, rows: Rows) -> Array:
        """Return the rows for a table of objects, which holds pandas' own."""
        return np.asarray(self._column.array.take(rows).to_numpy(object))


class _Sparse(Source):
    """A sparse array, whose rows are spelled out as they are read."""

    def __init__(self, array: Any) -> None:
        self._places = array.sp_index.to_int_index().indices
        # The stored values and then the fill value, in the dtype that pandas gives the whole.
        gap = np.setdiff1d(np.arange(min(len(self._places) + 1, len(array))), self._places)[:1]
        self._values = np.asarray(array.take(np.append(self._places, gap)))
        dtype = self._values.dtype
        super().__init__(
            DenseSpec(array.shape, dtype), Hints("in memory", in_memory=True), reads=()
        )

    def take(self, rows: Rows) -> Dense:
        found = self._places.searchsorted(rows)
        stored = self._places.searchsorted(rows, "right") > found
        return Dense(self._values.take(np.where(stored, found, -1)))
