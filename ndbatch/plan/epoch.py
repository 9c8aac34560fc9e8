"""Epochs and their tails.

An epoch is a line of positions: the rows carried from the epoch before, then its own order,
then filler. Batches are cut from that line, so any of them is found without the ones before it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.plan.order import MOST_ROWS, shuffled
from ndbatch.plan.selection import Selection
from ndbatch.plan.windows import WindowOrder, Windows

TAILS = ("pad", "discard", "roll_over", "keep")
# Positions are turned into rows this many at a time, which keeps the temporaries in the cache.
_STRIDE = 2**14


@dataclass(frozen=True)
class Plan:
    """Everything that decides which rows make which batch."""

    selection: Selection
    batch_size: int
    tail: str
    shuffle: bool
    seed: int
    #: For `shuffle="chunks"`: how the selection is divided.
    windows: Windows | None = None

    def __post_init__(self) -> None:
        if self.tail in ("discard", "roll_over") and self.size < self.batch_size:
            raise ValueError(
                f"last_batch_handle={self.tail!r} with {self.size} rows gives no batch of "
                f"batch_size={self.batch_size}. Lower batch_size, or use 'pad' or 'keep'."
            )
        if self.shuffle and self.size > MOST_ROWS:
            raise ValueError(
                f"shuffle=True takes at most {MOST_ROWS} rows, not {self.size}. "
                "Choose some of them with rows=."
            )

    @property
    def size(self) -> int:
        """The number of rows iterated."""
        return len(self.selection)

    @property
    def batch_rows(self) -> int:
        """The number of rows in the largest batch."""
        return min(self.batch_size, self.size) if self.tail == "keep" else self.batch_size

    def epoch(self, number: int) -> Epoch:
        """Return epoch `number` of a run in which every epoch before it was finished."""
        carried = number * self.size % self.batch_size if self.tail == "roll_over" else 0
        return Epoch(self, number, carried)


@dataclass(frozen=True)
class Epoch:
    """One epoch, which opens with the last `carried` rows of the order before it."""

    plan: Plan
    number: int
    carried: int

    @cached_property
    def real_rows(self) -> int:
        """The number of rows delivered, filler aside."""
        available = self.carried + self.plan.size
        if self.plan.tail in ("pad", "keep"):
            return available
        return available - available % self.plan.batch_size

    @cached_property
    def batches(self) -> int:
        """The number of batches."""
        return -(-self.real_rows // self.plan.batch_size)

    def following(self, *, finished: bool) -> Epoch:
        """Return the next epoch. Rows are carried into it only if this one was finished."""
        left = self.carried + self.plan.size - self.real_rows
        carries = finished and self.plan.tail == "roll_over"
        return Epoch(self.plan, self.number + 1, left if carries else 0)

    @cached_property
    def end(self) -> int:
        """The position after the last batch. Those from `real_rows` on are filler."""
        return self.real_rows if self.plan.tail == "keep" else self.batches * self.plan.batch_size

    def rows(self, start: int, stop: int) -> Rows:
        """Return the source rows at the positions `range(start, stop)`."""
        rows = np.empty(stop - start, np.int64)
        for low in range(start, stop, _STRIDE):
            high = min(low + _STRIDE, stop)
            rows[low - start : high - start] = self._rows(low - self.carried, high - self.carried)
        return rows

    def window_end(self, position: int) -> int:
        """Return the first place, from `position` on, where no chunk has rows on both sides."""
        if not isinstance(self._order, WindowOrder):
            return self.end
        bound = self._order.bound_from(position - self.carried)
        return self.end if bound >= self.plan.size else min(bound + self.carried, self.end)

    def _rows(self, start: int, end: int) -> Rows:
        """Return the rows at these positions of this epoch's own order, or around it."""
        size = self.plan.size
        if start < 0:
            before = Epoch(self.plan, self.number - 1, 0)._rows(size + start, size + min(end, 0))
            return np.concatenate([before, self._rows(0, max(end, 0))])
        positions = np.arange(start, end, dtype=np.int64)
        if end > size:
            positions %= size
        return self.plan.selection.at(self._order(positions) if self._order else positions)

    @cached_property
    def _order(self) -> Callable[[Rows], Rows] | None:
        plan = self.plan
        if plan.windows is not None:
            return WindowOrder(plan.windows, plan.seed, self.number)
        return shuffled(plan.size, plan.seed, self.number) if plan.shuffle else None
