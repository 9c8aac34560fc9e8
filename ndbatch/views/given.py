"""`view`: any object that an iterator takes, as stored rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.lazy import cached_property
from ndbatch.memmaps import place_in_file, reduce_array
from ndbatch.sources import Source, hdf5, meaning_of, open_source, path_of, tables
from ndbatch.sources.array_like import is_xarray
from ndbatch.sources.layouts import layout_for, row_axis
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin, Outline
from ndbatch.sources.watched import files_mapped_by
from ndbatch.sources.zarr_folders import anchored, is_zarr_array
from ndbatch.views.digest import digest_of
from ndbatch.views.stored import Stored, Wanted, narrowed
from ndbatch.views.tables import Table
from ndbatch.views.unpack import Part, Unpack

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
