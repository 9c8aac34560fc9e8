"""Which stored rows a buffer holds, and in which slots."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, pointers_for, ranges

#: What a run takes to be remembered.
RUN_BYTES = 16


class HeldRuns:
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


#: Ascending rows, or rows in the order of the jobs that read them.
Held: TypeAlias = "RowList | HeldRuns"


def slots_of(held: Held, stored: Rows) -> Rows:
    """Return where stored rows are, or would be, among ascending rows."""
    if isinstance(held, range):
        return stored - held.start if held.start else stored
    if isinstance(held, HeldRuns):
        runs = (held.starts.searchsorted(stored, "right") - 1).clip(0)
        slots: Rows = held.first_slots.take(runs) + (stored - held.starts.take(runs)).clip(0)
        np.minimum(slots, held.first_slots[1:].take(runs), out=slots)
        return slots
    # With unlike types, numpy would convert all the held rows for each search.
    return held.searchsorted(stored.astype(held.dtype, copy=False))


def rows_at(held: Held, slots: Rows) -> Rows:
    """Return the stored rows that these slots are for."""
    if isinstance(held, HeldRuns):
        runs = held.first_slots[:-1].searchsorted(slots, "right") - 1
        return held.starts.take(runs) + slots - held.first_slots.take(runs)
    return slots + held.start if isinstance(held, range) else held.take(slots).astype(np.int64)


def rows_in(held: Held, start: int, stop: int) -> RowList:
    """Return the stored rows of a run of slots."""
    if not isinstance(held, HeldRuns):
        return held[start:stop]
    starts, stops = runs_in(held, np.array([start]), np.array([stop]))
    return range(starts[0], stops[0]) if len(starts) == 1 else ranges(starts, stops)


def runs_in(held: HeldRuns, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """Return the runs of stored rows that runs of slots are for."""
    first, end = (
        held.first_slots.searchsorted(starts, "right") - 1,
        held.first_slots.searchsorted(stops),
    )
    runs, counts = ranges(first, end), end - first
    shifts: Array = held.starts[runs] - held.first_slots[runs]
    low = np.maximum(held.first_slots[runs], starts.repeat(counts))
    return low + shifts, np.minimum(held.first_slots[runs + 1], stops.repeat(counts)) + shifts
