"""What the metadata of a dataset or a group says that it holds, and what its values mean."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import DType, is_number, native, rows_first
from ndbatch.foreign import is_from
from ndbatch.sources.hdf5 import encodings, netcdf
from ndbatch.sources.hdf5.fallback import values_dtype
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.hdf5.open import checked_matrix, opened_item, read_whole
from ndbatch.sources.meaning import Axis, Categories, Meaning, Tree, Units, coded_fields, columns_in
from ndbatch.sources.outline import Origin, Outline, row_axis
from ndbatch.sources.packing import ATTRIBUTES, Convention, Packing

# --------------------------------------------------------------------------------------------------
# What the numbers in an HDF5 dataset or group stand for.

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


# --------------------------------------------------------------------------------------------------
# What a dataset or a group holds, from its metadata alone.


def outline_of(title: str, value: Any, axis: int | None, labels: bool = False) -> Outline:
    """Return the form that `value` is stored in, if its rows are on `axis` or it is one row."""
    with H5PY_LOCK:
        item = opened_item(title, value)
        if axis is None and getattr(item, "shape", None) == () and values_dtype(item) is None:
            dtype = np.dtype(object) if h5py.check_string_dtype(item.dtype) else item.dtype.base
            return Outline("dense", item.dtype.shape, dtype, meaning_of(title, item, 0))
        outline, axis = _form(title, item, axis or 0)
        return replace(outline, meaning=meaning_of(title, item, axis, labels))


def _form(title: str, item: Any, axis: int) -> tuple[Outline, int]:
    """Return an outline without its meaning, and `axis` as counted from the first."""
    if categorical := encodings.categorical(item):
        row_axis(encodings.name(item), "dense", categorical[0].shape, axis)
        return Outline("dense", categorical[0].shape, np.dtype(np.int64)), 0
    nullable = encodings.nullable(item)
    if isinstance(item, h5py.Group) and not nullable:
        shape = checked_matrix(title, item)
        row_axis(encodings.name(item), "sparse", shape, axis)
        return Outline("sparse", shape, native(item["data"].dtype)), 0
    item = nullable[0] if nullable else item
    if not getattr(item, "shape", None):
        raise ValueError(
            f"{item.name!r} of {item.file.filename!r} is a scalar or a type, so it has no rows. "
            "Name a dataset with at least one axis, or pass axis=None to make it one row."
        )
    shape, stored = (*netcdf.full_shape(item), *item.dtype.shape), item.dtype.base
    if (values := values_dtype(item)) is not None:
        row_axis(encodings.name(item), "ragged", shape, axis)
        return Outline("ragged", (shape[0], 0), values), 0
    axis = row_axis(encodings.name(item), "dense", shape, axis)
    dtype = np.dtype(object) if h5py.check_string_dtype(stored) else stored
    return Outline("dense", rows_first(shape, axis), dtype, nullable=bool(nullable)), axis


def origin_of(title: str, value: Any) -> Origin:
    """Return where an item's values are stored."""
    with H5PY_LOCK:
        item = opened_item(title, value)
        file = item.file
        path = os.path.realpath(file.filename)
        watched = file.id.get_intent() == h5py.h5f.ACC_RDONLY and file.driver == "sec2"
        # The path may mean another file by now, after a `chdir` or a replacement.
        watched = watched and bool(item.name) and os.path.exists(path)
        watched = watched and os.path.samestat(os.stat(path), os.fstat(file.id.get_vfd_handle()))
        return Origin([path, item.name], files_of(item) if watched else None)


def files_of(item: Any) -> list[str]:
    """Return the files that hold an item's values, with those of virtual and external storage."""
    paths = [os.path.realpath(item.file.filename)]
    datasets = (
        [item]
        if isinstance(item, h5py.Dataset)
        else [encodings.member(item, n) for n in encodings.MEMBERS]
    )
    for dataset in datasets:
        if isinstance(dataset, h5py.Dataset):
            paths += map(os.path.realpath, [dataset.file.filename, *LinkedFiles(dataset).paths])
    return list(dict.fromkeys(paths))
