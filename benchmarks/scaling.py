"""What an exact shuffle of a compressed file costs as the file outgrows the buffer. Linux only."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import data, limits, peers
from benchmarks.race import Setting, whole
from benchmarks.workloads.files import backed_h5ad
from ndbatch import NDArrayIter, open_array

_ROUNDS = 5


class Row(NamedTuple):
    """A ratio in each round. With `at_most`, the aim is an upper limit."""

    work: str
    measure: str
    ratios: list[float]
    aim: float
    at_most: bool = True


def spent(clock: Callable[[], float], batches: Iterable[Any]) -> float:
    start = clock()
    for _ in batches:
        pass
    return clock() - start


cpu, wall = partial(spent, time.process_time), partial(spent, time.perf_counter)


def tables(folder: Path) -> Iterator[Row]:
    x, storage = data.table(), {"chunks": (256, 32), "compression": "gzip"}
    small, large = (
        open_array(data.written(folder / f"{n}.h5", x, n, **storage), "x") for n in (1, 10)
    )

    def ours(table: Any, **options: Any) -> NDArrayIter:
        return NDArrayIter(table, None, 256, True, seed=0, buffer_bytes=x.nbytes // 32, **options)

    first, later, tenfold, part, peaks = [], [], [], [], []
    for _ in range(_ROUNDS):
        # With so small a buffer as ours has, a scan would be slower.
        scan = cpu(NDArrayIter(small, None, 256, buffer_bytes=x.nbytes // 4))
        with ours(small) as it:
            first.append(cpu(it) / scan)
            later.append(cpu(it) / scan)
        tenfold.append(wall(ours(large)) / wall(ours(small)))
        part.append(cpu(ours(small, num_parts=4, scratch_bytes=x.nbytes * 2 // 5)) / scan)
    for options in ({}, {"num_parts": 4, "scratch_bytes": x.nbytes * 4}):
        with limits.peak_growth() as peak:
            wall(ours(large, **options))
        peaks.append(peak[0] / (1.25 * x.nbytes / 32 + 32e6))
    scans, work = "CPU time, in scans", "gzip table 32 times the buffer"
    yield Row(f"{work}: first epoch", scans, first, 3)
    yield Row(f"{work}: later epochs", scans, later, 0.6)
    yield Row("ten times the rows, at the same buffer", "time, over the above", tenfold, 14)
    yield Row("one of 4 parts, with scratch for 40% of the rows", scans, part, 3.5)
    yield Row(
        "ten times the rows, whole or as such a part", "peak, over the bound", [max(peaks)], 1
    )


def cells(folder: Path) -> Iterator[Row]:
    with ExitStack() as stack:
        path, stored = backed_h5ad("gzip", 128, Setting(folder, stack))
        annbatch, first, later = peers.annbatch(stack, path, 128).runner(), [], []
        if annbatch is None:
            raise SystemExit("annbatch is not installed. Run this with `make scaling`.")
        for _ in range(_ROUNDS):
            given = open_array(path, "X"), stored.y, 128, True, "keep"
            with NDArrayIter(*given, buffer_bytes=stored.nbytes // 4) as it:
                for ratios in (first, later):
                    ratios.append(annbatch() / whole(partial(iter, it))())
    work, measure = "gzip .h5ad four times the buffer", "speed, over annbatch's on its own copy"
    yield Row(f"{work}: first epoch", measure, first, 0.45, False)
    yield Row(f"{work}: later epochs", measure, later, 2, False)


def variable(folder: Path) -> Iterator[Row]:
    import xarray

    def bytes_read() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    values, path = data.table().reshape(1000, 1000, 32), folder / "t.zarr"
    dataset = xarray.Dataset({"t": (("time", "x", "y"), values)})
    dataset.to_zarr(path, zarr_format=2, encoding={"t": {"chunks": (20, 1000, 32)}})
    size, reads = sum(each.stat().st_size for each in (path / "t").iterdir()), []
    it = NDArrayIter(xarray.open_zarr(path)["t"], None, 8, True, buffer_bytes=values.nbytes // 4)
    for _ in range(3):
        reads.append(round(spent(bytes_read, it) / size, 2))
    yield Row("a chunked xarray variable four times the buffer", "reads of its store", reads, 1)


def printed(work: Iterable[Callable[[Path], Iterator[Row]]]) -> int:
    """Print the table of these, and return 1 if an aim is missed."""
    print("| work | measure | median (range) | aim |\n|---|---|--:|--:|")
    missed = False
    for rows in work:
        with tempfile.TemporaryDirectory() as folder:
            for work, measure, ratios, aim, at_most in rows(Path(folder)):
                median = statistics.median(ratios)
                bold = "**" * (median > aim if at_most else median < aim)
                missed |= bool(bold)
                found = f"{bold}{median:.2f}{bold} ({min(ratios):.2f}-{max(ratios):.2f})"
                limit = f"{'at most' if at_most else 'at least'} {aim:g}"
                print(f"| {work} | {measure} | {found} | {limit} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(printed([tables, cells, variable]))
