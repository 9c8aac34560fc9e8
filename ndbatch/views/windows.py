"""`View.windows`, and the mask of their padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, Rows, at, pointers_for, spelled_out
from ndbatch.machine import require_memory
from ndbatch.views.conversions import held
from ndbatch.views.derived import as_dense, as_stored, worked_out
from ndbatch.views.finishing import Block, Step
from ndbatch.views.recipe import Recipe, abridged
from ndbatch.views.row_maps import LONG_WINDOW, Episodes, Patches, Windows

# What an episode's numbers take while its windows are counted.
_EPISODE_BYTES = 64


def windowed(
    recipe: Recipe, length: Any, stride: Any, episodes: Any, pad: Any, pad_value: Any
) -> Recipe:
    """Return the recipe for the windows of each episode."""
    length, stride = arguments.integer("length", length, 1), arguments.integer("stride", stride, 1)
    if not isinstance(pad, tuple | list) or len(pad) != 2:
        raise TypeError(
            f"pad={pad!r} is not a pair. Pass the steps to add before and after, as in (1, 0)."
        )
    pad = arguments.integer("pad[0]", pad[0], 0), arguments.integer("pad[1]", pad[1], 0)
    if recipe.kind == "sparse":
        raise TypeError(
            f"{recipe.name} is sparse, and windows of it would have three axes. Take windows of "
            "one column, or of its .read().toarray()."
        )
    by_row = isinstance(episodes, str) and episodes == "rows"
    recipe = recipe if by_row else as_dense(recipe)
    if (
        recipe.windows
        or recipe.patches is not None
        or (by_row and recipe.kind == "dense" and not recipe.kept_axes and recipe.added)
    ):
        # Its steps are no stored rows, so its own rows are treated as stored.
        recipe = as_stored(recipe)
    found = _each_row(recipe) if by_row else _across_rows(recipe, episodes)
    if length > LONG_WINDOW and not by_row and not found.unbroken and found.ascends:
        recipe = as_stored(recipe)  # Then each window is one run of rows.
        found = _across_rows(recipe, episodes)
    if max(length, stride, *pad) >= 2**40:
        raise ValueError(
            f"length={length}, stride={stride} and pad={pad} must each be under 2**40."
        )
    windows = Windows.over(found, length, stride, pad)
    if not len(windows):
        longest = found.lengths.max(initial=0)
        remedy = "Lower length, or raise pad." if longest else "Pass at least one step."
        raise ValueError(
            f"length={length} gives no window, since the longest episode of {recipe.name} has "
            f"{longest} steps and pad={pad}. {remedy}"
        )
    given = {
        "stride": stride != 1 and stride,
        "pad": any(pad) and pad,
        "episodes": by_row and "rows",
    }
    words = [str(length), *(f"{name}={value!r}" for name, value in given.items() if value)]
    words += [f"episodes={abridged(found.lengths)}"] * (not by_row and len(found.lengths) > 1)
    words += [f"pad_value={pad_value!r}"] * (pad_value is not None)
    step = None if pad_value is None else Pad(padding_of(recipe, pad_value))
    crop = list(recipe.crop)
    if (axis := found.time_axis) is not None:
        crop[axis] = range(recipe.stored.outline.shape[1 + axis])
    return recipe.then(
        f".windows({', '.join(words)})",
        found.lengths,
        step=step if any(pad) else None,
        rows=windows,
        crop=tuple(crop),
        kind="dense",
        segments=np.diff(windows.firsts),
        piece_edges=_piece_edges(recipe, windows),
    )


def mask_of(recipe: Recipe) -> Recipe:
    """Return the recipe for where the windows of `recipe` are not padding."""
    assert recipe.windows is not None
    shape = (len(recipe.rows), *recipe.rows.lead)
    return worked_out(recipe, "mask", shape, np.dtype(bool), recipe.windows.real)


def _piece_edges(recipe: Recipe, windows: Windows) -> Rows | None:
    """A window belongs to the piece of its first step that is not padding."""
    if (edges := recipe.piece_edges) is None or windows.episodes.time_axis is not None:
        return None if edges is None else at(windows.firsts, edges)
    starts = pointers_for(windows.episodes.lengths)
    episodes = (starts.searchsorted(edges, "right") - 1).clip(0, len(starts) - 2)
    steps = edges - starts[episodes]
    before = -(-(steps + windows.pad[0]) // windows.stride) * (steps > 0)
    ends = windows.firsts[episodes + 1]
    inside: Rows = np.minimum(windows.firsts[episodes] + before, ends)
    return np.where(edges < starts[-1], inside, ends)


def _across_rows(recipe: Recipe, episodes: Any) -> Episodes:
    count, segments = len(recipe.rows), recipe.segments
    if recipe.kind == "ragged":
        raise TypeError(
            f"{recipe.name} has rows of different lengths, so only each row can be an episode. "
            "Pass episodes='rows'."
        )
    if episodes is None and count and (segments is None or len(segments) != 1):
        whole = "episodes=[len(v)] for windows that run across"
        if segments is None:
            raise ValueError(
                f"The rows of {recipe.name} are not in their stored order, so its episodes are not "
                f"known. Pass their lengths as episodes=, or {whole} all its rows."
            )
        raise ValueError(
            f"{recipe.name} is joined from {len(segments)} segments. Pass episodes=v.segments to "
            f"keep each window inside one, or {whole} them."
        )
    lengths = np.asarray([count] if episodes is None else episodes)
    if lengths.ndim != 1 or (
        lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)
    ):
        raise (ValueError if isinstance(episodes, str) or lengths.dtype.kind == "i" else TypeError)(
            f"episodes={episodes!r:.80} is not a list of lengths. Pass whole numbers from 0 up, "
            "such as v.segments, or 'rows'."
        )
    if (total := sum(lengths.tolist())) != count:
        ends = " For the ends of episodes, pass np.diff(ends, prepend=0)." * (count in lengths[-1:])
        raise ValueError(
            f"episodes adds up to {total}, but {recipe.name} has {count} rows. "
            f"Pass the length of each episode, in order.{ends}"
        )
    return Episodes.of_rows(
        recipe.stored.outline.shape[0], recipe.rows.chosen, lengths.astype(np.int64)
    )


def _each_row(recipe: Recipe) -> Episodes:
    what = f"The index of the {len(recipe.rows):,} episodes of {recipe.name}"
    require_memory(what, _EPISODE_BYTES * len(recipe.rows), "Choose some of its rows first.")
    rows, shape = spelled_out(recipe.rows.chosen), recipe.stored.outline.shape
    if recipe.kind == "ragged":
        pointers = recipe.stored.pointers()
        lengths = at(pointers, rows + 1) - (origins := at(pointers, rows))
        return Episodes(int(pointers[-1]), lengths, range(lengths.max(initial=0)), origins, None, 0)
    if not recipe.kept_axes:
        raise ValueError(
            f"episodes='rows' takes axis 1 as time, and {recipe.name} has shape {recipe.shape}. "
            "For windows along the rows, leave episodes out."
        )
    axis = recipe.kept_axes[0]
    line, steps = recipe.places[axis], shape[1 + axis]
    return Episodes(shape[0] * steps, np.full(len(rows), len(line)), line, rows * steps, None, axis)


def padding_of(recipe: Recipe, value: Any) -> Array:
    """Return the user's `pad_value` in the recipe's dtype."""
    padding = held("pad_value", value, recipe.dtype)
    categories = recipe.categories
    if categories and not categories.numbered and value not in range(-1, len(categories.names)):
        raise ValueError(
            f"pad_value={value!r} is no code of {recipe.name}. Pass -1, which is a missing value."
        )
    return padding


@dataclass(frozen=True, eq=False)
class Pad(Step):
    """Writes `value` over the padding."""

    value: Array

    def apply(self, block: Block) -> None:
        assert isinstance(block.row_map, Windows | Patches)
        padding = ~block.row_map.real(block.rows)
        block.values[padding] = self.value
        if block.missing is not None:
            block.missing[padding] = False
