"""The three ways in which a source serves a span. Each states what it costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import Array, Rows, ranges
from ndbatch.columns import Column, UnevenSpec
from ndbatch.plan import Plan
from ndbatch.sources import Crop, Gatherer, Source
from ndbatch.spans.buffer import Buffer, Reads, SpanShape, ascending_layout, job_layout
from ndbatch.spans.decodes import ChunkCounter, is_regular
from ndbatch.spans.demand import Demand
from ndbatch.spans.held import RUN_BYTES, Held, HeldRuns, rows_at
from ndbatch.spans.lookahead import Lookahead, Requests, Runs

#: The numbers that a buffer keeps for a row: which stored row it is, and which slot it has.
SLOT_BYTES = 8


@dataclass(frozen=True, slots=True)
class Cost:
    """What it costs to fetch from one source. `explain()`, the warnings and `inspect` report it."""

    way: Literal["direct", "staged", "cached"]
    #: The most that its buffers hold.
    memory_bytes: int = 0
    #: How often a chunk is decoded, or `None` if there are none to decode. It is for each epoch if
    #: staged, and in all if cached.
    decodes: float | None = None


class SpanSample(NamedTuple):
    """Some of an epoch's spans, which stand for all."""

    plan: Plan
    #: The spans that are in memory at once.
    at_once: int
    #: The rows in a span that is not cut short.
    full_rows: int
    #: Each one's rows, and the number of spans that it stands for.
    spans: Iterable[tuple[Rows, float]]


@dataclass(frozen=True, slots=True)
class Fetch:
    """One source's service to one span."""

    #: Returns rows, given their entries in `slots` or, if there are none, their stored numbers.
    take: Callable[..., Column]
    #: The slot of each of the span's rows, where that is known without a search.
    slots: Array | None = None
    #: What must be read first, and the function that runs one of those jobs.
    reads: Reads | None = None
    run: Callable[[int], None] | None = None
    #: The stored rows that are read for a stretch of those jobs or, without any, of the rows.
    runs: Runs | None = None
    #: A faster way to windows of dense rows, by their first stored numbers.
    gatherer: Gatherer | None = None


class Fetcher(ABC):
    """Serves every field that draws on `source`."""

    def __init__(self, demand: Demand) -> None:
        self.source, self.demand = demand.source, demand

    @abstractmethod
    def open(self, rows: Rows, first_batch: int) -> Fetch:
        """Start on a span of `rows`, of which the `first_batch` are read before the rest."""

    @abstractmethod
    def cost(self, sample: SpanSample) -> Cost:
        """Return the cost of an epoch with spans like these."""

    def check(self) -> None:  # noqa: B027
        """Raise if what it holds from earlier spans no longer matches the files."""


class Direct(Fetcher):
    """Gathers each block from the source, in which any row is cheap to reach."""

    def open(self, rows: Rows, first_batch: int) -> Fetch:
        demand, source = self.demand, self.source
        return Fetch(
            source.take,
            runs=lambda low, high: demand.runs(rows[low:high]),
            gatherer=source.window_gatherer,
        )

    def cost(self, sample: SpanSample) -> Cost:
        return Cost("direct")


class Staged(Fetcher):
    """Reads each span's rows into a buffer of its own, visiting each row group once."""

    def open(self, rows: Rows, first_batch: int) -> Fetch:
        held, slots, reads = self._layout(rows, first_batch)
        buffer = Buffer(self.source, held)
        take = buffer.find if slots is None else buffer.take
        return Fetch(
            take,
            slots,
            reads,
            partial(buffer.fill, reads),
            partial(buffer.runs, reads),
            buffer.window_gatherer,
        )

    def memory(self, rows: Rows) -> int:
        """Return what a span of `rows` takes, by their true sizes."""
        demand = self.demand
        if demand.single:
            return demand.stored_bytes(demand.firsts(rows)) + len(rows) * SLOT_BYTES
        starts, stops = demand.union(rows)
        size = int(demand.run_bytes(starts, stops).sum() * demand.share)
        return size + len(starts) * RUN_BYTES

    def cost(self, sample: SpanSample) -> Cost:
        counter, memory = ChunkCounter(self.demand) if self.source.chunked else None, 0
        if is_regular(self.demand, sample.plan):
            rows = min(sample.full_rows, -(-sample.plan.size // sample.plan.parts))
            times = counter.regular_times(sample.plan, rows) if counter else None
            return Cost("staged", self.memory(np.broadcast_to(0, rows)) * sample.at_once, times)
        for span, weight in sample.spans:
            if self.demand.single or isinstance(self.source.spec, UnevenSpec):
                memory = max(memory, self.memory(span))
                if counter:
                    held, _, reads = self._layout(span, sample.plan.batch_size)
                    counter.add(held, reads, weight)
                continue
            held = self.demand.stored(span)  # For dense windows the jobs make no difference.
            memory = max(memory, Cached.memory(self.demand, held))
            if counter:
                counter.add(held, None, weight)
        return Cost(
            "staged", memory * sample.at_once, counter.times(sample.plan) if counter else None
        )

    def _layout(self, rows: Rows, first_batch: int) -> tuple[Held, Array | None, Reads]:
        demand, span = self.demand, SpanShape(len(rows), first_batch)
        if not demand.single:
            held = demand.stored(rows)
            return held, None, ascending_layout(demand, held, *demand.first_needs(rows), span)
        rows = demand.firsts(rows)
        run = range(rows[0], rows[-1] + 1)
        descents = ((rows[1:][s] <= rows[s]).any() for s in stretches(len(rows) - 1))
        if len(run) != len(rows) or any(descents):
            return job_layout(demand, rows, first_batch)
        # Rows that follow one another need no sorting.
        first, last = demand.groups.of(rows[[0, -1]]).tolist()
        groups = np.arange(first, last + 1)
        needs = (demand.groups.bounds(groups, run.stop)[0] - run.start).clip(0)
        return run, None, ascending_layout(demand, run, groups, needs, span)


class Cached(Fetcher):
    """Serves every span from one buffer of the stored rows `held`, filled as they are needed."""

    def __init__(self, demand: Demand, held: Held) -> None:
        super().__init__(demand)
        self._held, self._buffer = held, Buffer(demand.source, held)
        self._first_group, last = demand.groups.of(
            rows_at(held, np.array([0, len(held) - 1]))
        ).tolist()
        self._unread = np.full(last + 1 - self._first_group, isinstance(held, range))
        if isinstance(held, HeldRuns):
            groups = ranges(demand.groups.of(held.starts), demand.groups.of(held.stops - 1) + 1)
            self._unread[groups - self._first_group] = True
        elif not isinstance(held, range):
            self._unread[demand.groups.of(held) - self._first_group] = True
        self._used = False

    @staticmethod
    def memory(demand: Demand, held: Held) -> int:
        """Return what a cache of these stored rows takes."""
        return demand.stored_bytes(held) + (0 if isinstance(held, range) else held.nbytes)

    def open(self, rows: Rows, first_batch: int) -> Fetch:
        buffer = self._buffer
        if self._unread.any():
            groups, needs = self.demand.first_needs(rows)
            if (unread := self._unread[groups - self._first_group]).any():
                wanted = groups[unread], needs[unread]
                reads = ascending_layout(
                    self.demand, self._held, *wanted, SpanShape(len(rows), first_batch)
                )
                fill, runs = partial(self._fill, reads), partial(buffer.runs, reads)
                return Fetch(buffer.find, None, reads, fill, runs, buffer.window_gatherer)
        return Fetch(buffer.find, gatherer=buffer.window_gatherer)

    def cost(self, sample: SpanSample) -> Cost:
        return Cost(
            "cached",
            self.memory(self.demand, self._held),
            1.0 if self.source.chunked else None,
        )

    def check(self) -> None:
        if self._used:
            self.source.check(closed_files=True)

    def _fill(self, reads: Reads, job: int) -> None:
        self._buffer.fill(reads, job)
        self._unread[reads.groups[reads.job(job)] - self._first_group], self._used = False, True


def take_now(
    source: Source, stored: Rows, requests: Requests | None = None, crop: Crop | None = None
) -> Column:
    """Return any rows of any source, read on this thread, after any `requests` to the disk."""
    if source.groups is None:
        # The system itself reads ahead of a map that is read in order, as a lone row may be.
        if requests and (count := len(stored)) > 1 and stored[-1] - stored[0] != count - 1:
            runs = Lookahead(requests, lambda a, b: (stored[a:b], stored[a:b] + 1), count, count)
            runs.reach_if_cold(0, count)
        return source.take(stored)
    held, slots, reads = job_layout(Demand(source, (None,)), stored, len(stored))
    buffer = Buffer(source, held)
    jobs = requests and Lookahead(requests, partial(buffer.runs, reads), len(reads.needs), 1)
    for job in range(len(reads.needs)):
        if jobs:
            jobs.reach_if_cold(job, job + 1)
        buffer.fill(reads, job)
    return buffer.take(slots, crop)
