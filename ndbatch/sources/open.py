"""From whatever the user passed to a source."""

from __future__ import annotations

import numbers
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import unmasked
from ndbatch.foreign import is_from
from ndbatch.sources import hdf5, labelled, memory, tables, zarr_groups
from ndbatch.sources.array_like import is_xarray, open_dense_or_sparse
from ndbatch.sources.matrix import open_sparse
from ndbatch.sources.meaning import Columns, Meaning
from ndbatch.sources.memory import ArraySource, Ragged, open_list, open_ragged
from ndbatch.sources.outline import batch_axis
from ndbatch.sources.protocol import Source
from ndbatch.sources.watched import files_mapped_by, watched
from ndbatch.sources.zarr_files import folder_of, is_zarr_array
from ndbatch.sources.zarr_groups import is_zarr_group, open_zarr_group, unwrapped
from ndbatch.storage.bytes import whole_of
from ndbatch.storage.remote import is_url
from ndbatch.text import a_type

#: From an input's title, its value and the layout to its source.
_Opener = Callable[[str, Any, str], Source]

_is_h5py, _is_h5netcdf = is_from({"h5py"}), is_from({"h5netcdf"}, {"BaseVariable"})


def is_scalar(value: object) -> bool:
    """Say whether `value` is one number or string, and so an entry of a list of values."""
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def open_source(title: str, value: Any, layout: str) -> Source:
    """Return the source that the first recogniser of `value` opens. `title` names it in errors."""
    if isinstance(value, os.PathLike) or is_url(value):
        raise (ValueError if is_url(value) else TypeError)(
            f"{title} is the name of a file. Pass open_array(path, key) for an array in it."
        )
    if is_scalar(value):
        raise ValueError(
            f"{title} is the scalar {reprlib.repr(value)}, so it has no rows. "
            "Pass an array with at least one axis, or for a file open_array(path, key). A batch "
            "size is passed as batch_size=."
        )
    for recognises, opener in _RECOGNISERS:
        if recognises(value):
            return opener(title, value, layout)
    raise TypeError(
        f"{title} is {a_type(value)}, which cannot be batched. Pass an array, a sparse "
        "matrix, an h5py.Dataset, or an object with `shape`, `dtype` and row indexing. For a "
        "dataset of samples, use DataLoader."
    )


def meaning_of(title: str, value: Any, source: Source, axis: int, labels: bool = False) -> Meaning:
    """Return what the numbers of `value` stand for, given its source, whose rows are on `axis`."""
    dtype = source.spec.dtype
    if hdf5.recognises(value):
        return hdf5.meaning_of(title, value, axis, labels)
    if _is_h5py(value):
        return hdf5.meaning_in_wrapper(title, value, dtype)
    if _is_h5netcdf(value):  # It applies no attribute.
        return hdf5.meaning_of(title, value._h5ds, axis, labels)
    if is_zarr_array(value) or is_zarr_group(value):
        return zarr_groups.meaning_of(title, value, axis, labels)
    if labelled.is_netcdf4(value):
        return labelled.meaning_in_netcdf4(value, axis, labels)
    if is_xarray(value) and not labelled.is_pandas_in_xarray(value):
        return labelled.meaning_in_xarray(value, dtype, axis, labels)
    if labels and not axis and tables.is_one_array(value):
        return Meaning(columns=Columns.of(value.columns.tolist()))
    return source.meaning


def path_of(value: Any) -> str | None:
    """Return the file or the folder that an input is in, if it says."""
    path = None
    if isinstance(value, np.ndarray):
        path = getattr(whole_of(value), "filename", None)
    elif hdf5.recognises(value):
        path = getattr(value, "group", value).file.filename
    elif is_zarr_array(value) or is_zarr_group(value):
        path = folder_of(unwrapped(value))
    elif labelled.is_netcdf4(value):
        path = value.group().filepath()
    elif is_xarray(value):
        path = value.encoding.get("source")
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else None


def _array(title: str, array: Any, layout: str) -> Source:
    missing = None
    if isinstance(array, np.ma.MaskedArray):
        missing = None if array.dtype.names or not np.any(array.mask) else np.ma.getmaskarray(array)
        array = unmasked(title, array) if missing is None else array.data
    source = ArraySource(array, batch_axis(title, array.shape, layout), missing)
    return watched(source, files_mapped_by(title, array))


def _via(convert: Callable[[str, Any], Any]) -> _Opener:
    return lambda title, value, layout: open_source(title, convert(title, value), layout)


def _is(*classes: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, classes)


def _is_array_like(value: Any) -> bool:
    # Before h5py 3.12, its `astype`, `asstr` and `fields` give objects with a length only.
    wrapper = _is_h5py(value) and not isinstance(value, Mapping)
    needed = ("__len__",) if wrapper else ("shape", "dtype")
    return all(hasattr(value, name) for name in (*needed, "__getitem__"))


# Only tensors are converted: a subclass of, say, torch's Dataset is an ordinary array-like.
_RECOGNISERS: list[tuple[Callable[[Any], bool], _Opener]] = [
    (_is(np.ndarray), _array),
    (hdf5.recognises, hdf5.open_item),
    (_is(Ragged), open_ragged),
    (_is(list, tuple, range), open_list),
    (lambda value: tables.is_table(value) or tables.is_column(value), tables.open_table),
    (is_from({"torch"}, {"Tensor"}), _via(memory.from_torch)),
    (is_from({"jax", "jaxlib"}, {"Array", "ArrayImpl", "JAXSparse"}), _via(memory.from_jax)),
    (is_from({"mxnet"}, {"NDArray"}), _via(memory.from_mxnet)),
    (scipy.sparse.issparse, open_sparse),
    (is_zarr_group, open_zarr_group),
    (labelled.is_pandas_in_xarray, _via(labelled.pandas_in)),
    (labelled.is_netcdf4, labelled.open_netcdf4),
    (_is_array_like, open_dense_or_sparse),
]
