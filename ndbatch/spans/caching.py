"""Which sources are kept in memory from one epoch to the next, and which of their rows."""

from __future__ import annotations

from ndbatch.plan import Plan
from ndbatch.spans.demand import Demand
from ndbatch.spans.fetchers import SLOT_BYTES, Cached
from ndbatch.spans.held import Held

#: Row numbers may take this much beside the buffer.
NUMBERS_SHARE = 1 / 8


def cached_bytes(held: dict[Demand, Held]) -> int:
    """Return the memory for these stored rows of each source."""
    return sum(map(Cached.memory, held, held.values()))


def cache_all(demands: list[Demand], plan: Plan, room: int) -> dict[Demand, Held]:
    """Return the stored rows to cache of every source, or nothing if they do not all fit."""
    if not all(demand.source.hints.stable for demand in demands):
        return {}
    # A run of rows is the faster to gather from, even if some of them are not selected.
    held: dict[Demand, Held] = {demand: demand.extent(plan.selection) for demand in demands}
    if cached_bytes(held) > room:
        held = {demand: _least_held(demand, plan, room) for demand in demands}
    fit = sum(map(Demand.stored_bytes, held, held.values())) <= room
    return held if fit and cached_bytes(held) <= room * (1 + NUMBERS_SHARE) else {}


def cache_small(demands: list[Demand], plan: Plan, room: int) -> dict[Demand, Held]:
    """Return the stored rows to cache of the smallest sources, such as labels."""
    held: dict[Demand, Held] = {}
    for demand in sorted(demands, key=lambda demand: demand.row_bytes(plan.selection)):
        if demand.source.hints.stable:
            rows = _least_held(demand, plan, room)
            if (memory := Cached.memory(demand, rows)) <= room:
                held[demand], room = rows, room - memory
    return held


def _least_held(demand: Demand, plan: Plan, room: int) -> Held:
    """Return the selection's extent or its own stored rows, whichever takes less memory."""
    selection, extent = plan.selection, demand.extent(plan.selection)
    # Rows that cannot fit are not worth listing, nor are those that are the whole extent.
    needs = demand.each_row(selection, scattered=False)
    row_bytes = max(demand.row_bytes(selection) * needs.stored, SLOT_BYTES + needs.layout_bytes)
    listed = len(selection) * row_bytes <= room
    whole = demand.plain and isinstance(selection.rows, range) and len(selection) == len(extent)
    if not listed or whole:
        return extent
    own = demand.stored(selection.every())
    return own if Cached.memory(demand, own) < Cached.memory(demand, extent) else extent
