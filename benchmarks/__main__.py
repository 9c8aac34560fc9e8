"""Race the workloads and print a Markdown table, in which a missed aim is bold. Linux only."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.workloads import WORKLOADS

SCALES = (1, 10)
RESULTS = Path("build/benchmarks")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument(
        "--scale", type=int, help="times the rows and the buffer (default: 1 and 10)"
    )
    parser.add_argument(
        "--write",
        action="store_true",
        help=f"write docs/performance.md from each workload's latest result, kept in {RESULTS}",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")

    RESULTS.mkdir(parents=True, exist_ok=True)
    print(f"{report.machine()}\n\n{report.HEADER}", flush=True)
    lines = []
    for name in options.names or WORKLOADS:
        for scale in [options.scale] if options.scale else SCALES:
            # A process for each, since torch forks and JAX must not have started by then.
            command = ["-W", "ignore", "-m", "benchmarks.measure", name, scale, _path(name, scale)]
            subprocess.run([sys.executable, *map(str, command)], check=True)
            lines.append(report.row(_result(name, scale), scale))
            print(lines[-1], flush=True)
    if options.write:
        results = {(name, scale): _result(name, scale) for name in WORKLOADS for scale in SCALES}
        report.write(results, Path("docs/performance.md"))
    return int(any("**" in line for line in lines))


def _path(name: str, scale: int) -> Path:
    return RESULTS / f"{name}-{scale}.json"


def _result(name: str, scale: int) -> report.Result:
    return json.loads(_path(name, scale).read_text())


if __name__ == "__main__":
    sys.exit(main())
