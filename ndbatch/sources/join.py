"""Sources of one kind, end to end."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, disjoint, runs_of, spelled_out
from ndbatch.columns import Column, UnevenSpec
from ndbatch.machine import require_memory
from ndbatch.sources.memory import CategoricalSource
from ndbatch.sources.protocol import JOB_BYTES, Crop, Hints, RowGroups, Source
from ndbatch.stats import count_read

# Less than this is soon copied to the buffer or to scratch, from which a gather takes one call.
_LARGE_BYTES = 2**30


def join(sources: Sequence[Source], noun: str = "files", *, direct: bool = False) -> Source:
    """Return sources that differ only in length and storage as one. `noun` says what they are.

    With `direct`, sources in which any row is cheap to reach are gathered from without a buffer.
    That takes a call for each of them in each block, so it suits a few.
    """
    filled = [source for source in sources if source.spec.shape[0]]
    if len(sources) == 1 or not filled:
        return sources[0]
    categoricals = [source for source in sources if isinstance(source, CategoricalSource)]
    if len(categoricals) == len(sources):
        return CategoricalSource.join(categoricals)
    routes = Counter(source.hints.route for source in filled).most_common()
    route = "; ".join(f"{route} (in {n} of {len(filled)} {noun})" for route, n in routes)
    kind = _Gathered if direct and not any(source.groups for source in filled) else _Grouped
    return kind(sources, Hints.over(sources, route))


def for_windows(source: Source) -> Source:
    """Return a large join as one that is gathered from directly, if any of its rows is cheap.

    Windows cannot be dealt into piles, so the buffer would hold a few pages of each of its groups.
    """
    parts, large = source.parts(), source.spec.bytes_of(range(source.spec.shape[0])) > _LARGE_BYTES
    if not (large and source.groups) or any(part.groups or part.hints.foreign for part in parts):
        return source
    return _Gathered(parts, Hints.over(parts, source.hints.route))


class _Joined(Source):
    def __init__(self, sources: Sequence[Source], hints: Hints) -> None:
        self._sources = filled = [source for source in sources if source.spec.shape[0]]
        self._first_rows = list(itertools.accumulate((s.spec.shape[0] for s in filled), initial=0))
        spec = sources[0].spec.joined([source.spec for source in sources])
        pieces = [piece for source in sources for piece in source.pieces]
        super().__init__(spec, hints, reads=sources, pieces=pieces)

    def parts(self) -> list[Source]:
        return [part for source in self._sources for part in source.parts()]

    def request(self, starts: Rows, stops: Rows) -> int:
        starts, stops = disjoint(starts, stops)
        edges, asked = np.array(self._first_rows), 0
        lows, highs = stops.searchsorted(edges[:-1], "right"), starts.searchsorted(edges[1:])
        for owner in np.flatnonzero(lows < highs).tolist():
            source, own = self._sources[owner], slice(lows[owner], highs[owner])
            low = np.maximum(starts[own] - edges[owner], 0)
            high = np.minimum(stops[own] - edges[owner], source.spec.shape[0])
            if (filled := high > low).any():
                asked += source.request(low[filled], high[filled])
        return asked


class _Gathered(_Joined):
    """Any of its rows is cheap to reach."""

    def take(self, rows: Rows) -> Column:
        order, shares = self._shares(rows)
        columns = [source.take(own) for source, own in shares]
        if len(columns) == 1:
            return columns[0]
        return columns[0].concat(columns).take(order.argsort())

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        return partial(self._windows, length)

    def _windows(self, length: int, starts: Rows) -> Array:
        order, shares = self._shares(starts)
        if any(own.max() + length > source.spec.shape[0] for source, own in shares):
            return super().window_gatherer(length)(starts)
        out, done = np.empty((len(starts), length, *self.spec.shape[1:]), self.spec.dtype), 0
        for source, own in shares:
            out[order[done : (done := done + len(own))]] = source.window_gatherer(length)(own)
        return out

    def _shares(self, rows: Rows) -> tuple[Rows, list[tuple[Source, Rows]]]:
        """Return the order that groups `rows` by source, and each source with its own numbers."""
        owners = np.searchsorted(self._first_rows, rows, "right") - 1
        order = owners.argsort(kind="stable")
        shares = [(int(owners[order[a]]), rows[order[a:b]]) for a, b in runs_of(owners[order])]
        return order, [(self._sources[n], own - self._first_rows[n]) for n, own in shares]


class _Grouped(_Joined):
    """No row group lies across two of its sources."""

    def __init__(self, sources: Sequence[Source], hints: Hints) -> None:
        # A job's rows are held once as they are read, and once end to end.
        work = hints.work_bytes + 2 * JOB_BYTES
        super().__init__(sources, replace(hints, threads=max(1, hints.threads), work_bytes=work))
        counts, groups = [s.spec.shape[0] for s in self._sources], list(map(_groups, self._sources))
        count = sum(rows // own.rows for rows, own in zip(counts, groups, strict=True))
        remedy = "If the inputs are not that large, one of them is damaged: write it again."
        require_memory(f"The index of {count:,} joined groups of rows", 24 * count, remedy)
        starts = map(np.add, map(_group_starts, counts, groups), self._first_rows)
        decoded = max((s.groups.decoded_bytes for s in self._sources if s.groups), default=0)
        self.groups = RowGroups.at(np.concatenate([*starts, self._first_rows[-1:]]), decoded)
        self.chunk_starts = max(
            sources, key=lambda s: s.groups.decoded_bytes if s.groups else 0
        ).chunk_starts

    def take(self, rows: Rows) -> Column:
        columns = [source.take(spelled_out(own)) for source, own, _ in self._split(rows)]
        return columns[0] if len(columns) == 1 else columns[0].concat(columns)

    def read_into(self, rows: RowList, out: Array) -> None:
        for source, own, stretch in self._split(rows):
            source.read_into(own, out[stretch])

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        for source, own, stretch in self._split(rows):
            source.read_crop(spelled_out(own), crop, out[stretch])

    def _split(self, rows: RowList) -> Iterator[tuple[Source, RowList, slice]]:
        """Yield each source that holds some of `rows`, its numbers for them, and their places."""
        done = 0
        while done < len(rows):
            owner = bisect.bisect(self._first_rows, int(rows[done])) - 1
            first, end = self._first_rows[owner : owner + 2]
            stretch = slice(done, done := bisect.bisect_left(rows, end, done, key=int))
            own = rows[stretch]
            own = (
                range(own.start - first, own.stop - first)
                if isinstance(own, range)
                else own - first
            )
            if (source := self._sources[owner]).hints.paged and not source.groups:
                count_read(source.spec.bytes_of(own))
            yield source, own, stretch


def _groups(source: Source) -> RowGroups:
    """Even cheap rows get groups, since each visit to a source has a cost of its own."""
    spec, groups = source.spec, source.groups
    if groups is None and isinstance(spec, UnevenSpec):
        groups = RowGroups.of_values(spec.pointers, JOB_BYTES // max(1, spec.value_bytes))
    return groups or RowGroups(max(1, JOB_BYTES // max(1, spec.bytes_of(range(1)))))


def _group_starts(count: int, groups: RowGroups) -> Rows:
    return np.arange(0, count, groups.rows) if groups.edges is None else groups.edges[:-1]
