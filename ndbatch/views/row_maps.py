"""Which stored rows a view's rows are made from: one each, a window of them, or a patch."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ndbatch.arrays import (
    Array,
    RowList,
    Rows,
    ascends,
    at,
    count_below,
    pointers_for,
    spelled_out,
    within,
)
from ndbatch.lazy import cached_property
from ndbatch.sources import RowMap

if TYPE_CHECKING:
    from typing_extensions import Self

#: Beyond this many steps, it is too slow to keep track of each step of each window.
LONG_WINDOW = 32
_SMALL_GAP = 8
_FIRST = np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class ViewRows(RowMap):
    """The `chosen` ones of a view's possible rows."""

    chosen: RowList

    def __len__(self) -> int:
        return len(self.chosen)

    def __bool__(self) -> bool:
        return True  # A map of no rows must not pass for `None`, which stands for all of them.

    @property
    def ascends(self) -> bool:
        """Whether no row starts earlier in storage than the one before it."""
        return ascends(self.chosen)

    @property
    def ordered(self) -> bool:
        return self.ascends or replace(self, chosen=self.chosen[::-1]).ascends

    @property
    def windows(self) -> Windows | None:
        """The windows that its rows are, or are cut from."""
        return None

    @abstractmethod
    def rows_before(self, stored: Rows) -> Rows:
        """Return how many of the rows, which ascend, start before each of these stored rows."""

    def choose(self, places: RowList) -> Self:
        """Return the map of some of these rows."""
        return replace(self, chosen=within(self.chosen, places))


@dataclass(frozen=True, eq=False)
class SingleRows(ViewRows):
    """Row `r` is the stored row `chosen[r]`."""

    def stored(self, rows: Rows) -> Rows:
        return at(self.chosen, rows)

    def extent(self, rows: range) -> range:
        return _extent(within(self.chosen, rows))

    def rows_before(self, stored: Rows) -> Rows:
        return count_below(self.chosen, stored)


@dataclass(frozen=True, eq=False)
class Episodes:
    """Step `t` of episode `e` is the stored row `origins[e] + line[shifts[e] + t]`."""

    #: The number of stored rows that there are.
    stored_rows: int
    lengths: Rows
    line: RowList
    origins: Rows | None = None
    shifts: Rows | None = None
    #: The later stored axis whose places are the steps, if each stored row is an episode.
    time_axis: int | None = None
    #: Otherwise: all the steps end to end.
    rows: RowList | None = None

    @classmethod
    def of_rows(cls, stored_rows: int, rows: RowList, lengths: Rows) -> Episodes:
        """Return `rows` cut into episodes of these lengths."""
        starts = pointers_for(lengths)[:-1]
        if not isinstance(rows, range) and len(rows):
            breaks = np.flatnonzero(np.diff(rows) != 1) + 1
            if np.isin(breaks, starts).all():  # Whole episodes were chosen, so each is a run.
                origins = at(rows, starts.clip(None, len(rows) - 1))
                return cls(stored_rows, lengths, range(lengths.max()), origins, rows=rows)
        return cls(
            stored_rows, lengths, rows, None, starts if len(lengths) > 1 else None, rows=rows
        )

    @property
    def unbroken(self) -> bool:
        """Whether the steps of an episode follow one another in storage."""
        return isinstance(self.line, range) and self.line.step == 1

    @cached_property
    def ascends(self) -> bool:
        """Whether no step lies earlier in storage than the one before it."""
        if self.origins is None or self.rows is not None:
            return ascends(self.line if self.rows is None else self.rows)
        return ascends(self.line) and bool((np.diff(self.origins[self.lengths > 0]) > 0).all())

    def stored(self, episodes: Array, steps: Rows) -> Rows:
        """Return the stored row of each step."""
        stored = at(self.line, steps if self.shifts is None else steps + self.shifts[episodes])
        return stored if self.origins is None else stored + self.origins[episodes]


@dataclass(frozen=True, eq=False)
class Windows(ViewRows):
    """Windows of `size` steps. Nothing here grows with their number, unless `chosen` is a list."""

    episodes: Episodes
    size: int
    stride: int
    pad: tuple[int, int]
    #: The windows before each episode, and before the end.
    firsts: Rows
    #: The places of a window that are kept. An integer leaves a row without that axis.
    offsets: int | RowList
    windowed = True

    @classmethod
    def over(cls, episodes: Episodes, size: int, stride: int, pad: tuple[int, int]) -> Windows:
        """Return all the windows of these episodes."""
        lengths = episodes.lengths
        firsts = pointers_for(((lengths + sum(pad) - size) // stride + 1).clip(0) * (lengths > 0))
        return cls(range(firsts[-1]), episodes, size, stride, pad, firsts, range(size))

    @cached_property
    def length(self) -> int:  # type: ignore[override]
        return len(self._gathered)

    @cached_property
    def run_count(self) -> int:  # type: ignore[override]
        return 1 if self._read_as_run else self.length

    @property
    def windows(self) -> Windows:
        return self

    @property
    def lead(self) -> tuple[int, ...]:
        return () if isinstance(self.offsets, int) else (len(self.offsets),)

    @property
    def ascends(self) -> bool:
        return super().ascends and self.episodes.ascends

    @property
    def reach(self) -> int:
        """How far in storage a window's last step is from its first, on average."""
        line = self.episodes.line
        return (
            (self.size - 1) * abs(int(line[-1]) - int(line[0])) // max(1, len(line) - 1)
            if len(line) > 1
            else self.size - 1
        )

    def stored(self, rows: Rows) -> Rows:
        return self._stored(at(self.chosen, rows), spelled_out(self._gathered)).reshape(-1)

    def real(self, rows: Rows) -> Array:
        """Return, for each place of each of `rows`, whether it is not padding."""
        episodes, starts = self._locate(at(self.chosen, rows))
        offsets = self.offsets if isinstance(self.offsets, int) else spelled_out(self.offsets)
        steps, lengths = np.add.outer(starts, offsets), self.episodes.lengths[episodes]
        real: Array = (steps >= 0) & (steps < lengths.reshape(-1, *[1] * len(self.lead)))
        return real

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        if not self._read_as_run:
            return super().runs(rows)
        ends = self._stored(
            at(self.chosen, rows), np.array([self._gathered[0], self._gathered[-1]])
        )
        return ends[:, :1], ends[:, 1:] + 1

    def unbroken(self, rows: Rows) -> tuple[Rows, Rows] | None:
        if not self._in_runs or self.length == 1:
            return None
        episodes, steps = self._locate(at(self.chosen, rows))
        if first := self._gathered[0]:
            steps = steps + first
        starts = self.episodes.stored(episodes, steps)
        if not any(self.pad):
            return starts, _FIRST[:0]
        padded = (steps < 0) | (steps + self.length > self.episodes.lengths[episodes])
        if 2 * len(broken := np.flatnonzero(padded)) > len(rows):
            return None
        return np.where(padded, starts[padded.argmin()], starts), broken

    def extent(self, rows: range) -> range:
        episodes = self.episodes
        if not episodes.ascends:
            return range(episodes.stored_rows)
        windows, offsets = _extent(within(self.chosen, rows)), _extent(self._gathered)
        ends = self._stored(
            np.array([windows[0], windows[-1]]), np.array([offsets[0], offsets[-1]])
        )
        return range(ends[0, 0], ends[1, 1] + 1)

    def rows_before(self, stored: Rows) -> Rows:
        # A binary search among all the windows, for every stored row at once.
        low, high = np.zeros(len(stored), np.int64), np.full(len(stored), self.firsts[-1])
        while len(searching := np.flatnonzero(low < high)):
            middle = (low[searching] + high[searching]) // 2
            before = self._stored(middle, np.zeros(1, np.int64))[:, 0] < stored[searching]
            low[searching[before]], high[searching[~before]] = middle[before] + 1, middle[~before]
        return count_below(self.chosen, low)

    @cached_property
    def _gathered(self) -> RowList:
        """The places that are read. That is one even if none is kept."""
        offsets = self.offsets
        return (
            range(offsets, offsets + 1)
            if isinstance(offsets, int)
            else offsets
            if len(offsets)
            else range(1)
        )

    @cached_property
    def _in_runs(self) -> bool:
        offsets = self._gathered
        return self.episodes.unbroken and isinstance(offsets, range) and offsets.step == 1

    @cached_property
    def _read_as_run(self) -> bool:
        """Whether all from a window's first stored row to its last is buffered, any gaps too."""
        offsets = self._gathered
        close = isinstance(offsets, range) and 0 < offsets.step <= _SMALL_GAP
        return self._in_runs or (self.episodes.unbroken and close and self.length > LONG_WINDOW)

    def _locate(self, windows: Rows) -> tuple[Rows, Rows]:
        """Return each window's episode, or the only one, and the step at which it starts."""
        episodes = _FIRST
        if len(self.firsts) > 2:
            episodes = self.firsts.searchsorted(windows, "right") - 1
            windows = windows - self.firsts[episodes]
        steps = windows if self.stride == 1 else windows * self.stride
        return episodes, steps - self.pad[0] if self.pad[0] else steps

    def _stored(self, windows: Rows, offsets: Rows) -> Rows:
        """Return a line of stored rows for each window. Padding repeats an episode's edge."""
        episodes, starts = self._locate(windows)
        steps = starts[:, None] + offsets
        if any(self.pad):
            np.maximum(steps, 0, out=steps)
            np.minimum(steps, self.episodes.lengths[episodes, None] - 1, out=steps)
        return self.episodes.stored(episodes[:, None], steps)


@dataclass(frozen=True, eq=False)
class Patches(ViewRows):
    """Boxes of `size` on the last axes of the rows of `over`, whose lengths there are `sides`."""

    over: ViewRows
    sides: Rows
    size: tuple[int, ...]
    stride: tuple[int, ...]
    #: The patches of the rows before each row, and before the end.
    firsts: Rows
    #: Each patch's row and corner, unless they lie on a grid.
    listed: Rows | None
    #: Whether any leaves its row.
    padded: bool

    @staticmethod
    def counts(sides: Rows, size: tuple[int, ...], stride: tuple[int, ...]) -> Rows:
        """Return the starts that a grid has on each axis. The last is flush with the end."""
        counts: Rows = 1 - np.minimum(size - sides, 0) // stride
        return counts

    @property
    def windows(self) -> Windows | None:
        return self.over.windows

    @property
    def lead(self) -> tuple[int, ...]:
        return self.over.lead

    @property
    def ascends(self) -> bool:
        return False  # Each of a row's chunks is needed again and again.

    def positions(self, rows: Rows) -> Rows:
        """Return each patch's row of `over`, and then its corner."""
        numbers = at(self.chosen, rows)
        if self.listed is not None:
            return self.listed.take(numbers, 0)
        found = np.empty((len(rows), 1 + len(self.size)), np.int64)
        found[:, 0] = owners = self.firsts.searchsorted(numbers, "right") - 1
        counts = self.counts(sides := self.sides[owners], self.size, self.stride)
        steps = counts[:, ::-1].cumprod(1)[:, ::-1] // counts
        places = (numbers - self.firsts[owners])[:, None] // steps % counts
        found[:, 1:] = np.minimum(places * self.stride, np.maximum(sides - self.size, 0))
        return found

    def inside(self, rows: Rows) -> Array:
        """Return, for each place on the cut axes of each patch, whether it lies in its row."""
        positions, mask = self.positions(rows), np.ones(len(rows), bool)
        for axis, length in enumerate(self.size):
            places = positions[:, 1 + axis, None] + np.arange(length)
            own = (places >= 0) & (places < self.sides[positions[:, 0], axis, None])
            mask = mask[..., None] & own.reshape(len(rows), *[1] * axis, length)
        return mask

    def real(self, rows: Rows) -> Array:
        """As that of its windows."""
        assert self.windows is not None
        return self.windows.real(self.positions(rows)[:, 0])

    def stored(self, rows: Rows) -> Rows:
        return self.over.stored(self.positions(rows)[:, 0])

    def extent(self, rows: range) -> range:
        numbers = _extent(within(self.chosen, rows))
        if self.listed is not None:
            return self.over.extent(_extent(self.listed[numbers.start : numbers.stop, 0]))
        first, last = self.firsts.searchsorted([numbers[0], numbers[-1]], "right") - 1
        return self.over.extent(range(first, last + 1))

    def rows_before(self, stored: Rows) -> Rows:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Rows of one shape share one line of `sides`, which numpy would pickle for each.
        return vars(self) | {"sides": self.sides[: None if self.sides.strides[0] else 1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shape = len(state["firsts"]) - 1, len(state["size"])
        vars(self).update(state, sides=np.broadcast_to(state["sides"], shape))


def _extent(rows: RowList) -> range:
    if isinstance(rows, range):
        return range(min(rows[0], rows[-1]), max(rows[0], rows[-1]) + 1)
    return range(rows.min(), rows.max() + 1)
