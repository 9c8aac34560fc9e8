"""Where each span ends. That never changes what a batch holds."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ndbatch.allocation import computed, stretches
from ndbatch.arrays import Rows
from ndbatch.plan import Epoch
from ndbatch.spans.fetchers import SLOT_BYTES, SpanSample, Staged

# Rows may be this much larger than the average, or chance alone would often cost one more span.
_CHANCE = 1.03
# An epoch's cost is worked out from about this many of its rows and of its spans at most, taken in
# a few stretches. The spans of a random order are alike, so fewer will do.
_SAMPLED_ROWS = 2**19
_SAMPLED_SPANS = 256
_SAMPLED_RANDOM_SPANS = 8
_STRETCHES = 4


@dataclass(frozen=True)
class SpanSize:
    """Spans of at most `batches` batches, of which `at_once` are in memory."""

    batches: int
    at_once: int = 1
    #: The sources that are read for each span, and the bytes of an average row in them all.
    staged: tuple[Staged, ...] = ()
    row_bytes: int = 0
    #: Whether an epoch's spans are of one length. Where each costs a pass over the file, the loop
    #: would be through a short last one long before the next epoch's first had been read.
    evened: bool = False

    def rows(self, epoch: Epoch, start: int) -> Rows:
        """Return the rows of the span that starts at the position `start`."""
        size = epoch.plan.batch_size
        most = self._batches(epoch, start) * size
        least = epoch.start_of(epoch.batch_at(start) + 1) - start
        stop = epoch.deck_end(start + least)
        whole_deck = stop <= start + most + size
        rows = epoch.rows(start, stop if whole_deck else start // size * size + most)
        if not self.staged:
            return rows
        room_rows = (self.batches + whole_deck) * size
        count = self._fitting(rows, range(least, len(rows), size), room_rows)
        if not epoch.plan.random and start + count < epoch.end:
            count = self._at_group_edge(
                rows[:count], epoch.rows(start + count, start + count + 1), least
            )
        return rows if count == len(rows) else computed(count, np.int64, rows.__getitem__)

    def sample(self, epoch: Epoch) -> SpanSample:
        """Return spans from all over the epoch, or all of them if they are few."""
        span_rows = self._batches(epoch, 0) * epoch.plan.batch_size
        return SpanSample(epoch.plan, self.at_once, span_rows, self._sampled(epoch, span_rows))

    def _batches(self, epoch: Epoch, start: int) -> int:
        if not self.evened:
            return self.batches
        left = max(1, epoch.batches - epoch.batch_at(start) - 1)  # The last span takes one more.
        return math.ceil(left / math.ceil(left / self.batches))

    def _sampled(self, epoch: Epoch, span_rows: int) -> Iterator[tuple[Rows, float]]:
        plan = epoch.plan
        alike = plan.random and not (plan.decks or plan.buckets)
        most = _SAMPLED_RANDOM_SPANS if alike else _SAMPLED_SPANS
        sampled = _SAMPLED_ROWS // max((f.demand.run_count for f in self.staged), default=1)
        taken = max(1, min(sampled // span_rows, _STRETCHES))
        start = stop = 0
        while start < epoch.end:
            spans: list[Rows] = []
            enough = min(start + max(span_rows, sampled // taken), epoch.end)
            while stop < enough and len(spans) < most // _STRETCHES:
                spans.append(self.rows(epoch, stop))
                stop += len(spans[-1])
            # Skip ahead by whole stretches, and count this one once for each. The epoch's last
            # span is short, so it is never skipped.
            repeats = max(1, min(epoch.end // taken, epoch.end - start - 1) // (stop - start))
            following = start + repeats * (stop - start)
            if repeats > 1 and (edge := epoch.deck_end(following)) < epoch.end:
                following = edge
            yield from ((rows, (following - start) / (stop - start)) for rows in spans)
            start = stop = following

    def _fitting(self, rows: Rows, counts: range, room_rows: int) -> int:
        """Return how many of `rows` fit in the memory of `room_rows` average ones."""
        room = _CHANCE * room_rows * (self.row_bytes + SLOT_BYTES * len(self.staged))

        def memory(count: int) -> int:
            return sum(fetcher.memory(rows[:count]) for fetcher in self.staged)

        if not counts or memory(len(rows)) <= room:
            return len(rows)
        return counts[max(0, bisect.bisect(counts, room, key=memory) - 1)]

    def _at_group_edge(self, rows: Rows, following: Rows, least: int) -> int:
        """Leave to the next span the last rows, if it will decode their group anyway."""
        demand = max((f.demand for f in self.staged), key=lambda d: d.groups.decoded_bytes)
        (group,), count = demand.first_groups(following), len(rows)
        for stretch in stretches(len(rows)):
            if (others := demand.first_groups(rows[::-1][stretch]) != group).any():
                count -= stretch.start + int(others.argmax())
                break
        return count if count >= least else len(rows)
