"""The `groups` argument with its `weights`: from codes, segments or pieces to the plan's groups."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, Rows, count_below, index_dtype, pointers_for, run_edges
from ndbatch.foreign import is_from
from ndbatch.plan import Groups, Selection, checked_weights
from ndbatch.views.index import on_axis
from ndbatch.views.lazy_array import View, as_recipe
from ndbatch.views.open import read, require_fixed_codes

_CODES = "Pass a code from 0 up for each row, as view(labels).encode() gives."
_is_series, _is_numbering = is_from({"pandas"}, {"Series"}), is_from({"pandas"}, {"RangeIndex"})


class _Found(NamedTuple):
    """The codes that the iterated rows have, ascending, and the places of those rows."""

    codes: Rows
    firsts: Rows
    sizes: Rows
    members: Array | None = None


def epoch_size_of(
    epoch_size: Any, groups: Any, shuffle: bool | str, others: dict[str, bool]
) -> Any:
    """Return `epoch_size`, checked. Neither it nor `groups` goes with any of the `others`."""
    others = {**others, "shuffle='chunks'": shuffle == "chunks"}
    for name, value in (("epoch_size", epoch_size), ("groups", groups)):
        for other, given in others.items():
            arguments.exclusive({name: value is not None, other: given})
    if groups is not None and not shuffle:
        raise ValueError(
            "groups are mixed in a random order, and shuffle=False. Pass shuffle=True."
        )
    return None if epoch_size is None else arguments.integer("epoch_size", epoch_size, 1)


def groups_of(groups: Any, weights: Any, first: Any, selection: Selection, rows: int) -> Groups:
    """Return the groups among the selected ones of `rows` rows. `first` is the first input."""
    names: dict[int, Any] | None = None
    count: int | None
    if isinstance(groups, str):
        edges = _edges(arguments.choice("groups", groups, ("segments", "pieces")), first, rows)
        found, count = _between(edges, selection), len(edges) - 1
    else:
        recipe = as_recipe(groups, title="groups")
        require_fixed_codes("groups", categories := recipe.categories)
        if recipe.kind != "dense" or recipe.shape != (rows,):
            raise ValueError(
                f"groups is {recipe.outline}, and the inputs have {rows} rows. Pass one code for "
                "each of those, whether or not it is iterated."
            )
        found = _by_code(_codes(read(on_axis(recipe, 0, selection.rows)), selection))
        names, count = (categories.name_of(), len(categories.names)) if categories else (None, None)
    own = np.ones(len(found.codes))
    if weights is not None:
        own = _weights(weights, found.codes, count or None, names)
    served = own > 0
    return Groups(found.firsts[served], found.sizes[served], own[served], found.members)


def _edges(kind: str, first: Any, rows: int) -> Rows:
    """Return the rows before each segment or piece of the first input, and before its end."""
    recipe = as_recipe(first) if isinstance(first, View) else None
    if kind == "segments" and recipe is None:
        return np.array([0, rows])
    if recipe and kind == "segments" and recipe.segments is not None:
        return pointers_for(recipe.segments)
    if recipe and kind == "pieces" and recipe.piece_edges is not None:
        return recipe.piece_edges
    cause = "is no concat(), or " * (kind == "pieces")
    raise ValueError(
        f"groups={kind!r} cannot be found: the first input {cause}has its rows in another order "
        "than they were joined in. Choose rows with rows=, or pass a code for each row as groups."
    )


def _between(edges: Rows, selection: Selection) -> _Found:
    if not isinstance(rows := selection.rows, range):
        return _by_code(edges.searchsorted(rows, "right") - 1)
    below = count_below(rows if rows.step > 0 else rows[::-1], edges)
    firsts, sizes = below[:-1] if rows.step > 0 else len(rows) - below[1:], np.diff(below)
    codes = np.flatnonzero(sizes)
    return _Found(codes, firsts[codes], sizes[codes])


def _codes(values: Array, selection: Selection) -> Rows:
    if values.dtype.kind not in "biuf":
        raise TypeError(f"groups has the dtype {values.dtype}. {_CODES}")
    usable = (values >= 0) & (values.astype(np.float64) < 2**53)
    usable &= values == np.floor(values) if values.dtype.kind == "f" else True
    if not usable.all():
        place = usable.argmin(0, keepdims=True)
        raise ValueError(
            f"Row {selection.at(place)[0]} has no group: its code in groups is {values[place][0]}. "
            f"Leave such rows out with rows=. {_CODES}"
        )
    return values.astype(np.int64)


def _by_code(codes: Rows) -> _Found:
    members = None
    if (codes[1:] < codes[:-1]).any():  # numpy sorts types of up to 16 bits by radix.
        members = codes.astype(np.min_scalar_type(codes.max())).argsort(kind="stable")
        codes, members = codes[members], members.astype(index_dtype(len(codes)))
    edges = run_edges(codes)
    return _Found(codes[edges[:-1]], edges[:-1], np.diff(edges), members)


def _weights(given: Any, codes: Rows, count: int | None, names: dict[int, Any] | None) -> Array:
    """Return the weight of each of `codes`. There are `count` groups, if that is known."""
    if _is_series(given) and not (names and _is_numbering(given.index)):
        given = dict(given.items())  # As value_counts() gives, which is sorted by count.
    if isinstance(given, Mapping):
        listed, values = _codes_named(list(given), names), checked_weights(list(given.values()))
        if values.ndim != 1:
            raise ValueError("weights has several numbers for a group. Pass one for each.")
        if count and not names and listed.max(initial=0) >= count:
            raise ValueError(
                f"weights has the key {listed.max()}, and there are {count} groups. They are "
                "numbered anew if a view leaves a segment out, so choose the rows with rows=."
            )
    else:
        values, least = checked_weights(given), max(count or 0, int(codes[-1]) + 1)
        if values.ndim != 1 or len(values) < least or (count and len(values) > least):
            raise ValueError(
                f"weights has shape {values.shape}, and there are {least} groups. With groups, "
                "pass one number for each of them, in the order of their codes, or a dict."
            )
        listed = np.arange(len(values))

    def named(code: Any) -> str:
        return repr((names or {}).get(int(code), int(code)))

    if len(unweighted := np.setdiff1d(codes, listed)):
        raise ValueError(
            f"weights has no number for the group {named(unweighted[0])}. Give every group one, "
            "and 0 to leave it out."
        )
    if len(empty := np.setdiff1d(listed[values > 0], codes)):
        raise ValueError(
            f"The group {named(empty[0])} has a weight above 0, and none of the iterated rows. "
            "Give it the weight 0. With groups, weights has one number for each group."
        )
    order = listed.argsort()
    weights: Array = values[order[listed[order].searchsorted(codes)]]
    return weights


def _codes_named(keys: list[Any], names: dict[int, Any] | None) -> Rows:
    code_of = {name: code for code, name in (names or {}).items()}
    for key in keys:
        whole = isinstance(key, int | np.integer | np.bool_) and 0 <= int(key) < 2**53
        if key not in code_of if names else not whole:
            known = reprlib.repr([*code_of]) if names else "numbered from 0"
            raise ValueError(f"weights has the key {key!r}. Name a group: they are {known}.")
    return np.array([code_of[key] if names else key for key in keys], np.int64)
