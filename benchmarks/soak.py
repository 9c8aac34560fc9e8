"""Run 1,000 epochs with workers, early breaks and resumes, and fail if anything grows."""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import data
from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged, concat, open_hdf5

EPOCHS, WARM_UP, ROWS = 1000, 200, 2000
_MOST_GROWTH = 8e6


def held() -> dict[str, int]:
    """Return what this process and its workers hold."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "bytes": sum(process.memory_full_info().uss for process in processes),
        "processes": len(processes),
        "threads": sum(process.num_threads() for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
    }


def soak(build: Callable[[], Any]) -> tuple[dict[str, int], dict[str, int]]:
    """Return what is held after the warm-up and at the end."""
    it, rng, marks = build(), np.random.default_rng(0), []
    for epoch in range(1, EPOCHS + 1):
        if epoch % 3 == 0:
            list(itertools.islice(it, int(rng.integers(1, len(it)))))
        if epoch % 10 == 0:  # The old iterator is closed, dropped or used again, in turn.
            it.reset()
            it.next()
            state = json.dumps(it.state_dict())
            if epoch % 30 == 0:
                it.close()
            it = it if epoch % 30 == 10 else build()
            it.load_state_dict(json.loads(state))
        for _ in it:
            pass
        if epoch in (WARM_UP, EPOCHS - (EPOCHS - WARM_UP) % 30):  # The same point of the cycle.
            marks.append(held())
    it.close()
    return marks[0], marks[1]


def main() -> int:
    x, grew = data.table()[:ROWS].copy(), False
    noisy = ArrayDataset(x).transform(lambda row, rng: row + rng.random(), rng=True)
    with tempfile.TemporaryDirectory() as folder:
        path = data.written(Path(folder, "x.h5"), x, 1, chunks=(50, 32), compression="gzip")
        inputs = {"x": open_hdf5(path, "x"), "tokens": Ragged(data.sequences(ROWS))}
        from_file = partial(NDArrayIter, inputs, None, 64, True, num_workers=2, buffer_bytes=2**16)
        small = partial(NDArrayIter, batch_size=64, shuffle=True, buffer_bytes=2**17)
        table = open_hdf5(path, "x")
        joined = concat([table[:1000], x[1000:]])[:, :8].astype("float64")
        windows = joined.windows(4, episodes=joined.segments, pad=(3, 0))

        def cached() -> NDArrayIter:  # Each new iterator finds the copy again.
            return small(table.cache(folder), num_workers=2, transform=lambda arrays: arrays)

        loader = partial(DataLoader, noisy, 200, True, num_workers=2)
        for name, build in {
            "HDF5 and Ragged, threads": from_file,
            "windows of a join": partial(small, [windows[:, :3], windows.mask], windows[:, 3]),
            "a cache, with a transform": cached,
            "DataLoader, threads": partial(loader, thread_pool=True),
            "DataLoader, processes": loader,
        }.items():
            before, after = soak(build)
            print(
                f"{name}:",
                ", ".join(f"{before[k]:,} to {after[k]:,} {k}" for k in before),
                flush=True,
            )
            grew |= any(
                after[key] - before[key] > _MOST_GROWTH * (key == "bytes") for key in before
            )
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
