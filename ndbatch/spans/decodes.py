"""Counting the chunks that reads will decode, without reading."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, pointers_for, ranges, spelled_out
from ndbatch.columns import CsrSpec
from ndbatch.limits import require_memory
from ndbatch.plan import Plan
from ndbatch.spans.buffer import Reads
from ndbatch.spans.demand import Demand
from ndbatch.spans.held import Held, HeldRuns, rows_at

_STRIDE = 2**14
# Beyond this many, the chunks of evenly spaced rows are worked out from the first and the last.
_MOST_LISTED_ROWS = 2**21


def is_regular(demand: Demand, plan: Plan) -> bool:
    """Say whether an epoch is too long to count quickly, and plain enough for a formula."""
    chunks = {piece.chunk for piece in demand.source.pieces}
    plain_order = not (plan.weights or plan.buckets or plan.decks)
    long_range = isinstance(plan.selection.rows, range) and plan.size > _MOST_LISTED_ROWS
    return long_range and plain_order and demand.even and len(chunks) == 1 and _chunks_known(demand)


def _chunks_known(demand: Demand) -> bool:
    """Say whether each piece's chunks follow from their length. Otherwise groups are counted."""
    return not any(piece.beneath or piece.period for piece in demand.source.pieces)


class ChunkCounter:
    """Adds up the decodes of some spans. Chunks that hold the same rows count as one."""

    def __init__(self, demand: Demand) -> None:
        self._demand, self._spec, pieces = demand, demand.source.spec, demand.source.pieces
        self._first_rows = pointers_for(np.array([piece.spec.shape[0] for piece in pieces]))
        self._first_offsets = self._spec.offsets(self._first_rows)
        self._chunked = np.array([piece.chunk is not None for piece in pieces])
        self._lengths = np.array([piece.chunk or 1 for piece in pieces])
        counts = -(-np.diff(self._first_offsets) // self._lengths) * self._chunked
        self._by_groups = not _chunks_known(demand)
        groups = demand.groups.of(self._first_rows[-1:] - 1) + 1
        self._first_chunks = pointers_for(groups if self._by_groups else counts)
        self._needed = np.zeros(1, bool)  # It grows to a flag for each chunk.
        self._decodes, self._whole_epoch = 0.0, True

    def add(self, held: Held, reads: Reads | None, weight: float) -> None:
        """Count a span that `reads` the rows `held`, and that stands for `weight` spans."""
        sparse = isinstance(self._spec, CsrSpec) and not self._by_groups
        if isinstance(held, HeldRuns):
            touched = self._touched(iter([(held.starts, held.stops)]))
        elif isinstance(held, range) and not sparse:
            touched = self._touched(iter([(np.array([held.start]), np.array([held.stop]))]))
        else:
            touched = self._touched((rows, rows + 1) for _, rows in _strides(held))
        self._needed = self._needed | touched
        self._whole_epoch &= weight == 1
        self._decodes += weight * (
            self._by_job(held, reads) if sparse and reads else int(touched.sum())
        )

    def times(self, plan: Plan) -> float:
        """Return how often an epoch decodes a chunk that it needs, on average."""
        needed = int(self._needed.sum())
        chunks = needed if self._whole_epoch else max(needed, self._selected_chunks(plan))
        return max(1.0, self._decodes / max(1, chunks))

    def regular_times(self, plan: Plan, span_rows: int) -> float:
        """As `times`, by formula, where `is_regular` holds."""
        rows = plan.selection.rows
        assert isinstance(rows, range)
        chunks = max(1, self._range_chunks(rows))
        chunk_rows = plan.size / chunks
        if not plan.shuffle:  # A span ends with a chunk, unless the chunk is the longer.
            longest = min(self._lengths[0], np.diff(self._first_rows).max()) / abs(rows.step)
            spans = math.ceil(min(longest, plan.size) / plan.parts / span_rows)
            return max(1.0, spans * min(1.0, chunk_rows / float(min(longest, plan.size))))

        def chance(count: float) -> float:
            """Return how likely it is that so many random rows touch a given chunk."""
            return float(1 - (1 - count / plan.size) ** chunk_rows)

        full, rest = divmod(plan.size / plan.parts, span_rows)
        return max(1, (full * chance(span_rows) + chance(rest)) / chance(plan.size / plan.parts))

    def _by_job(self, held: Held, reads: Reads) -> int:
        """A sparse row can lie across two chunks, so two jobs may decode the same one."""
        job_starts = pointers_for(reads.stops - reads.starts)[reads.edges]
        total, last_job, last_stop = 0, -1, 0
        for start, rows in _strides(rows_at(held, ranges(reads.starts, reads.stops))):
            first, stop = self._chunks(rows, rows + 1)
            if len(filled := np.flatnonzero(stop > first)):
                first, stop = first[filled], stop[filled]
                job = job_starts.searchsorted(start + filled, "right")
                done = np.append(last_stop, stop[:-1]) * (job == np.append(last_job, job[:-1]))
                total += int((stop - np.maximum(first, done)).sum())
                last_job, last_stop = job[-1], stop[-1]
        return total

    def _selected_chunks(self, plan: Plan) -> float:
        rows = plan.selection.rows
        if plan.weights:
            rows = plan.selection.at(np.flatnonzero(np.diff(plan.weights.ends, prepend=0)))
        if isinstance(rows, range) and len(rows) > _MOST_LISTED_ROWS:
            count = self._range_chunks(rows)
        else:
            count = self._touched(self._demand.runs(own) for _, own in _strides(rows)).sum()
        # Under "chunks", the parts divide the chunks among themselves.
        return float(count / (plan.parts if plan.decks else 1))

    def _range_chunks(self, rows: range) -> float:
        first, stop = self._chunks(*self._demand.runs(np.array([rows[0], rows[-1]])))
        return float(min(stop.max() - first.min(), len(rows) * max(1, (stop - first).sum() / 2)))

    def _touched(self, runs: Iterator[tuple[Rows, Rows]]) -> Array:
        count = max(1, int(self._first_chunks[-1]))
        remedy = "If the input is not that large, it is damaged: write it again."
        require_memory(f"Keeping count of {count:,} chunks", 4 * count, remedy)
        touched = np.zeros(count, bool)
        for starts, stops in runs:
            touched[ranges(*self._chunks(starts, stops))] = True
        return touched

    def _chunks(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        """Return the first chunk of each run of rows, and the one after its last."""
        if self._by_groups:
            return self._demand.groups.of(starts), self._demand.groups.of(stops - 1) + 1
        low, high = self._spec.offsets(starts), self._spec.offsets(stops)
        (first, _), (last, chunked) = self._number(starts, low), self._number(stops - 1, high - 1)
        return first, np.where(high > low, last + chunked, first)

    def _number(self, rows: Rows, offsets: Rows) -> tuple[Rows, Array]:
        piece = self._first_rows.searchsorted(rows, "right") - 1
        within = (offsets - self._first_offsets[piece]) // self._lengths[piece]
        return self._first_chunks[piece] + within * self._chunked[piece], self._chunked[piece]


def _strides(rows: RowList) -> Iterator[tuple[int, Rows]]:
    for start in range(0, len(rows), _STRIDE):
        yield start, spelled_out(rows[start : start + _STRIDE])
