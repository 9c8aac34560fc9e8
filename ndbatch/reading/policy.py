"""Where each source's rows wait for their batches. It is a pure function of sizes.

|                       | in memory | in a scratch file |
|-----------------------|-----------|-------------------|
| keep every row        | `KEEP`    | `KEEP_IN_SCRATCH` |
| hold the coming rows  | `HOLD`    | `PILES`           |
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

#: Row numbers may take this much beside the buffer.
NUMBERS_SHARE = 1 / 8
#: From this size up, to read a row from the disk fetches little more than the row.
WIDE_BYTES = 2**12
#: The numbers that a span keeps for each source: which stored row a row is, and its slot.
SLOT_BYTES = 8
# A span's own row numbers, and what sorting a row takes for a moment.
_ROW_NUMBER_BYTES, _SORTING_BYTES = 8, 24
# Where some rows must be held, they and the kept ones each get at least this much of the buffer.
_LEAST_SHARE = 1 / 4
# A span of rows in order may take this much for a whole chunk, however small the buffer is.
_SMALL_BYTES = 2**20


class Way(enum.Enum):
    """How one source is read."""

    DIRECT = enum.auto()
    KEEP = enum.auto()
    HOLD = enum.auto()
    KEEP_IN_SCRATCH = enum.auto()
    PILES = enum.auto()


@dataclass(frozen=True)
class Sizes:
    """What the policy knows of one source."""

    #: What all its selected rows take, and what one more row adds to a span.
    all_bytes: int
    row_bytes: int
    #: The rows that a span must have for each chunk to be decoded about once in an epoch.
    span_rows: int
    #: What a row's other numbers take while its span is laid out.
    layout_bytes: int = 0
    #: Whether any row is as cheap to reach as any other, while the page cache holds it.
    direct: bool = False
    #: Whether its rows are needed in the order in which they are stored.
    in_order: bool = False
    #: Whether its values cannot change, and whether it would be noticed if they did all the same.
    stable: bool = True
    watched: bool = True
    #: Whether each row is made of one stored row, as windows are not.
    single: bool = True
    #: Whether a scratch file may hold its rows.
    storable: bool = True
    #: Whether what is read of a kept row at once has `WIDE_BYTES`.
    wide: bool = False
    #: Whether to read a row again means to fetch it from a server again.
    remote: bool = False


@dataclass(frozen=True)
class Room:
    """The bytes that an iterator may have, for an epoch of so many `rows`."""

    rows: int
    memory: int
    scratch: int = 0
    page_cache: float = math.inf
    #: Of the memory, what is for other things unless every row can be kept in it.
    reserved: int = 0
    #: A span, and so a pile, has at least a batch.
    batch_rows: int = 1


@dataclass(frozen=True)
class Choice:
    """A way for each source, and what is left for the rows that are held or dealt."""

    ways: tuple[Way, ...]
    memory: int
    scratch: int


def choose(sources: Sequence[Sizes], room: Room) -> Choice:
    """Return the ways that decode the least."""
    ways = [Way.DIRECT if each.direct else Way.HOLD for each in sources]
    by_size = sorted(range(len(sources)), key=lambda place: sources[place].all_bytes)

    def held() -> list[Sizes]:
        return [each for each, way in zip(sources, ways, strict=True) if way is Way.HOLD]

    memory = room.memory
    least = [0 if each.direct else _least_memory(each, room) for each in sources]
    others = sum(least)
    for place in by_size:
        own, left = sources[place], memory - sources[place].all_bytes
        # Overlapping windows of a source that can change are kept too, but only for one epoch.
        overlap = not own.single and own.all_bytes < room.rows * own.row_bytes
        small = room.memory - left <= room.memory * _LEAST_SHARE
        if not own.direct and (own.stable or overlap) and (small or left >= others - least[place]):
            ways[place], memory, others = Way.KEEP, left, others - least[place]
    if held():
        memory = max(0, memory - room.reserved)

    scratch, page_cache, piled = room.scratch, room.page_cache, []
    most_rows = span_rows(held(), memory, 1)
    for place in by_size:
        own = sources[place]
        fits_a_span, cached = own.span_rows <= most_rows, own.all_bytes <= page_cache
        if not own.storable or ways[place] is Way.KEEP or (own.span_rows <= 1 and not own.remote):
            continue
        if own.direct:
            piled += [place] * (own.single and not own.wide and not cached)
            continue
        # An epoch that one span holds is still decoded again in the next.
        gains = not fits_a_span or own.span_rows >= room.rows or own.remote
        # Rows that are needed together with their neighbours waste nothing of a page.
        cheap = own.wide or cached or (own.remote and fits_a_span)
        keepable = (own.stable and own.watched and cheap) or not own.single
        if gains and keepable and 0 < own.all_bytes <= scratch:
            ways[place], scratch = Way.KEEP_IN_SCRATCH, scratch - own.all_bytes
            page_cache -= own.all_bytes
        elif own.single and not fits_a_span and own.span_rows > 1:
            piled.append(place)
    # A scan that deals no more rows than a span has would save nothing.
    dealt = [sources[place] for place in piled]
    if dealt and scan_rows(dealt, scratch) > max(room.batch_rows, span_rows(dealt, memory, 1)):
        for place in piled:
            ways[place] = Way.PILES
    return Choice(tuple(ways), memory, scratch)


def span_rows(held: Sequence[Sizes], memory: int, at_once: int) -> int:
    """Return how many average rows each of `at_once` spans has, if those fill `memory`."""
    row_bytes = max(1, sum(each.row_bytes for each in held))
    numbers = at_once * (_ROW_NUMBER_BYTES + len(held) * SLOT_BYTES)
    numbers += sum(each.layout_bytes for each in held)
    # Sorting a span is over before its rows arrive.
    peak = (at_once - 1) * row_bytes + max(row_bytes, _SORTING_BYTES) + numbers
    rows = memory // max(at_once * row_bytes, int(peak / (1 + NUMBERS_SHARE)))
    small = (n.span_rows for n in held if n.in_order and n.span_rows * peak <= _SMALL_BYTES)
    return max([rows, *small])


def scan_rows(dealt: Sequence[Sizes], scratch: int) -> int:
    """Return the rows that one scan can deal, if they are of average size."""
    return scratch // sum(each.row_bytes + SLOT_BYTES for each in dealt)


def _least_memory(source: Sizes, room: Room) -> int:
    """Return the memory that a source needs beside those that are kept."""
    once = 2 * source.span_rows * source.row_bytes
    return min(source.all_bytes, max(once, int(room.memory * _LEAST_SHARE)))
