"""Patches of volumes, tiles of stacked variables, and epochs of groups, beside their peers.

Linux only. `python -m benchmarks.patches NAME ...` runs only some of the functions in `WORK`.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data, limits
from benchmarks.race import Setting
from benchmarks.scaling import Row, printed, wall
from benchmarks.workloads import scans
from ndbatch import NDArrayIter, concat, open_array

_ROUNDS = 5


def volumes(folder: Path) -> Iterator[Row]:
    with ExitStack() as stack:
        race = scans.patches(Setting(folder, stack))
        with limits.peak_growth() as peak:
            wall((it := race.build()).repeat(2))
        for peer, aim in zip(race.peers, (5, 0.6), strict=True):
            run = peer.runner()
            ratios = [run() / wall(it) for _ in range(_ROUNDS)]
            yield Row(race.work, f"speed, over {peer.name}", ratios, aim, False)
    yield Row("the same", "decodes of each chunk", [it.stats()["chunks_decoded"] / scans.CHUNKS], 1)
    yield Row("the same", "peak, over the bound", [peak[0] / (1.25 * race.buffer_bytes + 32e6)], 1)


def weather(folder: Path) -> Iterator[Row]:
    import xarray
    import xbatcher

    rng, shape, names = np.random.default_rng(0), (32, 721, 1440), ("u", "v", "t")
    fields = {n: (("time", "lat", "lon"), rng.random(shape, np.float32).round(2)) for n in names}
    encoding = {name: {"chunks": (1, *shape[1:])} for name in names}
    xarray.Dataset(fields).to_zarr(path := folder / "era.zarr", encoding=encoding)
    buffer_bytes = 3 * 4 * int(np.prod(shape)) // 4

    def ours() -> NDArrayIter:
        u, v, t = (open_array(path, name) for name in names)
        state = u.map(lambda *each: (np.stack(each, 1) - 0.5) * 3, v, t)
        return NDArrayIter(
            state.windows(3).patches((64, 64)), None, 32, True, buffer_bytes=buffer_bytes
        )

    def theirs(dataset: Any, count: int) -> Iterator[Any]:
        sides = {"time": 3, "lat": 64, "lon": 64}
        samples = xbatcher.BatchGenerator(dataset, sides, {"time": 2}, preload_batch=False)
        for own in rng.permutation(len(samples))[:count].reshape(-1, 32).tolist():
            each = (samples[n] for n in own)
            yield (
                np.array([[s[name].values for name in names] for s in each]).swapaxes(1, 2) - 0.5
            ) * 3

    with limits.peak_growth() as peak, ours() as it:
        wall(it.repeat(2))
        decodes, rows = it.stats()["chunks_decoded"] / (3 * shape[0]), it.num_data
    # Without dask, each sample costs less.
    lazy = xarray.open_dataset(path, engine="zarr", cache=False)
    whole, firsts, laters, in_memory = xarray.open_zarr(path).load(), [], [], []
    for _ in range(_ROUNDS):
        with ours() as it:
            first, later = wall(it) / rows, wall(it) / rows
        firsts.append((peer := wall(theirs(lazy, 64)) / 64) / first)
        laters.append(peer / later)
        in_memory.append(wall(theirs(whole, 2048)) / 2048 / later)
    work, measure = "windows and 64² tiles of three zarr variables", "speed, over xbatcher's"
    yield Row(f"{work}: first epoch", measure, firsts, 10, False)
    yield Row("later epochs", measure, laters, 10, False)
    yield Row("later epochs", f"{measure} with all of the data in memory", in_memory, 1, False)
    yield Row("the same", "decodes of each chunk in 2 epochs", [decodes], 1)
    yield Row("the same", "peak, over the bound", [peak[0] / (1.25 * buffer_bytes + 32e6)], 1)


def classes(_: Path) -> Iterator[Row]:
    x, rng = data.table(), np.random.default_rng(0)
    for count in (10, 1000):
        y = (count * rng.random(len(x)) ** 2).astype(np.int64)
        plain, balanced = (NDArrayIter(x, y, 256, True, groups=each) for each in (None, y))
        ratios = [wall(plain) / wall(balanced) for _ in range(3 * _ROUNDS)]
        work = f"`groups` of {count:,} uneven classes, over a table in memory"
        yield Row(work, "speed, over a plain shuffle's", ratios, 0.6, False)


def corpus(folder: Path) -> Iterator[Row]:
    for name, number in itertools.product(("web", "code"), range(100)):  # The files are holes.
        np.lib.format.open_memmap(folder / f"{name}{number}.npy", "w+", np.uint16, (10**8,))

    def first_batch(state: dict[str, int]) -> float:
        start, shards = time.perf_counter(), (open_array(folder / f"{n}*") for n in ("web", "code"))
        both = concat([each.windows(2049, stride=2048, episodes=each.segments) for each in shards])
        it = NDArrayIter(both, None, 32, True, groups="pieces", weights=[0.8, 0.2])
        it.load_state_dict(it.state_dict() | state)
        it.next()
        return time.perf_counter() - start

    later = {"epoch": 3, "position": 3_200_000, "batches": 100_000}
    with limits.peak_growth() as peak:
        first_batch(later)
    work = "a mixture of two corpora of 10¹⁰ tokens in 100 shards each"
    yield Row(
        work, "seconds to open and take a batch", [first_batch({}) for _ in range(_ROUNDS)], 1
    )
    yield Row(
        "the same", "the same after a resume", [first_batch(later) for _ in range(_ROUNDS)], 1
    )
    yield Row("the same", "peak, in bytes for each window", [peak[0] / (2e10 / 2048)], 4)


WORK = {each.__name__: each for each in (volumes, weather, classes, corpus)}

if __name__ == "__main__":
    sys.exit(printed([WORK[name] for name in sys.argv[1:] or WORK]))
