"""The inputs of the workloads: seeded, and the same in every run."""

from __future__ import annotations

import io
import itertools
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse


def table() -> np.ndarray:
    """Return 1M x 32 normal float32 values."""
    return np.random.default_rng(0).standard_normal((1_000_000, 32), dtype=np.float32)


def images() -> np.ndarray:
    """Return 20k x 3 x 64 x 64 uint8 values: flat patches with noise, which gzip can shrink."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 240, (20_000, 3, 4, 4), dtype=np.uint8)
    return coarse.repeat(16, 2).repeat(16, 3) + rng.integers(0, 8, (20_000, 3, 64, 64), np.uint8)


def labels(rows: int) -> np.ndarray:
    """Return an int64 class for each row."""
    return np.random.default_rng(0).integers(10, size=rows)


def sparse(rows: int, stored: int, columns: int = 50_000) -> Any:
    """Return a float32 CSR matrix of small counts, with `stored` values in each row."""
    rng = np.random.default_rng(0)
    gap = columns // stored
    indices = rng.integers(0, gap, (rows, stored), np.int32) + np.arange(stored, dtype="i4") * gap
    values = rng.geometric(0.5, rows * stored).astype(np.float32)
    pointers = np.arange(rows + 1, dtype=np.int32) * stored
    return scipy.sparse.csr_matrix((values, indices.ravel(), pointers), (rows, columns))


def sequences(rows: int) -> list[np.ndarray]:
    """Return int32 rows whose lengths are uniform from 5 to 200."""
    rng = np.random.default_rng(0)
    return [rng.integers(1, 30_000, n, np.int32) for n in rng.integers(5, 201, rows).tolist()]


def jpegs(count: int) -> list[bytes]:
    """Return 224 x 224 crops of scikit-learn's two sample photographs, as JPEG files."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng, files = np.random.default_rng(0), []
    for photo in itertools.islice(itertools.cycle(load_sample_images().images), count):
        top, left = (rng.integers(length - 224) for length in photo.shape[:2])
        Image.fromarray(photo[top:, left:][:224, :224]).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        files.append(file.getvalue())
    return files


def written(path: Path, values: np.ndarray, scale: int, **storage: Any) -> Path:
    """Write `values` about `scale` times over as the dataset "x". Chunks are compressed once."""
    rows = len(values)
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(
            "x", (rows * scale, *values.shape[1:]), values.dtype, **storage
        )
        if scale == 1 or not dataset.chunks:
            for start in range(0, len(dataset), rows):
                dataset[start : start + rows] = values
            return path
        rows -= rows % dataset.chunks[0]
        dataset[:rows] = values[:rows]
        starts = [rows, *[0] * (dataset.ndim - 1)]
        for corner in itertools.product(*map(range, starts, dataset.shape, dataset.chunks)):
            mask, chunk = dataset.id.read_direct_chunk((corner[0] % rows, *corner[1:]))
            dataset.id.write_direct_chunk(corner, chunk, mask)
    return path
