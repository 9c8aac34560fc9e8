"""Views against the loops that people write for windows, and a cache against none.

Every file is in the page cache. The race with annbatch needs Python 3.12, and so its own run.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import data, peers
from benchmarks.race import Runner, whole
from ndbatch import NDArrayIter, open_hdf5, view

STEPS, PAD = 16, (1, 7)


class Race(NamedTuple):
    """Our runner against a peer's, with the least ratio that we aim for, if there is one."""

    work: str
    ours: Runner
    peer_name: str
    peer: Runner
    aim: float | None = None


def _epochs(it: NDArrayIter, stack: ExitStack) -> Runner:
    return whole(partial(iter, stack.enter_context(it)))


def _numpy(windows: np.ndarray, size: int) -> Runner:
    return whole(lambda: map(windows.__getitem__, peers.shuffled(len(windows), size)))


def table_windows(folder: Path, stack: ExitStack) -> Iterator[Race]:
    x = data.table()
    ours = _epochs(NDArrayIter(view(x).windows(STEPS), None, 256, True, "keep"), stack)
    # Over both axes, so that each window is one contiguous copy, with its steps second.
    peer = _numpy(sliding_window_view(x, (STEPS, 32))[:, 0], 256)
    yield Race(
        "16-step windows of the table, in memory", ours, "`sliding_window_view(...)[rows]`", peer, 1
    )


class _Demos:
    """A torch dataset that slices an episode for each sample, as robomimic's does."""

    def __init__(self, datasets: list[h5py.Dataset]) -> None:
        self._samples = [
            (dataset, length, start)
            for dataset, length in zip(datasets, map(len, datasets), strict=True)
            for start in range(-PAD[0], length + PAD[1] - STEPS + 1)
        ]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> np.ndarray:
        dataset, length, start = self._samples[index]
        low, high = max(start, 0), min(start + STEPS, length)
        steps = dataset[low:high]
        return (
            steps
            if len(steps) == STEPS
            else steps[np.arange(start, start + STEPS).clip(low, high - 1) - low]
        )


def robot(folder: Path, stack: ExitStack) -> Iterator[Race]:
    rng = np.random.default_rng(0)
    episodes = [rng.random((n, 7), np.float32) for n in rng.integers(100, 400, 200)]
    with h5py.File(path := folder / "robot.h5", "w") as file:
        file.update({f"data/demo_{n}/actions": actions for n, actions in enumerate(episodes)})
    demos = open_hdf5(path, "data/demo_*/actions")
    actions = demos.windows(STEPS, episodes=demos.segments, pad=PAD)
    ours = _epochs(NDArrayIter(actions, None, 64, True, "keep"), stack)
    file = stack.enter_context(h5py.File(path))
    dataset = _Demos([file[f"data/demo_{n}/actions"] for n in range(200)])
    assert np.array_equal(np.stack([dataset[n] for n in range(len(dataset))]), actions.read())
    work = "a robot's actions, 200 episodes"
    yield Race(
        work,
        ours,
        "torch's loader, slicing h5py for each sample",
        peers.torch_usual(dataset, 64),
        30,
    )
    padded = [np.pad(episode, (PAD, (0, 0)), "edge") for episode in episodes]
    firsts = np.cumsum([0, *map(len, padded)])
    starts = np.concatenate([np.arange(a, b - STEPS + 1) for a, b in itertools.pairwise(firsts)])
    windows = sliding_window_view(np.concatenate(padded), (STEPS, 7))[:, 0]
    peer = whole(lambda: (windows[starts[rows]] for rows in peers.shuffled(len(starts), 64)))
    yield Race(work, ours, "numpy over the padded episodes, loaded beforehand", peer)


def cached_table(folder: Path, stack: ExitStack) -> Iterator[Race]:
    x = data.table()
    table = open_hdf5(
        data.written(folder / "x.h5", x, 1, chunks=(256, 32), compression="gzip"), "x"
    )
    build = partial(
        NDArrayIter,
        batch_size=256,
        shuffle=True,
        last_batch_handle="keep",
        buffer_bytes=x.nbytes // 32,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "An exact shuffle decodes")
        peer = "the same without `cache`", _epochs(build(table), stack)

    def first() -> float:
        shutil.rmtree(folder / "new", ignore_errors=True)
        os.sync()
        return whole(lambda: build(table.cache(folder / "new")))()

    work = "gzip table 32 times the buffer, cached"
    yield Race(f"{work}: first epoch, with the build", first, *peer, 15)
    yield Race(
        f"{work}: later epochs", _epochs(build(table.cache(folder / "kept")), stack), *peer, 80
    )


def annbatch_race(folder: Path, stack: ExitStack) -> Iterator[Race]:
    import annbatch
    import anndata
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    anndata.AnnData(data.sparse(50_000, 500)).write_h5ad(
        path := folder / "x.h5ad", compression="gzip"
    )
    cells, copies = open_hdf5(path, "X").cache(folder), []
    for name, storage in {"lz4": {}, "raw": {"zarr_compressor": ()}}.items():
        copies.append(annbatch.DatasetCollection(folder / f"{name}.zarr"))
        copies[-1].add_adatas([path], n_obs_per_chunk=512, **storage)

    def only_x(group: zarr.Group) -> anndata.AnnData:
        return anndata.AnnData(anndata.io.sparse_dataset(group["X"]))

    for size in (128, 4096):
        runners = []
        for copy, runs in itertools.product(copies, (8, 32)):
            loader = annbatch.Loader(
                batch_size=size, chunk_size=512, preload_nchunks=runs, shuffle=True
            )
            runners.append(whole(partial(iter, loader.use_collection(copy, load_adata=only_x))))
        best = min(runners, key=lambda run: min(run() for _ in range(4)))
        ours = _epochs(NDArrayIter(cells, None, size, True, "keep"), stack)
        work = f"gzip .h5ad, cached, exact shuffle, batches of {size}"
        yield Race(work, ours, "annbatch on its own copy, in runs of 512 rows", best, 2.5)


RACES = {"windows": table_windows, "robot": robot, "cache": cached_table, "annbatch": annbatch_race}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.views", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(RACES)} (default: all but the last)"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options, missed = parser.parse_args(), False
    print("| work | our epoch | against | ratio (range) | aim |\n|---|--:|---|--:|--:|")
    for name in options.names or [*RACES][:-1]:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            for race in RACES[name](Path(folder), stack):
                os.sync()
                race.ours()
                times = [(race.ours(), race.peer()) for _ in range(options.rounds)]
                ratios = sorted(theirs / own for own, theirs in times)
                ratio, seconds = (
                    statistics.median(ratios),
                    statistics.median(own for own, _ in times),
                )
                missed |= ratio < (race.aim or 0)
                bold = "**" * (ratio < (race.aim or 1))
                figures = f"{bold}{ratio:.3g}{bold} ({ratios[0]:.3g} to {ratios[-1]:.3g})"
                cells = (
                    race.work,
                    f"{seconds * 1000:.3g} ms",
                    race.peer_name,
                    figures,
                    race.aim or "",
                )
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
