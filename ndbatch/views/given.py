"""`view`: any object that an iterator takes, as stored rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.lazy import cached_property
from ndbatch.memmaps import place_in_file, reduce_array
from ndbatch.sources import Source, hdf5, open_source, tables
from ndbatch.sources.layouts import layout_for, row_axis
from ndbatch.sources.outline import Origin, Outline
from ndbatch.sources.zarr_groups import zarr_folder, zarr_gene_names
from ndbatch.views.stored import Stored, Wanted, narrowed
from ndbatch.views.tables import Table

_TITLE = "The input of view()"


def given(value: Any, axis: int, title: str = _TITLE) -> Stored:
    """Return the stored rows of an input, which are on `axis`."""
    if hdf5.recognises(value):
        return _InOpenFile(title, value, axis)
    if scipy.sparse.issparse(value) and value.ndim == 2 and axis in (1, -1):
        return _Object(title, value.T, 0)
    if tables.is_table(value) and not tables.is_one_array(value) and axis in (0, -2):
        return Table(value)
    return _Object(title, value, axis)


class _Given(Stored):
    def __init__(self, value: Any, axis: int, outline: Outline) -> None:
        super().__init__(type(value).__name__, outline)
        self._value, self._axis = value, axis % len(outline.shape) * (outline.kind == "dense")
        self.transposed = bool(self._axis)

    def on_axis(self, axis: int) -> Stored:
        return super().on_axis(axis) if self._axis else given(self._value, axis)

    def origin(self) -> Origin:
        # Two inputs may be cached under one key, so the name has what else is known of this one.
        value, columns = self._value, ascii(self.columns)
        mapped = isinstance(value, np.ndarray) and place_in_file(value)
        name = getattr(value, "name", None)
        known = [zarr_folder(value), mapped, name if isinstance(name, str | int) else None]
        return Origin([self.name, str(self.outline), self._axis, columns, *known], None)


class _InOpenFile(_Given):
    """An h5py dataset or group. Each iterator opens a source of its own, to watch the file."""

    in_open_file = True

    def __init__(self, title: str, value: Any, axis: int) -> None:
        super().__init__(value, axis, hdf5.outline_of(title, value, axis))

    @cached_property
    def columns(self) -> list[Any] | None:
        shape = self.outline.shape
        return (
            None
            if self._axis or len(shape) != 2
            else hdf5.columns_of(_TITLE, self._value, shape[1])
        )

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, hdf5.open_item(title, self._value, layout_for(self._axis)), wanted)

    def origin(self) -> Origin:
        name, files = hdf5.origin_of(_TITLE, self._value)
        return Origin([*name, self._axis], files)


class _Object(_Given):
    """Anything else. Its source is opened once, since that may convert it."""

    def __init__(self, title: str, value: Any, axis: int) -> None:
        self._value, self._title, self._axis = value, title, 0
        if axis:
            shape = getattr(value, "shape", None) or self._source.spec.shape[:1]
            self._axis = row_axis(title, "dense", tuple(shape), axis)
        super().__init__(value, self._axis, Outline.of(self._source.spec))

    @cached_property
    def _source(self) -> Source:
        return open_source(self._title, self._value, layout_for(self._axis))

    @cached_property
    def columns(self) -> list[Any] | None:
        value, shape = self._value, self.outline.shape
        if self._axis or len(shape) != 2:
            return None
        return list(value.columns) if tables.is_table(value) else zarr_gene_names(value, shape[1])

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, self._source, wanted)

    def __getstate__(self) -> dict[str, Any]:
        value, state = self._value, super().__getstate__()
        if (
            isinstance(value, np.ndarray)
            and (way := reduce_array(value, "r")) is not NotImplemented
        ):
            state["_value"] = _Reduced(way)  # numpy would pickle all its values.
        return state


class _Reduced:
    def __init__(self, way: Any) -> None:
        self._way = way

    def __reduce__(self) -> Any:
        return self._way
