"""An iterator's inputs: naming each, and opening them together, whether they are views or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import unmasked
from ndbatch.backends import Adapter
from ndbatch.columns import CsrSpec, DenseSpec
from ndbatch.reading.fields import Field, with_dtypes
from ndbatch.sources import SourceView, batch_axis, hdf5, is_scalar, meaning_of, open_source
from ndbatch.sources.formats import in_bucket
from ndbatch.sources.outline import require_rows_first
from ndbatch.sources.zarr_files import anchored
from ndbatch.views.files import InFiles
from ndbatch.views.lazy_array import View, as_recipe, view_of
from ndbatch.views.open import gaps_of, has_gaps, open_recipes, require_fixed_codes
from ndbatch.views.recipe import Recipe
from ndbatch.views.stored import opened

# --------------------------------------------------------------------------------------------------
# Opening an iterator's inputs, whether they are views or not.


def open_inputs(titled: Sequence[tuple[str, Any]], layout: str) -> list[SourceView]:
    """Open each input, whose title names it in errors. One that is passed twice is read once."""
    views: dict[int, SourceView] = {}
    by_object: dict[int, SourceView] = {}
    recipes: dict[int, tuple[str, Recipe]] = {}
    for place, (title, value) in enumerate(titled):
        value = view_of(*found) if (found := in_bucket(value)) else value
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
            "open_array(..., axis=)."
        )
    if recipe.kind != "dense":
        require_rows_first(title, recipe.kind, layout)
    if not (axis := batch_axis(title, recipe.shape, layout)):
        return recipe
    if len(stored.segments) > 1:
        raise ValueError(
            f"{title} joins files along axis 0, but layout={layout!r} puts the rows on another. "
            "Use a layout with N first, and open_array(..., axis=) to join along another axis."
        )
    return Recipe.of(stored.remade(axis, None))


# --------------------------------------------------------------------------------------------------
# The `data` and `label` arguments: naming each input, and opening them together.


def named(role: str, inputs: Any, default_name: str) -> dict[str, Any]:
    """Return the inputs in the `data` or the `label` argument, by name."""
    if not isinstance(default_name, str):
        raise TypeError(f"{role}_name={default_name!r} is not a string. Pass one such as {role!r}.")
    if inputs is None:
        return {}
    # HDF5 groups and scipy's DOK matrices are mappings too, but each is one input.
    if isinstance(inputs, Mapping) and not (
        hasattr(inputs, "attrs") or scipy.sparse.issparse(inputs)
    ):
        for name in inputs:
            if not isinstance(name, str):
                raise TypeError(f"{role} has the key {name!r}. Name each input with a string.")
        return dict(inputs)
    if isinstance(inputs, list | tuple):
        if not inputs:
            return {}
        one_input = is_scalar(inputs[0]) or all(isinstance(item, list | tuple) for item in inputs)
        if not one_input:
            if len(inputs) == 1:
                return {default_name: inputs[0]}
            return {f"_{place}_{default_name}": item for place, item in enumerate(inputs)}
    return {default_name: inputs}


def open_fields(
    inputs: Mapping[str, dict[str, Any]],
    layout: str,
    adapter: Adapter,
    dense: bool = False,
    dtypes: Sequence[Any] = (None, None),
) -> list[Field]:
    """Return the fields for the named inputs of "data" and of "label", each with its `dtypes`."""
    titled = [
        (f"{role} {name!r}", value) for role in inputs for name, value in inputs[role].items()
    ]
    views, fields = iter(open_inputs(titled, layout)), []
    for role, argument, dtype in zip(inputs, ("dtype", "label_dtype"), dtypes, strict=False):
        own = []
        for (name, value), view in zip(inputs[role].items(), views, strict=False):
            axis = batch_axis(f"{role} {name!r}", view.spec.shape, layout)
            sparse = isinstance(view.spec, CsrSpec) and not dense
            own.append(
                Field(
                    role,
                    name,
                    anchored(value),
                    view,
                    axis,
                    view.spec.dtype,
                    sparse,
                    None,
                    in_open_file(value),
                )
            )
        own = with_dtypes(own, argument, dtype, adapter)
        fields += sorted(own, key=lambda field: field.name) if adapter.sorts_names else own
    return fields


def reopened(fields: list[Field], layout: str) -> list[Field]:
    """Return the fields with their inputs opened anew."""
    views = open_inputs([(field.title, field.value) for field in fields], layout)
    return [replace(field, view=view) for field, view in zip(fields, views, strict=True)]
