"""The peer libraries, over any way to read rows."""

from __future__ import annotations

import itertools
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse

from benchmarks.race import Peer, Runner, sampled

TORCH, EXPERT, GRAIN, MXNET = "torch's loader", "torch's loader, by batch", "Grain", "MXNet"
MXNET_PYTHON = Path(os.environ.get("MXNET_PYTHON", ".venvs/oldest/bin/python"))
ANNBATCH_PYTHON = Path(".venvs/annbatch/bin/python")
#: What the peers' processes said of their own setting up, by peer.
SAID: dict[str, str] = {}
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
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, fapl=access))


def torch_usual(dataset: Any, size: int, **options: Any) -> Peer:
    """torch's DataLoader as most people write it: a sample at a time."""

    def runner() -> Runner:
        from torch.utils import data

        loader = data.DataLoader(dataset, size, shuffle=True, **options)
        on_disk = getattr(dataset, "on_disk", False)
        return sampled(lambda: loader, len(loader), loader.num_workers or 1, on_disk)

    return Peer(TORCH, runner)


def torch_expert(dataset: Indexed, size: int, workers: int = 0) -> Peer:
    """torch's DataLoader with `sampler=randperm(n).split(size)`: a whole batch at a time."""

    def runner() -> Runner:
        import torch

        def epoch() -> Any:
            batches = torch.randperm(len(dataset)).split(size)
            options = {"sampler": batches, "num_workers": workers, "collate_fn": tuple}
            return torch.utils.data.DataLoader(dataset, None, **options)

        return sampled(epoch, -(-len(dataset) // size), workers or 1, dataset.on_disk)

    return Peer(EXPERT, runner)


def grain(dataset: Indexed, size: int, threads: int = 0) -> Peer:
    """Grain's shuffle of the row numbers, batched and then read a whole batch at a time."""

    def runner() -> Runner:
        import grain

        seeds, options = itertools.count(), grain.ReadOptions(threads, 2 * threads)

        def epoch() -> Any:
            rows = grain.MapDataset.range(len(dataset)).shuffle(next(seeds)).batch(size)
            return rows.map(dataset.read).to_iter_dataset(options)

        return sampled(epoch, -(-len(dataset) // size), threads or 1, dataset.on_disk)

    return Peer(GRAIN, runner)


def stacked_sparse(samples: list[tuple[Any, Any]]) -> tuple[Any, np.ndarray]:
    """The `collate_fn` that torch needs for scipy's rows."""
    rows, labels = zip(*samples, strict=True)
    return scipy.sparse.vstack(rows), np.array(labels)


def mxnet(stack: ExitStack, path: Callable[[], Path], size: int, cache_bytes: int = 0) -> Peer:
    """MXNet's NDArrayIter over a .npy or .h5 file."""
    return Peer(MXNET, lambda: _served(stack, MXNET_PYTHON, "mxnet", path(), size, cache_bytes))


def annbatch(stack: ExitStack, path: Path, size: int) -> Peer:
    """annbatch over its own copy of an .h5ad file. It shuffles runs of 512 rows."""
    runner = partial(_served, stack, ANNBATCH_PYTHON, "annbatch", path, size)
    return Peer("annbatch on its own copy (a weaker shuffle)", runner)


def _served(stack: ExitStack, python: Path, library: str, *arguments: Any) -> Runner | None:
    """Start a peer in a venv of its own. It times an epoch for each line that it is sent."""
    if not python.exists():
        return None
    command = [python, "-W", "ignore", "-m", f"benchmarks.{library}_peer", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"TQDM_DISABLE": "1"}
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))

    def run() -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    SAID[library] = process.stdout.readline().strip()
    return run if SAID[library] else None
