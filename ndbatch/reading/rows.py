"""An input's rows for those who want no batches: one by one as samples, or a block at a time."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from ndbatch.adapters import Adapter
from ndbatch.arrays import Rows
from ndbatch.columns import Column, CsrSpec, RaggedSpec, object_bytes
from ndbatch.lazy import cached_property
from ndbatch.plan import Epoch, Plan, Selection
from ndbatch.reading.batches import PINNED_BYTES, Gathered, Pipeline
from ndbatch.reading.budget import BUFFER_BYTES, Limits, buffer_for_all_cores, prefetcher_for
from ndbatch.reading.fields import Field
from ndbatch.reading.needs import RowsNeeded
from ndbatch.reading.prefetch import Prefetcher
from ndbatch.reading.reader import Reader
from ndbatch.reading.store import take_now
from ndbatch.sources import SourceView

Indices: TypeAlias = "list[int] | range | Rows"
#: Why samples are read: for one batch, for a loop that may edit them as it goes, or all at once.
Purpose = Literal["batch", "loop", "all"]

# A pass over chunks reads about this much ahead, or to the end of a row group if that is further.
_RUN_BYTES, _RUN_ROWS = 2**24, 2**16
# A row group that is larger than this is read in several runs.
_MOST_BYTES, _MOST_ROWS = 2**29, 2**22
_LEAST_BUFFER_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class SourceRows:
    """Sample `i` is row `i` of the `view`."""

    view: SourceView

    def __len__(self) -> int:
        return self.view.spec.shape[0]

    def getter(self, indices: Indices, purpose: Purpose) -> Callable[[int], Any]:
        """Return the way from a place in `indices` to its sample. In a pass, they ascend."""
        source = self.view.source
        if purpose == "batch":
            return self.read(indices).row
        if source.groups and source.chunked and (source.hints.stable or purpose == "all"):
            return _ReadAhead(self, indices)
        return lambda place: self.read(indices[place : place + 1]).row(0)

    def read(self, indices: Indices) -> Column:
        """Return these rows."""
        take = partial(take_now, self.view.source, prefetcher=self._prefetcher)
        return self.view.read(take, np.array(indices, np.int64))

    @cached_property
    def _prefetcher(self) -> Prefetcher | None:
        source = self.view.source
        return (
            prefetcher_for(RowsNeeded(source, (None,)), _RUN_BYTES) if source.hints.paged else None
        )


class _ReadAhead:
    """Serves a pass from runs of rows that end with a row group, so that each is decoded once."""

    def __init__(self, rows: SourceRows, indices: Indices) -> None:
        self._rows, self._indices, self._run = rows, indices, range(0)
        self._column: Column | None = None
        objects = rows.view.spec.dtype.hasobject
        self._object_bytes = object_bytes(rows.read, range(len(rows))) if objects else 0

    def __call__(self, place: int) -> Any:
        if place not in self._run:
            end = self._run_end(int(self._indices[place]))
            self._run = range(place, bisect.bisect_left(self._indices, end, place))
            self._column = None  # Before the next one is read.
            with suppress(Exception):  # Then the run is read singly, up to the sample at fault.
                self._column = self._rows.read(self._indices[place : self._run.stop])
        if self._column is None:
            return self._rows.read(self._indices[place : place + 1]).row(0)
        # A copy, or a sample that is kept would keep the whole run in memory.
        return self._column.take(np.array([place - self._run.start])).row(0)

    def _run_end(self, start: int) -> int:
        view, count = self._rows.view, len(self._rows)

        def size(stop: int) -> int:
            return view.spec.bytes_of(range(start, stop)) + (stop - start) * self._object_bytes

        def end(most_bytes: int, most_rows: int) -> int:
            stops = range(start + 1, min(start + most_rows, count) + 1)
            return stops[max(0, bisect.bisect(stops, most_bytes, key=size) - 1)]

        stop, groups = end(_RUN_BYTES, _RUN_ROWS), view.source.groups
        if groups is None or view.row_map:
            return stop
        group_end = groups.bounds(groups.of(np.array([stop - 1])), count)[1][0]
        return min(int(group_end), end(_MOST_BYTES, _MOST_ROWS))


def scan_view(view: SourceView) -> Generator[Column, None, None]:
    """Yield all the rows of a view that has some, about a megabyte at a time."""
    source, rows = view.source, Selection(range(view.spec.shape[0]))
    size = min(max(1, PINNED_BYTES // max(1, _field(view).row_bytes(rows))), _RUN_ROWS)
    plan = Plan(rows, size, "keep", False, 0)
    # With room for a few row groups, each is decoded once.
    groups = 4 * source.groups.decoded_bytes if source.groups else 0
    room = min(max(_LEAST_BUFFER_BYTES, groups, buffer_for_all_cores(source)), BUFFER_BYTES)
    with closing(column_reader([view], plan, Limits(None, room)).feed(plan.epoch(0), 0)) as blocks:
        for block in blocks:
            yield from (column for (column,) in block)


def column_reader(views: Sequence[SourceView], plan: Plan, limits: Limits) -> Any:
    """Return a `Reader` each of whose batches is a list of these views' columns."""
    return Reader(
        _AsGathered([*map(_field, views)], "N", plan, None, Adapter()), plan, None, limits
    )


def _field(view: SourceView) -> Field:
    spec = view.spec
    width = 1 if isinstance(spec, RaggedSpec) else None  # They are not padded.
    return Field("data", "", None, view, 0, spec.dtype, isinstance(spec, CsrSpec), width)


class _AsGathered(Pipeline):
    """Delivers each batch as its columns."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.most_batches = 1

    def cut(self, rows: Rows, columns: Any, epoch: Epoch, block: range, *_: Any) -> Gathered:
        return columns, rows, epoch, block

    def deliver(self, runs: Any, rows: Rows, epoch: Epoch, block: range) -> list[Any]:
        return [runs]
