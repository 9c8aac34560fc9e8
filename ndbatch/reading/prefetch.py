"""Asking the disk for rows before they are read, for as long as they are not in memory.

A request costs a system call for each row or chunk, which is many times what a narrow row in the
page cache costs. So a file is *cold*, and all its rows are requested, only while requests make the
system read something. Otherwise a few rows are tried whenever the process has waited for a disk.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.reading.needs import RowsNeeded

if sys.platform != "win32":
    import resource

#: Returns the runs of stored rows for a stretch of a span's rows, or of its jobs.
Runs = Callable[[int, int], tuple[Rows, Rows]]

# This much ahead hides a slow disk's delay. More would only be wasted on a loop that stops.
_LEAD_BYTES = 2**25
# Requests beyond what the disk's queue holds have to wait, so they alternate with reads this often.
_STEP_BYTES = 2**21
_TRIAL_RUNS = 8
# A file is warm again once this many requests in a row have read nothing.
_IDLE_REQUESTS = 4


class Prefetcher:
    """Sends `request` runs of one source's rows, at most about `room` bytes ahead of its reads.

    `whole_bytes` is the size of a mapped file that memory could hold. Once half of that has been
    fetched, the rest is left to faults, whose long reads fetch it several times as fast. If they
    read as much as the whole again, it does not stay in memory after all, and requests resume.
    """

    def __init__(
        self,
        needs: RowsNeeded,
        request: Callable[[Rows, Rows], int],
        room: int,
        whole_bytes: int | None = None,
    ) -> None:
        self.needs, self._request, self.most_bytes = needs, request, min(room, _LEAD_BYTES)
        self.step_bytes = min(_STEP_BYTES, room // 2)
        self._whole_bytes = whole_bytes
        self._patience = self._asked = self._fetched = 0
        # While the process's count of bytes read is in here, the reading is left to faults.
        self._paused = range(0)
        self._usage: _Usage | None = None

    @property
    def lead_bytes(self) -> int:
        """How far to be ahead. It grows with use, so that a few batches fetch little more."""
        return min(self.most_bytes - self.step_bytes, self.step_bytes + self._asked // 64)

    def is_cold(self, coming: Callable[[], Rows]) -> bool:
        """Say whether the file is cold. If that may have changed, some `coming` rows are tried."""
        due = not self._patience and (now := _usage()) != self._usage
        if due and now.read_bytes not in self._paused and len(rows := coming()):
            rows = rows[:: max(1, len(rows) // _TRIAL_RUNS)]
            self.send(rows, rows + 1)
        return self._patience > 0

    def request_if_cold(self, starts: Rows, stops: Rows) -> None:
        """Request runs of stored rows that are about to be read."""
        if self.is_cold(lambda: starts):
            self.send(starts, stops)

    def send(self, starts: Rows, stops: Rows) -> int:
        """Request runs of stored rows, and return their bytes."""
        asked, before = 0, _usage(thread=True)
        with suppress(OSError, ValueError):  # The read itself will say what is wrong.
            asked = self._request(starts, stops)
        fetched, now = _usage(thread=True).read_bytes - before.read_bytes, _usage()
        # Some file systems count no bytes, but all count the faults that had to wait.
        missed = asked and (fetched or (self._usage and self._usage.faults != now.faults))
        self._patience = _IDLE_REQUESTS if missed else max(0, self._patience - 1)
        self._asked = self._asked + asked if self._patience else 0
        self._usage, self._fetched = now, self._fetched + fetched
        if self._whole_bytes and 2 * self._fetched >= self._whole_bytes:
            self._paused = range(now.read_bytes, now.read_bytes + self._whole_bytes)
            self._patience, self._whole_bytes = 0, None
        return asked


class Lookahead:
    """Keeps a prefetcher ahead of the reads of a span's `count` rows, or of as many `jobs`.

    Any thread may call it: if two do so at once, some rows are at worst requested twice.
    """

    def __init__(self, prefetcher: Prefetcher, runs: Runs, count: int, *, jobs: bool) -> None:
        self._prefetcher, self._runs, self._count, self._jobs = prefetcher, runs, count, jobs
        self._done = self._each_bytes = 0

    @property
    def step(self) -> int:
        """How many of them are best read between two requests, which is 0 before the first."""
        return self._within(self._prefetcher.step_bytes)

    def is_cold(self, place: int) -> bool:
        """Say whether the file is cold, when those from `place` on are to come."""
        low = min(max(place, self._done), self._count - 1)
        high = min(low + (1 if self._jobs else _TRIAL_RUNS), self._count)
        return self._prefetcher.is_cold(lambda: self._runs(low, high)[0])

    def reach(self, low: int, high: int) -> None:
        """Request those from `low` to `high`, which are about to be read, and some beyond."""
        lead = min(self._within(self._prefetcher.lead_bytes), self._count - high)
        # That goes by the size of the last ones, and these may be far larger.
        while lead > 0 and self._bytes_of(high, high + lead) > self._prefetcher.most_bytes:
            lead //= 2
        low, high = max(low, self._done), high + lead
        if low < high:
            self._done = high
            self._each_bytes = -(-self._prefetcher.send(*self._runs(low, high)) // (high - low))

    def _bytes_of(self, low: int, high: int) -> int:
        needs = self._prefetcher.needs
        if self._jobs:
            return (high - low) * max(needs.job_bytes, needs.groups.decoded_bytes)
        starts, stops = self._runs(low, high)
        gaps = np.count_nonzero(starts[1:] != stops[:-1])
        return int(needs.run_bytes(starts, stops).sum() + gaps * mmap.PAGESIZE)

    def _within(self, size: int) -> int:
        return size // self._each_bytes if self._each_bytes else 0


class _Usage(NamedTuple):
    read_bytes: int
    faults: int


def _usage(*, thread: bool = False) -> _Usage:
    """Return what the process has had from disks or, where the system can tell, this thread."""
    if sys.platform == "win32":
        return _Usage(0, 0)
    who = getattr(resource, "RUSAGE_THREAD" if thread else "RUSAGE_SELF", resource.RUSAGE_SELF)
    usage = resource.getrusage(who)
    return _Usage(512 * usage.ru_inblock, usage.ru_majflt)
