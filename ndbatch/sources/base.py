"""What a source is. A new kind of storage is one subclass of `DirectSource` or `SlowSource`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

from ndbatch.arrays import Array, Column, DType, Rows

#: About how much a slow source decodes in one go, and so what one job costs in time and memory.
JOB_BYTES = 2**20


class Source:
    """The rows of one input. Its batch axis comes first, wherever it lies in storage."""

    shape: tuple[int, ...]
    dtype: DType
    #: How the rows are read, in words for `explain()`.
    route: str
    #: The names that the values stand for, if they are categorical codes.
    categories: list[Any] | None = None
    #: The number of threads that help, for when the user names none.
    useful_threads = 0

    @property
    def row_bytes(self) -> int:
        """The memory that an average row takes once read."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def check(self) -> None:
        """Raise if the storage has been closed or damaged."""


class DirectSource(Source, ABC):
    """A source in which any row is as cheap to reach as any other."""

    @abstractmethod
    def take(self, rows: Rows) -> Column:
        """Return `rows`, in any order and with repeats, in memory that the caller owns."""


class SlowSource(Source, ABC):
    """A source stored in units of `unit_rows` rows, where one row costs about what its unit does.

    It is read a span at a time, so that one visit to a unit serves many batches.
    """

    unit_rows: int
    #: Whether the values cannot change, so that they may be kept from one epoch to the next.
    stable: bool

    @property
    def unit_bytes(self) -> int:
        """How much is decoded to get at any row of a unit."""
        return self.unit_rows * self.row_bytes

    @property
    def scratch_bytes(self) -> int:
        """The memory that one call of `read` needs beside its output."""
        return 3 * max(JOB_BYTES, self.unit_bytes)

    @abstractmethod
    def read(self, rows: Rows, out: Array, slots: Rows) -> None:
        """Do `out[slots] = source[rows]`, for ascending `rows` with repeats, on any thread."""


def rows_first(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """Return `shape` with `axis` moved to the front."""
    return (shape[axis], *shape[:axis], *shape[axis + 1 :])


def batch_axis(title: str, shape: tuple[int, ...] | None, layout: str) -> int:
    """Return the axis on which an input of `shape` has its rows."""
    if not shape:
        raise ValueError(
            f"{title} is a scalar, so it has no rows. Pass an array with at least one axis."
        )
    axis = 0 if len(shape) == 1 else layout.index("N")
    if axis >= len(shape):
        raise ValueError(
            f"{title} has shape {shape}, but layout={layout!r} puts the rows on axis {axis}. "
            "Give it that axis, or change layout."
        )
    return axis
