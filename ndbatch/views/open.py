"""From recipes to sources. Views of the same stored rows get one source, and so share its reads."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import (
    Array,
    RowList,
    Rows,
    compact,
    count_below,
    index_dtype,
    is_all,
    picked,
    spelled_out,
)
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec, RowSpec, dense_array
from ndbatch.reading.store import take_now
from ndbatch.sources import RowGroups, Source, SourceView, wrappers
from ndbatch.sources.hdf5 import HELD_FILES
from ndbatch.sources.meaning import Categories
from ndbatch.sources.wrappers.base import Wrapper
from ndbatch.storage.pieces import Beneath, Piece
from ndbatch.views.finish import Finish
from ndbatch.views.recipe import Recipe
from ndbatch.views.row_maps import SingleRows, ViewRows
from ndbatch.views.stored import Wanted, only


def open_recipes(
    titled: Sequence[tuple[str, Recipe]], held_files: int = HELD_FILES, inner: bool = False
) -> list[SourceView]:
    """Open each recipe. Its title names it in errors. An `inner` one is read by another view."""
    for title, recipe in () if inner else titled:
        require_fixed_codes(title, recipe.categories)
    sharing: dict[Hashable, list[int]] = {}
    wanted = [recipe.wanted(held_files) for _, recipe in titled]
    for place, ((_, recipe), own) in enumerate(zip(titled, wanted, strict=True)):
        sharing.setdefault((recipe.stored.identity, own.time_axis, own.undecoded), []).append(place)
    views: dict[int, SourceView] = {}
    for places in sharing.values():
        (title, first), union = titled[places[0]], _union([wanted[place] for place in places])
        source = first.stored.open(title, union)
        if source.hints.foreign and not source.groups and (len(places) > 1 or first.windows):
            source = _Buffered(source)
        maps: dict[Hashable, ViewRows] = {}
        for place in places:
            title, recipe = titled[place]
            rows = maps.setdefault(_identity(recipe.rows), recipe.rows)
            views[place] = _view(title, replace(recipe, rows=rows), source, union)
    return [views[place] for place in range(len(titled))]


def require_fixed_codes(title: str, categories: Categories | None) -> None:
    """Refuse codes that another slice of the same column would not share."""
    if categories and categories.arbitrary:
        raise TypeError(
            f"{title} is a polars Categorical, which has no list of its own, so each slice of it "
            "would get other codes. Cast it to polars.Enum(names), or use view(it).encode(names)."
        )


def gaps_of(view: SourceView) -> Array | None:
    """Return where a view has missing values that no step fills, if it has any."""
    finish, count = view.finish, view.spec.shape[0]
    if not isinstance(finish, Finish) or finish.gaps(np.arange(0)) is None:
        return None
    gaps = np.zeros(view.spec.shape, bool)
    for stretch in stretches(count):
        gaps[stretch] = finish.gaps(np.arange(stretch.start, stretch.stop))
    return gaps if gaps.any() else None


def _union(every: list[Wanted]) -> Wanted:
    def merged(*places: RowList) -> RowList:
        if all(isinstance(each, range) for each in places) and len(set(places)) == 1:
            return places[0]
        return compact(np.unique(np.concatenate(list(map(spelled_out, places)))))

    some = all(each.fields for each in every)
    fields = tuple(dict.fromkeys(name for each in every for name in each.fields or ()))
    axes = tuple(map(merged, *(each.axes for each in every)))
    return replace(every[0], axes=axes, fields=fields if some else None)


def _identity(rows: ViewRows) -> Hashable:
    """Return what is equal for two maps that were chosen alike, as `v[train]` twice is."""
    if not isinstance(rows, SingleRows):
        return id(rows)
    return rows.chosen if isinstance(rows.chosen, range) else rows.chosen.tobytes()


def _view(title: str, recipe: Recipe, source: Source, read: Wanted) -> SourceView:
    axes = [axis for axis in range(len(recipe.crop)) if axis != read.time_axis]
    picks = [_among(read.axes[axis], recipe.places[axis]) for axis in axes]
    picking = not all(is_all(own, len(read.axes[a])) for own, a in zip(picks, axes, strict=True))
    if picking and not source.groups and isinstance(source.spec, DenseSpec):
        source, picking = wrappers.cropped(source, picks), False  # There is no read to share.
    stored = source.spec
    every_row = not recipe.windows and is_all(recipe.rows.chosen, stored.shape[0])
    spec = _spec(recipe, stored, every_row)
    masked = isinstance(stored, DenseSpec) and stored.missing is not None
    lead = recipe.rows.lead  # It is `(0,)` if no step of a window is kept.
    reshaped = recipe.kind != "ragged" and (spec.shape[1:] != lead + stored.shape[1:] or 0 in lead)
    changed = picking or reshaped or type(spec) is not type(stored) or recipe.steps
    finish = None
    if isinstance(spec, CsrSpec) and (changed or spec.bounded):
        spec, changed = _bounded(spec, recipe.places[0]), True
    if changed or masked or recipe.stored.transposed:
        finish = Finish(title, recipe, stored, spec, picks if picking else None)
    pieces = _pieces(recipe, source, spec, picks if picking else None, every_row)
    crop = picks if picking and isinstance(stored, DenseSpec) else None
    rows = None if every_row else recipe.rows
    return SourceView(
        source,
        spec,
        pieces,
        rows,
        finish,
        _described(recipe),
        crop,
        recipe.meaning(),
        recipe.stored.paths,
    )


def _among(read: RowList, places: RowList) -> RowList:
    """Return where each of `places` is among the ascending ones that are `read`."""
    if isinstance(read, range) and isinstance(places, range) and read == places:
        return range(len(read))
    return compact(count_below(read, spelled_out(places)))


def _spec(recipe: Recipe, stored: RowSpec, every_row: bool) -> RowSpec:
    if recipe.kind == "dense":
        return DenseSpec(recipe.shape, recipe.dtype)
    spec = stored if every_row else stored.chosen(recipe.rows.chosen)
    spec = spec if spec.dtype == recipe.dtype else spec.retyped(recipe.dtype)
    return replace(spec, shape=recipe.shape) if recipe.kind == "sparse" else spec


def _bounded(spec: CsrSpec, columns: RowList) -> CsrSpec:
    """Bound the lengths of finished sparse rows, which have no column twice."""
    repeats = 1 if isinstance(columns, range) else int(np.bincount(columns).max(initial=1))
    lengths = np.minimum(np.diff(spec.pointers).astype(np.int64) * repeats, len(columns))
    pointers = np.append(0, lengths.cumsum()).astype(index_dtype(int(lengths.sum())))
    return replace(spec, pointers=pointers, bounded=True)


def _pieces(
    recipe: Recipe, source: Source, spec: RowSpec, picks: list[RowList] | None, every_row: bool
) -> tuple[Piece, ...]:
    """Return what `shuffle="chunks"` sees. The other views of the source make no difference."""
    if recipe.stored.computed:
        return (Piece(DenseSpec((spec.shape[0], 0), spec.dtype)),)
    outline, own, selected = recipe.stored.outline, recipe.wanted(0), None
    whole = all(map(is_all, own.axes, outline.shape[1:])) and own.fields is None
    if not whole or own.time_axis is not None:
        lengths = [len(places) for axis, places in enumerate(own.axes) if axis != own.time_axis]
        selected = replace(
            source.spec,
            shape=(source.spec.shape[0], *lengths),
            dtype=only(outline.dtype, own.fields),
        )
    elif every_row:
        return source.pieces
    windows, rows = recipe.windows, recipe.rows
    take = partial(_selected_values, source, picks)
    sizes = (windows.reach + 1, windows.stride) if windows else (1, 1)
    rows_before = rows.rows_before if rows.ascends else None
    return (Piece(spec, beneath=Beneath(source.pieces, rows_before, take, selected, *sizes)),)


def _selected_values(source: Source, picks: list[RowList] | None, stored: Rows) -> Column:
    column = take_now(source, stored)
    if picks is None:
        return column
    if isinstance(column, Csr):
        kept = np.flatnonzero(np.isin(column.indices, spelled_out(picks[0])))
        return column.spec.column(
            column.data[kept], column.indices[kept], kept.searchsorted(column.pointers)
        )
    return Dense(picked(dense_array(column), picks))


def _described(recipe: Recipe) -> str:
    words = f"view{recipe.text}" if recipe.text else ""
    if recipe.windows and (short := int((np.diff(recipe.windows.firsts) == 0).sum())):
        words += (
            f"; {short} of {len(recipe.windows.firsts) - 1} episodes are too short for a window"
        )
    return words


class _Buffered(Wrapper):
    """A user's object that gives a row at a time. With groups, each row is asked for only once."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner, inner.spec)
        self.groups = RowGroups(1)

    def take(self, rows: Rows) -> Column:
        return self.inner.take(rows)
