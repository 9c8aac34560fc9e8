"""Spans: the stretches of an epoch whose rows are planned, and read, together."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ndbatch.arrays import Array, Recycler, Rows, computed, stretches
from ndbatch.columns import Column
from ndbatch.plan import Epoch
from ndbatch.reading.batches import Gathered, Pipeline
from ndbatch.reading.budget import Budget, Input
from ndbatch.reading.needs import RowsNeeded
from ndbatch.reading.piles import Pile, Piles, listed_piles, scan_steps
from ndbatch.reading.policy import SLOT_BYTES, Way
from ndbatch.reading.prefetch import Lookahead, Prefetcher
from ndbatch.reading.store import KeptStore, job_functions, span_store
from ndbatch.sources import Gatherer, Source, SourceView
from ndbatch.stats import count_read
from ndbatch.storage.bytes import Unreachable
from ndbatch.storage.scratch import ScratchError
from ndbatch.text import progress_bar
from ndbatch.workers import Call, ThreadPool

# Blocks are sized for this many rows at a time.
_SIZED_ROWS = 2**16
# Among more blocks than this, one more costs little.
_MANY_BLOCKS = 8
# Rows may be this much larger than the average, or chance alone would often cost one more span.
_CHANCE = 1.03
# However long its rows are, a pile leaves room in a scan for this many of its size.
_LEAST_PILES = 4


class Fault(Exception):
    """A read that served many batches has failed. The one at fault comes before the batch `stop`.

    Those batches are then read one by one. If that shows nothing, `error` is raised, if any.
    """

    def __init__(self, stop: int, error: Exception | None) -> None:
        self.stop, self.error = stop, error


class Kept(NamedTuple):
    """A kept store, with the prefetcher for its scratch file if it has one."""

    store: KeptStore
    prefetcher: Prefetcher | None


@dataclass(frozen=True)
class Pass:
    """What the spans of one go through an epoch share."""

    epoch: Epoch
    pipeline: Pipeline
    budget: Budget
    pool: ThreadPool
    kept: dict[Source, Kept]
    #: For each kept store, the groups that are neither filled nor queued to be.
    unqueued: dict[Source, Array]

    def spans(self, first: int) -> Iterator[Span]:
        """Yield the spans from the batch `first` on. Each must be done with before the next."""
        budget, pool, end = self.budget, self.pool, self.epoch.end
        start, opens, piles = self.epoch.start_of(first), True, Piles()
        deals = any(each.way is Way.PILES for each in budget.inputs)
        coming: Call[Span] | None = None
        head = None
        while start < end:
            if coming is None:
                piles = self._dealt(start) if deals and not piles else piles
                span = self._span(start, piles.pop(start, {}), opens)
            else:
                span, coming = pool.result(coming), None
            start, opens, span.head = span.stop, False, head
            # The next scan needs the room of this one's piles.
            if budget.reads_ahead and start < end and (piles or not deals):
                coming = pool.submit(partial(self._span, start, piles.pop(start, {}), False))
            yield span
            head = span.finish()
            del span  # Its stores are freed before any others are made.

    def wait(
        self, calls: Sequence[Call[None]], jobs: Sequence[Callable[[], None]], stop: int
    ) -> None:
        """Wait for the `calls` of `jobs` that serve the positions before `stop`."""
        with progress_bar("decoding", len(calls), "step") as advance:
            for call, job in zip(calls, jobs, strict=True):
                try:
                    self.pool.result(call)
                except ScratchError:
                    raise
                except Unreachable as error:  # To look for a batch at fault would only wait again.
                    raise Fault(0, error) from None
                except Exception as error:
                    self.pool.close()
                    try:
                        job()
                    except Exception:
                        raise Fault(self.epoch.batch_at(stop - 1) + 1, None) from None
                    # It has passed, so no search would find it, but it is the user's to know of.
                    raise Fault(0, error) from None
                advance(1)

    def _span(self, start: int, piles: dict[Source, Pile], opens: bool) -> Span:
        return Span(self, start, self._rows_from(start), piles, opens)

    def _dealt(self, start: int) -> Piles:
        def spans(start: int) -> Iterator[tuple[int, Rows]]:
            while start < self.epoch.end:
                yield start, (rows := self._rows_from(start))
                start += len(rows)

        piles, stop = listed_piles(self.pool, self.budget, spans(start), self.epoch.end - start)
        steps = scan_steps(self.pool, self.budget, piles)
        self.wait(self.pool.submit_all(steps), steps, stop)
        return piles

    def _rows_from(self, start: int) -> Rows:
        """Return the rows of the span that starts at the position `start`."""
        epoch, size = self.epoch, self.epoch.plan.batch_size
        most = self.budget.span_batches * size
        held = [each.needs for each in self.budget.inputs if each.way is Way.HOLD]
        least = epoch.start_of(epoch.batch_at(start) + 1) - start
        stop = epoch.deck_end(start + least) if held else epoch.end
        whole_deck = stop <= start + most + size
        rows = epoch.rows(start, stop if whole_deck else start // size * size + most)
        # The rows of this span may be far longer than the average ones that it was sized for.
        dealt = [each.needs for each in self.budget.inputs if each.way is Way.PILES]
        count = _fitting(dealt, rows, self.budget.pile_bytes / _LEAST_PILES, least, size)
        room = (most + whole_deck * size) * (self.budget.row_bytes + SLOT_BYTES * len(held))
        count = _fitting(held, rows[:count], _CHANCE * room, least, size)
        if held and not epoch.plan.random and start + count < epoch.end:
            following = epoch.rows(start + count, start + count + 1)
            count = _at_group_edge(held, rows[:count], following, least)
        return rows if count == len(rows) else computed(count, np.int64, rows.__getitem__)


def _fitting(sources: list[RowsNeeded], rows: Rows, room: float, least: int, step: int) -> int:
    """Return how many of `rows` fit in `room`: all, or `least` and as many `step`s more as can."""

    def size(count: int) -> int:
        return sum(needs.span_bytes(rows[:count]) for needs in sources)

    counts = range(least, len(rows), step)
    if sources and counts and size(len(rows)) > room:
        return counts[max(0, bisect.bisect(counts, room, key=size) - 1)]
    return len(rows)


def _at_group_edge(held: list[RowsNeeded], rows: Rows, following: Rows, least: int) -> int:
    """Leave to the next span the last rows, if it will decode their group anyway."""
    needs = max(held, key=lambda each: each.groups.decoded_bytes)
    (group,), count = needs.first_groups(following), len(rows)
    for stretch in stretches(len(rows)):
        if (others := needs.first_groups(rows[::-1][stretch]) != group).any():
            count -= stretch.start + int(others.argmax())
            break
    return count if count >= least else len(rows)


class _Supply(NamedTuple):
    """Where a span has one source's rows."""

    #: Returns rows, given their entries in `slots` or, if there are none, their stored numbers.
    take: Callable[..., Column]
    gatherer: Gatherer
    slots: Array | None = None


class Span:
    """The `rows` of an epoch from the position `start` on, with their reads queued.

    It may end with a deck or a row group, and so inside a batch. That batch belongs to the next
    span, which gets this one's rows of it, with each field's values, as its `head`.

    Only in a span that `opens` a loop are the first batch's rows read ahead of their neighbours.
    It makes for a quick start, but leaves gaps in the reads that follow.
    """

    head: tuple[Rows, list[Column]] | None = None

    def __init__(
        self, shared: Pass, start: int, rows: Rows, piles: dict[Source, Pile], opens: bool
    ) -> None:
        self._pass, self._start, self._rows, self._opens = shared, start, rows, opens
        self.epoch, self.stop, budget = shared.epoch, start + len(rows), shared.budget
        #: The batches that end in this span.
        self.batches = range(self.epoch.batch_at(start), self.epoch.batch_at(self.stop))
        self._recycler = Recycler(2 * budget.threads + 3) if budget.ahead_bytes else None
        self._lookaheads: list[Lookahead] = []
        self._mapped_bytes = 0.0
        #: Whether the last block's rows had to be requested from the disk.
        self.cold = False
        # Each job of any source, after the first place in the span that needs it.
        jobs: list[tuple[int, Callable[[], None]]] = []
        urgent = self._place_of(self.batches.start + 1) if opens else 0
        supplies = {
            each.source: self._supply(each, piles.get(each.source), urgent, jobs)
            for each in budget.inputs
        }

        def reader(leaf: SourceView) -> Callable[[slice], Column]:
            own = supplies[leaf.source]
            return leaf.reader(own.take, rows, own.slots, own.gatherer)

        self._readers = [field.view.combined(reader, rows) for field in shared.pipeline.fields]
        jobs.sort(key=lambda job: job[0])
        self._first_uses, self._jobs = [use for use, _ in jobs], [job for _, job in jobs]
        self._calls, self._waited = shared.pool.submit_all(self._jobs), 0

    def blocks(self, length: int) -> Iterator[range]:
        """Divide its batches into runs of at most `length`, and request each one's rows.

        Only the last batch of a run may be short. Where rows must be read first, or may have to be,
        the first batch goes alone. While a file is cold the runs are shorter.
        """
        first, end, size = self.batches.start, self.batches.stop, self.epoch.plan.batch_size
        last = end - (self.epoch.evened and end == self.epoch.batches and first < end)
        stride = length * max(1, _SIZED_ROWS // (length * size))
        may_wait = self._opens and self._lookaheads and end - first > _MANY_BLOCKS * length
        second = first + (bool(self._calls or may_wait) and first < last)
        for low, high in itertools.pairwise(
            sorted({first, *range(second, last, stride), last, end})
        ):
            rows = self._rows[max(0, self._place_of(low)) : self._place_of(high)]
            step = self._pass.pipeline.block_batches(rows, length)
            while low < high:
                block = range(low, low + step if low + step < high else high)
                yield (block := self._requested(block) if self._lookaheads else block)
                low = block.stop

    def is_read(self, block: range) -> bool:
        """Say whether `wait` would return at once."""
        return all(call.done for call in self._calls[self._waited : self._jobs_for(block)])

    def wait(self, block: range) -> None:
        """Wait for the jobs that `block` needs."""
        if self._waited < len(self._calls):
            self._wait(self._jobs_for(block))

    def read_here(self, block: range) -> None:
        """Run all the jobs on this thread, for a span that is only `block`."""
        self._requested(block)
        for job in self._jobs:
            job()

    def gather(self, block: range, widest: bool = False) -> Gathered:
        """Take the rows of the batches in `block`, and cut them into those batches."""
        start_of = self.epoch.start_of
        low, high = start_of(block.start) - self._start, start_of(block.stop) - self._start
        rows, columns = self._take(slice(low if low > 0 else 0, high))
        if low < 0 and self.head is not None:
            rows = np.concatenate([self.head[0], rows])
            columns = [a.concat([a, b]) for a, b in zip(self.head[1], columns, strict=True)]
        return self._pass.pipeline.cut(rows, columns, self.epoch, block, widest, self._recycler)

    def finish(self) -> tuple[Rows, list[Column]] | None:
        """Wait for all the reads, and return the next span's head."""
        self._wait(len(self._calls))
        if not (spare := self.stop - self.epoch.start_of(self.batches.stop)):
            return None
        rows, columns = self._take(slice(len(self._rows) - spare, len(self._rows)))
        # Copies, since ragged rows would keep this span's store alive.
        return rows, [column.concat([column]) for column in columns]

    def _supply(
        self,
        each: Input,
        pile: Pile | None,
        urgent: int,
        queue: list[tuple[int, Callable[[], None]]],
    ) -> _Supply:
        """Return where a source's rows will be, and add the jobs that put them there to `queue`."""
        needs, source, rows, slots = each.needs, each.source, self._rows, None
        if pile is not None:
            (store, slots), jobs = pile, None
            store.request(np.array([0]), np.array(source.spec.shape[:1]))
        elif source.groups is None:
            self._look_ahead(needs, each.prefetcher)
            self._mapped_bytes += source.hints.paged and needs.mean_bytes(rows)
            return _Supply(source.take, source.window_gatherer)
        elif kept := self._pass.kept.get(source):
            store = kept.store
            jobs = kept.store.jobs_for(rows, urgent, self._pass.unqueued[source])
            self._look_ahead(needs, kept.prefetcher)
        else:
            store, slots, jobs = span_store(needs, rows, urgent)
        if jobs is not None:
            functions = job_functions(store, jobs, each.prefetcher)
            queue += zip(jobs.first_uses.tolist(), functions, strict=True)
        return _Supply(store.find if slots is None else store.take, store.window_gatherer, slots)

    def _look_ahead(self, needs: RowsNeeded, prefetcher: Prefetcher | None) -> None:
        if prefetcher is not None:
            rows = self._rows
            self._lookaheads.append(
                Lookahead(prefetcher, lambda a, b: needs.runs(rows[a:b]), len(rows), jobs=False)
            )

    def _requested(self, block: range) -> range:
        """Request from the disk the rows that `block` gathers, and return the batches covered."""
        low, size = max(0, self._place_of(block.start)), self.epoch.plan.batch_size
        self.cold = bool(cold := [each for each in self._lookaheads if each.is_cold(low)])
        if cold:
            block = block[: max(1, min(each.step for each in cold) // size)]
            for each in cold:
                each.reach(low, self._place_of(block.stop))
        return block

    def _wait(self, count: int) -> None:
        if count > (done := self._waited):
            self._pass.wait(self._calls[done:count], self._jobs[done:count], self.stop)
            self._waited = count

    def _jobs_for(self, block: range) -> int:
        return bisect.bisect_left(self._first_uses, self._place_of(block.stop))

    def _place_of(self, batch: int) -> int:
        return self.epoch.start_of(batch) - self._start

    def _take(self, stretch: slice) -> tuple[Rows, list[Column]]:
        rows, columns = self._rows[stretch].copy(), [read(stretch) for read in self._readers]
        if self._mapped_bytes:
            count_read(round(self._mapped_bytes * len(rows)))
        return rows, columns
