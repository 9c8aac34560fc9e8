"""Opening an iterator's inputs, whether they are views or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndbatch.arrays import unmasked
from ndbatch.columns import DenseSpec
from ndbatch.sources import SourceView, batch_axis, hdf5, meaning_of, open_source
from ndbatch.sources.layouts import require_rows_first
from ndbatch.views.files import InFiles
from ndbatch.views.finish import has_gaps
from ndbatch.views.given import opened
from ndbatch.views.lazy_array import View, as_recipe
from ndbatch.views.open import gaps_of, open_recipes, require_fixed_codes
from ndbatch.views.recipe import Recipe


def open_inputs(titled: Sequence[tuple[str, Any]], layout: str) -> list[SourceView]:
    """Open each input, whose title names it in errors. One that is passed twice is read once."""
    views: dict[int, SourceView] = {}
    by_object: dict[int, SourceView] = {}
    recipes: dict[int, tuple[str, Recipe]] = {}
    for place, (title, value) in enumerate(titled):
        if isinstance(value, View) or hdf5.cast_in(value):
            recipes[place] = title, _under_layout(title, as_recipe(value), layout)
            continue
        earlier = by_object.get(id(value))
        # The user's own object may give other values each time, as an augmentation does.
        if earlier is None or earlier.source.hints.foreign:
            by_object[id(value)] = _plain(title, value, layout)
        views[place] = by_object[id(value)]
    for place, view in zip(recipes, open_recipes([*recipes.values()]), strict=True):
        if gaps_of(view) is not None:
            raise has_gaps(recipes[place][0], view.spec)
        views[place] = view
    return [views[place] for place in range(len(titled))]


def in_open_file(value: Any) -> bool:
    """Say whether an input is an h5py object, or a view of one."""
    return (
        as_recipe(value).stored.in_open_file if isinstance(value, View) else hdf5.recognises(value)
    )


def _plain(title: str, value: Any, layout: str) -> SourceView:
    if isinstance(value, SourceView):
        return value
    value = unmasked(title, value) if isinstance(value, np.ma.MaskedArray) else value
    source = open_source(title, value, layout)
    if isinstance(source.spec, DenseSpec) and source.spec.missing is not None:
        raise has_gaps(title, source.spec, "ndbatch.view(it)")
    axis = batch_axis(title, source.spec.shape, layout)
    meaning = meaning_of(title, value, source, axis)
    if meaning.packing:
        return open_recipes([(title, Recipe.of(opened(title, value, axis, source)))])[0]
    require_fixed_codes(title, meaning.categories)
    return SourceView.plain(source, meaning)


def _under_layout(title: str, recipe: Recipe, layout: str) -> Recipe:
    if layout[0] == "N":
        return recipe
    stored = recipe.stored
    if not (recipe.bare and isinstance(stored, InFiles)) or stored.transposed:
        raise ValueError(
            f"{title} is a view, whose rows come first, and layout={layout!r} has them elsewhere. "
            "Use a layout with N first, and say where the rows are stored with view(..., axis=) or "
            "open_hdf5(..., axis=)."
        )
    if recipe.kind != "dense":
        require_rows_first(title, recipe.kind, layout)
    if not (axis := batch_axis(title, recipe.shape, layout)):
        return recipe
    if len(stored.segments) > 1:
        raise ValueError(
            f"{title} joins files along axis 0, but layout={layout!r} puts the rows on another. "
            "Use a layout with N first, and open_hdf5(..., axis=) to join along another axis."
        )
    return Recipe.of(stored.remade(axis, None))
