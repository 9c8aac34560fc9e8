"""An input's rows in terms of a source's stored rows. Several inputs may draw on one source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Column, Dense, DenseSpec, RowSpec, dense_array
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.protocol import Crop, Source
from ndbatch.storage.pieces import Piece

#: As `Source.window_gatherer`.
Gatherer = Callable[[int], Callable[[Rows], Array]]


class RowMap(ABC):
    """Says which stored rows each row of a view is made from."""

    #: The stored rows in one row, and the runs that they are given as.
    length = run_count = 1
    #: Whether the rows are windows, even of one step.
    windowed = False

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

    @classmethod
    def plain(cls, source: Source, meaning: Meaning | None = None) -> SourceView:
        """Return the view of a source as it is stored."""
        return cls(source, source.spec, source.pieces, meaning=meaning or source.meaning)

    def reader(
        self,
        take: Callable[..., Column],
        rows: Rows,
        slots: Array | None = None,
        gatherer: Gatherer | None = None,
    ) -> Callable[[slice], Column]:
        """Return what gives any stretch of the view's `rows`. All that those share is done now.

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
            return lambda own: self._finished(take(row_map.stored(rows[own])), rows[own])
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

    def read(
        self, take: Callable[..., Column], rows: Rows, gatherer: Gatherer | None = None
    ) -> Column:
        """Return the view's `rows`, as `reader` does."""
        return self.reader(take, rows, None, gatherer)(slice(0, len(rows)))

    def _finished(self, column: Column, rows: Rows) -> Column:
        if self.finish is not None:
            return self.finish(column, rows)
        if self.row_map is None or not self.row_map.lead:
            return column
        return Dense(dense_array(column).reshape(len(rows), *self.spec.shape[1:]))
