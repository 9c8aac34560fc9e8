"""`View.astype`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import DType, is_number, numpy_dtype
from ndbatch.casting import cast, filler, same_dtype
from ndbatch.views.recipe import Recipe
from ndbatch.views.step import Block, Step


def as_type(recipe: Recipe, value: Any) -> Recipe:
    """Return the recipe cast to a dtype, or with its text as `bytes`."""
    try:
        dtype, own = numpy_dtype(value), recipe.dtype
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"astype({value!r}) names no dtype ({error}). Use one such as 'float32'."
        ) from None
    if dtype == np.dtype(bytes) and own.kind in "OSTU":
        return recipe.then(".astype(bytes)", step=_AsBytes(), dtype=np.dtype(object))
    if value is not None and same_dtype(dtype, own):
        return recipe
    if value is None or not (is_number(dtype) and (is_number(own) or own.kind == "O")):
        remedy = (
            "Choose its fields by name first." if own.names else "For codes of text, use .encode()."
        )
        raise TypeError(
            f"astype({value!r}) cannot be applied to {recipe.name} of dtype {own}: only numbers "
            f"are cast, and text to bytes. {remedy}"
        )
    if own.kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"astype({value!r}) would drop the imaginary part of {recipe.name}. "
            "Use a complex dtype, or take .real or abs() in transform=."
        )
    if recipe.kind == "ragged":
        filler("pad_value", recipe.stored.outline.pad_value, dtype)
    nullable = recipe.nullable and dtype.kind in "biu"
    return recipe.then(
        f".astype({str(dtype)!r})", step=_Cast(dtype), dtype=dtype, nullable=nullable
    )


@dataclass(frozen=True, eq=False)
class _Cast(Step):
    dtype: DType

    def apply(self, block: Block) -> None:
        if block.missing is not None:
            block.values[block.missing] = 0  # What is stored there may not fit.
        remedy = "Give astype() a wider type or, for NaN, use .fillna(value) before it."
        block.values = cast(block.title, block.values, self.dtype, remedy)


class _AsBytes(Step):
    undecoded = True

    def apply(self, block: Block) -> None:
        values = block.values.astype(object, copy=False)
        if block.missing is not None:
            values[block.missing] = b""
        texts = values.reshape(-1).tolist()
        for text in texts:
            if not isinstance(text, str | bytes):
                raise TypeError(
                    f"{block.title} has the value {text!r:.80}, which is not text for "
                    "astype(bytes). If it stands for a missing one, use .fillna() first."
                )
        stored = (t.encode("utf-8", "surrogateescape") if isinstance(t, str) else t for t in texts)
        block.values = np.fromiter(stored, object, len(texts)).reshape(values.shape)
