"""The workloads, each with its peer written as that peer's expert would write it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import data
from benchmarks.race import Epochs, Race
from ndbatch import NDArrayIter

_rng = np.random.default_rng(0)


def _ours(source: Any, **options: Any) -> Epochs:
    it = NDArrayIter(source, **options)

    def epoch() -> NDArrayIter:
        it.reset()
        return it

    return epoch


def _options(batch_size: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "shuffle": True, "last_batch_handle": "keep", **more}


@contextmanager
def _in_memory(work: str, make: Callable[[], Any], size: int, folder: Path) -> Iterator[Race]:
    x = make()

    def bare() -> tuple[()]:  # It runs the loop itself, since a generator would slow it down.
        order = _rng.permutation(len(x))
        for start in range(0, len(x), size):
            batch = x.take(order[start : start + size], 0)  # noqa: F841
        return ()

    ours = _ours(x, **_options(size))
    yield Race(work, "bare `take` loop", 0.9, len(x), size, ours, bare, rounds=31)


@contextmanager
def _csr(folder: Path) -> Iterator[Race]:
    matrix, size = data.sparse(), 256
    rows = matrix.shape[0]

    def indexed() -> Iterator[Any]:
        order = _rng.permutation(rows)
        for start in range(0, rows, size):
            yield matrix[order[start : start + size]]

    work = "CSR 100k x 50k, 100 values a row, batch 256"
    yield Race(work, "scipy `A[rows]`", 1.7, rows, size, _ours(matrix, **_options(size)), indexed)


def _tuned(path: Path, cache_bytes: int) -> h5py.File:
    """Open a file for scattered reads: no sieve buffer, and a chunk cache like our buffer."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 100_003, cache_bytes, 0.75)
    return h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, fapl=access))


def _sorted_rows(dataset: Any, size: int) -> Iterator[Any]:
    order = _rng.permutation(dataset.shape[0])
    for start in range(0, len(order), size):
        yield dataset[np.sort(order[start : start + size])]


@contextmanager
def _hdf5_table(work: str, target: float, storage: dict[str, Any], folder: Path) -> Iterator[Race]:
    x, size = data.table(), 256
    path = data.written(folder / "table.h5", x, **storage)
    options = _options(size, buffer_bytes=x.nbytes // 4)
    with _tuned(path, options["buffer_bytes"]) as file:
        yield Race(
            work,
            "h5py `d[np.sort(rows)]`",
            target,
            len(x),
            size,
            _ours(file["x"], **options),
            partial(_sorted_rows, file["x"], size),
            rounds=5,
            peer_batches=60 if storage else None,
            on_disk=(path, "x", options),
        )


WORKLOADS: dict[str, Callable[[Path], AbstractContextManager[Race]]] = {
    "table-32": partial(_in_memory, "1M x 32 float32, batch 32", data.table, 32),
    "table-256": partial(_in_memory, "1M x 32 float32, batch 256", data.table, 256),
    "images": partial(_in_memory, "20k x 3 x 64 x 64 uint8, batch 128", data.images, 128),
    "csr": _csr,
    "hdf5-contiguous": partial(_hdf5_table, "the table in contiguous HDF5, batch 256", 50, {}),
    "hdf5-gzip": partial(
        _hdf5_table,
        "the table in gzip chunks of 256 rows, batch 256",
        40,
        {"chunks": (256, 32), "compression": "gzip"},
    ),
}
