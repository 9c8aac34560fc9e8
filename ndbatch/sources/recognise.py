"""From whatever the user passed to a `Source`."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Array, unmasked
from ndbatch.sources import hdf5, tensors
from ndbatch.sources.base import Source, batch_axis
from ndbatch.sources.csr import CsrSource
from ndbatch.sources.dense import DenseSource
from ndbatch.sources.frames import from_pandas
from ndbatch.sources.indexed import open_indexed
from ndbatch.sources.ragged import Ragged, RaggedSource

_FRAMEWORKS = {
    "torch": tensors.from_torch,
    "jax": tensors.from_jax,
    "jaxlib": tensors.from_jax,
    "mxnet": tensors.from_mxnet,
}


def is_scalar(value: object) -> bool:
    """Say whether `value` is one number or string, and so an entry of a list of values."""
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def open_source(title: str, value: Any, layout: str) -> Source:
    """Return the source for `value`. `title` names the input in errors, as in "data 'x'"."""
    if hdf5.recognises(value):
        return hdf5.open_source(title, value, layout)
    if isinstance(value, hdf5.Files):
        return value._source(title, layout)
    if isinstance(value, Ragged):
        return RaggedSource(title, value, layout)
    categories = None
    if isinstance(value, list | tuple | range):
        value = _from_list(title, value)
    elif is_scalar(value):
        raise ValueError(
            f"{title} is the scalar {reprlib.repr(value)}, so it has no rows. "
            "Pass an array with at least one axis, or for a file open_hdf5(path, key). A batch "
            "size is passed as batch_size=."
        )
    elif hasattr(value, "shape"):
        # The classes' home packages tell what it is without importing any of them.
        packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
        if "pandas" in packages:
            value, categories = from_pandas(title, value)
        # A subclass of, say, torch's Dataset is an ordinary array-like.
        elif (frameworks := packages & _FRAMEWORKS.keys()) and _is_tensor(value):
            value = _FRAMEWORKS[frameworks.pop()](title, value)
    if scipy.sparse.issparse(value):
        return CsrSource(title, value, layout)
    if isinstance(value, np.ma.MaskedArray):
        value = unmasked(title, value)
    if isinstance(value, np.ndarray):
        return DenseSource(value, batch_axis(title, value.shape, layout), categories)
    if all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__")):
        return open_indexed(title, value, batch_axis(title, tuple(value.shape), layout))
    raise TypeError(
        f"{title} is a {type(value).__name__}, which cannot be batched. Pass an array, a sparse "
        "matrix, an h5py.Dataset, or an object with `shape`, `dtype` and row indexing. For a "
        "dataset of samples, use DataLoader."
    )


def _is_tensor(value: object) -> bool:
    names = {cls.__name__ for cls in type(value).__mro__}
    return bool(names & {"Tensor", "Array", "ArrayImpl", "JAXSparse", "NDArray"})


def _from_list(title: str, values: Sequence[Any]) -> Array:
    kinds = set(map(type, values))
    texts = any(all(issubclass(kind, text) for kind in kinds) for text in (str, bytes))
    if not texts and not all(issubclass(kind, numbers.Number | np.generic) for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(
            f"{title} is a list of {names}, which is ambiguous. For one input with these as its "
            "rows, pass np.asarray(...) of it, or Ragged(...) if they differ in length. For "
            "several inputs, pass a dict of arrays."
        )
    array = np.asarray(values)
    if texts and array.tolist() != list(values):  # numpy's strings drop trailing NULs.
        return np.array(values, object)
    made_text = array.dtype.kind in "SU" and not texts
    rounded = array.dtype.kind == "f" and any(
        isinstance(value, numbers.Integral) and int(value) != int(stored)
        for value, stored in zip(values, array.tolist(), strict=True)
    )
    if made_text or rounded:
        raise ValueError(
            f"{title} is a list whose values would change as one {array.dtype} array. "
            "Pass np.asarray(..., dtype=...) with the dtype that you mean."
        )
    return array
