"""An input's rows in terms of a source's stored rows. Several inputs may draw on one source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ndbatch.arrays import Rows
from ndbatch.columns import Column, DenseSpec, RowSpec
from ndbatch.lazy import cached_property
from ndbatch.sources.protocol import Source
from ndbatch.storage import Piece


class RowMap(ABC):
    """Says which stored rows each row of a view is made from."""

    #: The stored rows in one row, and the runs that they are given as.
    length = run_count = 1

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

    def unbroken(self, rows: Rows) -> Rows | None:
        """Return where each of `rows` starts, if each is `length` stored rows in a run."""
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
    #: `finish(stored, rows)` makes the view's `rows` from their `stored` rows, as by a reshape.
    finish: Callable[[Column, Rows], Column] | None = None
    #: What the view does to the stored rows, in words for people.
    description: str = ""

    @classmethod
    def plain(cls, source: Source) -> SourceView:
        """Return the view of a source as it is stored."""
        return cls(source, source.spec, source.pieces)

    @cached_property
    def _dense(self) -> bool:
        return isinstance(self.source.spec, DenseSpec)

    def rows_from(
        self,
        take: Callable[[Rows], Column],
        rows: Rows,
        slots: Rows | None = None,
        take_windows: Callable[[Rows, int], Column] | None = None,
    ) -> Column:
        """Return the view's `rows`. `take` gets their stored rows, or else the `slots` of those.

        `take_windows` is as the source's. It is a faster way to the same rows.
        """
        if slots is not None or (row_map := self.row_map) is None:
            column = take(rows if slots is None else slots)
        elif take_windows and self._dense and (starts := row_map.unbroken(rows)) is not None:
            column = take_windows(starts, row_map.length)
        else:
            column = take(row_map.stored(rows))
        return column if self.finish is None else self.finish(column, rows)
