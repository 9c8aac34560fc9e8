"""What a dataset or a group holds, from its metadata alone."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import native, rows_first
from ndbatch.sources.hdf5 import encodings, netcdf
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.hdf5.meanings import meaning_of
from ndbatch.sources.hdf5.open import checked_matrix, opened_item
from ndbatch.sources.hdf5.variable_length import values_dtype
from ndbatch.sources.layouts import row_axis
from ndbatch.sources.outline import Origin, Outline


def outline_of(title: str, value: Any, axis: int, labels: bool = False) -> Outline:
    """Return the form that `value` is stored in, if its rows are on `axis`."""
    with H5PY_LOCK:
        item = opened_item(title, value)
        outline, axis = _form(title, item, axis)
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
            "Name a dataset with at least one axis."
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
