"""Indexing a view, as numpy indexes an array, and by the names of columns."""

from __future__ import annotations

import difflib
import operator
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    ascends,
    compact,
    count_below,
    is_all,
    picked,
    pointers_for,
    within,
)
from ndbatch.casting import common_dtype, promoted
from ndbatch.text import a_type
from ndbatch.views.finishing import Block, Step
from ndbatch.views.recipe import Recipe, abridged

_USE = "Use a slice, an integer, a list of integers or of names, a mask or `...`."


def indexed(recipe: Recipe, key: Any) -> tuple[Recipe, bool]:
    """Return the recipe for `view[key]`, and whether an integer chose its one row."""
    spelled_names = isinstance(key, tuple) and key and all(isinstance(k, str) for k in key)
    entries = [
        _entry(each) for each in (key if isinstance(key, tuple) and not spelled_names else [key])
    ]
    _check_like_numpy(entries)
    names = entries.pop() if entries and _is_names(entries[-1]) else None
    if any(map(_is_names, entries)):
        raise IndexError(f"Names choose columns, so they come last in an index, not as in {key!r}.")
    axes = len(recipe.shape) - (names is not None and not recipe.dtype.names)
    if names is not None:
        _column_places(recipe, names)  # Before the count of axes, which says less.
    entries = _for_each_axis(recipe, entries, axes)
    one_row = bool(entries) and isinstance(entries[0], int)
    for axis in reversed(range(len(entries))):
        places = _places(entries[axis], recipe.shape[axis], axis)
        if isinstance(places, int) or not is_all(places, recipe.shape[axis]):
            recipe = on_axis(recipe, axis, places)
    listed = [each.astype(np.int64) for each in entries if isinstance(each, np.ndarray)]
    if any(not (isinstance(each, slice) and each == slice(None)) for each in entries):
        recipe = recipe.then(f"[{', '.join(map(_text, entries))}]", *listed)
    return recipe if names is None else by_name(recipe, names), one_row


def on_axis(recipe: Recipe, axis: int, places: int | RowList) -> Recipe:
    """Return the recipe with only these places on one of its axes. It keeps the axis of rows."""
    if not axis:
        rows = range(places, places + 1) if isinstance(places, int) else places
        edges = recipe.piece_edges
        return replace(
            recipe,
            rows=recipe.rows.choose(rows),
            segments=_follow(recipe.segments, rows),
            piece_edges=count_below(rows, edges) if edges is not None and ascends(rows) else None,
        )
    if (windows := recipe.windows) and axis == 1 and not isinstance(windows.offsets, int):
        windows, patches = (
            replace(windows, offsets=_within(windows.offsets, places)),
            recipe.patches,
        )
        return replace(recipe, rows=windows if patches is None else replace(patches, over=windows))
    if isinstance(places, int) and axis == len(recipe.shape) - 1 and not recipe.dtype.names:
        recipe = _as_column(recipe, places)
    later, kept = axis - 1 - len(recipe.rows.lead), recipe.kept_axes
    if later < len(kept):
        crop = list(recipe.crop)
        crop[kept[later]] = _within(recipe.places[kept[later]], places)
        return replace(
            recipe, crop=tuple(crop), kind="dense" if isinstance(places, int) else recipe.kind
        )
    later, added, names = later - len(kept), list(recipe.added), recipe.added_columns
    if names is not None and later == len(added) - 1:
        names = None if isinstance(places, int) else [names[place] for place in places]
    step = _OnAddedAxis(later - len(added), places)
    added[later : later + 1] = [] if isinstance(places, int) else [len(places)]
    return replace(recipe, steps=(*recipe.steps, step), added=tuple(added), added_columns=names)


def by_name(recipe: Recipe, names: str | list[str]) -> Recipe:
    """Return the recipe for one column, or for several along the last axis."""
    places, text = (
        _column_places(recipe, names),
        repr(names) if isinstance(names, str) else abridged(names),
    )
    if recipe.dtype.names:
        one = _as_column(recipe, places) if isinstance(places, int) else recipe
        recipe = with_fields(one, names)
    elif recipe.stored.tabular and not recipe.steps:
        own = Recipe.of(recipe.stored.of_columns(names))
        if recipe.windows and own.kind != "dense":
            raise TypeError(
                f"Column {text} is {own.kind}, so it has no windows across rows. "
                "Choose it before .windows()."
            )
        own = replace(own, rows=recipe.rows, text=recipe.text, digest=recipe.digest)
        recipe = own.divided_as(recipe)
    else:
        recipe = on_axis(recipe, len(recipe.shape) - 1, places)
    return recipe.then(f"[{text}]", names)


def _as_column(recipe: Recipe, place: int) -> Recipe:
    """Give a recipe the categories of the one column or field that is being chosen of it."""
    coded = recipe.meaning().coded if recipe.stored.outline.meaning.coded else {}
    return replace(recipe, categories=coded.get((recipe.columns or [])[place])) if coded else recipe


@dataclass(frozen=True, eq=False)
class _OnAddedAxis(Step):
    #: Counted from the last, as a negative number.
    axis: int
    places: int | RowList

    def apply(self, block: Block) -> None:
        block.values = self.reshaped(block.values)
        block.missing = None if block.missing is None else self.reshaped(block.missing)

    def reshaped(self, mask: Array) -> Array:
        if isinstance(self.places, int):
            return np.asarray(mask.take(self.places, self.axis))
        return picked(mask, [self.places], mask.ndim + self.axis)


def _entry(given: Any) -> Any:
    """Return one entry of an index as a slice, `...`, an int, an array or names."""
    if given is Ellipsis or isinstance(given, slice | str):
        return str(given) if isinstance(given, str) else given
    if isinstance(given, range) and given and given.step > 0 and given.start >= 0:
        return given  # It may be too long to spell out.
    array = np.asarray(given)
    if array.ndim == 1 and len(array) and all(isinstance(each, str) for each in given):
        return list(map(str, given))
    if array.ndim == 0 and array.dtype.kind in "iu":
        return operator.index(array.item())
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "biu"):
        what = (
            repr(given)
            if array.size < 2
            else f"{a_type(given)} of shape {array.shape} and dtype {array.dtype}"
        )
        remedy = "For a new axis, use .map(lambda x: x[:, None])." if given is None else _USE
        raise IndexError(f"A view cannot be indexed with {what}. {remedy}")
    return array


def _is_names(entry: Any) -> bool:
    return isinstance(entry, str | list)


def _check_like_numpy(entries: list[Any]) -> None:
    lists = [
        place for place, each in enumerate(entries) if isinstance(each, np.ndarray | list | range)
    ]
    if len(lists) > 1:
        raise IndexError(
            "This index has two lists, whose entries numpy would pair. For every combination of "
            "them, index one axis at a time, as in v[rows][:, columns]."
        )
    places = [
        place for place, each in enumerate(entries) if place in lists or isinstance(each, int)
    ]
    apart = lists and places[-1] - places[0] >= len(places)
    if apart and not all(isinstance(each, int) for each in entries[: lists[0]]):
        raise IndexError(
            "This index has a list and an integer that stand apart, so numpy would move the "
            "list's axis to the front. Index one axis at a time, as in v[:, 0][:, :, [1, 2]]."
        )


def _for_each_axis(recipe: Recipe, entries: list[Any], axes: int) -> list[Any]:
    gaps = [place for place, each in enumerate(entries) if each is Ellipsis]
    if len(gaps) > 1:
        raise IndexError("An index can have only one `...`.")
    if (count := len(entries) - len(gaps)) > axes:
        ragged = " Ragged rows can only be chosen whole." * (recipe.kind == "ragged")
        raise IndexError(
            f"An index of {count} axes is too many for {recipe.name}, "
            f"whose shape is {recipe.shape}.{ragged}"
        )
    return (
        entries[: gaps[0]] + [slice(None)] * (axes - count) + entries[gaps[0] + 1 :]
        if gaps
        else entries
    )


def _places(entry: Any, length: int, axis: int) -> int | RowList:
    if isinstance(entry, slice):
        try:
            return range(length)[entry]
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{entry} is not a valid slice. Use integers, and a step other than 0."
            ) from None
    if isinstance(entry, np.ndarray) and entry.dtype.kind == "b":
        if len(entry) != length:
            raise IndexError(
                f"The mask has {len(entry)} entries but axis {axis} has {length}. "
                "Give one for each."
            )
        return compact(np.flatnonzero(entry))
    if not isinstance(entry, int) and not len(entry):
        return range(0)
    ends = (
        [entry]
        if isinstance(entry, int)
        else [entry[-1]]
        if isinstance(entry, range)
        else [int(entry.min()), int(entry.max())]
    )
    for end in ends:
        if not -length <= end < length:
            raise IndexError(
                f"Index {end} is out of range for axis {axis}, whose length is {length}. "
                f"Use numbers from {-length} to {length - 1}."
            )
    if isinstance(entry, np.ndarray):
        return compact(entry.astype(np.int64) % length)
    return entry if isinstance(entry, range) else entry % length


def _within(outer: RowList, places: int | RowList) -> int | RowList:
    return int(outer[places]) if isinstance(places, int) else within(outer, places)


def _follow(segments: Rows | None, rows: RowList) -> Rows | None:
    if segments is None or not ascends(rows):
        return None
    counts = np.diff(count_below(rows, pointers_for(segments)))
    return counts[counts > 0]


def _column_places(recipe: Recipe, names: str | list[str]) -> int | RowList:
    if (columns := recipe.columns) is None:
        raise KeyError(
            f"{recipe.name} has no names for its columns, "
            f"so none is {names!r:.80}. Index it by position."
        )
    counts, wanted = Counter(columns), [names] if isinstance(names, str) else names
    if unknown := [name for name in wanted if name not in counts]:
        texts = {str(name).lower(): name for name in counts}
        near = [
            texts[text] for text in difflib.get_close_matches(unknown[0].lower(), texts, 3, 0.5)
        ]
        others = f", nor {len(unknown) - 1} more of these" * (len(unknown) > 1)
        hint = f"The nearest are {near}." if near else f"Its first are {columns[:8]}."
        raise KeyError(
            f"{recipe.name} has no column {unknown[0]!r}{others}. {hint} .columns lists all."
        )
    for name, times in Counter(wanted).items():
        if counts[name] > 1:
            places = [place for place, each in enumerate(columns) if each == name]
            raise KeyError(
                f"{recipe.name} has {len(places)} columns named {name!r}, at {places[:8]}. "
                "Choose by position."
            )
        if times > 1:
            raise KeyError(
                f"The column {name!r} is named {times} times in the index. Name it once."
            )
    place_of = {name: place for place, name in enumerate(columns)}
    return (
        place_of[names]
        if isinstance(names, str)
        else compact(np.array([place_of[n] for n in names]))
    )


def _text(entry: Any) -> str:
    if isinstance(entry, slice):
        ends = [
            "" if end is None else str(int(end)) for end in (entry.start, entry.stop, entry.step)
        ]
        return ":".join(ends if ends[2] else ends[:2])
    if isinstance(entry, np.ndarray):
        return f"<mask of {len(entry)}>" if entry.dtype.kind == "b" else abridged(entry)
    return repr(entry)


# --------------------------------------------------------------------------------------------------
# Fields of a compound, by name.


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
    step = _Fields(fields, dtype if stacked else None, (*shapes.pop(), *[len(fields)] * stacked))
    steps, added, columns = (*recipe.steps, step), recipe.added + step.added, [*fields] * stacked
    return replace(recipe, steps=steps, dtype=dtype, added=added, added_columns=columns or None)


@dataclass(frozen=True, eq=False)
class _Fields(Step):
    fields: tuple[str, ...] = ()
    #: What they are stacked as, or `None` for one field without a new axis.
    dtype: DType | None = None
    added: tuple[int, ...] = ()

    def reshaped(self, mask: Array) -> Array:
        ones = [1] * len(self.added)
        return np.broadcast_to(mask.reshape(*mask.shape, *ones), mask.shape + self.added)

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
