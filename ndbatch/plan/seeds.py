"""Independent random streams from one seed.

The spawn keys decide every order that a user has ever seen, so they never change.
"""

from __future__ import annotations

import numpy as np

_ORDER, _TRANSFORM, _SAMPLE, _WORKER, _WORKER_START = range(5)


def order_bits(seed: int, epoch: int, *deck: int) -> np.random.PCG64:
    """Return the bit stream that shuffles `epoch`, or one deck of it."""
    return _bits(seed, _ORDER, epoch, *deck)


def transform_rng(seed: int, epoch: int, batch: int, part: int) -> np.random.Generator:
    """Return the generator that the user's transform gets for one batch."""
    return np.random.Generator(_bits(seed, _TRANSFORM, epoch, batch, part))


def sample_rng(seed: int, epoch: int, *position: int) -> np.random.Generator:
    """Return the generator that a dataset's transforms get for one sample."""
    return np.random.Generator(_bits(seed, _SAMPLE, epoch, *position))


def worker_seeds(seed: int, epoch: int, position: int, count: int) -> list[int]:
    """Return 64-bit seeds for a worker's generators, for the batch at `position`."""
    seeds: list[int] = _bits(seed, _WORKER, epoch, position).random_raw(count).tolist()
    return seeds


def worker_start_seed(seed: int, epoch: int, part: int, worker: int) -> int:
    """Return the seed that a worker has during its `worker_init_fn`. It has 63 bits, as torch's."""
    return int(_bits(seed, _WORKER_START, epoch, part, worker).random_raw()) >> 1


def _bits(seed: int, *key: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key))
