"""Measure one workload in a process of its own.

`python -m benchmarks.measure NAME FILE` writes the result to the file, as JSON.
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
from benchmarks.race import Race, Setting
from benchmarks.workloads import WORKLOADS


def measure(work: Race) -> dict[str, Any]:
    """Return our rate, our peak of memory, and the quartiles of our speed over each peer's."""
    os.sync()  # Or the system writes a new file out during the first round.
    with limits.peak_growth() as peak:  # This also warms the caches.
        start = time.perf_counter()
        with work.build() as it:
            work.timed(it)()
        times = [time.perf_counter() - start]
    runners = {peer: peer.runner() for peer in work.peers}
    if absent := [peer.name for peer, runner in runners.items() if runner is None]:
        raise SystemExit(f"{absent[0]} is not installed. `make bench` installs the peers.")
    os.sync()
    if work.once:
        ratios = {peer: [run() / times[0]] for peer, run in runners.items()}
    else:
        with work.build() as it:
            (ours := work.timed(it))()  # Its workers start, and its scratch file is filled.
            times, ratios = race.run(ours, runners)
    return {
        "work": work.work,
        "rate": work.rows / statistics.median(times),
        "peak": peak[0],
        "allowed": work.buffer_bytes and 1.25 * work.buffer_bytes + 32e6,
        "peers": [
            {"name": peer.name, "ratio": np.quantile(each, [0.25, 0.5, 0.75]).tolist()}
            for peer, each in ratios.items()
        ],
        "said": peers.SAID,
    }


def main() -> None:
    name, path = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        result = measure(WORKLOADS[name](Setting(Path(folder), stack)))
    Path(path).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
