"""Measure one workload in a process of its own.

`python -m benchmarks.measure NAME SCALE FILE [PEER ...]` writes the result to the file, as JSON.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import limits, peers, race
from benchmarks.race import Peer, Race, Setting
from benchmarks.workloads import WORKLOADS


def measure(work: Race, scale: int, names: list[str]) -> dict[str, Any]:
    """Return everything that the tables say of a workload, against these peers or else all."""
    os.sync()  # Or the system writes a new file out during the first round.
    result = {"work": work.work, "allowed": work.buffer_bytes and 1.25 * work.buffer_bytes + 32e6}
    with limits.peak_growth() as peak:  # This also warms the caches.
        start = time.perf_counter()
        with work.build() as it:
            it.next()
            result["first"] = time.perf_counter() - start
            work.timed(it)()
    result["peak"] = peak[0]
    if work.threads and scale == 1:
        with work.build(num_workers=2) as shared, work.build(num_workers=0) as alone:
            own = Peer("ndbatch with no workers", lambda: work.timed(alone))
            _, ratios = race.run(work.timed(shared), {own: own.runner()}, least=3)
        result["threads"] = _quartiles(ratios[own])
    if work.waits and scale == 1:
        result["waits"] = _waits(work)
    runners = {peer: peer.runner() for peer in work.peers if peer.name in names or not names}
    result["absent"] = [peer.name for peer, runner in runners.items() if runner is None]
    os.sync()
    with work.build() as it:
        it.next()  # Its workers start, as the peers' have.
        it.reset()
        present = {peer: runner for peer, runner in runners.items() if runner}
        times, ratios = race.run(work.timed(it), present, *[1][: scale > 1])
    result["peers"] = [
        {"name": peer.name, "aim": peer.aim, "rival": peer.rival, "ratio": _quartiles(each)}
        for peer, each in ratios.items()
    ]
    return result | {"rate": work.rows / statistics.median(times), "said": peers.SAID}


def _quartiles(ratios: list[float]) -> list[float]:
    return np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()


def _waits(work: Race) -> float:
    with work.build(num_workers=0) as it:
        alone = work.timed(it)()
    with work.build() as it:
        return race.waiting_share(it.repeat(), alone / len(it), min(max(3, 2 * alone), 12))


def main() -> None:
    name, scale, path, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        work = WORKLOADS[name](Setting(Path(folder), int(scale), stack))
        result = measure(work, int(scale), names)
    Path(path).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
