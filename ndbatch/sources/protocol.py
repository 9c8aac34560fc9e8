"""What a source is. A new kind of storage, or a wrapper, is a subclass that writes `take`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeAlias, final

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, picked, ranges, spelled_out, stretches
from ndbatch.columns import Column, Dense, DenseSpec, RowSpec, dense_array
from ndbatch.columns.protocol import gather_crop, window_gatherer
from ndbatch.sources.meaning import Meaning
from ndbatch.storage.layout import Piece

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
    #: Whether a function of the user's makes its rows, so that they are worth keeping.
    mapped: bool = False
    #: The number of threads that help, for when the user names none.
    threads: int = 0
    #: Whether it may be tied to the thread that made it, as sqlite is. Then only the user's
    #: `num_workers` starts threads.
    thread_bound: bool = False
    #: Whether a gather from it is mostly Python's work, which threads cannot share.
    holds_gil: bool = False
    #: Whether its bytes come from a server, so that a read is mostly waiting.
    remote: bool = False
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
            mapped=any(each.mapped for each in hints),
            threads=max(each.threads for each in hints),
            thread_bound=any(each.thread_bound for each in hints),
            holds_gil=any(each.holds_gil for each in hints),
            remote=any(each.remote for each in hints),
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

    def parts(self) -> list[Source]:
        """Return the sources that have its rows end to end, each with chunks of its own."""
        return [self]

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


# --------------------------------------------------------------------------------------------------
# Rows that numpy can index where they lie: in memory, or in a map of a file.

#: Returns a numpy view of an array.
Reshape = Callable[[Array], Array]


class Strided(Source):
    """Any part of it can be read without touching the rest."""

    spec: DenseSpec

    @abstractmethod
    def array(self) -> Array:
        """Return all the rows, without reading them."""

    @abstractmethod
    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        """As `request`, for the rows of a view of `array()`."""

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        if self._files:  # They are checked before each gather.
            return lambda starts: window_gatherer(self.array(), length)(starts)
        return window_gatherer(self.array(), length)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        out[...] = gather_crop(self.array(), rows, crop)

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        box = [each if isinstance(each, range) else range(each[0], each[-1] + 1) for each in crop]
        return self.request_reshaped(lambda array: picked(array, box), starts, stops)


class Reshaped(Strided):
    """A numpy view of another strided source."""

    def __init__(
        self, inner: Strided, reshape: Reshape, spec: DenseSpec, pieces: tuple[Piece, ...]
    ) -> None:
        super().__init__(spec, inner.hints, reads=[inner], pieces=pieces)
        self._inner, self._reshape = inner, reshape

    def array(self) -> Array:
        return self._reshape(self._inner.array())

    def take(self, rows: Rows) -> Dense:
        return Dense(np.ascontiguousarray(self.array()[rows]))

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._inner.request_reshaped(self._reshape, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return self._inner.request_reshaped(lambda a: reshape(self._reshape(a)), starts, stops)


# --------------------------------------------------------------------------------------------------
# An input's rows in terms of a source's stored rows. Several inputs may draw on one source.

#: As `Source.window_gatherer`.
Gatherer = Callable[[int], Callable[[Rows], Array]]


class RowMap(ABC):
    """Says which stored rows each row of a view is made from."""

    #: The stored rows in one row, and the runs that they are given as.
    length = run_count = 1
    #: Whether the rows are windows, even of one step.
    windowed = False
    #: Whether many rows need the same stored row, even if each needs only one.
    overlapping = False

    @property
    def lead(self) -> tuple[int, ...]:
        """The axes that a row has before those of a stored row."""
        return ()

    @property
    def ordered(self) -> bool:
        """Whether its rows only ascend in storage, or only descend."""
        return False

    @abstractmethod
    def stored(self, rows: Rows) -> Rows:
        """Return the stored rows of each of `rows`, end to end."""

    @abstractmethod
    def extent(self, rows: range) -> range:
        """Return a run of stored rows that has all those of `rows`."""

    def gatherer(self, take: Callable[[Rows], Column], rows: Rows) -> Callable[[slice], Column]:
        """Return the way to what a stretch of `rows` is made from, given that to stored rows."""
        return lambda own: take(self.stored(rows[own]))

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the starts and stops of runs that hold those stored rows, with a line a row."""
        starts = self.stored(rows).reshape(len(rows), -1)
        return starts, starts + 1

    def unbroken(self, rows: Rows) -> tuple[Rows, Rows] | None:
        """Return where each row starts, if most are `length` stored rows in a run.

        The others are given another row's start, and their places come second.
        """
        return None


@dataclass(frozen=True, eq=False)
class SourceView:
    """What an input delivers. Buffers hold the `source`'s rows, so `finish` comes after them."""

    source: Source
    #: The view's own rows, and the storage that `shuffle="chunks"` sees in them.
    spec: RowSpec
    pieces: tuple[Piece, ...]
    #: `None` if row `r` is stored row `r`.
    row_map: RowMap | None = None
    #: `finish(stored, rows)` makes the view's `rows` from their `stored` rows, end to end.
    #: Without it, windows of dense rows only get their axis.
    finish: Callable[[Column, Rows], Column] | None = None
    #: What the view does to the stored rows, in words for people.
    description: str = ""
    #: Its places among those of a dense source with `groups`, if other views need others.
    crop: Crop | None = None
    meaning: Meaning = field(default_factory=Meaning)
    #: The files that its rows are joined from, in order, as far as those are known.
    paths: tuple[str, ...] = ()
    #: If it is made of the same rows of other views: those, and what `combine`s their columns.
    #: Then `source` is the first one's, and only the `leaves` are read.
    inputs: tuple[SourceView, ...] = ()
    combine: Callable[[list[Column], Rows], Column] | None = None

    @classmethod
    def plain(cls, source: Source, meaning: Meaning | None = None) -> SourceView:
        """Return the view of a source as it is stored."""
        return cls(source, source.spec, source.pieces, meaning=meaning or source.meaning)

    @property
    def leaves(self) -> list[SourceView]:
        """The views of sources that it is made of, or else itself."""
        return [leaf for each in self.inputs for leaf in each.leaves] or [self]

    @property
    def gathered_bytes(self) -> int:
        """About what is gathered for one row, where a finishing step may keep little of that."""
        stored, steps = self.source.spec, self.row_map.length if self.row_map else 1
        if self.inputs:
            return sum(each.gathered_bytes + each.spec.bytes_of(range(1)) for each in self.inputs)
        if not self.finish or (self.row_map and self.row_map.overlapping):
            return 0
        if self.crop is not None:
            return steps * stored.dtype.itemsize * math.prod(map(len, self.crop))
        return steps * (stored.bytes_of(range(stored.shape[0])) // max(1, stored.shape[0]))

    def close(self) -> None:
        """Close the files that were opened for it."""
        for leaf in self.leaves:
            leaf.source.close()

    def combined(
        self, reader: Callable[[SourceView], Callable[[slice], Column]], rows: Rows
    ) -> Callable[[slice], Column]:
        """Return what gives any stretch of `rows`, given the way to that for each of its leaves."""
        if (combine := self.combine) is None:
            return reader(self)
        readers = [each.combined(reader, rows) for each in self.inputs]
        return lambda own: combine([read(own) for read in readers], rows[own])

    def reader(
        self,
        take: Callable[..., Column],
        rows: Rows,
        slots: Array | None = None,
        gatherer: Gatherer | None = None,
    ) -> Callable[[slice], Column]:
        """Return what gives any stretch of a leaf's `rows`. All that those share is done now.

        `take` gets their stored rows, or else the `slots` of those. It also gets the `crop`, if
        there is one. A `gatherer` is a faster way to windows.
        """
        if self.crop is not None:
            take, gatherer = partial(take, crop=self.crop), None
        row_map, numbers, finish = self.row_map, rows if slots is None else slots, self.finish
        if row_map is None or slots is not None:
            if not (finish or (row_map and row_map.lead)):
                return lambda own: take(numbers[own])
            return lambda own: self._finished(take(numbers[own]), rows[own])
        dense = isinstance(self.source.spec, DenseSpec)
        if not (gatherer and dense and (found := row_map.unbroken(rows))):
            gather = row_map.gatherer(take, rows)
            return lambda own: self._finished(gather(own), rows[own])
        windows, (starts, broken) = gatherer(row_map.length), found
        if not (finish or len(broken)):
            return lambda own: Dense(windows(starts[own]))

        def mended(own: slice) -> Column:
            values, (low, high) = windows(starts[own]), broken.searchsorted([own.start, own.stop])
            if low < high:
                stored = dense_array(take(row_map.stored(rows[broken[low:high]])))
                values[broken[low:high] - own.start] = stored.reshape(high - low, *values.shape[1:])
            steps = values.reshape(len(values) * row_map.length, *values.shape[2:])
            return self._finished(Dense(steps), rows[own])

        return mended

    def _finished(self, column: Column, rows: Rows) -> Column:
        if self.finish is not None:
            return self.finish(column, rows)
        if self.row_map is None or not self.row_map.lead:
            return column
        return Dense(dense_array(column).reshape(len(rows), *self.spec.shape[1:]))
