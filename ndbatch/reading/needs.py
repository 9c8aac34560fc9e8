"""Which stored rows an iterator's fields need from one source, and in which slots they lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ndbatch.arrays import (
    STRETCH,
    Array,
    DType,
    RowList,
    Rows,
    allocate,
    at,
    computed,
    disjoint,
    index_dtype,
    pointers_for,
    ranges,
    run_edges,
    stretches,
)
from ndbatch.columns import UnevenSpec
from ndbatch.lazy import cached_property
from ndbatch.plan import Plan, Selection
from ndbatch.reading.policy import SLOT_BYTES
from ndbatch.sources import JOB_BYTES, RowGroups, RowMap, Source
from ndbatch.storage import layout

# --------------------------------------------------------------------------------------------------
# Which stored rows a store has, and in which slots.

#: What a run takes to be remembered.
RUN_BYTES = 16
# More rows of one group than this lie on most of its pages, so they are not worth listing.
_LISTED_ROWS = 2**10


class RowRuns:
    """Ascending runs of rows, end to end. Windows of narrow rows are too many to list."""

    def __init__(self, starts: Rows, stops: Rows) -> None:
        self.starts, self.first_slots = starts, pointers_for(stops - starts)

    @property
    def stops(self) -> Rows:
        """The row after each run."""
        return self.starts + np.diff(self.first_slots)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return len(self.starts) * RUN_BYTES

    def __len__(self) -> int:
        return int(self.first_slots[-1])


#: Ascending rows without repeats.
StoredRows: TypeAlias = "RowList | RowRuns"


def slots_of(rows: StoredRows, stored: Rows) -> Rows:
    """Return where stored rows are, or would be, among `rows`."""
    if isinstance(rows, range):
        return stored - rows.start if rows.start else stored
    if isinstance(rows, RowRuns):
        runs = (rows.starts.searchsorted(stored, "right") - 1).clip(0)
        slots: Rows = rows.first_slots.take(runs) + (stored - rows.starts.take(runs)).clip(0)
        np.minimum(slots, rows.first_slots[1:].take(runs), out=slots)
        return slots
    # With unlike types, numpy would convert all of `rows` for each search.
    return rows.searchsorted(stored.astype(rows.dtype, copy=False))


def rows_in(rows: StoredRows, starts: Rows, stops: Rows) -> RowList:
    """Return the stored rows of runs of slots."""
    if isinstance(rows, RowRuns):
        starts, stops = runs_in(rows, starts, stops)
        return range(starts[0], stops[0]) if len(starts) == 1 else ranges(starts, stops)
    return rows[starts[0] : stops[0]] if len(starts) == 1 else at(rows, ranges(starts, stops))


def runs_in(rows: StoredRows, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """Return runs that hold the stored rows of runs of slots. Of a long list they hold more."""
    if not isinstance(rows, RowRuns):
        first, last = at(rows, starts), at(rows, stops - 1)
        whole = (last - first == stops - 1 - starts) | (stops - starts > _LISTED_ROWS)
        listed = at(rows, ranges(starts[~whole], stops[~whole]))
        return np.append(first[whole], listed), np.append(last[whole], listed) + 1
    first = rows.first_slots.searchsorted(starts, "right") - 1
    end = rows.first_slots.searchsorted(stops)
    runs, counts = ranges(first, end), end - first
    shifts: Array = rows.starts[runs] - rows.first_slots[runs]
    low = np.maximum(rows.first_slots[runs], starts.repeat(counts))
    return low + shifts, np.minimum(rows.first_slots[runs + 1], stops.repeat(counts)) + shifts


def laid_out(stored: Rows, dtype: DType) -> tuple[RowList, Array | None, Array | None]:
    """Return the distinct rows in order, the slot of each of `stored`, and each slot's first place.

    For rows that follow one another, the last two are `None`.
    """
    count, run = len(stored), range(stored[0], stored[-1] + 1)
    if len(run) == count and all((stored[1:][s] > stored[s]).all() for s in stretches(count - 1)):
        return run, None, None
    stored, places = sort_with_places(stored)
    slots, done = allocate(places.shape, places.dtype), 0
    for stretch in stretches(count):
        own = stored[stretch]
        new = np.append(not done or own[0] != stored[done - 1], own[1:] != own[:-1])
        if done == stretch.start and new.all():
            slots[places[stretch]], done = np.arange(done, stretch.stop), stretch.stop
            continue
        slots[places[stretch]], end = new.cumsum() + (done - 1), done + int(new.sum())
        stored[done:end], places[done:end], done = own[new], places[stretch][new], end
    return computed(done, dtype, stored.__getitem__), slots, places[:done]


def sort_with_places(numbers: Array) -> tuple[Rows, Array]:
    """Return numbers, none of them negative, in order, with the place that each one had."""
    count, shift = len(numbers), len(numbers).bit_length()
    if int(numbers.max()).bit_length() + shift > 63:
        order = numbers.argsort(kind="stable")
        return numbers[order], order
    # With its place in its low bits, one plain sort does a stable `argsort` several times as fast.
    keys = allocate((count,), np.dtype(np.int64))
    np.left_shift(numbers, shift, out=keys, dtype=np.int64)
    for stretch in stretches(count):
        keys[stretch] |= np.arange(stretch.start, stretch.stop)
    keys.sort()
    places = allocate((count,), index_dtype(count))
    np.bitwise_and(keys, (1 << shift) - 1, out=places, casting="unsafe")
    keys >>= shift
    return keys, places


# --------------------------------------------------------------------------------------------------
# What an iterator's fields need from one source: which stored rows, and how much memory.

#: A box of whole chunks on the later axes of dense rows. `None` is all of each row.
Box: TypeAlias = "list[range] | None"

# What a span's rows need is estimated from this many of them.
_SAMPLED_ROWS = 2**10
# What it takes for a moment to sort one run of stored rows.
_SORTED_RUN_BYTES = 56
# About this many runs are worked out at a time.
_STRETCH_ROWS = 2**16


class EachRow(NamedTuple):
    """The stored rows that a row needs, the runs that they make, and the bytes to lay them out."""

    stored: float
    runs: float
    layout_bytes: int


@dataclass(frozen=True, eq=False)
class RowsNeeded:
    """A source, and the distinct maps by which fields draw on it."""

    source: Source
    row_maps: tuple[RowMap | None, ...]
    #: About what the Python objects in a stored row take.
    object_bytes: int = 0
    #: About how much one job decodes.
    job_bytes: int = JOB_BYTES
    #: About how much of the source's stated size its rows take, where that is only a bound.
    share: float = 1.0
    #: What one thread may hold of the rows on their way to a scratch file.
    step_bytes: int = 0
    #: How many of the source's row groups are read as one.
    merged: int = 1
    #: The memory for bytes that are on their way from a server.
    fetching_bytes: int = 8 * JOB_BYTES

    @cached_property
    def plain(self) -> bool:
        """Whether the fields' rows are the stored rows."""
        return self.row_maps == (None,)

    @cached_property
    def single(self) -> bool:
        """Whether all the fields make a row from one and the same stored row."""
        (row_map, *others) = self.row_maps
        return not others and (row_map is None or (row_map.length == 1 and not row_map.overlapping))

    @property
    def run_count(self) -> int:
        """The runs of stored rows that one row needs."""
        return sum(row_map.run_count if row_map else 1 for row_map in self.row_maps)

    @property
    def decodes_chunks(self) -> bool:
        """Whether to read a row again means decoding a chunk again."""
        groups = self.source.groups
        return bool(groups and groups.decoded_bytes and (self.source.chunked or groups.rows > 1))

    @cached_property
    def groups(self) -> RowGroups:
        """The row groups of a source that has them."""
        own = self.source.groups
        assert own is not None
        if self.merged == 1:
            return own
        edges = (
            None if own.edges is None else np.append(own.edges[: -1 : self.merged], own.edges[-1])
        )
        return RowGroups(own.rows * self.merged, own.decoded_bytes * self.merged, edges)

    @property
    def number_dtype(self) -> DType:
        """The smallest type that holds the number of stored rows."""
        return np.dtype(np.uint32 if self.source.spec.shape[0] < 2**32 else np.int64)

    def extent(self, selection: Selection) -> range:
        """Return a run of stored rows that has all those of the selection."""
        rows = selection.extent()
        extents = [row_map.extent(rows) if row_map else rows for row_map in self.row_maps]
        return range(min(each.start for each in extents), max(each.stop for each in extents))

    def row_bytes(self, selection: Selection) -> int:
        """Return the memory for an average one of the stored rows that the selection needs."""
        rows = selection.rows if self.plain else self.extent(selection)
        return -(-self.stored_bytes(rows) // len(rows))

    def each_row(self, selection: Selection, scattered: bool) -> EachRow:
        """Return about what one more row adds to a span, whose rows may be `scattered`."""
        if self.single:
            return EachRow(1, 1, 0 if self.plain else 8)
        middle = max(0, len(selection) - _SAMPLED_ROWS) // 2
        rows = selection.at(np.arange(middle, min(middle + _SAMPLED_ROWS, len(selection))))
        samples = rows[:: -(-len(rows) // 8), None] if scattered else rows[None]
        found = list(map(self.union, samples))
        stored = sum(int((stops - starts).sum()) for starts, stops in found) / samples.size
        runs = sum(len(starts) for starts, _ in found) / samples.size
        return EachRow(max(1, stored), max(1, runs), 8 + int(_SORTED_RUN_BYTES * runs))

    def stored_bytes(self, stored: StoredRows) -> int:
        """Return the memory for these stored rows."""
        stored = range(len(stored)) if isinstance(stored, RowRuns) else stored
        size = self.source.spec.bytes_of(stored) + len(stored) * self.object_bytes
        return size if self.share == 1 else int(size * self.share) + len(stored) * 8

    def span_bytes(self, rows: Rows) -> int:
        """Return what a store for a span of `rows` takes, by their true sizes."""
        if self.single:
            return self.stored_bytes(self.firsts(rows)) + len(rows) * SLOT_BYTES
        starts, stops = self.union(rows)
        return int(self.run_bytes(starts, stops).sum() * self.share) + len(starts) * RUN_BYTES

    def mean_bytes(self, rows: Rows) -> float:
        """Return the stored bytes that one of `rows` is made from, on average."""
        spec, uneven = self.source.spec, isinstance(self.source.spec, UnevenSpec)
        each = spec.bytes_of(self.firsts(rows)) / len(rows) if uneven else spec.bytes_of(range(1))
        return each * sum(row_map.length if row_map else 1 for row_map in self.row_maps)

    def kept_rows(self, selection: Selection, memory: int) -> StoredRows:
        """Return the stored rows to keep: the selection's extent, or its own if that saves room."""
        extent, each = self.extent(selection), self.each_row(selection, scattered=False)
        # A run of rows is the faster to gather from, even if some are not selected and not remote.
        whole = self.plain and isinstance(selection.rows, range) and len(selection) == len(extent)
        listed = len(selection) * (SLOT_BYTES + each.layout_bytes) <= memory
        fits = self.kept_bytes(extent) <= memory and not self.source.hints.remote
        if whole or fits or not (listed and self.source.groups):
            return extent
        own = self.stored(selection.every())
        # Beyond the buffer, a list takes memory and a search for each row, and saves only disk.
        saving = 1 if self.stored_bytes(own) <= memory else 2
        return own if saving * self.kept_bytes(own) < self.kept_bytes(extent) else extent

    def kept_bytes(self, stored: StoredRows) -> int:
        """Return what a store of these stored rows takes, with their numbers."""
        return self.stored_bytes(stored) + (0 if isinstance(stored, range) else stored.nbytes)

    def longest_group(self) -> int:
        """Return the rows in a large group. Groups of uneven rows are of one size in bytes."""
        if self.groups.edges is None or isinstance(self.source.spec, UnevenSpec):
            return self.groups.rows
        return int(np.diff(self.groups.edges).max())

    def group_uses(self, plan: Plan, count: int | None = None) -> float:
        """Return about how many of an epoch's rows, or of `count`, need any one group."""
        if self.source.groups is None:
            return 1
        each, rows = self.each_row(plan.selection, scattered=True), self.groups.rows
        groups = max(1, len(self.extent(plan.selection)) / rows)
        return (count or plan.size) * (each.runs + (each.stored - each.runs) / rows) / groups

    def boxes(self) -> list[Box]:
        """Return the fewest boxes of which a step can hold a group, as far as the chunks allow."""
        spec, starts = self.source.spec, self.source.chunk_starts
        if not starts:
            return [None]
        size = spec.bytes_of(range(min(self.longest_group(), spec.shape[0])))
        count = -(-size // max(self.step_bytes, self.source.hints.work_bytes))
        found = layout.boxes(spec.shape[1:], starts, count) if count > 1 else []
        return [*found] if len(found) > 1 else [None]

    def step_rows(self, boxes: int) -> int:
        """Return the most rows of one group that a step reads, in one of so many `boxes`."""
        spec = self.source.spec
        # That is never less than a chunk. The groups of uneven rows are small already.
        room = 2 * max(self.step_bytes, self.source.hints.work_bytes) * boxes
        size = 0 if isinstance(spec, UnevenSpec) else spec.bytes_of(range(1))
        return max(1, room // max(1, size))

    def groups_in(self, stored: RowList) -> tuple[Rows, Rows]:
        """Return the groups that hold ascending stored rows, and the first place of each."""
        if isinstance(stored, range):
            first, last = self.groups.of(np.array([stored[0], stored[-1]])).tolist()
            groups = np.arange(first, last + 1)
            return groups, (self.groups.bounds(groups, stored.stop)[0] - stored.start).clip(0)
        starts = [np.zeros(1, np.int64)]
        for stretch in stretches(len(stored) - 1):
            own = self.groups.of(stored[stretch.start : stretch.stop + 1])
            starts.append(np.flatnonzero(own[1:] != own[:-1]) + (stretch.start + 1))
        places = np.concatenate(starts)
        return self.groups.of(stored[places]), places

    def run_bytes(self, starts: Rows, stops: Rows) -> Rows:
        """Return the memory for each run of stored rows, or a bound on it."""
        return self.source.spec.run_bytes(starts, stops) + (stops - starts) * self.object_bytes

    def firsts(self, rows: Rows) -> Rows:
        """Return a stored row that each of `rows` needs."""
        if (row_map := self.row_maps[0]) is None:
            return rows
        step = max(1, STRETCH // row_map.run_count)
        return computed(len(rows), np.int64, lambda s: row_map.runs(rows[s])[0][:, 0], step)

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the runs of stored rows that `rows` need, with `run_count` for each."""
        runs = [m.runs(rows) if m else (rows[:, None], rows[:, None] + 1) for m in self.row_maps]
        starts, stops = (np.concatenate(ends, 1).reshape(-1) for ends in zip(*runs, strict=True))
        return starts, stops

    def union(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return ascending runs that do not touch, with each stored row that `rows` need."""
        rows = np.sort(rows)  # Then most runs are merged within their stretch.
        found = [disjoint(*self.runs(rows[stretch])) for stretch in self._stretches(len(rows))]
        return disjoint(*map(np.concatenate, zip(*found, strict=True))) if found[1:] else found[0]

    def stored(self, rows: Rows) -> StoredRows:
        """Return the stored rows that `rows` need, ascending and without repeats."""
        if self.single:
            return np.unique(self.firsts(rows)).astype(self.number_dtype, copy=False)
        starts, stops = self.union(rows)
        if len(starts) == 1:
            return range(starts[0], stops[0])
        if isinstance(self.source.spec, UnevenSpec):
            return ranges(starts, stops).astype(self.number_dtype)
        return RowRuns(starts, stops)

    def first_groups(self, rows: Rows) -> Rows:
        """Return a group that each of `rows` needs."""
        return self.groups.of(self.firsts(rows))

    def first_uses(self, rows: Rows) -> tuple[Rows, Array]:
        """Return the groups that `rows` need, and for each the first place in `rows` that does."""
        if self.single:
            return _first_places(self.first_groups(rows))
        found = []
        for stretch in self._stretches(len(rows)):
            starts, stops = self.runs(rows[stretch])
            first, end = self.groups.of(starts), self.groups.of(stops - 1) + 1
            groups, places = _first_places(ranges(first, end))
            places = (end - first).cumsum().searchsorted(places, "right") // self.run_count
            found.append((groups, places + stretch.start))
        groups, places = map(np.concatenate, zip(*found, strict=True))
        groups, firsts = _first_places(groups)
        return groups, places[firsts]

    @cached_property
    def _groups_each(self) -> int:
        """About the most groups, or runs, that one row needs."""
        length = sum(row_map.length if row_map else 1 for row_map in self.row_maps)
        return max(self.run_count, length // (self.source.groups.rows if self.source.groups else 1))

    def _stretches(self, count: int) -> Iterator[slice]:
        return stretches(count, max(1, _STRETCH_ROWS // self._groups_each))


def _first_places(numbers: Rows) -> tuple[Rows, Array]:
    """Return the distinct numbers in order, with the first place that each one has."""
    numbers, places = sort_with_places(numbers)
    firsts = run_edges(numbers)[:-1]
    return numbers[firsts], places[firsts]
