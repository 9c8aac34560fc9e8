"""Handing a batch of any structure to the backend."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.adapters import NARROWED, Adapter
from ndbatch.arrays import is_number
from ndbatch.batchify.containers import leaves, map_leaves
from ndbatch.batchify.stacking import is_tensor
from ndbatch.casting import cast_values
from ndbatch.sources.memory.tensors import from_torch

_TITLE = "An array of the batch"


@dataclass
class Delivery:
    """Makes a batch's arrays of numbers the backend's. Anything else is left alone."""

    adapter: Adapter
    #: Whether the default made the batch. A user's function that makes torch tensors means them,
    #: so under the numpy backend its batches pass as they are.
    stacked: bool
    #: Whether the user named no device, and has not been told that tensors leave theirs.
    warns: bool

    def __call__(self, batch: Any) -> Any:
        adapter, backend = self.adapter, self.adapter.name
        if backend == "numpy" and not self.stacked:
            return batch
        arrays = list(filter(_is_array, leaves(batch)))
        if backend == "numpy" and not any(map(is_tensor, arrays)):
            return batch
        for array in arrays:
            self.warn_if_moved(array)
        fitted = [a if backend == "torch" and is_tensor(a) else _fit(adapter, a) for a in arrays]
        converted = iter(adapter.convert(fitted))
        batch = map_leaves(lambda leaf: next(converted) if _is_array(leaf) else leaf, batch)
        if adapter.pins:
            return map_leaves(_self_pinned, batch, whole=_pins_itself)
        return batch

    def warn_if_moved(self, array: Any) -> None:
        """Warn, once, if `array` is a tensor that is about to be moved to the CPU."""
        if self.warns and is_tensor(array) and not array.is_cpu and self.adapter.name != "jax":
            self.warns = False
            backend = "" if self.adapter.name == "torch" else "backend='torch' and "
            warnings.warn(
                f"The dataset's tensors are on {array.device}, and their batches are moved to the "
                f"CPU. To have them there, pass {backend}device='{array.device}'.",
                stacklevel=2,
            )


def _pins_itself(value: Any) -> bool:
    return hasattr(type(value), "pin_memory") and not is_tensor(value)


def _self_pinned(value: Any) -> Any:
    return value.pin_memory() if _pins_itself(value) else value


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return is_number(leaf.dtype)
    return not isinstance(leaf, str) and (is_tensor(leaf) or scipy.sparse.issparse(leaf))


def _fit(adapter: Adapter, array: Any) -> Any:
    if is_tensor(array):
        array = from_torch(_TITLE, array)
    if not isinstance(array, np.ndarray):
        array = array.tocsr(copy=True)
        array.sum_duplicates()
    return cast_values(_TITLE, array, adapter.dtype(_TITLE, array.dtype), NARROWED)
