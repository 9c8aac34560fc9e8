"""The `weights` argument: an epoch of draws with replacement, any of which is found by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, unmasked
from ndbatch.plan.digest import digest
from ndbatch.plan.seeds import order_bits

# The constants of SplitMix64. numpy's own generators cannot skip to scattered positions at once.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXES = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]


@dataclass(frozen=True, eq=False)
class Weights:
    """Place `i` is drawn by the numbers from `ends[i - 1]` up to `ends[i]`. The last end is 1."""

    ends: Array
    fingerprint: str

    def order(self, seed: int, epoch: int) -> Callable[[Rows], Rows]:
        """Return the function from an epoch's positions to the places drawn for them."""
        return partial(self._draw, np.uint64(order_bits(seed, epoch).random_raw()))

    def _draw(self, key: np.uint64, positions: Rows) -> Rows:
        bits = positions.astype(np.uint64) * _STEP + key
        for shift, factor in _MIXES:
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(31)
        numbers = (bits >> np.uint64(11)) * 2.0**-53
        # A search for ascending numbers stays in the cache, which repays the sort twice over.
        ascending, places = numbers.argsort(), np.empty(len(numbers), np.int64)
        places[ascending] = self.ends.searchsorted(numbers[ascending], "right")
        return places


def weigh(weights: Any, size: int) -> Weights:
    """Check the user's `weights` against `size` iterated rows."""
    values = unmasked("weights", weights)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"weights has dtype {values.dtype}. Pass one number for each row.")
    if values.shape != (size,):
        raise ValueError(
            f"weights has shape {values.shape}, but {size} rows are iterated. Pass one number for "
            "each of them, such as class_weights[labels]."
        )
    values = values.astype(np.float64) + 0.0  # -0.0 would have another fingerprint.
    bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(bad):
        raise ValueError(
            f"weights[{bad[0]}] is {values[bad[0]]}. Every weight must be finite and not negative."
        )
    if not values.any():
        raise ValueError("weights are all zero, so no row can be drawn. Make one positive.")
    values /= values.max()  # Or the sum could overflow.
    ends = np.cumsum(values)
    # Weights that are worked out on another machine can differ in their last bits.
    return Weights(ends / ends[-1], digest("<f4", values))
