"""`View.patches`, with their positions and the mask of their padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, Rows, ascends, pointers_for, spelled_out
from ndbatch.machine import require_memory
from ndbatch.views.derived import as_stored, worked_out
from ndbatch.views.finishing import Block, Step
from ndbatch.views.recipe import CutFrom, Recipe, abridged
from ndbatch.views.row_maps import Patches
from ndbatch.views.windows import padding_of

# What a row's numbers take while its patches are counted, for each axis that is cut and one more.
_ROW_BYTES = 24
_MOST_PATCHES, _MOST_LENGTH = 2**62, 2**40


def patched(
    recipe: Recipe, shape: Any, stride: Any, at: Any, pad_value: Any, joined: Sequence[Recipe] = ()
) -> Recipe:
    """Return the recipe for patches of each row. It may be `joined` from some others."""
    size = _lengths("shape", shape, None)
    arguments.exclusive({"stride": stride is not None, "at": at is not None})
    stride = size if stride is None else _lengths("stride", stride, len(size))
    if recipe.kind != "dense":
        raise TypeError(
            f"{recipe.name} is {recipe.kind}, and patches are cut from dense rows. "
            + "For stretches of ragged rows, use .windows(length, episodes='rows')."
            * (recipe.kind == "ragged")
            + "Take them of its .read().toarray()." * (recipe.kind == "sparse")
        )
    given = recipe
    if not recipe.unlike and (recipe.added or len(size) > len(recipe.kept_axes)):
        recipe = as_stored(recipe)  # Not all that is cut is an axis of its stored rows.
    what = f"The index of the patches of {len(recipe.rows):,} rows"
    room = _ROW_BYTES * (len(size) + 1) * len(recipe.rows)
    require_memory(what, room, "Choose some of the rows first.")
    whole, sides = _row_shapes(recipe, size)
    padding = None if pad_value is None else padding_of(recipe, pad_value)
    words = [repr(size), *[f"stride={stride}"] * (stride != size)]
    if at is None:
        if padding is None and (short := (sides < size).any(1)).any():
            raise ValueError(
                f"Row {(row := short.argmax())} of {recipe.name} has the lengths "
                f"{(*sides[row].tolist(),)}, so no patch of shape={size} fits it. Pass pad_value=, "
                "or a smaller shape."
            )
        counts = Patches.counts(sides, size, stride)
        if counts.prod(1, np.float64).sum() >= _MOST_PATCHES:
            raise ValueError(f"stride={stride} gives more than 2**62 patches. Raise it.")
        listed, firsts = None, pointers_for(counts.prod(1))
    else:
        listed = _positions(recipe, at, sides, size, padding is not None)
        firsts = pointers_for(np.bincount(listed[:, 0], minlength=len(sides)))
        words.append(f"at={abridged(listed)}")
    words += [f"pad_value={pad_value!r}"] * (padding is not None)
    padded = bool((sides < size).any() if listed is None else _outside(listed, sides, size).any())
    patches = Patches(range(firsts[-1]), recipe.rows, sides, size, stride, firsts, listed, padded)
    by_row, edges = listed is None or ascends(listed[:, 0]), recipe.piece_edges
    found = recipe.then(
        f".patches({', '.join(words)})",
        listed,
        step=_Outside(padding) if padded and padding is not None else None,
        rows=patches,
        added=(*whole, *size),
        added_columns=None,
        segments=np.diff(firsts) if by_row else None,
        piece_edges=firsts[edges] if by_row and edges is not None else None,
    )
    wholes = () if recipe.windows else joined or [given] * (given is not recipe)
    return replace(found, cut_from=CutFrom(given, pad_value, found.digest, found.added, wholes))


def positions_of(recipe: Recipe) -> Recipe:
    """Return the recipe for each patch's row and corner."""
    assert recipe.patches is not None
    shape = (len(recipe.rows), 1 + len(recipe.patches.size))
    return worked_out(recipe, "positions", shape, np.dtype(np.int64), recipe.patches.positions)


def patch_mask_of(recipe: Recipe) -> Recipe:
    """Return the recipe for where its patches are not padding, in their whole shape."""
    if _hides_padding(recipe):
        raise ValueError(
            f"{recipe.name} is cut from rows whose own padding cannot be followed, so its mask is "
            "not known. Take the mask of patches that are cut before any map(), concat() or "
            "windows()."
        )
    return worked_out(recipe, "mask", recipe.shape, np.dtype(bool), partial(_mask, recipe))


def _mask(recipe: Recipe, rows: Rows) -> Array:
    patches, cut_from = recipe.patches, recipe.cut_from
    assert patches is not None and cut_from is not None
    mask = np.empty((len(rows), *patches.lead, *cut_from.added), bool)
    mask[...] = _spread(patches.inside(rows), mask.ndim)
    if patches.windows:
        mask[~patches.real(rows)] = False
    if recipe.stored.padded:
        starts = pointers_for(np.array([len(whole.rows) for whole in cut_from.wholes]))
        for own, (row, *corner) in zip(mask, patches.positions(rows).tolist(), strict=True):
            number = starts.searchsorted(row, "right") - 1
            inner = _row_mask(cut_from.wholes[number], row - starts[number])
            each = zip(corner, patches.size, patches.sides[row], strict=True)
            places = [np.arange(at, at + n).clip(0, side - 1) for at, n, side in each]
            box: Any = (..., *np.ix_(*places))
            own &= inner[box]
    for step in recipe.steps:
        mask = step.reshaped(mask)
    return np.ascontiguousarray(mask)


def _row_mask(recipe: Recipe, row: int) -> Array:
    """Return where one row of any view is not padding."""
    if recipe.patches is not None:
        return np.asarray(_mask(recipe, np.array([row]))[0])
    shape = recipe.shape[1:]
    if recipe.unlike:
        shape = recipe.stored.shapes[recipe.rows.chosen[row]]
    real = recipe.windows.real(np.array([row]))[0] if recipe.windows else np.True_
    return np.broadcast_to(real.reshape(real.shape + (1,) * (len(shape) - real.ndim)), shape)


def _hides_padding(recipe: Recipe) -> bool:
    wholes = recipe.cut_from.wholes if recipe.cut_from else ()
    return recipe.stored.padded and (not wholes or any(map(_hides_padding, wholes)))


@dataclass(frozen=True, eq=False)
class _Outside(Step):
    """Writes `value` over what lies outside a patch's row."""

    value: Array

    def apply(self, block: Block) -> None:
        assert isinstance(block.row_map, Patches)
        outside = _spread(~block.row_map.inside(block.rows), block.values.ndim)
        np.copyto(block.values, self.value, where=outside)
        if block.missing is not None:
            block.missing &= ~outside


def _spread(mask: Array, ndim: int) -> Array:
    """Give a mask of the cut axes an axis of 1 for each that is left whole."""
    return mask.reshape(len(mask), *[1] * (ndim - mask.ndim), *mask.shape[1:])


def _lengths(name: str, value: Any, count: int | None) -> tuple[int, ...]:
    if not np.ndim(value) and count:
        return (_one(name, value),) * count
    if np.ndim(value) != 1 or not len(value) or len(value) != (count or len(value)):
        wanted = f"one number, or {count}" if count else "a length for each axis, as in (64, 64)"
        raise TypeError(f"{name}={value!r} does not fit the axes that are cut. Pass {wanted}.")
    return tuple(_one(f"{name}[{axis}]", each) for axis, each in enumerate(value))


def _one(name: str, value: Any) -> int:
    if (length := arguments.integer(name, value, 1)) >= _MOST_LENGTH:
        raise ValueError(f"{name}={length} is too large. Pass a length under 2**40.")
    return length


def _row_shapes(recipe: Recipe, size: tuple[int, ...]) -> tuple[tuple[int, ...], Rows]:
    """Return the stored axes that are left whole, and each row's lengths on the others."""
    if not len(recipe.rows):
        raise ValueError(f"{recipe.name} has no rows, so it has no patches. Choose at least one.")
    shapes = [recipe.shape[1 + len(recipe.rows.lead) :]]
    if recipe.unlike:
        shapes = [recipe.stored.shapes[row] for row in spelled_out(recipe.rows.chosen).tolist()]
    for shape in set(shapes):
        if len(shape) < len(size) or not math.prod(shape):
            raise ValueError(
                f"{recipe.name} has a row of the shape {shape}, from which no patch of "
                f"shape={size} can be cut. Pass a length for each of its last axes, and leave out "
                "empty rows."
            )
    if len(wholes := sorted({shape[: -len(size)] for shape in shapes})) > 1:
        raise ValueError(
            f"The rows of {recipe.name} differ on the axes that shape={size} leaves whole: they "
            f"have {wholes[0]} and {wholes[1]}. Cut those too, or choose rows that agree."
        )
    sides = np.array([shape[-len(size) :] for shape in shapes], np.int64)
    return wholes[0], np.broadcast_to(sides, (len(recipe.rows), len(size)))


def _positions(recipe: Recipe, at: Any, sides: Rows, size: tuple[int, ...], pads: bool) -> Rows:
    listed = np.asarray(at)
    if listed.dtype.kind not in "iu" or listed.shape[1:] != (1 + len(size),):
        raise TypeError(
            f"at has the shape {listed.shape} and the dtype {listed.dtype}. Pass integers in the "
            f"shape (n, {1 + len(size)}): each patch's row, and then its corner."
        )
    far = (listed >= _MOST_LENGTH) | (listed <= -_MOST_LENGTH)
    listed = listed.astype(np.int64)
    if (bad := far.any(1) | (listed[:, 0] < 0) | (listed[:, 0] >= len(sides))).any():
        raise IndexError(
            f"at[{(place := bad.argmax())}] is {listed[place].tolist()}, and {recipe.name} has "
            f"{len(sides)} rows. Start each with a row from 0, and keep corners within 2**40."
        )
    if not pads and (bad := _outside(listed, sides, size)).any():
        row, *corner = listed[place := bad.argmax()].tolist()
        raise ValueError(
            f"at[{place}] puts a patch of shape={size} at {(*corner,)}, which leaves row {row} of "
            f"{recipe.name}, whose lengths are {(*sides[row].tolist(),)}. Move it, or pass "
            "pad_value=."
        )
    return listed


def _outside(listed: Rows, sides: Rows, size: tuple[int, ...]) -> Array:
    return np.asarray(((listed[:, 1:] < 0) | (listed[:, 1:] + size > sides[listed[:, 0]])).any(1))
