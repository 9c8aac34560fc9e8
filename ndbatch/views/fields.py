"""Fields of a compound, by name."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ndbatch.arrays import DType
from ndbatch.casting import common_dtype, promoted
from ndbatch.views.recipe import Recipe
from ndbatch.views.step import Block, Step


def with_fields(recipe: Recipe, names: str | list[str]) -> Recipe:
    """Return the recipe for one field, or for several along a new last axis."""
    fields = (names,) if isinstance(names, str) else tuple(names)
    types = [recipe.dtype[name] for name in fields]
    dtype, shapes = common_dtype(each.base for each in types), {each.shape for each in types}
    if dtype is None or len(shapes) > 1:
        found = {str(each): name for name, each in zip(fields, types, strict=True)}
        raise TypeError(
            f"The fields of {recipe.name} have no common dtype and shape, as these show: "
            f"{ {name: text for text, name in found.items()} }. Make a view of each kind."
        )
    stacked = not isinstance(names, str)
    added = (*recipe.added, *shapes.pop(), *[len(fields)] * stacked)
    steps, columns = (
        (*recipe.steps, _Fields(fields, dtype if stacked else None)),
        [*fields] * stacked,
    )
    return replace(recipe, steps=steps, dtype=dtype, added=added, added_columns=columns or None)


@dataclass(frozen=True, eq=False)
class _Fields(Step):
    fields: tuple[str, ...] = ()
    #: What they are stacked as, or `None` for one field without a new axis.
    dtype: DType | None = None

    def apply(self, block: Block) -> None:
        first = block.values[self.fields[0]]
        if self.dtype is None:
            block.values = first
            return
        out = np.empty((*first.shape, len(self.fields)), self.dtype)
        for place, name in enumerate(self.fields):
            out[..., place] = promoted(
                f"Field {name!r} of {block.title}", block.values[name], self.dtype
            )
        block.values = out
