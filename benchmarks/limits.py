"""The page cache, and a process's memory. Linux only."""

from __future__ import annotations

import ctypes
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def drop_pages(path: Path) -> None:
    """Drop the file from the page cache. Pages that a process has mapped stay."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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
