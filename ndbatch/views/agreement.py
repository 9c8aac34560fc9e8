"""What pieces must agree on to be joined: their axes, their units, and any packing that stays.

A piece that does not state a part agrees with any other. `join="position"` asks for no agreement.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ndbatch.sources.meaning import Axis, Columns, Meaning, Units
from ndbatch.sources.packing import Packing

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
