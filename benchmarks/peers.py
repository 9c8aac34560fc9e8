"""The peer libraries, over any way to read rows."""

from __future__ import annotations

import itertools
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.race import Runner, sampled

TORCH, EXPERT, GRAIN, MXNET = COLUMNS = ("torch", "torch, expert", "Grain", "MXNet")
MXNET_PYTHON = Path(os.environ.get("MXNET_PYTHON", ".venvs/oldest/bin/python"))
_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Indexed:
    """A dataset of `rows` rows, whose indexing is `read`."""

    rows: int
    read: Callable[[Any], Any]
    on_disk: bool = False

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, key: Any) -> Any:
        return self.read(key)


def shuffled(rows: int, size: int) -> Iterator[np.ndarray]:
    """Return the row numbers of each batch of a new epoch."""
    order = _rng.permutation(rows)
    return (order[start : start + size] for start in range(0, rows, size))


def tuned_h5py(path: Path, cache_bytes: int) -> h5py.File:
    """Open a file for scattered reads: no sieve buffer, and a chunk cache like our buffer."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 100_003, cache_bytes, 0.75)
    return h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, fapl=access))


def torch_usual(dataset: Any, size: int, **options: Any) -> Runner:
    """torch's DataLoader as most people write it: a sample at a time."""
    from torch.utils import data

    loader = data.DataLoader(dataset, size, shuffle=True, **options)
    return sampled(
        lambda: loader, len(loader), loader.num_workers or 1, getattr(dataset, "on_disk", False)
    )


def torch_expert(dataset: Indexed, size: int, workers: int = 0) -> Runner:
    """torch's DataLoader with a `BatchSampler`, indexing the dataset a whole batch at a time."""
    from torch.utils import data

    batches = data.BatchSampler(data.RandomSampler(dataset), size, drop_last=False)
    loader = data.DataLoader(dataset, None, sampler=batches, num_workers=workers)
    return sampled(lambda: loader, len(loader), workers or 1, dataset.on_disk)


def grain(dataset: Indexed, size: int, threads: int = 0) -> Runner:
    """Grain's shuffle of the row numbers, batched and then read a whole batch at a time."""
    import grain

    seeds, options = itertools.count(), grain.ReadOptions(threads, 2 * threads)

    def epoch() -> Any:
        rows = grain.MapDataset.range(len(dataset)).shuffle(next(seeds)).batch(size)
        return rows.map(dataset.read).to_iter_dataset(options)

    return sampled(epoch, -(-len(dataset) // size), threads or 1, dataset.on_disk)


def mxnet(stack: ExitStack, path: Path, size: int, cache_bytes: int = 0) -> dict[str, Runner]:
    """MXNet's NDArrayIter over a .npy or .h5 file, in its own venv, if it has one."""
    if not MXNET_PYTHON.exists():
        return {}
    command = [MXNET_PYTHON, "-W", "ignore", "-m", "benchmarks.mxnet_peer", path, size, cache_bytes]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))

    def run() -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return {MXNET: run} if process.stdout.readline() else {}
