"""From recipes to sources, and from their stored rows to a view's own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import (
    Array,
    RowList,
    Rows,
    as_slice,
    compact,
    count_below,
    index_dtype,
    is_all,
    picked,
    pointers_for,
    scipy_holds,
    spelled_out,
    stretches,
)
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec, RaggedRows, RowSpec, dense_array
from ndbatch.machine import require_memory
from ndbatch.reading.reader import scan_view
from ndbatch.reading.store import take_now
from ndbatch.sources import Hints, RowGroups, Source, SourceView, narrow
from ndbatch.sources.join import for_windows
from ndbatch.sources.meaning import Categories
from ndbatch.sources.memory import ragged_of
from ndbatch.sources.named import HELD_FILES
from ndbatch.sources.narrow import Wrapper
from ndbatch.sources.tiles import Tiles
from ndbatch.storage.layout import Beneath, Piece
from ndbatch.views.cutting import CutInPlace, Cutter, missing_in, sides_of
from ndbatch.views.finishing import Block
from ndbatch.views.index import on_axis
from ndbatch.views.recipe import Recipe, Wanted, only
from ndbatch.views.row_maps import SingleRows, ViewRows

# Rows that a function makes of rows which need no decoding are kept about this much at a time.
_MAPPED_BYTES = 2**16

# --------------------------------------------------------------------------------------------------
# From recipes to sources. Views of the same stored rows get one source, and so share its reads.


def open_recipes(
    titled: Sequence[tuple[str, Recipe]], held_files: int = HELD_FILES, inner: bool = False
) -> list[SourceView]:
    """Open each recipe. Its title names it in errors. An `inner` one is read by another view."""
    for title, recipe in () if inner else titled:
        require_fixed_codes(title, recipe.categories)
    leaves = [(title, leaf) for title, recipe in titled for leaf in _leaves(recipe)]
    opened = iter(_opened(leaves, held_files))
    return [_assembled(title, recipe, opened) for title, recipe in titled]


def _inputs(recipe: Recipe) -> list[Recipe]:
    """Return the same rows of each input, if its rows are made from those as they are gathered."""
    if not isinstance(rows := recipe.rows, SingleRows):
        return []  # Windows and patches need each made row many times, so those are stored.
    every = is_all(rows.chosen, recipe.stored.outline.shape[0])
    return [each if every else on_axis(each, 0, rows.chosen) for each in recipe.stored.inputs]


def _leaves(recipe: Recipe) -> list[Recipe]:
    return [leaf for each in _inputs(recipe) for leaf in _leaves(each)] or [recipe]


def _assembled(title: str, recipe: Recipe, leaves: Iterator[SourceView]) -> SourceView:
    """Return a recipe's view, given those of its leaves."""
    if not (inputs := tuple(_assembled(title, each, leaves) for each in _inputs(recipe))):
        return next(leaves)
    stored, spec = recipe.stored, DenseSpec(recipe.shape, recipe.dtype)
    finish = Finish(
        title, recipe, DenseSpec(stored.outline.shape, stored.outline.dtype), spec, None
    )

    def combine(columns: list[Column], rows: Rows) -> Column:
        values = stored.made_of(list(map(dense_array, columns)), recipe.rows.stored(rows))
        return finish(Dense(picked(values, recipe.places)), rows)

    facts = {"description": _described(recipe), "paths": stored.paths, "inputs": inputs}
    return SourceView(inputs[0].source, spec, inputs[0].pieces, combine=combine, **facts)  # type: ignore[arg-type]


def _opened(titled: Sequence[tuple[str, Recipe]], held_files: int) -> list[SourceView]:
    sharing: dict[Hashable, list[int]] = {}
    wanted = [recipe.wanted(held_files) for _, recipe in titled]
    for place, ((_, recipe), own) in enumerate(zip(titled, wanted, strict=True)):
        # Patches are cut from tiles, which serve only those of one crop of the axes that are cut.
        crop = recipe.patches is not None and _crop_of_cut_axes(recipe)
        key = recipe.stored.identity, own.time_axis, own.undecoded, crop
        sharing.setdefault(key, []).append(place)
    views: dict[int, SourceView] = {}
    for places in sharing.values():
        (title, first), union = titled[places[0]], _union([wanted[place] for place in places])
        if first.patches is not None:
            views |= zip(places, _patch_views([titled[n] for n in places], union), strict=True)
            continue
        source = first.stored.open(title, union)
        source = for_windows(source) if first.windows else source
        source = _buffered(source) if len(places) > 1 or first.windows else source
        maps: dict[Hashable, ViewRows] = {}
        for place in places:
            title, recipe = titled[place]
            rows = maps.setdefault(_identity(recipe.rows), recipe.rows)
            views[place] = _view(title, replace(recipe, rows=rows), source, union)
    return [views[place] for place in range(len(titled))]


def _patch_views(titled: Sequence[tuple[str, Recipe]], read: Wanted) -> Iterator[SourceView]:
    """Yield the views of some patches of the same stored values."""
    title, first = titled[0]
    axes = [axis for axis in range(len(first.crop)) if axis != read.time_axis]
    alike = [len({_key(recipe.places[axis]) for _, recipe in titled}) == 1 for axis in axes]
    kept = [first.places[n] if same else read.axes[n] for n, same in zip(axes, alike, strict=True)]
    crop = [_among(read.axes[axis], own) for axis, own in zip(axes, kept, strict=True)]
    every = first.stored.open_parts(title, read)
    parts = [_buffered(narrow.cropped(part, crop)) for part in every if part.spec.shape[0]]
    routes = Counter(part.hints.route for part in parts)
    hints, tiles = Hints.over(every, "; ".join(routes)), None
    source: Source
    for title, recipe in titled:
        patches = recipe.patches
        assert patches is not None
        later = len(parts[0].spec.shape) - 1
        cut = [axes.index(axis) for axis in _cut(recipe)] or [*range(later)][-len(patches.size) :]
        dtype = parts[0].spec.dtype
        if any(part.groups for part in parts):
            tiles = tiles or Tiles(parts, sides_of(patches, parts[0].spec.shape[1:], cut), hints)
            source, row_map = tiles, Cutter(patches, tiles.grid, cut, dtype)
        else:
            source, row_map = CutInPlace(parts, patches, cut, hints), None
        spec, picks = DenseSpec(recipe.shape, recipe.dtype), None
        if not all(alike):  # It keeps some of the channels that are read for all.
            each = zip(axes, alike, sides_of(patches, parts[0].spec.shape[1:], cut), strict=True)
            picks = [
                range(side) if same else _among(read.axes[axis], recipe.places[axis])
                for axis, same, side in each
            ]
        finish = Finish(title, recipe, source.spec, spec, picks, missing_in(parts, patches, cut))
        facts = _described(recipe), None, recipe.meaning(), recipe.stored.paths
        yield SourceView(source, spec, (Piece(spec),), row_map, finish, *facts)


def _cut(recipe: Recipe) -> list[int]:
    """Return the entries of a recipe's crop whose axes are cut into patches."""
    assert recipe.patches is not None
    return recipe.read_axes[-len(recipe.patches.size) :]


def _crop_of_cut_axes(recipe: Recipe) -> Hashable:
    places, lengths = recipe.places, recipe.stored.outline.shape[1:]
    return tuple((n, _key(places[n])) for n in _cut(recipe) if not is_all(places[n], lengths[n]))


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
    if not isinstance(finish, Finish) or finish.recipe.patches is not None:
        return None  # Patches may be far too many to list, so a gap is an error at its batch.
    if finish.gaps(np.arange(0)) is None:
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
    return _key(rows.chosen) if isinstance(rows, SingleRows) else id(rows)


def _key(places: RowList) -> Hashable:
    return places if isinstance(places, range) else places.tobytes()


def _view(title: str, recipe: Recipe, source: Source, read: Wanted) -> SourceView:
    axes = [axis for axis in range(len(recipe.crop)) if axis != read.time_axis]
    picks = [_among(read.axes[axis], recipe.places[axis]) for axis in axes]
    picking = not all(is_all(own, len(read.axes[a])) for own, a in zip(picks, axes, strict=True))
    if picking and not source.groups and isinstance(source.spec, DenseSpec):
        source, picking = narrow.cropped(source, picks), False  # There is no read to share.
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


def _buffered(source: Source) -> Source:
    """Return a source whose rows are needed many times, with groups if they run the user's code."""
    dear = source.hints.foreign or source.hints.mapped
    return _Buffered(source) if dear and not source.groups else source


class _Buffered(Wrapper):
    """With groups, each of its rows is asked for only once."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner, inner.spec)
        rows = 1 if inner.hints.foreign else _MAPPED_BYTES // max(1, inner.spec.bytes_of(range(1)))
        self.groups = RowGroups(max(1, rows))

    def take(self, rows: Rows) -> Column:
        return self.inner.take(rows)


# --------------------------------------------------------------------------------------------------
# From the stored rows that were gathered to a view's own.


@dataclass(frozen=True, eq=False)
class Finish:
    """A `SourceView`'s `finish`."""

    title: str
    recipe: Recipe
    #: The rows as the source has them, and as the view does.
    stored: RowSpec
    spec: RowSpec
    #: Where the view's places are among the source's, on each later axis. `None` if they are all.
    #: Dense rows arrive cut down to these, unless they are patches.
    picks: list[RowList] | None
    #: For patches of values that may be missing: returns where those of some patches are.
    missing_in: Callable[[Rows], Array] | None = None

    def __call__(self, column: Column, rows: Rows) -> Column:
        if isinstance(column, Csr):
            column = self._columns(column)
        if not isinstance(column, Dense):
            if not self.recipe.steps:
                return column
            return column.converted(
                lambda v: self._stepped(v.astype(self.stored.dtype), None, rows).values, self.spec
            )
        block = self._stepped(self._shaped(column.values, rows), self._missing(rows), rows)
        assert isinstance(self.spec, DenseSpec)
        if (missing := block.missing) is not None:
            known = self.spec.missing  # Those are for a later step to fill.
            if (missing if known is None else missing & ~known[rows]).any():
                raise self._has_gaps()
        return Dense(np.ascontiguousarray(block.values))

    def gaps(self, rows: Rows) -> Array | None:
        """Return where these rows are missing once the steps are done, without reading them."""
        missing = self._missing(rows) if self.recipe.nullable else None
        if missing is None:
            return None
        blank = np.zeros(missing.shape, self.stored.dtype)
        return self._stepped(blank, missing, rows, blank=True).missing

    def _has_gaps(self) -> ValueError:
        words = str(has_gaps(self.title, self.spec))
        if (unpack := self.recipe.stored.unpack) and unpack.leaves_gaps:
            words = (
                f"{self.title} has a gap, which integers cannot mark: a _FillValue, a "
                "missing_value, or a step that was never written. Use .fillna(value) on the view "
                f"of {self.recipe.stored.name}. Or pass open_array() or view() unpack=True for "
                "floats with NaN, or unpack=False for the stored values."
            )
        early = " Do so before the patches are joined or cut again."
        return ValueError(words + early * (self.recipe.patches is not None))

    def _stepped(
        self, values: Array, missing: Array | None, rows: Rows, blank: bool = False
    ) -> Block:
        block = Block(self.title, values, missing, rows, self.recipe.rows, blank)
        for step in (None, *self.recipe.steps):
            if step is not None:
                step.apply(block)
            if block.missing is not None and block.values.dtype.kind not in "biuOSTU":
                block.values[block.missing] = "NaT" if block.values.dtype.kind in "mM" else np.nan
                block.missing = None
        return block

    def _shaped(self, values: Array, rows: Rows) -> Array:
        shape = self.spec.shape[1 : len(self.spec.shape) - len(self.recipe.added)]
        if self.recipe.cut_from is not None:
            shape += self.recipe.cut_from.added
            if self.picks:
                values = picked(values, self.picks, values.ndim - len(self.picks))
        return (values if all(shape) else values[:0]).reshape(len(rows), *shape)

    def _missing(self, rows: Rows) -> Array | None:
        if self.missing_in is not None:
            return self._shaped(self.missing_in(rows), rows)
        if not isinstance(self.stored, DenseSpec) or self.stored.missing is None:
            return None
        missing = self.stored.missing[self.recipe.rows.stored(rows)]
        return self._shaped(picked(missing, self.picks or ()), rows)

    def _columns(self, column: Csr) -> Column:
        column.make_canonical()  # Duplicates are summed in the stored dtype.
        if self.picks is not None:
            (places,) = self.picks
            matrix = column.matrix(0, len(column.pointers))[:, spelled_out(places)]
            width = replace(column.spec, shape=(column.spec.shape[0], len(places)))
            column = width.column(matrix.data, matrix.indices, matrix.indptr)
            column.make_canonical()
        if isinstance(self.spec, CsrSpec):
            return column
        return Dense(column.densified().values.astype(self.stored.dtype, copy=False))


def has_gaps(title: str, spec: RowSpec, of: str = "") -> ValueError:
    """Return the error for missing values. `of` spells the view of an input that is not one."""
    floats = f", or {of}.astype('float64') to get NaN" * (spec.dtype.kind in "biuf")
    return ValueError(
        f"{title} has missing values, which a batch cannot mark. Use {of}.fillna(value){floats}."
    )


# --------------------------------------------------------------------------------------------------
# Reading all of a view.


def scan(recipe: Recipe) -> Iterator[Column]:
    """Yield all the rows, about a megabyte at a time."""
    if len(recipe.rows):
        (view,) = open_recipes([(recipe.name, recipe)])
        with closing(view):
            yield from scan_view(view)


def read(recipe: Recipe) -> Any:
    """Return a copy of all the rows, as an array, a CSR matrix or a `Ragged`."""
    if recipe.kind == "sparse" and not scipy_holds(recipe.dtype):
        raise TypeError(
            f"{recipe.name} is sparse, and scipy cannot hold {recipe.dtype}. "
            "Read its .astype('float32')."
        )
    ascending, places = recipe.ascending()
    order = (
        slice(None) if places is None else as_slice(places) if isinstance(places, range) else places
    )
    if recipe.kind == "dense":
        size = math.prod(recipe.shape) * recipe.dtype.itemsize
        require_memory(f"All of {recipe.name}", size, "Read a part of it, or iterate over it.")
        values, done = np.empty(ascending.shape, recipe.dtype), 0
        for rows in map(dense_array, scan(ascending)):
            values[done : (done := done + len(rows))] = rows
        return np.ascontiguousarray(values[order])
    # A copy of each, since ragged rows would keep their whole buffer alive.
    columns = [column.concat([column]) for column in scan(ascending)]
    if not columns:
        return _no_rows(recipe)
    whole, count = columns[0].concat(columns), len(ascending.rows)
    del columns
    whole = whole if places is None else whole.take(np.arange(count)[order])
    if isinstance(whole, Csr):
        whole.make_canonical()
        return whole.matrix(0, len(recipe.rows))
    assert isinstance(whole, RaggedRows)
    return ragged_of(whole.end_to_end(), pointers_for(whole.stops - whole.starts), whole.pad_value)


def _no_rows(recipe: Recipe) -> Any:
    outline = recipe.outline
    if recipe.kind == "sparse":
        return outline.sparse_class(outline.shape, dtype=outline.dtype)
    values = np.empty(outline.shape[1:], outline.dtype)
    return ragged_of(values, np.zeros(1, np.int64), np.array(outline.pad_value, outline.dtype))
