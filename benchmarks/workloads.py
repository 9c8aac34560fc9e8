"""The workloads, each with its peer written as that peer's expert would write it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import data
from benchmarks.race import Epochs, OnDisk, Race
from ndbatch import NDArrayIter

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Setting:
    """Where files go, how many times the usual rows there are, and whether pages are dropped."""

    folder: Path
    scale: int = 1
    cold: bool = False


def _ours(source: Any, options: dict[str, Any], fresh: bool = False) -> Epochs:
    if fresh:  # A live iterator's memory map would keep the file's pages from being dropped.
        return lambda: NDArrayIter(source, **options)
    it = NDArrayIter(source, **options)

    def epoch() -> NDArrayIter:
        it.reset()
        return it

    return epoch


def _options(batch_size: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "shuffle": True, "last_batch_handle": "keep", **more}


def _shuffled(rows: int, size: int) -> Iterator[np.ndarray]:
    order = _rng.permutation(rows)
    return (order[start : start + size] for start in range(0, rows, size))


@contextmanager
def _in_memory(work: str, make: Callable[[int], Any], size: int, at: Setting) -> Iterator[Race]:
    x = make(at.scale)

    def bare() -> tuple[()]:  # It runs the loop itself, since a generator would slow it down.
        order = _rng.permutation(len(x))
        for start in range(0, len(x), size):
            batch = x.take(order[start : start + size], 0)  # noqa: F841
        return ()

    yield Race(work, "bare `take` loop", 0.9, len(x), _ours(x, _options(size)), bare, 41)


@contextmanager
def _csr(at: Setting) -> Iterator[Race]:
    matrix, size = data.sparse(100_000 * at.scale, 100), 256
    rows, ours = matrix.shape[0], _ours(matrix, _options(size))
    peer = lambda: map(matrix.__getitem__, _shuffled(rows, size))  # noqa: E731
    yield Race("CSR, batch 256", "scipy `A[rows]`", 1.7, rows, ours, peer, 21)


def _tuned(path: Path, cache_bytes: int) -> h5py.File:
    """Open a file for scattered reads: no sieve buffer, and a chunk cache like our buffer."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 100_003, cache_bytes, 0.75)
    return h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, fapl=access))


def _sorted_rows(source: Any, size: int) -> Iterator[Any]:
    return (source[np.sort(rows)] for rows in _shuffled(source.shape[0], size))


def _row_by_row(dataset: Any, size: int) -> Iterator[Any]:
    for rows in _shuffled(len(dataset), size):
        batch = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
        for place, row in enumerate(rows.tolist()):
            batch[place] = dataset[row]
        yield batch


def _scan(dataset: Any, size: int) -> Iterator[Any]:
    for start in range(0, len(dataset), 2**15):
        rows = dataset[start : start + 2**15]
        yield from (rows[low : low + size] for low in range(0, len(rows), size))


@dataclass(frozen=True)
class _Hdf5:
    """A dense dataset four times the size of the buffer, at scale 1."""

    work: str
    make: Callable[[int], np.ndarray]
    storage: dict[str, Any]
    size: int
    target: float
    peer: Callable[[Any, int], Iterator[Any]] = _sorted_rows
    peer_batches: int | None = None
    shuffle: bool | str = True

    @contextmanager
    def __call__(self, at: Setting) -> Iterator[Race]:
        x = self.make(at.scale)
        path, rows = data.written(at.folder / "x.h5", x, **self.storage), len(x)
        options = _options(self.size, buffer_bytes=x.nbytes // 4, shuffle=self.shuffle)
        del x
        peer_name = {_row_by_row: "h5py, row by row", _scan: "unshuffled h5py scan"}
        # A scan uses no chunk twice, and a chunk cache only slows it.
        with _tuned(path, 0 if self.peer is _scan else options["buffer_bytes"]) as file:
            yield Race(
                self.work,
                peer_name.get(self.peer, "h5py `d[np.sort(rows)]`"),
                self.target,
                rows,
                _ours(file["x"], options, at.cold),
                partial(self.peer, file["x"], self.size),
                rounds=15 if self.peer is _scan else 5,
                peer_sample=self.peer_batches and (self.peer_batches, self.size),
                on_disk=OnDisk(path, "x", options),
            )


@contextmanager
def _h5ad(work: str, compression: str | None, target: float, at: Setting) -> Iterator[Race]:
    import anndata

    matrix, path, size = data.sparse(50_000 * at.scale, 500), at.folder / "x.h5ad", 128
    anndata.AnnData(matrix).write_h5ad(path, compression=compression)
    rows, buffer_bytes = matrix.shape[0], (matrix.data.nbytes + matrix.indices.nbytes) // 4
    del matrix
    options = _options(size, buffer_bytes=buffer_bytes)
    with _tuned(path, buffer_bytes // 2) as file:  # Each of the two arrays gets such a cache.
        backed = anndata.io.sparse_dataset(file["X"])
        yield Race(
            work,
            "anndata's backed `X[np.sort(rows)]`",
            target,
            rows,
            _ours(backed, options, at.cold),
            partial(_sorted_rows, backed, size),
            rounds=5,
            peer_sample=(10 if compression else 100, size),
            on_disk=OnDisk(path, "X", options),
        )


_GZIP = {"compression": "gzip"}
_TABLE_CHUNKS = {"chunks": (256, 32), **_GZIP}

WORKLOADS: dict[str, Callable[[Setting], AbstractContextManager[Race]]] = {
    "table-32": partial(_in_memory, "table, batch 32", data.table, 32),
    "table-256": partial(_in_memory, "table, batch 256", data.table, 256),
    "images": partial(_in_memory, "images", data.images, 128),
    "csr": _csr,
    "hdf5-contiguous": _Hdf5("table, contiguous, batch 256", data.table, {}, 256, 50),
    "hdf5-gzip": _Hdf5(
        "table, gzip, batch 256", data.table, _TABLE_CHUNKS, 256, 40, peer_batches=60
    ),
    "hdf5-chunks": _Hdf5(
        'table, shuffle + gzip, `"chunks"`',
        data.table,
        {**_TABLE_CHUNKS, "shuffle": True},
        128,
        1.2,
        _scan,
        shuffle="chunks",
    ),
    "hdf5-images": _Hdf5(
        "images, gzip, a row a chunk",
        data.images,
        {"chunks": (1, 3, 64, 64), **_GZIP},
        128,
        2,
        _row_by_row,
    ),
    "hdf5-images-auto": _Hdf5(
        "images, gzip, `chunks=True`",
        data.images,
        {"chunks": True, **_GZIP},
        128,
        10,
        peer_batches=2,
    ),
    "h5ad": partial(_h5ad, ".h5ad, uncompressed", None, 20),
    "h5ad-gzip": partial(_h5ad, ".h5ad, gzip", "gzip", 10),
}
