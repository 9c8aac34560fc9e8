"""A buffer of stored rows, and the jobs that fill it.

Row groups are read in the order in which a span first needs them. So a batch waits only for its
own groups and those of the batches before it, and no extra pass is spent on starting quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndbatch.allocation import allocate, computed, stretches
from ndbatch.arrays import Array, Rows, pointers_for, ranges, run_edges, spelled_out
from ndbatch.columns import Column, Dense, dense_array
from ndbatch.columns.memory import gather_crop, window_gatherer
from ndbatch.sources import Crop, Source
from ndbatch.spans.demand import Demand, sort_with_places
from ndbatch.spans.held import Held, HeldRuns, rows_at, rows_in, runs_in, slots_of

# What a job spends on each row's numbers. It limits the narrow rows in a job.
_JOB_ROW_BYTES = 32
_LISTED_ROWS = 2**10
# If a span needs all its groups within this part of its rows, those beyond the first batch's are
# read in the file's order. Neighbours are then fetched together, and little is delayed.
_SOON = 4


class SpanShape(NamedTuple):
    """The number of rows in a span, and in its first batch."""

    rows: int
    first_batch: int


@dataclass(frozen=True, slots=True)
class Reads:
    """Row groups dealt out as jobs. Job `j` has the groups from `edges[j]` to `edges[j + 1]`."""

    #: The groups, which ascend within a job, and the run of slots that each one fills.
    groups: Rows
    starts: Rows
    stops: Rows
    edges: Rows
    #: For each job, the first place in the span that needs it to have run. They ascend.
    needs: Array

    @classmethod
    def deal(
        cls, demand: Demand, groups: Rows, slots: tuple[Rows, Rows], needs: Array, span: SpanShape
    ) -> Reads:
        """Deal out ascending `groups`, first needed at `needs`, in jobs of the demand's size."""
        low, high = demand.groups.bounds(groups, demand.source.spec.shape[0])
        sizes = np.maximum(demand.run_bytes(low, high) // (high - low), _JOB_ROW_BYTES)
        sizes *= np.minimum(slots[1] - slots[0], high - low)
        del low, high
        if _SOON * int(needs.max()) < span.rows:
            needs = np.minimum(needs, span.first_batch)
        order = sort_with_places(needs)[1]
        sizes, needs = np.maximum(sizes[order], demand.groups.decoded_bytes), needs[order]
        # A large group is a job by itself, and the first batch's groups share none with the rest.
        alone = sizes > demand.job_bytes // 2
        jobs = (sizes.cumsum() - sizes) // demand.job_bytes + (needs >= span.first_batch)
        jobs += 2 * alone.cumsum() - alone
        edges = run_edges(jobs)
        sizes[order] = jobs  # Now each group's job, in the order of the groups.
        order = sort_with_places(sizes)[1]
        return cls(groups[order], slots[0][order], slots[1][order], edges, needs[edges[:-1]])

    def job(self, number: int) -> slice:
        """Return which of the groups are one job's."""
        return slice(self.edges[number], self.edges[number + 1])


class Buffer:
    """A slot for each of the stored rows `held`. No row is held twice."""

    def __init__(self, source: Source, held: Held) -> None:
        rows = range(len(held)) if isinstance(held, HeldRuns) else held  # Those are of one size.
        self._source, self._held, self._column = source, held, source.spec.allocate(rows)

    def take(self, slots: Array, crop: Crop | None = None) -> Column:
        """Return the rows in slots that have been filled, or a crop of dense ones."""
        self._source.check()
        if crop is not None:
            return Dense(gather_crop(dense_array(self._column), slots, crop))
        return self._column.take(slots.astype(np.int64, copy=False))

    def find(self, stored: Rows, crop: Crop | None = None) -> Column:
        """As `take`, by stored row, if `held` ascends."""
        return self.take(slots_of(self._held, stored), crop)

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        """As the source's, if `held` ascends. A run of stored rows is then a run of slots."""
        from_slots = window_gatherer(dense_array(self._column), length)

        def gather(starts: Rows) -> Array:
            self._source.check()
            return from_slots(slots_of(self._held, starts))

        return gather

    def runs(self, reads: Reads, low: int, high: int) -> tuple[Rows, Rows]:
        """Return the runs of stored rows that the jobs from `low` to `high` read."""
        groups = slice(reads.edges[low], reads.edges[high])
        starts, stops = reads.starts[groups], reads.stops[groups]
        if isinstance(self._held, range):
            return rows_at(self._held, starts), rows_at(self._held, stops)
        if isinstance(self._held, HeldRuns):
            return runs_in(self._held, starts, stops)
        first, last = rows_at(self._held, starts), rows_at(self._held, stops - 1)
        # Many rows of one group lie on most of its pages, so they are not worth listing.
        whole = (last - first == stops - 1 - starts) | (stops - starts > _LISTED_ROWS)
        rows = rows_at(self._held, ranges(starts[~whole], stops[~whole]))
        return np.append(first[whole], rows), np.append(last[whole], rows) + 1

    def fill(self, reads: Reads, job: int) -> None:
        """Run one job."""
        starts, stops = reads.starts[reads.job(job)], reads.stops[reads.job(job)]
        if (starts[1:] != stops[:-1]).any():
            held = self._held
            scattered = (
                ranges(*runs_in(held, starts, stops))
                if isinstance(held, HeldRuns)
                else rows_at(held, ranges(starts, stops))
            )
            self._column.put(starts, stops, self._source.take(scattered))
            return
        rows = rows_in(self._held, starts[0], stops[-1])
        if (room := self._column.room(starts[0], stops[-1])) is not None:
            self._source.read_into(rows, room)
        else:
            self._column.put(starts[:1], stops[-1:], self._source.take(spelled_out(rows)))


def ascending_layout(
    demand: Demand, held: Held, groups: Rows, needs: Array, span: SpanShape
) -> Reads:
    """Return the reads of `groups` into a buffer whose rows ascend."""
    low, high = demand.groups.bounds(groups, demand.source.spec.shape[0])
    slots = slots_of(held, low).clip(0), slots_of(held, high).clip(None, len(held))
    return Reads.deal(demand, groups, slots, needs, span)


def job_layout(demand: Demand, stored: Rows, first_batch: int) -> tuple[Array, Array, Reads]:
    """Return a buffer's rows, the slot of each of `stored`, and the reads.

    Each job gets one run of slots, so that it writes its rows with one copy or none.
    """
    stored, places = sort_with_places(stored)
    edges = np.append(np.flatnonzero(_run_starts(stored, demand.groups.of)), len(stored))
    groups, needs = demand.groups.of(stored[edges[:-1]]), np.minimum.reduceat(places, edges[:-1])
    span = SpanShape(len(stored), first_batch)
    reads = Reads.deal(demand, groups, (edges[:-1], edges[1:]), needs, span)
    distinct = _run_starts(stored, np.asarray)
    held = allocate((int(np.count_nonzero(distinct)),), demand.number_dtype)
    slots, count = allocate(places.shape, places.dtype), 0
    for moved in _stretches_of_ranges(reads.starts, reads.stops):
        rows = stored.take(moved)
        if len(held) == len(stored):
            numbers = np.arange(count, count + len(rows), dtype=slots.dtype)
        else:
            new = distinct.take(moved)
            rows, numbers = rows[new], new.cumsum(dtype=slots.dtype) + (count - 1)
        slots[places.take(moved)] = numbers
        held[count : (count := count + len(rows))] = rows
    edges = np.append(slots[places[reads.starts]], count).astype(np.int64, copy=False)
    return held, slots, Reads(reads.groups, edges[:-1], edges[1:], reads.edges, reads.needs)


def _run_starts(values: Array, label: Callable[[Array], Array]) -> Array:
    """Say of each value whether it is the first of a run with one label."""

    def starts(stretch: slice) -> Array:
        labels = label(values[max(0, stretch.start - 1) : stretch.stop])
        changes: Array = labels[1:] != labels[:-1]
        return changes if stretch.start else np.append(True, changes)

    return computed(len(values), bool, starts)


def _stretches_of_ranges(starts: Rows, stops: Rows) -> Iterator[Rows]:
    """Yield `ranges(starts, stops)` a stretch at a time."""
    edges = pointers_for(stops - starts)
    for stretch in stretches(int(edges[-1])):
        low, high = edges.searchsorted([stretch.start + 1, stretch.stop]).tolist()
        lengths = np.diff(edges[low - 1 : high + 1].clip(stretch.start, stretch.stop))
        shifts = starts[low - 1 : high] - edges[low - 1 : high]
        yield shifts.repeat(lengths) + np.arange(stretch.start, stretch.stop)
