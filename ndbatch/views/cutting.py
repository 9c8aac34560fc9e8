"""Reading patches: cut from the arrays where they lie, or from tiles that wait in a store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ndbatch.arrays import Array, DType, Rows, picked, ranges, run_edges
from ndbatch.columns import Column, Dense, DenseSpec, RaggedRows
from ndbatch.sources import Hints, RowMap, Source
from ndbatch.sources.tiles import (
    Grid,
    Overlaps,
    TileReader,
    copy_overlaps,
    request_box,
    sliceable,
)
from ndbatch.views.row_maps import Patches


class Cutter(RowMap):
    """Which tiles of a `grid` each patch overlaps. `axes` are the later axes that are cut."""

    overlapping = True

    def __init__(self, patches: Patches, grid: Grid, axes: Sequence[int], dtype: DType) -> None:
        self.patches, self._grid, self._dtype = patches, grid, dtype
        self._axes = [1 + axis for axis in axes]
        #: The box that a patch takes of each of its stored rows.
        self.sides = sides_of(patches, grid.shapes[0, 1:].tolist(), axes)
        self._steps = patches.over.length
        self.length = self.run_count = self._steps * grid.most_tiles(self.sides)

    def stored(self, rows: Rows) -> Rows:
        return self._grid.overlaps(*self.boxes(rows)[1:]).tiles

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        places, *boxes = self.boxes(rows)
        found = self._grid.overlaps(*boxes)
        edges = run_edges(places[found.boxes] // self._steps)
        # A patch that overlaps fewer tiles than the most repeats its last.
        own = np.minimum(edges[:-1, None] + np.arange(self.length), edges[1:, None] - 1)
        return (tiles := found.tiles[own]), tiles + 1

    def extent(self, rows: range) -> range:
        stored, grid = self.patches.extent(rows), self._grid
        owners = grid.owners(ends := np.array([stored[0], stored[-1]]))
        corners = (grid.shapes[owners] - 1) * [[0], [1]]
        corners[:, 0] = ends - grid.first_rows[owners]
        first, last = grid.overlaps(owners, corners, corners + 1).tiles.tolist()
        return range(first, last + 1)

    def gather(self, take: Callable[[Rows], Column], rows: Rows) -> Column:
        def tiles(found: Overlaps) -> list[Array]:
            taken = take(found.tiles)
            assert isinstance(taken, RaggedRows)
            each = zip(
                taken.starts.tolist(), taken.stops.tolist(), found.shapes.tolist(), strict=True
            )
            return [taken.values[start:stop].reshape(shape) for start, stop, shape in each]

        return Dense(self.cut(rows, tiles, self._dtype))

    def boxes(self, rows: Rows) -> tuple[Rows, Rows, Rows, Rows]:
        """Return the boxes to read: each one's first step among all, its array, and its two ends.

        Of a patch that leaves its row, it is the part that is inside, or else the nearest edge.
        """
        return self._boxes(self.patches.positions(rows))[:4]

    def cut(self, rows: Rows, read: TileReader, dtype: DType) -> Array:
        """Return the steps of these patches, end to end. Outside its row, one repeats the edge."""
        places, owners, lows, highs, wanted = self._boxes(self.patches.positions(rows))
        found = self._grid.overlaps(owners, lows, highs)
        out = np.empty((len(rows) * self._steps, *self.sides), dtype)
        corners = np.zeros_like(lows)
        corners[:, 0] = places
        copy_overlaps(found, read(found), corners, out)
        if self.patches.padded:  # Any other filler might not pass the steps before the padding's.
            lengths, shifts = highs - lows, wanted[:, 1:] - lows[:, 1:]
            for box in np.flatnonzero((lengths[:, 1:] != self.sides).any(1) | shifts.any(1)):
                own, ends = out[places[box] :][: lengths[box, 0]], lengths[box, 1:] - 1
                each = zip(self.sides, shifts[box], ends, strict=True)
                own[...] = picked(own, [(np.arange(n) + by).clip(0, end) for n, by, end in each])
        return out

    def _boxes(self, positions: Rows) -> tuple[Rows, Rows, Rows, Rows, Rows]:
        grid, stored = self._grid, self.patches.over.stored(positions[:, 0])
        owners, places, counts = grid.owners(stored), np.arange(len(stored)), 1
        if self._steps > 1:  # Steps that follow one another in an array make one box.
            new = (np.diff(stored, prepend=0) != 1) | (np.diff(owners, prepend=0) != 0)
            places = np.flatnonzero(new | (places % self._steps == 0))
            counts = np.diff(places, append=len(stored))  # type: ignore[assignment]
            stored, owners, positions = (
                stored[places],
                owners[places],
                positions[places // self._steps],
            )
        wanted = np.zeros((len(places), 1 + len(self.sides)), np.int64)
        wanted[:, 0], wanted[:, self._axes] = stored - grid.first_rows[owners], positions[:, 1:]
        lows, highs = wanted, wanted + np.array((0, *self.sides))
        highs[:, 0] += counts
        if self.patches.padded:
            lows = lows.clip(0, grid.shapes[owners] - 1)
            highs = highs.clip(lows + 1, grid.shapes[owners])
        return places, owners, lows, highs, wanted


def sides_of(patches: Patches, row: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """Return the box that a patch takes of a stored row of this shape."""
    cut = dict(zip(axes, patches.size, strict=True))
    return tuple(cut.get(axis, length) for axis, length in enumerate(row))


class CutInPlace(Source):
    """Patches of `parts` in which any box is cheap to reach. A row has all the steps of one."""

    def __init__(
        self, parts: Sequence[Source], patches: Patches, axes: Sequence[int], hints: Hints
    ) -> None:
        self._parts, dtype = parts, parts[0].spec.dtype
        self._cutter = Cutter(patches, Grid.whole([p.spec.shape for p in parts]), axes, dtype)
        spec = DenseSpec((len(patches), patches.over.length, *self._cutter.sides), dtype)
        super().__init__(spec, replace(hints, threads=int(hints.paged)), reads=parts)

    def take(self, rows: Rows) -> Dense:
        def arrays(found: Overlaps) -> list[Array]:
            parts = found.tiles.tolist()
            return list(map({n: sliceable(self._parts[n]) for n in set(parts)}.__getitem__, parts))

        values = self._cutter.cut(rows, arrays, self.spec.dtype)
        return Dense(values.reshape(len(rows), *self.spec.shape[1:]))

    def request(self, starts: Rows, stops: Rows) -> int:
        _, owners, lows, highs = (
            each.tolist() for each in self._cutter.boxes(ranges(starts, stops))
        )
        each = zip(owners, lows, highs, strict=True)
        return sum(request_box(self._parts[n], [*map(range, low, high)]) for n, low, high in each)


def missing_in(
    parts: Sequence[Source], patches: Patches, axes: Sequence[int]
) -> Callable[[Rows], Array] | None:
    """Return what gives the missing values of patches, if any of the parts lists some."""
    masks = [getattr(part.spec, "missing", None) for part in parts]
    if all(mask is None for mask in masks):
        return None
    shapes, bools = [part.spec.shape for part in parts], np.dtype(bool)
    masks = [np.broadcast_to(m is not None and m, s) for m, s in zip(masks, shapes, strict=True)]
    cutter = Cutter(patches, Grid.whole(shapes), axes, bools)
    return lambda rows: cutter.cut(rows, lambda found: [masks[n] for n in found.tiles], bools)
