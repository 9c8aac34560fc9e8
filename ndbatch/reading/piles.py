"""Dealing: one scan of a source fills a pile in a scratch file for each of many spans.

Each span's rows are listed and sorted first, and the lists lie in the scratch file too. So any
order can be dealt, and a row's slot is known before it is read. The scan then goes through the
source in steps, and what a step has for a pile is one run of its slots, and one write.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import NamedTuple

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, spelled_out
from ndbatch.columns import Column
from ndbatch.reading.budget import Budget, Input
from ndbatch.reading.needs import laid_out, slots_of
from ndbatch.reading.policy import SLOT_BYTES, Way
from ndbatch.reading.store import Store, job_functions, read_box
from ndbatch.sources import Source
from ndbatch.stats import count_read
from ndbatch.storage.scratch import ScratchFile
from ndbatch.text import progress_bar
from ndbatch.workers import Call, ThreadPool

# Each pile takes some Python objects, and a write in every step.
_MOST_PILES = 2**12
# What each pile's arrays may take for their alignment and their last pointers.
_SPARE_BYTES = 2**9
# A longer step would only fall out of the processor's caches.
_MOST_STEP_BYTES = 2**25
# What a step spends on each row's numbers.
_STEP_ROW_BYTES = 32


class Pile(NamedTuple):
    """A span's store, and the slot of each of its rows unless those follow one another."""

    store: Store
    slots: Array | None


#: By the position at which a span starts: each source's pile for it.
Piles = dict[int, dict[Source, Pile]]
_Layout = tuple[RowList, Array | None]


def listed_piles(
    pool: ThreadPool, budget: Budget, spans: Iterable[tuple[int, Rows]], rows: int
) -> tuple[Piles, int]:
    """Return empty piles for as many `spans` as there is room for, and the position after those.

    Each span is its first position and its rows. They have so many `rows` in all.
    """
    dealt = [each for each in budget.inputs if each.way is Way.PILES]
    file, piles, stop = budget.scratch_file(sum(each.size for each in dealt)), Piles(), 0
    sorting = deque[tuple[int, Call[list[_Layout]]]]()
    room = min(budget.pile_bytes, file.room)

    def add_oldest() -> None:
        start, call = sorting.popleft()
        layouts = zip(dealt, pool.result(call), strict=True)
        piles[start] = {each.source: _pile(each, file, *layout) for each, layout in layouts}

    with progress_bar("listing rows", rows, "row") as advance:
        for count, (start, own) in enumerate(spans):
            room -= sum(_pile_bytes(each, own) for each in dealt)
            if count and (room < 0 or count == _MOST_PILES):
                break
            sorting.append((start, pool.submit(partial(_layouts, dealt, own))))
            stop = start + len(own)
            advance(len(own))
            del own
            if len(sorting) > budget.threads:
                add_oldest()
        while sorting:
            add_oldest()
    return piles, stop


def scan_steps(pool: ThreadPool, budget: Budget, piles: Piles) -> list[Callable[[], None]]:
    """Return the steps that fill the piles. They may run in any order."""
    steps: list[Callable[[], None]] = []
    for each in budget.inputs:
        if each.way is Way.PILES:
            stores = [own[each.source].store for own in piles.values()]
            lists = [_listed(store) for store in stores]
            extent = range(
                min(int(own[0]) for own in lists), max(int(own[-1]) for own in lists) + 1
            )
            steps += [partial(_deal, pool, each, stores, run) for run in _runs(each, extent)]
    return steps


def _pile_bytes(each: Input, rows: Rows) -> int:
    size = each.needs.stored_bytes(each.needs.firsts(rows)) + _SPARE_BYTES * len(each.boxes)
    return size + len(rows) * (SLOT_BYTES // 2 + each.needs.number_dtype.itemsize)


def _layouts(dealt: Sequence[Input], rows: Rows) -> list[_Layout]:
    return [laid_out(each.needs.firsts(rows), each.needs.number_dtype)[:2] for each in dealt]


def _pile(each: Input, file: ScratchFile, rows: RowList, slots: Array | None) -> Pile:
    rows = rows if isinstance(rows, range) else file.holding(rows)
    store = Store(each.needs, rows, file, each.boxes)
    return Pile(store, None if slots is None else file.holding(slots))


def _listed(store: Store) -> RowList:
    assert isinstance(store.rows, range | np.ndarray)
    return store.rows


def _runs(each: Input, extent: range) -> Iterator[range]:
    """Divide stored rows into steps. Those end with a row group, unless it is too large for one."""
    needs, low, count = each.needs, extent.start, each.source.spec.shape[0]
    most_bytes, groups = min(needs.step_bytes, _MOST_STEP_BYTES), each.source.groups

    def size(high: int) -> int:
        own = needs.run_bytes(np.array([low]), np.array([high]))[0] // len(each.boxes)
        return int(own) + _STEP_ROW_BYTES * (high - low)

    while low < extent.stop:
        highs = range(low + 1, min(low + most_bytes // _STEP_ROW_BYTES + 1, extent.stop) + 1)
        high = highs[max(0, bisect.bisect(highs, most_bytes, key=size) - 1)]
        if groups and high < extent.stop:
            (first,), (end,) = groups.bounds(groups.of(np.array([high])), count)
            end = min(int(end), low + needs.step_rows(len(each.boxes)), extent.stop)
            high = int(first) if first > low else max(end, low + 1)
        yield range(low, low := high)


def _deal(pool: ThreadPool, each: Input, stores: list[Store], run: range) -> None:
    """Read those of a run of stored rows that any pile has, and write each pile's."""
    ends, wanted, shares = np.array([run.start, run.stop]), np.zeros(len(run), bool), []
    for store in stores:
        start, stop = slots_of(store.rows, ends).clip(0, len(store.rows)).tolist()
        if start < stop:
            shares.append((store, start, own := _listed(store)[start:stop]))
            wanted[spelled_out(own) - run.start] = True
    if not shares:
        return
    rows: RowList = run if wanted.all() else np.flatnonzero(wanted) + run.start
    places = None if rows is run else wanted.cumsum() - 1
    for number in range(len(each.boxes)):
        column = _read(pool, each, rows, number)
        for store, start, own in shares:
            own = spelled_out(own) - run.start
            store.put(number, start, column.take(own if places is None else places.take(own)))
        del column  # Before the next one is read.


def _read(pool: ThreadPool, each: Input, rows: RowList, number: int) -> Column:
    """Return one box of ascending stored rows. A closed pool ends it early."""
    source, box = each.source, each.boxes[number]
    if pool.closed:
        raise CancelledError
    if source.groups is None:
        if each.prefetcher:
            each.prefetcher.request_if_cold(np.array([rows[0]]), np.array([rows[-1] + 1]))
        count_read(source.spec.bytes_of(rows))
    if source.groups is None or box is not None:
        return read_box(source, rows, box)
    store = Store(each.needs, rows)
    jobs = store.jobs(*each.needs.groups_in(rows), len(rows), 0)
    for job in job_functions(store, jobs, each.prefetcher):
        if pool.closed:
            raise CancelledError
        job()
    return store.column
