"""Run the workloads and print a Markdown table. The exit status is 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import memory, race
from benchmarks.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")

    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "h5py"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}\n")
    print("| work | against | our rows/s | its rows/s | ratio (range) | target | peak MB (limit) |")
    print("|---|---|--:|--:|--:|--:|--:|")
    missed = [name for name in names if not _report(name)]
    if missed:
        print(f"\nMissed: {', '.join(missed)}")
    return int(bool(missed))


def _report(name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder, WORKLOADS[name](Path(folder)) as work:
        result, peak, fits = race.run(work), "", True
        if work.on_disk and sys.platform == "linux":
            used = memory.peak_bytes(*work.on_disk)
            limit = 1.25 * work.on_disk[2]["buffer_bytes"] + 32e6
            peak, fits = f"{used / 1e6:.0f} ({limit / 1e6:.0f})", used <= limit
    low, high = min(result.ratios), max(result.ratios)
    print(
        f"| {work.work} | {work.peer_name} | {result.ours:,.0f} | {result.peer:,.0f} "
        f"| {result.ratio:.3g}x ({low:.3g}-{high:.3g}) | {work.target:g}x | {peak} |",
        flush=True,
    )
    return result.ratio >= work.target and fits


if __name__ == "__main__":
    sys.exit(main())
