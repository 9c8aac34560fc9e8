"""Making one array of a batch's samples, however those are nested."""

from __future__ import annotations

import numbers
import reprlib
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import Array, DType, is_number, native, numpy_dtype, unmasked
from ndbatch.casting import cast, concatenated, filler, from_lists
from ndbatch.text import a_type

# --------------------------------------------------------------------------------------------------
# The nesting of samples: taking it apart, seeing that all share it, and rebuilding it.

#: The keys that lead from a sample to one of its members.
Path = tuple[Hashable, ...]

MOST_DEPTH = 32
_ARRAY_SIGNS = ("__array__", "__array_interface__", "asnumpy")


def named(path: Path) -> str:
    """Return a path as it is written in errors: `sample['meta'][0]`."""
    return "sample" + "".join(f"[{key!r}]" for key in path)


def check_depth(path: Path) -> None:
    """Refuse a path that is too long to be meant, as that into a sample which holds itself is."""
    if len(path) > MOST_DEPTH:
        raise ValueError(
            f"{named(path[:4])}... is nested more than {MOST_DEPTH} deep. Flatten the sample, and "
            "see that it does not hold itself."
        )


def listed(samples: Iterable[Any]) -> list[Any]:
    """Return the samples of one batch."""
    if not (samples := list(samples)):
        raise ValueError("The batch has no samples. Pass at least one.")
    return samples


def kind_of(value: Any) -> str:
    """Return what `value` is, with its article."""
    if isinstance(value, str | bytes):
        return "a string"
    if isinstance(value, Mapping) and not scipy.sparse.issparse(value):  # DOK is a dict.
        return "a dict"
    if isinstance(value, tuple):
        return "a tuple"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, int | float | complex) or any(hasattr(value, s) for s in _ARRAY_SIGNS):
        return "an array"
    return "a sparse matrix" if scipy.sparse.issparse(value) else "an object"


def common_kind(samples: Sequence[Any], path: Path, kind_of: Callable[[Any], str] = kind_of) -> str:
    """Return the kind that all the samples are at `path`."""
    check_depth(path)
    kinds = set(map(kind_of, {type(sample): sample for sample in samples}.values()))
    if kinds == {"a list", "an array"}:
        return "an array"
    if len(kinds) > 1:
        place = next(
            n for n, sample in enumerate(samples) if kind_of(sample) != kind_of(samples[0])
        )
        first, other = (f"of type {type(samples[n]).__name__}" for n in (0, place))
        raise differing(path, f"is {first}", other, place)
    return kinds.pop()


def kind_of_lists(samples: Sequence[list[Any]], path: Path) -> str:
    """Say whether lists are arrays of numbers, lists of strings, or to be taken apart."""
    while items := next(filter(None, samples), None):
        if all(isinstance(item, numbers.Number | np.number | np.bool_) for item in items):
            break
        if all(isinstance(item, str | bytes) for item in items):
            return "a string"
        if not all(isinstance(item, list) for item in items):
            return "a list"
        samples, path = items, (*path, 0)
        check_depth(path)
    return "an array"


def by_key(samples: Sequence[Mapping[Any, Any]], path: Path) -> dict[Any, list[Any]]:
    """Return the samples' values for each key, in the first sample's order."""
    keys = samples[0].keys()
    for place, sample in enumerate(samples):
        if sample.keys() != keys:
            key = next(key for key in (*keys, *sample) if (key in keys) != (key in sample))
            states = ["is present", "missing"] if key in keys else ["is missing", "present"]
            raise differing((*path, key), states[0], states[1], place)
    return {key: [sample[key] for sample in samples] for key in keys}


def by_place(samples: Sequence[Sequence[Any]], path: Path) -> list[list[Any]]:
    """Return the samples' first items, their second items, and so on."""

    def form(sample: Sequence[Any]) -> str:
        fields = getattr(sample, "_fields", None)
        return f"{len(sample)} items" if fields is None else f"the fields {reprlib.repr(fields)}"

    size, fields = len(samples[0]), getattr(samples[0], "_fields", None)
    for place, sample in enumerate(samples):
        if len(sample) != size or getattr(sample, "_fields", None) != fields:
            raise differing(path, f"has {form(samples[0])}", form(sample), place)
    return list(map(list, zip(*samples, strict=True)))


def like(sample: Any, items: Iterable[Any]) -> Any:
    """Return `items` as the list, tuple or named tuple that `sample` is."""
    if hasattr(sample, "_fields"):
        return type(sample)._make(items)
    return list(items) if isinstance(sample, list) else tuple(items)


def differing(path: Path, first: str, other: str, place: int) -> ValueError:
    """Return the error for samples that differ in structure."""
    return ValueError(
        f"{named(path)} {first} in the batch's first sample, but {other} in its sample {place}. "
        "Give every sample one structure, or keep this member as a list with batchify.AsList()."
    )


# --------------------------------------------------------------------------------------------------
# Making one array of a batch's: numpy of numpy, and torch of torch, which is never imported.

_WIDER = "Give the samples a dtype that holds it."


def is_tensor(value: object) -> bool:
    """Say whether `value` is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_tensor(array: Array) -> Any:
    """Return a numpy array as a torch tensor. torch must have been imported."""
    return sys.modules["torch"].from_numpy(array)


def stack(samples: Sequence[Any], path: Path, remedy: str) -> Any:
    """Return the samples along a new first axis. `remedy` is for shapes that differ."""
    kinds = set(map(type, samples))
    if kinds == {list} and (values := _of_flat_lists(samples)) is not None:
        return values
    if len(kinds) == 1 and issubclass(kind := kinds.pop(), int | float | np.number):
        values = np.array(samples)
        if values.dtype.kind == np.dtype(kind).kind:  # Not so for integers beyond 64 bits.
            return values
    arrays = alike(samples, path)
    check_shapes(arrays, (), path, remedy)
    if is_tensor(arrays[0]):
        return sys.modules["torch"].stack(arrays)
    if arrays[0].dtype.hasobject:
        return np.stack(arrays)
    return np.array(arrays, arrays[0].dtype)


def _of_flat_lists(samples: Sequence[list[Any]]) -> Array | None:
    """Return lists of one length as an array, if they hold Python numbers of one type."""
    if len(set(map(len, samples))) > 1:
        return None
    items = list(chain.from_iterable(samples))
    kinds = set(map(type, items))
    if len(kinds) != 1 or (kind := kinds.pop()) not in (bool, int, float):
        return None
    try:
        values = np.fromiter(items, kind, len(items))
    except OverflowError:
        return None
    return values.reshape(len(samples), -1)


def stack_sparse(samples: Sequence[Any], path: Path) -> Any:
    """Return sparse rows as one CSR matrix."""
    rows = [sample.reshape(1, -1) if sample.ndim == 1 else sample for sample in samples]
    if len({(row.shape, row.dtype) for row in rows}) > 1 or rows[0].shape[0] != 1:
        found = sorted({f"{row.shape} {row.dtype}" for row in rows})
        raise ValueError(
            f"{named(path)} is sparse, as {', '.join(found[:4])}. Only single rows of one length "
            "and dtype can be stacked; keep others with batchify.AsList()."
        )
    matrix = type(rows[0].tocsr())(scipy.sparse.vstack(rows, "csr"), copy=True)
    matrix.sum_duplicates()
    return matrix


def pad(arrays: list[Any], shape: Sequence[int], argument: str, value: Any) -> Any:
    """Return `alike` arrays along a new first axis, each filled up to `shape` at its ends."""
    first, shape = arrays[0], (len(arrays), *shape)
    if is_tensor(first):
        stand_in = np.float32 if first.dtype == sys.modules["torch"].bfloat16 else first.dtype
        batch = first.new_full(shape, filler(argument, value, numpy_dtype(stand_in)).item())
    else:
        batch = np.full(shape, filler(argument, value, first.dtype))
    for place, array in enumerate(arrays):
        batch[(place, *map(slice, array.shape))] = array
    return batch


def check_shapes(arrays: list[Any], free: Sequence[int], path: Path, remedy: str) -> None:
    """Refuse arrays that differ in their number of axes, or on an axis that is not `free`."""
    shapes = [tuple(shape) for shape in dict.fromkeys(array.shape for array in arrays)]
    fixed = {tuple(None if a in free else n for a, n in enumerate(shape)) for shape in shapes}
    if len(fixed) > 1:
        if len(set(map(len, shapes))) > 1:
            remedy = "Give them one number of axes, or keep them as a list with batchify.AsList()."
        listing = ", ".join(map(str, shapes[:6])) + ", ..." * (len(shapes) > 6)
        raise ValueError(f"{named(path)} has the shapes {listing} in one batch. {remedy}")


def alike(samples: Sequence[Any], path: Path, dtype: DType | None = None) -> list[Any]:
    """Return the samples as arrays of one dtype: `dtype`, or else the one that they have."""
    title = named(path)
    if dtype is None and all(map(is_tensor, samples)):
        _one_dtype(title, {sample.dtype for sample in samples})
        # torch would give the batch the first sample's own attributes, such as MONAI's affine.
        plain = sys.modules["torch"].Tensor
        return [s if type(s) is plain or not vars(s) else s.as_subclass(plain) for s in samples]
    arrays = [_array(title, sample) for sample in samples]
    if dtype is None:
        dtypes = {array.dtype for array in arrays}
        if len(dtypes) == 1 and arrays[0].dtype.isnative:
            return arrays
        dtype = _common_dtype(title, samples, arrays)
    if not is_number(dtype):
        return [array.astype(dtype) for array in arrays]
    for array in arrays:
        if not is_number(array.dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
            raise TypeError(f"{title} has dtype {array.dtype}, which is not cast to {dtype}.")
    return [cast(title, array, dtype, _WIDER) for array in arrays]


def _array(title: str, sample: Any) -> Array:
    if type(sample) is np.ndarray:
        return sample
    if hasattr(sample, "asnumpy"):
        sample = sample.asnumpy()
    if not isinstance(sample, list | tuple | int):
        return unmasked(title, sample)
    try:
        array = from_lists(title, sample)
    except ValueError:
        array = np.asarray(None)
    if not is_number(array.dtype):
        raise ValueError(
            f"{title} is {a_type(sample)} that is not one array of 64-bit numbers. "
            "Convert it with np.asarray(), or keep it as it is with batchify.AsList()."
        )
    return array


def _common_dtype(title: str, samples: Sequence[Any], arrays: list[Array]) -> DType:
    """Python's numbers take the dtype of the arrays beside them, and empty arrays have no say."""
    if not all(is_number(array.dtype) for array in arrays):
        _one_dtype(title, {array.dtype.kind for array in arrays}, arrays)
        return np.result_type(*{array.dtype for array in arrays})
    full = [(s, a) for s, a in zip(samples, arrays, strict=True) if a.size]
    full = full or list(zip(samples, arrays, strict=True))
    plain = [array for sample, array in full if _untyped(sample)]
    typed = {native(array.dtype) for sample, array in full if not _untyped(sample)}
    if not typed:
        return concatenated(title, [array.ravel() for array in plain]).dtype
    dtype = next(iter(typed))
    fitting = {"b": "b", "i": "biu", "u": "biu"}.get(dtype.kind, "biuf")
    _one_dtype(title, typed | {a.dtype for a in plain if a.size and a.dtype.kind not in fitting})
    return dtype


def _untyped(sample: Any) -> bool:
    return isinstance(sample, list | tuple) or type(sample) in (bool, int, float)


def _one_dtype(title: str, dtypes: set[Any], arrays: Sequence[Array] = ()) -> None:
    if len(dtypes) > 1:
        found = sorted(set(map(str, [array.dtype for array in arrays] or dtypes)))
        raise ValueError(
            f"{title} has the dtypes {' and '.join(found)} in one batch, so batches would differ "
            "in dtype. Give every sample the same, with .astype() or batchify.Pad(dtype=...)."
        )
