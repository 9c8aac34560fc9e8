"""`Stack`, `Pad`, `Tuple`, `Dict` and `AsList`."""

from __future__ import annotations

import copy
import itertools
import sys
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import is_number
from ndbatch.batchify import stacking
from ndbatch.batchify.stacking import Path, named
from ndbatch.casting import filler, parse_dtype
from ndbatch.text import a_type

Batchify = Callable[[list[Any]], Any]

_PAD = (
    "Pad them with batchify_fn=ndbatch.batchify.Pad(), inside a Tuple(...) or a Dict(...) if the "
    "sample has several members."
)


class _Function(ABC):
    """A batchify function that can say where in a sample it is at work."""

    def __call__(self, samples: Iterable[Any]) -> Any:
        return self._at(stacking.listed(samples), ())

    @abstractmethod
    def _at(self, samples: list[Any], path: Path) -> Any: ...


def _apply(function: Batchify, samples: list[Any], path: Path) -> Any:
    own = isinstance(function, _Function) and type(function).__call__ is _Function.__call__
    return function._at(samples, path) if own else function(samples)  # type: ignore[attr-defined]


class Stack(_Function):
    """Stack arrays and numbers along a new first axis, keeping the samples' tuples and dicts.

    A list of numbers is an array. Strings, and objects that are not arrays, stay lists.

    >>> Stack()([{"x": [1, 2], "id": "a"}, {"x": [3, 4], "id": "b"}])
    {'x': array([[1, 2],
           [3, 4]]), 'id': ['a', 'b']}
    """

    def _at(self, samples: list[Any], path: Path) -> Any:
        kind = stacking.common_kind(samples, path, kind_of)
        if kind == "a list":
            kind = stacking.kind_of_lists(samples, path)
        if kind == "an array":
            return stacking.stack(samples, path, _PAD)
        if kind == "a dict":
            columns = stacking.by_key(samples, path)
            return {key: self._at(column, (*path, key)) for key, column in columns.items()}
        if kind in ("a tuple", "a list"):
            items = enumerate(stacking.by_place(samples, path))
            return stacking.like(samples[0], (self._at(c, (*path, n)) for n, c in items))
        if kind == "a DataContainer":
            raise TypeError(f"{named(path)} is a DataContainer. Use batchify_fn=ndbatch.collate.")
        return stacking.stack_sparse(samples, path) if kind == "a sparse matrix" else samples


class Pad(_Function):
    """Stack arrays that differ in shape, filling each up to the largest at the end of its axes.

    >>> batch, lengths = Pad(pad_val=-1, ret_length=True)([[1, 2, 3], [4]])
    >>> batch.tolist(), lengths.tolist()
    ([[1, 2, 3], [4, -1, -1]], [3, 1])

    Args:
        axis: The axis to pad, or a tuple of them. `None` pads every axis on which samples differ.
        pad_val: What to fill with.
        ret_length: Whether to return `(batch, lengths)`, with each sample's length on `axis`.
        dtype: What to cast the samples to.
        round_to: Pad `axis` to a multiple of this, so that a compiled model sees few shapes.
    """

    def __init__(
        self,
        axis: int | Sequence[int] | None = None,
        pad_val: Any = 0,
        *,
        ret_length: bool = False,
        dtype: Any = None,
        round_to: int | None = None,
    ) -> None:
        self._several = isinstance(axis, tuple | list)
        axes = axis if isinstance(axis, tuple | list) else [axis]
        self._axes = None if axis is None else [arguments.integer("axis", a, -64) for a in axes]
        self._dtype = None
        if dtype is not None:
            self._dtype = parse_dtype("dtype", dtype, "samples", np.dtype(np.float64))
        filler("pad_val", pad_val, self._dtype)
        self._value, self._ret_length = pad_val, arguments.flag("ret_length", ret_length)
        self._round_to = 1 if round_to is None else arguments.integer("round_to", round_to, 1)

    def _at(self, samples: list[Any], path: Path) -> Any:
        if tensor := [s for s in samples if stacking.is_tensor(s) and s.numel()][:1]:
            # An empty row has no say in the kind or the dtype.
            samples = [tensor[0].new_zeros(0) if _empty(sample) else sample for sample in samples]
        tensors = all(map(stacking.is_tensor, samples))
        arrays = self._arrays(samples, path)
        stacking.check_shapes(arrays, range(arrays[0].ndim), path, "")  # The number of axes.
        shapes = np.array([array.shape for array in arrays], np.int64)
        axes = self._padded_axes(shapes, path)
        stacking.check_shapes(arrays, axes, path, f"Only axis={axes} is padded; use axis=None.")
        shape = shapes.max(0)
        shape[axes] += -shape[axes] % self._round_to
        batch = stacking.pad(arrays, shape.tolist(), "pad_val", self._value)
        if tensors and isinstance(batch, np.ndarray):
            batch = stacking.as_tensor(batch)
        if not self._ret_length:
            return batch
        lengths = shapes[:, axes if self._several else axes[0]].copy()
        return batch, stacking.as_tensor(lengths) if tensors else lengths

    def _arrays(self, samples: list[Any], path: Path) -> list[Any]:
        for sample in {type(sample): sample for sample in samples}.values():
            numbers = isinstance(sample, tuple) and all(map(np.isscalar, sample))
            if kind_of(sample) not in ("an array", "a list") and not numbers:
                raise TypeError(
                    f"{named(path)} is {kind_of(sample)}, which Pad cannot pad. Give each "
                    "member of a sample its own function, with Tuple(...) or Dict(...)."
                )
        dtype = self._dtype
        if dtype is None and all(isinstance(s, list | tuple) and not s for s in samples):
            dtype = np.asarray(self._value).dtype  # numpy would make floats of `[]`.
        arrays = stacking.alike(samples, path, dtype)
        if isinstance(arrays[0], np.ndarray) and not is_number(arrays[0].dtype):
            raise TypeError(f"{named(path)} has dtype {arrays[0].dtype}. Pad takes only numbers.")
        # An empty list cannot show the other axes of the rows that it lacks.
        rest = next((array.shape[1:] for array in arrays if array.shape != (0,)), ())
        return [array.reshape(0, *rest) if array.shape == (0,) else array for array in arrays]

    def _padded_axes(self, shapes: Any, path: Path) -> list[int]:
        ndim = shapes.shape[1]
        differing = np.flatnonzero(np.ptp(shapes, 0)).tolist()
        if self._axes is None and not (self._ret_length or self._round_to > 1):
            return list(differing)
        for axis in self._axes or [0]:
            if not -ndim <= axis < ndim:
                raise ValueError(f"{named(path)} has {ndim} axes, so Pad has no axis={axis}.")
        if self._axes is not None:
            return [axis % ndim for axis in self._axes]
        # Which axes differ is up to chance, so these two go by the first axis unless told.
        if max(differing, default=0) > 0 and (self._ret_length or differing[0]):
            raise ValueError(
                f"{named(path)} differs on the axes {differing}, but ret_length and round_to take "
                "the first for the length. Name the axes, as in Pad(axis=1) or Pad(axis=(1, 2))."
            )
        return sorted({0, *differing})


def _empty(sample: Any) -> bool:
    return not sample if isinstance(sample, list) else getattr(sample, "shape", None) == (0,)


class Tuple(_Function):
    """Give each item of tuple samples its own function. `Group` is another name for it.

    >>> Tuple(Pad(), Stack())([([1, 2], 0), ([3], 1)])
    (array([[1, 2],
           [3, 0]]), array([0, 1]))
    """

    def __init__(self, *fns: Any) -> None:
        if len(fns) == 1 and isinstance(fns[0], list | tuple):
            fns = tuple(fns[0])
        if not fns:
            raise ValueError("Tuple() has no functions. Pass one for each item of a sample.")
        self._functions = [checked(f"fns[{place}]", fn) for place, fn in enumerate(fns)]

    def _at(self, samples: list[Any], path: Path) -> Any:
        kind, count = stacking.common_kind(samples, path), len(self._functions)
        columns = stacking.by_place(samples, path) if kind in ("a tuple", "a list") else None
        if columns is None or len(columns) != count:
            found = kind if columns is None else f"{kind} of {len(columns)}"
            raise ValueError(
                f"{named(path)} is {found}, but Tuple has {count} functions. Pass one for each "
                "item of a tuple."
            )
        items = enumerate(zip(self._functions, columns, strict=True))
        batch = (_apply(function, column, (*path, n)) for n, (function, column) in items)
        return stacking.like(samples[0] if kind == "a tuple" else (), batch)


Group = Tuple


class Dict(_Function):
    """Give each value of dict samples its own function.

    >>> Dict({"x": Pad(), "id": AsList()})([{"x": [1, 2], "id": 7}, {"x": [3], "id": 8}])
    {'x': array([[1, 2],
           [3, 0]]), 'id': [7, 8]}
    """

    def __init__(self, fns: Mapping[Any, Batchify]) -> None:
        if not isinstance(fns, Mapping):
            raise TypeError(f"fns is {a_type(fns)}. Pass a dict of key to function.")
        self._functions = {key: checked(f"fns[{key!r}]", fn) for key, fn in fns.items()}

    def _at(self, samples: list[Any], path: Path) -> Any:
        kind = stacking.common_kind(samples, path)
        columns = stacking.by_key(samples, path) if kind == "a dict" else None
        if columns is None or columns.keys() != self._functions.keys():
            found = kind if columns is None else f"a dict with the keys {list(columns)}"
            raise ValueError(
                f"{named(path)} is {found}, but Dict has functions for {list(self._functions)}. "
                "Pass one for each key of a dict."
            )
        return {key: _apply(self._functions[key], c, (*path, key)) for key, c in columns.items()}


class AsList(_Function):
    """Leave the samples as they are, in a list.

    >>> AsList()([[1, 2], [3]])
    [[1, 2], [3]]
    """

    def _at(self, samples: list[Any], path: Path) -> Any:
        return samples


def checked(name: str, value: Any) -> Batchify:
    """Return the argument `name` if it is a batchify function."""
    function: Batchify = arguments.function(
        name, value, "one function, such as Tuple(Pad(), Stack())"
    )
    if isinstance(value, type) and issubclass(value, _Function):
        raise TypeError(f"{name} is the class {value.__name__}. Call it: {value.__name__}().")
    return function


# --------------------------------------------------------------------------------------------------
# `DataContainer` and `collate`, and reaching the arrays of any batch.

_CONTAIN = "Wrap it in a DataContainer, which pads."


@dataclass(eq=False)
class DataContainer:
    """A member of a sample, with how `collate` is to treat it.

    >>> DataContainer({"file": "a.jpg"}, cpu_only=True).data
    {'file': 'a.jpg'}

    Args:
        data: An array or a tensor, or anything if it is not stacked.
        stack: Whether a group's data become one array, or stay a list.
        pad_value: What to fill with.
        pad_dims: How many of the last axes are padded: -1 for all, and `None` for none.
        cpu_only: Whether the data stay a list, and are left as they are by the backend.
    """

    data: Any
    stack: bool = True
    pad_value: Any = 0
    pad_dims: int | None = -1
    cpu_only: bool = False

    def __post_init__(self) -> None:
        self.stack = arguments.flag("stack", self.stack)
        self.cpu_only = arguments.flag("cpu_only", self.cpu_only)
        filler("pad_value", self.pad_value, None)
        if self.pad_dims is not None:
            self.pad_dims = arguments.integer("pad_dims", self.pad_dims, -1)

    def to(self, *args: Any, **kwargs: Any) -> DataContainer:
        """Return a container whose tensors are moved as by `Tensor.to`, unless it is `cpu_only`."""
        moved: DataContainer = map_leaves(
            lambda leaf: leaf.to(*args, **kwargs) if stacking.is_tensor(leaf) else leaf, self
        )
        return moved


def collate(batch: Iterable[Any], samples_per_gpu: int = -1) -> Any:
    """Make a batch of samples that may hold containers, each padded in groups of `samples_per_gpu`.

    Containers give one container, with an entry in its `data` for each group. Lists are joined end
    to end, tuples give a list of columns, dicts go by key, and anything else is stacked. Torch
    tensors give torch tensors, so it serves as torch's `collate_fn` too.

    >>> samples = [{"image": DataContainer(np.ones((1, width)))} for width in (2, 3, 5)]
    >>> [group.shape for group in collate(samples, samples_per_gpu=2)["image"].data]
    [(2, 1, 3), (1, 1, 5)]
    """
    if not arguments.integer("samples_per_gpu", samples_per_gpu, -1):
        raise ValueError(
            "samples_per_gpu=0 makes no groups. Pass a positive number, or -1 for one."
        )
    samples = stacking.listed(batch)
    tensors = any(stacking.is_tensor(leaf) for sample in samples for leaf in leaves(sample))
    return _collate(samples, (), samples_per_gpu, tensors)


def kind_of(value: Any) -> str:
    """Return what `value` is, with its article."""
    return "a DataContainer" if isinstance(value, DataContainer) else stacking.kind_of(value)


def leaves(batch: Any, path: Path = ()) -> Iterator[Any]:
    """Yield what is within a batch's tuples, lists, dicts, dataclasses and containers."""
    stacking.check_depth(path)
    if (members := _members(batch)) is None:
        yield batch
    for key, member in members or ():
        yield from leaves(member, (*path, key))


def map_leaves(
    function: Callable[[Any], Any], batch: Any, whole: Callable[[Any], bool] | None = None
) -> Any:
    """Return a copy of `batch` with `function` applied to each of its `leaves`.

    A part for which `whole` is true counts as a leaf.
    """
    if (whole is not None and whole(batch)) or (members := _members(batch)) is None:
        return function(batch)
    mapped = {key: map_leaves(function, member, whole) for key, member in members}
    if isinstance(batch, list | tuple):
        return stacking.like(batch, itertools.starmap(mapped.get, enumerate(batch)))
    batch = copy.copy(batch)
    for key, member in mapped.items():
        if isinstance(batch, dict | UserDict):
            batch[key] = member
        else:
            object.__setattr__(batch, key, member)  # It may be frozen.
    return batch


def _members(batch: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(batch, DataContainer):
        return [] if batch.cpu_only else [("data", batch.data)]
    if isinstance(batch, dict | UserDict):
        return batch.items()
    packed: Any = getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ())
    if isinstance(batch, packed):
        # torch needs `batch_sizes` on the CPU, wherever the rest is.
        return [(place, item) for place, item in enumerate(batch) if item is not batch.batch_sizes]
    if type(batch) in (list, tuple) or (isinstance(batch, tuple) and hasattr(batch, "_fields")):
        return enumerate(batch)
    if is_dataclass(batch) and not isinstance(batch, type):
        return [(field.name, getattr(batch, field.name)) for field in fields(batch)]
    return None


def _collate(samples: list[Any], path: Path, size: int, tensors: bool) -> Any:
    kind = stacking.common_kind(samples, path, kind_of)
    if kind == "a DataContainer":
        return _containers(samples, path, size, tensors)
    if kind == "a list":
        items = list(itertools.chain.from_iterable(samples))
        return _collate(items, (*path, ...), size, tensors) if items else []
    if kind == "a tuple":
        columns = enumerate(stacking.by_place(samples, path))
        return [_collate(column, (*path, place), size, tensors) for place, column in columns]
    if kind == "a dict":
        values = stacking.by_key(samples, path).items()
        return {key: _collate(column, (*path, key), size, tensors) for key, column in values}
    if kind == "an array":
        return _of_kind(stacking.stack(samples, path, _CONTAIN), samples, tensors)
    return stacking.stack_sparse(samples, path) if kind == "a sparse matrix" else samples


def _containers(samples: list[DataContainer], path: Path, size: int, tensors: bool) -> Any:
    def settings(container: DataContainer) -> dict[str, Any]:
        return {key: value for key, value in vars(container).items() if key != "data"}

    first = samples[0]
    for place, sample in enumerate(samples):
        for (key, ours), theirs in zip(
            settings(first).items(), settings(sample).values(), strict=True
        ):
            if ours != theirs and (ours == ours or theirs == theirs):  # NaN pads too.
                raise stacking.differing(path, f"has {key}={ours}", f"{key}={theirs}", place)
    data = [sample.data for sample in samples]
    size = len(data) if size < 0 else size
    groups = [data[start : start + size] for start in range(0, len(data), size)]
    if first.stack and not first.cpu_only:
        groups = [_of_kind(_padded(group, first, path), group, tensors) for group in groups]
    return replace(first, data=groups)


def _padded(group: list[Any], how: DataContainer, path: Path) -> Any:
    if (kind := stacking.common_kind(group, path)) not in ("an array", "a list", "a tuple"):
        raise TypeError(
            f"{named(path)} is a DataContainer of {kind}, which cannot be stacked. "
            "Give it stack=False or cpu_only=True."
        )
    arrays = stacking.alike(group, path)
    ndim = arrays[0].ndim
    count = ndim if how.pad_dims == -1 else how.pad_dims or 0
    if count > ndim:
        raise ValueError(f"{named(path)} has {ndim} axes, fewer than pad_dims={count}. Lower it.")
    remedy = f"pad_dims={how.pad_dims} does not cover that. Use pad_dims=-1 or stack=False."
    stacking.check_shapes(arrays, range(ndim - count, ndim), path, remedy)
    shape = list(map(max, zip(*(array.shape for array in arrays), strict=True)))
    return stacking.pad(arrays, shape, "pad_value", how.pad_value)


def _of_kind(array: Any, samples: list[Any], tensors: bool) -> Any:
    """Python's numbers are of no kind, and follow the tensors beside them."""
    if tensors and isinstance(samples[0], int | float | list) and isinstance(array, np.ndarray):
        return stacking.as_tensor(array) if is_number(array.dtype) else array
    return array
