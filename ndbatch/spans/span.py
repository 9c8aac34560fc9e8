"""A span: a stretch of an epoch whose rows are planned, and read, together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ndbatch.arrays import Column, Rows
from ndbatch.batch import DataBatch
from ndbatch.plan import Epoch
from ndbatch.sources import Fetcher
from ndbatch.spans.cutting import join
from ndbatch.spans.pipeline import Pipeline, Prepared
from ndbatch.workers import Crew


@dataclass(frozen=True, slots=True)
class Head:
    """The rows of a batch that the span before has read, and each field's values for them."""

    rows: Rows
    columns: list[Column]


class Span:
    """The `rows` of an epoch from the position `start` on, with their reads queued.

    Under `shuffle="chunks"` it ends with a window, which can be inside a batch. That batch
    belongs to the next span, which gets this one's share of it as its `head`.
    """

    def __init__(
        self,
        crew: Crew,
        fetchers: list[Fetcher],
        epoch: Epoch,
        start: int,
        rows: Rows,
        head: Head | None = None,
    ) -> None:
        self.epoch, self.stop = epoch, start + len(rows)
        self._start, self._rows, self._head = start, rows, head
        #: The batches that end in this span.
        self.batches = range(epoch.batch_at(start), epoch.batch_at(self.stop))
        fetches = [fetcher(rows, self._place_of(self.batches.start + 1)) for fetcher in fetchers]
        self._takes = [(fetch.take, fetch.by_position) for fetch in fetches]
        jobs = sorted((job for fetch in fetches for job in fetch.jobs), key=itemgetter(0))
        self._needs = np.array([need for need, _ in jobs])
        self._failed: dict[int, Callable[[], None]] = {}
        self._jobs = crew.start(partial(_run, jobs, self._failed), len(jobs))

    def blocks(self, length: int) -> list[range]:
        """Divide the batches into runs, in each of which only the last may be short.

        Where rows must be read first, the first batch goes alone.
        """
        first, stop = self.batches.start, self.batches.stop
        cuts = {first, *range(first + bool(self._jobs.count), stop, length), stop}
        if self.epoch.evened and stop == self.epoch.batches:
            cuts.add(stop - 1)
        return [range(*ends) for ends in itertools.pairwise(sorted(cuts))]

    def prepare(self, pipeline: Pipeline, block: range) -> Prepared:
        """Take the rows of the batches in `block`, and prepare them."""
        return pipeline.prepare(*self.take(block), self.epoch, block)

    def take(self, block: range) -> tuple[Rows, list[Column]]:
        """Return the rows of the batches in `block`, and each field's values for them."""
        low, high = self._place_of(block.start), self._place_of(block.stop)
        if self._jobs.count:
            self._jobs.wait(self._jobs_for(block))
        rows, columns = self._take(slice(low if low > 0 else 0, high))
        if low < 0 and self._head is not None:
            rows = np.concatenate([self._head.rows, rows])
            columns = list(map(join, self._head.columns, columns))
        return rows, columns

    def singly(self, pipeline: Pipeline) -> Iterator[list[DataBatch]] | None:
        """Return `pipeline.singly` for the span, if any batch can be taken by its rows alone."""
        takes, epoch = [take for take, by_position in self._takes if not by_position], self.epoch
        whole = not self._head and self.stop == epoch.start_of(self.batches.stop)
        if self._jobs.count or len(takes) < len(self._takes) or epoch.evened or not whole:
            return None
        return pipeline.singly(takes, self._rows, epoch, self.batches)

    def finish(self) -> Head | None:
        """Wait for all the reads, and return the next span's head."""
        self._jobs.wait(self._jobs.count)
        spare = self.stop - self.epoch.start_of(self.batches.stop)
        return Head(*self._take(slice(-spare, None))) if spare else None

    def suspects(self, block: range) -> range:
        """Return the batches, from the first of a block that failed, of which one is at fault."""
        failed = min(self._failed, default=self._jobs.count)
        if failed >= self._jobs_for(block):
            return block
        try:
            self._failed[failed]()
        except Exception:  # The read serves the rest of the span, and so any of its batches.
            return range(block.start, self.epoch.batch_at(self.stop - 1) + 1)
        return block[:1]  # The fault has passed, so no search would find it.

    def _jobs_for(self, block: range) -> int:
        return int(self._needs.searchsorted(self._place_of(block.stop)))

    def _place_of(self, batch: int) -> int:
        return self.epoch.start_of(batch) - self._start

    def _take(self, part: slice) -> tuple[Rows, list[Column]]:
        rows, columns = self._rows[part].copy(), []
        for take, by_position in self._takes:
            columns.append(take(part if by_position else rows))
        return rows, columns


def _run(jobs: list[Any], failed: dict[int, Callable[[], None]], number: int) -> None:
    try:
        jobs[number][1]()
    except Exception:
        failed[number] = jobs[number][1]
        raise
