"""`DataContainer` and `collate`, and reaching the arrays of any batch."""

from __future__ import annotations

import copy
import itertools
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import is_number
from ndbatch.batchify import stacking, structure
from ndbatch.batchify.structure import Path, named
from ndbatch.casting import filler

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
    samples = structure.listed(batch)
    tensors = any(stacking.is_tensor(leaf) for sample in samples for leaf in leaves(sample))
    return _collate(samples, (), samples_per_gpu, tensors)


def kind_of(value: Any) -> str:
    """Return what `value` is, with its article."""
    return "a DataContainer" if isinstance(value, DataContainer) else structure.kind_of(value)


def leaves(batch: Any, path: Path = ()) -> Iterator[Any]:
    """Yield what is within a batch's tuples, lists, dicts, dataclasses and containers."""
    structure.check_depth(path)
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
        return structure.like(batch, itertools.starmap(mapped.get, enumerate(batch)))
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
    kind = structure.common_kind(samples, path, kind_of)
    if kind == "a DataContainer":
        return _containers(samples, path, size, tensors)
    if kind == "a list":
        items = list(itertools.chain.from_iterable(samples))
        return _collate(items, (*path, ...), size, tensors) if items else []
    if kind == "a tuple":
        columns = enumerate(structure.by_place(samples, path))
        return [_collate(column, (*path, place), size, tensors) for place, column in columns]
    if kind == "a dict":
        values = structure.by_key(samples, path).items()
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
                raise structure.differing(path, f"has {key}={ours}", f"{key}={theirs}", place)
    data = [sample.data for sample in samples]
    size = len(data) if size < 0 else size
    groups = [data[start : start + size] for start in range(0, len(data), size)]
    if first.stack and not first.cpu_only:
        groups = [_of_kind(_padded(group, first, path), group, tensors) for group in groups]
    return replace(first, data=groups)


def _padded(group: list[Any], how: DataContainer, path: Path) -> Any:
    if (kind := structure.common_kind(group, path)) not in ("an array", "a list", "a tuple"):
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
