"""Workloads whose file is not in the page cache: it is too large for that, or is on a server."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np

import ndbatch
from benchmarks import data, limits, peers
from benchmarks.race import Peer, Race, Runner, Setting, clocked, sampled, whole
from ndbatch.machine import physical_bytes

_BATCH, _BUFFER_BYTES = 256, 2**29
_TIMED_BUFFERS, _CHUNKS_A_JOB = 8, 64
_rng = np.random.default_rng(0)


def larger_than_memory(folder: Path, width: int, chunk_rows: int, times: float) -> tuple[Path, int]:
    """Write a gzip table of so many `times` the memory, and return it with its number of rows."""
    # Small counts, which gzip shrinks to about a tenth, so that the disk has room for both.
    x = np.random.default_rng(0).geometric(0.5, (42 * 256 * 3072 // width, width)).astype("f4")
    scale = round(times * physical_bytes() / x.nbytes)
    storage = {"chunks": (chunk_rows, width), "compression": "gzip"}
    return data.written(folder / "x.h5", x, scale, **storage), scale * len(x)


def _by_chunks(dataset: h5py.Dataset, y: np.ndarray) -> Runner:
    """Inflate half a buffer of random chunks on all cores, while the half before is shuffled."""
    places: list[tuple[int, int]] = []
    dataset.id.chunk_iter(lambda chunk: places.append((chunk.size, chunk.byte_offset)))
    descriptor, (height, width) = dataset.file.id.get_vfd_handle(), dataset.chunks
    count = _BUFFER_BYTES // 2 // (size := 4 * height * width)

    def inflate(chunks: np.ndarray, out: np.ndarray) -> None:
        each = (deflate.zlib_decompress(os.pread(descriptor, *places[n]), size) for n in chunks)
        out.reshape(-1)[:] = np.frombuffer(b"".join(each), "f4")

    def started(pool: ThreadPoolExecutor, chunks: np.ndarray) -> Any:
        for chunk in np.sort(chunks).tolist():
            os.posix_fadvise(descriptor, *places[chunk][::-1], os.POSIX_FADV_WILLNEED)
        x, jobs = np.empty((count * height, width), "f4"), count // _CHUNKS_A_JOB
        done = pool.map(inflate, np.split(chunks, jobs), np.split(x, jobs))
        return done, x, y.reshape(-1, height)[chunks].reshape(-1)

    def run() -> float:
        limits.drop_pages(Path(dataset.file.filename))
        start, order = time.perf_counter(), _rng.permutation(len(places))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            decks = (started(pool, order[n * count :][:count]) for n in range(2 * _TIMED_BUFFERS))
            current = next(decks)
            while current:
                done, x, labels = current
                list(done)
                current = next(decks, None)
                for rows in peers.shuffled(len(x), _BATCH):
                    _a, _b = x.take(rows, 0), labels.take(rows)
        return (time.perf_counter() - start) * len(places) / (2 * _TIMED_BUFFERS * count)

    return run


def larger(at: Setting) -> Race:
    path, rows = larger_than_memory(at.folder, 32, 256, 1.3)
    y = _rng.integers(10, size=rows, dtype=np.int8)
    dataset = at.stack.enter_context(peers.tuned_h5py(path, _BUFFER_BYTES))["x"]

    def usual() -> Any:  # It is spared the permutation, which would take 2 GB.
        while True:
            own = np.unique(_rng.integers(rows, size=_BATCH))
            yield dataset[own], y[own]

    def build() -> ndbatch.NDArrayIter:
        limits.drop_pages(path)
        # By default it would take only half of the free space.
        room = {"scratch_bytes": 2 * dataset.nbytes}
        return ndbatch.NDArrayIter(ndbatch.open_array(path), y, _BATCH, True, "keep", **room)

    others = [
        Peer("h5py, a batch at a time", lambda: sampled(usual, rows // _BATCH)),
        Peer("libdeflate, by chunks (a weaker shuffle)", partial(_by_chunks, dataset, y)),
    ]
    work = f"gzip HDF5 table of {dataset.nbytes / 1e9:.0f} GB, larger than memory"
    return Race(work, rows, build, others, buffer_bytes=_BUFFER_BYTES, once=True)


def remote(at: Setting) -> Race:
    from benchmarks import remote

    file = remote.FILES["gzip table"](path := at.folder / "file")
    url = f"{at.stack.enter_context(remote.serving(at.folder))[0]}/file"
    remote.ours(url, file).close()  # This imports the client, which the peak should not count.

    def first(_: Any) -> Runner:
        return whole(lambda: ((x, None) for (x,) in remote.ours(url, file)))

    others = [
        Peer("h5py over fsspec, six scans", lambda: clocked(partial(remote.by_h5py, url, file))),
        Peer(
            "a parallel download, then ndbatch",
            lambda: clocked(partial(remote.downloaded, url, path, file)),
        ),
    ]
    work, build = "gzip HDF5 table on a server, first epoch", partial(remote.ours, url, file)
    return Race(work, len(data.table()), build, others, first, file.decoded // 6)
