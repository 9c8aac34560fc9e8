"""What a backend is, and the numpy one, which the others build on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Values
from ndbatch.batch import Block, DataBatch, assemble

#: The remedy for a value that the backend's dtype cannot hold. Only JAX narrows dtypes.
NARROWED = "Call jax.config.update('jax_enable_x64', True) first."


@dataclass(frozen=True, slots=True)
class Form:
    """What a backend is told of one input, so that it can refuse it before any batch is read."""

    title: str
    #: The shape of its largest batch.
    shape: tuple[int, ...]
    axis: int
    sparse: bool
    #: If it is sparse as read and as delivered: works out, by a pass over every row's length, a
    #: count of stored values that a batch exceeds rarely or never.
    stored_bound: Callable[[], int] | None


class Adapter:
    """Turns numpy and scipy batches into a backend's. This one leaves them as they are."""

    name = "numpy"
    #: Whether the data, and then the labels, are delivered in the order of their names.
    sorts_names = False
    #: The most batches to deliver at once. The loop waits while they are all made.
    most_batches = 256
    #: Whether a delivered array holds the rows of all parts, and not only this one's.
    global_arrays = False

    @property
    def pins(self) -> bool:
        """Whether memory of the CPU is to be pinned."""
        return False

    def default_dtype(self, value: object) -> str | None:
        """Return what the input `value` is cast to if the user names no dtype, if anything."""
        return None

    def dtype(self, title: str, dtype: DType) -> DType:
        """Return the dtype in which values of `dtype` are delivered, or raise TypeError."""
        return dtype

    def zero_copy(self, dtype: DType) -> Callable[[Array], Any] | None:
        """Return the one call that delivers a new array of `dtype`, if that is all it takes."""
        return np.asarray

    def accept(self, forms: Sequence[Form]) -> None:
        """Prepare for these inputs, or raise if they cannot be delivered."""

    def accept_parts(self, parts: int, part: int, batch_size: int | None, short: bool) -> None:
        """Raise if this part cannot be delivered. `short` says that the tail is kept."""

    def accept_rows(self, batch_sizes: Iterable[int], highest_row: int) -> None:
        """Raise if batches of these sizes, or their row numbers, cannot be delivered."""

    def deliver(self, block: Block) -> list[DataBatch]:
        """Return the backend's batches, which then own the block's arrays."""
        return assemble(block, np.asarray)

    def convert(self, inputs: list[Values]) -> Sequence[Any]:
        """Return the backend's arrays for one batch's, which have their rows first."""
        return inputs


def plain(array: Array) -> Array:
    """Return `array`, or a copy if a framework could not share its memory."""
    flags = array.flags
    # numpy calls an axis of length 1 contiguous whatever its stride, but torch does not.
    return array if flags.carray and min(array.strides, default=0) >= 0 else array.copy()
