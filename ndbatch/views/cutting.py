"""Reading patches: cut from the arrays where they lie, or from tiles that wait in a store."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType, Rows, picked, ranges, run_edges
from ndbatch.columns import Column, Dense, DenseSpec, RaggedRows
from ndbatch.sources import Hints, RowMap, Source
from ndbatch.sources.tiles import Grid, request_box, sliceable
from ndbatch.views.row_maps import Patches

# The copies are worked out for at least this many patches at once, since a block may have only one.
_PLANNED_PATCHES = 128


class _Copies(NamedTuple):
    """What puts some patches together. Each copy has a tile, with its shape and two boxes.

    These stay arrays until they are used. Thousands of waiting tuples and slices would set off full
    garbage collections, each of which takes 0.1 s once torch is imported.
    """

    tiles: Rows
    shapes: Rows
    #: The ends of each one's box in its tile, and of that in the steps of its patch.
    starts: Rows
    stops: Rows
    #: The copies before each patch, and before the end.
    firsts: list[int]
    #: By patch, for any that leaves its row: the place that was copied to for each of its places.
    repeats: dict[int, list[Rows]]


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
        return self._grid.overlaps(*self.boxes(rows)[1:4]).tiles

    def runs(self, rows: Rows) -> tuple[Rows, Rows]:
        places, *boxes, _ = self.boxes(rows)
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

    def gatherer(self, take: Callable[[Rows], Column], rows: Rows) -> Callable[[slice], Column]:
        planned = deque[tuple[range, _Copies]](maxlen=2)  # Another thread may be a little behind.

        def tiles(numbers: Rows, shapes: Rows) -> Iterator[Array]:
            taken = take(numbers)
            assert isinstance(taken, RaggedRows)
            each = zip(taken.starts.tolist(), taken.stops.tolist(), _lines(shapes), strict=True)
            return (taken.values[start:stop].reshape(shape) for start, stop, shape in each)

        def gather(own: slice) -> Column:
            found = (p for p in list(planned) if own.start in p[0] and own.stop - 1 in p[0])
            if (plan := next(found, None)) is None:
                some = rows[own.start : max(own.stop, own.start + _PLANNED_PATCHES)]
                planned.append(
                    plan := (range(own.start, own.start + len(some)), self._copies(some))
                )
            places = range(own.start - plan[0].start, own.stop - plan[0].start)
            return Dense(self._made(plan[1], places, tiles))

        return gather

    def cut(self, rows: Rows, arrays: Callable[[int], Any]) -> Array:
        """Return the steps of these patches, end to end, given what each tile is sliced from."""

        def tiles(numbers: Rows, _: object) -> Iterator[Any]:
            opened = {tile: arrays(tile) for tile in set(numbers.tolist())}
            return map(opened.get, numbers.tolist())

        return self._made(self._copies(rows), range(len(rows)), tiles)

    def _made(
        self, copies: _Copies, patches: range, read: Callable[[Rows, Rows], Iterator[Any]]
    ) -> Array:
        out, firsts = np.empty((len(patches), self._steps, *self.sides), self._dtype), copies.firsts
        own = slice(firsts[patches.start], firsts[patches.stop])
        tiles = read(copies.tiles[own], copies.shapes[own])
        boxes = _boxes(copies.starts[own], copies.stops[own])
        for number, patch in zip(patches, out, strict=True):
            for _ in range(firsts[number], firsts[number + 1]):
                values = next(tiles)[next(boxes)]
                patch[next(boxes)] = values
            if number in copies.repeats:
                patch[...] = picked(patch, copies.repeats[number])
        return out.reshape(-1, *self.sides)

    def _copies(self, rows: Rows) -> _Copies:
        places, owners, lows, highs, wanted = self.boxes(rows)
        found, (numbers, steps) = (
            self._grid.overlaps(owners, lows, highs),
            np.divmod(places, self._steps),
        )
        found.in_box[:, 0] += steps[found.boxes]
        starts = np.stack([found.in_tile, found.in_box], 1)
        # Outside its row a patch repeats the edge, since other filler might not pass its steps.
        repeats, lengths, shifts = {}, (highs - lows)[:, 1:], (wanted - lows)[:, 1:]
        for box in np.flatnonzero(((lengths != self.sides) | (shifts != 0)).any(1) & (steps == 0)):
            each = zip(self.sides, shifts[box], lengths[box] - 1, strict=True)
            repeats[int(numbers[box])] = [(np.arange(n) + by).clip(0, end) for n, by, end in each]
        firsts = run_edges(numbers[found.boxes]).tolist()
        stops = starts + found.lengths[:, None]
        return _Copies(found.tiles, found.shapes, starts, stops, firsts, repeats)

    def boxes(self, rows: Rows) -> tuple[Rows, Rows, Rows, Rows, Rows]:
        """Return the boxes to read, each in one array.

        That is each one's first step among all, its array, its two ends, and its patch's corner. Of
        a patch that leaves its row it is the part that is inside, or else the nearest edge.
        """
        positions = self.patches.positions(rows)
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


def _lines(numbers: Rows) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(numbers.ravel().tolist())] * numbers.shape[-1], strict=True)


def _boxes(starts: Rows, stops: Rows) -> Iterator[tuple[slice, ...]]:
    each = map(slice, starts.ravel().tolist(), stops.ravel().tolist())
    return zip(*[each] * starts.shape[-1], strict=True)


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
        values = self._cutter.cut(rows, lambda part: sliceable(self._parts[part]))
        return Dense(values.reshape(len(rows), *self.spec.shape[1:]))

    def request(self, starts: Rows, stops: Rows) -> int:
        _, owners, lows, highs, _ = (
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
    return partial(cutter.cut, arrays=masks.__getitem__)
