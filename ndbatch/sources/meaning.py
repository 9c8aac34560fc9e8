"""What an input's numbers stand for. Every format fills in this one record."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType, RowList, is_all
from ndbatch.machine import require_memory
from ndbatch.sources.packing import Packing
from ndbatch.text import as_text, flat

# An enum with higher codes than this has no list of categories, which would be nearly all None.
_MOST_CODES = 2**16
_SHOWN_NAMES, _SHOWN_CHARACTERS = 12, 60
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_MIDNIGHT = re.compile(r"[ T]00:00(:00(\.0*)?)?$")


@dataclass(frozen=True)
class Categories:
    """The names that codes stand for. Two are equal if they give every name the same code."""

    #: The name of each code from 0, with `None` at one that is not in use. -1 is a missing value.
    names: list[Any]
    #: Each code and name of an enum that no list can hold. Then `names` is empty.
    unlisted: tuple[tuple[int, Any], ...] = ()
    #: Whether the codes are numbers in their own right, as those of an enum or a `ClassLabel` are.
    numbered: bool = field(default=False, compare=False)
    #: Whether the list is only the names that occur, so that another slice would have other codes.
    arbitrary: bool = field(default=False, compare=False)

    @classmethod
    def of_enum(cls, codes: Mapping[Any, int] | None) -> Categories | None:
        """Return the categories of an enum other than a boolean, given the code of each name."""
        name_of = {int(code): as_text(name) for name, code in (codes or {}).items()}
        if {code: name.lower() for code, name in name_of.items()} in ({}, {0: "false", 1: "true"}):
            return None
        if not all(0 <= code < _MOST_CODES for code in name_of):
            return cls([], tuple(sorted(name_of.items())), numbered=True)
        return cls(list(map(name_of.get, range(max(name_of, default=-1) + 1))), numbered=True)

    def listed(self) -> list[Any] | None:
        """Return a list for the user, if one can hold the names."""
        return None if self.unlisted else list(self.names)

    def name_of(self) -> dict[int, Any]:
        """Return the name of each code that has one."""
        return dict(self.unlisted) or {n: x for n, x in enumerate(self.names) if x is not None}

    def __str__(self) -> str:
        names: list[Any] = [*self.unlisted] or self.names
        shown = [n[:_SHOWN_CHARACTERS] if isinstance(n, str) else n for n in names[:_SHOWN_NAMES]]
        return f"{shown}" + f" and {len(names) - len(shown):,} more" * (len(names) > len(shown))


@dataclass(frozen=True)
class Columns:
    """The names of the places on the last axis, or of a compound's fields."""

    names: tuple[Any, ...]
    #: What tells the columns apart where names repeat, as 10x's feature ids do.
    ids: tuple[Any, ...] | None = None
    #: Whether the stored names are just 0, 1, 2..., which a library gave for want of any.
    default: bool = False
    #: Whether they are coordinates, which one file may have as float32 and another as float64.
    rounded: bool = field(default=False, compare=False)

    @classmethod
    def at(cls, coordinates: Sequence[Any]) -> Columns:
        """Return columns that are named by coordinates. They are rounded if none then merge."""
        apart = len(set(map(to_float32, coordinates))) == len(set(coordinates))
        return replace(cls.of(coordinates), rounded=apart)

    @classmethod
    def of(cls, names: Sequence[Any], ids: Sequence[Any] | None = None) -> Columns:
        """Return all the columns of an input."""
        default = ids is None and all(str(name) == str(n) for n, name in enumerate(names))
        return cls(tuple(names), None if ids is None else tuple(ids), default)

    def chosen(self, places: RowList) -> Columns:
        """Return some of them."""
        if is_all(places, len(self.names)):
            return self
        return replace(self, names=_at(self.names, places), ids=self.ids and _at(self.ids, places))


class Units(NamedTuple):
    """The `units` and `calendar` attributes, each spelled one way."""

    unit: str | None = None
    calendar: str | None = None

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Units:
        """Return what a variable's attributes say."""
        unit, calendar = (_text(attributes.get(name)) for name in ("units", "calendar"))
        calendar = calendar and _CALENDARS.get(calendar.lower(), calendar.lower())
        return cls(unit and _MIDNIGHT.sub("", unit), calendar)

    @property
    def of_time(self) -> bool:
        """Whether the numbers count from a date."""
        return " since " in (self.unit or "")


@dataclass(frozen=True)
class Axis:
    """One of the later axes."""

    name: str | None = None
    coordinates: tuple[Any, ...] | None = None
    #: The units of those.
    units: Units = field(default_factory=Units)

    @classmethod
    def of(cls, name: Any, values: Array | None = None, units: Units | None = None) -> Axis:
        """Return an axis with any coordinates. A name that a library made up is none."""
        known = None if name is None or re.fullmatch(r"(phony_)?dim_\d+", str(name)) else str(name)
        if values is None:
            return cls(known)
        if values.dtype.kind in "mM":  # numpy gives nanoseconds as bare integers.
            values = values.astype(f"{values.dtype.kind}8[us]")
        coordinates = tuple(map(as_text, values.tolist()))
        if calendar := coordinates and getattr(coordinates[0], "calendar", None):
            # cftime refuses to compare the dates of two calendars.
            return cls(known, tuple(map(str, coordinates)), Units.of({"calendar": calendar}))
        return cls(known, coordinates, units or Units())

    @classmethod
    def stored(
        cls, name: Any, values: Array, attributes: Mapping[str, Any], packing: Packing | None
    ) -> Axis:
        """Return an axis whose coordinates may be packed."""
        if packing and packing.scaled:
            values = packing.rule.apply(values.copy())[0]
        return cls.of(name, values, Units.of(attributes))

    def chosen(self, places: RowList) -> Axis:
        """Return some of its places."""
        if self.coordinates is None or is_all(places, len(self.coordinates)):
            return self
        return replace(self, coordinates=_at(self.coordinates, places))


@dataclass(frozen=True)
class Meaning:
    """A part that an input does not state is `None` or empty.

    `columns` and the coordinates of `axes` are its *labels*. A file keeps those in other arrays, so
    they are read only where they are asked for.
    """

    categories: Categories | None = None
    #: The categories of single columns or fields, by the names of those.
    coded: Mapping[Any, Categories] = field(default_factory=dict)
    columns: Columns | None = None
    #: One for each axis after that of the rows.
    axes: tuple[Axis, ...] = ()
    units: Units = field(default_factory=Units)
    packing: Packing | None = None
    #: Where Python objects hold codes, and the names of those. They cannot be renumbered.
    nested: frozenset[tuple[tuple[str, ...], tuple[Any, ...]]] = frozenset()

    def unlabelled(self) -> Meaning:
        """Return it without its labels, which may be large."""
        if self.columns is None and not self.axes:
            return self
        return replace(self, columns=None, axes=tuple(Axis(axis.name) for axis in self.axes))

    def lines(self) -> Iterator[str]:
        """Yield what it says, apart from its labels, for people."""
        if self.categories:
            yield f"categories: {self.categories}"
        for name, categories in self.coded.items():
            yield f"categories of {name!r}: {categories}"
        if any(axis.name for axis in self.axes):
            yield f"later axes: {[axis.name for axis in self.axes]}"
        for name, text in zip(("units", "calendar"), self.units, strict=True):
            if text:
                yield f"{name}: {text[:_SHOWN_CHARACTERS]!r}"
        if self.packing and self.packing.stated:
            yield f"packing: {self.packing}"


def to_float32(name: Any) -> Any:
    """Return a float at float32's precision, and anything else as it is."""
    return float(np.float32(name)) if isinstance(name, float) else name


def _at(values: tuple[Any, ...], places: RowList) -> tuple[Any, ...]:
    return tuple(values[place] for place in places)


def _text(value: Any) -> str | None:
    """An attribute may be text, bytes, a number, or an array of one of those."""
    words = () if value is None else (str(as_text(each)) for each in flat(value).tolist())
    return " ".join(" ".join(words).split()) or None


# --------------------------------------------------------------------------------------------------
# Where AnnData, 10x and loom keep the names of columns and of codes, in HDF5 or in zarr.


@dataclass(frozen=True)
class Tree:
    """The file or the store that an array or a group is in."""

    #: Where that item is, from the root.
    path: str
    #: Returns the group or the array at a path from the root, or None.
    lookup: Callable[[str], Any]
    #: Returns all the values of an array.
    read: Callable[[Any], Array]

    def at(self, *steps: str) -> Any:
        """Return what these steps lead to from the item, or None. ".." is a step up."""
        path = posixpath.normpath(posixpath.join(self.path.strip("/"), *steps))
        return None if path.startswith("..") else self.lookup(path)

    def categories(self, names: Any) -> Categories:
        """Return the categories that an array names."""
        names = names if hasattr(names, "dtype") else names["values"]  # pandas' newer strings.
        return Categories(list(map(as_text, self.read(names).tolist())))


def columns_in(tree: Tree, axis: int, count: int, sparse: bool) -> Columns | None:
    """Return the names of the `count` columns of a matrix whose rows are on `axis`, if any."""
    parent, name = posixpath.split(tree.path.strip("/"))
    root = "../.." if posixpath.basename(parent) == "layers" else ".."
    layer = root != ".."
    if axis:  # loom stores genes by cells.
        places = [(f"{root}/row_attrs/Gene", "")] * (layer or name == "matrix")
    else:
        places = [("features/name", "features/id"), ("gene_names", "genes")] * sparse
        places += [(f"../{name.replace('X', 'var')}", "")] * (name in ("X", "raw.X"))
        places += [(f"{root}/var", "")] * layer
    for names_at, ids_at in places:
        if (names := _texts(tree, names_at, count)) is not None:
            return Columns.of(names, _texts(tree, ids_at, count) if ids_at else None)
    return None


def coded_fields(tree: Tree, dtype: DType) -> dict[str, Categories]:
    """Return the categories of the fields of `obs` or `var`, as AnnData 0.6 wrote them."""
    if posixpath.basename(tree.path) not in ("obs", "var", "raw.var"):
        return {}
    codes = (name for name in dtype.names or () if dtype[name].kind in "iu")
    found = {name: tree.at("../uns", f"{name}_categories") for name in codes}
    return {n: tree.categories(each) for n, each in found.items() if getattr(each, "ndim", 0) == 1}


def _texts(tree: Tree, place: str, count: int) -> list[str] | None:
    found = tree.at(place)
    names = None if found is None else _names(tree, found, count)
    if names is None or names.shape != (count,) or names.dtype.kind not in "OSTU":
        return None
    return list(map(as_text, names.tolist()))


def _names(tree: Tree, item: Any, count: int) -> Any:
    if hasattr(item, "dtype"):  # AnnData 0.6 wrote `var` as one compound dataset.
        named = "index" in (item.dtype.names or ())
        if (
            len(item.shape or ()) != 1
            or item.shape[0] > count
            or not (named or item.dtype.kind in "OSTU")
        ):
            return None
        require_memory(
            f"The names of {count:,} columns",
            count * (item.dtype.itemsize + 64),
            "If there are not so many, write the file again.",
        )
        return tree.read(item)["index"] if named else tree.read(item)
    if "_index" in item.attrs:
        index = as_text(item.attrs["_index"])
        return _names(tree, item[index], count) if index in item else None
    if "codes" in item and "categories" in item:
        categories = _names(tree, item["categories"], count)
        return (
            None
            if categories is None or item["codes"].shape != (count,)
            else categories[tree.read(item["codes"])]
        )
    return _names(tree, item["values"], count) if "values" in item else None
