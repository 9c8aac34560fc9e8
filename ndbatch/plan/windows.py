"""`shuffle="chunks"`: the chunks in a random order, and the rows of each window of them mixed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.plan.order import shuffled
from ndbatch.plan.selection import Selection


@dataclass(frozen=True, eq=False)
class Windows:
    """An ascending selection whose chunks start at the places `edges`, read in `count` windows."""

    edges: Rows
    count: int

    @property
    def chunks(self) -> int:
        """The number of chunks that hold a selected row."""
        return len(self.edges) - 1


def divide(selection: Selection, chunk_edges: Rows, window_rows: int) -> tuple[Selection, Windows]:
    """Return the selection in ascending order, and its windows of at most about `window_rows`."""
    rows = selection.rows
    if isinstance(rows, range):
        rows = rows if rows.step > 0 else rows[::-1]
        places = (-((rows.start - chunk_edges) // rows.step)).clip(0, len(rows))
    else:
        rows = np.sort(rows)
        places = np.searchsorted(rows, chunk_edges)
    edges = np.unique(places)
    # Windows are of one size, or the last might be a single chunk. Each ends at a chunk's end.
    room = max(window_rows - int(np.diff(edges).max()), window_rows // 2, 1)
    return Selection(rows), Windows(edges, min(-(-len(rows) // room), len(edges) - 1))


class WindowOrder:
    """The function from an epoch's positions to the places of the selection that stand there."""

    def __init__(self, windows: Windows, seed: int, epoch: int) -> None:
        self._seed, self._epoch = seed, epoch
        chunks = shuffled(windows.chunks, seed, epoch)(np.arange(windows.chunks))
        # The chunks are laid end to end in that order, and the line is cut into windows.
        self._ends = np.cumsum(np.diff(windows.edges)[chunks])
        self._shifts = windows.edges[chunks + 1] - self._ends
        even = np.arange(1, windows.count + 1) * int(self._ends[-1]) // windows.count
        self._bounds = np.union1d([0], self._ends[np.searchsorted(self._ends, even)])
        self._last: _Window | None = None

    def bound_from(self, position: int) -> int:
        """Return the first end of a window that is at `position` or after it."""
        place = max(1, int(np.searchsorted(self._bounds, position)))
        return int(self._bounds[min(place, len(self._bounds) - 1)])

    def __call__(self, positions: Rows) -> Rows:
        if not len(positions):
            return positions
        first, last = self._window_of(np.array([positions.min(), positions.max()])).tolist()
        if first == last:
            return self._places(first, positions)
        places, windows = np.empty_like(positions), self._window_of(positions)
        for window in np.unique(windows).tolist():
            inside = windows == window
            places[inside] = self._places(window, positions[inside])
        return places

    def _window_of(self, positions: Rows) -> Rows:
        return np.searchsorted(self._bounds, positions, "right") - 1

    def _places(self, window: int, positions: Rows) -> Rows:
        last = self._last
        if last is None or last.number != window:
            start, stop = self._bounds[window : window + 2].tolist()
            chunks = slice(*np.searchsorted(self._ends, [start, stop], "right").tolist())
            order = shuffled(stop - start, self._seed, self._epoch, window)
            last = _Window(window, start, order, self._ends[chunks], self._shifts[chunks])
            self._last = last
        return last.places(positions)


class _Window:
    """The stretch of the line from `start` that holds the chunks which end at `ends`."""

    def __init__(
        self, number: int, start: int, order: Callable[[Rows], Rows], ends: Rows, shifts: Rows
    ) -> None:
        self.number, self._start, self._order = number, start, order
        self._ends, self._shifts = ends - start, shifts + start
        # The chunk at every 2 ** bits rows. That settles most rows without a binary search.
        self._bits = max(0, (int(self._ends[-1]) // len(ends)).bit_length() - 4)
        marks = np.arange(0, self._ends[-1], 1 << self._bits)
        self._chunk_at = np.searchsorted(self._ends, marks, "right")

    def places(self, positions: Rows) -> Rows:
        inside = self._order(positions - self._start)
        chunks = self._chunk_at.take(inside >> self._bits)
        past = np.flatnonzero(inside >= self._ends.take(chunks))
        chunks[past] = np.searchsorted(self._ends, inside[past], "right")
        inside += self._shifts.take(chunks)
        return inside
