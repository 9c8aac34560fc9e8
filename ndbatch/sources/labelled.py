"""Arrays whose own library reads their attributes: xarray's and netCDF4's."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import DType, rows_first
from ndbatch.foreign import is_from
from ndbatch.sources.array_like import answer, array_like_lock, is_xarray, open_array_like
from ndbatch.sources.behind import files_behind
from ndbatch.sources.meaning import Axis, Categories, Columns, Meaning, Units
from ndbatch.sources.packing import ATTRIBUTES, SCALING, Convention, Packing
from ndbatch.sources.protocol import Source

is_netcdf4 = is_from({"netCDF4"}, {"Variable"})
_is_pandas = is_from({"pandas"})


def is_pandas_in_xarray(value: Any) -> bool:
    """A lazy AnnData's categorical and nullable columns are such."""
    return is_xarray(value) and value.ndim == 1 and _is_pandas(value.dtype)


def pandas_in(title: str, column: Any) -> Any:
    """Return the pandas array that such a column is."""
    files = files_behind(title, column)
    values = answer(title, column, slice(None), files)
    values = getattr(values, "array", values)
    # AnnData leaves out the categories that a slice does not use, which would change its codes.
    return values.set_categories(column.dtype.categories) if column.dtype == "category" else values


def meaning_in_xarray(array: Any, dtype: DType, axis: int, labels: bool) -> Meaning:
    """Return the meaning of an array that gives `dtype`, with its rows on `axis`."""
    coordinates = getattr(array, "coords", {}) if labels else {}
    axes = tuple(
        Axis.of(name, np.asarray(coordinates[name].values), Units.of(coordinates[name].attrs))
        if name in coordinates and coordinates[name].ndim == 1
        else Axis.of(name)
        for name in rows_first(array.dims, axis)[1:]
    )
    columns = None
    if len(axes) == 1 and axes[0].coordinates is not None:
        columns = Columns.at(axes[0].coordinates)
    columns = None if columns is None or columns.default else columns
    codes = (np.dtype(array.encoding.get("dtype", dtype)).metadata or {}).get("enum")
    categories, packing = Categories.of_enum(codes), _packing_in_xarray(array, dtype)
    return Meaning(categories, {}, columns, axes, Units.of(array.attrs), packing)


def _packing_in_xarray(array: Any, dtype: DType) -> Packing | None:
    """xarray moves the attributes that it has applied into `encoding`. It applies no range."""
    encoding = array.encoding
    if applied := {name: encoding[name] for name in SCALING if name in encoding}:
        packing = Packing.of(applied, dtype, "xarray")
        return packing and packing.decoded(name for name in ATTRIBUTES if name in array.attrs)
    default_fill = "original_shape" in encoding and "_FillValue" not in encoding  # It is netCDF.
    return Packing.of(array.attrs, dtype, "unmasked" if default_fill else "stored")


def open_netcdf4(title: str, variable: Any, layout: str) -> Source:
    """Return the source for a netCDF4 variable."""
    return open_array_like(title, NetcdfVariable(variable), layout)


def meaning_in_netcdf4(variable: Any, axis: int, labels: bool) -> Meaning:
    """Return the meaning of a netCDF4 variable with its rows on `axis`."""
    with array_like_lock(variable):
        attributes, packing = _attributes(variable), None
        axes = tuple(_axis(each, labels) for each in rows_first(variable.get_dims(), axis)[1:])
        if isinstance(dtype := variable.dtype, np.dtype):
            convention: Convention = "masked" if variable.scale and variable.mask else "unmasked"
            packing = Packing.of(attributes, dtype, convention)
        unpacked = packing and variable.scale and not _keeps_integers(variable)
        if packing and unpacked and (variable.mask or packing.scaled):
            packing = packing.decoded(() if variable.mask else ["its gaps"])
        categories = Categories.of_enum(getattr(variable.datatype, "enum_dict", None))
        return Meaning(categories, axes=axes, units=Units.of(attributes), packing=packing)


class NetcdfVariable:
    """A variable whose gaps are NaN or, among integers, the markers that `Packing` knows."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self._packed = variable.scale and not _keeps_integers(variable)

    def chunking(self) -> Any:
        """Return a chunk's length on each axis, if it has chunks."""
        return getattr(self._variable, "chunking", str)()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):  # A lone masked value would have no dtype.
            return self[key : key + 1][0]
        if not isinstance(values := self._variable[key], np.ma.MaskedArray):
            return values
        if values.dtype.kind in "iu" and self._packed:  # Its scale is an integer.
            values = values.astype(np.float64)
        if values.dtype.kind == "f":
            return values.filled(np.nan)
        return values.data if self._variable.scale and values.dtype.kind in "iu" else values


def _keeps_integers(variable: Any) -> bool:
    """Say whether netCDF4 gives a variable's stored integers. A lone idle factor leaves them."""
    factors = {name: each for name, each in _attributes(variable).items() if name in SCALING}
    idle = [np.array_equal(each, int(name == "scale_factor")) for name, each in factors.items()]
    return (
        isinstance(variable.dtype, np.dtype)
        and variable.dtype.kind in "iu"
        and idle in ([], [True])
    )


def _attributes(variable: Any) -> dict[str, Any]:
    return {name: variable.getncattr(name) for name in variable.ncattrs()}


def _axis(dimension: Any, labels: bool) -> Axis:
    variable = dimension.group().variables.get(dimension.name) if labels else None
    if variable is None or variable.dimensions != (dimension.name,):
        return Axis.of(dimension.name)
    return Axis.of(dimension.name, np.asarray(variable[:]), Units.of(_attributes(variable)))
