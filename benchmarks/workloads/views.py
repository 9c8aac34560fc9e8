"""Workloads for windows."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import h5py
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ndbatch
from benchmarks import data, peers
from benchmarks.race import Peer, Race, Setting, whole

STEPS, PAD = 16, (1, 7)


def _ours(view: Any, size: int, **options: Any) -> partial[ndbatch.NDArrayIter]:
    return partial(ndbatch.NDArrayIter, view, data.labels(len(view)), size, True, "keep", **options)


def table_windows(at: Setting) -> Race:
    x = data.table()
    # Over both axes, so that each window is one contiguous copy, with its steps second.
    windows = sliding_window_view(x, (STEPS, 32))[:, 0]
    y = data.labels(len(windows))
    run = whole(lambda: ((windows[rows], y[rows]) for rows in peers.shuffled(len(y), 256)))
    usual = Peer("`sliding_window_view(...)[rows]`", lambda: run)
    return Race(
        "table, 16-step windows", len(y), _ours(ndbatch.view(x).windows(STEPS), 256), [usual]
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


def robot(at: Setting) -> Race:
    rng = np.random.default_rng(0)
    episodes = [rng.random((n, 7), np.float32) for n in rng.integers(100, 400, 200)]
    with h5py.File(path := at.folder / "robot.h5", "w") as file:
        file.update({f"data/demo_{n}/actions": actions for n, actions in enumerate(episodes)})
    demos = ndbatch.open_hdf5(path, "data/demo_*/actions")
    actions = demos.windows(STEPS, episodes=demos.segments, pad=PAD)
    file, y = at.stack.enter_context(h5py.File(path)), data.labels(len(actions))
    sliced = _Demos([file[f"data/demo_{n}/actions"] for n in range(200)])

    padded = [np.pad(episode, (PAD, (0, 0)), "edge") for episode in episodes]
    firsts = np.cumsum([0, *map(len, padded)])
    starts = np.concatenate([np.arange(a, b - STEPS + 1) for a, b in itertools.pairwise(firsts)])
    windows = sliding_window_view(np.concatenate(padded), (STEPS, 7))[:, 0]
    assert np.array_equal(np.stack([sliced[n] for n in range(len(y))]), actions.read())
    assert np.array_equal(windows[starts], actions.read())
    run = whole(lambda: ((windows[starts[rows]], y[rows]) for rows in peers.shuffled(len(y), 64)))
    others = [
        peers.torch_usual(peers.Indexed(len(y), lambda n: (sliced[n], y[n])), 64),
        Peer("numpy, loaded and padded beforehand", lambda: run),
    ]
    return Race("a robot's actions, in windows", len(y), _ours(actions, 64), others)
