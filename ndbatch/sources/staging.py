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

from ndbatch.arrays import Array, Column, Rows
from ndbatch.sources.base import JOB_BYTES, DirectSource, SlowSource

# Narrow rows cost far more in row numbers than in values, so a job has a bound on both.
_JOB_ROWS = 2**15


@dataclass(frozen=True, slots=True)
class Fetch:
    """One source's part in one span."""

    #: Return some of the span's rows, in memory that the caller owns.
    take: Callable[[Any], Column]
    #: Each job with the first position that needs it to have run, in that order.
    jobs: list[tuple[int, Callable[[], None]]]
    #: Whether `take` wants a slice of the span's positions, and not source rows.
    by_position: bool = False


#: From a span's rows and the batch size to its `Fetch`.
Fetcher = Callable[[Rows, int], Fetch]


def fetch_directly(source: DirectSource, rows: Rows, batch_size: int) -> Fetch:
    """Serve the span with no work ahead."""
    return Fetch(source.take, [])


def fetch_staged(source: SlowSource, rows: Rows, batch_size: int) -> Fetch:
    """Serve the span from a buffer that holds its rows in delivery order."""
    store = np.empty((len(rows), *source.shape[1:]), source.dtype)
    positions, edges = _group(rows // source.unit_rows)

    def read(groups: Rows) -> None:
        slots = positions[_ranges(edges[groups], edges[groups + 1])]
        slots = slots[np.argsort(rows[slots])]
        source.read(rows[slots], store, slots)

    def take(part: slice) -> Array:
        source.check()
        return store[part].copy()

    return Fetch(take, _jobs(source, positions[edges[:-1]], batch_size, read), by_position=True)


class Kept:
    """Serves every span from one copy of the `held` rows, filled as units are first needed.

    `held` is a run of rows, or an ascending array of rows without repeats.
    """

    def __init__(self, source: SlowSource, held: range | Rows) -> None:
        self._source, self._held = source, held
        self._store = np.empty((len(held), *source.shape[1:]), source.dtype)
        self._first_unit = int(held[0]) // source.unit_rows
        self._missing = np.ones(int(held[-1]) // source.unit_rows + 1 - self._first_unit, bool)

    def __call__(self, rows: Rows, batch_size: int) -> Fetch:
        if not self._missing.any():
            return Fetch(self._take, [])
        units = rows // self._source.unit_rows
        waiting = np.flatnonzero(self._missing[units - self._first_unit])
        positions, edges = _group(units[waiting])
        needs = waiting[positions[edges[:-1]]]
        wanted = units[needs]
        jobs = _jobs(self._source, needs, batch_size, lambda groups: self._read(wanted[groups]))
        return Fetch(self._take, jobs)

    def _take(self, rows: Rows) -> Array:
        self._source.check()
        return self._store.take(self._slots(rows), 0)

    def _read(self, units: Rows) -> None:
        size, held = self._source.unit_rows, self._held
        starts, stops = (self._slots(edge * size).clip(0, len(held)) for edge in (units, units + 1))
        slots = _ranges(starts, stops)
        rows = slots + held.start if isinstance(held, range) else held[slots]
        self._source.read(rows, self._store, slots)
        self._missing[units - self._first_unit] = False

    def _slots(self, rows: Rows) -> Rows:
        if isinstance(self._held, range):
            return rows - self._held.start if self._held.start else rows
        return np.searchsorted(self._held, rows)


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
    source: SlowSource, needs: Rows, batch_size: int, read: Callable[[Rows], None]
) -> list[tuple[int, Callable[[], None]]]:
    """Deal out groups, first needed at the positions `needs`, as jobs for `read`."""
    per_job = max(1, min(JOB_BYTES // max(1, source.unit_bytes), _JOB_ROWS // source.unit_rows))
    by_need = np.argsort(needs)
    opening = int(np.count_nonzero(needs < batch_size))  # The first batch shares no job.
    return [
        (int(needs[part[start]]), partial(read, np.sort(part[start : start + per_job])))
        for part in (by_need[:opening], by_need[opening:])
        for start in range(0, len(part), per_job)
    ]


def _ranges(starts: Rows, stops: Rows) -> Rows:
    """Return `range(start, stop)` for each pair, end to end."""
    lengths = stops - starts
    ends = np.cumsum(lengths)
    return np.repeat(stops - ends, lengths) + np.arange(ends[-1])
