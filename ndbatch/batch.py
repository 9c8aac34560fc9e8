"""What the user is handed: `DataBatch` and `DataDesc`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType, Rows, numpy_dtype
from ndbatch.lazy import cached_property
from ndbatch.text import a_type


class _NameAndShape(NamedTuple):
    name: str
    shape: tuple[int, ...]


class DataDesc(_NameAndShape):
    """The named tuple `(name, shape)` of one input's batches, with a `dtype` and a `layout`.

    `dtype` is a numpy dtype under every backend.

    >>> desc = DataDesc("tokens", (35, 8), "int32", "TN")
    >>> name, shape = desc
    >>> shape[DataDesc.get_batch_axis(desc.layout)]
    8
    """

    dtype: DType
    layout: str | None

    def __new__(
        cls, name: str, shape: Iterable[int], dtype: Any = np.float32, layout: str | None = "NCHW"
    ) -> DataDesc:
        desc = super().__new__(cls, name, tuple(shape))
        desc.dtype = numpy_dtype(dtype)
        desc.layout = layout
        return desc

    def _replace(self, **changes: Any) -> DataDesc:
        return DataDesc(**{**self._asdict(), **vars(self), **changes})

    def __repr__(self) -> str:
        return f"DataDesc[{self.name},{self.shape},{self.dtype},{self.layout}]"

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """Return the place of `N` in `layout`: 0 for `None`, and -1 if it has none."""
        return 0 if layout is None else layout.find("N")


class Schema(NamedTuple):
    """The names and layouts of a batch's arrays, data first and then labels."""

    names: tuple[str, ...]
    layouts: tuple[str | None, ...]
    data_count: int


class Block(NamedTuple):
    """What batches that were made together share. Each finds its `index` and `mask` from it."""

    schema: Schema
    rows: Rows
    #: The rows' lengths in each ragged input, by name.
    lengths: dict[str, Array]
    batch_size: int
    #: The filler in the last batch. The others have none.
    pad: int
    #: Converts `index`, `mask` and `lengths` when they are asked for.
    to_backend: Callable[[Array], Any]


def _absent(name: str, hint: str) -> property:
    def refuse(_: object) -> None:
        raise AttributeError(f"A DataBatch has no {name}. {hint}")

    return property(refuse)


# Lightning and FSDP cast the tensors in a dataclass's fields, and in no other object's.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class DataBatch:
    """One batch: lists of `data` and `label` arrays, and an account of its rows.

    `index` is the source row at each position. The last `pad` positions are filler, and `mask`
    is false on exactly those. `index` and `mask` are arrays of the same backend as the data.

    >>> batch = DataBatch([np.zeros((3, 2))], [np.array([7, 8, 7])], pad=1)
    >>> x, y = batch
    >>> y[batch.mask]
    array([7, 8])
    """

    # An iterator makes a million of these a second, so it sets only `data`, `label`, `pad`,
    # `_origin` and `_place` (see `assemble`). The rest is worked out when first asked for.
    data: list[Any]
    label: list[Any]
    if TYPE_CHECKING:
        _origin: Block | None
        _place: int
    else:  # The other fields, so that `dataclasses.replace` keeps them.
        pad: Any
        index: Any
        mask: Any
        lengths: dict[str, Any]
        _schema: Schema
    bucket_key: Any = None
    _origin = None

    def __init__(
        self,
        data: Sequence[Any] | None,
        label: Sequence[Any] | None = None,
        pad: int | None = None,
        index: Any = None,
        bucket_key: Any = None,
        provide_data: Sequence[Any] | None = None,
        provide_label: Sequence[Any] | None = None,
        *,
        mask: Any = None,
        lengths: dict[str, Any] | None = None,
        _schema: Schema | None = None,
    ) -> None:
        self.data, self.label = listed("data", data), listed("label", label)
        self.lengths = dict(lengths or {})
        if mask is not None:
            self.mask = mask
        if pad is not None or mask is None:
            self.pad = 0 if pad is None else pad
        self.index = index
        self.bucket_key = bucket_key
        if _schema is not None and provide_data is None and provide_label is None:
            self._schema = _schema
            return
        self.provide_data = None if provide_data is None else list(provide_data)
        self.provide_label = None if provide_label is None else list(provide_label)

    @cached_property
    def pad(self) -> Any:
        """The number of filler rows: an int, or an array where JAX traces or stacks the batch."""
        filler = (~self.mask).sum(-1)
        try:
            return int(filler) if filler.ndim == 0 else filler
        except TypeError:  # A tracer.
            return filler

    @cached_property
    def index(self) -> Any:
        """The source row at each position."""
        return self._origin and self._origin.to_backend(self._own(self._origin.rows))

    @cached_property
    def mask(self) -> Any:
        """True on real rows and false on filler."""
        if self._origin is None:
            layout = self._schema.layouts[0] if self._schema.layouts else None
            size = np.shape(self.data[0])[max(0, DataDesc.get_batch_axis(layout))]
            return np.arange(size) < size - self.pad
        size = len(self._own(self._origin.rows))
        return self._origin.to_backend(np.arange(size) < size - self.pad)

    @cached_property
    def lengths(self) -> dict[str, Any]:
        """The unpadded row lengths by name, for those inputs whose rows differ in length."""
        if (origin := self._origin) is None:
            return {}
        return {name: origin.to_backend(self._own(each)) for name, each in origin.lengths.items()}

    @cached_property
    def provide_data(self) -> list[Any] | None:
        """A `DataDesc` for each array in `data`."""
        return self._describe(self.data, slice(self._schema.data_count))

    @cached_property
    def provide_label(self) -> list[Any] | None:
        """A `DataDesc` for each array in `label`."""
        return self._describe(self.label, slice(self._schema.data_count, None))

    def keys(self) -> list[str]:
        """Return the names of the data and then the labels, so that `dict(batch)` works."""
        names, _, count = self._schema
        if (count, len(set(names))) != (len(self.data), len(self.data) + len(self.label)):
            raise ValueError(
                f"The batch has the names {list(names)} for {len(self.data)} data and "
                f"{len(self.label)} label arrays. Give each a name of its own, with provide_data "
                "and provide_label, or use .data and .label."
            )
        return list(names)

    def to(self, device: Any, non_blocking: bool = False) -> DataBatch:
        """Return a batch of torch tensors with everything on `device`."""
        if not any(hasattr(array, "to") for array in self):
            raise TypeError(
                f"Only a batch of torch tensors can be moved to {device!r}. "
                "Build the iterator with backend='torch'."
            )

        def move(array: Any) -> Any:
            if not hasattr(array, "to"):
                return array
            return array.to(device=device, non_blocking=non_blocking)

        moved = copy.copy(self)
        moved.data, moved.label = list(map(move, self.data)), list(map(move, self.label))
        moved.index, moved.mask = move(self.index), move(self.mask)
        moved.lengths = {name: move(array) for name, array in self.lengths.items()}
        return moved

    if not TYPE_CHECKING:  # A `__getattr__` would slow every other member down.
        shape = _absent("shape", "It holds several arrays: take them with `x, y = batch`.")
        cuda = _absent("cuda", "Use .to('cuda'), or pass the iterator device='cuda'.")

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data + self.label)

    def __contains__(self, name: object) -> bool:
        return name in self._schema.names

    def __getitem__(self, name: str) -> Any:
        names = self._schema.names
        if name not in names:
            raise KeyError(
                f"The batch has no input named {name!r}. Use one of {list(names)}, or .data[0]."
            )
        place, count = names.index(name), self._schema.data_count
        return self.data[place] if place < count else self.label[place - count]

    def __repr__(self) -> str:
        data, label = (
            [tuple(getattr(array, "shape", ())) for array in arrays]
            for arrays in (self.data, self.label)
        )
        return f"DataBatch(data shapes: {data}, label shapes: {label})"

    def __getstate__(self) -> dict[str, Any]:
        if self._origin is None:
            return vars(self)
        worked_out = {name: getattr(self, name) for name in ("index", "mask", "lengths", "_schema")}
        return {**vars(self), **worked_out, "_origin": None}

    @cached_property
    def _schema(self) -> Schema:
        if self._origin is not None:
            return self._origin.schema
        data = self.provide_data or []
        descs = [*data, *(self.provide_label or [])] if len(data) == len(self.data) else []
        layouts = tuple(getattr(desc, "layout", None) for desc in descs)
        return Schema(tuple(desc[0] for desc in descs), layouts, len(self.data))

    def _own(self, by_row: Array) -> Array:
        assert self._origin is not None
        size = self._origin.batch_size
        return by_row[self._place * size : (self._place + 1) * size]

    def _describe(self, arrays: list[Any], own: slice) -> list[Any] | None:
        names, layouts = self._schema.names[own], self._schema.layouts[own]
        if len(names) != len(arrays):
            return None
        return [
            DataDesc(name, array.shape, array.dtype, layout)
            for name, array, layout in zip(names, arrays, layouts, strict=True)
        ]


def given_mask(batch: Any) -> Any:
    """Return any batch's `mask`, or None if it could only be guessed from the first array."""
    if isinstance(batch, DataBatch) and batch._origin is None:
        return vars(batch).get("mask")
    return getattr(batch, "mask", None)


def listed(argument: str, arrays: Sequence[Any] | None) -> list[Any]:
    """Return a batch's data or labels, which came as `argument`, as a list."""
    if arrays is not None and not isinstance(arrays, list | tuple):
        raise TypeError(
            f"{argument} is {a_type(arrays)}, but DataBatch takes a list of arrays. "
            f"Pass [{argument}]."
        )
    return list(arrays or ())


def assemble(inputs: Sequence[Iterable[Any]], block: Block) -> list[DataBatch]:
    """Make a block's batches, given each input's array in each of them."""
    new, count, batches = object.__new__, block.schema.data_count, []
    pair = count == 1 and len(inputs) == 2  # The usual case, which needs no slices.
    for place, arrays in enumerate(zip(*inputs)):  # noqa: B905, since a keyword is slow.
        batch = new(DataBatch)
        if pair:
            batch.data, batch.label = [arrays[0]], [arrays[1]]
        else:
            batch.data, batch.label = [*arrays[:count]], [*arrays[count:]]
        batch.pad = 0
        batch._origin = block
        batch._place = place
        batches.append(batch)
    batches[-1].pad = block.pad
    return batches


# --------------------------------------------------------------------------------------------------
# `DataBatch` as a pytree of arrays.


def _flatten(batch: DataBatch) -> tuple[tuple[Any, ...], tuple[Schema, Any]]:
    # `pad` is left out and found again from `mask`: as static data it would cost a trace for the
    # last batch, and as a leaf it would have no batch axis to shard or map over.
    children = (batch.data, batch.label, batch.index, batch.mask, batch.lengths)
    return children, (batch._schema, batch.bucket_key)


def _unflatten(static: tuple[Schema, Any], children: Iterable[Any]) -> DataBatch:
    batch = object.__new__(DataBatch)
    batch._schema, batch.bucket_key = static
    batch.data, batch.label, batch.index, batch.mask, batch.lengths = children
    return batch


def register_with_jax() -> None:
    """Teach JAX, if it has been imported, to take any backend's batch apart and put it together."""
    if trees := getattr(sys.modules.get("jax"), "tree_util", None):
        _register(trees)


@cache
def _register(trees: Any) -> None:
    trees.register_pytree_node(DataBatch, _flatten, _unflatten)
