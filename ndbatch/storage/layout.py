"""How an input is laid out in storage: its pieces, and the geometry of their chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    compact,
    consecutive,
    count_below,
    picked,
    spelled_out,
)
from ndbatch.columns import Column, RowSpec

# --------------------------------------------------------------------------------------------------
# Facts about how an input is stored. Sources state them, and the plan and the budget read them.


@dataclass(frozen=True, eq=False)
class Piece:
    """One array or one file's dataset. An input is one piece, or several joined end to end.

    These facts feed the order of `shuffle="chunks"`. So they come from the stored metadata alone,
    and never from the way in which the piece happens to be read.
    """

    spec: RowSpec
    #: The rows in a storage chunk, or for a sparse matrix the stored values. `None` is no chunks.
    chunk: int | None = None
    #: Whether it is an HDF5 dataset that is delivered as Python objects, such as strings.
    hdf5_objects: bool = False
    #: A chunk's length on each of the later axes, if that is known.
    sides: tuple[int, ...] = ()
    #: If the rows are the steps of trajectories: their length, after which the chunks start anew.
    period: int | None = None
    #: If it is a view: the storage that it is made from.
    beneath: Beneath | None = None
    #: Whether runs of its rows stand for the chunks that it lacks, even if it is joined to none.
    in_runs: bool = False

    @property
    def has_runs(self) -> bool:
        """Whether it, or any storage that it is made from, is `in_runs`."""
        return any(p.has_runs for p in self.beneath.pieces) if self.beneath else self.in_runs

    @property
    def chunked(self) -> bool:
        """Whether it is stored in chunks."""
        return any(p.chunked for p in self.beneath.pieces) if self.beneath else bool(self.chunk)


@dataclass(frozen=True, eq=False)
class Beneath:
    """The stored rows that a view's rows are made from."""

    pieces: Sequence[Piece]
    #: Returns how many of the view's rows start before each of some stored rows. It is `None` if
    #: the view's rows do not ascend in storage.
    rows_before: Callable[[Rows], Rows] | None
    #: Reads the selected values of stored rows, to size Python objects and sparse rows.
    take: Callable[[Rows], Column] | None = None
    #: The selected values of the stored rows, unless those are all.
    selected: RowSpec | None = None
    #: If the view's rows are windows: the stored rows that one reaches over, and their stride.
    length: int = 1
    stride: int = 1


class DamagedChunk(OSError):
    """A chunk's stored bytes are wrong. Unlike a failed read, every rank finds that every time."""


# --------------------------------------------------------------------------------------------------
# The geometry of chunks, with the batch axis first.
#
# A *band* is all the chunks that hold the same rows. Chunks that split the trailing axes can make a
# band far larger than memory allows, so it is read in *tiles*: boxes of whole chunks.


@dataclass(frozen=True, slots=True)
class Tile:
    """A box on the trailing axes, in chunks and in elements."""

    chunks: tuple[slice, ...]
    elements: tuple[slice, ...]
    #: Where it goes in the rows that are read.
    target: tuple[slice, ...]
    #: In a crop: the places that are kept on each axis, counted from the tile's corner.
    kept: tuple[RowList, ...] = ()

    @property
    def counts(self) -> list[int]:
        """The number of chunks along each axis."""
        return [side.stop - side.start for side in self.chunks]

    def of(self, rows: Array) -> Array:
        """Return the view of `rows` that this tile fills."""
        return rows[(slice(None), *self.target)]

    def trimmed(self) -> tuple[tuple[slice, ...], list[RowList]]:
        """Return the smallest box of elements that holds what is kept, and its places there."""
        if not self.kept:
            return self.elements, []
        box, places = [], []
        for side, kept in zip(self.elements, self.kept, strict=True):
            box.append(slice(side.start + int(kept[0]), side.start + int(kept[-1]) + 1))
            places.append(_shifted(kept, int(kept[0])))
        return tuple(box), places

    def merge(self, stored: Array, dtype: DType, chunk: tuple[int, ...]) -> Array:
        """Turn bytes that are in the order (row, chunk, element) into this tile of the rows."""
        counts, rank, rows = self.counts, len(chunk), len(stored)
        values: Array = stored.reshape(-1).view(dtype).reshape(rows, *counts, *chunk)
        # Put each axis of the chunks beside the same axis of the grid, and merge the two.
        paired = [axis for k in range(1, rank + 1) for axis in (k, k + rank)]
        values = values.transpose(0, *paired).reshape(rows, *map(int.__mul__, counts, chunk))
        crop = [slice(side.stop - side.start) for side in self.elements]
        return picked(values, self.kept) if self.kept else values[(slice(None), *crop)]


def grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    return tuple(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def chunk_starts(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[RowList, ...]:
    """Return where the chunks start along each axis."""
    return tuple(map(range, itertools.repeat(0), shape, chunk))


def boxes(shape: tuple[int, ...], starts: Sequence[RowList], count: int) -> list[list[range]]:
    """Cut `shape` into at least `count` boxes of whole chunks, if it has that many chunks."""
    sides = []
    for length, own in zip(shape, starts, strict=True):
        pieces = min(count, len(own))
        edges, count = [*map(int, own[:: len(own) // pieces]), length], -(-count // pieces)
        sides.append(list(map(range, edges, edges[1:])))
    return list(map(list, itertools.product(*sides)))


def tiles(
    shape: tuple[int, ...], chunk: tuple[int, ...], most: int, crop: Sequence[RowList] = ()
) -> Iterator[Tile]:
    """Cover the trailing axes `shape` with tiles of up to `most` chunks, or of one.

    With a `crop`, they cover only the chunks that hold some of it.
    """
    sides = []
    for axis in reversed(range(len(shape))):
        length, step = shape[axis], chunk[axis]
        places = crop[axis] if crop else range(length)
        runs = consecutive(chunks_holding(places, step))
        width = max(1, min(max(map(len, runs), default=0), most))
        most //= width
        side = []
        for run in runs:
            for low in run[::width]:
                high = min(low + width, run.stop)
                start, stop = count_below(places, np.array([low, high]) * step).tolist()
                elements = slice(low * step, min(high * step, length))
                kept = _shifted(places[start:stop], low * step)
                side.append((slice(low, high), elements, slice(start, stop), kept))
        sides.append(side)
    for box in itertools.product(*reversed(sides)):
        chunks, elements_of, target, kept_of = (tuple(side[k] for side in box) for k in range(4))
        yield Tile(chunks, elements_of, target, kept_of if crop else ())


def chunks_holding(places: RowList, step: int) -> Rows:
    """Return the chunks, of `step` elements each, that hold any of the ascending `places`."""
    if isinstance(places, range) and places.step <= step and places:
        return np.arange(places[0] // step, places[-1] // step + 1)
    return np.unique(spelled_out(places) // step)


def _shifted(places: RowList, origin: int) -> RowList:
    if isinstance(places, range):
        return range(places.start - origin, places.stop - origin, places.step)
    return compact(places - origin)


def row_runs(stored_chunk: tuple[int, ...], axis: int) -> tuple[Rows, int]:
    """Say where a chunk's first row lies: in runs of elements, as their numbers and length.

    Row `r` is in the runs numbered `r` higher. There is one run unless the batch axis is not first.
    """
    outer = np.arange(math.prod(stored_chunk[:axis])) * stored_chunk[axis]
    return outer, math.prod(stored_chunk[axis + 1 :])
