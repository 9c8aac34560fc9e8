"""Values that are stored as other numbers, by the CF conventions that netCDF files follow.

A `Packing` is what a variable's attributes say. What `unpack=` makes of those is a `Rule`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType
from ndbatch.text import flat

SCALING = ("scale_factor", "add_offset")
_MARKERS = ("_FillValue", "missing_value")
_RANGES = ("valid_range", "valid_min", "valid_max")
ATTRIBUTES = (*SCALING, *_MARKERS, "_Unsigned", *_RANGES)
# How many numbers each attribute has, where that is fixed.
_COUNTS = {**dict.fromkeys((*SCALING, *_RANGES), 1), "valid_range": 2}
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}

#: Where the attributes were found, which says how far they are believed:
#:
#: - "netcdf": in a netCDF file. They mean what they do to netCDF4.
#: - "xarray": in a zarr store that xarray wrote. They mean what they do to xarray.
#: - "other": in any other file, where the same names may mean something else.
#: - "masked": on integers that netCDF4 reads. Whatever it masks is a gap.
#: - "stored": on an array whose library was told not to apply them, or never does.
#: - "unmasked": the same, where that array is in a netCDF file.
#: - "decoded": on an array whose library has applied them.
Convention = Literal["netcdf", "xarray", "other", "masked", "stored", "unmasked", "decoded"]
_WITH_DEFAULT_FILL = ("netcdf", "masked", "unmasked")


def default_fill(dtype: DType) -> Any:
    """Return what netCDF gives for a value that was never written, if a variable names none."""
    return _DEFAULT_FILLS.get(dtype.str[1:])


@dataclass(frozen=True)
class Rule:
    """How the stored values of one variable become real ones."""

    stored: DType
    #: What the stored bits are read as. netCDF 3 had to store unsigned integers as signed ones.
    numbers: DType
    dtype: DType
    #: Each is a numpy scalar, whose type sets the precision of its step.
    scale: Any = None
    offset: Any = None
    #: The stored values that stand for a gap. NaN needs no entry.
    markers: tuple[Any, ...] = ()
    #: The stored values beyond which any other is a gap.
    low: Any = None
    high: Any = None

    @classmethod
    def keeping(cls, dtype: DType) -> Rule:
        """Return the rule that changes nothing."""
        return cls(dtype, dtype, dtype)

    @property
    def marks_gaps(self) -> bool:
        """Whether any stored value stands for a gap."""
        return bool(self.markers) or self.low is not None or self.high is not None

    def apply(self, values: Array) -> tuple[Array, Array | None]:
        """Return the real values, for which it may use up `values`, and any gaps in integers."""
        values = values.astype(self.stored, copy=False)
        numbers, gaps = values.view(self.numbers), None
        tests = [(np.equal, marker) for marker in self.markers]
        for test, stored in [*tests, (np.less, self.low), (np.greater, self.high)]:
            if stored is not None:
                found = test(numbers, np.array(stored, self.stored).view(self.numbers))
                gaps = found if gaps is None else np.logical_or(gaps, found, out=gaps)
        gaps = gaps if gaps is not None and gaps.any() else None
        if self.dtype.kind != "f":
            return numbers, gaps
        first = self.dtype if self.scale is None else _floats(self.numbers, self.scale)
        real = numbers.astype(first, copy=False)
        if gaps is not None:  # Before the scale, which a marker may overflow.
            np.copyto(real, np.nan, where=gaps)
        if self.scale is not None:
            real *= self.scale
        real = real.astype(self.dtype, copy=False)
        if self.offset is not None:
            real += self.offset
        return real, None


class Unwritten(NamedTuple):
    """The steps of a netCDF variable that were never written."""

    #: Where each run of rows that has some starts and stops, in order.
    edges: tuple[int, ...] = ()
    #: What such a step is read as. In any other row that may be a value.
    values: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Packing:
    """One variable's attributes. Two are equal if their stored numbers mean the same."""

    convention: Convention = field(compare=False)
    #: Each attribute that it has, with its value as text.
    stated: Mapping[str, str] = field(compare=False)
    #: The rule that applies all of them, and gives floats.
    rule: Rule = field(compare=False)
    #: What `rule` does, apart from its dtypes.
    effect: tuple[Any, ...] = ()
    #: An attribute that cannot be applied, in words. If it is decoded, one that was not applied.
    fault: str = field(default="", compare=False)
    unwritten: Unwritten = field(default=Unwritten(), compare=False)

    @classmethod
    def of(
        cls, attributes: Mapping[str, Any], stored: DType, convention: Convention
    ) -> Packing | None:
        """Return the packing of a variable with these attributes, if it has any."""
        found = {name: flat(attributes[name]) for name in ATTRIBUTES if name in attributes}
        if stored.kind not in "iuf" or not (found or convention in _WITH_DEFAULT_FILL):
            return None
        stated = {name: f"{', '.join(map(str, each[:4])):.60}" for name, each in found.items()}
        signed = {"true": "u", "false": "i"}.get(_word(found.pop("_Unsigned", None)))
        numbers = stored
        if stored.kind in "iu" and (signed == "u" or (signed and convention == "xarray")):
            numbers = np.dtype(f"{stored.str[0]}{signed}{stored.itemsize}")
        for name, each in found.items():
            sound = each.dtype.kind in "iuf" and len(each) == _COUNTS.get(name, len(each))
            if not sound or (name in SCALING and not np.isfinite(each[0])):
                fault = f"{name}={each[:4].tolist()!r:.80}"
                return cls(convention, stated, Rule.keeping(stored), (fault,), fault)
        rule = _rule(found, stored, numbers)
        scale, offset = (None if n is None else n.item() for n in (rule.scale, rule.offset))
        effect = scale, offset, rule.markers, rule.low, rule.high, numbers != stored
        return cls(convention, stated, rule, effect if any(map(_is_set, effect)) else ())

    def __str__(self) -> str:
        if self.convention == "decoded":  # In a join, each piece has had values of its own.
            return f"unpacked by {' and '.join(self.stated)}"
        return "; ".join(f"{name}={text}" for name, text in self.stated.items())

    @property
    def scaled(self) -> bool:
        """Whether it has a scale or an offset."""
        return any(name in self.stated for name in SCALING)

    @property
    def ranges_alone(self) -> bool:
        """Whether it states nothing but a valid range, which changes no number's meaning."""
        return set(self.stated) <= set(_RANGES)

    def decoded(self, unapplied: Iterable[str] = ()) -> Packing:
        """Return the packing of the real values, in which some attributes' gaps may be unmarked."""
        return Packing("decoded", self.stated, self.rule, fault=" and ".join(unapplied))

    def rules(self, title: str, rows: int, unpack: bool | None) -> list[tuple[int, Rule]] | None:
        """Return the length and the rule of each run of rows, or None to leave the values."""
        if self.convention == "decoded":
            if (unpack is False and self.scaled) or (unpack and self.fault):
                without = f" without regard to {self.fault}" if unpack else ""
                raise ValueError(
                    f"unpack={unpack} cannot be applied to {title}, which its library has "
                    f"unpacked{without}. Turn that off: mask_and_scale=False in xarray, or "
                    "set_auto_maskandscale(False) in netCDF4."
                )
            return None
        ignored = self.convention == "other" and self.ranges_alone
        if unpack is False or (
            not unpack and (ignored or self.convention in ("stored", "unmasked"))
        ):
            return None
        if self.fault:
            raise ValueError(
                f"{title} has {self.fault}, which cannot be applied. Pass unpack=False to "
                "open_array() or view() for the stored values."
            )
        rule, fill = self.rule, default_fill(self.rule.stored)
        # netCDF4 takes every byte for a value.
        filled = self.convention in _WITH_DEFAULT_FILL and "_FillValue" not in self.stated
        every = _marked(rule, [fill] * (filled and fill is not None and rule.stored.itemsize > 1))
        rule = every if unpack else self._by_default(title, every)
        edges, gappy = (0, *self.unwritten.edges, rows), _marked(rule, self.unwritten.values)
        return [
            (stop - start, gappy if n % 2 else rule)
            for n, (start, stop) in enumerate(itertools.pairwise(edges))
            if stop > start or not n
        ]

    def _by_default(self, title: str, every: Rule) -> Rule:
        """Return the rule for `unpack=None`, given the one that applies everything."""
        if self.convention == "xarray":
            every = replace(every, low=None, high=None)
        if every.stored.kind == "f":
            if every.scale is None and every.offset is None:
                return replace(every, dtype=every.stored)
            if self.convention == "other":
                raise ValueError(
                    f"{title} holds floats with {self}, outside a netCDF file, where that may mean "
                    "something else. Pass open_array() or view() unpack=True to apply it, or "
                    "unpack=False for the stored values."
                )
        elif self.convention == "masked":
            return replace(every, dtype=every.numbers)
        elif not self.scaled:
            return Rule(every.stored, every.numbers, every.numbers, markers=self.rule.markers)
        return every


def as_floats(dtype: DType) -> Rule:
    """Return the rule of `unpack=True` for numbers that have no packing."""
    return Rule(dtype, dtype, _floats(dtype))


def _rule(found: Mapping[str, Array], stored: DType, numbers: DType) -> Rule:
    scale, offset = (found[name][0] if name in found else None for name in SCALING)
    dtype = _floats(numbers, *(each for each in (scale, offset) if each is not None))
    listed = [value for name in _MARKERS for value in found.get(name, np.empty(0)).tolist()]
    if numbers != stored:  # A marker may be written with either sign.
        limits = np.iinfo(numbers)
        fitting = [v for v in listed if limits.min <= v <= limits.max and v == int(v)]
        listed += np.array(fitting, numbers).view(stored).tolist()
    # A marker for floats is often written with more digits than they have.
    markers = {_held(value, stored, rounds=stored.kind == "f") for value in listed} - {None}
    # As netCDF4 does, ignore a range that the stored type cannot hold. It is of the real values.
    ends = [_held(value, stored) for value in found.get("valid_range", np.empty(0)).tolist()]
    if not ends or None in ends:
        ends = [_held(found[n].item(), stored) if n in found else None for n in _RANGES[1:]]
    scale, offset = None if scale == 1 else scale, None if offset == 0 else offset
    return Rule(stored, numbers, dtype, scale, offset, tuple(sorted(markers)), *ends)


def _held(value: Any, stored: DType, rounds: bool = False) -> Any:
    """Return `value` as one of `stored`, or None if that has no such number."""
    with np.errstate(all="ignore"):
        held = np.array(value).astype(stored).item()
    return held if held == value or (rounds and np.isfinite(held)) else None


def _marked(rule: Rule, markers: Any) -> Rule:
    return replace(rule, markers=tuple(dict.fromkeys([*rule.markers, *markers])))


def _floats(numbers: DType, *factors: Any) -> DType:
    """Return float32 if that holds these types, and otherwise wider floats."""
    return np.result_type(np.float32, numbers, *(factor.dtype for factor in factors))


def _word(values: Array | None) -> str:
    word = values.tolist()[0] if values is not None and len(values) else ""
    return (word.decode(errors="replace") if isinstance(word, bytes) else str(word)).lower()


def _is_set(part: Any) -> bool:
    return part is not None and part is not False and part != ()
