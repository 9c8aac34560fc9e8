"""A whole first epoch of an exact shuffle over a gzip file that is larger than memory once decoded.

It needs free space of three times the memory in the temporary folder, and several minutes. Linux
only.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import limits
from benchmarks.workloads.distant import larger_than_memory
from ndbatch import NDArrayIter, open_array

#: The float32 values in a row, and the rows in a chunk.
SHAPES = {"narrow": (32, 256), "wide": (3072, 64)}
_AIM, _BOUND = 0.33, 1.25 * 2**29 + 32e6


def epoch(path: Path, shuffle: Any, scratch_bytes: int | None) -> tuple[float, float, float, int]:
    """Return the seconds for all and for the first batch, each chunk's decodes, and the peak."""
    limits.drop_pages(path)
    with limits.peak_growth() as peak:
        start, table = time.perf_counter(), open_array(path, "x")
        with NDArrayIter(
            table, None, 256, shuffle, "keep", seed=0, scratch_bytes=scratch_bytes
        ) as it:
            print(it.explain(), file=sys.stderr)
            batches = iter(it)
            rows, first = len(next(batches).data[0]), time.perf_counter() - start
            rows += sum(len(x) for (x,) in batches)
            assert rows == len(table)
        seconds = time.perf_counter() - start
    return seconds, first, it.stats()["chunks_decoded"], peak[0]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.larger", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SHAPES)} (default: both)")
    parser.add_argument("--times", type=float, default=1.3, help="the memory; default: %(default)s")
    parser.add_argument("--scratch-bytes", type=int, help="for a disk with less room than that")
    options, missed = parser.parse_args(), False
    head = '| rows | GB, decoded | `"chunks"`, s | exact, s | ratio | first batch, s | decodes |'
    print(f"{head} peak, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for width, chunk_rows in (SHAPES[name] for name in options.names or SHAPES):
        with tempfile.TemporaryDirectory() as folder:
            path, rows = larger_than_memory(Path(folder), width, chunk_rows, options.times)
            os.sync()
            by_chunks = epoch(path, "chunks", None)[0]
            seconds, first, chunks, peak = epoch(path, True, options.scratch_bytes)
        ratio, decodes = by_chunks / seconds, chunks * chunk_rows / rows
        bold = "**" * (ratio < _AIM or peak > _BOUND)
        missed |= bool(bold)
        cells = f"{4 * width:,} bytes, {chunk_rows} to a chunk | {4 * width * rows / 1e9:.0f}"
        cells += f" | {by_chunks:.0f} | {seconds:.0f} | {bold}{ratio:.2f}{bold} | {first:.1f}"
        print(f"| {cells} | {decodes:.2f} | {peak / 1e6:.0f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
