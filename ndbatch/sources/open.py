"""From whatever the user passed to a source."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import unmasked
from ndbatch.sources import hdf5, tables
from ndbatch.sources.layouts import batch_axis
from ndbatch.sources.libraries import is_from
from ndbatch.sources.memory import tensors
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.memory.csr import open_sparse
from ndbatch.sources.memory.lists import open_list
from ndbatch.sources.protocol import Source
from ndbatch.sources.ragged import Ragged, open_ragged
from ndbatch.sources.sparse_like import open_dense_or_sparse
from ndbatch.sources.zarr_groups import is_zarr_group, open_zarr_group

#: From an input's title, its value and the layout to its source.
_Opener = Callable[[str, Any, str], Source]


def is_scalar(value: object) -> bool:
    """Say whether `value` is one number or string, and so an entry of a list of values."""
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def open_source(title: str, value: Any, layout: str) -> Source:
    """Return the source that the first recogniser of `value` opens. `title` names it in errors."""
    if is_scalar(value):
        raise ValueError(
            f"{title} is the scalar {reprlib.repr(value)}, so it has no rows. "
            "Pass an array with at least one axis, or for a file open_hdf5(path, key). A batch "
            "size is passed as batch_size=."
        )
    for recognises, opener in _RECOGNISERS:
        if recognises(value):
            return opener(title, value, layout)
    raise TypeError(
        f"{title} is a {type(value).__name__}, which cannot be batched. Pass an array, a sparse "
        "matrix, an h5py.Dataset, or an object with `shape`, `dtype` and row indexing. For a "
        "dataset of samples, use DataLoader."
    )


def _array(title: str, array: Any, layout: str) -> Source:
    missing = None
    if isinstance(array, np.ma.MaskedArray):
        missing = None if array.dtype.names or not np.any(array.mask) else np.ma.getmaskarray(array)
        array = unmasked(title, array) if missing is None else array.data
    return ArraySource(array, batch_axis(title, array.shape, layout), missing)


def _via(convert: Callable[[str, Any], Any]) -> _Opener:
    return lambda title, value, layout: open_source(title, convert(title, value), layout)


def _is(*classes: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, classes)


def _is_pandas_in_xarray(value: Any) -> bool:
    """A lazy AnnData's categorical and nullable columns are such."""
    column = is_from({"xarray"}, {"DataArray"})(value) and value.ndim == 1
    return column and is_from({"pandas"})(value.dtype)


def _is_array_like(value: Any) -> bool:
    # Before h5py 3.12, its `astype`, `asstr` and `fields` give objects with a length only.
    wrapper = is_from({"h5py"})(value) and not isinstance(value, Mapping)
    needed = ("__len__",) if wrapper else ("shape", "dtype")
    return all(hasattr(value, name) for name in (*needed, "__getitem__"))


# Only tensors are converted: a subclass of, say, torch's Dataset is an ordinary array-like.
_RECOGNISERS: list[tuple[Callable[[Any], bool], _Opener]] = [
    (_is(np.ndarray), _array),
    (hdf5.recognises, hdf5.open_item),
    (_is(Ragged), open_ragged),
    (_is(list, tuple, range), open_list),
    (lambda value: tables.is_table(value) or tables.is_column(value), tables.open_table),
    (is_from({"torch"}, {"Tensor"}), _via(tensors.from_torch)),
    (is_from({"jax", "jaxlib"}, {"Array", "ArrayImpl", "JAXSparse"}), _via(tensors.from_jax)),
    (is_from({"mxnet"}, {"NDArray"}), _via(tensors.from_mxnet)),
    (scipy.sparse.issparse, open_sparse),
    (is_zarr_group, open_zarr_group),
    (_is_pandas_in_xarray, _via(lambda _, column: column.compute().data)),
    (_is_array_like, open_dense_or_sparse),
]
