"""Joining pieces end to end, for `concat` and `open_hdf5`: what they become, and opening them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from ndbatch.arrays import DType, RowList, within
from ndbatch.casting import common_dtype
from ndbatch.sources import Source, wrappers
from ndbatch.sources.outline import Outline
from ndbatch.views.align import align
from ndbatch.views.stored import Wanted, only


@dataclass(frozen=True, eq=False)
class Join:
    """How some pieces are made alike."""

    #: The title and the outline of each.
    pieces: Sequence[tuple[str, Outline]]
    outline: Outline
    columns: list[Any] | None
    #: Each piece's own place for each joined column or field, unless those are the same.
    places: list[RowList] | None
    warnings: list[str]

    @classmethod
    def of(
        cls,
        pieces: Sequence[tuple[str, Outline]],
        names: Sequence[list[Any] | None],
        join: str | None,
    ) -> Join:
        """Return the join of pieces whose columns have these `names`, or say why there is none."""
        titles, outlines = [title for title, _ in pieces], [outline for _, outline in pieces]
        # AnnData stores text as a categorical only in the files where some of it repeats.
        if any(outline.dtype.kind in "OT" for outline in outlines):
            outlines = list(map(_as_text, outlines))
        first, compound = outlines[0], bool(outlines[0].dtype.names)
        for place, outline in enumerate(outlines):
            if (remedy := _unlike(first, outline)) is not None:
                _refuse(pieces, place, remedy)
        names = [list(each.dtype.names or ()) for each in outlines] if compound else names
        columns, places, warning = align(titles, names, join, first.kind == "sparse")
        aligned = places is not None and not compound
        for place, outline in enumerate(outlines):
            widths = places is None and compound and len(names[place] or ()) != len(names[0] or ())
            if (
                widths
                or outline.shape[1 : -1 if aligned else None]
                != first.shape[1 : -1 if aligned else None]
            ):
                _refuse(
                    pieces,
                    place,
                    "Their rows need one shape. Choose the same part of each, and concat() those.",
                )
        shape = [sum(outline.shape[0] for outline in outlines), *first.shape[1:]]
        if aligned:
            shape[-1] = len(columns or ())
        dtype = (
            _compound(pieces, columns or [], places)
            if compound
            else _promoted(pieces, [o.dtype for o in outlines])
        )
        categories = first.categories
        if categories is not None and any(o.categories != categories for o in outlines):
            categories = list(dict.fromkeys(n for o in outlines for n in o.categories or ()))
            dtype = np.dtype(np.int64)
        nullable = any(outline.nullable for outline in outlines)
        outline = replace(
            first, shape=tuple(shape), dtype=dtype, categories=categories, nullable=nullable
        )
        return cls(pieces, outline, columns, places, [warning] if warning else [])

    def packing_warnings(self) -> Iterator[str]:
        """Yield the warning for pieces in which a stored number means different things."""
        effects = [o.packing.effect if o.packing else (1, 0, (), False) for _, o in self.pieces]
        if other := next((place for place, e in enumerate(effects) if e != effects[0]), 0):
            yield (
                f"{self.pieces[0][0]} and {self.pieces[other][0]} differ in scale_factor, "
                "add_offset, _FillValue or missing_value, so their stored numbers do not mean the "
                "same. Pass unpack=True to open_hdf5()."
            )

    def wanted_of(self, place: int, wanted: Wanted) -> Wanted:
        """Return what is wanted of one piece, in its own columns."""
        joined, own = self.outline.dtype, self.pieces[place][1].dtype
        if joined.names and own.names and own != joined:
            places = range(len(joined.names)) if self.places is None else self.places[place]
            name_of = {new: own.names[old] for new, old in zip(joined.names, places, strict=True)}
            return replace(wanted, fields=tuple(name_of[n] for n in wanted.fields or joined.names))
        if self.places is None or joined.names:
            return wanted
        return replace(
            wanted, axes=(*wanted.axes[:-1], within(self.places[place], wanted.axes[-1]))
        )

    def made_alike(self, title: str, place: int, source: Source, wanted: Wanted) -> Source:
        """Return a piece, opened with `wanted_of`, in the joined dtype and categories."""
        outline, title = self.outline, f"{title}, {self.pieces[place][0]},"
        if outline.categories is not None:
            return wrappers.relabelled(source, outline.categories, outline.dtype)
        if self.pieces[place][1].categories is not None:
            return wrappers.as_names(source)
        if names := source.spec.dtype.names:
            return wrappers.with_fields(title, source, names, only(outline.dtype, wanted.fields))
        return wrappers.converted(title, source, outline.dtype)


def _as_text(outline: Outline) -> Outline:
    if outline.categories is None or not all(isinstance(n, str) for n in outline.categories):
        return outline
    return replace(outline, dtype=np.dtype(object), categories=None, nullable=True)


def _unlike(first: Outline, other: Outline) -> str | None:
    """Return the remedy, if two pieces hold different kinds of thing."""
    if (first.categories is None) != (other.categories is None):
        return "Give each the same codes with .encode(categories), and concat() those."
    if first.kind != other.kind or bool(first.dtype.names) != bool(other.dtype.names):
        return "Only rows of one kind can be joined. Store them alike."
    if len(first.shape) != len(other.shape):
        return "Their rows need one shape. Choose the same part of each, and concat() those."
    if not np.array_equal(first.pad_value, other.pad_value, equal_nan=True):
        return "Ragged rows need one pad_value. Give them the same."
    return None


def _promoted(pieces: Sequence[tuple[str, Outline]], dtypes: list[DType]) -> DType:
    shapes, dtype = {each.shape for each in dtypes}, common_dtype(each.base for each in dtypes)
    if dtype is None or len(shapes) > 1:
        place = next(place for place, each in enumerate(dtypes) if each != dtypes[0])
        alike = (n for n, each in enumerate(dtypes) if common_dtype([dtypes[0], each]) is None)
        _refuse(pieces, next(alike, place), "They have no common dtype. Store them alike.")
    return np.dtype((dtype, dtypes[0].shape)) if dtypes[0].shape else dtype


def _compound(
    pieces: Sequence[tuple[str, Outline]], names: list[str], places: list[RowList] | None
) -> DType:
    dtypes = [outline.dtype for _, outline in pieces]
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    places = places or [range(len(names))] * len(dtypes)
    return np.dtype(
        [
            (name, _promoted(pieces, [d[int(p[n])] for d, p in zip(dtypes, places, strict=True)]))
            for n, name in enumerate(names)
        ]
    )


def _refuse(pieces: Sequence[tuple[str, Outline]], place: int, remedy: str) -> NoReturn:
    (title, outline), (first_title, first) = pieces[place], pieces[0]
    raise ValueError(f"Cannot join {outline} in {title} to {first} in {first_title}. {remedy}")
