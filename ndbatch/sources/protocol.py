"""What a source is. A new kind of storage, or a wrapper, is a subclass that writes `take`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, final

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import Array, RowList, Rows, picked, ranges, spelled_out
from ndbatch.columns import Column, RowSpec, dense_array
from ndbatch.sources.meaning import Meaning
from ndbatch.storage.pieces import Piece

#: About how much a source with row groups is asked to decode at once. It bounds a job's time and
#: memory, and is large enough to hide the Python around it.
JOB_BYTES = 2**20
# Empty rows cost row numbers too, so a group of uneven rows has at most this many.
_MOST_GROUP_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class RowGroups:
    """Runs of rows that are decoded together, so that one row costs about what its group does."""

    #: The rows in each group or, where that differs, on average.
    rows: int
    #: The most that is decoded for one group, where that is more than its rows take.
    decoded_bytes: int = 0
    #: Where the groups differ in length: the first row of each, and then the number of rows.
    edges: Rows | None = None

    @classmethod
    def at(cls, edges: Rows, decoded_bytes: int = 0) -> RowGroups:
        """Return groups with these `edges`."""
        return cls(max(1, int(edges[-1]) // max(1, len(edges) - 1)), decoded_bytes, edges)

    @classmethod
    def of_values(cls, pointers: Array, values: int, rows: int = _MOST_GROUP_ROWS) -> RowGroups:
        """Return groups of uneven rows, with about `values` stored values and at most `rows`."""
        count, stored = len(pointers) - 1, int(pointers[-1])
        marks = np.arange(0, stored, max(1, min(values, stored)), dtype=pointers.dtype)
        return cls.at(np.union1d(pointers.searchsorted(marks), np.r_[0:count:rows, count]))

    def of(self, rows: Array) -> Rows:
        """Return the group that holds each row."""
        if self.edges is None:
            return np.floor_divide(rows, self.rows, dtype=np.int64)
        return self.edges.searchsorted(rows, "right") - 1

    def bounds(self, groups: Rows, count: int) -> tuple[Rows, Rows]:
        """Return each group's first row and the row after its last, in a source of `count` rows."""
        if self.edges is None:
            starts = groups * self.rows
            return starts, np.minimum(starts + self.rows, count)
        return self.edges[groups], self.edges[groups + 1]


@dataclass(frozen=True, slots=True)
class Hints:
    """How a source is best read. Hints never affect an order or a value."""

    #: How the rows are read, in words for people.
    route: str
    in_memory: bool = False
    #: Whether `Source.request` can fetch its rows ahead.
    paged: bool = False
    #: Whether the values cannot change, so that they may be kept from one epoch to the next.
    stable: bool = False
    #: Whether reading runs the user's own object.
    foreign: bool = False
    #: The number of threads that help, for when the user names none.
    threads: int = 0
    #: Whether it may be tied to the thread that made it, as sqlite is. Then only the user's
    #: `num_workers` starts threads.
    thread_bound: bool = False
    #: Whether a gather from it is mostly Python's work, which threads cannot share.
    holds_gil: bool = False
    #: Whether it is a cache, which is dealt into piles if the page cache cannot hold it.
    cached: bool = False
    #: The most pieces of a join that each decode the same chunks for themselves.
    sharers: int = 1
    #: The memory that one job needs beside the buffer.
    work_bytes: int = 0
    #: The most batches that are worth gathering from it at once.
    most_batches: int = 256

    @classmethod
    def over(cls, sources: Sequence[Source], route: str) -> Hints:
        """Return the hints for a wrapper of `sources`."""
        hints = [source.hints for source in sources]
        return cls(
            route,
            in_memory=all(each.in_memory for each in hints),
            paged=any(each.paged for each in hints),
            stable=all(each.stable for each in hints),
            foreign=any(each.foreign for each in hints),
            threads=max(each.threads for each in hints),
            thread_bound=any(each.thread_bound for each in hints),
            holds_gil=any(each.holds_gil for each in hints),
            cached=all(each.cached for each in hints),
            sharers=max(each.sharers for each in hints),
            work_bytes=max(each.work_bytes for each in hints),
            most_batches=min(each.most_batches for each in hints),
        )


#: For each later axis of dense rows, the places that are read. They ascend, without repeats.
Crop: TypeAlias = "Sequence[RowList]"


class File(Protocol):
    """A file that a source reads."""

    #: Whether it stays open. Any other is opened, and so checked, for each read.
    held_open: bool
    #: It is equal for two that are the same open file.
    identity: Hashable

    @property
    def notices_writes(self) -> bool:
        """Whether `check` or `stamp` can tell that it has been rewritten."""

    def stamp(self) -> Hashable:
        """Return what changes when it is rewritten in a way that `check` allows."""

    def check(self) -> None:
        """Raise if it has been closed, cut short or rewritten."""

    def close(self) -> None:
        """Close it, if it was we who opened it."""


class Source(ABC):
    """Stored rows. It holds no buffer, and any thread may read it.

    `reads` lists the files or the other sources that its rows come from. `check` and `close` reach
    all of those by themselves, so that a wrapper has nothing to forward.
    """

    #: What its opener found the numbers to stand for. Ask `sources.meaning_of`, which also knows
    #: the formats that keep this apart from their values.
    meaning = Meaning()
    #: Where its chunks start on each later axis, if `read_crop` decodes only those that it needs.
    chunk_starts: Sequence[RowList] = ()

    def __init__(
        self,
        spec: RowSpec,
        hints: Hints,
        *,
        reads: Sequence[Source | File],
        groups: RowGroups | None = None,
        pieces: Sequence[Piece] = (),
    ) -> None:
        self.spec, self.hints = spec, hints
        #: `None` if any row is as cheap to reach as any other.
        self.groups = groups
        self.pieces = tuple(pieces) or (Piece(spec),)
        self.chunked = any(piece.chunked for piece in self.pieces)
        self._files: list[File] = []
        for each in reads:
            self._files += each._files if isinstance(each, Source) else [each]
        self._open_files = [*{f.identity: f for f in self._files if f.held_open}.values()]

    @abstractmethod
    def take(self, rows: Rows) -> Column:
        """Return at least one row.

        A source with `groups` is asked for ascending rows without repeats, and its answer is only
        copied from. Any other is asked for any rows, and its answer becomes the user's batches.
        """

    def take_runs(self, starts: Rows, stops: Rows) -> Column:
        """As `take`, for `range(starts[i], stops[i])`, none of them empty.

        Override it where that is faster than a number for each row.
        """
        return self.take(ranges(starts, stops))

    def read_into(self, rows: RowList, out: Array) -> None:
        """As `take`, for dense rows that ascend, into memory that the engine lends.

        Override it where that saves a copy that counts: one group can be most of the buffer.
        """
        out[...] = dense_array(self.take(spelled_out(rows)))

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        """Return what stacks `length` dense rows from each start, if the source has no `groups`."""

        def gather(starts: Rows) -> Array:
            values = dense_array(self.take(np.add.outer(starts, np.arange(length)).reshape(-1)))
            return values.reshape(len(starts), length, *values.shape[1:])

        return gather

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        """As `take`, for a crop of dense rows, into `out`.

        Override it where the rest of a row need not be read.
        """
        for stretch in self.stretches(rows):
            out[stretch] = picked(dense_array(self.take(rows[stretch])), crop)

    def request(self, starts: Rows, stops: Rows) -> int:
        """Ask the system to fetch runs of rows, in any order, and return the bytes asked for."""
        return 0

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        """As `request`, for what `read_crop` reads."""
        most = 2 * math.prod(map(len, crop)) >= math.prod(self.spec.shape[1:])
        return self.request(starts, stops) if most else 0

    def stretches(self, rows: Rows) -> Iterator[slice]:
        """Divide `rows` for a wrapper that keeps little of them, so that none is much to hold."""
        size = 0 if self.groups else self.spec.bytes_of(rows)  # The engine sizes a job by groups.
        return stretches(len(rows), max(1, len(rows) // max(1, size // JOB_BYTES)))

    def undecoded(self) -> Source:
        """Return a source of the same rows that leaves stored text as bytes, if it can."""
        return self

    @property
    def notices_writes(self) -> bool:
        """Whether it is in files, and would notice if any of them were rewritten."""
        return bool(self._files) and all(file.notices_writes for file in self._files)

    @final
    def stamp(self) -> Hashable:
        """Return what changes when its files are rewritten, where that is no error."""
        return tuple(file.stamp() for file in self._open_files)

    @final
    def check(self, *, closed_files: bool = False) -> None:
        """Raise if an open file has changed. There may be thousands of `closed_files` too."""
        for file in self._files if closed_files else self._open_files:
            file.check()

    @final
    def close(self) -> None:
        """Close the files that were opened for this source."""
        for file in self._files:
            file.close()
