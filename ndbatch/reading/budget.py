"""How the buffer, the scratch files and the threads are spent. Nothing here changes a batch.

The promise is a peak of 1.25 x `buffer_bytes` + 32 MB. Rows get the buffer itself, row numbers an
eighth more, and the threads' working memory the other eighth. Of the 32 MB, working memory gets 24,
and the rest is for blocks and row pointers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ndbatch.columns import CsrSpec, UnevenSpec, object_bytes
from ndbatch.lazy import cached_property
from ndbatch.machine import fits, local_ranks, physical_bytes, require_memory, usable_cores
from ndbatch.plan import Plan
from ndbatch.reading import policy
from ndbatch.reading.batches import Pipeline
from ndbatch.reading.fields import Field
from ndbatch.reading.needs import RUN_BYTES, Box, RowsNeeded, StoredRows
from ndbatch.reading.policy import NUMBERS_SHARE, SLOT_BYTES, WIDE_BYTES, Room, Sizes, Way
from ndbatch.reading.prefetch import Prefetcher
from ndbatch.reading.store import sampled_share, take_now
from ndbatch.sources import JOB_BYTES, RowMap, Source
from ndbatch.stats import COUNTERS
from ndbatch.storage.scratch import NO_SCRATCH, Scratch, ScratchError, ScratchFile

#: The default of `buffer_bytes`.
BUFFER_BYTES = 512 * 2**20

_WORK_SHARE = 1 / 8
_WORK_BYTES = 24 * 2**20
_BLOCKS_BYTES = 4 * 2**20
# Smaller blocks are mostly Python's work, which threads cannot share.
_SHARED_BLOCK_BYTES = 2**18
# An epoch of fewer blocks is over before a thread has started.
_SHARED_BLOCKS = 4
_POINTERS_BYTES = 6 * 2**20
# Row pointers beyond that come out of the buffer, but leave at least half of it to the rows.
_POINTERS_SHARE = 1 / 2
# Beside rows that are held, batches that are prepared ahead get this share. Two decks fill three
# quarters of the buffer, so under "chunks" they get half as much.
_AHEAD_SHARE, _AHEAD_SHARE_WITH_DECKS = 1 / 4, 1 / 8
# The numbers for a row group while a span is laid out.
_GROUP_BYTES = 64
# Rows are planned this many at a time when no source gains from a longer view.
_SPAN_ROWS = 2**16
# What a row takes while its span is planned, if no store is made for the span.
_PLANNED_BYTES = 64
# The threads drain at the end of a span, so it holds at least this many blocks for each.
_BLOCKS_A_THREAD = 32
# Requests to a server get half of the working memory and this share of an idle buffer, up to
# what fills a fast network. Their connections have buffers too, which the rest leaves room for.
# Some threads wait for them, so there are a few more than cores.
_FETCHING_SHARE, _MOST_FETCHING_BYTES, _WAITING_THREADS = 2 / 5, 2**26, 4
# A part that uses a group this often on average needs nearly every one.
_CERTAIN_USES = 3
# Larger jobs spend less of their time on calls and under the GIL, and take working memory in step.
_MOST_JOB_GROWTH = 4
# A step that writes to scratch holds its rows as they are read, and as they are written.
_STEP_COPIES = 3
# A pile is read through the page cache, so the buffer limits only its row numbers. Those take this
# much while they are sorted. A larger pile than this would only be slower to gather from.
_LISTING_BYTES, _LEAST_PILE_ROWS, _MOST_PILE_BYTES = 40, 2**15, 2**28
# The page cache is counted on for this much of the memory, and for this many piles.
_PAGE_CACHE_SHARE, _CACHED_PILES = 1 / 2, 8
# This much may be mapped at once under any buffer.
_MAPPED_BYTES = 2**25
_SAMPLED_CHUNKS = _SAMPLED_DRAWS = 2**10
# A deck of sparse or ragged rows may be this much larger than the average one, or by so many
# standard deviations if that is more.
_UNEVEN_DECKS, _DECK_DEVIATIONS = 1.25, 2.5


@dataclass(frozen=True)
class Limits:
    """The user's arguments for what reading may take."""

    num_workers: int | None = None
    buffer_bytes: int = BUFFER_BYTES
    scratch: Scratch = NO_SCRATCH


@dataclass(frozen=True, eq=False)
class Input:
    """How one source is read."""

    needs: RowsNeeded
    way: Way
    #: For requesting its rows from the disk ahead, if they can be.
    prefetcher: Prefetcher | None
    #: The stored rows that a kept store has, and the boxes in which a scratch file has them.
    kept: StoredRows = range(0)
    boxes: Sequence[Box] = (None,)
    #: The most that it takes of the memory or, by its way, of a scratch file.
    size: int = 0
    #: About the most times that an epoch decodes a chunk, unless it is kept.
    decodes: int = 1

    @cached_property
    def source(self) -> Source:
        """The source."""
        return self.needs.source

    @property
    def in_scratch(self) -> bool:
        """Whether its rows wait in a scratch file."""
        return self.way in (Way.KEEP_IN_SCRATCH, Way.PILES)

    @cached_property
    def lasting(self) -> bool:
        """Whether its rows are kept from one epoch to the next."""
        watched = self.way is Way.KEEP_IN_SCRATCH and self.source.notices_writes
        return self.source.hints.stable and (self.way is Way.KEEP or watched)


@dataclass(frozen=True)
class Budget:
    """The sizes of reading ahead. A *span* is planned at once, and a *block* gathered at once."""

    inputs: tuple[Input, ...]
    threads: int
    batch_bytes: int
    block_batches: int
    #: The memory for blocks that are prepared ahead on the threads.
    ahead_bytes: int
    #: The most batches in a span, and the bytes of an average row in the stores that it holds.
    span_batches: int
    row_bytes: int = 0
    #: Whether the next span is opened, and its rows read, during this one.
    reads_ahead: bool = True
    #: Where scratch files go, what they may take in all, and of that what piles may.
    folder: str = ""
    scratch_bytes: int = 0
    pile_bytes: int = 0
    scratch: Scratch = NO_SCRATCH

    @property
    def decodes(self) -> int:
        """About the most times that an epoch decodes any chunk."""
        return max(each.decodes for each in self.inputs)

    def scratch_file(self, size: int) -> ScratchFile:
        """Return a file for about `size` bytes, unless other iterators have taken that room."""
        room = self.scratch.room()[1]
        if room < size // 2 or not room:
            raise ScratchError("The room has been taken.")
        return ScratchFile(self.folder, min(room + COUNTERS.get().scratch_now, self.scratch_bytes))


def allocate(pipeline: Pipeline, plan: Plan, leader: Field | None, limits: Limits) -> Budget:
    """Share out what reading may take. `leader` is the field whose chunks are shuffled."""
    fields, buffer_bytes = pipeline.fields, limits.buffer_bytes
    row_maps: dict[Source, dict[RowMap | None, None]] = {}
    for leaf in (leaves := [leaf for field in fields for leaf in field.view.leaves]):
        row_maps.setdefault(leaf.source, {})[leaf.row_map] = None
    sources = list(row_maps)
    for field in fields:
        _check_mapped(field, buffer_bytes)
    threads = _threads(sources, limits, pipeline.transform is not None)
    needs = [
        _measured(RowsNeeded(source, tuple(own)), plan, threads, buffer_bytes)
        for source, own in row_maps.items()
    ]

    objects = {each.source: each.object_bytes for each in needs}
    row_bytes = sum(field.row_bytes(plan.selection) for field in fields) + 8  # And its number.
    row_bytes += sum(objects[v.source] * (v.row_map.length if v.row_map else 1) for v in leaves)
    _check_fits(plan, batch_bytes := plan.batch_rows * row_bytes)
    # The larger a block, the thinner Python's overhead is spread; but its batches pin it.
    block_bytes = min(pipeline.block_bytes, buffer_bytes)
    block_batches = min(pipeline.most_batches, 1 + block_bytes // batch_bytes)

    dear = any(source.groups for source in sources)
    shared = block_batches * batch_bytes >= _SHARED_BLOCK_BYTES
    shared &= not any(field.gathered_under_gil for field in fields)
    shared &= plan.size > _SHARED_BLOCKS * block_batches * plan.global_size
    shared |= pipeline.transform is not None or (not dear and any(s.hints.foreign for s in sources))
    if not dear and pipeline.transform is None:
        # The loop's thread gathers too, so a thread for every core would be one too many.
        threads = min(threads, max(1, usable_cores() - 1)) * shared
    blocks = _SPAN_ROWS // (block_batches * plan.batch_size)
    blocks = max(1, blocks, _BLOCKS_A_THREAD * threads * shared)
    lead = buffer_bytes // max(1, sum(source.hints.paged for source in sources))
    inputs = tuple(Input(each, Way.DIRECT, _prefetcher(each, plan, lead)) for each in needs)
    ahead_bytes = buffer_bytes if threads and shared else 0
    budget = Budget(
        inputs, threads, batch_bytes, block_batches, ahead_bytes, blocks * block_batches
    )
    if dear or any(source.hints.cached for source in sources):
        return _with_stores(budget, plan, leader, limits, pipeline.transform is not None)
    return budget


def _with_stores(
    budget: Budget, plan: Plan, leader: Field | None, limits: Limits, transforms: bool
) -> Budget:
    """Ask the policy for each source's way, and size the spans for those."""
    buffer_bytes, threads, rows = limits.buffer_bytes, budget.threads, -(-plan.size // plan.parts)
    dear = [each.source for each in budget.inputs if each.source.groups]
    pointers = max(0, sum(source.spec.index_bytes for source in dear) - _POINTERS_BYTES)
    memory = buffer_bytes - min(int(buffer_bytes * _POINTERS_SHARE), pointers)
    ahead_bytes = int(buffer_bytes * (_AHEAD_SHARE_WITH_DECKS if plan.decks else _AHEAD_SHARE))
    kept = [each.needs.kept_rows(plan.selection, memory) for each in budget.inputs]
    sizes = [
        _sizes(each.needs, own, plan, leader, memory)
        for each, own in zip(budget.inputs, kept, strict=True)
    ]
    page_cache = _PAGE_CACHE_SHARE * physical_bytes() / local_ranks()
    reserved = ahead_bytes * bool(threads and transforms)
    room = Room(rows, memory, 2**62, page_cache, reserved, plan.batch_rows)
    folder, scratch, choice = "", 0, policy.choose(sizes, room)
    if {Way.KEEP_IN_SCRATCH, Way.PILES} & set(choice.ways):  # Only then is the disk looked at.
        folder, scratch = limits.scratch.room()
        choice = policy.choose(sizes, replace(room, scratch=scratch))
    held, dealt = (
        [own for own, way in zip(sizes, choice.ways, strict=True) if way is wanted]
        for wanted in (Way.HOLD, Way.PILES)
    )
    in_scratch = bool(dealt) or Way.KEEP_IN_SCRATCH in choice.ways
    memory = choice.memory // 2 if held and in_scratch else choice.memory

    remote = sum(source.hints.remote for source in dear)
    idle = int(_FETCHING_SHARE * memory) if remote and not (held or dealt) else 0
    memory -= idle
    fetching_bytes = min(_work_room(buffer_bytes) // 2 + idle, _MOST_FETCHING_BYTES)

    row_bytes = sum(each.row_bytes for each in held)
    if held and 2 * plan.batch_rows * row_bytes > memory:
        threads = 0
    # Reading a span ahead halves the spans, so it is done only where that costs no decodes.
    halved = policy.span_rows(held, memory, 2)
    reads_ahead = bool(threads) and all(each.span_rows <= halved for each in held)
    lengths = [policy.span_rows(held, memory, 1 + reads_ahead)] if held else []
    if dealt:
        listed = max(_LEAST_PILE_ROWS, memory // (_LISTING_BYTES * (threads + 1) * len(dealt)))
        pile_bytes = int(min(_MOST_PILE_BYTES, page_cache / _CACHED_PILES))
        # With several piles to a scan, little of the scratch file is left over.
        most = policy.scan_rows(dealt, min(pile_bytes, choice.scratch // _CACHED_PILES))
        lengths.append(min(listed, most))
    usual = min(budget.span_batches * plan.batch_size, max(_SPAN_ROWS, memory // _PLANNED_BYTES))
    span_batches = max(1, -(-min(lengths, default=usual) // plan.batch_size))
    span_rows = span_batches * plan.batch_size

    inputs, scan_rows = [], policy.scan_rows(dealt, choice.scratch) if dealt else 0
    if scan_rows < rows:  # A scan deals whole piles.
        scan_rows = max(1, scan_rows // span_rows) * span_rows
    for each, way, own, stored in zip(budget.inputs, choice.ways, sizes, kept, strict=True):
        needs, boxes, size, reach = each.needs, each.boxes, own.all_bytes, rows
        if needs.source.hints.remote:
            merged = _merged_groups(needs, plan) if way in (Way.KEEP, Way.KEEP_IN_SCRATCH) else 1
            needs = replace(needs, merged=merged, fetching_bytes=fetching_bytes // remote)
        if way in (Way.KEEP_IN_SCRATCH, Way.PILES):
            needs = replace(needs, step_bytes=memory // (_STEP_COPIES * max(1, threads)))
            boxes = needs.boxes()
        if way is Way.HOLD:
            reach, size = span_rows, min(rows, span_rows * (1 + reads_ahead)) * own.row_bytes
        elif way is Way.PILES:
            reach, size = scan_rows, min(rows, scan_rows) * (own.row_bytes + SLOT_BYTES)
        decodes = min(-(-own.span_rows // reach), math.ceil(needs.group_uses(plan) / plan.parts))
        inputs.append(Input(needs, way, each.prefetcher, stored, boxes, size, max(1, decodes)))
    if not (threads and budget.ahead_bytes):
        ahead_bytes = 0
    elif not (held or in_scratch):  # To keep every row is worth more than preparing far ahead.
        ahead_bytes = max(_BLOCKS_BYTES, min(memory, ahead_bytes if dear else buffer_bytes))
    elif held and not transforms:
        ahead_bytes = _BLOCKS_BYTES * (2 * budget.batch_bytes <= _BLOCKS_BYTES)
    else:
        ahead_bytes = max(ahead_bytes, _BLOCKS_BYTES * (not held))
    sizing = budget.batch_bytes, budget.block_batches, ahead_bytes, span_batches, row_bytes
    return Budget(
        tuple(inputs),
        threads,
        *sizing,
        reads_ahead,
        folder,
        scratch,
        choice.scratch,
        limits.scratch,
    )


def _measured(needs: RowsNeeded, plan: Plan, threads: int, buffer_bytes: int) -> RowsNeeded:
    """Return the needs with the sizes that take a look at some rows, and with that of a job."""
    source, spec, hints = needs.source, needs.source.spec, needs.source.hints
    if not source.groups:
        return needs
    if spec.dtype.hasobject:
        rows = plan.selection.rows if needs.plain else range(spec.shape[0])
        return replace(
            needs, object_bytes=object_bytes(partial(take_now, source), rows, hints.remote)
        )
    if isinstance(spec, CsrSpec) and spec.bounded:
        # How much of a matrix its chosen columns are is not known until they are read.
        extent = needs.extent(plan.selection)
        if (whole := needs.stored_bytes(extent)) > buffer_bytes:
            share = sampled_share(source, extent)
            # Neighbouring rows can be unlike the rest, and a scan gains nothing from longer spans.
            if not plan.in_order or whole * share <= buffer_bytes:
                return replace(needs, share=share)
    if hints.threads <= 1:
        return needs
    job_room = _work_room(buffer_bytes) // (1 + hints.remote) // max(1, threads)
    times = min(job_room, buffer_bytes // 2) // max(1, hints.work_bytes)
    return replace(needs, job_bytes=JOB_BYTES * min(max(1, times), _MOST_JOB_GROWTH))


def _merged_groups(needs: RowsNeeded, plan: Plan) -> int:
    """Return how many neighbouring groups of a remote source that is kept are fetched as one.

    An epoch that needs them all would otherwise make a request for each, as it comes to it.
    """
    if plan.decks or plan.in_order or plan.weights:
        return 1
    groups, spec = needs.groups, needs.source.spec
    whole = plan.parts == 1 and plan.each_row_once
    if not whole and needs.group_uses(plan) < _CERTAIN_USES * plan.parts:
        return 1
    size = max(groups.decoded_bytes, needs.stored_bytes(range(min(groups.rows, spec.shape[0]))))
    # The chunk at the edge of a sparse group is fetched for both sides.
    return max(1 + isinstance(spec, CsrSpec), needs.job_bytes // max(1, size))


def _sizes(
    needs: RowsNeeded, kept: StoredRows, plan: Plan, leader: Field | None, memory: int
) -> Sizes:
    """Measure one source for the policy."""
    source, selection, rows = needs.source, plan.selection, -(-plan.size // plan.parts)
    in_order = plan.in_order and all(each is None or each.ordered for each in needs.row_maps)
    in_decks = bool(plan.decks) and _follows_decks(needs, plan, leader)
    own = needs.each_row(selection, not (in_order or in_decks))
    stored_bytes = needs.row_bytes(selection)
    # Weights may favour the long rows.
    if (plan.weights or plan.groups) and isinstance(source.spec, UnevenSpec):
        drawn = needs.firsts((epoch := plan.epoch(0)).rows(0, min(epoch.end, _SAMPLED_DRAWS)))
        stored_bytes = max(stored_bytes, needs.stored_bytes(drawn) // len(drawn))
    row_bytes = round(own.stored * stored_bytes)
    if own.runs > 1 or (own.stored > 1 and not (in_order or in_decks)):
        row_bytes += int(own.runs * RUN_BYTES)
    all_bytes = max(needs.stored_bytes(kept), int(needs.kept_bytes(kept) / (1 + NUMBERS_SHARE)))
    sizes = Sizes(
        all_bytes,
        row_bytes,
        1 if in_order else rows,
        direct=not source.groups,
        in_order=in_order,
        stable=source.hints.stable,
        watched=source.notices_writes,
        single=needs.single,
        storable=not source.spec.dtype.hasobject and bool(source.groups or source.hints.cached),
        wide=stored_bytes >= WIDE_BYTES,
        remote=source.hints.remote,
    )
    if (groups := source.groups) is None:
        return sizes
    extent, span_rows = len(needs.extent(selection)), rows
    # Without chunks to decode, a group only spares calls and pages, and wide rows need neither.
    if groups.rows == 1 or (sizes.wide and not groups.decoded_bytes):
        uses = 1 if needs.single else needs.group_uses(plan, max(plan.size, len(selection)))
        span_rows = 1 if uses <= groups.rows else rows
    if span_rows > 1 and in_order:
        in_a_pass = -(-len(selection) // plan.parts)
        span_rows = min(rows, plan.batch_size + -(-needs.longest_group() * in_a_pass // extent))
    elif span_rows > 1 and in_decks and plan.decks:
        span_rows = min(rows, math.ceil(_deck_excess(needs, plan) * rows / plan.decks.each))
        if not needs.single:  # Windows reach beyond their deck's chunks.
            epoch = plan.epoch(0)
            deck = epoch.rows(0, min(epoch.deck_end(1), max(_SPAN_ROWS, memory // _PLANNED_BYTES)))
            whole = len(deck) == epoch.deck_end(1)
            row_bytes = -(-needs.span_bytes(deck) // len(deck)) if whole else row_bytes
    # Scattered rows visit every group of the source, or else one each.
    visited = extent // groups.rows * (row_bytes + _GROUP_BYTES) / max(1, memory)
    group_bytes = _GROUP_BYTES * (1 / groups.rows if in_order or in_decks else min(1, visited))
    layout_bytes = own.layout_bytes + int(group_bytes * own.runs)
    return replace(sizes, row_bytes=row_bytes, span_rows=span_rows, layout_bytes=layout_bytes)


def _deck_excess(needs: RowsNeeded, plan: Plan) -> float:
    """Return how many times the bytes of an average deck a large one has. All have as many rows."""
    spec, chunks = needs.source.spec, plan.chunks
    if not (isinstance(spec, UnevenSpec) and chunks and plan.decks):
        return 1
    sample = np.arange(0, chunks.count, -(-chunks.count // _SAMPLED_CHUNKS))
    starts, stops = chunks.edges[sample], chunks.edges[sample + 1]
    low, high = (needs.firsts(chunks.selection.at(places)) for places in (starts, stops - 1))
    rows, high = stops - starts, np.maximum(low, high) + 1
    sizes = rows * needs.run_bytes(low, high) / (high - low)
    spread = np.std(sizes - rows * sizes.sum() / rows.sum()) / max(1, sizes.mean())
    in_deck = chunks.count / (plan.decks.each * plan.decks.lanes)
    return max(_UNEVEN_DECKS, 1 + _DECK_DEVIATIONS * float(spread) / math.sqrt(in_deck))


def _follows_decks(needs: RowsNeeded, plan: Plan, leader: Field | None) -> bool:
    """Say whether the source's groups end where the chunks that are shuffled do."""
    assert plan.chunks is not None and leader is not None
    if needs.source is leader.view.source or not needs.source.groups:
        return needs.source is leader.view.source
    edges, at = plan.chunks.edges[1:-1], plan.chunks.selection.at
    edges = edges[:: max(1, len(edges) // _SAMPLED_CHUNKS)]
    return bool(np.all(needs.first_groups(at(edges)) != needs.first_groups(at(edges - 1))))


def _threads(sources: list[Source], limits: Limits, transforms: bool) -> int:
    hints, threads = [source.hints for source in sources], limits.num_workers
    remote = any(each.remote for each in hints)
    if threads is None:
        # A thread helps to gather from any map, but would slow a quick transform of its rows.
        threads = max(each.threads or int(each.paged and not transforms) for each in hints)
        threads = min(threads, usable_cores()) if threads > 1 else threads
        threads += _WAITING_THREADS * remote
        threads *= not any(each.thread_bound for each in hints)
    if not (work := max(each.work_bytes for each in hints)):
        return threads
    return min(threads, _work_room(limits.buffer_bytes) // (1 + remote) // work)


def _work_room(buffer_bytes: int) -> int:
    return _WORK_BYTES + int(buffer_bytes * _WORK_SHARE)


def buffer_for_all_cores(source: Source) -> int:
    """Return the smallest buffer that has room for every thread that helps to read a source."""
    hints = source.hints
    work = min(hints.threads, usable_cores()) * hints.work_bytes * (1 + hints.remote)
    return math.ceil(max(0, work - _WORK_BYTES) / _WORK_SHARE)


def _prefetcher(needs: RowsNeeded, plan: Plan, room: int) -> Prefetcher | None:
    if not (source := needs.source).hints.paged:
        return None
    # The system itself reads ahead of a map that is read in order, and with less work.
    scanned = plan.in_order and plan.parts == 1
    scanned &= len(plan.selection) == len(plan.selection.extent())
    if scanned and needs.plain and not source.groups:
        return None
    return prefetcher_for(needs, room)


def prefetcher_for(needs: RowsNeeded, room: int) -> Prefetcher:
    """Return the prefetcher for a source in a file, which may be `room` bytes ahead."""
    source = needs.source
    size = source.spec.bytes_of(range(source.spec.shape[0]))
    whole = size if not source.groups and size < physical_bytes() else None
    return Prefetcher(needs, source.request, room, whole)


def _check_fits(plan: Plan, batch_bytes: int) -> None:
    remedy = "Lower batch_size. For all rows in one batch, use last_batch_handle='keep'."
    if plan.batch_rows == 1 or not fits(batch_bytes // plan.batch_rows):
        remedy = "Even one row is too large: choose a part of it with view(...)[:, ...]."
    require_memory(f"A batch of batch_size={plan.batch_size}", batch_bytes, remedy)


def _check_mapped(field: Field, buffer_bytes: int) -> None:
    sources = (leaf.source for leaf in field.view.leaves)
    sizes = (each.groups.decoded_bytes for each in sources if each.hints.mapped and each.groups)
    if (size := max(sizes, default=0)) > max(buffer_bytes, _MAPPED_BYTES):
        raise ValueError(
            f"{field.title} is mapped before its windows or patches are cut, so all the rows of a "
            f"chunk are mapped at once. That takes {size:,} bytes, more than buffer_bytes="
            f"{buffer_bytes:,}. Call map() after windows() and patches(), or raise buffer_bytes."
        )
