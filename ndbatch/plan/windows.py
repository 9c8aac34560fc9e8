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
        self._last: tuple[int, Callable[[Rows], Rows]] | None = None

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
        start, stop = self._bounds[window : window + 2].tolist()
        last = self._last
        if last is None or last[0] != window:
            last = self._last = window, shuffled(stop - start, self._seed, self._epoch, window)
        on_line: Rows = last[1](positions - start) + start
        low, high = np.searchsorted(self._ends, [start, stop], "right").tolist()
        chunks = np.searchsorted(self._ends[low:high], on_line, "right")
        on_line += self._shifts[low:high].take(chunks)
        return on_line
