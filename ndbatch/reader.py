"""Reading an epoch ahead of the loop: spans are planned, and blocks of batches cut from them."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ndbatch.batch import DataBatch
from ndbatch.budget import Budget
from ndbatch.fields import Field
from ndbatch.pipeline import Pipeline
from ndbatch.plan import Epoch, Plan
from ndbatch.sources import DirectSource, Fetcher, Kept, SlowSource, fetch_directly, fetch_staged
from ndbatch.workers import Call, Crew, Jobs


class _SpanFailed(Exception):
    """A read for many batches failed, with `__cause__`, and it is not known for which of them."""


class _Span:
    """The batches in `batches` of one epoch, with their reads queued."""

    def __init__(
        self, crew: Crew, fetchers: list[Fetcher], epoch: Epoch, batches: range, after: Jobs | None
    ) -> None:
        if after is not None:
            # So that no unit is kept twice, and only one span's sorting is in memory at a time.
            after.wait(after.count)
        self.epoch, self.batches = epoch, batches
        self._size = epoch.plan.batch_size
        self._step = epoch.step(batches.start, batches.stop)
        fetches = [fetcher(self._step.rows, self._size) for fetcher in fetchers]
        self._takes = [(fetch.take, fetch.by_position) for fetch in fetches]
        jobs = sorted((job for fetch in fetches for job in fetch.jobs), key=itemgetter(0))
        self._needs = np.array([need for need, _ in jobs])
        self.jobs = crew.start(lambda job: jobs[job][1](), len(jobs))

    def blocks(self, length: int) -> list[range]:
        """Divide the batches. Where rows must be read first, the first batch goes alone."""
        alone = [self.batches[:1]] if self.jobs.count else []
        rest = self.batches[len(alone) :]
        return alone + [rest[start : start + length] for start in range(0, len(rest), length)]

    def prepare(self, pipeline: Pipeline, block: range) -> tuple[list[Any], Any, int]:
        """Return the arguments of `pipeline.deliver` for the batches in `block`."""
        rows, first = self._step.rows, self.batches.start
        low, high = (block.start - first) * self._size, (block.stop - first) * self._size
        if self.jobs.count:
            try:
                self.jobs.wait(int(self._needs.searchsorted(high)))
            except Exception as error:
                raise _SpanFailed from error
        pad = self._step.pad if high >= len(rows) else 0
        rows = rows[low:high].copy()
        columns = []
        for take, by_position in self._takes:
            columns.append(take(slice(low, high) if by_position else rows))
        return pipeline.prepare(columns, self.epoch.number, block.start), rows, pad


class Reader:
    """Makes the batches of any epoch. It holds the rows kept across epochs, but no position."""

    def __init__(self, pipeline: Pipeline, plan: Plan, budget: Budget) -> None:
        self.pipeline, self.budget = pipeline, budget
        self._fetchers = [_fetcher(field, plan, budget) for field in pipeline.fields]

    def feed(self, epoch: Epoch, first: int) -> Generator[list[DataBatch], None, None]:
        """Yield the batches from `first` on, a block at a time. Closing it ends its threads."""
        crew, length = Crew(self.budget.threads), self.budget.span_batches

        def queue(start: int, after: Jobs | None) -> Call[_Span]:
            batches = range(start, min(start + length, epoch.batches))
            return crew.call(partial(_Span, crew, self._fetchers, epoch, batches, after))

        try:
            coming = queue(first, None)
            for start in range(first, epoch.batches, length):
                span = coming.result()
                if start + length < epoch.batches:
                    coming = queue(start + length, span.jobs)
                yield from self._blocks(crew, span)
                del span  # Its buffer must go before the next is made.
        finally:
            crew.close()

    def one(self, epoch: Epoch, batch: int) -> DataBatch:
        """Read one batch by itself, on this thread."""
        block = range(batch, batch + 1)
        span = _Span(Crew(0), self._fetchers, epoch, block, None)
        try:
            return self.pipeline.deliver(*span.prepare(self.pipeline, block))[0]
        except _SpanFailed as failure:
            error = _cause(failure)
        raise error

    def _blocks(self, crew: Crew, span: _Span) -> Iterator[list[DataBatch]]:
        pipeline, depth = self.pipeline, self.budget.blocks_ahead
        blocks = span.blocks(self.budget.block_batches)
        ahead: deque[Call[tuple[list[Any], Any, int]]] = deque()
        for place, block in enumerate(blocks):
            try:
                if depth:
                    for later in blocks[place + len(ahead) : place + depth]:
                        ahead.append(crew.call(partial(span.prepare, pipeline, later), urgent=True))
                    batches = pipeline.deliver(*ahead.popleft().result())
                else:
                    batches = pipeline.deliver(*span.prepare(pipeline, block))
            except _SpanFailed as failure:
                error, suspects = _cause(failure), range(block.start, span.batches.stop)
            except Exception as failure:
                error, suspects = failure, block
            else:
                yield batches
                continue
            crew.close()
            yield from self._fail_in_place(span.epoch, suspects, error)

    def _fail_in_place(
        self, epoch: Epoch, suspects: range, error: BaseException
    ) -> Iterator[list[DataBatch]]:
        """Yield the batches before the one at fault, read singly, and then raise."""
        for batch in suspects[:-1]:
            yield [self.one(epoch, batch)]
        raise error  # Even if the fault has passed: it is the user's to know of.


def _cause(failure: _SpanFailed) -> BaseException:
    error = failure.__cause__
    assert error is not None
    if isinstance(error, StopIteration):  # It would look like the end of the epoch.
        error = RuntimeError("reading an input raised StopIteration")
        error.__cause__ = failure.__cause__
    return error


def _fetcher(field: Field, plan: Plan, budget: Budget) -> Fetcher:
    source = field.source
    if isinstance(source, DirectSource):
        return partial(fetch_directly, source)
    assert isinstance(source, SlowSource)
    if field.name not in budget.kept:
        return partial(fetch_staged, source)
    selection = plan.selection
    return Kept(source, selection.extent() if budget.kept[field.name] else selection.ascending())
