"""Asking a server for the bytes of jobs before those run, so that its delay is waited for once."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

from ndbatch.reading.needs import RowsNeeded
from ndbatch.reading.prefetch import Runs
from ndbatch.storage.remote import Requested, left_to_the_read

# For each source, what has been requested and is not yet dropped, by its `id`.
_HELD: weakref.WeakKeyDictionary[RowsNeeded, weakref.WeakValueDictionary[int, Requested]]
_HELD = weakref.WeakKeyDictionary()


class Requests:
    """Keeps `fetching_bytes` in flight for `count` jobs. Any thread may run those."""

    def __init__(self, needs: RowsNeeded, runs: Runs, count: int) -> None:
        self._needs, self._runs, self._count = needs, runs, count
        self._held = _HELD.setdefault(needs, weakref.WeakValueDictionary())
        # A job that is larger than the room fetches its bytes as it goes.
        self._room = needs.fetching_bytes - max(needs.job_bytes, needs.groups.decoded_bytes)
        self._coming = itertools.count()
        # A job's entry is made by whichever comes first, its request or its run.
        self._requested: dict[int, Requested | None] = {}
        self._send()

    def run(self, job: int, work: Callable[[], object]) -> None:
        """Run a job with the bytes that were requested for it."""
        requested, self._requested[job] = self._requested.setdefault(job, None), None
        if requested is None and self._room >= 0:
            requested = self._request(job)
        self._send()
        with requested or Requested():
            work()

    def _send(self) -> None:
        while self._in_flight() <= self._room and (job := next(self._coming)) < self._count:
            if job not in self._requested:
                self._requested.setdefault(job, self._request(job))

    def _request(self, job: int) -> Requested:
        with Requested() as requested, left_to_the_read():
            self._held[id(requested)] = requested
            self._needs.source.request(*self._runs(job, job + 1))
        return requested

    def _in_flight(self) -> int:
        return sum(each.size for held in self._held.valuerefs() if (each := held()))
