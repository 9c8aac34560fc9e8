"""numpy in, framework out. A framework is imported only when it is asked for."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ndbatch.arrays import Array, DType, Values
from ndbatch.batch import Block, DataBatch, assemble

# --------------------------------------------------------------------------------------------------
# What a backend is, and the numpy one, which the others build on.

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

    def deliver(self, inputs: Sequence[Any], block: Block) -> list[DataBatch]:
        """Return the backend's batches, which then own each input's array in each of them."""
        return assemble(inputs, block)

    def to_backend(self, array: Array) -> Any:
        """Return a batch's `index`, its `mask` or one of its `lengths` as the backend's array."""
        return array

    def convert(self, inputs: list[Values]) -> Sequence[Any]:
        """Return the backend's arrays for one batch's, which have their rows first."""
        return inputs


def plain(array: Array) -> Array:
    """Return `array`, or a copy if a framework could not share its memory."""
    # numpy calls an axis of length 1 contiguous whatever its stride, but torch does not.
    return array if array.flags.carray and min(array.strides or (0,)) >= 0 else array.copy()


__all__ = ["NARROWED", "Adapter", "Backend", "Form", "open_adapter"]

#: An editor offers the literals, and a plain `str` still passes a type check.
Backend = Literal["numpy", "torch", "jax"] | str


def open_adapter(backend: str | Adapter, device: Any, pin_memory: bool = False) -> Adapter:
    """Return the adapter for the user's `backend` and `device`. `ndbatch.mxnet` brings its own."""
    if isinstance(backend, Adapter):
        return backend
    if not isinstance(backend, str) or backend not in ("numpy", "torch", "jax"):
        raise ValueError(f"backend={backend!r} is unknown. Use 'numpy', 'torch' or 'jax'.")
    if pin_memory and backend != "torch":
        warnings.warn(
            f"pin_memory=True does nothing with backend={backend!r}. Add backend='torch', or "
            "leave pin_memory out.",
            stacklevel=3,
        )
    if backend == "numpy":
        if device is not None:
            raise ValueError(
                f"device={device!r} means nothing to backend='numpy'. "
                "Add backend='torch' or backend='jax', or leave device out."
            )
        return Adapter()
    try:
        module = importlib.import_module(f"{__name__}.{backend}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != backend:
            raise
        raise ModuleNotFoundError(
            f"backend={backend!r} needs {backend}, which is not installed. "
            f"Run `pip install {backend}`, or use backend='numpy'.",
            name=backend,
        ) from None
    adapter: Adapter = (
        module.TorchAdapter(device, pin_memory) if backend == "torch" else module.JaxAdapter(device)
    )
    return adapter
