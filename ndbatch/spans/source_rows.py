"""An input of `NDArrayIter` as a sequence of samples."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import Column, object_bytes
from ndbatch.lazy import cached_property
from ndbatch.sources import SourceView
from ndbatch.spans.budget import requests_for
from ndbatch.spans.demand import Demand
from ndbatch.spans.fetchers import take_now
from ndbatch.spans.lookahead import Requests

Indices: TypeAlias = "list[int] | range | Rows"
#: Why samples are read: for one batch, for a loop that may edit them as it goes, or all at once.
Purpose = Literal["batch", "loop", "all"]

# A pass over chunks reads about this much ahead, or to the end of a row group if that is further.
_RUN_BYTES, _RUN_ROWS = 2**24, 2**16
# A row group that is larger than this is read in several runs.
_MOST_BYTES, _MOST_ROWS = 2**29, 2**22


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
        take = partial(take_now, self.view.source, requests=self._requests)
        return self.view.rows_from(take, np.array(indices, np.int64))

    @cached_property
    def _requests(self) -> Requests | None:
        source = self.view.source
        return requests_for(Demand(source, (None,)), _RUN_BYTES) if source.hints.paged else None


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
