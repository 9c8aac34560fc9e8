"""Run the workloads and print a Markdown table. The exit status is 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import files, race
from benchmarks.workloads import WORKLOADS, Setting

COLUMNS = (
    "| work | against | our rows/s | its rows/s | ratio (range) | target "
    "| of inflate | first batch, ms | peak MB (limit) |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--scale", type=int, default=1, help="times the rows, and the buffer")
    parser.add_argument("--cold", action="store_true", help="drop files from the page cache")
    parser.add_argument("--rounds", type=int, help="rounds after the first; 0 times only that one")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")

    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "h5py"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}\n\n{COLUMNS}")
    missed = [name for name in options.names or WORKLOADS if not _report(name, options)]
    if missed:
        print(f"\nMissed: {', '.join(missed)}")
    return int(bool(missed))


def _report(name: str, options: argparse.Namespace) -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        WORKLOADS[name](Setting(Path(folder), options.scale, options.cold)) as work,
    ):
        work = work if options.rounds is None else replace(work, rounds=options.rounds)
        disk = work.on_disk if sys.platform == "linux" else None
        if disk:
            os.sync()  # Or the system writes the new file out during the first round.
        chill = partial(files.drop_pages, disk.path) if disk and options.cold else None
        result, extras, fits = race.run(work, chill), " |  | ", True
        if disk:
            seconds = files.inflate_seconds(disk)
            share = f"{result.ours * seconds / work.rows:.0%}" if seconds else ""
            if chill:
                chill()
            first, peak = files.fresh_start(disk)
            limit = 1.25 * disk.options["buffer_bytes"] + 32e6
            extras = f"{share} | {first * 1000:,.0f} | {peak / 1e6:.0f} ({limit / 1e6:.0f})"
            fits = peak <= limit
    low, high = min(result.ratios), max(result.ratios)
    spread = f" ({low:.3g}-{high:.3g})" if work.rounds > 1 else ""
    print(
        f"| {work.work} | {work.peer_name} | {result.ours:,.0f} | {result.peer:,.0f} "
        f"| {result.ratio:.3g}x{spread} | {work.target:g}x | {extras} |",
        flush=True,
    )
    return result.ratio >= work.target and fits


if __name__ == "__main__":
    sys.exit(main())
