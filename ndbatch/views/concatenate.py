"""`concat`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ndbatch.arrays import pointers_for, spelled_out
from ndbatch.lazy import cached_property
from ndbatch.sources import Source
from ndbatch.sources.join import join as join_sources
from ndbatch.sources.outline import Origin
from ndbatch.views.derived import Derived
from ndbatch.views.join import Join
from ndbatch.views.recipe import Recipe
from ndbatch.views.row_maps import SingleRows
from ndbatch.views.select import by_name
from ndbatch.views.stored import Stored, Wanted

# Up to this many inputs hold their files open, and may be gathered from without a buffer.
_FEW_INPUTS = 16


def concatenated(recipes: Sequence[Recipe], join: str | None) -> tuple[Recipe, list[str]]:
    """Return the recipe for these end to end, and any warnings about it."""
    recipes = _shared_columns(recipes) if join == "inner" else recipes
    # Reading goes fastest in storage order, so any other is applied to the joined rows instead.
    ascending, moved = zip(*(recipe.ascending() for recipe in recipes), strict=True)
    stored = _Concat(ascending, join)
    own = ([len(r.rows)] if r.segments is None else r.segments for r in recipes)
    recipe = replace(Recipe.of(stored), segments=np.concatenate([*own]).astype(np.int64))
    if any(places is not None for places in moved):
        starts = pointers_for(stored.segments)
        order = (
            range(len(r.rows)) if p is None else p for r, p in zip(recipes, moved, strict=True)
        )
        rows = np.concatenate(
            [spelled_out(p) + start for p, start in zip(order, starts, strict=False)]
        )
        recipe = recipe.then("[<as in the inputs>]", rows, rows=SingleRows(rows))
    return recipe, [*stored.join.warnings, *stored.join.packing_warnings()]


def _shared_columns(recipes: Sequence[Recipe]) -> Sequence[Recipe]:
    """Drop from tables what an inner join would, since it has no say in their dtype."""
    if not all(recipe.stored.tabular and not recipe.steps for recipe in recipes):
        return recipes
    names = [recipe.columns or [] for recipe in recipes]
    everywhere = set(names[0]).intersection(*names)
    shared = [name for name in names[0] if name in everywhere]
    once = all(len(set(own)) == len(own) for own in names)
    with suppress(TypeError, ValueError):  # Columns that cannot be side by side are refused later.
        if shared and once:
            return [by_name(recipe, shared) for recipe in recipes]
    return recipes


class _Concat(Stored):
    def __init__(self, recipes: Sequence[Recipe], how: str | None) -> None:
        self._inputs, self._how = list(map(Derived, recipes)), how
        self.tabular = all(r.stored.tabular and not r.steps for r in recipes)
        self.transposed = any(recipe.stored.transposed for recipe in recipes)
        self.in_open_file = any(each.in_open_file for each in self._inputs)
        segments = [len(recipe.rows) for recipe in recipes]
        super().__init__(f"concat of {len(recipes)} inputs", self.join.outline, segments)

    @cached_property
    def join(self) -> Join:
        pieces = [(f"input {n} ({each.name})", each.outline) for n, each in enumerate(self._inputs)]
        return Join.of(pieces, [each.columns for each in self._inputs], self._how)

    @cached_property
    def columns(self) -> list[Any] | None:
        return self.join.columns

    def open(self, title: str, wanted: Wanted) -> Source:
        sources = []
        for place, each in enumerate(self._inputs):
            own = replace(wanted, held_open=wanted.held_open and place < _FEW_INPUTS)
            source = each.open(title, self.join.wanted_of(place, own))
            sources.append(self.join.made_alike(title, place, source, wanted))
        return join_sources(sources, "inputs", direct=len(sources) <= _FEW_INPUTS)

    def origin(self) -> Origin:
        names, files = zip(*(each.origin() for each in self._inputs), strict=True)
        return Origin([*names, self._how], None if None in files else [f for e in files for f in e])

    def of_columns(self, names: str | list[str]) -> Stored:
        joined, wanted = self.columns or [], [names] if isinstance(names, str) else names
        recipes = []
        for place, each in enumerate(self._inputs):
            # A table that was joined by position may have other names.
            places = range(len(joined)) if self.join.places is None else self.join.places[place]
            own = [(each.columns or [])[places[joined.index(name)]] for name in wanted]
            recipes.append(by_name(each.recipe, own[0] if isinstance(names, str) else own))
        return _Concat(recipes, "position")
