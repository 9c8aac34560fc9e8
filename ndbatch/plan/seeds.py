"""Independent random streams from one seed.

The spawn keys decide every order that a user has ever seen, so they never change.
"""

from __future__ import annotations

import numpy as np

_ORDER, _TRANSFORM = 0, 1


def order_bits(seed: int, epoch: int, *window: int) -> np.random.PCG64:
    """Return the bit stream that shuffles `epoch`, or one window of it."""
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch, *window)))


def transform_rng(seed: int, epoch: int, batch: int, part: int = 0) -> np.random.Generator:
    """Return the generator that the user's transform gets for one batch."""
    sequence = np.random.SeedSequence(seed, spawn_key=(_TRANSFORM, epoch, batch, part))
    return np.random.Generator(np.random.PCG64(sequence))
