"""The sizes that `shuffle="chunks"` takes from the inputs and the buffer.

Every number and formula here is part of a released order, so none may change. Some resemble the
tuning of the readers and the budget. Those are free to change because these are kept apart.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import Column, Csr, CsrSpec, RaggedSpec, dense_array
from ndbatch.limits import require_memory
from ndbatch.plan.decks import chunks_of
from ndbatch.plan.epoch import Plan
from ndbatch.storage.pieces import Beneath, DamagedChunk, Piece

# A sparse row can lie across two chunks, so a matrix is shuffled in runs of this many.
_SPARSE_RUN_CHUNKS = 4
_SPARSE_RUN_MOST_ROWS = 2**16
# What stands for a chunk in a file that has none, when it is joined to files that do.
_UNCHUNKED_SPARSE_VALUES = 2**14
_UNCHUNKED_RAGGED_ROWS = 8
_UNCHUNKED_DENSE_BYTES = 2**16
_SAMPLED_ROWS = 16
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
    chunked = (any(p.chunked and p.spec.shape[0] for p in each.pieces) for each in data)
    return next((place for place, has_chunks in enumerate(chunked) if has_chunks), None)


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
    edges, chunk_rows = _edges(pieces[leader], joined=len(inputs[leader].pieces) > 1)
    chunks = chunks_of(plan.selection, edges)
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


def _sized_pieces(stored: StoredInput) -> list[tuple[Piece, int]]:
    """Return the pieces that have rows, each with the bytes of its average row."""
    sized, first = [], 0
    for piece in stored.pieces:
        if count := piece.spec.shape[0]:
            rows = range(first, first := first + count)
            if piece.beneath:
                sized.append((piece, _stored_bytes(piece.beneath) * piece.beneath.stride))
                continue
            objects = _object_bytes(stored.take, rows) if piece.hdf5_objects and stored.take else 0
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
    objects = take and spec.dtype.kind == "O" and _object_bytes(take, rows)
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


def _object_bytes(take: Callable[[Rows], Column], rows: range) -> int:
    return int(_sampled(take, rows, lambda row: sum(map(sys.getsizeof, dense_array(row).flat))))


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
