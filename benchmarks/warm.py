"""What requests to the disk cost an epoch whose file is in the page cache. Linux only."""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.race import Runner, Setting
from benchmarks.workloads import WORKLOADS
from ndbatch.reading.prefetch import Lookahead

_NAMES = "contiguous", "files", "gzip", "gzip-images", "h5ad", "variable-length"
_MOST_COST = 0.05


def cost(epoch: Runner, seconds: float) -> float:
    """Return the share of time that requests add: the median over pairs of epochs."""

    def without_requests() -> float:
        with patch.object(Lookahead, "is_cold", lambda *_: False):
            return epoch()

    ratios, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        taken = {run: run() for run in random.sample([epoch, without_requests], 2)}
        ratios.append(taken[epoch] / taken[without_requests])
    return statistics.median(ratios) - 1


def processor_share(epoch: Runner) -> float:
    """Return the share of the process's CPU time that goes on trying whether the file is warm."""
    spent, is_cold = [], Lookahead.is_cold

    def timed(lookahead: Lookahead, place: int) -> bool:
        began, cold = time.thread_time(), is_cold(lookahead, place)
        spent.append(time.thread_time() - began)
        return cold

    began = time.process_time()
    with patch.object(Lookahead, "is_cold", timed):
        while time.process_time() < began + 3:
            epoch()
    return sum(spent) / (time.process_time() - began)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm", description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="for each workload")
    seconds = parser.parse_args().seconds
    print("| work | time that requests add | their share of CPU time |\n|---|--:|--:|")
    missed = False
    for name in _NAMES:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            race = WORKLOADS[name](Setting(Path(folder), stack))
            epoch = race.timed(stack.enter_context(race.build()))
            os.sync()
            epoch()
            added, share = cost(epoch, seconds), processor_share(epoch)
        bold = "**" * (added >= _MOST_COST)
        missed |= bool(bold)
        print(f"| {race.work} | {bold}{added:+.1%}{bold} | {share:.1%} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
