"""How `buffer_bytes` and `num_workers` are spent. Nothing here changes what a batch holds.

The promise is a peak of 1.25 x `buffer_bytes` + 32 MB. Rows get the buffer itself, row numbers an
eighth more, and the threads' scratch memory the other eighth. Of the 32 MB, scratch memory gets 24,
and the rest is for blocks and row pointers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from ndbatch.columns import UnevenSpec, object_bytes
from ndbatch.limits import fits, physical_bytes, require_memory
from ndbatch.plan import Epoch, Plan
from ndbatch.sources import JOB_BYTES, Source
from ndbatch.spans.caching import NUMBERS_SHARE, cache_all, cache_small, cached_bytes
from ndbatch.spans.demand import Demand
from ndbatch.spans.fetchers import SLOT_BYTES, Cached, Cost, Direct, Fetcher, Staged, take_now
from ndbatch.spans.fields import Field
from ndbatch.spans.held import RUN_BYTES
from ndbatch.spans.lookahead import Requests
from ndbatch.spans.pipeline import Pipeline
from ndbatch.spans.span_sizes import SpanSize
from ndbatch.spans.sparse_shares import with_share
from ndbatch.workers import usable_cores

_SCRATCH_SHARE = 1 / 8
_SCRATCH_BYTES = 24 * 2**20
_BLOCKS_BYTES = 4 * 2**20
# Enough blocks are prepared ahead that no thread is idle while the loop takes one.
_BLOCKS_AHEAD_A_THREAD = 2
# Smaller blocks are mostly Python's work, which threads cannot share.
_SHARED_BLOCK_BYTES = 2**18
# An epoch of fewer blocks is over before a thread has started.
_SHARED_BLOCKS = 4
_POINTERS_BYTES = 6 * 2**20
# Row pointers beyond that come out of the buffer, but leave at least half of it to the rows.
_POINTERS_SHARE = 1 / 2
# Beside staged rows, transformed batches get this share, and so do small inputs that are cached.
# Two decks fill three quarters of the buffer, so under "chunks" they get half as much.
_SIDE_SHARE = 1 / 4
_SIDE_SHARE_WITH_DECKS = 1 / 8

# A span's own row numbers, the numbers for a row group, and what sorting a row takes for a moment.
_ROW_NUMBER_BYTES = 8
_GROUP_BYTES = 64
_SORTING_BYTES = 24
# The numbers for all a source's groups may take this much without shortening the spans.
_UNCOUNTED_GROUPS_SHARE = 1 / 16
# Rows are planned this many at a time when no source gains from a longer view.
_SPAN_ROWS = 2**16
# The threads drain at the end of a span, so it holds at least this many blocks for each.
_BLOCKS_A_THREAD = 32
# Larger jobs spend less of their time on calls and under the GIL, and take scratch memory in step.
_MOST_JOB_GROWTH = 4
# Reading a span ahead halves the spans. That is always done unless it costs this much decoding.
_DEAR_HALVING = 1.3
# Under a shuffle it does so once a whole-buffer span has this many rows of each group.
_DEAR_GROUP_ROWS = 1.25
# More decoding than this shows that halved spans split some decks.
_SPLIT_DECKS = 1.01


@dataclass(frozen=True)
class Budget:
    """The sizes of reading ahead. A *span* is planned at once, and a *block* gathered at once."""

    threads: int
    batch_bytes: int
    block_batches: int
    #: The memory for blocks that are prepared ahead on the threads.
    ahead_bytes: int
    fetchers: dict[Source, Fetcher]
    #: For the sources whose rows can be requested from the disk ahead.
    requests: dict[Source, Requests]
    #: Spans that leave room to read the next one ahead.
    paired: SpanSize
    #: Spans that have the buffer to themselves. They are `paired` unless that reads less.
    lone: SpanSize
    #: The staged sources whose chunks may be decoded more than once an epoch.
    rereading: tuple[Staged, ...] = ()
    #: Whether an epoch's first span is read during the last of the epoch before.
    across_epochs: bool = False
    #: Whether the loop's thread gathers blocks beside the threads, when it would else wait.
    loop_helps: bool = False

    @property
    def overlaps(self) -> bool:
        """Whether there is ever room for the threads to read a span during the one before."""
        return self.paired.at_once > 1 or not (self.paired.staged and self.threads)

    def blocks_ahead(self, block_bytes: int) -> int:
        """Return how many blocks of this size are prepared ahead."""
        most = _BLOCKS_AHEAD_A_THREAD * (self.threads + self.loop_helps)
        return max(1, min(most, self.ahead_bytes // block_bytes))

    @property
    def job_bytes(self) -> int:
        """About how much the largest job decodes."""
        return max(fetcher.demand.job_bytes for fetcher in self.fetchers.values())

    def costs(self, source: Source, epoch: Epoch) -> tuple[Cost, Cost]:
        """Return a source's cost for a loop that waits for data, and for one that does not."""
        lone = self.fetchers[source].cost(self.lone.sample(epoch))
        if self.paired is self.lone:
            return lone, lone
        return lone, self.fetchers[source].cost(self.paired.sample(epoch))


def allocate(
    pipeline: Pipeline, plan: Plan, leader: Field | None, num_workers: int | None, buffer_bytes: int
) -> Budget:
    """Share out the buffer and the threads. `leader` is the field whose chunks are shuffled."""
    fields = pipeline.fields
    fields_of: dict[Source, list[Field]] = {}
    for field in fields:
        fields_of.setdefault(field.view.source, []).append(field)
    sources = list(fields_of)
    threads = _threads(sources, num_workers, buffer_bytes)
    job_room = min(_scratch_room(buffer_bytes) // max(1, threads), buffer_bytes // 2)
    every_demand = [_demand(source, own, plan, job_room) for source, own in fields_of.items()]
    every_demand = [with_share(demand, plan, buffer_bytes) for demand in every_demand]
    demands = [demand for demand in every_demand if demand.source.groups]
    row_bytes = sum(field.row_bytes(plan.selection) for field in fields) + _ROW_NUMBER_BYTES
    objects = {demand.source: demand.object_bytes for demand in demands}
    row_bytes += sum(objects.get(field.view.source, 0) * field.stored_rows for field in fields)
    batch_bytes = plan.batch_rows * row_bytes
    _check_fits(plan, batch_bytes)
    # The larger a block, the thinner Python's overhead is spread; but its batches pin it.
    block_bytes = min(pipeline.block_bytes, buffer_bytes)
    block_batches = max(1, min(pipeline.most_batches, block_bytes // batch_bytes))

    side_share = _SIDE_SHARE_WITH_DECKS if plan.decks else _SIDE_SHARE
    ahead_bytes = 0
    loop_helps = not (demands or pipeline.transform or any(s.hints.foreign for s in sources))
    if loop_helps:
        # With the loop's thread at work too, a thread for every core would be one too many.
        threads = min(threads, max(1, usable_cores() - 1))
        shared = block_batches * batch_bytes >= _SHARED_BLOCK_BYTES
        shared &= not any(field.gathered_under_gil for field in fields)
        threads *= shared and plan.size > _SHARED_BLOCKS * block_batches * plan.global_size
    if threads and (pipeline.transform is not None or loop_helps or (num_workers and not demands)):
        ahead_bytes = int(buffer_bytes * side_share) if demands else buffer_bytes
    pointers = max(0, sum(demand.source.spec.index_bytes for demand in demands) - _POINTERS_BYTES)
    room = buffer_bytes - min(int(buffer_bytes * _POINTERS_SHARE), pointers)

    # To decode once for all epochs is worth more than transforming far ahead.
    held = cache_all(demands, plan, room)
    if held:
        spare = int(room * (1 + NUMBERS_SHARE)) - cached_bytes(held)
        ahead_bytes = min(ahead_bytes, max(spare, _BLOCKS_BYTES))
    else:
        room = max(0, room - ahead_bytes)
        held = cache_small(demands, plan, int(room * side_share))
    staged = tuple(Staged(demand) for demand in demands if demand not in held)
    every = (*map(Direct, every_demand), *staged, *map(Cached, held, held.values()))
    fetchers = {fetcher.source: fetcher for fetcher in every}
    requests = _requests(every_demand, plan, buffer_bytes)

    if not staged:
        blocks = _SPAN_ROWS // (block_batches * plan.batch_size)
        blocks = max(1, blocks, _BLOCKS_A_THREAD * threads * bool(ahead_bytes))
        size = SpanSize(blocks * block_batches)
        budget = Budget(
            threads, batch_bytes, block_batches, ahead_bytes, fetchers, requests, size, size
        )
        return replace(budget, loop_helps=loop_helps)

    room -= cached_bytes(held)
    paired = lone = _span_size(staged, plan, room, 1)
    if 2 * plan.batch_rows * lone.row_bytes > room:
        threads = ahead_bytes = 0
    if threads:
        paired = _span_size(staged, plan, room, 2)
        # A few blocks are gathered ahead too, or a loop would wait for that much of the work.
        if not ahead_bytes and 2 * batch_bytes <= _BLOCKS_BYTES:
            ahead_bytes = _BLOCKS_BYTES
    rereading = [each for each in staged if not _decoded_once(each.demand, plan, leader, paired)]
    if (plan.random and not plan.decks) or plan.sampled:
        dear_halving = any(_visits_most_groups(each.demand, plan, lone) for each in staged)
    else:
        more = 1.0 if paired is lone else _cost_of_halving(rereading, plan, paired, lone)
        dear_halving = more > _DEAR_HALVING
        # Windows reach beyond their deck's chunks. If two decks do not fit for that, a span with a
        # part of one would decode all its chunks, so none is read ahead.
        if plan.decks and more > _SPLIT_DECKS and not all(each.demand.single for each in staged):
            paired = lone
    lone = lone if dear_halving else paired
    across = paired.at_once > 1 and plan.sampled is None and all(map(_may_be_read_early, demands))
    if across and dear_halving and plan.random and not plan.decks:
        paired = replace(paired, evened=True)
    sizes = paired, lone, tuple(rereading)
    return Budget(
        threads, batch_bytes, block_batches, ahead_bytes, fetchers, requests, *sizes, across
    )


def _may_be_read_early(demand: Demand) -> bool:
    """An edit between two epochs must be seen, and the user's objects see no epoch too soon."""
    source = demand.source
    return source.hints.stable and source.notices_writes and not source.hints.foreign


def _demand(source: Source, fields: list[Field], plan: Plan, job_room: int) -> Demand:
    row_maps = tuple(dict.fromkeys(f.view.row_map for f in fields))
    if not source.groups or isinstance(source.spec, UnevenSpec):
        return Demand(source, row_maps)
    if not source.spec.dtype.hasobject:
        hints = source.hints
        grows = hints.threads > 1 or hints.dear_calls
        times = job_room // max(1, hints.scratch_bytes) if grows else 1
        return Demand(source, row_maps, job_bytes=JOB_BYTES * min(max(1, times), _MOST_JOB_GROWTH))
    rows = plan.selection.rows if row_maps == (None,) else range(source.spec.shape[0])
    return Demand(source, row_maps, object_bytes(partial(take_now, source), rows))


def buffer_for_all_cores(source: Source) -> int:
    """Return the smallest buffer that has room for every thread that helps to read a source."""
    scratch = min(source.hints.threads, usable_cores()) * source.hints.scratch_bytes
    return math.ceil(max(0, scratch - _SCRATCH_BYTES) / _SCRATCH_SHARE)


def _threads(sources: list[Source], num_workers: int | None, buffer_bytes: int) -> int:
    hints = [source.hints for source in sources]
    if num_workers is None:
        num_workers = max(each.threads for each in hints)
        num_workers = min(num_workers, usable_cores()) if num_workers > 1 else num_workers
        num_workers *= not any(each.thread_bound for each in hints)
    if not (scratch := max(each.scratch_bytes for each in hints)):
        return num_workers
    return min(num_workers, _scratch_room(buffer_bytes) // scratch)


def _scratch_room(buffer_bytes: int) -> int:
    return _SCRATCH_BYTES + int(buffer_bytes * _SCRATCH_SHARE)


def _requests(demands: list[Demand], plan: Plan, buffer_bytes: int) -> dict[Source, Requests]:
    # The system itself reads ahead of a map that is read in order, and with less work.
    scanned = plan.in_order and plan.parts == 1 and plan.size == len(plan.selection.extent())
    paged = [
        d
        for d in demands
        if d.source.hints.paged and (d.source.groups or not (scanned and d.plain))
    ]
    return {demand.source: requests_for(demand, buffer_bytes // len(paged)) for demand in paged}


def requests_for(demand: Demand, room: int) -> Requests:
    """Return the requests for a source in a file, which may be `room` bytes ahead of its reads."""
    source = demand.source
    size = source.spec.bytes_of(range(source.spec.shape[0]))
    held = not source.groups and size < physical_bytes()
    return Requests(demand, room, size if held else None)


def _span_size(staged: tuple[Staged, ...], plan: Plan, room: int, at_once: int) -> SpanSize:
    """Return spans such that `at_once` of them fill `room`, if their rows are of average size."""
    demands, scattered = [fetcher.demand for fetcher in staged], not (plan.decks or plan.in_order)
    needs = {demand: demand.each_row(plan.selection, scattered) for demand in demands}
    row_bytes = sum(round(own.stored * d.row_bytes(plan.selection)) for d, own in needs.items())
    row_bytes += sum(
        int(own.runs * RUN_BYTES)
        for own in needs.values()
        if own.runs > 1 or (own.stored > 1 and scattered)
    )
    numbers = at_once * _ROW_NUMBER_BYTES + sum(
        at_once * SLOT_BYTES
        + int(_group_bytes(demand, plan, room, row_bytes * at_once) * own.runs)
        + own.layout_bytes
        for demand, own in needs.items()
    )
    # Sorting a span is over before its rows arrive.
    peak = (at_once - 1) * row_bytes + max(row_bytes, _SORTING_BYTES) + numbers
    rows = room // max(at_once * row_bytes, int(peak / (1 + NUMBERS_SHARE)))
    return SpanSize(max(1, -(-rows // plan.batch_size)), at_once, staged, row_bytes)


def _group_bytes(demand: Demand, plan: Plan, room: int, row_bytes: int) -> int:
    """Return each row's share of the numbers for a span's row groups."""
    every = _GROUP_BYTES * (len(demand.extent(plan.selection)) // demand.groups.rows)
    if plan.decks or plan.in_order or every <= room * _UNCOUNTED_GROUPS_SHARE:
        return _GROUP_BYTES // demand.groups.rows
    # Scattered rows visit every group of the source, or else one each.
    return min(_GROUP_BYTES, every * (row_bytes + _GROUP_BYTES) // max(1, room))


def _decoded_once(demand: Demand, plan: Plan, leader: Field | None, size: SpanSize) -> bool:
    """Say whether it is plain, without counting, that spans will hardly share a chunk."""
    source, span_rows = demand.source, size.batches * plan.batch_size
    if not source.chunked:
        return True
    if not demand.plain or 2 * demand.groups.decoded_bytes > span_rows * size.row_bytes:
        return False
    if plan.decks:
        leads = leader is not None and leader.view.source is source
        return leads and demand.even and plan.size <= span_rows * plan.decks.each * plan.parts
    return plan.in_order


def _visits_most_groups(demand: Demand, plan: Plan, size: SpanSize) -> bool:
    """Say whether a shuffled span is a pass over the source, so that halving it doubles those."""
    rows = size.batches * plan.batch_size
    return rows * demand.groups.rows > _DEAR_GROUP_ROWS * len(demand.extent(plan.selection))


def _cost_of_halving(staged: list[Staged], plan: Plan, paired: SpanSize, lone: SpanSize) -> float:
    """Return how many times as much paired spans decode as lone ones."""
    halved, whole = (
        sum(
            (f.cost(size.sample(plan.epoch(0))).decodes or 0) * f.demand.row_bytes(plan.selection)
            for f in staged
        )
        for size in (paired, lone)
    )
    return halved / whole if whole else 1.0


def _check_fits(plan: Plan, batch_bytes: int) -> None:
    remedy = "Lower batch_size. For all rows in one batch, use last_batch_handle='keep'."
    if plan.batch_rows == 1 or not fits(batch_bytes // plan.batch_rows):
        remedy = "Even one row is too large: choose a part of it with view(...)[:, ...]."
    require_memory(f"A batch of batch_size={plan.batch_size}", batch_bytes, remedy)
