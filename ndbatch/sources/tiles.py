"""Large rows as tiles, and boxes that are put together from those.

A tile is a box of whole chunks, so a store of tiles decodes each chunk once and holds each value
once. Tiles differ in shape, at the edges and from one array to the next, so they are ragged rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, pointers_for, ranges, spelled_out
from ndbatch.columns import RaggedRows, RaggedSpec
from ndbatch.machine import require_memory
from ndbatch.sources.protocol import JOB_BYTES, Hints, RowGroups, Source, Strided
from ndbatch.stats import count_read

# Each tile that a patch touches costs a call, and each cut of the last axis splits all its lines.
# So small chunks are taken together: up to a patch's length, or this many on the last axis.
_LAST_AXIS_PATCHES = 4
# However small the patches are, a tile is not made smaller than this.
_LEAST_BYTES = 2**14
_TILE_BYTES = 24  # For its place in the index.


class Overlaps(NamedTuple):
    """Where boxes overlap tiles. The last four have a column for each axis, the rows' first."""

    boxes: Rows
    tiles: Rows
    #: The tile's shape, the overlap's corner in the tile and in the box, and its lengths.
    shapes: Rows
    in_tile: Rows
    in_box: Rows
    lengths: Rows


class Grid:
    """The tiles of some arrays whose rows lie end to end. `cuts` has their edges on each axis."""

    def __init__(self, cuts: Sequence[Sequence[Rows]]) -> None:
        self.cuts = cuts
        self._counts = np.array([[len(edges) - 1 for edges in own] for own in cuts])
        self.shapes = np.array([[edges[-1] for edges in own] for own in cuts])
        self.first_rows = pointers_for(self.shapes[:, 0])
        self.first_tiles = pointers_for(self._counts.prod(1))
        # With all the axes of all the arrays laid on one line, one search finds any tile.
        self._origins = pointers_for(self.shapes.ravel())[:-1].reshape(self.shapes.shape)
        self._first_cells = pointers_for(self._counts.ravel())[:-1].reshape(self.shapes.shape)
        lengths = [np.diff(edges) for own in cuts for edges in own]
        self._edges = pointers_for(np.concatenate(lengths))
        self._steps = _steps(self._counts)

    @classmethod
    def whole(cls, shapes: Sequence[tuple[int, ...]]) -> Grid:
        """Return the grid in which each array is one tile."""
        return cls([[np.array([0, side]) for side in shape] for shape in shapes])

    def owners(self, rows: Rows) -> Rows:
        """Return the array that has each row."""
        return self.first_rows.searchsorted(rows, "right") - 1

    def overlaps(self, owners: Rows, lows: Rows, highs: Rows) -> Overlaps:
        """Cut boxes into their tiles. Each lies inside its owner, and has some values."""
        origins = self._origins[owners]
        lows, highs = lows + origins, highs + origins
        firsts = self._edges.searchsorted(lows, "right") - 1
        counts = self._edges.searchsorted(highs) - firsts
        each = counts.prod(1)
        boxes, places = np.arange(len(each)).repeat(each), ranges(each * 0, each)
        cells = firsts[boxes] + places[:, None] // _steps(counts)[boxes] % counts[boxes]
        owners, lows, starts, ends = owners[boxes], lows[boxes], *self._edges[[cells, cells + 1]]
        tiles = ((cells - self._first_cells[owners]) * self._steps[owners]).sum(1)
        corners = np.maximum(lows, starts)
        lengths = np.minimum(highs[boxes], ends) - corners
        tiles += self.first_tiles[owners]
        return Overlaps(boxes, tiles, ends - starts, corners - starts, corners - lows, lengths)

    def most_tiles(self, sides: Sequence[int]) -> int:
        """Return the most tiles that a box of one row, with these `sides`, can overlap."""

        def most(edges: Rows, side: int) -> int:
            reached = edges[:-1].searchsorted(edges[1:] - 1 + side)
            return int((reached - np.arange(len(reached))).max())

        return max(math.prod(map(most, own[1:], sides)) for own in self.cuts)

    def box(self, tile: int) -> tuple[int, list[range]]:
        """Return the array that a tile is in, and its places there."""
        owner = int(self.first_tiles.searchsorted(tile, "right")) - 1
        cells = (tile - self.first_tiles[owner]) // self._steps[owner] % self._counts[owner]
        sides = zip(self.cuts[owner], cells.tolist(), strict=True)
        return owner, [range(edges[cell], edges[cell + 1]) for edges, cell in sides]


def _steps(counts: Rows) -> Rows:
    """Return how far apart neighbours are on each axis, in C order, for each line of `counts`."""
    steps: Rows = counts[:, ::-1].cumprod(1)[:, ::-1] // counts
    return steps


class Tiles(Source):
    """The tiles of dense `parts`, for patches of about these `sides`."""

    spec: RaggedSpec

    def __init__(self, parts: Sequence[Source], sides: Sequence[int], hints: Hints) -> None:
        self._parts, dtype = parts, parts[0].spec.dtype
        self.grid = grid = Grid([_cuts(part, sides) for part in parts])
        count, remedy = int(grid.first_tiles[-1]), "Store the arrays in larger chunks."
        require_memory(f"The index of {count:,} tiles", _TILE_BYTES * count, remedy)
        sizes = np.concatenate([reduce(np.outer, map(np.diff, own)).ravel() for own in grid.cuts])
        largest = int(sizes.max())
        spec = RaggedSpec((count, largest), dtype, pointers_for(sizes), np.zeros((), dtype))
        # A part without boxes of its own decodes whole rows, and may keep little of them.
        wholes = (
            each.groups.decoded_bytes for each in parts if each.groups and not each.chunk_starts
        )
        decoded = max([largest * dtype.itemsize, *wholes])
        work = hints.work_bytes + max(JOB_BYTES, decoded)
        hints = replace(hints, threads=max(hints.threads, not hints.in_memory), work_bytes=work)
        pieces = [piece for part in parts for piece in part.pieces]
        super().__init__(spec, hints, reads=parts, groups=RowGroups(1, decoded), pieces=pieces)

    def take(self, rows: Rows) -> RaggedRows:
        tiles = self.spec.allocate(rows)
        for tile, start, stop in zip(rows.tolist(), tiles.starts, tiles.stops, strict=True):
            owner, (own, *crop) = self.grid.box(tile)
            part, out = self._parts[owner], tiles.values[start:stop]
            out = out.reshape(len(own), *map(len, crop))
            if out.shape[1:] == part.spec.shape[1:]:
                part.read_into(own, out)
            else:
                part.read_crop(spelled_out(own), crop, out)
            count_read(out.nbytes * (part.hints.paged and not part.groups))
        return tiles

    def request(self, starts: Rows, stops: Rows) -> int:
        boxes = map(self.grid.box, np.unique(ranges(starts, stops)).tolist())
        return sum(request_box(self._parts[owner], box) for owner, box in boxes)


def request_box(part: Source, box: Sequence[range]) -> int:
    """As `Source.request`, for a run of rows and a crop of those."""
    return part.request_crop(np.array([box[0].start]), np.array([box[0].stop]), box[1:])


def _cuts(part: Source, sides: Sequence[int]) -> list[Rows]:
    """Return the edges of a part's tiles on each axis."""
    (count, *shape), groups = part.spec.shape, part.groups or RowGroups(1)
    anywhere = isinstance(part, Strided)
    starts: list[RowList] = [*part.chunk_starts] or [range(n if anywhere else 1) for n in shape]
    chunk = [-(-length // len(own)) for length, own in zip(shape, starts, strict=True)]
    size = min(count, groups.rows) * math.prod(chunk) * part.spec.dtype.itemsize
    for axis in reversed(range(len(shape))):
        length = sides[axis] * (_LAST_AXIS_PATCHES if axis == len(shape) - 1 else 1)
        wanted = max(-(-length // chunk[axis]), _LEAST_BYTES // size if not axis else 1)
        together = max(1, min(wanted, len(starts[axis]), JOB_BYTES // size))
        starts[axis], size = starts[axis][::together], size * together
    rows = range(0, count, groups.rows) if groups.edges is None else groups.edges[:-1]
    return [
        np.unique(np.append(spelled_out(own), end).clip(0, end))
        for own, end in zip([rows, *starts], part.spec.shape, strict=True)
    ]


def sliceable(part: Source) -> Any:
    """Return what gives a box of a part without row groups, for a slice of each axis."""
    return part.array() if isinstance(part, Strided) else _Boxes(part)


class _Boxes:
    def __init__(self, part: Source) -> None:
        self._part = part

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        rows, *crop = (range(each.start, each.stop) for each in key)
        out = np.empty((len(rows), *map(len, crop)), self._part.spec.dtype)
        self._part.read_crop(spelled_out(rows), crop, out)
        return out
