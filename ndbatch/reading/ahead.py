"""Making a span's batches, on the loop's thread or ahead of it on the others."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from ndbatch.batch import DataBatch
from ndbatch.reading.batches import Gathered, Output, Pipeline, UsualForm, bytes_of
from ndbatch.reading.budget import Budget
from ndbatch.reading.spans import Fault, Span
from ndbatch.workers import Call, ThreadPool

T = TypeVar("T")

# Enough calls are queued that no thread is idle while the loop takes the result of one.
_CALLS_A_THREAD = 2
# A thread gathers one call's rows while the loop's thread requests the next one's from the disk.
_COLD_CALLS = 2
# A thread that only gathers is handed about this much at once. With less, it would spend much of
# its time on taking turns at the GIL with the loop's thread.
_CALL_BYTES, _LEAST_CALLS = 2**22, 4
# To hand a call to a thread takes as long as dozens of quick transforms, so a call has up to this
# many batches. In case they are slow, it has at most a small share of those taken and those left.
_MOST_TRANSFORMS, _TRANSFORM_SHARE = 64, 16


class Preparer:
    """Gathers blocks and transforms their batches, as far ahead as memory allows."""

    def __init__(self, pipeline: Pipeline, budget: Budget) -> None:
        self._pipeline, self._budget = pipeline, budget
        # The largest output of the transform so far. Until there is one, a batch goes alone.
        self._output_bytes = self._transformed = 0

    def batches(self, pool: ThreadPool, span: Span) -> Iterator[list[DataBatch]]:
        """Yield the span's batches, a block or a transformed batch at a time."""
        blocks = span.blocks(self._budget.block_batches)
        if self._pipeline.transform is None:
            return (self._gathered_ahead if self._budget.ahead_bytes else self._gathered)(
                pool, span, blocks
            )
        if self._budget.ahead_bytes:
            return self._transformed_ahead(pool, span, blocks)
        return chain.from_iterable(self._transformed_here(span, block) for block in blocks)

    def _gathered(
        self, pool: ThreadPool, span: Span, blocks: Iterator[range]
    ) -> Iterator[list[DataBatch]]:
        deliver = self._pipeline.deliver
        for block in blocks:
            span.wait(block)
            try:
                batches = deliver(*span.gather(block))
            except Exception as error:
                raise Fault(block.stop - 1, error) from None
            yield batches

    def _gathered_ahead(
        self, pool: ThreadPool, span: Span, blocks: Iterator[range]
    ) -> Iterator[list[DataBatch]]:
        budget, deliver = self._budget, self._pipeline.deliver
        size = budget.block_batches * budget.batch_bytes
        count = max(1, min(_CALL_BYTES, budget.ahead_bytes // _LEAST_CALLS) // size)
        depth = min(_CALLS_A_THREAD * (budget.threads + 1), budget.ahead_bytes // (count * size))
        # The first block goes alone, since it may have fewer jobs to wait for.
        groups = chain(
            map(list, zip(islice(blocks, 1))), iter(lambda: [*islice(blocks, count)], [])
        )
        work = ((own[-1], partial(_gather_all, span, own)) for own in groups)
        # Each call that is queued for a cold file first requests its rows, which delays the oldest.
        for block, call in _in_turn(
            pool, span, work, lambda: min(depth, _COLD_CALLS) if span.cold else depth, helps=True
        ):
            try:
                gathered = pool.result(call)
                while gathered:
                    batches = deliver(*gathered.popleft())
                    while gathered and len(batches) < self._pipeline.most_batches:
                        batches += deliver(*gathered.popleft())
                    yield batches
            except Exception as error:
                raise Fault(block.stop - 1, error) from None

    def _transformed_here(self, span: Span, block: range) -> Iterator[list[DataBatch]]:
        span.wait(block)
        gathered, usual = _gather(span, block), self._pipeline.usual
        return self._pipeline.delivered(self._pipeline.outputs(gathered, usual), gathered, usual)

    def _transformed_ahead(
        self, pool: ThreadPool, span: Span, blocks: Iterator[range]
    ) -> Iterator[list[DataBatch]]:
        budget, most_calls = self._budget, _CALLS_A_THREAD * self._budget.threads

        def work() -> Iterator[tuple[range, Callable[[], Iterator[list[DataBatch]]]]]:
            for block in blocks:
                while block:
                    batches = min(self._transformed, span.epoch.batches - block.start)
                    count = min(_MOST_TRANSFORMS, batches // (_TRANSFORM_SHARE * budget.threads))
                    count = max(1, min(count, outputs() // most_calls))
                    own, block, usual = block[:count], block[count:], self._pipeline.usual
                    yield own, partial(self._transform, pool, span, own, usual, most_calls)

        def outputs() -> int:
            return self._output_bytes and budget.ahead_bytes // self._output_bytes

        for block, call in _in_turn(
            pool, span, work(), lambda: min(most_calls, outputs()), helps=False
        ):
            yield from pool.result(call)
            self._transformed += len(block)

    def _transform(
        self, pool: ThreadPool, span: Span, block: range, usual: UsualForm | None, calls: int
    ) -> Iterator[list[DataBatch]]:
        """Transform a block on this thread, and return what delivers it on the loop's.

        If the outputs outgrow their share of the memory, the rest are left to the loop's thread.
        """
        gathered, room = _gather(span, block), self._budget.ahead_bytes // calls
        done, rest = deque[Output](), self._pipeline.outputs(gathered, usual)
        try:
            for output in rest:
                done.append(output)
                self._output_bytes = max(self._output_bytes, size := bytes_of(output), 1)
                if (room := room - size) < 0 or pool.closed:
                    break
        except Exception as error:
            rest = _raising([error])
        return self._pipeline.delivered(chain(_drained(done), rest), gathered, usual)


def _in_turn(
    pool: ThreadPool,
    span: Span,
    work: Iterator[tuple[range, Callable[[], T]]],
    depth: Callable[[], int],
    helps: bool,
) -> Iterator[tuple[range, Call[T]]]:
    """Queue up to `depth()` functions once their blocks' rows are read, and yield them in order.

    If the loop's thread `helps`, it runs some itself: to sleep and be woken takes as long.
    """
    queued, coming = deque[tuple[range, Call[T]]](), None
    while True:
        while (not queued or len(queued) < depth()) and (coming := coming or next(work, None)):
            if queued and not span.is_read(coming[0]):
                break
            span.wait(coming[0])
            queued.append((coming[0], pool.submit(coming[1], urgent=True)))
            coming = None
        if not queued:
            return
        for _, call in queued if helps else ():
            if not queued[0][1].done:
                pool.run_here(call)
        yield queued.popleft()


def _gather(span: Span, block: range) -> Gathered:
    try:
        return span.gather(block)
    except Exception as error:
        raise Fault(block.stop - 1, error) from None


def _gather_all(span: Span, blocks: list[range]) -> deque[Gathered]:
    return deque(map(span.gather, blocks))


def _drained(items: deque[T]) -> Iterator[T]:
    while items:
        yield items.popleft()


def _raising(error: list[Exception]) -> Iterator[Any]:
    raise error.pop()
    yield
