"""Matching the columns of pieces that are joined, by their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import RowList, compact

JOINS = ("inner", "outer", "position")

#: A name, and which occurrence of it this is.
_Key = tuple[Any, int]


class Alignment(NamedTuple):
    """The joined columns."""

    columns: list[Any] | None
    #: For each piece, its own place for each joined column, or -1. `None` is joining by position.
    places: list[RowList] | None = None
    warning: str = ""


def align(
    titles: Sequence[str], names: Sequence[list[Any] | None], join: str | None, sparse: bool
) -> Alignment:
    """Return how pieces with these `names` for their columns are joined, or raise."""
    first, named = names[0], [each for each in names if each is not None]
    if named and len(named) < len(names) and join in ("inner", "outer"):
        raise ValueError(
            f"join={join!r} goes by the names of columns, and {titles[names.index(None)]} has "
            "none. Choose the same columns of each yourself, and leave join out."
        )
    if not named or join == "position" or all(each == named[0] for each in named):
        return Alignment(first)
    if first is None or len(named) < len(names):
        raise ValueError(
            f"{titles[names.index(None)]} has no names for its columns, and the other pieces "
            "disagree on theirs. concat() those by name first, and then this one to them in the "
            "order of their .columns, or pass join='position' to ignore the names."
        )
    # Equal lists are often one object, and there may be thousands.
    places_in = {id(each): _places(each) for each in {id(each): each for each in named}.values()}
    distinct, keys = list(places_in.values()), list(places_in[id(first)])
    if any(each.keys() != distinct[0].keys() for each in distinct):
        other = next(n for n, each in enumerate(named) if places_in[id(each)].keys() != set(keys))
        differ = _difference(titles[0], distinct[0], titles[other], places_in[id(named[other])])
        if join is None:
            return _by_position(first, distinct, differ)
        keys = _joined_keys(distinct, join, sparse, differ)
    found = {n: np.array([own.get(key, -1) for key in keys]) for n, own in places_in.items()}
    places = {n: each if (each < 0).any() else compact(each) for n, each in found.items()}
    return Alignment([name for name, _ in keys], [places[id(each)] for each in named])


def _places(names: list[Any]) -> dict[_Key, int]:
    seen: Counter[Any] = Counter()
    places = {}
    for place, name in enumerate(names):
        places[name, seen[name]] = place
        seen[name] += 1
    return places


def _difference(title: str, own: dict[_Key, int], other_title: str, other: dict[_Key, int]) -> str:
    example = next(key for key in (*own, *other) if key not in own or key not in other)
    return (
        f"{title} and {other_title} have different columns: {len(own)} and {len(other)}, of which "
        f"{len(own.keys() & other.keys())} are shared and {example[0]!r} is not."
    )


def _by_position(first: list[Any], pieces: list[dict[_Key, int]], differ: str) -> Alignment:
    known: dict[_Key, int] = {}
    in_place = all(known.setdefault(key, at) == at for each in pieces for key, at in each.items())
    remedy = "Pass join='inner' for the shared columns, join='outer' for all (if sparse), or"
    if not in_place or any(len(each) != len(first) for each in pieces):
        raise ValueError(f"{differ} {remedy} for equal widths join='position' to ignore the names.")
    return Alignment(
        first, None, f"{differ} They are joined by position. {remedy} join='position'."
    )


def _joined_keys(pieces: list[dict[_Key, int]], join: str, sparse: bool, differ: str) -> list[_Key]:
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
