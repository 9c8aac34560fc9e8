"""A span: a stretch of an epoch whose rows are planned, and read, together."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ndbatch.allocation import Recycler
from ndbatch.arrays import Rows
from ndbatch.columns import Column
from ndbatch.plan import Epoch
from ndbatch.spans.budget import Budget
from ndbatch.spans.fetchers import Fetch
from ndbatch.spans.large_batches import Blanks, Take
from ndbatch.spans.lookahead import Lookahead
from ndbatch.spans.pipeline import Pipeline, Prepared
from ndbatch.workers import Crew

# Blocks are sized for this many rows at a time.
_SIZED_ROWS = 2**16
# `blanks` asks whether a source is cold once in this many batches. Even to look at the clock before
# each batch would cost a warm epoch too much.
_UNWATCHED_BATCHES = 8
_NO_JOBS = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True)
class Head:
    """The first rows of a batch, which the span before has read, and each field's values."""

    rows: Rows
    columns: list[Column]


class Span:
    """The `rows` of an epoch from the position `start` on, with their reads queued.

    It may end with a deck or a row group, and so inside a batch. That batch belongs to the next
    span, which gets this one's rows of it as its `head`.

    Only in a span that `opens` a loop are the first batch's rows read ahead of their neighbours.
    It makes for a quick start, but leaves gaps in the reads that follow.
    """

    def __init__(
        self,
        crew: Crew,
        pipeline: Pipeline,
        budget: Budget,
        epoch: Epoch,
        start: int,
        rows: Rows,
        head: Head | None = None,
        opens: bool = True,
    ) -> None:
        self.epoch, self.stop = epoch, start + len(rows)
        self._pipeline, self._start, self._rows, self._head = pipeline, start, rows, head
        self._recycler = None
        if budget.ahead_bytes:
            self._recycler = Recycler(budget.blocks_ahead(budget.batch_bytes) + 1)
        #: The batches that end in this span.
        self.batches = range(epoch.batch_at(start), epoch.batch_at(self.stop))
        first_batch = self._place_of(self.batches.start + 1)
        urgent = first_batch if opens else 0
        fetches = {source: each.open(rows, urgent) for source, each in budget.fetchers.items()}
        self._fetches = [(field.view, fetches[field.view.source]) for field in pipeline.fields]
        self._lookaheads, queued = [], []
        for source, fetch in fetches.items():
            lookahead = None
            if fetch.runs and source in budget.requests:
                counts = (len(fetch.reads.needs), 1) if fetch.reads else (len(rows), first_batch)
                lookahead = Lookahead(budget.requests[source], fetch.runs, *counts)
            if fetch.reads:
                queued.append((fetch, lookahead))
            elif lookahead:
                self._lookaheads.append(lookahead)
        self._queue = _Queue(queued)
        self._jobs = crew.start(self._queue.run, len(self._queue.needs))

    def resume(self, crew: Crew) -> None:
        """Queue the reads that a crew which has been closed left undone."""
        self._queue.failed.clear()
        self._jobs = crew.start(self._queue.run, self._jobs.count, first=self._jobs.finished)

    def blocks(self, first: int, length: int) -> Iterator[range]:
        """Divide the batches from `first` on into runs of at most `length`.

        Only the last batch of a run may be short. Where rows must be read first, the first batch
        goes alone.
        """
        end, size = self.batches.stop, self.epoch.plan.batch_size
        lone_last = self.epoch.evened and end == self.epoch.batches
        if self._jobs.count and end - first > lone_last:
            yield range(first, first := first + 1)
        stride = length * max(1, _SIZED_ROWS // (length * size))
        for low in range(first, end - lone_last, stride):
            high = min(low + stride, end - lone_last)
            rows = self._rows[max(0, self._place_of(low)) : self._place_of(high)]
            step = self._pipeline.block_batches(rows, length)
            starts = range(low, high, step)
            yield from map(range, starts, itertools.chain(starts[1:], [high]))
        if lone_last:
            yield range(end - 1, end)

    def requested(self, blocks: Iterator[range]) -> Iterator[range]:
        """Pass on `blocks` as their rows are requested, in shorter ones while those are cold."""
        for block in blocks:
            while block:
                yield (first := self.request(block))
                block = block[len(first) :]

    def request(self, block: range) -> range:
        """Request from the disk the rows that `block` gathers, and return the batches covered."""
        low, size = max(0, self._place_of(block.start)), self.epoch.plan.batch_size
        if cold := [each for each in self._lookaheads if each.is_cold(low)]:
            block = block[: max(1, min(each.step for each in cold) // size)]
            for each in cold:
                each.reach(low, self._place_of(block.stop))
        return block

    def prepare(self, block: range, widest: bool = False) -> Prepared:
        """Gather `block`, and call any transform on it. With a transform, it is one batch."""
        return self._pipeline.transformed(self.gather(block, widest))

    def gather(self, block: range, widest: bool = False) -> Prepared:
        """Take the rows of the batches in `block`, and cut them into those batches."""
        low, high = self._place_of(block.start), self._place_of(block.stop)
        if self._jobs.count:
            self._jobs.wait(self._jobs_for(block))
        rows, columns = self._take(slice(low if low > 0 else 0, high))
        if low < 0 and self._head is not None:
            rows = np.concatenate([self._head.rows, rows])
            columns = [a.concat([a, b]) for a, b in zip(self._head.columns, columns, strict=True)]
        return self._pipeline.cut(rows, columns, self.epoch, block, widest, self._recycler)

    def takes(self) -> list[Take] | None:
        """Return each field's way to its rows, if any batch can be taken by its rows alone."""
        whole = not self._head and self.stop == self.epoch.start_of(self.batches.stop)
        by_slot = any(fetch.slots is not None for _, fetch in self._fetches)
        if self._jobs.count or by_slot or self.epoch.evened or not whole:
            return None
        calls = [v.single_call(f.take, f.gatherer, self._rows) for v, f in self._fetches]
        return None if None in calls else [*filter(None, calls)]

    def blanks(self) -> Blanks:
        """Yield the batches for `takes` to fill, as their rows are requested."""
        blanks = self._pipeline.blanks(self._rows, self.epoch, self.batches)
        if not self._lookaheads:
            return blanks
        firsts, end = self.batches[::_UNWATCHED_BATCHES], self.batches.stop
        blocks = self.requested(map(range, firsts, itertools.chain(firsts[1:], [end])))
        return itertools.chain.from_iterable(itertools.islice(blanks, len(b)) for b in blocks)

    def finish(self) -> Head | None:
        """Wait for all the reads, and return the next span's head."""
        self._jobs.wait(self._jobs.count)
        if not (spare := self.stop - self.epoch.start_of(self.batches.stop)):
            return None
        rows, columns = self._take(slice(-spare, None))
        # Copies, since ragged rows would keep this span's buffer alive.
        return Head(rows, [column.concat([column]) for column in columns])

    def suspects(self, block: range) -> range:
        """Return the batches, from the first of a block that failed, of which one is at fault."""
        failed = min(self._queue.failed, default=self._jobs.count)
        if failed >= self._jobs_for(block):
            return block
        try:
            self._queue.run(failed)
        except Exception:  # The read serves the rest of the span, and so any of its batches.
            return range(block.start, self.epoch.batch_at(self.stop - 1) + 1)
        return block[:1]  # The fault has passed, so no search would find it.

    def _jobs_for(self, block: range) -> int:
        return int(self._queue.needs.searchsorted(self._place_of(block.stop)))

    def _place_of(self, batch: int) -> int:
        return self.epoch.start_of(batch) - self._start

    def _take(self, stretch: slice) -> tuple[Rows, list[Column]]:
        rows, columns = self._rows[stretch].copy(), []
        for view, fetch in self._fetches:
            slots = None if fetch.slots is None else fetch.slots[stretch]
            columns.append(view.rows_from(fetch.take, rows, slots, fetch.gatherer))
        return rows, columns


class _Queue:
    """The jobs of all sources, numbered in the order in which the span needs them."""

    def __init__(self, fetches: list[tuple[Fetch, Lookahead | None]]) -> None:
        self._runs = [(fetch.run, lookahead) for fetch, lookahead in fetches if fetch.run]
        each = [fetch.reads.needs for fetch, _ in fetches if fetch.reads]
        self._firsts = list(itertools.accumulate(map(len, each), initial=0))
        self._order = self.needs = _NO_JOBS
        if each:
            needs = np.concatenate([_NO_JOBS, *each])
            self._order = needs.argsort(kind="stable")
            self.needs = needs[self._order]
        self.failed: set[int] = set()

    def run(self, number: int) -> None:
        job = int(self._order[number])
        owner = bisect.bisect(self._firsts, job) - 1
        (run, lookahead), job = self._runs[owner], job - self._firsts[owner]
        try:
            if lookahead:
                lookahead.reach_if_cold(job, job + 1)
            run(job)
        except Exception:
            self.failed.add(number)
            raise
