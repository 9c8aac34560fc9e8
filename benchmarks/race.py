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
class Race:
    """One workload."""

    work: str
    peer_name: str
    target: float
    rows: int
    batch_size: int
    ours: Epochs
    peer: Epochs
    rounds: int = 15
    #: A peer that needs minutes for an epoch is timed on this many of its batches a round.
    peer_batches: int | None = None
    #: For the memory measurement: the file, the key in it, and the iterator's options.
    on_disk: tuple[Path, str, dict[str, Any]] | None = None


@dataclass(frozen=True)
class Result:
    """Median rows a second, and the ratio within each round."""

    ours: float
    peer: float
    ratios: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def run(race: Race) -> Result:
    """Time both sides in turn, so that a change in the machine's speed falls on both."""
    ours, peer = [], []
    for _ in range(race.rounds + 1):
        ours.append(_rate(race, race.ours, None))
        peer.append(_rate(race, race.peer, race.peer_batches))
    ours, peer = ours[1:], peer[1:]  # The first round warms the caches.
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    return Result(statistics.median(ours), statistics.median(peer), ratios)


def _rate(race: Race, epoch: Epochs, batches: int | None) -> float:
    start = time.perf_counter()
    for _ in epoch() if batches is None else itertools.islice(epoch(), batches):
        pass
    rows = race.rows if batches is None else batches * race.batch_size
    return rows / (time.perf_counter() - start)
