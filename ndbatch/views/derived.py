"""A view's rows in the place of stored ones, so that any view can be joined or windowed again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ndbatch.arrays import Array, DType, Rows, is_all, picked, ranges
from ndbatch.columns import Column, Dense, DenseSpec, dense_array
from ndbatch.reading.store import read_now
from ndbatch.sources import JOB_BYTES, Crop, Hints, RowGroups, Source, SourceView
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.memory import Computed
from ndbatch.sources.narrow import Evened
from ndbatch.sources.outline import Origin, Outline
from ndbatch.views.index import on_axis
from ndbatch.views.open import Finish, gaps_of, open_recipes
from ndbatch.views.recipe import Recipe, Stored, Wanted, narrowed
from ndbatch.views.row_maps import ViewRows

# More patches than this are too many to be held as rows.
_MOST_HELD_PATCHES = 2**22


def as_stored(recipe: Recipe) -> Recipe:
    """Return a recipe whose stored rows are this one's own."""
    return Recipe.of(Derived(recipe)).divided_as(recipe)


def as_dense(recipe: Recipe) -> Recipe:
    """Return ragged rows that all have one length as dense ones, and any others as they are."""
    if recipe.kind != "ragged" or not len(recipe.rows):
        return recipe
    lengths = picked(np.diff(recipe.stored.pointers()), [recipe.rows.chosen], 0)
    if lengths.min() < lengths.max():
        return recipe
    return Recipe.of(_Evened(recipe, int(lengths[0]))).divided_as(recipe)


def worked_out(
    recipe: Recipe, name: str, shape: tuple[int, ...], dtype: DType, make: Callable[[Rows], Array]
) -> Recipe:
    """Return the recipe for a fact about each of another's rows, which `make` gives unread."""
    return Recipe.of(_WorkedOut(recipe, name, Outline("dense", shape, dtype), make)).divided_as(
        recipe
    )


class _WorkedOut(Stored):
    computed = True

    def __init__(
        self, recipe: Recipe, name: str, outline: Outline, make: Callable[[Rows], Array]
    ) -> None:
        super().__init__(f"{recipe.name}.{name}", outline)
        self._origin, self._make = (recipe.stored, recipe.digest.hex(), name), make
        self.in_open_file = recipe.stored.in_open_file

    def open(self, title: str, wanted: Wanted) -> Source:
        spec = DenseSpec(self.outline.shape, self.outline.dtype)
        return narrowed(title, Computed(spec, self._make, Hints("worked out", True)), wanted)

    def origin(self) -> Origin:
        name, files = self._origin[0].origin()
        return Origin([name, *self._origin[1:]], files)


class Derived(Stored):
    """The rows that a recipe gives."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.name, recipe.outline)
        self.recipe, self.in_open_file = recipe, recipe.stored.in_open_file
        self.paths, self.padded = recipe.stored.paths, recipe.padded

    def _labelled(self) -> Meaning:
        return self.recipe.meaning(labels=True)

    def origin(self) -> Origin:
        name, files = self.recipe.stored.known_by()
        return Origin([name, self.recipe.digest.hex()], files)

    def open(self, title: str, wanted: Wanted) -> Source:
        if self.recipe.bare and not self.recipe.steps:
            return self.recipe.stored.open(title, wanted)
        return source_of(title, self.recipe, wanted)

    def open_parts(self, title: str, wanted: Wanted) -> list[Source]:
        if self.recipe.bare and not self.recipe.steps:
            return self.recipe.stored.open_parts(title, wanted)
        return super().open_parts(title, wanted)


class _Evened(Derived):
    def __init__(self, recipe: Recipe, length: int) -> None:
        super().__init__(recipe)
        count, _, *rest = self.outline.shape
        self.outline = replace(self.outline, kind="dense", shape=(count, length, *rest))

    def open(self, title: str, wanted: Wanted) -> Source:
        every = Wanted(
            tuple(map(range, self.recipe.outline.shape[1:])), held_files=wanted.held_files
        )
        return narrowed(title, Evened(super().open(title, every), self.outline.shape[1]), wanted)

    open_parts = Stored.open_parts


def source_of(title: str, recipe: Recipe, wanted: Wanted) -> Source:
    """Return a source of what is `wanted` of the rows that a recipe gives."""
    axes = list(wanted.axes)
    if recipe.kind == "dense":  # Then the recipe itself reads no more than is wanted.
        for axis, places in enumerate(wanted.axes):
            if not is_all(places, recipe.shape[1 + axis]):
                recipe, axes[axis] = on_axis(recipe, 1 + axis, places), range(len(places))
    (view,) = open_recipes([(title, recipe)], wanted.held_files, inner=True)
    source = (
        _ViewSource(view, recipe) if view.row_map or view.finish or view.inputs else view.source
    )
    return narrowed(title, source, replace(wanted, axes=tuple(axes)))


def _groups_of(leaf: SourceView) -> RowGroups | None:
    """Return the runs of a view's own rows that are decoded together."""
    source, rows, count = leaf.source, leaf.row_map, leaf.spec.shape[0]
    if (groups := source.groups) is None:
        return None
    stored = source.spec.shape[0]
    decoded = max(groups.decoded_bytes, source.spec.bytes_of(range(min(groups.rows, stored))))
    if rows is None:
        return replace(groups, decoded_bytes=decoded)
    if isinstance(rows, ViewRows) and rows.ascends and count:
        edges = np.r_[0 : stored : groups.rows, stored] if groups.edges is None else groups.edges
        return RowGroups.at(np.unique(rows.rows_before(edges)), decoded)
    return None if rows.overlapping and count > _MOST_HELD_PATCHES else RowGroups(1, decoded)


class _ViewSource(Source):
    def __init__(self, view: SourceView, recipe: Recipe) -> None:
        spec, source, sources = view.spec, view.source, [leaf.source for leaf in view.leaves]
        if (gaps := gaps_of(view)) is not None:  # They are for a later step to fill.
            assert isinstance(spec, DenseSpec) and isinstance(view.finish, Finish)
            spec = replace(spec, missing=gaps)
            view = replace(view, finish=replace(view.finish, spec=spec))
        # With the longest groups of any input, the others' chunks are decoded once or twice.
        each = list(filter(None, map(_groups_of, view.leaves)))
        hints, groups = source.hints, max(each, key=lambda own: own.rows, default=None)
        if view.inputs:
            routes = " and ".join(dict.fromkeys(own.hints.route for own in sources))
            hints = replace(Hints.over(sources, f"mapped from {routes}"), mapped=True, cached=False)
        if groups:
            held = JOB_BYTES
            if view.inputs:  # A group's rows are held as they are read, and as they are mapped.
                size = groups.rows * (view.gathered_bytes + spec.bytes_of(range(1)))
                held = max(held, size)
                groups = replace(groups, decoded_bytes=max(groups.decoded_bytes, size))
            hints = replace(hints, work_bytes=hints.work_bytes + 2 * held)
        super().__init__(
            spec, hints, reads=[*dict.fromkeys(sources)], groups=groups, pieces=view.pieces
        )
        self._view = view
        # Whether a crop of its rows is the same crop of the stored ones, after the same steps.
        alike = spec.shape[1:] == source.spec.shape[1:] and not (view.crop or recipe.added)
        unmasked = isinstance(source.spec, DenseSpec) and source.spec.missing is None
        self._crops = alike and unmasked and not (recipe.windows or view.inputs)
        self.chunk_starts = source.chunk_starts if self._crops else ()

    def take(self, rows: Rows) -> Column:
        return read_now(self._view, rows)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        if not self._crops:
            return super().read_crop(rows, crop, out)
        source, row_map, finish = self._view.source, self._view.row_map, self._view.finish
        stored, places = np.unique(row_map.stored(rows) if row_map else rows, return_inverse=True)
        values = np.empty((len(stored), *out.shape[1:]), source.spec.dtype)
        source.read_crop(stored, crop, values)
        column: Column = Dense(values.take(places, 0))
        if isinstance(finish, Finish) and isinstance(finish.spec, DenseSpec):
            column = replace(finish, spec=finish.spec.cropped(crop))(column, rows)
        out[...] = dense_array(column)

    def request(self, starts: Rows, stops: Rows) -> int:
        asked = 0
        for leaf in self._view.leaves:
            runs = leaf.row_map.runs(ranges(starts, stops)) if leaf.row_map else (starts, stops)
            asked += leaf.source.request(*(ends.reshape(-1) for ends in runs))
        return asked
