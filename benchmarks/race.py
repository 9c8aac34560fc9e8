"""What a race is, and timing its runners. The peers' own venvs import this too."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Returns one epoch's pairs of data and labels. Whatever starts an epoch is inside the timing.
Epochs = Callable[[], Iterable[Any]]
#: Runs an epoch, or enough of one, and returns the seconds that a whole one takes.
Runner = Callable[[], float]

_SAMPLE_SECONDS = 0.5
_SLOW_SECONDS = 3.0
_SPIN_SECONDS = 0.03
# A peer leaves the race once it has had this long. One that is close to us stays for longer, and
# for some rounds at least: 3 if it has had a long time by then.
_PEER_SECONDS, _CLOSE_SECONDS, _LONG_SECONDS = 1.0, 3.0, 8.0
_CLOSE_RATIO, _LEAST_ROUNDS, _MOST_ROUNDS = 3, 5, 41


@dataclass(frozen=True)
class Setting:
    """Where files go, and what is closed afterwards."""

    folder: Path
    stack: ExitStack


@dataclass(frozen=True)
class Peer:
    """What we race against."""

    name: str
    #: Sets it up. It gives `None` for a library that is not installed.
    runner: Callable[[], Runner | None]
    #: Whether its threads spin after their work, on a core that the next runner may need.
    spins: bool = False


@dataclass(frozen=True)
class Race:
    """One workload: our iterator, and its peers, of which the first is the usual loop."""

    work: str
    rows: int
    #: Builds our iterator.
    build: Callable[..., Any]
    peers: list[Peer]
    #: How our iterator is timed, if not by a plain epoch.
    ours: Callable[[Any], Runner] | None = None
    buffer_bytes: int | None = None
    #: Whether an epoch takes minutes, so that it is run once, and nothing warms up.
    once: bool = False

    def timed(self, it: Any) -> Runner:
        """Return the runner for an iterator that `build` made."""
        return self.ours(it) if self.ours else whole(lambda: it)


def whole(epoch: Epochs) -> Runner:
    """Time every batch, unpacked as a training loop unpacks it."""

    def run() -> float:
        start = time.perf_counter()
        for _x, _y in epoch():
            pass
        return time.perf_counter() - start

    return run


def first_epoch(build: Callable[[], Any]) -> Callable[[Any], Runner]:
    """Return a `Race.ours` that builds a new iterator for each epoch, inside the timing."""

    def loop() -> None:
        with build() as it:
            whole(lambda: it)()

    return lambda _: clocked(loop)


def clocked(loop: Callable[[], object]) -> Runner:
    """Time a function that runs its loop itself, where a generator would slow it down."""

    def run() -> float:
        start = time.perf_counter()
        loop()
        return time.perf_counter() - start

    return run


def sampled(epoch: Epochs, batches: int, workers: int = 1, on_disk: bool = False) -> Runner:
    """Time an epoch's start and half a second more, and scale only the latter up.

    On disk, first batches that take seconds are all reading, and are sample enough.
    """

    def run() -> float:
        start = opened = now = time.perf_counter()
        for count, (_x, _y) in enumerate(epoch(), 1):
            now = time.perf_counter()
            if count == workers:
                opened = now
                if on_disk and now - start > _SLOW_SECONDS:
                    return (now - start) * batches / workers
            elif not count % workers and now - opened > _SAMPLE_SECONDS:
                return opened - start + (now - opened) * (batches - workers) / (count - workers)
        return now - start

    return run


def run(ours: Runner, others: dict[Peer, Runner]) -> tuple[list[float], dict[Peer, list[float]]]:
    """Return our seconds in each round, and our speed over each peer's.

    The runners take turns, so that a change in the machine's speed falls on all of them.
    """
    times, ratios, spent = [], {peer: [] for peer in others}, dict.fromkeys(others, 0.0)

    def stays(peer: Peer) -> bool:
        close = min(ratios[peer]) < _CLOSE_RATIO
        if close and len(times) < (_LEAST_ROUNDS if spent[peer] < _LONG_SECONDS else 3):
            return True
        return spent[peer] < (_CLOSE_SECONDS if close else _PEER_SECONDS)

    racing = list(others)
    while racing and len(times) < _MOST_ROUNDS:
        times.append(ours())
        for peer in racing:
            start = time.perf_counter()
            ratios[peer].append(others[peer]() / times[-1])
            time.sleep(_SPIN_SECONDS * peer.spins)
            spent[peer] += time.perf_counter() - start + times[-1]
        racing = list(filter(stays, racing))
    return times, ratios
