"""Which stored rows a store has, and in which slots."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ndbatch.allocation import allocate, computed, stretches
from ndbatch.arrays import Array, DType, RowList, Rows, at, index_dtype, pointers_for, ranges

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
