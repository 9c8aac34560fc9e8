"""`shuffle="chunks"`: the chunks in a random order, and the rows of each deck of them mixed.

The shuffled chunks are laid end to end, and cut into a *lane* for each part. Position `p` of the
order is in lane `p % lanes`, so that a part, which takes every `lanes`-th position, stays in one.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import Column, Csr, CsrSpec, RaggedSpec, dense_array
from ndbatch.lazy import cached_property
from ndbatch.machine import require_memory
from ndbatch.plan.fingerprints import digest
from ndbatch.plan.order import shuffled
from ndbatch.plan.selection import Selection
from ndbatch.storage.layout import Beneath, DamagedChunk, Piece

if TYPE_CHECKING:
    from ndbatch.plan.epoch import Plan


class Decks(NamedTuple):
    """The arrangement of an epoch: `lanes` lanes of `each` decks each."""

    each: int
    lanes: int


@dataclass(frozen=True, eq=False)
class Chunks:
    """An ascending `selection`, whose chunks start at the places `edges`."""

    selection: Selection
    edges: Rows

    @property
    def count(self) -> int:
        """The number of chunks that hold a selected row."""
        return len(self.edges) - 1

    @cached_property
    def fingerprint(self) -> str:
        """What a checkpoint knows it by."""
        return digest("<i8", self.edges)

    def decks(self, deck_rows: int, lanes: int) -> Decks:
        """Return decks of at most about `deck_rows` rows."""
        # Decks are of one size, or the last might be a single chunk. Each ends at a chunk's end.
        room = max(deck_rows - int(np.diff(self.edges).max()), deck_rows // 2, 1)
        each = min(-(-len(self.selection) // (room * lanes)), -(-self.count // lanes))
        return Decks(each, lanes)


def chunks_of(selection: Selection, chunk_edges: Rows) -> Chunks:
    """Return the selected part of chunks that start at the source rows `chunk_edges`."""
    rows = selection.rows
    if isinstance(rows, range):
        rows = rows if rows.step > 0 else rows[::-1]
        places = (-((rows.start - chunk_edges) // rows.step)).clip(0, len(rows))
    else:
        rows = np.sort(rows)
        places = np.searchsorted(rows, chunk_edges)
    return Chunks(Selection(rows), np.unique(places))


class DeckOrder:
    """The function from an epoch's positions to the places of the selection that stand there."""

    def __init__(self, chunks: Chunks, decks: Decks, seed: int, epoch: int) -> None:
        self._seed, self._epoch, size = seed, epoch, len(chunks.selection)
        self.lanes = lanes = min(decks.lanes, size)
        order = shuffled(chunks.count, seed, epoch)(np.arange(chunks.count))
        self._ends = np.cumsum(np.diff(chunks.edges)[order])
        self._shifts = chunks.edges[order + 1] - self._ends
        lengths = (size - np.arange(lanes) + lanes - 1) // lanes
        self._lane_starts = starts = np.append(0, lengths.cumsum())
        even = starts[:-1, None] + np.arange(1, decks.each) * lengths[:, None] // decks.each
        self._bounds = np.union1d(starts, self._ends[np.searchsorted(self._ends, even)])
        self._last: tuple[int, _Deck] | None = None

    def rest_of_deck(self, position: int) -> int | None:
        """Return the rows of a lane from `position` to a deck's end, or None in its last."""
        offset, lane = divmod(position, self.lanes)
        start, stop = self._lane_starts[lane : lane + 2].tolist()
        wanted = min(start + max(offset, 1), stop)
        bound = int(self._bounds[np.searchsorted(self._bounds, wanted)])
        return None if bound == stop else bound - start - offset

    def __call__(self, positions: Rows) -> Rows:
        if not len(positions):
            return positions
        if self.lanes > 1:
            offsets, lanes = np.divmod(positions, self.lanes)
            positions = self._lane_starts.take(lanes) + offsets
        first, last = self._deck_of(np.array([positions.min(), positions.max()])).tolist()
        if first == last:
            return self._deck(first).places(positions)
        places, decks = np.empty_like(positions), self._deck_of(positions)
        by_deck = np.argsort(decks, kind="stable")
        numbers, starts = np.unique(decks[by_deck], return_index=True)
        for deck, inside in zip(numbers.tolist(), np.split(by_deck, starts[1:]), strict=True):
            places[inside] = self._deck(deck).places(positions[inside])
        return places

    def _deck_of(self, positions: Rows) -> Rows:
        return np.searchsorted(self._bounds, positions, "right") - 1

    def _deck(self, number: int) -> _Deck:
        if (last := self._last) is None or last[0] != number:
            start, stop = self._bounds[number : number + 2].tolist()
            low, high = np.searchsorted(self._ends, [start, stop - 1], "right").tolist()
            order = shuffled(stop - start, self._seed, self._epoch, number)
            ends = np.minimum(self._ends[low : high + 1], stop)
            last = self._last = number, _Deck(start, order, ends, self._shifts[low : high + 1])
        return last[1]


class _Deck:
    """The stretch of the chunks from `start` that holds those which end at `ends`."""

    def __init__(self, start: int, order: Callable[[Rows], Rows], ends: Rows, shifts: Rows) -> None:
        self._start, self._order = start, order
        self._ends, self._shifts = ends - start, shifts + start
        # The chunk at every 2 ** bits rows. That settles most rows without a binary search.
        self._bits = max(0, (int(self._ends[-1]) // len(ends)).bit_length() - 4)
        marks = np.arange(0, self._ends[-1], 1 << self._bits)
        self._chunk_at = np.searchsorted(self._ends, marks, "right")

    def places(self, positions: Rows) -> Rows:
        inside = self._order(positions - self._start)
        chunks = self._chunk_at.take(inside >> self._bits)
        past = np.flatnonzero(inside >= self._ends.take(chunks))
        chunks[past] = np.searchsorted(self._ends, inside[past], "right")
        inside += self._shifts.take(chunks)
        return inside


# --------------------------------------------------------------------------------------------------
# The sizes that `shuffle="chunks"` takes from the inputs and the buffer.
#
# Every number and formula here is part of a released order, so none may change. Some resemble the
# tuning of the readers and the budget. Those are free to change because these are kept apart.

# A sparse row can lie across two chunks, so a matrix is shuffled in runs of this many.
_SPARSE_RUN_CHUNKS = 4
_SPARSE_RUN_MOST_ROWS = 2**16
# What stands for a chunk in a file that has none, when it is joined to files that do.
_UNCHUNKED_SPARSE_VALUES = 2**14
_UNCHUNKED_RAGGED_ROWS = 8
_UNCHUNKED_DENSE_BYTES = 2**16
_SAMPLED_ROWS = 16
# The bytes before the characters of an ASCII string and of any other, as Python 3.11 has them.
_TEXT_HEADERS = (48, 72)
# Version 0.2 asked the running Python, so its checkpoints may rest on these, which came with 3.12.
_SHORT_TEXT_HEADERS = (40, 56)
# A window that is longer than a chunk would cost many decodes. So such chunks are shuffled in runs
# that are this many windows long.
_RUN_WINDOWS = 2
# What the order takes for each chunk while it is worked out. It feeds no order.
_CHUNK_BYTES = 48


class StoredInput(NamedTuple):
    """One of an iterator's inputs."""

    pieces: Sequence[Piece]
    #: Reads rows. It is used only to size Python objects.
    take: Callable[[Rows], Column] | None
    #: Its name in errors.
    title: str = ""


def leader_of(data: Sequence[StoredInput]) -> int | None:
    """Return the place of the data input whose chunks are shuffled: the first that has any."""
    filled = [[piece for piece in each.pieces if piece.spec.shape[0]] for each in data]
    chunked = (place for place, own in enumerate(filled) if any(p.chunked for p in own))
    in_runs = (place for place, own in enumerate(filled) if any(p.has_runs for p in own))
    return next(chunked, next(in_runs, None))


def with_decks(plan: Plan, inputs: Sequence[StoredInput], leader: int, buffer_bytes: int) -> Plan:
    """Return the plan with its chunks and decks. Only here does the buffer change an order.

    A deck is sized as if every input were staged, and two decks were in memory at once. So neither
    the storage of the other inputs nor `num_workers` changes the order.
    """
    if not all(map(_ascends, inputs[leader].pieces)):
        raise ValueError(
            f"shuffle='chunks' cannot follow the chunks of {inputs[leader].title}, a view whose "
            "rows do not ascend in storage. Leave the view's rows as they are stored, and choose "
            "them with rows=."
        )
    count = sum(map(_chunk_count, inputs[leader].pieces))
    what = f"The order of the {count:,} chunks of {inputs[leader].title}"
    require_memory(what, _CHUNK_BYTES * count, "Use shuffle=True, or store it in larger chunks.")
    pieces = [_sized_pieces(each) for each in inputs]
    row_bytes = sum(map(_average_bytes, pieces))
    joined = len(inputs[leader].pieces) > 1
    edges, chunk_rows = _edges(pieces[leader], joined)
    chunks = chunks_of(plan.selection, edges)
    if any(piece.hdf5_objects and not piece.chunk for piece, _ in pieces[leader]):
        edges, _ = _edges(_sized_pieces(inputs[leader], _SHORT_TEXT_HEADERS), joined)
        plan = replace(plan, released_chunks=(chunks, chunks_of(plan.selection, edges)))
    if plan.parts == 1 and plan.size * row_bytes <= buffer_bytes:
        return replace(plan, chunks=chunks)
    # Row numbers take memory too, and may exceed the decks' share by an eighth.
    numbers = 16 + len(inputs) * (16 + 64 // chunk_rows)
    peak = max(2 * row_bytes, row_bytes + 24) + numbers
    # The last quarter of the buffer is for cached labels and transformed batches.
    rows = buffer_bytes * 3 // 4 // max(2 * row_bytes, peak * 8 // 9)
    return replace(plan, chunks=chunks, decks=chunks.decks(rows, plan.parts))


def _chunk_count(piece: Piece) -> int:
    if piece.beneath:
        return sum(map(_chunk_count, piece.beneath.pieces))
    return piece.spec.shape[0] // (piece.chunk or _UNCHUNKED_DENSE_BYTES) + 1


def _ascends(piece: Piece) -> bool:
    beneath = piece.beneath
    return not beneath or (beneath.rows_before is not None and all(map(_ascends, beneath.pieces)))


def _average_bytes(pieces: list[tuple[Piece, int]]) -> int:
    rows = sum(piece.spec.shape[0] for piece, _ in pieces)
    return -(-sum(size * piece.spec.shape[0] for piece, size in pieces) // rows)


def _sized_pieces(
    stored: StoredInput, headers: tuple[int, int] = _TEXT_HEADERS
) -> list[tuple[Piece, int]]:
    """Return the pieces that have rows, each with the bytes of its average row."""
    sized, first = [], 0
    for piece in stored.pieces:
        if count := piece.spec.shape[0]:
            rows = range(first, first := first + count)
            if piece.beneath:
                sized.append((piece, _stored_bytes(piece.beneath) * piece.beneath.stride))
                continue
            take = stored.take if piece.hdf5_objects else None
            objects = _object_bytes(take, rows, headers) if take else 0
            sized.append((piece, _row_bytes(piece) + objects))
    return sized


def _stored_bytes(beneath: Beneath) -> int:
    """Return the bytes of the values that a view selects from an average stored row."""
    spec, take = beneath.selected, beneath.take
    if spec is None:
        return _average_bytes(_sized_pieces(StoredInput(beneath.pieces, take)))
    rows = range(spec.shape[0])
    if isinstance(spec, CsrSpec) and take:
        return math.ceil(_sampled(take, rows, _stored_values) * (spec.dtype.itemsize + 4)) + 4
    objects = take and spec.dtype.kind == "O" and _object_bytes(take, rows, _TEXT_HEADERS)
    return _row_bytes(Piece(spec)) + (objects or 0)


def _row_bytes(piece: Piece) -> int:
    spec, itemsize = piece.spec, piece.spec.dtype.itemsize
    if not isinstance(spec, CsrSpec | RaggedSpec):
        return math.prod(spec.shape[1:]) * itemsize
    stored = int(spec.pointers[-1]) / spec.shape[0]
    if isinstance(spec, RaggedSpec):
        return math.ceil(stored * math.prod(spec.shape[2:]) * itemsize) + 8
    index_bytes = 4 if spec.shape[1] < 2**31 else 8
    return math.ceil(stored * (itemsize + index_bytes) + index_bytes)


def _object_bytes(take: Callable[[Rows], Column], rows: range, headers: tuple[int, int]) -> int:
    def size(value: object) -> int:
        if not isinstance(value, str):
            return sys.getsizeof(value)
        largest = ord(max(value, default="\0"))
        width = 1 if largest < 2**8 else 2 if largest < 2**16 else 4
        return headers[largest >= 2**7] + (len(value) + 1) * width

    return int(_sampled(take, rows, lambda row: sum(map(size, dense_array(row).flat))))


def _stored_values(row: Column) -> int:
    assert isinstance(row, Csr)
    return len(row.data)


def _sampled(take: Callable[[Rows], Column], rows: range, size: Callable[[Column], int]) -> float:
    sample, total = rows[:: -(-len(rows) // _SAMPLED_ROWS)], 0
    for row in sample:
        # Any other error may pass, and to carry on would give this rank an order of its own.
        with suppress(DamagedChunk):
            total += size(take(np.array([row])))
    return total / len(sample)


def _edges(pieces: list[tuple[Piece, int]], joined: bool) -> tuple[Rows, int]:
    """Return the first row of each chunk and then the number of rows, and the rows in a chunk."""
    if not joined and pieces[0][0].beneath:
        return _view_edges(pieces[0][0].beneath)
    starts, count = [], 0
    for piece, row_bytes in pieces:
        starts.append(_starts(piece, row_bytes))
        starts[-1] += count
        count += piece.spec.shape[0]
    edges, chunks = np.concatenate([*starts, [count]]), sum(map(len, starts))
    if joined:
        return edges, -(-count // chunks)
    if isinstance(piece.spec, CsrSpec) or piece.chunk is None:
        return edges, count // chunks
    return edges, piece.chunk


def _view_edges(beneath: Beneath) -> tuple[Rows, int]:
    """As `_edges`, in a view's own rows. A window belongs to the chunk of its first real row."""
    assert beneath.rows_before is not None
    pieces = _sized_pieces(StoredInput(beneath.pieces, None))
    stored, chunk_rows = _edges(pieces, joined=len(beneath.pieces) > 1)
    if any(piece.beneath for piece, _ in pieces):  # A view may keep few of a chunk's rows.
        chunk_rows = -(-int(stored[-1]) // (len(stored) - 1))
    if (reach := beneath.length - 1) > chunk_rows:
        run = -(-_RUN_WINDOWS * reach // chunk_rows)
        stored, chunk_rows = np.append(stored[::run], stored[-1]), chunk_rows * run
    edges = np.unique(beneath.rows_before(stored))
    # Rows that are the steps of trajectories outnumber the stored ones.
    return edges, max(1, chunk_rows // beneath.stride, int(edges[-1]) // len(stored))


def _starts(piece: Piece, row_bytes: int) -> Rows:
    spec, count = piece.spec, piece.spec.shape[0]
    if piece.beneath:
        return _view_edges(piece.beneath)[0][:-1]
    if piece.period:
        steps = np.arange(0, piece.period, piece.chunk)
        return np.add.outer(np.arange(0, count, piece.period), steps).reshape(-1)
    if isinstance(spec, CsrSpec):
        stored = max(1, int(spec.pointers[-1]))
        step = min(stored, _SPARSE_RUN_CHUNKS * (piece.chunk or 0) or _UNCHUNKED_SPARSE_VALUES)
        marks = np.arange(0, stored, step, dtype=spec.pointers.dtype)
        starts = np.searchsorted(spec.pointers, marks)
        return np.union1d(starts[starts < count], np.arange(0, count, _SPARSE_RUN_MOST_ROWS))
    unchunked = max(1, _UNCHUNKED_DENSE_BYTES // max(1, row_bytes))
    if isinstance(spec, RaggedSpec):
        unchunked = _UNCHUNKED_RAGGED_ROWS
    return np.arange(0, count, piece.chunk or unchunked, dtype=np.int64)
