"""The inputs of the workloads: seeded, and the same in every run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse


def table(scale: int) -> np.ndarray:
    """Return 1M x 32 normal float32 values."""
    return np.random.default_rng(0).standard_normal((1_000_000 * scale, 32), dtype=np.float32)


def images(scale: int) -> np.ndarray:
    """Return 20k x 3 x 64 x 64 uint8 values: flat patches with noise, which gzip can shrink."""
    rows = 20_000 * scale
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 240, (rows, 3, 4, 4), dtype=np.uint8)
    return coarse.repeat(16, 2).repeat(16, 3) + rng.integers(0, 8, (rows, 3, 64, 64), np.uint8)


def sparse(rows: int, stored: int, columns: int = 50_000) -> Any:
    """Return a float32 CSR matrix of small counts, with `stored` values in each row."""
    rng = np.random.default_rng(0)
    gap = columns // stored
    indices = rng.integers(0, gap, (rows, stored), np.int32) + np.arange(stored, dtype="i4") * gap
    values = rng.geometric(0.5, rows * stored).astype(np.float32)
    pointers = np.arange(rows + 1, dtype=np.int32) * stored
    return scipy.sparse.csr_matrix((values, indices.ravel(), pointers), (rows, columns))


def written(path: Path, values: np.ndarray, **storage: Any) -> Path:
    """Write `values` to `path` as the dataset "x"."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **storage)
    return path
