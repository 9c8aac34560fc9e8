"""What an iterator's fields need from one source: which stored rows, and how much memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ndbatch.allocation import allocate, computed, stretches
from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    disjoint,
    index_dtype,
    pointers_for,
    ranges,
    run_edges,
)
from ndbatch.columns import UnevenSpec
from ndbatch.lazy import cached_property
from ndbatch.plan import Selection
from ndbatch.sources import JOB_BYTES, RowGroups, RowMap, Source

# What a span's rows need is estimated from this many of them.
_SAMPLED_ROWS = 2**10
# What it takes for a moment to sort one run of stored rows.
_RUN_BYTES = 64


@dataclass(frozen=True, eq=False)
class Demand:
    """A source, and the distinct maps by which fields draw on it."""

    source: Source
    row_maps: tuple[RowMap | None, ...]
    #: About what the Python objects in a stored row take.
    object_bytes: int = 0
    #: About how much one job decodes.
    job_bytes: int = JOB_BYTES
    #: About how much of the source's stated size its rows take, where that is only a bound.
    share: float = 1.0

    @cached_property
    def plain(self) -> bool:
        """Whether the fields' rows are the stored rows."""
        return self.row_maps == (None,)

    @cached_property
    def single(self) -> bool:
        """Whether all the fields make a row from one and the same stored row."""
        (row_map, *others) = self.row_maps
        return not others and (row_map is None or row_map.length == 1)

    @property
    def run_count(self) -> int:
        """The runs of stored rows that one row needs."""
        return sum(row_map.run_count if row_map else 1 for row_map in self.row_maps)

    @property
    def run_number_bytes(self) -> int:
        """The memory that one row's runs take while a span is laid out."""
        return 0 if self.plain else _RUN_BYTES * self.run_count // (8 if self.single else 1)

    @property
    def even(self) -> bool:
        """Whether a span's memory follows from its number of rows alone."""
        return self.plain and not isinstance(self.source.spec, UnevenSpec)

    @property
    def groups(self) -> RowGroups:
        """The row groups of a source that has them."""
        assert self.source.groups is not None
        return self.source.groups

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

    def rows_each(self, selection: Selection, scattered: bool) -> float:
        """Return about how many stored rows one more row adds to a span."""
        if self.single:
            return 1
        middle = max(0, len(selection) - _SAMPLED_ROWS) // 2
        rows = selection.at(np.arange(middle, min(middle + _SAMPLED_ROWS, len(selection))))
        groups = rows[:: -(-len(rows) // 8), None] if scattered else [rows]
        counts = [(stops - starts).sum() for starts, stops in map(self.union, groups)]
        return float(np.mean(counts)) / len(groups[0])

    def stored_bytes(self, stored: RowList) -> int:
        """Return the memory for these stored rows."""
        size = self.source.spec.bytes_of(stored) + len(stored) * self.object_bytes
        return size if self.share == 1 else int(size * self.share) + len(stored) * 8

    def run_bytes(self, starts: Rows, stops: Rows) -> Rows:
        """Return the memory for each run of stored rows, or a bound on it."""
        return self.source.spec.run_bytes(starts, stops) + (stops - starts) * self.object_bytes

    def firsts(self, rows: Rows) -> Rows:
        """Return a stored row that each of `rows` needs."""
        if (row_map := self.row_maps[0]) is None:
            return rows
        return computed(len(rows), np.int64, lambda s: row_map.runs(rows[s])[0][:, 0])

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the runs of stored rows that `rows` need, with `run_count` for each."""
        runs = [m.runs(rows) if m else (rows[:, None], rows[:, None] + 1) for m in self.row_maps]
        starts, stops = (np.concatenate(ends, 1).reshape(-1) for ends in zip(*runs, strict=True))
        return starts, stops

    def union(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return ascending runs, some of them empty, with each stored row that `rows` need once."""
        return disjoint(*self.runs(rows))

    def stored(self, rows: Rows) -> RowList:
        """Return the stored rows that `rows` need, ascending and without repeats."""
        if self.single:
            return np.unique(self.firsts(rows)).astype(self.number_dtype, copy=False)
        starts, stops = self.union(rows)
        if (count := int((stops - starts).sum())) == stops[-1] - starts[0]:
            return range(starts[0], stops[-1])
        stored, done = allocate((count,), self.number_dtype), 0
        for some in stretches_of_ranges(starts, stops):
            stored[done : (done := done + len(some))] = some
        return stored

    def first_groups(self, rows: Rows) -> Rows:
        """Return a group that each of `rows` needs."""
        return self.groups.of(self.firsts(rows))

    def first_needs(self, rows: Rows) -> tuple[Rows, Array]:
        """Return the groups that `rows` need, and for each the first place in `rows` that does."""
        if self.single:
            groups, places = sort_with_places(self.first_groups(rows))
        else:
            starts, stops = self.runs(rows)
            first, end = self.groups.of(starts), self.groups.of(stops - 1) + 1
            groups, places = sort_with_places(ranges(first, end))
            places = (end - first).cumsum().searchsorted(places, "right") // self.run_count
        firsts = run_edges(groups)[:-1]
        return groups[firsts], places[firsts]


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


def stretches_of_ranges(starts: Rows, stops: Rows) -> Iterator[Rows]:
    """Yield `ranges(starts, stops)` a stretch at a time."""
    edges = pointers_for(stops - starts)
    for stretch in stretches(int(edges[-1])):
        low, high = edges.searchsorted([stretch.start + 1, stretch.stop]).tolist()
        lengths = np.diff(edges[low - 1 : high + 1].clip(stretch.start, stretch.stop))
        shifts = starts[low - 1 : high] - edges[low - 1 : high]
        yield shifts.repeat(lengths) + np.arange(stretch.start, stretch.stop)
