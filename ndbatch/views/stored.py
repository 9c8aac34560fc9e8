"""The stored rows beneath a view: a table, or any other object."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Array, stretches
from ndbatch.columns import Column, Csr, RaggedRows, dense_array
from ndbatch.lazy import cached_property
from ndbatch.reading.store import take_now
from ndbatch.sources import (
    JOB_BYTES,
    Source,
    hdf5,
    meaning_of,
    narrow,
    open_source,
    path_of,
    tables,
)
from ndbatch.sources.array_like import is_xarray
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.memory import ArraySource
from ndbatch.sources.outline import Origin, Outline, layout_for, row_axis
from ndbatch.sources.protocol import Strided
from ndbatch.sources.tables import table_dtype
from ndbatch.sources.watched import files_mapped_by
from ndbatch.sources.zarr_files import anchored, is_zarr_array
from ndbatch.storage.bytes import place_in_file, reduce_array
from ndbatch.views.finishing import Part, Unpack
from ndbatch.views.recipe import Stored, Wanted, narrowed

# --------------------------------------------------------------------------------------------------
# What a cache knows an input by, where no file's size and time can tell.

_SPREAD_ROWS = 16
_MOST_ROWS = 2**16


def digest_of(source: Source, in_memory: bool = False) -> str:
    """Return a digest of all its values if they are in memory, and otherwise of a few rows."""
    if isinstance(source, Strided) and 0 in (array := source.array()).strides:
        # A broadcast array may stand for far more values than it holds.
        held = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        source = (
            ArraySource(held, missing=source.spec.missing) if source.hints.in_memory else source
        )
    count, digest = source.spec.shape[0], hashlib.sha256()
    if in_memory or source.hints.in_memory:
        step = JOB_BYTES * count // max(1, source.spec.bytes_of(range(count)))
        runs = (np.arange(s.start, s.stop) for s in stretches(count, min(1 + step, _MOST_ROWS)))
    else:
        spread = np.unique(np.linspace(0, count - 1, min(count, _SPREAD_ROWS)).astype(np.int64))
        runs = (spread[n : n + 1] for n in range(len(spread)))
    for rows in runs:
        for array in _arrays(take_now(source, rows)):
            digest.update(_bytes(array))
    if (missing := getattr(source.spec, "missing", None)) is not None:
        digest.update(_bytes(missing))
    return digest.hexdigest()


def _arrays(column: Column) -> Iterator[Array]:
    if isinstance(column, Csr):
        yield from (column.data, column.indices, column.pointers)
    elif isinstance(column, RaggedRows):
        yield from (column.end_to_end(), column.stops - column.starts)
    else:  # Each field by itself, since the bytes between them are junk.
        values = dense_array(column)
        yield from (values[name] for name in values.dtype.names) if values.dtype.names else [values]


def _bytes(array: Array) -> bytes:
    return ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()


# --------------------------------------------------------------------------------------------------
# `view`: any object that an iterator takes, as stored rows.

_TITLE = "The input of view()"


def given(value: Any, axis: int, unpack: bool | None, title: str = _TITLE) -> Stored:
    """Return the stored rows of an input, which are on `axis`."""
    if hdf5.recognises(value):
        return _InOpenFile(title, value, axis, unpack)
    if scipy.sparse.issparse(value) and value.ndim == 2 and axis in (1, -1):
        return _Object(title, value.T, 0, unpack)
    by_column = tables.is_table(value) and not tables.is_one_array(value) and axis in (0, -2)
    return Table(value) if by_column and not unpack else _Object(title, value, axis, unpack)


def opened(title: str, value: Any, axis: int, source: Source) -> Stored:
    """The same for an input whose source is open, for the one iterator that has opened it."""
    return _Object(title, value, axis, None, source)


class _Given(Stored):
    def __init__(
        self, title: str, value: Any, axis: int, outline: Outline, unpack: bool | None
    ) -> None:
        part = Part.of(title, outline, unpack)
        super().__init__(type(value).__name__, part.outline, unpack=Unpack.of([part]))
        self._value = anchored(value)
        self._axis = axis % len(outline.shape) * (outline.kind == "dense")
        self._unpack, self.transposed = unpack, bool(self._axis)
        self.paths = (path,) if (path := path_of(value)) else ()

    def remade(self, axis: int | None, unpack: bool | None) -> Stored:
        if axis is not None and self._axis:
            return super().remade(axis, unpack)
        return given(self._value, axis or self._axis, self._unpack if unpack is None else unpack)


class _InOpenFile(_Given):
    """An h5py dataset or group. Each iterator opens a source of its own, to watch the file."""

    in_open_file = True

    def __init__(self, title: str, value: Any, axis: int, unpack: bool | None) -> None:
        super().__init__(title, value, axis, hdf5.outline_of(title, value, axis), unpack)

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, hdf5.open_item(title, self._value, layout_for(self._axis)), wanted)

    def origin(self) -> Origin:
        name, files = hdf5.origin_of(_TITLE, self._value)
        if files is None:
            name.append(digest_of(hdf5.open_item(_TITLE, self._value, layout_for(self._axis))))
        return Origin([*name, self._axis], files)

    def _labelled(self) -> Meaning:
        return hdf5.meaning_of(_TITLE, self._value, self._axis, labels=True)


class _Object(_Given):
    """Anything else. Its source is opened once, since that may convert it."""

    def __init__(
        self, title: str, value: Any, axis: int, unpack: bool | None, source: Source | None = None
    ) -> None:
        self._value, self._title, self._axis = value, title, 0
        if source is not None:
            self._source, self._axis = source, axis
        elif axis:
            shape = getattr(value, "shape", None) or open_source(title, value, "N").spec.shape[:1]
            self._axis = row_axis(title, "dense", tuple(shape), axis)
        meaning = meaning_of(title, value, self._source, self._axis)
        super().__init__(title, value, self._axis, Outline.of(self._source.spec, meaning), unpack)

    @cached_property
    def _source(self) -> Source:
        return open_source(self._title, self._value, layout_for(self._axis))

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, self._source, wanted)

    def origin(self) -> Origin:
        # Two inputs may be cached under one key, so the name has what else is known of this one.
        value, name = self._value, getattr(self._value, "name", None)
        known = [
            ascii(self.meaning.columns),
            self.paths,
            isinstance(value, np.ndarray) and place_in_file(value),
            name if isinstance(name, str | int) else None,
            repr(value) if isinstance(value, range) else digest_of(self._source, _in_memory(value)),
        ]
        return Origin([self.name, str(self.outline), self._axis, *known], None)

    def _labelled(self) -> Meaning:
        return meaning_of(self._title, self._value, self._source, self._axis, labels=True)

    def __getstate__(self) -> dict[str, Any]:
        value, state = self._value, super().__getstate__()
        if (
            isinstance(value, np.ndarray)
            and (way := reduce_array(value, "r")) is not NotImplemented
        ):
            state["_value"] = _Reduced(way)  # numpy would pickle all its values.
        return state


def _in_memory(value: Any) -> bool:
    """Say whether an array of xarray's or zarr's has all its values there."""
    if is_xarray(value):
        data = getattr(value, "variable", value)._data
        return isinstance(data, np.ndarray) and not files_mapped_by(_TITLE, data)
    return is_zarr_array(value) and type(value.store).__name__ in ("MemoryStore", "KVStore")


class _Reduced:
    def __init__(self, way: Any) -> None:
        self._way = way

    def __reduce__(self) -> Any:
        return self._way


# --------------------------------------------------------------------------------------------------
# Tables whose columns have dtypes of their own, as stored rows.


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
        source = narrow.converted(title, self.stack(title, wanted.axes[0]), self.outline.dtype)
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
