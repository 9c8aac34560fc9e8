"""What a source is. A new kind of storage is one subclass of `DirectSource` or `SlowSource`."""

from __future__ import annotations

import itertools
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Column, DType, Rows, ranges

#: About how much a slow source decodes in one go, and so what one job costs in time and memory.
JOB_BYTES = 2**20
_PIECE_ROWS = 2**14


class Source:
    """The rows of one input. Its batch axis comes first, wherever it lies in storage."""

    shape: tuple[int, ...]
    dtype: DType
    #: How the rows are read, in words for `explain()`.
    route: str
    #: The names that the values stand for, if they are categorical codes.
    categories: list[Any] | None = None
    #: Whether the rows differ in length. Then `shape[1]` is the longest.
    ragged = False
    #: If the rows are sparse or ragged: the stored values before each row, and before the end.
    pointers: Array | None = None
    #: The rows in a storage chunk, on average, if the source is stored in chunks.
    chunk_rows: float | None = None
    #: Rows are stored together in *units*: `unit_rows` each, or if they differ, `unit_edges`.
    unit_rows: int = 1
    unit_edges: Rows | None = None
    #: The number of threads that help, for when the user names none.
    useful_threads = 0
    #: Whether it may be read on another thread without the user having asked for threads.
    thread_safe = True
    #: The most batches that are worth gathering from it at once.
    most_batches = 256
    #: The files that the source itself opened, to be closed with the iterator.
    opened: ExitStack | None = None

    @property
    def sparse(self) -> bool:
        """Whether the rows are those of a sparse matrix."""
        return self.pointers is not None and not self.ragged

    @property
    def row_bytes(self) -> int:
        """The memory that an average row takes once read."""
        if self.pointers is None:
            return math.prod(self.shape[1:]) * self.dtype.itemsize
        stored = int(self.pointers[-1]) / max(1, self.shape[0])
        if self.ragged:
            return math.ceil(stored * math.prod(self.shape[2:]) * self.dtype.itemsize) + 8
        index_bytes = 4 if self.shape[1] < 2**31 else 8
        return math.ceil(stored * (self.dtype.itemsize + index_bytes) + index_bytes)

    def unit_of(self, rows: Rows) -> Rows:
        """Return the unit that holds each row."""
        if self.unit_edges is None:
            return rows // self.unit_rows
        return np.searchsorted(self.unit_edges, rows, "right") - 1

    def bounds(self, units: Rows) -> tuple[Rows, Rows]:
        """Return each unit's first row, and the row after its last."""
        if self.unit_edges is None:
            starts = units * self.unit_rows
            return starts, np.minimum(starts + self.unit_rows, self.shape[0])
        return self.unit_edges[units], self.unit_edges[units + 1]

    def edges(self) -> Rows:
        """Return the first row of each unit, and then the number of rows."""
        if self.unit_edges is None:
            return np.append(np.arange(0, self.shape[0], self.unit_rows), self.shape[0])
        return self.unit_edges

    def check(self) -> None:
        """Raise if the storage has been closed or damaged."""


class DirectSource(Source, ABC):
    """A source in which any row is as cheap to reach as any other."""

    @abstractmethod
    def take(self, rows: Rows) -> Column:
        """Return `rows`, in any order and with repeats, in memory that the caller owns."""


class SlowSource(Source, ABC):
    """A source in which one row costs about what its whole unit does.

    It is read a span at a time, so that one visit to a unit serves many batches.
    """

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
    def read(self, request: Request, store: Any) -> None:
        """Do `store[slots] = source[rows]` for the request's pieces, on any thread.

        `store` is an array, or a `SparseStore` or `RaggedStore` for such a source.
        """


@dataclass(frozen=True, slots=True)
class Request:
    """Rows of some `units`, which ascend. Unit `i` fills the slots `range(starts[i], stops[i])`."""

    units: Rows
    starts: Rows
    stops: Rows
    #: The row that each slot of the store is for, plus `first_row`.
    held: range | Array
    first_row: int = 0
    #: Whether each unit's slots are for consecutive rows, so that they can be copied as one.
    consecutive: bool = False

    def pieces(self, most: int = _PIECE_ROWS) -> Iterator[tuple[Rows, Rows]]:
        """Yield `(rows, slots)`, a bounded number at a time: one unit can have a billion rows."""
        most, lengths = max(1, min(most, _PIECE_ROWS)), self.stops - self.starts
        ends = lengths.cumsum()
        for done in range(0, int(ends[-1]), most):
            starts, stops = self.starts, self.stops
            if ends[-1] > most:
                starts, stops = (
                    self.stops - np.minimum(np.maximum(ends - count, 0), lengths)
                    for count in (done, done + most)
                )
            slots = ranges(starts, stops)
            yield self.rows(slots), slots

    def rows(self, slots: Rows) -> Rows:
        """Return the source rows that belong in `slots`."""
        if isinstance(self.held, range):
            return slots + (self.held.start - self.first_row)
        return self.held.take(slots).astype(np.int64) - self.first_row

    def part(self, low: int, high: int, first_unit: int = 0, first_row: int = 0) -> Request:
        """Return the request for `units[low:high]`, to a part that starts at this unit and row."""
        return replace(
            self,
            units=self.units[low:high] - first_unit,
            starts=self.starts[low:high],
            stops=self.stops[low:high],
            first_row=self.first_row + first_row,
        )


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialised array whose memory goes back to the system when it is dropped.

    `malloc` keeps freed blocks of up to 32 MB, for each thread, which would double a small buffer.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < JOB_BYTES or dtype.hasobject or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(shape, dtype)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def runs_of(labels: Rows) -> Iterator[tuple[int, int]]:
    """Yield where each run of equal labels starts and stops."""
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    return itertools.pairwise(edges)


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
