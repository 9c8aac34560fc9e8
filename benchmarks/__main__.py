"""Race the workloads against their peers. It fails only if it cannot measure. Linux only."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.workloads import WORKLOADS

RESULTS = Path("build/benchmarks")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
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
    for name in options.names or WORKLOADS:
        began = time.perf_counter()
        # A process for each, since torch forks and JAX must not have started by then.
        command = ["-W", "ignore", "-m", "benchmarks.measure", name, RESULTS / f"{name}.json"]
        subprocess.run([sys.executable, *command], check=True)
        print(f"\n{name} ({time.perf_counter() - began:.0f} s)")
        print(report.summary(_result(name)), flush=True)
    if options.write:
        report.write({name: _result(name) for name in WORKLOADS})
    print(f"\nIt took {(time.perf_counter() - start) / 60:.0f} minutes.")


def _result(name: str) -> report.Result:
    return json.loads((RESULTS / f"{name}.json").read_text())


if __name__ == "__main__":
    main()
