"""Joining pieces end to end, for `concat` and `open_array`: what they become, and opening them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from ndbatch.arrays import DType, RowList, spelled_out, within
from ndbatch.casting import common_dtype
from ndbatch.sources import Source, narrow
from ndbatch.sources.meaning import Categories, Columns, Meaning
from ndbatch.sources.outline import Outline
from ndbatch.views.agreement import Agreement, Renumbering, align, same_places
from ndbatch.views.finishing import Part, Unpack
from ndbatch.views.recipe import Wanted, only

_ONE_SHAPE = (
    "Their rows need one shape. Choose the same part of each, and concat() those. If each is one "
    "sample, as an image is, pass open_array() axis=None."
)
_CODES = np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Join:
    """How some pieces are made alike."""

    pieces: Sequence[Part]
    #: The joined stored values, with the labels of their meaning, and what unpacks them.
    outline: Outline
    unpack: Unpack | None
    #: Each piece's own place for each joined column or field, unless those are the same.
    places: list[RowList] | None
    codes: Renumbering | None
    #: The same for single columns or fields, by their places.
    column_codes: dict[int, Renumbering]

    @classmethod
    def of(cls, pieces: Sequence[Part], join: str | None) -> Join:
        """Return the join of these pieces, or say why there is none."""
        titles, outlines = [piece.title for piece in pieces], [piece.outline for piece in pieces]
        # AnnData stores text as a categorical only in the files where some of it repeats.
        if text := any(outline.dtype.kind in "OT" for outline in outlines):
            outlines = list(map(_as_text, outlines))
        _require_one_kind(pieces, outlines)
        first, meanings = outlines[0], [outline.meaning for outline in outlines]
        own_columns, by_position = _columns_of(outlines), join == "position"
        columns, places = align(titles, own_columns, join, first.kind == "sparse")
        agreement = Agreement(titles, meanings, by_position)
        axes = agreement.axes(None if first.dtype.names else columns)
        shape = _shape(pieces, outlines, columns, places)

        codes = Renumbering.of(titles, [meaning.categories for meaning in meanings], by_position)
        column_codes = {
            place: found
            for place, each in _coded_columns(meanings, own_columns, places).items()
            if (found := Renumbering.of(titles, each, by_position))
        }
        names = columns.names if columns else ()
        coded = {names[place]: each.categories for place, each in column_codes.items() if names}
        meaning = Meaning(
            codes.categories if codes else None,
            coded,
            columns,
            axes,
            agreement.units(),
            agreement.packing(),
            agreement.nested(),
        )

        renumbered = {n: each for n, each in column_codes.items() if each.needed}
        if first.dtype.names:
            dtype = _compound(pieces, names, places, set(renumbered))
        else:
            room = [np.min_scalar_type(-len(each.categories.names)) for each in renumbered.values()]
            dtype = _promoted(pieces, [outline.dtype for outline in outlines])
            dtype = np.result_type(dtype, *room) if room else dtype
        # Where codes are replaced, a marker for gaps becomes the code of a missing value.
        unpack = None if text or (codes and codes.needed) else Unpack.of(pieces)
        outline = replace(
            first,
            shape=shape,
            dtype=_CODES if codes and codes.needed else dtype,
            meaning=meaning,
            nullable=any(outline.nullable for outline in outlines),
        )
        return cls(pieces, outline, unpack, places, codes, renumbered)

    def wanted_of(self, place: int, wanted: Wanted) -> Wanted:
        """Return what is wanted of one piece, in its own columns."""
        joined, own = self.outline.dtype, self.pieces[place].outline.dtype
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
        outline, piece = self.outline, self.pieces[place]
        title = f"{title}, {piece.title},"
        gaps = [marker for _, rule in piece.runs or () for marker in rule.markers]
        if self.codes and (recoding := self.codes.of_piece(title, place, gaps)):
            return narrow.recoded(source, recoding)
        if not self.codes and (categories := piece.outline.meaning.categories):
            return narrow.as_names(title, source, categories.name_of())
        if names := source.spec.dtype.names:
            source = narrow.with_fields(title, source, names, only(outline.dtype, wanted.fields))
        else:
            source = narrow.converted(title, source, outline.dtype)
        recodings = {
            key: recoding
            for key, codes in self._read_codes(title, wanted).items()
            if (recoding := codes.of_piece(title, place))
        }
        return narrow.with_recoded(source, recodings)

    def _read_codes(self, title: str, wanted: Wanted) -> dict[str | int, Renumbering]:
        """Return the columns to renumber: fields by name, and others by place in what is read."""
        if not (codes := self.column_codes):
            return {}
        if fields := self.outline.dtype.names:
            return {fields[n]: codes[n] for n in codes if fields[n] in (wanted.fields or fields)}
        if wanted.time_axis == len(wanted.axes) - 1:
            raise ValueError(
                f"{title} has a column of class labels, which cannot be a step in time. Choose "
                "the other columns by name first."
            )
        read = enumerate(spelled_out(wanted.axes[-1]).tolist())
        return {place: codes[column] for place, column in read if column in codes}


def _as_text(outline: Outline) -> Outline:
    categories = outline.meaning.categories
    if categories is None or not all(isinstance(n, str) for n in categories.name_of().values()):
        return outline
    meaning = replace(outline.meaning, categories=None)
    return replace(outline, dtype=np.dtype(object), meaning=meaning, nullable=True)


def _require_one_kind(pieces: Sequence[Part], outlines: list[Outline]) -> None:
    first, categories = outlines[0], [outline.meaning.categories for outline in outlines]
    # The numbers of an enum mean something without its names. Any other codes do not.
    plain_will_do = all(each.numbered for each in categories if each)
    for place, other in enumerate(outlines):
        if (categories[0] is None) != (categories[place] is None) and not plain_will_do:
            remedy = "Give each the same codes with .encode(categories), and concat() those."
            _refuse(pieces, place, remedy)
        if first.kind != other.kind or bool(first.dtype.names) != bool(other.dtype.names):
            _refuse(pieces, place, "Only rows of one kind can be joined. Store them alike.")
        if len(first.shape) != len(other.shape):
            _refuse(pieces, place, _ONE_SHAPE)
        if not np.array_equal(first.pad_value, other.pad_value, equal_nan=True):
            _refuse(pieces, place, "Ragged rows need one pad_value. Give them the same.")


def _columns_of(outlines: list[Outline]) -> list[Columns | None]:
    """Return what each piece's columns are matched by."""
    if outlines[0].dtype.names:
        return [Columns(outline.dtype.names or ()) for outline in outlines]
    found = [outline.meaning.columns for outline in outlines]
    if (first := next((each for each in found if each and not each.default), None)) is None:
        return found
    for place, outline in enumerate(outlines):
        # Beside an xarray table, a netCDF variable's coordinates are its names too.
        if not found[place] and outline.meaning.axes and outline.meaning.axes[-1].coordinates:
            found[place] = Columns.at(outline.meaning.axes[-1].coordinates)
        own = found[place]
        if (
            own
            and own is not first
            and own.rounded
            and first.rounded
            and same_places(first.names, own.names)
        ):
            found[place] = first
    return found


def _shape(
    pieces: Sequence[Part],
    outlines: list[Outline],
    columns: Columns | None,
    places: list[RowList] | None,
) -> tuple[int, ...]:
    first = outlines[0]
    aligned = places is not None and not first.dtype.names
    fixed = slice(1, -1 if aligned else None)
    for place, outline in enumerate(outlines):
        fields = len(outline.dtype.names or ()) != len(first.dtype.names or ())
        if (fields and places is None) or outline.shape[fixed] != first.shape[fixed]:
            _refuse(pieces, place, _ONE_SHAPE)
    rows = sum(outline.shape[0] for outline in outlines)
    return (rows, *first.shape[fixed], *([len(columns.names)] if aligned and columns else []))


def _coded_columns(
    meanings: list[Meaning], columns: list[Columns | None], places: list[RowList] | None
) -> dict[int, list[Categories | None]]:
    """Return each piece's categories for those of the joined columns that have any."""
    found: dict[int, list[Categories | None]] = {}
    for piece, (meaning, own) in enumerate(zip(meanings, columns, strict=True)):
        if meaning.coded and own:
            for place, at in enumerate(range(len(own.names)) if places is None else places[piece]):
                if categories := meaning.coded.get(own.names[at]):
                    found.setdefault(place, [None] * len(meanings))[piece] = categories
    return found


def _promoted(pieces: Sequence[Part], dtypes: list[DType]) -> DType:
    shapes, dtype = {each.shape for each in dtypes}, common_dtype(each.base for each in dtypes)
    if dtype is None or len(shapes) > 1:
        place = next(place for place, each in enumerate(dtypes) if each != dtypes[0])
        alike = (n for n, each in enumerate(dtypes) if common_dtype([dtypes[0], each]) is None)
        _refuse(pieces, next(alike, place), "They have no common dtype. Store them alike.")
    return np.dtype((dtype, dtypes[0].shape)) if dtypes[0].shape else dtype


def _compound(
    pieces: Sequence[Part], names: Sequence[Any], places: list[RowList] | None, renumbered: set[int]
) -> DType:
    dtypes = [piece.outline.dtype for piece in pieces]
    if not renumbered and all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    places, fields = places or [range(len(names))] * len(dtypes), []
    for n, name in enumerate(names):
        dtype = _promoted(pieces, [d[int(p[n])] for d, p in zip(dtypes, places, strict=True)])
        fields.append((name, _CODES if n in renumbered else dtype.base, dtype.shape))
    return np.dtype(fields)


def _refuse(pieces: Sequence[Part], place: int, remedy: str) -> NoReturn:
    (title, outline, _), (first_title, first, _) = pieces[place], pieces[0]
    raise ValueError(f"Cannot join {outline} in {title} to {first} in {first_title}. {remedy}")
