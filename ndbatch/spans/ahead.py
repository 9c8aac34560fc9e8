"""Preparing blocks on the threads, ahead of the loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar, cast

from ndbatch.spans.budget import Budget
from ndbatch.workers import Call, Crew

B = TypeVar("B")
T = TypeVar("T")

# A thread that only gathers is handed about this much at once. With less, it would spend much of
# its time on taking turns at the GIL with the loop's thread.
_CALL_BYTES = 2**22
_LEAST_CALLS = 4


class Ahead:
    """Keeps as many blocks on the threads as the budget has room for.

    `behind_reads` says that the blocks are only gathered, by threads that also read a file.
    """

    def __init__(self, budget: Budget, behind_reads: bool) -> None:
        self._budget, self._behind_reads = budget, behind_reads
        # What a transform makes cannot be known beforehand, so the first block goes alone.
        self._block_bytes, self._depth = 0, 1

    def allow_for(self, block_bytes: int) -> None:
        """Take note of the size of a prepared block."""
        if block_bytes > self._block_bytes or not self._block_bytes:
            self._block_bytes = max(1, block_bytes)
            self._depth = self._budget.blocks_ahead(self._block_bytes)

    def calls(
        self, crew: Crew, prepare: Callable[[B], T], blocks: Iterator[B]
    ) -> Iterator[tuple[B, Call[T]]]:
        """Queue `prepare(block)` for each of `blocks`, and yield them in order with their calls."""
        queued: deque[tuple[B, Call[T]]] = deque()
        while True:
            for block in islice(blocks, max(0, self._depth - len(queued))):
                queued.append((block, crew.call(partial(prepare, block), urgent=True)))
            if not queued:
                return
            first = queued[0][1]
            if self._behind_reads:  # To gather takes less time than for a thread to end its read.
                first.run_here()
            elif self._budget.loop_helps:  # To sleep and be woken takes as long as to gather.
                for _, call in queued:
                    if not first.done:
                        call.run_here()
            yield queued.popleft()

    def groups(self, blocks: Iterator[B]) -> Iterator[list[B]]:
        """Divide blocks that need only be gathered into those that are worth one call."""
        budget = self._budget
        size = budget.block_batches * budget.batch_bytes
        count = max(1, min(_CALL_BYTES, budget.ahead_bytes // _LEAST_CALLS) // size)
        self.allow_for(count * size)
        return iter(lambda: list(islice(blocks, count)), [])

    def in_groups(
        self, crew: Crew, gather: Callable[[B], T], blocks: Iterator[B]
    ) -> Iterator[tuple[B, Callable[[], T]]]:
        """Have `groups` of blocks gathered, and yield each block with the call that returns it."""

        def several(own: tuple[list[B], deque[T]]) -> None:
            own[1].extend(map(gather, own[0]))

        pending: Iterator[tuple[list[B], deque[T]]] = ((g, deque()) for g in self.groups(blocks))
        for (group, done), call in self.calls(crew, several, pending):
            with suppress(Exception):
                call.result()
            for block in group:  # To ask the call again raises its error, at the block concerned.
                yield block, done.popleft if done else cast("Callable[[], T]", call.result)
