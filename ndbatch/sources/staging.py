"""How a source serves a span: directly, staged for that span, or from a copy kept for good.

A slow source's rows are grouped by unit, so that each unit is read once for the span. The units
are read in the order in which the span first needs them. A batch therefore waits only for its
own units and those of the batches before it, and no extra pass is spent on starting quickly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Column, Rows, ranges
from ndbatch.sources.base import JOB_BYTES, DirectSource, Request, SlowSource, Source, allocate
from ndbatch.sources.csr import SparseStore, pointers_for, row_lengths
from ndbatch.sources.ragged import RaggedStore

_JOB_UNITS = 2**15


@dataclass(frozen=True, slots=True)
class Fetch:
    """One source's part in one span."""

    #: Return some of the span's rows, in memory that the caller owns.
    take: Callable[[Any], Column]
    #: Each job with the first position that needs it to have run, in that order.
    jobs: list[tuple[int, Callable[[], None]]]
    #: Whether `take` wants a slice of the span's positions, and not source rows.
    by_position: bool = False


#: From a span's rows, and how many of them are in its first batch, to its `Fetch`.
Fetcher = Callable[[Rows, int], Fetch]


def fetch_directly(source: DirectSource, rows: Rows, opening: int) -> Fetch:
    """Serve the span with no work ahead."""
    return Fetch(source.take, [])


def fetch_staged(source: SlowSource, rows: Rows, opening: int) -> Fetch:
    """Serve the span from a store that holds its rows unit by unit."""
    positions, edges = _group(source.unit_of(rows))
    needs = positions[edges[:-1]]
    units = source.unit_of(rows[needs])
    narrow = np.min_scalar_type(source.shape[0])
    slot_of = np.empty(len(rows), np.int32 if len(rows) < 2**30 else np.int64)
    starts, stops = source.bounds(units)
    # Where about every row of the units is wanted, they are held as stored: one copy a unit.
    whole = source.pointers is None and bool((stops - starts).sum() <= 1.02 * len(rows))
    if whole:
        counts, edges = np.diff(edges), pointers_for(stops - starts)
        slot_of[positions] = (edges[:-1] - starts).repeat(counts)
        del positions
        np.add(slot_of, rows, out=slot_of, casting="unsafe")  # The sum wraps back into range.
        held = ranges(starts, stops).astype(narrow)
    else:
        slot_of[positions] = np.arange(len(rows), dtype=slot_of.dtype)
        held = rows.astype(narrow)[positions]
        del positions
    store = _store(source, held)

    def read(groups: Rows) -> None:
        slots = edges[groups], edges[groups + 1]
        source.read(Request(units[groups], *slots, held, consecutive=whole), store)

    def take(part: slice) -> Column:
        source.check()
        return store.take(slot_of[part].astype(np.int64), 0)

    return Fetch(take, _jobs(source, needs, opening, read), by_position=True)


def read_now(source: Source, rows: Rows) -> Column:
    """Return `rows` of any source, read on this thread."""
    if isinstance(source, DirectSource):
        return source.take(rows)
    assert isinstance(source, SlowSource)
    fetch = fetch_staged(source, rows, len(rows))
    for _, job in fetch.jobs:
        job()
    return fetch.take(slice(None))


def rows_that_fit(source: Source, rows: Rows, room: int) -> int:
    """Return how many of `rows`, from the first, fit in the memory of `room` average rows."""
    if source.pointers is None:
        return len(rows)
    lengths = row_lengths(source.pointers, rows)
    # A little over the average is let pass, or chance alone would often cost one more span.
    most = 1.03 * room * int(source.pointers[-1]) / source.shape[0]
    return int(np.searchsorted(np.cumsum(lengths), most, "right"))


class Kept:
    """Serves every span from one copy of the `held` rows, filled as units are first needed.

    `held` is a run of rows, or an ascending array of rows without repeats.
    """

    def __init__(self, source: SlowSource, held: range | Rows) -> None:
        self._source, self._held = source, held
        self._store = _store(source, held)
        self._first_unit, last_unit = source.unit_of(np.array([held[0], held[-1]])).tolist()
        self._missing = np.ones(last_unit + 1 - self._first_unit, bool)

    def __call__(self, rows: Rows, opening: int) -> Fetch:
        if not self._missing.any():
            return Fetch(self._take, [])
        units = self._source.unit_of(rows)
        waiting = np.flatnonzero(self._missing[units - self._first_unit])
        positions, edges = _group(units[waiting])
        needs = waiting[positions[edges[:-1]]]
        wanted = units[needs]
        jobs = _jobs(self._source, needs, opening, lambda groups: self._read(wanted[groups]))
        return Fetch(self._take, jobs)

    def _take(self, rows: Rows) -> Column:
        self._source.check()
        return self._store.take(self._slots(rows), 0)

    def _read(self, units: Rows) -> None:
        source, held = self._source, self._held
        starts, stops = (self._slots(rows).clip(0, len(held)) for rows in source.bounds(units))
        request = Request(units, starts, stops, held, consecutive=isinstance(held, range))
        source.read(request, self._store)
        self._missing[units - self._first_unit] = False

    def _slots(self, rows: Rows) -> Rows:
        if isinstance(self._held, range):
            return rows - self._held.start if self._held.start else rows
        return np.searchsorted(self._held, rows)


def _store(source: Source, held: range | Array) -> Array | SparseStore | RaggedStore:
    if source.pointers is not None:
        return (RaggedStore if source.ragged else SparseStore)(source, held)
    return allocate((len(held), *source.shape[1:]), source.dtype)


def _group(units: Rows) -> tuple[Rows, Rows]:
    """Return the positions sorted by unit and then by position, and where each unit's run lies."""
    if not len(units):
        return units, np.zeros(1, np.int64)
    # numpy sorts types of up to 16 bits by radix, ten times as fast.
    units = units.astype(np.min_scalar_type(units.max()))
    positions = np.argsort(units, kind="stable")
    units = units[positions]
    return positions, np.flatnonzero(np.concatenate([[True], units[1:] != units[:-1], [True]]))


def _jobs(
    source: SlowSource, needs: Rows, opening: int, read: Callable[[Rows], None]
) -> list[tuple[int, Callable[[], None]]]:
    """Deal out groups, first needed at the positions `needs`, as jobs for `read`."""
    per_job = max(1, min(JOB_BYTES // max(1, source.unit_bytes), _JOB_UNITS))
    by_need = np.argsort(needs)
    first = int(np.count_nonzero(needs < opening))  # The first batch shares no job.
    return [
        (int(needs[part[start]]), partial(read, np.sort(part[start : start + per_job])))
        for part in (by_need[:first], by_need[first:])
        for start in range(0, len(part), per_job)
    ]
