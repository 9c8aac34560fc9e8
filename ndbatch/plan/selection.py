"""The `rows` argument: which source rows are iterated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.lazy import cached_property
from ndbatch.plan.fingerprints import digest
from ndbatch.text import a_type


@dataclass(frozen=True, eq=False)
class Selection:
    """Source rows in their unshuffled order. A range takes no memory."""

    rows: range | Rows

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def fingerprint(self) -> str | None:
        """What a checkpoint knows the rows by, however they were given. `None` is 0, 1, 2, ..."""
        rows = self.rows
        step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
        if not isinstance(rows, range) and (np.diff(rows) != step).any():
            return digest("<i8", rows)
        return None if (rows[0], step) == (0, 1) else f"from {rows[0]} by {step}"

    def every(self) -> Rows:
        """Return the source rows as an array."""
        return self.at(np.arange(len(self), dtype=np.int64))

    def at(self, places: Rows) -> Rows:
        """Return the source rows at `places`."""
        if not isinstance(self.rows, range):
            return self.rows.take(places)
        if (self.rows.start, self.rows.step) == (0, 1):
            return places
        return places * self.rows.step + self.rows.start

    @property
    def ordered(self) -> bool:
        """Whether the rows only ascend, or only descend."""
        if isinstance(rows := self.rows, range):
            return True
        return bool((rows[1:] >= rows[:-1]).all() or (rows[1:] <= rows[:-1]).all())

    def extent(self) -> range:
        """Return the shortest run of source rows that holds the selection."""
        if isinstance(self.rows, range):
            ends = self.rows[0], self.rows[-1]
            return range(min(ends), max(ends) + 1)
        return range(int(self.rows.min()), int(self.rows.max()) + 1)


def select(rows: Any, size: int) -> Selection:
    """Check the user's `rows` against inputs of `size` rows."""
    if rows is None:
        return Selection(range(size))
    if isinstance(rows, slice):
        try:
            rows = range(size)[rows]
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"rows={rows} is not a valid slice. Use integers, and a step other than 0."
            ) from None
    selection = Selection(rows if isinstance(rows, range) else _listed(rows, size))
    if not len(selection):
        raise ValueError(f"rows selects none of the {size} rows. Select at least one.")
    extent = selection.extent()
    _check_bounds(extent[0], extent[-1], size)
    return selection


def _listed(rows: Any, size: int) -> Rows:
    array = np.asarray(rows)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(
            f"rows is {a_type(rows)} of shape {array.shape} and dtype {array.dtype}. "
            "Pass a one-axis sequence of integers, a boolean mask or a slice."
        )
    if array.dtype.kind == "b":
        if len(array) != size:
            raise ValueError(
                f"rows is a mask of {len(array)} entries but the inputs have {size} rows. "
                "Give one entry for each row."
            )
        return np.flatnonzero(array).astype(np.int64, copy=False)
    if array.size and array.dtype.kind == "u":
        _check_bounds(0, int(array.max()), size)  # Before the cast can wrap it.
    return array.astype(np.int64)  # A copy, so that later edits to the user's array do not count.


def _check_bounds(lowest: int, highest: int, size: int) -> None:
    if lowest < 0 or highest >= size:
        raise ValueError(
            f"rows has {lowest if lowest < 0 else highest}, which is out of range for inputs of "
            f"{size} rows. Use row numbers from 0 to {size - 1}."
        )
