"""Casts that keep every value, apart from the rounding that a narrower type implies."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Values, csr, is_number, numpy_dtype


def parse_dtype(argument: str, value: Any, title: str, source: DType) -> DType:
    """Check the dtype that `argument` asks of an input whose own dtype is `source`."""
    try:
        target = numpy_dtype(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{argument}={value!r} is not a dtype ({error}). Use one such as 'float32'."
        ) from None
    if target != source and not (is_number(target) and (is_number(source) or source.kind == "O")):
        raise TypeError(
            f"{argument}={value!r} cannot be applied to {title} of dtype {source}: only numbers "
            f"are cast. Name the other inputs in a dict, as in {argument}={{'x': 'float32'}}, or "
            "convert it with transform=."
        )
    if source.kind == "c" and target.kind != "c":
        raise TypeError(
            f"{argument}={value!r} would drop the imaginary part of {title}. "
            "Use a complex dtype, or take .real or abs() in transform=."
        )
    return target


def same_dtype(one: DType, other: DType) -> bool:
    """Say whether there is nothing to cast. torch tells apart types that numpy calls equal."""
    return one == other and one.type is other.type


def cast_values(title: str, values: Values, target: DType, remedy: str) -> Values:
    """As `cast`, for an array or a CSR matrix."""
    if isinstance(values, np.ndarray):
        return cast(title, values, target, remedy)
    data = cast(title, values.data, target, remedy)
    if data is values.data:
        return values
    return csr(type(values), data, values.indices, values.indptr, values.shape[1])


def cast(title: str, array: Array, target: DType, remedy: str) -> Array:
    """Return `array` as `target`. A value out of that type's range is an OverflowError."""
    if same_dtype(array.dtype, target):
        return array
    if array.dtype.kind == "O":
        for item in array.flat:  # numpy would parse strings, and make NaN of None.
            if not isinstance(item, numbers.Number | np.bool_):
                raise TypeError(
                    f"{title} has the value {item!r}, which is not a number to cast to {target}. "
                    "Turn text labels into codes with view(it).encode(), or convert it first."
                )
    # ml_dtypes calls some casts safe that overflow.
    if (np.can_cast(array.dtype, target) and target.type.__module__ == "numpy") or not array.size:
        return array.astype(target)
    if target.kind in "iu":
        lost = _outside(array, np.iinfo(target))
        if lost is None:
            return array.astype(target)
    else:
        with np.errstate(over="ignore"):
            result = array.astype(target)
        lost = _overflowed(array, result)
        if lost is None:
            return result
    raise OverflowError(f"{title} has the value {lost}, which {target} cannot hold. {remedy}")


def cast_keeping_integers(title: str, array: Array, target: DType) -> Array:
    """As `cast`, to floats that the user has not asked for."""
    remedy = "Name a dtype, such as 'int64' or 'float64', with dtype= or label_dtype=."
    result = cast(title, array, target, remedy)
    # Every integer below this is such a float too.
    exact = 2 ** (np.finfo(target).nmant + 1)
    if array.dtype.kind in "iuO" and (large := np.abs(result) >= exact).any():
        for value, held in zip(array[large].tolist(), result[large].tolist(), strict=True):
            if isinstance(value, numbers.Integral) and int(value) != held:
                raise OverflowError(
                    f"{title} has the integer {value}, which the default cast to {target} would "
                    f"change. {remedy}"
                )
    return result


def filler(argument: str, value: Any, dtype: DType | None) -> Array:
    """Return the user's padding value, as `dtype` if that is known, which must hold it."""
    given = np.asarray(value)
    if given.ndim or not is_number(given.dtype):
        raise TypeError(f"{argument}={value!r} is not a number. Pass one such as 0.")
    if dtype is None:
        return given
    with np.errstate(all="ignore"):
        held: Array = (given if dtype.kind == "c" else given.real).astype(dtype)
    rounds = dtype.kind not in "biu" and np.isfinite(held) == np.isfinite(given)
    if (given.imag and dtype.kind != "c") or not (rounds or held.item() == given.item()):
        raise ValueError(
            f"{argument}={value!r} cannot be held by the dtype {dtype} of the values that it "
            "pads. Choose another, or give the values a dtype that holds it."
        )
    return held


def from_lists(title: str, values: Any) -> Array:
    """Return nested lists of numbers as an array, which must not round an integer."""
    array = np.asarray(values)
    if array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        for value in np.array(values, object).flat:
            if isinstance(value, numbers.Integral) and abs(int(value)) >= 2**53:
                raise OverflowError(
                    f"{title} has the integer {value} among numbers that make it {array.dtype}, "
                    "which would round it. Pass np.asarray(..., dtype=...) with the dtype you mean."
                )
    return array


def concatenated(title: str, arrays: list[Array]) -> Array:
    """Return the arrays end to end in their common dtype, which must not round an integer."""
    result: Array = np.concatenate(arrays)
    integers = all(array.dtype.kind in "biu" for array in arrays)  # As uint64 and int64 are.
    for array in arrays if result.dtype.kind in "fc" else ():
        if integers or not holds_integers(result.dtype, array):
            raise ValueError(
                f"{title} mixes dtypes, and {result.dtype} would round its {array.dtype} values. "
                "Give them all the dtype that you mean."
            )
    return result


def common_dtype(dtypes: Iterable[DType]) -> DType | None:
    """Return what a join promotes these to, or None if some would become another kind of thing."""
    first, *others = distinct = list(dict.fromkeys(dtypes))
    if not others:
        return first
    kinds = {"f" if is_number(dtype) else dtype.kind for dtype in distinct}
    if "V" in kinds or not (len(kinds) == 1 or kinds <= set("OTU") or kinds == {"O", "S"}):
        return None
    if "O" in kinds:
        return np.dtype(object)
    try:
        return np.result_type(*distinct)
    except TypeError:  # As for bfloat16 and float16.
        return None


def may_round(stored: DType, dtype: DType) -> bool:
    """Say whether promoting to `dtype` changes some integers, or times, of `stored`."""
    times = stored.kind in "mM" and dtype.kind in "mM" and stored != dtype
    return times or (stored.kind in "iu" and dtype.kind in "fc" and stored.itemsize == 8)


def promoted(title: str, values: Array, dtype: DType) -> Array:
    """Return `values` in a dtype that `common_dtype` chose, which must not round an integer."""
    if values.dtype.kind in "mM" and may_round(values.dtype, dtype):
        lost = values[(values.astype(dtype).astype(values.dtype) != values) & (values == values)]
        if len(lost):
            raise ValueError(
                f"{title} has the time {lost[0]}, which {dtype} cannot hold, and is joined to "
                "values that need that dtype. Store them in one unit."
            )
    elif may_round(values.dtype, dtype) and not holds_integers(dtype, values):
        lost = next(value for value in values.reshape(-1).tolist() if float(value) != value)
        raise ValueError(
            f"{title} has the integer {lost}, which {dtype} would round, and is joined to values "
            "that need that dtype. Read it apart from them, or convert it with .astype() first."
        )
    return values.astype(dtype, copy=False)


def holds_integers(dtype: DType, values: Array) -> bool:
    """Say whether promoting `values` to `dtype` would round none that is an integer."""
    if values.dtype.kind not in "iu" or dtype.kind not in "fc":
        return True
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype).real.astype(values.dtype) == values).all())


def _outside(values: Array, limits: np.iinfo[Any]) -> Any:
    """Return a value that is not within `limits` once its fraction is dropped, if there is one."""
    if values.dtype.kind not in "iufO":
        values = values.astype(np.float64)
    for extreme in (values.min(), values.max()):
        if extreme != extreme or extreme in (np.inf, -np.inf):
            return extreme
        if not limits.min <= int(extreme) <= limits.max:  # Python's integers compare exactly.
            return extreme
    return None


def _overflowed(values: Array, result: Array) -> Any:
    """Return a finite value whose result is not, if there is one."""
    finite = np.isfinite(result)
    if finite.all():
        return None
    suspects = values[~finite]
    if suspects.dtype.kind == "O":
        suspects = suspects.astype(np.complex128 if result.dtype.kind == "c" else np.float64)
    lost = suspects[np.isfinite(suspects)]
    return lost[0] if len(lost) else None
