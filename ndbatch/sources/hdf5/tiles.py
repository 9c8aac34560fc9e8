"""The geometry of chunks.

A *band* is all the chunks that hold the same rows. Chunks that split the trailing axes can make
a band far larger than memory allows, so it is read in *tiles*: boxes of whole chunks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES


@dataclass(frozen=True, slots=True)
class Tile:
    """A box on the trailing axes, in chunks and in elements."""

    chunks: tuple[slice, ...]
    elements: tuple[slice, ...]

    def put(self, out: Array, slots: Rows, values: Array) -> None:
        """Write this tile's part of the rows `out[slots]`."""
        key: Any = (slots, *self.elements)
        out[key] = values


def grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    return tuple(-(-length // step) for length, step in zip(shape, chunk, strict=True))


def tiles(shape: tuple[int, ...], chunk: tuple[int, ...], chunk_bytes: int) -> Iterator[Tile]:
    """Cover the trailing axes `shape` with tiles of one job's size, or of one chunk."""
    room = max(1, JOB_BYTES // max(1, chunk_bytes))
    runs: list[list[tuple[slice, slice]]] = []
    for count, length, step in reversed(list(zip(grid(shape, chunk), shape, chunk, strict=True))):
        width = max(1, min(count, room))
        room //= width
        edges = [(low, min(low + width, count)) for low in range(0, count, width)]
        runs.insert(0, [(slice(a, b), slice(a * step, min(b * step, length))) for a, b in edges])
    for box in itertools.product(*runs):
        yield Tile(tuple(side[0] for side in box), tuple(side[1] for side in box))
