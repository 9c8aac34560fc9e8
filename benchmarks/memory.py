"""Peak memory over an epoch, measured from outside a fresh process. Linux only."""

from __future__ import annotations

import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py

from ndbatch import NDArrayIter


def peak_bytes(path: Path, key: str, options: dict[str, Any]) -> int:
    """Return the growth of anonymous memory, which leaves out the page cache, over two epochs."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_iterate, args=(theirs, path, key, options))
    child.start()
    theirs.close()
    ours.recv()
    before = peak = _anonymous_bytes(child.pid)
    ours.send("go")
    while not ours.poll():
        peak = max(peak, _anonymous_bytes(child.pid))
        time.sleep(0.001)
    ours.recv()
    child.join()
    return peak - before


def _iterate(pipe: Connection, path: Path, key: str, options: dict[str, Any]) -> None:
    with h5py.File(path) as file:
        pipe.send("ready")
        pipe.recv()
        for _ in NDArrayIter(file[key], **options).repeat(2):
            pass
        pipe.send("done")


def _anonymous_bytes(pid: int | None) -> int:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0
