"""pandas, polars, Arrow and Hugging Face tables and columns, by position. None is imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows, at, pointers_for, stretches
from ndbatch.casting import holds_integers, may_round
from ndbatch.columns import Column, Dense, DenseSpec, dense_array
from ndbatch.foreign import is_from
from ndbatch.sources.join import join
from ndbatch.sources.meaning import Categories, Columns, Meaning
from ndbatch.sources.memory import (
    IN_MEMORY,
    ArraySource,
    CategoricalSource,
    Computed,
    ragged_source,
)
from ndbatch.sources.outline import batch_axis, require_rows_first
from ndbatch.sources.protocol import Hints, Source, Strided
from ndbatch.sources.watched import files_mapped_at, files_mapped_by, watched

# --------------------------------------------------------------------------------------------------
# A table's columns side by side, in their common dtype.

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


# --------------------------------------------------------------------------------------------------
# Arrow tables and arrays. They may be maps of files, so each chunk is read where it lies.


def _arrow_columns(table: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it. An index that pandas stored is none."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", ())
    pairs = zip(table.schema.names, table.columns, strict=True)
    columns: list[tuple[Any, Opener]] = [
        (n, partial(_open_arrow_column, each)) for n, each in pairs
    ]
    return [(name, opener) for name, opener in columns if name not in indexes] or columns


def _open_arrow_column(column: Any, title: str) -> Source:
    """Return the source for an array, chunked or not."""
    chunks = _chunks(column)
    if is_categorical(column):
        return _categorical(chunks, title)
    # pyarrow lets nobody write to a map of a file, or to memory that it has only borrowed.
    borrowed = (b for chunk in chunks for b in chunk.buffers() if b and not b.is_mutable)
    files = files_mapped_at(title, [buffer.address for buffer in borrowed])
    for file in files:
        file.check()
    source = join([_open_chunk(chunk, title) for chunk in chunks], "Arrow chunks", direct=True)
    return watched(source, files)


def is_categorical(column: Any) -> bool:
    """Say whether an array is of a dictionary type."""
    return bool(sys.modules["pyarrow"].types.is_dictionary(column.type))


def nests_gaps_in_integers(column: Any) -> bool:
    """Say whether an array of lists or structs lacks some of the integers in those."""
    waiting = [chunk for chunk in _chunks(column) if chunk.type.num_fields]
    for each in waiting:
        if each.null_count and sys.modules["pyarrow"].types.is_integer(each.type):
            return True
        if each.type.num_fields and hasattr(each, "flatten"):
            inner = [each.keys, each.items] if hasattr(each, "items") else each.flatten()
            waiting += inner if isinstance(inner, list) else [inner]
    return False


def _chunks(column: Any) -> list[Any]:
    return getattr(column, "chunks", [column]) or [sys.modules["pyarrow"].nulls(0, column.type)]


def _categorical(chunks: list[Any], title: str) -> Source:
    code_of: dict[Any, int] = {}
    dictionary, renumbered, codes = None, np.empty(0), []
    for chunk in chunks:
        if dictionary is None or not chunk.dictionary.equals(dictionary):  # Most share theirs.
            names = (dictionary := chunk.dictionary).to_pylist()
            listed = [
                -1 if name is None else code_of.setdefault(name, len(code_of)) for name in names
            ]
            renumbered = np.array([*listed, -1], np.int32)
        codes.append(renumbered[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
    return CategoricalSource.named(title, np.concatenate(codes), Categories(list(code_of)))


def _open_chunk(chunk: Any, title: str) -> Source:
    types, kind = sys.modules["pyarrow"].types, chunk.type
    missing = _to_numpy(chunk.is_null()) if chunk.null_count else None
    if types.is_floating(kind) or types.is_temporal(kind):
        return ArraySource(_to_numpy(chunk))
    if _is_arrow_number(kind):
        filled = (
            chunk.fill_null(False if types.is_boolean(kind) else 0) if chunk.null_count else chunk
        )
        return ArraySource(_to_numpy(filled), missing=missing)
    # A tensor is one list of its values, and one of Hugging Face's arrays is nested lists.
    shape = getattr(kind, "shape", None)
    levels = [chunk.storage if shape and None not in shape else chunk]
    while _is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    *lists, values = levels
    if not shape and all(types.is_fixed_size_list(each.type) for each in lists):
        shape = [each.type.list_size for each in lists]
    if not (_is_arrow_number(values.type) and (shape or len(lists) == 1)):
        return _as_objects(chunk, missing)
    if any(each.null_count for each in (lists if types.is_floating(values.type) else levels)):
        raise ValueError(
            f"{title} has a list that is missing, or a missing value in one. Drop those rows, or "
            "fill them, in Arrow first."
        )
    flat = _to_numpy(values)
    if shape:
        # Not `to_numpy_ndarray`, which scrambles the values if three axes trade places.
        order = getattr(kind, "permutation", None) or range(len(shape))
        return ArraySource(flat.reshape(len(chunk), *shape).transpose(0, *(1 + n for n in order)))
    pointers = chunk.offsets.to_numpy().astype(np.int64) if len(chunk) else np.zeros(1, np.int64)
    return ragged_source(flat, pointers - pointers[0], np.zeros((), flat.dtype))


def _is_arrow_number(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _to_numpy(chunk: Any) -> Array:
    return np.asarray(chunk.to_numpy(zero_copy_only=False))


def _as_objects(chunk: Any, missing: Array | None) -> Source:
    """Return text, or whatever else is not numbers, as objects that are made as they are read."""

    def make(rows: Rows) -> Array:
        return np.fromiter((chunk[row].as_py() for row in rows.tolist()), object, len(rows))

    # The size of such a row is not known, so few are gathered at once.
    hints = replace(IN_MEMORY, most_batches=4)
    return Computed(DenseSpec((len(chunk),), np.dtype(object), missing), make, hints)


# --------------------------------------------------------------------------------------------------
# Hugging Face datasets and their columns, as the Arrow tables beneath them.

_is_class_label = is_from({"datasets"}, {"ClassLabel"})


def _hugging_face_columns(dataset: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column that the dataset's format shows, and what opens it."""
    # They are in the table's order, since `shuffle` and `select` may sort the format's own list.
    shown = dataset.format
    names = set(dataset.column_names if shown["output_all_columns"] else shown["columns"])
    return [(n, partial(_open, dataset, [n])) for n in dataset.column_names if n in names]


def _open_hugging_face_column(column: Any, title: str) -> Source:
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
        return _open_arrow_column(column, title)
    rows = dataset._indices.column(0).to_numpy().astype("int64")
    try:
        return _Chosen(_open_arrow_column(column, title), rows)
    except ValueError:  # The lists with gaps may be among the rows that were dropped.
        return _open_arrow_column(column.take(rows), title)


class _Chosen(Source):
    def __init__(self, inner: Source, rows: Rows) -> None:
        super().__init__(inner.spec.chosen(rows), inner.hints, reads=[inner])
        self._inner, self._rows = inner, rows

    def take(self, rows: Rows) -> Column:
        return self._inner.take(at(self._rows, rows))


# --------------------------------------------------------------------------------------------------
# pandas frames, series, indexes and arrays.

_is_pandas = is_from({"pandas"})
_is_frame = is_from({"pandas"}, {"DataFrame"})
_INDEX = re.compile(r"__index_level_\d+__")


def _is_pandas_column(value: Any) -> bool:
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


def _open_pandas_array(title: str, frame: Any, layout: str) -> Source:
    """Return the source for a frame that `is_one_array`."""
    array, axis = np.asarray(frame), batch_axis(title, frame.shape, layout)
    return watched(ArraySource(array, axis), files_mapped_by(title, array))


def _pandas_columns(frame: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it."""
    return [(name, partial(_open_pandas_column, column)) for name, column in frame.items()]


def _open_pandas_column(column: Any, title: str) -> Source:
    """Return the source for a series, an index or an array."""
    if column.dtype.name == "category":
        categorical = getattr(column, "array", column)
        categories = Categories(categorical.categories.tolist())
        return CategoricalSource.named(title, categorical.codes, categories)
    if hasattr(column.dtype, "pyarrow_dtype"):
        stored = sys.modules["pyarrow"].array(array := getattr(column, "array", column))
        if is_categorical(stored):
            return _open_arrow_column(stored, title)
        if nests_gaps_in_integers(stored):  # numpy would make floats of the others.
            return _Column(column, np.fromiter(array, object, len(array)))
    if column.dtype.name.startswith("Sparse"):
        return _spelled_out(getattr(column, "array", column))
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


def _spelled_out(array: Any) -> Source:
    """Return a sparse array, whose rows are spelled out as they are read."""
    places = array.sp_index.to_int_index().indices
    # The stored values and then the fill value, in the dtype that pandas gives the whole.
    gap = np.setdiff1d(np.arange(min(len(places) + 1, len(array))), places)[:1]
    values = np.asarray(array.take(np.append(places, gap)))

    def make(rows: Rows) -> Array:
        found = places.searchsorted(rows)
        return values.take(np.where(places.searchsorted(rows, "right") > found, found, -1))

    return Computed(DenseSpec(array.shape, values.dtype), make)


# --------------------------------------------------------------------------------------------------
# polars frames and series.
#
# Each is converted when it is opened, since polars can hang in a forked worker.


def _polars_columns(frame: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it."""
    return [(column.name, partial(_open_polars_column, column)) for column in frame.get_columns()]


def _open_polars_column(series: Any, title: str) -> Source:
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
    if _is_polars_number(dtype):
        if dtype.is_float() or missing is None:
            return ArraySource(series.to_numpy())
        return ArraySource(series.fill_null(strategy="zero").to_numpy(), missing=missing)
    if dtype.is_temporal():
        return ArraySource(series.to_numpy())
    inner = dtype
    while inner == polars.Array:
        inner = inner.inner
    if _is_polars_number(inner):
        shape = (len(series), *dtype.shape)
        return ArraySource(_inner_values(series, series.reshape((-1,)), title).reshape(shape))
    if dtype == polars.List and _is_polars_number(dtype.inner):
        lengths = series.list.len().fill_null(0)
        values = _inner_values(series, series.filter(lengths > 0).explode(), title)
        pointers = pointers_for(lengths.to_numpy())
        return ragged_source(values[: pointers[-1]], pointers, np.zeros((), values.dtype))
    return ArraySource(np.fromiter(series, object, len(series)), missing=missing)


def _is_polars_number(dtype: Any) -> bool:
    return bool(dtype.is_integer() or dtype.is_float() or dtype == sys.modules["polars"].Boolean)


def _inner_values(series: Any, values: Any, title: str) -> Any:
    if series.null_count() or (values.null_count() and not values.dtype.is_float()):
        raise ValueError(
            f"{title} has a list that is missing, or a missing value in one. Drop those rows, or "
            "fill them, in polars first."
        )
    return values.to_numpy()


_TABLES = [
    (is_from({"pandas"}, {"DataFrame"}), _pandas_columns),
    (is_from({"polars"}, {"DataFrame"}), _polars_columns),
    (is_from({"pyarrow"}, {"Table", "RecordBatch"}), _arrow_columns),
    (is_from({"datasets"}, {"Dataset"}), _hugging_face_columns),
]
_COLUMNS = [
    (_is_pandas_column, _open_pandas_column),
    (is_from({"polars"}, {"Series"}), _open_polars_column),
    (is_from({"pyarrow"}, {"Array", "ChunkedArray"}), _open_arrow_column),
    (is_from({"datasets"}, {"Column"}), _open_hugging_face_column),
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
        return _open_pandas_array(title, value, layout)
    if is_table(value):
        return stacked(title, len(value), columns_of(value), layout)
    source = next(opener for recognises, opener in _COLUMNS if recognises(value))(value, title)
    if len(source.spec.shape) > 1:
        require_rows_first(title, "a column of arrays", layout)
    return source
