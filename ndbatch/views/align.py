"""Matching the columns of pieces that are joined, by their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import RowList, compact
from ndbatch.sources.meaning import Columns, to_float32

JOINS = ("inner", "outer", "position")

#: A name or an id, and which occurrence of it this is.
_Key = tuple[Any, int]


class Alignment(NamedTuple):
    """The joined columns."""

    columns: Columns | None
    #: For each piece, its own place for each joined column, or -1. `None` is joining by position.
    places: list[RowList] | None = None


def align(
    titles: Sequence[str], columns: Sequence[Columns | None], join: str | None, sparse: bool
) -> Alignment:
    """Return how pieces with these `columns` are joined, or raise."""
    # Equal lists are often one object, and there may be thousands.
    first, distinct = columns[0], {id(each): each for each in columns if each}
    every = all(columns)
    if join == "position" or (every and all(each == first for each in distinct.values())):
        return Alignment(first)
    by_id = all(each.ids for each in distinct.values())
    rounded = all(each.rounded for each in distinct.values())
    places_in = {
        n: _places(each.ids or () if by_id else each.names, rounded) for n, each in distinct.items()
    }
    keys = list(places_in.get(id(first), ()))
    if not every or any(own.keys() != places_in[id(first)].keys() for own in places_in.values()):
        nameless = [each is None or each.default for each in columns]
        if all(nameless):
            return Alignment(None)
        if any(nameless):
            raise ValueError(
                f"{titles[nameless.index(False)]} has names for its columns, and "
                f"{titles[nameless.index(True)]} has none. If they are the same columns in the "
                "same order, pass join='position'."
            )
        own = places_in[id(first)]
        other = next(
            n for n, each in enumerate(columns) if places_in[id(each)].keys() != own.keys()
        )
        differ = _difference(titles[0], own, titles[other], places_in[id(columns[other])])
        keys = _joined_keys(list(places_in.values()), join, sparse, differ)
    name_of = {
        key: distinct[n].names[place]
        for n in reversed(distinct)
        for key, place in places_in[n].items()
    }
    ids = tuple(key for key, _ in keys) if by_id else None
    joined = Columns(
        tuple(name_of[key] for key in keys), ids, bool(first and first.default), rounded
    )
    found = {n: np.array([own.get(key, -1) for key in keys]) for n, own in places_in.items()}
    places = {n: each if (each < 0).any() else compact(each) for n, each in found.items()}
    return Alignment(joined, [places[id(each)] for each in columns])


def _places(names: Sequence[Any], rounded: bool) -> dict[_Key, int]:
    seen: Counter[Any] = Counter()
    places = {}
    for place, name in enumerate(names):
        key = to_float32(name) if rounded else name
        places[key, seen[key]] = place
        seen[key] += 1
    return places


def _difference(title: str, own: dict[_Key, int], other_title: str, other: dict[_Key, int]) -> str:
    example = next(key for key in (*own, *other) if key not in own or key not in other)
    return (
        f"{title} and {other_title} have different columns: {len(own)} and {len(other)}, of which "
        f"{len(own.keys() & other.keys())} are shared and {example[0]!r} is not."
    )


def _joined_keys(
    pieces: list[dict[_Key, int]], join: str | None, sparse: bool, differ: str
) -> list[_Key]:
    if join is None:
        raise ValueError(
            f"{differ} Pass join='inner' for the shared columns, join='outer' for all (if sparse), "
            "or for equal widths join='position' to ignore the names."
        )
    if join == "outer" and not sparse:
        raise ValueError(
            f"{differ} join='outer' would make up zeros, so it is for sparse matrices only. "
            "Pass join='inner' for the shared columns."
        )
    if join == "outer":
        return list(dict.fromkeys(key for each in pieces for key in each))
    if not (keys := [key for key in pieces[0] if all(key in each for each in pieces)]):
        raise ValueError(
            f"{differ} No column is in every piece, so join='inner' leaves none. If they are the "
            "same columns under other names, pass join='position'."
        )
    return keys
