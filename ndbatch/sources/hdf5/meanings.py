"""What the numbers in an HDF5 dataset or group stand for."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import DType, is_number, rows_first
from ndbatch.sources.annotations import Tree, coded_fields, columns_in
from ndbatch.sources.hdf5 import encodings, netcdf
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.sources.hdf5.open import checked_matrix, opened_item, read_whole
from ndbatch.sources.hdf5.variable_length import values_dtype
from ndbatch.sources.libraries import is_from
from ndbatch.sources.meaning import Axis, Categories, Meaning, Units
from ndbatch.sources.packing import ATTRIBUTES, Convention, Packing

_READ = (*ATTRIBUTES, "units", "calendar")
_is_cast = is_from({"h5py"}, {"AsTypeView", "AstypeWrapper"})


def meaning_of(title: str, value: Any, axis: int, labels: bool = False) -> Meaning:
    """Return the meaning of `value`, if its rows are on `axis`, with or without its `labels`."""
    with H5PY_LOCK:
        item = opened_item(title, value)
        tree = _tree(title, item)
        if categorical := encodings.categorical(item):
            return Meaning(tree.categories(categorical[1]))
        if isinstance(item, h5py.Dataset):
            meaning = _of_dataset(title, item, axis, labels, tree)
            shape = rows_first(item.shape, axis) if item.ndim == 2 and axis < 2 else ()
        else:
            meaning, shape = (
                Meaning(),
                () if encodings.nullable(item) else checked_matrix(title, item),
            )
        if labels and shape:
            return replace(
                meaning, columns=columns_in(tree, axis, shape[1], isinstance(item, h5py.Group))
            )
        return meaning


def meaning_in_wrapper(title: str, wrapper: Any, dtype: DType) -> Meaning:
    """Return the meaning of what a dataset's `astype`, `asstr` or `fields` gives as `dtype`."""
    with H5PY_LOCK:
        dataset = wrapper._dset
        meaning = meaning_of(title, dataset, 0)
        if (field := getattr(wrapper, "extract_field", None)) is not None:
            return Meaning(meaning.coded.get(field))
        coded = {name: each for name, each in meaning.coded.items() if name in (dtype.names or ())}
        return Meaning(meaning.categories, coded, units=meaning.units)


def cast_in(value: Any) -> tuple[Any, DType] | None:
    """Return the dataset and the dtype of h5py's `astype`, if that hides how to unpack it."""
    if not _is_cast(value):
        return None
    with H5PY_LOCK:
        packed = meaning_of("A dataset", value._dset, 0).packing
    return (value._dset, value._dtype) if packed and is_number(value._dtype) else None


def _of_dataset(title: str, dataset: Any, axis: int, labels: bool, tree: Tree) -> Meaning:
    values = values_dtype(dataset)
    dtype = dataset.dtype.base if values is None else values
    attributes, variable = _attributes(dataset), netcdf.is_variable(dataset)
    linked = encodings.old_categories(dataset)
    categories = _enum(dtype) if linked is None else tree.categories(linked)
    fields = ((name, _enum(dtype[name].base)) for name in dtype.names or ())
    coded = {name: each for name, each in fields if each} | coded_fields(tree, dtype)
    convention: Convention = "netcdf" if variable else "other"
    packing, axes = Packing.of(attributes, dtype, convention), []
    if variable and values is None and not dataset.dtype.shape and dataset.shape:
        later = rows_first(tuple(netcdf.dimensions(dataset)), axis)[1:]
        axes = [_axis(title, dimension, labels) for dimension in later]
        if packing:
            unwritten = netcdf.unwritten(dataset, netcdf.full_shape(dataset), axis)
            packing = replace(packing, unwritten=unwritten)
    return Meaning(categories, coded, None, tuple(axes), Units.of(attributes), packing)


def _enum(dtype: DType) -> Categories | None:
    return Categories.of_enum(h5py.check_enum_dtype(dtype))


def _axis(title: str, dimension: Any, labels: bool) -> Axis:
    if dimension is None:
        return Axis()
    name = posixpath.basename(dimension.name or "") or None
    if not labels or (variable := netcdf.coordinates(dimension)) is None:
        return Axis.of(name)
    values, attributes = read_whole(title, variable), _attributes(variable)
    unwritten = np.full(netcdf.full_shape(variable)[0] - len(values), netcdf.fill_value(variable))
    values = np.append(values, unwritten.astype(values.dtype))
    return Axis.stored(name, values, attributes, Packing.of(attributes, values.dtype, "netcdf"))


def _attributes(dataset: Any) -> dict[str, Any]:
    """Return those that say what a dataset's numbers are."""
    found: dict[str, Any] = {}
    for name in _READ if h5py.h5a.get_num_attrs(dataset.id) else ():
        if h5py.h5a.exists(dataset.id, name.encode()):
            found[name] = "<cannot be read>"  # The stored values can be read all the same.
            with suppress(OSError, TypeError):
                found[name] = dataset.attrs[name]
            if isinstance(found[name], h5py.Empty):
                found[name] = ()
    return found


def _tree(title: str, item: Any) -> Tree:
    path = item.name if isinstance(item.name, str) else ""
    return Tree(path, lambda at: encodings.member(item.file, at), partial(read_whole, title))
