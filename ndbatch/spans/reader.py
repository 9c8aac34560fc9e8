"""Reading an epoch ahead of the loop: spans are planned, and blocks of batches cut from them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ndbatch.adapters import Adapter
from ndbatch.arrays import Rows
from ndbatch.batch import DataBatch
from ndbatch.plan import Epoch, Plan
from ndbatch.sources import (
    DirectSource,
    Fetcher,
    Kept,
    SlowSource,
    fetch_directly,
    fetch_staged,
    rows_that_fit,
)
from ndbatch.spans.budget import Budget, allocate, with_windows
from ndbatch.spans.fields import Field
from ndbatch.spans.pipeline import Pipeline, Prepared, Transform
from ndbatch.spans.span import Span
from ndbatch.workers import Call, Crew

#: The default of `buffer_bytes`.
BUFFER_BYTES = 512 * 2**20
_SETTLING_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Reading:
    """What a `Reader` is made from, beside the plan. That may wait for the number of parts."""

    fields: list[Field]
    layout: str
    transform: Transform | None
    adapter: Adapter
    num_workers: int | None
    buffer_bytes: int

    def open(self, plan: Plan) -> tuple[Plan, Reader]:
        """Return the plan with any windows of chunks, and its reader."""
        if plan.shuffle == "chunks":
            plan = with_windows(plan, self.fields, self.buffer_bytes)
        self.adapter.accept_parts(plan.parts, plan.part, plan.batch_size, plan.tail == "keep")
        pipeline = Pipeline(self.fields, self.layout, plan, self.transform, self.adapter)
        budget = allocate(pipeline, plan, self.num_workers, self.buffer_bytes)
        return plan, Reader(pipeline, plan, budget)


class Reader:
    """Makes the batches of any epoch. It holds the rows kept across epochs, but no position."""

    def __init__(self, pipeline: Pipeline, plan: Plan, budget: Budget) -> None:
        self.pipeline, self.budget = pipeline, budget
        self._fetchers = [_fetcher(field, plan, budget) for field in pipeline.fields]
        self._staged = [field.source for field in pipeline.fields if budget.stages(field)]
        self._singly = pipeline.idle and budget.block_batches == 1 and not budget.ahead_bytes
        # The largest block prepared so far. What a transform makes cannot be known beforehand.
        self._block_bytes = 0
        # glibc hands freed memory back, to be faulted in again for the next block or job, until it
        # has seen a larger allocation freed. This one is never touched, so it costs nothing.
        np.empty(_SETTLING_BYTES, np.uint8)
        # Whether the loop has mostly been waiting for reads: see `_pacing`.
        self._read_bound = budget.lone_span_batches > budget.span_batches

    def feed(self, epoch: Epoch, first: int) -> Generator[list[DataBatch], None, None]:
        """Yield the batches from `first` on, a block at a time. Closing it ends its threads."""
        budget, crew = self.budget, Crew(self.budget.threads)

        def following(start: int, batches: int, before: list[Span]) -> Span:
            # Waiting means that no unit is kept twice, and that one span is sorted at a time.
            # Popping lets the old span's buffer go before the new one is made.
            head = before.pop().finish() if before else None
            rows = self._span_rows(epoch, start, batches)
            return Span(crew, self._fetchers, epoch, start, rows, head)

        start = epoch.start_of(first)
        before: list[Span] = []
        coming: Call[Span] | None = None
        try:
            while start < epoch.end:
                began = time.perf_counter()
                if coming is None:
                    length = budget.lone_span_batches if self._read_bound else budget.span_batches
                    span = following(start, length, before)
                else:
                    span, coming = coming.result(), None
                start, before = span.stop, [span]
                if start < epoch.end and not self._read_bound:
                    coming = crew.call(partial(following, start, budget.span_batches, before))
                if self._singly and (batches := span.singly(self.pipeline)):
                    yield from batches
                elif budget.lone_span_batches == budget.span_batches:
                    yield from self._blocks(crew, span)
                else:
                    yield from self._pacing(self._blocks(crew, span), began)
                del span
        finally:
            crew.close()

    def one(self, epoch: Epoch, batch: int, *, widest: bool = False) -> DataBatch:
        """Read one batch by itself, on this thread. `widest` pads it as far as any batch is."""
        start, block = epoch.start_of(batch), range(batch, batch + 1)
        rows = epoch.rows(start, epoch.start_of(batch + 1))
        with closing(Crew(0)) as crew:
            taken = Span(crew, self._fetchers, epoch, start, rows).take(block)
        return self.pipeline.deliver(*self.pipeline.prepare(*taken, epoch, block, widest))[0]

    def close(self) -> None:
        """Close the files that the sources opened."""
        for field in self.pipeline.fields:
            if field.source.opened is not None:
                field.source.opened.close()

    def _pacing(self, blocks: Iterator[list[DataBatch]], began: float) -> Iterator[list[DataBatch]]:
        """Pass on a span's blocks, and note whether the loop mostly waited for them.

        Reading the next span ahead halves the spans, and so doubles the decoding. That pays only
        if the loop's own work takes longer than the reading that it would hide.
        """
        working = 0.0
        for batches in blocks:
            handed = time.perf_counter()
            yield batches
            working += time.perf_counter() - handed
        self._read_bound = 2 * working < time.perf_counter() - began

    def _span_rows(self, epoch: Epoch, start: int, batches: int) -> Rows:
        """Return the rows of the span that starts at `start`: as many as the budget holds."""
        size = epoch.plan.batch_size
        room = batches * size
        least = epoch.start_of(epoch.batch_at(start) + 1)
        stop = epoch.window_end(least)
        if stop > start + room + size:
            stop = start // size * size + room
        rows = epoch.rows(start, stop)
        fitting = min((rows_that_fit(s, rows, room) for s in self._staged), default=len(rows))
        if fitting < len(rows):
            return rows[: max(least, (start + fitting) // size * size) - start].copy()
        return rows

    def _blocks(self, crew: Crew, span: Span) -> Iterator[list[DataBatch]]:
        pipeline, room = self.pipeline, self.budget.ahead_bytes
        blocks = span.blocks(self.budget.block_batches)
        ahead: deque[Call[Prepared]] = deque()
        for place, block in enumerate(blocks):
            try:
                if room:
                    depth = max(
                        1, min(2 * self.budget.threads, room // (self._block_bytes or room))
                    )
                    for later in blocks[place + len(ahead) : place + depth]:
                        ahead.append(crew.call(partial(span.prepare, pipeline, later), urgent=True))
                    prepared = ahead.popleft().result()
                    self._block_bytes = max(self._block_bytes, _size(prepared[0]), 1)
                    batches = pipeline.deliver(*prepared)
                else:
                    batches = pipeline.deliver(*span.prepare(pipeline, block))
            except Exception:
                crew.close()
                # Deliver the batches before the one at fault, by reading them singly.
                for batch in span.suspects(block)[:-1]:
                    yield [self.one(span.epoch, batch)]
                raise  # Even if the fault has passed: it is the user's to know of.
            yield batches


def _size(pieces: list[Any]) -> int:
    """Return about how much memory a prepared block holds."""
    return sum(
        array.nbytes if hasattr(array, "nbytes") else array.data.nbytes + array.indices.nbytes
        for piece in pieces
        for array in piece
    )


def _fetcher(field: Field, plan: Plan, budget: Budget) -> Fetcher:
    source = field.source
    if isinstance(source, DirectSource):
        return partial(fetch_directly, source)
    assert isinstance(source, SlowSource)
    if budget.stages(field):
        return partial(fetch_staged, source)
    selection = plan.selection
    return Kept(source, selection.extent() if budget.kept[field.name] else selection.ascending())
