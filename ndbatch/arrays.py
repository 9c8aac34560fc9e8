"""The array types that pass between the layers, and their dtypes in numpy's terms."""

from __future__ import annotations

import importlib
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = "np.dtype[Any]"
Rows: TypeAlias = NDArray[np.int64]
#: Some rows of one input: a numpy array, a CSR matrix (scipy ships no types) or `RaggedRows`.
Column: TypeAlias = Any

_EXTRA_FLOATS = ("bfloat16", "float8_")


def numpy_dtype(dtype: Any) -> DType:
    """Return the numpy dtype for anything that numpy, torch or JAX takes as one."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(_EXTRA_FLOATS):
        try:
            importlib.import_module("ml_dtypes")  # Importing it teaches numpy these names.
        except ImportError:
            raise TypeError(f"numpy has no {dtype} until you `pip install ml_dtypes`") from None
    result: DType = np.dtype(dtype)
    return result


def is_number(dtype: DType) -> bool:
    """Say whether `dtype` holds booleans or numbers, counting extensions such as bfloat16."""
    return dtype.kind in "biufc" or dtype.name.startswith(_EXTRA_FLOATS)


def native(dtype: DType) -> DType:
    """Return a numeric `dtype` in this machine's byte order, under its usual name."""
    return np.dtype(f"{dtype.kind}{dtype.itemsize}") if dtype.kind in "biufc" else dtype


def unmasked(title: str, values: Any) -> Array:
    """Return `values` as a plain array, which must not mean dropping a mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.flatten_mask(values.mask).any():
        raise ValueError(
            f"{title} has masked values, which a batch cannot mark. Use its .filled(value), "
            "and its .mask as another input if you need it."
        )
    return np.asarray(values)


def scipy_holds(dtype: DType) -> bool:
    """Say whether scipy's sparse routines work on `dtype`."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQfdgFDG"


def csr(kind: Any, data: Array, indices: Array, pointers: Array, columns: int) -> Column:
    """Return a scipy CSR matrix of class `kind` over arrays that are known to be valid.

    scipy's constructor costs as much as gathering a batch does, so a blank is copied instead.
    """
    matrix = object.__new__(kind)
    vars(matrix).update(
        _blank(kind, len(pointers) - 1, columns), data=data, indices=indices, indptr=pointers
    )
    return matrix


@lru_cache(maxsize=64)
def _blank(kind: Any, rows: int, columns: int) -> dict[str, Any]:
    # What scipy has cached about the blank, such as its indices being sorted, must not carry over.
    attributes = vars(kind((rows, columns)))
    return {
        name: item for name, item in attributes.items() if "has_" not in name and name != "indptr"
    }


def ranges(starts: Rows, stops: Rows) -> Rows:
    """Return `range(start, stop)` for each pair, end to end."""
    lengths = stops - starts
    numbers: Rows = (stops - lengths.cumsum()).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers
