"""How `buffer_bytes` and `num_workers` are spent."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ndbatch.plan import Plan, chunks_of
from ndbatch.sources import SlowSource, Source
from ndbatch.spans.cutting import PINNED_BYTES
from ndbatch.spans.fields import Field
from ndbatch.spans.pipeline import Pipeline
from ndbatch.workers import usable_cores

# Rows are planned this many at a time when no source gains from a longer view.
_SPAN_ROWS = 2**16
_ROW_NUMBER_BYTES = 8
# Decoding threads may use this much scratch memory beside an eighth of the buffer.
_SCRATCH_BYTES = 24 * 2**20
_GATHERED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Budget:
    """The sizes of reading ahead. A *span* is planned at once, and a *block* gathered at once."""

    threads: int
    span_batches: int
    #: The batches in a span that has the buffer to itself, and so cannot be read ahead. It is
    #: more than `span_batches` only where fewer spans mean fewer decodes.
    lone_span_batches: int
    block_batches: int
    #: The memory for blocks that are prepared ahead on the threads.
    ahead_bytes: int
    #: The slow fields that are decoded once and kept: true if all rows between the first and
    #: the last selected one are held, and false if only the selected ones are.
    kept: dict[str, bool]

    def stages(self, field: Field) -> bool:
        """Say whether the field is read anew for each span."""
        return isinstance(field.source, SlowSource) and field.name not in self.kept


def with_windows(plan: Plan, fields: list[Field], buffer_bytes: int) -> Plan:
    """Return the plan for `shuffle="chunks"`. Only here does the buffer change what a batch holds.

    A window is sized as if every field were staged, and by two threads, so that neither the
    storage of the other fields nor `num_workers` changes the order.
    """
    leader = next((f.source for f in fields if f.role == "data" and f.source.chunk_rows), None)
    row_bytes = sum(field.source.row_bytes for field in fields)
    if leader is None:
        return plan
    chunks = chunks_of(plan.selection, leader.edges())
    if plan.parts == 1 and plan.size * row_bytes <= buffer_bytes:
        return replace(plan, chunks=chunks)
    # The rest of the buffer is for labels that are kept, and for batches that are transformed.
    rows = buffer_bytes * 3 // 4 // _span_row_bytes(2, row_bytes, [leader.unit_rows] * len(fields))
    return replace(plan, chunks=chunks, windows=chunks.windows(rows, plan.parts))


def allocate(pipeline: Pipeline, plan: Plan, num_workers: int | None, buffer_bytes: int) -> Budget:
    """Share out the buffer and the threads. Nothing in the result changes what a batch holds."""
    fields = pipeline.fields
    slow = {field.name: field.source for field in fields if isinstance(field.source, SlowSource)}
    batch_bytes = plan.batch_rows * (sum(field.row_bytes for field in fields) + _ROW_NUMBER_BYTES)
    _check_fits(plan, batch_bytes)
    threads = _threads(fields, num_workers, buffer_bytes)
    # The larger a block, the thinner Python's overhead is spread; but its batches pin it.
    block_batches = max(
        1, min(pipeline.most_batches, min(PINNED_BYTES, buffer_bytes) // batch_bytes)
    )

    ahead_bytes = 0
    # Handing a block to a thread costs more than gathering it, unless the user knows better.
    if threads and (pipeline.transform is not None or (num_workers and not slow)):
        ahead_bytes = buffer_bytes // (8 if plan.windows else 4) if slow else buffer_bytes
    # The row pointers of sparse matrices on disk are in memory too, and can be many.
    pointer_bytes = sum(s.pointers.nbytes for s in slow.values() if s.pointers is not None)
    room = buffer_bytes - ahead_bytes
    room -= min(room // 2, max(0, pointer_bytes - _SCRATCH_BYTES // 4))

    kept, kept_bytes = _keep(slow, plan, room)
    staged = [source for name, source in slow.items() if name not in kept]
    room -= kept_bytes
    if staged:
        if 2 * plan.batch_rows * sum(source.row_bytes for source in staged) > room:
            threads = 0
        lone_batches = _staged_span(staged, plan, room, 1)
        span_batches = _staged_span(staged, plan, room, 2) if threads else lone_batches
        paired, lone = (
            sum(decodes(source, plan, batches) * source.row_bytes for source in staged)
            for batches in (span_batches, lone_batches)
        )
        if paired <= 1.3 * lone:
            lone_batches = span_batches
        # A few blocks are gathered ahead too, or a loop would wait for that much of the work.
        if not ahead_bytes and batch_bytes <= _GATHERED_BYTES // 2:
            ahead_bytes = _GATHERED_BYTES
    else:
        # The threads drain at the end of a span, so it should be long beside their work.
        blocks = max(
            1, _SPAN_ROWS // (block_batches * plan.batch_size), 32 * threads * bool(ahead_bytes)
        )
        span_batches = lone_batches = blocks * block_batches
    return Budget(
        threads, span_batches, lone_batches, block_batches, ahead_bytes if threads else 0, kept
    )


def _threads(fields: list[Field], num_workers: int | None, buffer_bytes: int) -> int:
    if num_workers is None:
        num_workers = min(usable_cores(), max(field.source.useful_threads for field in fields))
        num_workers *= all(field.source.thread_safe for field in fields)
    slow = [field.source for field in fields if isinstance(field.source, SlowSource)]
    scratch = max((source.scratch_bytes for source in slow), default=0)
    if not scratch:
        return num_workers
    return min(num_workers, (_SCRATCH_BYTES + buffer_bytes // 8) // scratch)


def _keep(slow: dict[str, SlowSource], plan: Plan, room: int) -> tuple[dict[str, bool], int]:
    """Choose the fields to keep across epochs, and return them with the memory that they take."""
    stable = {name: source for name, source in slow.items() if source.stable}
    if not stable:
        return {}, 0
    extent = len(plan.selection.extent())

    def cost(source: SlowSource, whole: bool) -> int:
        if whole:
            return extent * source.row_bytes
        return plan.size * (source.row_bytes + _ROW_NUMBER_BYTES)

    if len(stable) == len(slow):
        for whole in (True, False):
            if (total := sum(cost(source, whole) for source in slow.values())) <= room:
                return dict.fromkeys(slow, whole), total
    # Not everything fits. Keep the small ones, such as labels, and leave most of the room to spans.
    kept, total = {}, 0
    for name, source in sorted(stable.items(), key=lambda item: item[1].row_bytes):
        whole = cost(source, True) <= cost(source, False)
        if total + cost(source, whole) <= room // (8 if plan.windows else 4):
            kept[name] = whole
            total += cost(source, whole)
    return kept, total


def _staged_span(staged: list[SlowSource], plan: Plan, room: int, spans: int) -> int:
    """Return the batches in a span, such that `spans` of them fill `room`."""
    row_bytes = sum(source.row_bytes for source in staged)
    rows = room // _span_row_bytes(spans, row_bytes, [source.unit_rows for source in staged])
    return max(1, -(-rows // plan.batch_size))


def decodes(source: Source, plan: Plan, span_batches: int) -> float:
    """Estimate how often an epoch decodes a chunk of a staged source, or 0 if it has none."""
    if not source.chunk_rows:
        return 0.0
    if not (plan.random or plan.buckets or plan.sampled) and isinstance(plan.selection.rows, range):
        return 1.0
    # A chunk is decoded in each span that one of its rows falls in.
    window = max(1, plan.size // plan.parts // (plan.windows.each if plan.windows else 1))
    spans = -(-window // (span_batches * plan.batch_size))
    extent = len(plan.selection.extent())
    share = plan.size / (1 if plan.windows else plan.parts)
    rows = max(1.0, min(source.chunk_rows, extent) * share / extent)
    return float(spans * (1 - (1 - 1 / spans) ** rows))


def _span_row_bytes(spans: int, row_bytes: int, unit_rows: list[int]) -> int:
    """Return what each row of a span costs the buffer, with `spans` of them in memory at once.

    Row numbers take memory too. They may exceed the buffer by an eighth, so that a file four
    times its size is still eight spans.
    """
    numbers = 16 + sum(16 + 64 // rows for rows in unit_rows)
    # Sorting them takes more, but is over before the new span's rows arrive.
    peak = max(spans * row_bytes, (spans - 1) * row_bytes + 24) + numbers
    return max(spans * row_bytes, peak * 8 // 9)


def _check_fits(plan: Plan, batch_bytes: int) -> None:
    memory = _memory_bytes()
    if memory is not None and batch_bytes > memory:
        raise ValueError(
            f"batch_size={plan.batch_size} makes batches of {batch_bytes / 2**30:.1f} GiB, and "
            f"this machine has {memory / 2**30:.1f} GiB of memory. Lower batch_size. For all rows "
            "in one batch, use last_batch_handle='keep'."
        )


def _memory_bytes() -> int | None:
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)
