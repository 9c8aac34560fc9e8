"""`open_hdf5(unpack=True)`. It is a step, so that buffers hold the smaller stored numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndbatch.arrays import DType, Rows, pointers_for
from ndbatch.sources.outline import Outline
from ndbatch.sources.packing import Packing
from ndbatch.views.recipe import Block, Recipe, Step
from ndbatch.views.row_maps import Windows


def unpacked(recipe: Recipe, pieces: Sequence[tuple[str, Outline]]) -> Recipe:
    """Return the recipe with each piece unpacked by its own attributes."""
    packings = []
    for title, outline in pieces:
        if outline.kind != "dense" or outline.dtype.kind not in "iuf" or outline.categories:
            raise TypeError(
                f"unpack=True is for arrays of real numbers, and {title} is {outline}. "
                "Leave it out."
            )
        floats = np.result_type(outline.dtype, np.float32)
        packings.append(packing := outline.packing or Packing((), outline.dtype, floats))
        if packing.fault:
            raise ValueError(
                f"{title} has {packing.fault}, which unpack=True cannot apply. Leave it out, and "
                "unpack the values in transform=."
            )
    number_of = {packing: number for number, packing in enumerate(dict.fromkeys(packings))}
    dtype = np.result_type(*{packing.unpacked for packing in number_of})
    step = _Unpack(
        tuple(number_of),
        np.array([number_of[packing] for packing in packings]),
        pointers_for(recipe.stored.segments),
        dtype,
    )
    return recipe.then(".unpacked", step=step, dtype=dtype, nullable=False)


@dataclass(frozen=True, eq=False)
class _Unpack(Step):
    packings: tuple[Packing, ...]
    #: Which of those each piece has, and the stored rows before each piece.
    numbers: Rows
    first_rows: Rows
    dtype: DType
    unpacks = True

    def apply(self, block: Block) -> None:
        if len(self.packings) == 1 or not block.values.size:
            block.values = self.packings[0].unpack(block.values).astype(self.dtype, copy=False)
            return
        stored, row_map = block.row_map.stored(block.rows), block.row_map
        if isinstance(row_map, Windows):  # Its stored rows may be the steps of trajectories.
            stored = stored // (row_map.episodes.stored_rows // self.first_rows[-1])
        numbers = self.numbers[self.first_rows.searchsorted(stored, "right") - 1]
        values = block.values.reshape(len(stored), -1)
        out = np.empty(values.shape, self.dtype)
        for number in np.unique(numbers).tolist():
            out[numbers == number] = self.packings[number].unpack(values[numbers == number])
        block.values = out.reshape(block.values.shape)
