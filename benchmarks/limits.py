"""The physical limits, and a process's memory. Linux only."""

from __future__ import annotations

import ctypes
import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deflate
import h5py

_SAMPLE_BYTES = 2**27


def drop_pages(path: Path) -> None:
    """Drop the file from the page cache. Pages that a process has mapped stay."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def inflate_seconds(path: Path, key: str) -> float:
    """Return how long all cores need to inflate each chunk once, from memory."""
    with h5py.File(path) as file:
        item = file[key]
        datasets = [item["data"], item["indices"]] if isinstance(item, h5py.Group) else [item]
        return sum(map(_inflate_seconds, datasets))


def _inflate_seconds(dataset: Any) -> float:
    corners: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda info: corners.append(info.chunk_offset))
    size = math.prod(dataset.chunks) * dataset.dtype.itemsize
    sample = [dataset.id.read_direct_chunk(c)[1] for c in corners[: _SAMPLE_BYTES // size]]
    cores = len(os.sched_getaffinity(0))

    def inflate(core: int) -> None:
        for chunk in sample[core::cores]:
            deflate.zlib_decompress(chunk, size)

    times = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(inflate, range(cores)))
            times.append(time.perf_counter() - start)
    return min(times) * len(corners) / len(sample)


@contextmanager
def peak_growth() -> Iterator[list[int]]:
    """Yield a list that ends up holding the most that this process's anonymous memory grew.

    That leaves out the page cache. Another process samples it every millisecond.
    """
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide the growth.
    command, peak = [sys.executable, "-m", __name__, str(os.getpid())], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        yield peak
        peak.append(int(watcher.communicate(b"\n")[0]))


def _watch(pid: str) -> None:
    def anonymous_bytes() -> int:
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    before = peak = anonymous_bytes()
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        peak = max(peak, anonymous_bytes())
    print(peak - before)


if __name__ == "__main__":
    _watch(sys.argv[1])
