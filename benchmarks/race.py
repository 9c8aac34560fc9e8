"""Timing two ways to read the same epoch."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Returns one shuffled epoch's batches. Whatever starts an epoch happens inside the timing.
Epochs = Callable[[], Iterable[object]]


@dataclass(frozen=True)
class OnDisk:
    """What a workload reads, for the measurements that only files have."""

    path: Path
    key: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Race:
    """One workload."""

    work: str
    peer_name: str
    target: float
    rows: int
    ours: Epochs
    peer: Epochs
    rounds: int
    #: A very slow peer is timed on this many batches of this many rows.
    peer_sample: tuple[int, int] | None = None
    on_disk: OnDisk | None = None


@dataclass(frozen=True)
class Result:
    """Median rows a second, and the ratio within each round."""

    ours: float
    peer: float
    ratios: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def run(race: Race, before_each: Callable[[], None] | None = None) -> Result:
    """Time both sides in turn, so that a change in the machine's speed falls on both."""
    ours, peer = [], []
    for _ in range(race.rounds + 1):
        for rates, epoch, sample in [(ours, race.ours, None), (peer, race.peer, race.peer_sample)]:
            if before_each:
                before_each()
            rates.append(_rate(race.rows, epoch, sample))
    if race.rounds:  # The first round warms the caches.
        ours, peer = ours[1:], peer[1:]
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    return Result(statistics.median(ours), statistics.median(peer), ratios)


def _rate(rows: int, epoch: Epochs, sample: tuple[int, int] | None) -> float:
    start = time.perf_counter()
    for _ in epoch() if sample is None else itertools.islice(epoch(), sample[0]):
        pass
    return (rows if sample is None else sample[0] * sample[1]) / (time.perf_counter() - start)
