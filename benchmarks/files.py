"""Measurements of a workload on disk, beside its speed. Linux only."""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import deflate
import h5py

from benchmarks.race import OnDisk
from ndbatch import NDArrayIter

_SAMPLE_BYTES = 2**27


def drop_pages(path: Path) -> None:
    """Drop the file from the page cache. Pages that a process has mapped stay."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def inflate_seconds(disk: OnDisk) -> float | None:
    """Return how long all cores need to inflate each chunk once, from memory, if it has gzip."""
    with h5py.File(disk.path) as file:
        item = file[disk.key]
        datasets = [item["data"], item["indices"]] if isinstance(item, h5py.Group) else [item]
        if datasets[0].compression != "gzip":
            return None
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


def fresh_start(disk: OnDisk) -> tuple[float, int]:
    """Return a new process's seconds to its first batch, and its peak memory over an epoch.

    The time includes building the iterator. The memory is the growth of the anonymous pages,
    which leaves out the page cache, sampled from outside every millisecond.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_iterate, args=(theirs, disk))
    child.start()
    theirs.close()
    ours.recv()
    before = peak = _anonymous_bytes(child.pid)
    ours.send("go")
    while not ours.poll():
        peak = max(peak, _anonymous_bytes(child.pid))
        time.sleep(0.001)
    first = ours.recv()
    child.join()
    return first, peak - before


def _iterate(pipe: Connection, disk: OnDisk) -> None:
    with h5py.File(disk.path) as file:
        pipe.send("ready")
        pipe.recv()
        start = time.perf_counter()
        it = NDArrayIter(file[disk.key], **disk.options)
        it.next()
        first = time.perf_counter() - start
        for _ in it:
            pass
        pipe.send(first)


def _anonymous_bytes(pid: int | None) -> int:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0
