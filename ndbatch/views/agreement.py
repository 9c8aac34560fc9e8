"""What pieces must agree on to be joined: their columns, categories, axes and units."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ndbatch.arrays import RowList, compact
from ndbatch.lazy import cached_property
from ndbatch.sources.meaning import Axis, Categories, Columns, Meaning, Units, to_float32
from ndbatch.sources.narrow import Recoding
from ndbatch.sources.packing import Packing

# --------------------------------------------------------------------------------------------------
# Matching the columns of pieces that are joined, by their names.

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


# --------------------------------------------------------------------------------------------------
# One list of categories for pieces that are joined.


@dataclass(frozen=True, eq=False)
class Renumbering:
    """The categories of each piece, and those of the join."""

    each: Sequence[Categories | None]
    categories: Categories
    #: Whether the lists differ, so that every piece gets new codes.
    needed: bool

    @classmethod
    def of(
        cls, titles: Sequence[str], each: Sequence[Categories | None], by_position: bool
    ) -> Renumbering | None:
        """Return it for pieces of which any has categories. The others hold plain numbers."""
        if not (named := [categories for categories in each if categories]):
            return None
        joined = replace(
            named[0],
            numbered=all(categories.numbered for categories in named),
            arbitrary=any(categories.arbitrary for categories in named),
        )
        if all(categories == joined for categories in named):
            return cls(each, joined, False)
        if len(named) < len(each) and not by_position:
            other = next(n for n, categories in enumerate(each) if categories not in (None, joined))
            raise ValueError(
                f"{titles[each.index(joined)]} and {titles[other]} give their categories different "
                f"codes, so it is unclear what the numbers of {titles[each.index(None)]} stand "
                "for. concat() those two first, and then this one if it has their codes."
            )
        names = dict.fromkeys(name for each in named for name in each.name_of().values())
        return cls(each, replace(joined, names=list(names), unlisted=()), True)

    def of_piece(self, title: str, place: int, gaps: Sequence[int] = ()) -> Recoding | None:
        """Return what gives one piece the joined codes, unless it has those. `gaps` become -1."""
        if not self.needed or (own := self.each[place]) is None:
            return None
        codes = {code: self._code_of[name] for code, name in own.name_of().items()}
        return Recoding.of(title, dict.fromkeys([-1, *gaps], -1) | codes, np.dtype(np.int64))

    @cached_property
    def _code_of(self) -> dict[Any, int]:
        return {name: code for code, name in enumerate(self.categories.names)}


# --------------------------------------------------------------------------------------------------
# What pieces must agree on to be joined: their axes, their units, and any packing that stays.
#
# A piece that does not state a part agrees with any other. `join="position"` asks for no agreement.

_Part = TypeVar("_Part")

_CONVERT = "Convert one with xarray first"
_DECODE = "Let xarray decode the times first, as in xarray.open_dataset(path)[name]"


@dataclass(frozen=True)
class Agreement:
    """Each method returns what the pieces with these `meanings` agree on, or raises."""

    titles: Sequence[str]
    meanings: Sequence[Meaning]
    by_position: bool

    def units(self) -> Units:
        """Return the units and the calendar."""
        return self._units("", [meaning.units for meaning in self.meanings])

    def packing(self) -> Packing | None:
        """Return the packing. Pieces that are unpacked all have the same, which is none."""
        stated = [
            m.packing if m.packing and not m.packing.ranges_alone else None for m in self.meanings
        ]
        return self._agreed("packing", stated, "Leave out unpack=False", show=str)

    def nested(self) -> frozenset[Any]:
        """Return the categories inside Python objects."""
        stated = [meaning.nested or None for meaning in self.meanings]
        what, remedy = "the class names inside their values", "Flatten those into columns first"
        return self._agreed(what, stated, remedy, show=lambda x: str(sorted(x))) or frozenset()

    def axes(self, columns: Columns | None) -> tuple[Axis, ...]:
        """Return the later axes. The last one's coordinates may have been matched as `columns`."""
        count = max(len(meaning.axes) for meaning in self.meanings)
        every = [meaning.axes or (Axis(),) * count for meaning in self.meanings]
        return tuple(self._axes([*zip(*every, strict=True)], columns))

    def _axes(self, axes: list[tuple[Axis, ...]], columns: Columns | None) -> Iterator[Axis]:
        remedy = "Give them the same axes with xarray first"
        names = [
            self._agreed(f"the name of axis {n}", [axis.name for axis in each], remedy)
            for n, each in enumerate(axes, 1)
        ]
        for place, (name, each) in enumerate(zip(names, axes, strict=True), 1):
            what = f"the coordinates of axis {place if name is None else repr(name)}"
            units = self._units(f" of {what}", [axis.units for axis in each])
            listed = [axis.coordinates for axis in each]
            if place == len(axes) and columns and not columns.default and any(listed):
                yield Axis(name, columns.names, units)
            else:
                yield Axis(name, self._agreed(what, listed, remedy, same_places, _abridged), units)

    def _units(self, of: str, each: list[Units]) -> Units:
        remedy = _DECODE if any(units.of_time for units in each) else _CONVERT
        return Units(
            self._agreed(f"the units{of}", [units.unit for units in each], remedy),
            self._agreed(f"the calendar{of}", [units.calendar for units in each], _DECODE),
        )

    def _agreed(
        self,
        what: str,
        parts: Sequence[_Part | None],
        remedy: str,
        same: Callable[[Any, Any], bool] = operator.eq,
        show: Callable[[Any], str] = repr,
    ) -> _Part | None:
        stated = [(place, part) for place, part in enumerate(parts) if part is not None]
        for place, part in () if self.by_position else stated[1:]:
            if part is not (first := stated[0][1]) and not same(first, part):
                raise ValueError(
                    f"Cannot join {self.titles[place]} to {self.titles[stated[0][0]]}, since they "
                    f"differ in {what}: {show(part):.200} and {show(first):.200}. {remedy}, or "
                    "pass join='position' to join them as they are."
                )
        return stated[0][1] if stated else None


def same_places(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Say whether two lists of coordinates are equal, floats to float32's precision."""
    if one == other or len(one) != len(other):
        return one == other
    kinds = set(map(type, [*one, *other]))
    if float not in kinds or not kinds <= {int, float}:
        return False
    # A coordinate that should be 0 is often a little off.
    slack = 1e-12 * np.nan_to_num(np.abs(one), posinf=0).max()
    return bool(np.allclose(one, other, 2 * np.finfo(np.float32).eps, slack, equal_nan=True))


def _abridged(values: Sequence[Any]) -> str:
    shown = values if len(values) <= 6 else [*values[:3], ..., *values[-2:]]
    return f"[{', '.join('...' if each is ... else repr(each) for each in shown)}]"
