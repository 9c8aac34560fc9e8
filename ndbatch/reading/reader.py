"""Reading an epoch ahead of the loop: spans are planned, and blocks of batches cut from them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.backends import Adapter
from ndbatch.batch import DataBatch
from ndbatch.columns import MEMORY, Column, CsrSpec, RaggedSpec, object_bytes
from ndbatch.lazy import cached_property
from ndbatch.plan import Epoch, Plan, Selection, StoredInput, leader_of, with_decks
from ndbatch.reading.ahead import Preparer
from ndbatch.reading.batches import PINNED_BYTES, Gathered, Pipeline, Transform
from ndbatch.reading.budget import (
    BUFFER_BYTES,
    Budget,
    Input,
    Limits,
    allocate,
    buffer_for_all_cores,
    prefetcher_for,
)
from ndbatch.reading.fields import Field
from ndbatch.reading.needs import RowsNeeded
from ndbatch.reading.policy import Way
from ndbatch.reading.prefetch import Prefetcher
from ndbatch.reading.spans import Fault, Kept, Pass, Span
from ndbatch.reading.store import KeptStore, read_now, take_now
from ndbatch.sources import Source, SourceView, hdf5, inside_array_like
from ndbatch.storage.scratch import ScratchError
from ndbatch.workers import ThreadPool

_SETTLING_JOBS = 4


@dataclass(frozen=True)
class ReaderArguments:
    """A `Reader`'s arguments, held until `num_parts="auto"` is known."""

    fields: list[Field]
    layout: str
    transform: Transform | None
    adapter: Adapter
    limits: Limits
    #: Opens the fields' inputs again, since a copy holds no source and no store.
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
                plan = with_decks(plan, inputs, place, self.limits.buffer_bytes)
                leader = fields[place]
        self.adapter.accept_parts(plan.parts, plan.part, plan.batch_size, plan.tail == "keep")
        pipeline = Pipeline(fields, self.layout, plan, self.transform, self.adapter)
        return plan, Reader(pipeline, plan, leader, self.limits, made_from)


class Reader:
    """Makes the batches of any epoch. It holds the rows that are kept, but no position."""

    def __init__(
        self,
        pipeline: Pipeline,
        plan: Plan,
        leader: Field | None,
        limits: Limits,
        made_from: tuple[ReaderArguments, Plan] | None = None,
    ) -> None:
        self.pipeline, self._limits, self._made_from = pipeline, limits, made_from
        #: The field whose chunks are shuffled.
        self.leader = leader
        self._allocate = partial(allocate, pipeline, plan, leader)
        # The stores that last from one epoch to the next, with the stamps that they are good for.
        self._kept: dict[Source, tuple[Kept, Hashable]]
        self._spend(self._allocate(limits))
        # glibc hands freed memory back, to be faulted in again for the next block or job, until it
        # has seen a larger allocation freed. This one is never touched, so it costs nothing.
        np.empty(
            _SETTLING_JOBS * max(each.needs.job_bytes for each in self.budget.inputs), np.uint8
        )

    def __getstate__(self) -> dict[str, Any]:
        assert self._made_from is not None
        return {"_made_from": (self._made_from[0].unopened(), self._made_from[1])}

    def __getattr__(self, name: str) -> Any:
        """A copy opens its inputs when it is first used, when all of a pickle has been loaded."""
        if name.startswith("__") or "pipeline" in vars(self) or "_made_from" not in vars(self):
            raise AttributeError(name)
        arguments, plan = vars(self)["_made_from"]
        vars(self).update(vars(arguments.open(plan)[1]))
        return getattr(self, name)

    def feed(self, epoch: Epoch, first: int) -> Generator[list[DataBatch], None, None]:
        """Yield the batches from `first` on, a block at a time. Closing it ends its threads."""
        self._with_more_scratch()
        while first < epoch.batches:
            pool = ThreadPool(0 if inside_array_like() else self.budget.threads)
            stop, errors, span = first, [], None
            try:
                for span in self._pass(epoch, pool, self._stores(whole=True)).spans(first):
                    for batches in self._preparer.batches(pool, span):
                        first += len(batches)
                        yield batches
                    span = None
            except ScratchError:
                self._with_less_scratch()
            except Fault as fault:
                stop, errors = fault.stop, [fault.error] if fault.error else []
            finally:
                pool.close()
            del span
            while first < stop:
                yield [self._alone(epoch, first, {})]
                first += 1
            if errors:  # Even if the fault has passed: it is the user's to know of.
                raise errors.pop()

    def one(
        self, epoch: Epoch, batch: int, *, widest: bool = False, only_row: int | None = None
    ) -> DataBatch:
        """Read one batch by itself, on this thread and without a scan.

        For a look at its shapes, `widest` pads it as far as any batch is, and `only_row` puts that
        source row in all its places.
        """
        try:
            return self._alone(epoch, batch, self._stores(whole=False), widest, only_row)
        except ScratchError:
            return self._alone(epoch, batch, {}, widest, only_row)

    def close(self) -> None:
        """Drop the stores, and close the files that the sources opened."""
        if "pipeline" in vars(self):
            self._kept = {}
            for each in self.budget.inputs:
                each.source.close()

    def _alone(
        self,
        epoch: Epoch,
        batch: int,
        kept: dict[Source, Kept],
        widest: bool = False,
        only_row: int | None = None,
    ) -> DataBatch:
        start, block = epoch.start_of(batch), range(batch, batch + 1)
        rows = epoch.rows(start, epoch.start_of(batch + 1))
        rows = rows if only_row is None else np.full_like(rows, only_row)
        span = Span(self._pass(epoch, ThreadPool(0), kept), start, rows, {}, True)
        span.read_here(block)
        return self.pipeline.single(span.gather(block, widest))

    def _pass(self, epoch: Epoch, pool: ThreadPool, kept: dict[Source, Kept]) -> Pass:
        unqueued = {source: own.store.unfilled.copy() for source, own in kept.items()}
        return Pass(epoch, self.pipeline, self.budget, pool, kept, unqueued)

    def _stores(self, whole: bool) -> dict[Source, Kept]:
        """Return the kept stores.

        Only a `whole` pass makes a scratch file, or keeps rows that can change.
        """
        stores = {}
        for each in self.budget.inputs:
            if each.lasting and (whole or not each.in_scratch or each.source in self._kept):
                stores[each.source] = self._lasting(each)
            elif whole and each.way in (Way.KEEP, Way.KEEP_IN_SCRATCH):
                stores[each.source] = self._new_store(each)
        return stores

    def _lasting(self, each: Input) -> Kept:
        """Return a source's store, which is a new one if its files have been written to."""
        # A fork has memory of its own, but would share a scratch file with its parent.
        source, stamp = each.source, (each.source.stamp(), each.way is Way.KEEP or os.getpid())
        if source in self._kept and self._kept[source][1] == stamp:
            with suppress(OSError):  # Reading it anew raises that at the batch concerned.
                source.check(closed_files=True)
                return self._kept[source][0]
        self._kept.pop(source, None)
        self._kept[source] = (kept := self._new_store(each)), stamp
        return kept

    def _new_store(self, each: Input) -> Kept:
        if each.way is Way.KEEP:
            return Kept(KeptStore(each.needs, each.kept, MEMORY, each.boxes), None)
        file = self.budget.scratch_file(each.size)
        store = KeptStore(each.needs, each.kept, file, each.boxes)
        return Kept(store, Prefetcher(each.needs, store.request, self._limits.buffer_bytes))

    def _with_less_scratch(self) -> None:
        """Choose anew, since the disk has less room than it seemed to."""
        used = sum(each.size for each in self.budget.inputs if each.in_scratch)
        ceiling = min(used, self.budget.scratch_bytes) // 2  # It falls each time, down to none.
        self._kept, scratch = {}, replace(self._limits.scratch, ceiling=ceiling)
        self._spend(self._allocate(replace(self._limits, scratch=scratch)))

    def _with_more_scratch(self) -> None:
        """Choose anew if chunks are decoded again for want of room, which may have been freed."""
        now = self.budget
        if (
            now.folder
            and now.decodes > 1
            and (new := self._allocate(self._limits)).decodes < now.decodes
        ):
            self._spend(new)

    def _spend(self, budget: Budget) -> None:
        self._kept, self.budget, self._preparer = {}, budget, Preparer(self.pipeline, budget)


# --------------------------------------------------------------------------------------------------
# An input's rows for those who want no batches: one by one as samples, or a block at a time.

Indices: TypeAlias = "list[int] | range | Rows"
#: Why samples are read: for one batch, for a loop that may edit them as it goes, or all at once.
Purpose = Literal["batch", "loop", "all"]

# A pass over a view has at most this many rows in a block.
_SCANNED_ROWS = 2**16
_LEAST_BUFFER_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class SourceRows:
    """Sample `i` is row `i` of the `view`."""

    view: SourceView

    def __len__(self) -> int:
        return self.view.spec.shape[0]

    def getter(self, indices: Indices, purpose: Purpose) -> Callable[[int], Any]:
        """Return the way from a place in `indices` to its sample. A pass takes each in turn."""
        source = self.view.source
        if purpose == "batch":
            return self.read(indices).row
        scans = source.groups and source.chunked and (source.hints.stable or purpose == "all")
        samples = self._scanned(indices) if scans else iter(())

        def get(place: int) -> Any:
            with suppress(Exception):  # Then the rest are read singly, up to the sample at fault.
                return next(samples)
            return self.read(indices[place : place + 1]).row(0)

        if scans:  # Or Python's exit may drop it only after our modules have been cleared.
            weakref.finalize(get, _close_unless_running, samples)
        return get

    def read(self, indices: Indices) -> Column:
        """Return these rows."""
        return read_now(self.view, np.array(indices, np.int64), self._prefetcher)

    def _scanned(self, indices: Indices) -> Iterator[Any]:
        for column in scan_view(self.view, indices, threads=0):
            # Copies, or a sample that is kept would keep its whole block in memory.
            yield from (column.take(slot).row(0) for slot in np.arange(column.count())[:, None])

    @cached_property
    def _prefetcher(self) -> Prefetcher | None:
        needs = RowsNeeded(self.view.source, (None,))
        return prefetcher_for(needs, _LEAST_BUFFER_BYTES) if needs.source.hints.paged else None


def _close_unless_running(generator: Any) -> None:
    if not generator.gi_running:
        generator.close()


def scan_view(
    view: SourceView, indices: Indices | None = None, threads: int | None = None
) -> Generator[Column, None, None]:
    """Yield a view's rows, or those at `indices`, a megabyte at a time. There must be some."""
    sources = [leaf.source for leaf in view.leaves]
    chosen = range(view.spec.shape[0]) if indices is None else indices
    rows = Selection(chosen if isinstance(chosen, range) else np.asarray(chosen, np.int64))
    row_bytes = _field(view).row_bytes(rows)
    if view.spec.dtype.hasobject:
        row_bytes += object_bytes(SourceRows(view).read, rows.rows, view.source.hints.remote)
    size = min(max(1, PINNED_BYTES // max(1, row_bytes)), _SCANNED_ROWS)
    plan = Plan(rows, size, "keep", False, 0)
    # With room for a few row groups, each is decoded once.
    groups = 4 * sum(source.groups.decoded_bytes for source in sources if source.groups)
    room = min(max(_LEAST_BUFFER_BYTES, groups, *map(buffer_for_all_cores, sources)), BUFFER_BYTES)
    reader = column_reader([view], plan, Limits(threads, room))
    with closing(reader.feed(plan.epoch(0), 0)) as blocks:
        for block in blocks:
            yield from (column for (column,) in block)


def column_reader(views: Sequence[SourceView], plan: Plan, limits: Limits) -> Any:
    """Return a `Reader` each of whose batches is a list of these views' columns."""
    return Reader(
        _AsGathered([*map(_field, views)], "N", plan, None, Adapter()), plan, None, limits
    )


def _field(view: SourceView) -> Field:
    spec = view.spec
    width = 1 if isinstance(spec, RaggedSpec) else None  # They are not padded.
    return Field("data", "dataset", None, view, 0, spec.dtype, isinstance(spec, CsrSpec), width)


class _AsGathered(Pipeline):
    """Delivers each batch as its columns."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.most_batches = 1

    def cut(self, rows: Rows, columns: Any, epoch: Epoch, block: range, *_: Any) -> Gathered:
        return columns, rows, epoch, block

    def deliver(self, runs: Any, rows: Rows, epoch: Epoch, block: range) -> list[Any]:
        return [runs]
