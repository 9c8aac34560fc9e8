"""Race the workloads against their peers, and fail if an aim is clearly missed. Linux only."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import aims, report
from benchmarks.aims import Result
from benchmarks.workloads import TENFOLD, WORKLOADS

RESULTS = Path("build/benchmarks")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--once", action="store_true", help="leave out ten times the size")
    parser.add_argument(
        "--write",
        action="store_true",
        help=f"write the manual's tables from each workload's latest result, kept in {RESULTS}",
    )
    options, start = parser.parse_args(), time.perf_counter()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")

    RESULTS.mkdir(parents=True, exist_ok=True)
    print(report.machine(), flush=True)
    found = []
    for name in options.names or WORKLOADS:
        found += aims.of(result := _measured(name, 1))
        if name in TENFOLD and not options.once:
            rivals = [p["name"] for p in (result["peers"][0], aims.strongest(result))]
            found += aims.of_memory(_measured(name, 10, *rivals), " at ten times the size")
    if options.write:
        report.write({n: _result(n, 1) for n in WORKLOADS}, [_result(n, 10) for n in TENFOLD])
    short = [aim for aim in found if not aim.met]
    print(f"\n{len(found) - len(short)} of {len(found)} aims are met.")
    for aim in short:
        print("MISSED:" if aim.missed else "Just under, within the rounds' spread:", aim.text)
    print(f"It took {(time.perf_counter() - start) / 60:.0f} minutes.")
    return int(any(aim.missed for aim in short))


def _measured(name: str, scale: int, *peers: str) -> Result:
    # A process for each, since torch forks and JAX must not have started by then.
    command = ["-W", "ignore", "-m", "benchmarks.measure", name, scale, _path(name, scale), *peers]
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True)
    title = f"{name}{f' x {scale}' * (scale > 1)} ({time.perf_counter() - start:.0f} s)"
    print(f"\n{title}\n{report.summary(result := _result(name, scale))}", flush=True)
    return result


def _path(name: str, scale: int) -> Path:
    return RESULTS / f"{name}-{scale}.json"


def _result(name: str, scale: int) -> Result:
    return json.loads(_path(name, scale).read_text())


if __name__ == "__main__":
    sys.exit(main())
