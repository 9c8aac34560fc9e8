"""`View.fillna`, and finding missing values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, is_number
from ndbatch.casting import filler
from ndbatch.views.recipe import Recipe
from ndbatch.views.step import Block, Step


def filled(recipe: Recipe, value: Any) -> Recipe:
    """Return the recipe with `value` in place of missing values and NaN."""
    text = f".fillna({value!r})"
    categories = recipe.categories
    name_of = categories.name_of() if categories else {}
    if categories and (isinstance(value, str) or not categories.numbered):
        if (code := next((code for code, name in name_of.items() if name == value), None)) is None:
            raise ValueError(
                f"value={value!r} is not one of the categories of {recipe.name}. Add it first, "
                f"with .encode([*v.categories, {value!r}])."
            )
        value = code
    step = _Fill(held("value", value, recipe.dtype), bool(categories) and -1 not in name_of)
    return recipe.then(text, step=step, nullable=False)


def held(argument: str, value: Any, dtype: DType) -> Array:
    """Return the user's `value` for padding or filling as `dtype`, which must hold it."""
    if is_number(dtype):
        return filler(argument, value, dtype)
    array = np.empty((), dtype)
    kinds = {"U": str, "T": str, "S": bytes, "M": np.datetime64, "m": np.timedelta64}
    if dtype.kind == "O" or isinstance(value, kinds.get(dtype.kind, ())):
        array[()] = value
        if dtype.kind == "O" or array[()] == value or array[()] != array[()]:
            return array
    remedy = (
        "Choose its fields by name first."
        if dtype.names
        else f"Pass a {kinds.get(dtype.kind, object).__name__} that it holds."
    )
    raise TypeError(f"{argument}={value!r} cannot be held by the dtype {dtype}. {remedy}")


def gaps(block: Block) -> Array:
    """Return where a block has no value: by its mask, or as NaN, None or pandas' NA."""
    values = block.values
    if values.dtype.kind == "O":
        found = np.fromiter(map(_is_gap, values.flat), bool, values.size).reshape(values.shape)
    else:
        found = values != values
    return found if block.missing is None else found | block.missing


def _is_gap(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


@dataclass(frozen=True, eq=False)
class _Fill(Step):
    value: Array
    #: Whether the values are a categorical's codes, in which -1 is a missing one.
    of_codes: bool = False

    def apply(self, block: Block) -> None:
        where = gaps(block) | (block.values == -1) if self.of_codes else gaps(block)
        np.copyto(block.values, self.value, where=where)
        block.missing = None
