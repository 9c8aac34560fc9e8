"""Time each workload beside an earlier revision, and fail if one has lost more than 10%.

Each side has a process of its own, and the two take turns, so that a change in the machine's speed
falls on both.
"""

from __future__ import annotations

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.race import Setting

_ROOT = Path(__file__).parent.parent
_LEAST_RATIO = 0.9
# An epoch of the first takes 0.2 most of an hour, and it cannot open the others.
_NOT_BESIDE = {"larger", "remote", "patches"}


def serve(name: str) -> None:
    """Run an epoch for each line of input, and print its seconds."""
    from benchmarks.workloads import WORKLOADS

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        work = WORKLOADS[name](Setting(Path(folder), stack))
        it = stack.enter_context(work.build())
        epoch = work.timed(it)
        os.sync()
        epoch()
        print("ready", flush=True)
        for _ in sys.stdin:
            print(epoch(), flush=True)


def ratios(name: str, packages: list[Path], seconds: float) -> list[float]:
    """Return the second package's speed over the first's in each round, if the first can run."""
    with ExitStack() as stack:
        sides = []
        for package in packages:
            # `-m` puts the working directory first on the path, and that decides which is imported.
            command = [sys.executable, "-W", "ignore", "-m", "benchmarks.beside", "--serve", name]
            environment = {**os.environ, "PYTHONPATH": str(_ROOT)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, cwd=package, env=environment, **pipes)
            sides.append(stack.enter_context(process))

        def timed(side: int) -> float:
            print(file=sides[side].stdin, flush=True)
            return float(sides[side].stdout.readline())

        ready = [side.stdout.readline() for side in sides]
        if not ready[1]:
            raise RuntimeError(f"The workload {name} failed.")
        if not ready[0]:
            return []
        found, end = [], time.perf_counter() + seconds
        while len(found) < 2 or time.perf_counter() < end:
            before, now, again, after = map(timed, (0, 1, 1, 0))
            found.append((before + after) / (now + again))
        return found


def main() -> int:
    from benchmarks.workloads import WORKLOADS

    parser = argparse.ArgumentParser(prog="python -m benchmarks.beside", description=__doc__)
    parser.add_argument("revision", help="a git revision, such as a release's tag")
    parser.add_argument("names", nargs="*", help="workloads (default: all)")
    parser.add_argument("--seconds", type=float, default=6, help="for each pair of processes")
    parser.add_argument("--pairs", type=int, default=2, help="of processes, for each workload")
    options = parser.parse_intermixed_args()
    command = ["git", "archive", options.revision, "ndbatch"]
    archive = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    print("| work | speed over the revision's | quartiles | rounds |\n|---|--:|--:|--:|")
    worst = 1.0
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder)
        for name in options.names or (name for name in WORKLOADS if name not in _NOT_BESIDE):
            found = []
            for _ in range(options.pairs):
                found += ratios(name, [Path(folder), _ROOT], options.seconds)
            if not found:
                print(f"| {name} | the revision cannot run it | | |", flush=True)
                continue
            low, median, high = statistics.quantiles(found, method="inclusive")
            print(f"| {name} | {median:.2f} | {low:.2f}-{high:.2f} | {len(found)} |", flush=True)
            worst = min(worst, median)
    return int(worst < _LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main())
