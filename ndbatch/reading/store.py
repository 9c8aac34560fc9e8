"""The store: a slot for each of some stored rows, in memory or in a scratch file.

A store that is kept has all of a source's selected rows. Any other has those of one span, and in a
scratch file it is a *pile*. Its rows always ascend, so that a row group is one run of slots.

A source says what its stored rows are. They may be the steps of trajectories or boxes of volumes,
so nothing here limits the size of a row that is delivered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, picked, ranges, run_edges, spelled_out, stretches
from ndbatch.columns import MEMORY, Column, Csr, CsrSpec, Dense, DenseSpec, Space, dense_array
from ndbatch.columns.protocol import gather_crop, window_gatherer
from ndbatch.reading.needs import (
    Box,
    RowRuns,
    RowsNeeded,
    StoredRows,
    laid_out,
    rows_in,
    runs_in,
    slots_of,
    sort_with_places,
)
from ndbatch.reading.prefetch import Lookahead, Prefetcher
from ndbatch.reading.requests import Requests
from ndbatch.sources import Crop, RowMap, Source, SourceView
from ndbatch.stats import count_read
from ndbatch.storage.scratch import ScratchFile

# What a job spends on each row's numbers. It limits the narrow rows in a job.
_JOB_ROW_BYTES = 32
# If a span needs all its groups within this part of its rows, those beyond the first batch's are
# read in the file's order. Neighbours are then fetched together, and little is delayed.
_SOON = 4
# The size of chosen sparse columns is estimated from this many rows, and taken as a little more.
_SAMPLED_ROWS, _SHARE_MARGIN = 16, 1.15


@dataclass(frozen=True, slots=True)
class Jobs:
    """Row groups, divided into jobs. Job `j` has the groups from `edges[j]` to `edges[j + 1]`."""

    #: The groups, which ascend within a job, and the run of slots that each one fills.
    groups: Rows
    starts: Rows
    stops: Rows
    edges: Rows
    #: For each job, the first place in the span that needs it to have run. They ascend, so a batch
    #: waits only for its own groups and those of the batches before it.
    first_uses: Array

    def __len__(self) -> int:
        return len(self.first_uses)


class Store:
    """Slots for the stored `rows`. In a scratch file, each of `boxes` of them lies apart."""

    def __init__(
        self,
        needs: RowsNeeded,
        rows: StoredRows,
        space: Space = MEMORY,
        boxes: Sequence[Box] = (None,),
    ) -> None:
        self.needs, self.rows, self.boxes, self._space = needs, rows, boxes, space
        self._source, spec = needs.source, needs.source.spec
        sized = range(len(rows)) if isinstance(rows, RowRuns) else rows  # Those are of one size.
        specs = (spec if box is None else cast(DenseSpec, spec).cropped(box) for box in boxes)
        self._columns = [each.allocate(sized, space) for each in specs]

    @property
    def column(self) -> Column:
        """All its rows, if it has one box."""
        return self._columns[0]

    def take(self, slots: Array, crop: Crop | None = None) -> Column:
        """Return the rows in slots that have been filled, or a crop of dense ones."""
        self._source.check()
        slots = slots.astype(np.int64, copy=False)
        if len(self._columns) > 1:
            values = np.empty((len(slots), *self._source.spec.shape[1:]), self._source.spec.dtype)
            for box, column in zip(self.boxes, self._columns, strict=True):
                picked(values, box or ())[...] = dense_array(column).take(slots, 0)
            return Dense(values if crop is None else np.ascontiguousarray(picked(values, crop)))
        if crop is not None:
            return Dense(gather_crop(dense_array(self._columns[0]), slots, crop))
        return self._columns[0].take(slots)

    def find(self, stored: Rows, crop: Crop | None = None) -> Column:
        """As `take`, by stored row."""
        return self.take(slots_of(self.rows, stored), crop)

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        """As the source's. A run of stored rows is a run of slots."""
        each = [window_gatherer(dense_array(column), length) for column in self._columns]

        def gather(starts: Rows) -> Array:
            self._source.check()
            slots, spec = slots_of(self.rows, starts), self._source.spec
            if len(each) == 1:
                return each[0](slots)
            values = np.empty((len(starts), length, *spec.shape[1:]), spec.dtype)
            for box, windows in zip(self.boxes, each, strict=True):
                picked(values, box or (), 2)[...] = windows(slots)
            return values

        return gather

    def request(self, starts: Rows, stops: Rows) -> int:
        """Ask the system to fetch runs of stored rows from the scratch file."""
        assert isinstance(self._space, ScratchFile)
        starts, stops = self._slots(starts), self._slots(stops)
        runs = starts[stops > starts], stops[stops > starts]
        places = (place for column in self._columns for place in column.places(*runs))
        return sum(self._space.request(*place) for place in places)

    def jobs(self, groups: Rows, first_uses: Array, span_rows: int, first_batch: int) -> Jobs:
        """Return the jobs that fill ascending `groups`, which a span needs from `first_uses` on."""
        needs = self.needs
        low, high = needs.groups.bounds(groups, self._source.spec.shape[0])
        starts, stops = self._slots(low), self._slots(high)
        sizes = np.maximum(needs.run_bytes(low, high) // (high - low), _JOB_ROW_BYTES)
        sizes *= stops - starts
        del low, high
        if _SOON * int(first_uses.max()) < span_rows:
            first_uses = np.minimum(first_uses, first_batch)
        order = sort_with_places(first_uses)[1]
        sizes, uses = np.maximum(sizes[order], needs.groups.decoded_bytes), first_uses[order]
        # A large group is a job by itself, and the first batch's groups share none with the rest.
        large = sizes > needs.job_bytes // 2
        jobs = (sizes.cumsum() - sizes) // needs.job_bytes + (uses >= first_batch)
        jobs += 2 * large.cumsum() - large
        edges = run_edges(jobs)
        sizes[order] = jobs  # Now each group's job, in the order of the groups.
        order = sort_with_places(sizes)[1]
        return Jobs(groups[order], starts[order], stops[order], edges, uses[edges[:-1]])

    def runs(self, jobs: Jobs, low: int, high: int) -> tuple[Rows, Rows]:
        """Return the runs of stored rows that the jobs from `low` to `high` read."""
        groups = slice(jobs.edges[low], jobs.edges[high])
        return runs_in(self.rows, jobs.starts[groups], jobs.stops[groups])

    def fill(self, jobs: Jobs, job: int) -> Rows:
        """Run one job, and return its groups."""
        groups = slice(jobs.edges[job], jobs.edges[job + 1])
        starts, stops = jobs.starts[groups], jobs.stops[groups]
        if (starts[1:] == stops[:-1]).all():
            starts, stops = starts[:1], stops[-1:]
        if len(starts) > 1 or self._space is MEMORY:
            self._fill(starts, stops)
        else:  # Its rows pass through memory, which a group may outgrow.
            first, step = int(starts[0]), self.needs.step_rows(len(self.boxes))
            for each in stretches(int(stops[0]) - first, step):
                self._fill(np.array([first + each.start]), np.array([first + each.stop]))
        return jobs.groups[groups]

    def put(self, box: int, start: int, rows: Column) -> None:
        """Write one box of some rows, from the slot `start` on."""
        run = np.array([start]), np.array([start + rows.count()])
        self._columns[box].put(*run, rows, self._space)

    def _fill(self, starts: Rows, stops: Rows) -> None:
        rows = rows_in(self.rows, starts, stops)
        direct = len(starts) == 1 and self._space is MEMORY
        if direct and (room := self._columns[0].room(starts[0], stops[0])) is not None:
            return self._source.read_into(rows, room)
        for box, column in zip(self.boxes, self._columns, strict=True):
            column.put(starts, stops, read_box(self._source, rows, box), self._space)

    def _slots(self, stored: Rows) -> Rows:
        return slots_of(self.rows, stored).clip(0, len(self.rows))


class KeptStore(Store):
    """A store of all the selected rows, which is filled as they are first needed."""

    def __init__(
        self, needs: RowsNeeded, rows: StoredRows, space: Space, boxes: Sequence[Box]
    ) -> None:
        super().__init__(needs, rows, space, boxes)
        ends = np.array([0, len(rows) - 1])
        self._first, last = needs.groups.of(runs_in(rows, ends, ends + 1)[0]).tolist()
        #: For each group from the first to the last, whether it has rows that are not yet here.
        self.unfilled = np.full(last + 1 - self._first, isinstance(rows, range))
        if isinstance(rows, RowRuns):
            groups = ranges(needs.groups.of(rows.starts), needs.groups.of(rows.stops - 1) + 1)
            self.unfilled[groups - self._first] = True
        elif not isinstance(rows, range):
            self.unfilled[needs.groups.of(rows) - self._first] = True

    def jobs_for(self, rows: Rows, first_batch: int, unqueued: Array) -> Jobs | None:
        """Return the jobs that a span of `rows` needs of the `unqueued` groups, and mark those."""
        if not unqueued.any():
            return None
        groups, uses = self.needs.first_uses(rows)
        if not (new := unqueued[groups - self._first]).any():
            return None
        unqueued[groups - self._first] = False
        return self.jobs(groups[new], uses[new], len(rows), first_batch)

    def fill(self, jobs: Jobs, job: int) -> Rows:
        groups = super().fill(jobs, job)
        self.unfilled[groups - self._first] = False
        return groups


def span_store(needs: RowsNeeded, rows: Rows, first_batch: int) -> tuple[Store, Array | None, Jobs]:
    """Return a store in memory for a span's `rows`, their slots if known, and what fills it."""
    stored: StoredRows
    if not needs.single:
        stored, slots, (groups, uses) = needs.stored(rows), None, needs.first_uses(rows)
    else:
        stored, slots, firsts = laid_out(needs.firsts(rows), needs.number_dtype)
        groups, starts = needs.groups_in(stored)
        uses = starts if firsts is None else np.minimum.reduceat(firsts, starts)
        del firsts
    store = Store(needs, stored)
    return store, slots, store.jobs(groups, uses, len(rows), first_batch)


def take_now(
    source: Source, stored: Rows, prefetcher: Prefetcher | None = None, crop: Crop | None = None
) -> Column:
    """Return any rows of any source, read on this thread, after any requests to the disk."""
    if source.groups is None:
        # The system itself reads ahead of a map that is read in order, as one row by itself may be.
        if prefetcher and len(stored) > 1 and stored[-1] - stored[0] != len(stored) - 1:
            prefetcher.request_if_cold(stored, stored + 1)
        if source.hints.paged:
            count_read(source.spec.bytes_of(stored))
        return source.take(stored)
    store, slots, jobs = span_store(RowsNeeded(source, (None,)), stored, len(stored))
    for job in job_functions(store, jobs, prefetcher):
        job()
    return store.find(stored, crop) if slots is None else store.take(slots, crop)


def read_now(view: SourceView, rows: Rows, prefetcher: Prefetcher | None = None) -> Column:
    """As `take_now`, for a view's rows. `prefetcher` is for its first source."""
    sharing: dict[Source, list[RowMap | None]] = {}
    for leaf in view.leaves:
        sharing.setdefault(leaf.source, []).append(leaf.row_map)
    takes: dict[Source, Callable[..., Column]] = {}
    for source, row_maps in sharing.items():
        own = prefetcher if source is view.source else None
        takes[source] = partial(take_now, source, prefetcher=own)
        if source.groups and row_maps[1:]:  # Each chunk is decoded once for all of them.
            store, _, jobs = span_store(RowsNeeded(source, (*row_maps,)), rows, len(rows))
            for job in job_functions(store, jobs, own):
                job()
            takes[source] = store.find

    def reader(leaf: SourceView) -> Callable[[slice], Column]:
        windows = None if leaf.source.groups or prefetcher else leaf.source.window_gatherer
        return leaf.reader(takes[leaf.source], rows, None, windows)

    return view.combined(reader, rows)(slice(0, len(rows)))


def job_functions(
    store: Store, jobs: Jobs, prefetcher: Prefetcher | None
) -> list[Callable[[], None]]:
    """Return a function for each job. It first requests the rows of some jobs after its own."""
    if store.needs.source.hints.remote:
        requests = Requests(store.needs, partial(store.runs, jobs), len(jobs))
        return [partial(requests.run, n, partial(store.fill, jobs, n)) for n in range(len(jobs))]
    ahead = prefetcher and Lookahead(prefetcher, partial(store.runs, jobs), len(jobs), jobs=True)

    def run(job: int) -> None:
        if ahead and ahead.is_cold(job):
            ahead.reach(job, job + 1)
        store.fill(jobs, job)

    return [partial(run, job) for job in range(len(jobs))]


def read_box(source: Source, rows: RowList, box: Box) -> Column:
    """Return a box of ascending stored rows."""
    spec = source.spec
    if not isinstance(spec, DenseSpec):
        return source.take(spelled_out(rows))
    values = np.empty((len(rows), *(map(len, box) if box else spec.shape[1:])), spec.dtype)
    if box is None:
        source.read_into(rows, values)
    else:
        source.read_crop(spelled_out(rows), box, values)
    return Dense(values)


def sampled_share(source: Source, rows: range) -> float:
    """Return about how much of their bound these rows of a sparse source store."""
    sample, spec = spelled_out(rows[:: -(-len(rows) // _SAMPLED_ROWS)]), source.spec
    with suppress(Exception):  # The batch that needs the row will report it.
        found = take_now(source, sample)
        assert isinstance(found, Csr) and isinstance(spec, CsrSpec)
        return min(1.0, _SHARE_MARGIN * (len(found.data) + 1) / (spec.values_in(sample) + 1))
    return 1.0
