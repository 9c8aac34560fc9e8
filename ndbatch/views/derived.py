"""A view's rows in the place of stored ones, so that any view can be joined or windowed again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ndbatch.arrays import Array, Rows, is_all, ranges
from ndbatch.columns import Column, Dense, DenseSpec, dense_array
from ndbatch.reading.store import take_now
from ndbatch.sources import JOB_BYTES, Crop, RowGroups, Source, SourceView
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin
from ndbatch.views.index import on_axis
from ndbatch.views.open import Finish, gaps_of, open_recipes
from ndbatch.views.recipe import Recipe, Stored, Wanted, narrowed


class Derived(Stored):
    """The rows that a recipe gives."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.name, recipe.outline)
        self.recipe, self.in_open_file = recipe, recipe.stored.in_open_file
        self.paths = recipe.stored.paths

    def _labelled(self) -> Meaning:
        return self.recipe.meaning(labels=True)

    def origin(self) -> Origin:
        name, files = self.recipe.stored.known_by()
        return Origin([name, self.recipe.digest.hex()], files)

    def open(self, title: str, wanted: Wanted) -> Source:
        recipe, axes = self.recipe, list(wanted.axes)
        if recipe.bare and not recipe.steps:
            return recipe.stored.open(title, wanted)
        if recipe.kind == "dense":  # Then the recipe itself reads no more than is wanted.
            for axis, places in enumerate(wanted.axes):
                if not is_all(places, recipe.shape[1 + axis]):
                    recipe, axes[axis] = on_axis(recipe, 1 + axis, places), range(len(places))
        (view,) = open_recipes([(title, recipe)], wanted.held_files, inner=True)
        source = _ViewSource(view, recipe) if view.row_map or view.finish else view.source
        return narrowed(title, source, replace(wanted, axes=tuple(axes)))


class _ViewSource(Source):
    def __init__(self, view: SourceView, recipe: Recipe) -> None:
        spec, source, hints, groups = view.spec, view.source, view.source.hints, view.source.groups
        if (gaps := gaps_of(view)) is not None:  # They are for a later step to fill.
            assert isinstance(spec, DenseSpec) and isinstance(view.finish, Finish)
            spec = replace(spec, missing=gaps)
            view = replace(view, finish=replace(view.finish, spec=spec))
        if groups:
            hints = replace(hints, work_bytes=hints.work_bytes + 2 * JOB_BYTES)
            stored = source.spec.shape[0]
            decoded = max(
                groups.decoded_bytes, source.spec.bytes_of(range(min(groups.rows, stored)))
            )
            if not view.row_map:
                groups = replace(groups, decoded_bytes=decoded)
            elif recipe.rows.ascends and spec.shape[0]:
                edges = (
                    np.r_[0 : stored : groups.rows, stored]
                    if groups.edges is None
                    else groups.edges
                )
                groups = RowGroups.at(np.unique(recipe.rows.rows_before(edges)), decoded)
            else:
                groups = RowGroups(1, decoded)
        super().__init__(spec, hints, reads=[source], groups=groups, pieces=view.pieces)
        self._view = view
        # Whether a crop of its rows is the same crop of the stored ones, after the same steps.
        alike = spec.shape[1:] == source.spec.shape[1:] and not (view.crop or recipe.added)
        unmasked = isinstance(source.spec, DenseSpec) and source.spec.missing is None
        self._crops = alike and unmasked and not recipe.windows
        self.chunk_starts = source.chunk_starts if self._crops else ()

    def take(self, rows: Rows) -> Column:
        source = self._view.source
        windows = None if source.groups else source.window_gatherer
        return self._view.read(partial(take_now, source), rows, windows)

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
        if (row_map := self._view.row_map) is not None:
            starts, stops = (ends.reshape(-1) for ends in row_map.runs(ranges(starts, stops)))
        return self._view.source.request(starts, stops)
