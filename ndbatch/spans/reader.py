"""Reading an epoch ahead of the loop: spans are planned, and blocks of batches cut from them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, cast

import numpy as np

from ndbatch.adapters import Adapter
from ndbatch.batch import DataBatch
from ndbatch.plan import Epoch, Plan, StoredInput, leader_of, with_decks
from ndbatch.sources import hdf5, inside_array_like
from ndbatch.spans.ahead import Ahead
from ndbatch.spans.budget import Budget, allocate
from ndbatch.spans.fetchers import take_now
from ndbatch.spans.fields import Field
from ndbatch.spans.large_batches import Take, gathered, gathered_ahead
from ndbatch.spans.pipeline import Pipeline, Prepared
from ndbatch.spans.span import Span
from ndbatch.spans.span_sizes import SpanSize
from ndbatch.spans.transform import Transform
from ndbatch.workers import Call, Crew

#: The default of `buffer_bytes`.
BUFFER_BYTES = 512 * 2**20
_SETTLING_JOBS = 4
#: Blocks in order, each with the call that returns it prepared.
Preparations = Iterator[tuple[range, Callable[[], Prepared]]]


@dataclass(frozen=True)
class ReaderArguments:
    """A `Reader`'s arguments, held until `num_parts="auto"` is known."""

    fields: list[Field]
    layout: str
    transform: Transform | None
    adapter: Adapter
    num_workers: int | None
    buffer_bytes: int
    #: Opens the fields' inputs again, since a copy holds no source and no buffer.
    reopen: Callable[[list[Field], str], list[Field]] | None = None

    def unopened(self) -> ReaderArguments:
        """Return the arguments without their sources."""
        return replace(self, fields=[replace(field, view=cast(Any, None)) for field in self.fields])

    def __getstate__(self) -> dict[str, Any]:
        for field in self.fields:
            if field.in_open_file:
                raise hdf5.unpicklable(field.title)
        return vars(self.unopened())

    def open(self, plan: Plan) -> tuple[Plan, Reader]:
        """Return the plan with any decks of chunks, and its reader."""
        fields, leader, made_from = self.fields, None, (self, plan)
        if self.reopen is not None and cast(Any, fields[0].view) is None:
            fields = self.reopen(fields, self.layout)
        if plan.shuffle == "chunks":
            inputs = [
                StoredInput(f.view.pieces, partial(take_now, f.view.source), f.title)
                for f in fields
            ]
            place = leader_of(inputs[: sum(field.role == "data" for field in fields)])
            if place is not None:
                plan, leader = with_decks(plan, inputs, place, self.buffer_bytes), fields[place]
        self.adapter.accept_parts(plan.parts, plan.part, plan.batch_size, plan.tail == "keep")
        pipeline = Pipeline(fields, self.layout, plan, self.transform, self.adapter)
        budget = allocate(pipeline, plan, leader, self.num_workers, self.buffer_bytes)
        return plan, Reader(pipeline, budget, leader, made_from)


class Reader:
    """Makes the batches of any epoch. It holds rows that were read ahead, but no position."""

    def __init__(
        self,
        pipeline: Pipeline,
        budget: Budget,
        leader: Field | None,
        made_from: tuple[ReaderArguments, Plan] | None,
    ) -> None:
        self.pipeline, self.budget, self._made_from = pipeline, budget, made_from
        #: The field whose chunks are shuffled.
        self.leader = leader
        threaded = budget.ahead_bytes and not budget.loop_helps
        self._large = pipeline.idle and budget.block_batches == 1 and not threaded
        self._ahead = Ahead(budget, pipeline.transform is None and bool(budget.paired.staged))
        # glibc hands freed memory back, to be faulted in again for the next block or job, until it
        # has seen a larger allocation freed. This one is never touched, so it costs nothing.
        np.empty(_SETTLING_JOBS * budget.job_bytes, np.uint8)
        # Whether the loop has mostly been waiting for reads. Reading the next span ahead halves the
        # spans, and so doubles the passes over a shuffled file. That pays only if the loop's own
        # work takes longer than the reading that it would hide.
        self._read_bound = budget.lone is not budget.paired
        # The first span of the epoch that should come next, if its reading has begun.
        self._opening: list[Span] = []

    def __getstate__(self) -> dict[str, Any]:
        assert self._made_from is not None
        return {"_made_from": (self._made_from[0].unopened(), self._made_from[1])}

    def __getattr__(self, name: str) -> Any:
        """A copy opens its inputs when it is first used, when all of a pickle has been loaded."""
        if name.startswith("__") or "budget" in vars(self) or "_made_from" not in vars(self):
            raise AttributeError(name)
        arguments, plan = vars(self)["_made_from"]
        vars(self).update(vars(arguments.open(plan)[1]))
        return getattr(self, name)

    def feed(self, epoch: Epoch, first: int) -> Generator[list[DataBatch], None, None]:
        """Yield the batches from `first` on, a block at a time. Closing it ends its threads."""
        budget = self.budget
        for fetcher in budget.fetchers.values():
            fetcher.check()
        crew = Crew(0 if inside_array_like() else budget.threads)

        def following(epoch: Epoch, start: int, size: SpanSize, before: list[Span]) -> Span:
            opens = not before or not start
            # Wait for the previous span, so that two spans never fill a cache with the same row
            # group. Taking it out of the list frees its buffer before the new one is made.
            head = before.pop().finish() if before else None
            rows = size.rows(epoch, start)
            return Span(crew, self.pipeline, budget, epoch, start, rows, head, opens)

        # Nobody waits for this or its reads, so no error is seen. `Span.resume` tries them again.
        def open_next(before: list[Span]) -> None:
            opening.append(following(epoch.following(finished=True), 0, budget.paired, before))

        start, opened = epoch.start_of(first), self._opened(epoch, first)
        opening = self._opening  # Not through `self`, in case a thread outlasts `forget`.
        before: list[Span] = []
        coming: Call[Span] | None = None
        # An epoch none of whose spans tells of the loop's pace is judged as a whole, unless it
        # has started otherwise than the next will.
        usual = not first and (self._lone or opened is not None or not budget.across_epochs)
        whole = _Stopwatch() if usual else None
        timed = budget.threads and budget.paired.staged
        try:
            while start < epoch.end:
                own, ahead = _Stopwatch(), opened is not None or coming is not None
                if opened is not None:
                    span, epoch, opened = opened, opened.epoch, None
                    span.resume(crew)
                elif coming is None:
                    size = budget.lone if self._lone else budget.paired
                    span = following(epoch, start, size, before)
                else:
                    span, coming = coming.result(), None
                start, before = span.stop, [span]
                if start < epoch.end and not self._lone:
                    coming = crew.call(partial(following, epoch, start, budget.paired, before))
                elif budget.across_epochs and not self._lone:
                    crew.call(partial(open_next, before))
                if self._large and (takes := span.takes()):
                    yield from self._large_batches(crew, span, takes)
                elif timed and self._typical(span, ahead):
                    yield from own.timing(self._blocks(crew, span))
                    self._read_bound, whole = own.mostly_waiting, None
                elif timed and whole:
                    left = len(span.batches) if span.stop == epoch.end else math.inf
                    for block in whole.timing(self._blocks(crew, span)):
                        if not (left := left - len(block)):  # Nothing runs after the last block.
                            self._read_bound = whole.mostly_waiting
                        yield block
                else:
                    yield from self._blocks(crew, span)
                del span
        finally:
            crew.close()

    def one(
        self, epoch: Epoch, batch: int, *, widest: bool = False, only_row: int | None = None
    ) -> DataBatch:
        """Read one batch by itself, on this thread.

        For a look at its shapes, `widest` pads it as far as any batch is, and `only_row` puts that
        source row in all its places.
        """
        start = epoch.start_of(batch)
        rows = epoch.rows(start, epoch.start_of(batch + 1))
        rows = rows if only_row is None else np.full_like(rows, only_row)
        with closing(Crew(0)) as crew:
            span = Span(crew, self.pipeline, self.budget, epoch, start, rows)
            prepared = span.prepare(span.request(range(batch, batch + 1)), widest)
        return self.pipeline.deliver(*prepared)[0]

    def forget(self) -> None:
        """Drop what was read of the next epoch."""
        self._opening = []

    def close(self) -> None:
        """Close the files that the sources opened."""
        self.forget()
        for source in self.budget.fetchers if "budget" in vars(self) else ():
            source.close()

    @property
    def _lone(self) -> bool:
        """Whether a span has the buffer to itself, so that the next cannot be read ahead."""
        budget = self.budget
        return (self._read_bound and budget.lone is not budget.paired) or not budget.overlaps

    def _opened(self, epoch: Epoch, first: int) -> Span | None:
        """Hand over the span that was read ahead, if it starts here and its files are unchanged."""
        opening, self._opening = self._opening, []
        if first or not opening:
            return None
        span = opening.pop()
        if (span.epoch.number, span.epoch.carried) != (epoch.number, epoch.carried):
            return None
        try:
            for source in self.budget.fetchers:
                source.check(closed_files=True)
        except (OSError, ValueError):
            return None  # Reading it again raises that at the batch concerned.
        return span

    def _typical(self, span: Span, ahead: bool) -> bool:
        """Say whether the wait for a span, which was read `ahead` or not, tells of the loop's pace.

        The first span after a change of pace was begun as suits the pace before. An epoch's last
        span can be short, and still cost a whole pass. To judge by those would undo each change.
        """
        usual = not ahead if self._lone else ahead and span.batches.start > 0
        return usual and span.stop < span.epoch.end

    def _large_batches(
        self, crew: Crew, span: Span, takes: list[Take]
    ) -> Iterator[list[DataBatch]]:
        budget, convert = self.budget, self.pipeline.zero_copy
        assert convert is not None
        if not budget.ahead_bytes:
            return gathered(span.blanks(), takes, convert)
        return gathered_ahead(span.blanks(), takes, convert, crew, self._ahead)

    def _blocks(self, crew: Crew, span: Span) -> Iterator[list[DataBatch]]:
        """Yield the span's batches, a block or a transformed batch at a time."""
        if self.pipeline.transform is not None:
            return self._transformed(crew, span)
        blocks = span.requested(span.blocks(span.batches.start, self.budget.block_batches))
        # A loop that waits for reads has the time to gather its own blocks.
        if not self.budget.ahead_bytes or (self.budget.paired.staged and self._read_bound):
            return self._delivered(crew, span, ((b, partial(span.gather, b)) for b in blocks))
        if self.budget.loop_helps:
            return self._delivered(crew, span, self._ahead.in_groups(crew, span.gather, blocks))
        return self._delivered(crew, span, self._on_threads(crew, span, blocks))

    def _transformed(self, crew: Crew, span: Span) -> Iterator[list[DataBatch]]:
        """Transform each batch on the threads or, if that is no gain, when the loop asks for it."""
        assert self.pipeline.transform is not None
        budget, pace, number = self.budget, self.pipeline.transform.pace, span.batches.start
        # A batch that fills a block by itself is worth gathering on a thread in any case.
        may_move = bool(budget.ahead_bytes) and budget.block_batches > 1
        while number < span.batches.stop:
            if threaded := bool(budget.ahead_bytes) and not (may_move and pace.quick):
                blocks = span.requested(span.blocks(number, 1))
                blocks = takewhile(lambda _: not (may_move and pace.quick), blocks)
                stretch = self._delivered(crew, span, self._on_threads(crew, span, blocks))
            else:
                stretch = self._one_by_one(crew, span, number)
            for batches in stretch:
                number += 1
                yield batches
                # A closed crew means that an error is on its way, which a move would lose.
                if may_move and not (threaded or pace.quick or crew.closed):
                    break

    def _one_by_one(self, crew: Crew, span: Span, first: int) -> Iterator[list[DataBatch]]:
        for block in span.requested(span.blocks(first, self.budget.block_batches)):
            try:
                batches = self.pipeline.one_by_one(*span.gather(block))
            except Exception:
                yield from self._before_fault(crew, span, block)
                raise
            yield from batches

    def _on_threads(self, crew: Crew, span: Span, blocks: Iterator[range]) -> Preparations:
        def measured(call: Call[Prepared]) -> Prepared:
            prepared = call.result()
            self._ahead.allow_for(self.pipeline.size_of(prepared[0]))
            return prepared

        calls = self._ahead.calls(crew, span.prepare, blocks)
        return ((block, partial(measured, call)) for block, call in calls)

    def _delivered(self, crew: Crew, span: Span, blocks: Preparations) -> Iterator[list[DataBatch]]:
        for block, prepare in blocks:
            try:
                batches = self.pipeline.deliver(*prepare())
            except Exception:
                yield from self._before_fault(crew, span, block)
                raise  # Even if the fault has passed: it is the user's to know of.
            yield batches

    def _before_fault(self, crew: Crew, span: Span, block: range) -> Iterator[list[DataBatch]]:
        """Yield a failed block's batches before the one at fault, by reading each alone."""
        crew.close()
        for batch in span.suspects(block)[:-1]:
            yield [self.one(span.epoch, batch)]


class _Stopwatch:
    """Divides the time since it was made into the loop's own work and its waiting."""

    def __init__(self) -> None:
        self._began, self._working = time.perf_counter(), 0.0

    @property
    def mostly_waiting(self) -> bool:
        return 2 * self._working < time.perf_counter() - self._began

    def timing(self, blocks: Iterator[list[DataBatch]]) -> Iterator[list[DataBatch]]:
        """Pass on blocks, and count the time for which the loop keeps each as its work."""
        for batches in blocks:
            handed = time.perf_counter()
            yield batches
            self._working += time.perf_counter() - handed
