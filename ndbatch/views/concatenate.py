"""`concat`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ndbatch.arrays import RowList, Rows, compact, is_all, pointers_for, spelled_out
from ndbatch.lazy import cached_property
from ndbatch.machine import require_memory
from ndbatch.sources import Source
from ndbatch.sources.join import join as join_sources
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin, Outline
from ndbatch.views.derived import Derived, as_stored
from ndbatch.views.finishing import Part
from ndbatch.views.index import by_name
from ndbatch.views.join import Join
from ndbatch.views.patches import patched
from ndbatch.views.recipe import Recipe, Stored, Wanted
from ndbatch.views.row_maps import Episodes, SingleRows, Windows
from ndbatch.views.windows import Pad

# Up to this many inputs may be gathered from without a buffer.
_FEW_INPUTS = 16
# Choices of one view's rows are joined as a list, up to this many.
_LISTED_ROWS = 2**24
# A join of joins that is this deep is made flat, or to read or pickle it would exhaust the stack.
_MOST_DEPTH = 8


def concatenated(recipes: Sequence[Recipe], join: str | None) -> Recipe:
    """Return the recipe for these end to end."""
    edges = pointers_for(np.array([len(recipe.rows) for recipe in recipes]))
    return replace(_joined(recipes, join), piece_edges=edges)


def _joined(recipes: Sequence[Recipe], join: str | None) -> Recipe:
    if _patched_alike(recipes):
        return _patches_of_joined(recipes, join)
    if _one_source(recipes):
        return _rows_of_one(recipes)
    if _windowed_alike(recipes):
        return _windows_of_joined(recipes, join)
    recipes = _shared_columns(recipes) if join == "inner" else recipes
    # Reading goes fastest in storage order, so any other is applied to the joined rows instead.
    ascending, moved = zip(*(recipe.ascending() for recipe in recipes), strict=True)
    stored = _Concat(ascending, join)
    starts, stored = pointers_for(stored.segments), stored.flattened()
    recipe = replace(Recipe.of(stored), segments=_segments(recipes))
    if any(places is not None for places in moved):
        order = (
            range(len(r.rows)) if p is None else p for r, p in zip(recipes, moved, strict=True)
        )
        rows = _end_to_end(list(order), starts[:-1])
        recipe = recipe.then("[<as in the inputs>]", rows, rows=SingleRows(rows))
    return recipe


def _segments(recipes: Sequence[Recipe]) -> Rows:
    own = [[len(recipe.rows)] if recipe.segments is None else recipe.segments for recipe in recipes]
    return np.concatenate(own).astype(np.int64)


def _end_to_end(lists: Sequence[RowList], shifts: Iterable[int]) -> Rows:
    count = sum(map(len, lists))
    remedy = "Join the inputs as they are stored, and choose rows with rows=."
    require_memory(f"The list of the {count:,} joined rows", 16 * count, remedy)
    return np.concatenate([spelled_out(rows) + n for rows, n in zip(lists, shifts, strict=True)])


def _one_source(recipes: Sequence[Recipe]) -> bool:
    """Say whether these are only other rows of one view, and few enough to list."""
    first = recipes[0]
    same = (
        r.stored is first.stored and _same(r.crop, first.crop) and _same(r.steps, first.steps)
        for r in recipes
    )
    few = sum(len(recipe.rows) for recipe in recipes) <= _LISTED_ROWS
    return (
        len(recipes) > 1
        and all(same)
        and few
        and all(isinstance(r.rows, SingleRows) for r in recipes)
    )


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare crops or steps. Arrays and steps count as the same only if they are one object."""
    pairs = zip(first, second, strict=False)
    plain = (
        a is b or (type(a) is type(b) and type(a) in (int, range) and a == b) for a, b in pairs
    )
    return len(first) == len(second) and all(plain)


def _rows_of_one(recipes: Sequence[Recipe]) -> Recipe:
    """Return them as one choice of its rows, so that its files are opened once."""
    rows = _end_to_end([recipe.rows.chosen for recipe in recipes], [0] * len(recipes))
    text = f" and {len(recipes) - 1} more choices of its rows"
    segments = _segments(recipes)
    return recipes[0].then(text, rows, segments, rows=SingleRows(compact(rows)), segments=segments)


def _windowed_alike(recipes: Sequence[Recipe]) -> bool:
    """Say whether these are all the windows of their rows, and made with the same arguments."""
    forms = set()
    for recipe in recipes:
        windows, pads = recipe.windows, [step for step in recipe.steps if isinstance(step, Pad)]
        if (
            not isinstance(recipe.rows, Windows)
            or windows is None
            or windows.episodes.rows is None
            or not is_all(windows.chosen, windows.firsts[-1])
        ):
            return False
        if not isinstance(windows.offsets, int | range) or (
            pads and recipe.steps[-1] is not pads[0]
        ):
            return False
        padding = pads and (repr(pads[0].value), recipe.dtype, repr(recipe.categories))
        forms.add((windows.size, windows.stride, windows.pad, windows.offsets, padding or None))
    return len(forms) == 1


def _windows_of_joined(recipes: Sequence[Recipe], join: str | None) -> Recipe:
    """Join first and window afterwards, so that the buffer holds rows and not windows."""
    each = [recipe.windows for recipe in recipes if recipe.windows]
    pad = next((step for step in recipes[0].steps if isinstance(step, Pad)), None)
    unwindowed = [
        replace(
            r,
            rows=SingleRows(cast(Any, w.episodes.rows)),
            steps=r.steps[: -1 if pad else None],
            segments=None,
        )
        for r, w in zip(recipes, each, strict=True)
    ]
    joined = concatenated(unwindowed, join)
    lengths, first = np.concatenate([w.episodes.lengths for w in each]), each[0]
    episodes = Episodes.of_rows(joined.stored.outline.shape[0], joined.rows.chosen, lengths)
    windows = replace(
        Windows.over(episodes, first.size, first.stride, first.pad), offsets=first.offsets
    )
    text = f".windows({first.size}, <as in the inputs>)"
    details = lengths, first.stride, first.pad, first.offsets, pad and pad.value.tolist()
    return joined.then(text, *details, step=pad, rows=windows, segments=_segments(recipes))


def _patched_alike(recipes: Sequence[Recipe]) -> bool:
    """Say whether these are patches as they were cut, with the same arguments but for `at`."""
    forms = set()
    for recipe in recipes:
        patches, cut = recipe.patches, recipe.cut_from
        if patches is None or cut is None or cut.digest != recipe.digest:
            return False
        padding = cut.pad_value is not None and (repr(cut.pad_value), repr(recipe.categories))
        forms.add((recipe.shape[1:], patches.size, patches.stride, patches.listed is None, padding))
    return len(forms) == 1


def _patches_of_joined(recipes: Sequence[Recipe], join: str | None) -> Recipe:
    """Join first and cut afterwards, so that the buffer holds tiles and not patches."""
    cuts = [recipe.cut_from for recipe in recipes if recipe.cut_from]
    each = [recipe.patches for recipe in recipes if recipe.patches is not None]
    wholes = [cut.recipe for cut in cuts]
    joined, forms = None, {(whole.shape[1:], repr(whole.columns)) for whole in wholes}
    if len(forms) == 1 and not any(whole.unlike for whole in wholes):
        with suppress(ValueError):  # Their coordinates may differ, since patches have none.
            joined = concatenated(wholes, join)
    joined = joined or Recipe.of(_UnlikeConcat(wholes, join))
    stride, listed = None, None
    if each[0].listed is None:
        stride = each[0].stride
    else:
        listed = np.concatenate([cast(Rows, patches.listed) for patches in each])
        starts = pointers_for(np.array([len(whole.rows) for whole in wholes]))[:-1]
        listed[:, 0] += starts.repeat(list(map(len, each)))
    found = patched(joined, each[0].size, stride, listed, cuts[0].pad_value, wholes)
    return replace(found, segments=_segments(recipes))


def _tables(recipes: Sequence[Recipe]) -> bool:
    """Say whether these are columns with names, of which some have dtypes of their own."""
    some = any(recipe.stored.tabular and not recipe.steps for recipe in recipes)
    return some and all(recipe.columns and recipe.kind == "dense" for recipe in recipes)


def _shared_columns(recipes: Sequence[Recipe]) -> Sequence[Recipe]:
    """Drop from tables what an inner join would, since it has no say in their dtype."""
    if not _tables(recipes):
        return recipes
    names = [recipe.columns or [] for recipe in recipes]
    everywhere = set(names[0]).intersection(*names)
    shared = [name for name in names[0] if name in everywhere]
    once = all(len(set(own)) == len(own) for own in names)
    with suppress(TypeError, ValueError):  # Columns that cannot be side by side are refused later.
        if shared and once and all(isinstance(name, str) for name in shared):
            return [by_name(recipe, shared) for recipe in recipes]
    return recipes


class _Concat(Stored):
    def __init__(self, recipes: Sequence[Recipe], how: str | None) -> None:
        self._recipes, self._how = recipes, how
        self._depth: int = 1 + max(getattr(recipe.stored, "_depth", 0) for recipe in recipes)
        self._inputs = [Derived(_packed(recipe)) for recipe in recipes]
        self.tabular = _tables(recipes)
        self.paths = tuple(path for recipe in recipes for path in recipe.stored.paths)
        self.padded = any(recipe.padded for recipe in recipes)
        self.transposed = any(recipe.stored.transposed for recipe in recipes)
        self.in_open_file = any(each.in_open_file for each in self._inputs)
        segments = [len(recipe.rows) for recipe in recipes]
        super().__init__(
            f"concat of {len(recipes)} inputs", self.join.outline, segments, self.join.unpack
        )

    def flattened(self) -> _Concat:
        """Return it, or if it is deep the same rows as one join of the inputs of its inputs."""
        if self._depth < _MOST_DEPTH:
            return self
        recipes = [each for recipe in self._recipes for each in self._inputs_of(recipe)]
        with suppress(ValueError):  # Pieces may agree with their own join, and not with each other.
            if (flat := _Concat(recipes, self._how)).outline.dtype == self.outline.dtype:
                return flat
        return self

    def _inputs_of(self, recipe: Recipe) -> Iterator[Recipe]:
        inner = recipe.stored
        if not (isinstance(inner, _Concat) and recipe.bare and inner._how == self._how):
            yield recipe
            return
        for each in inner._recipes:
            yield from self._inputs_of(each)

    @cached_property
    def join(self) -> Join:
        pieces = []
        for place, (recipe, each) in enumerate(zip(self._recipes, self._inputs, strict=True)):
            unpack = None if each.recipe is recipe else recipe.stored.unpack
            runs = unpack.runs_in(recipe.rows) if unpack else None
            pieces.append(Part(f"input {place} ({each.name})", self._outline_of(each), runs))
        return Join.of(pieces, self._how)

    def _outline_of(self, each: Derived) -> Outline:
        return replace(each.outline, meaning=each.meaning)

    def _labelled(self) -> Meaning:
        return self.join.outline.meaning

    def _wanted_of(self, place: int, wanted: Wanted) -> Wanted:
        files, more = divmod(wanted.held_files, len(self._inputs))
        return self.join.wanted_of(place, replace(wanted, held_files=files + (place < more)))

    def open_parts(self, title: str, wanted: Wanted) -> list[Source]:
        return [
            self.join.made_alike(title, place, part, wanted)
            for place, each in enumerate(self._inputs)
            for part in each.open_parts(title, self._wanted_of(place, wanted))
        ]

    def open(self, title: str, wanted: Wanted) -> Source:
        sources = []
        for place, each in enumerate(self._inputs):
            source = each.open(title, self._wanted_of(place, wanted))
            sources.append(self.join.made_alike(title, place, source, wanted))
        joined = join_sources(sources, "inputs", direct=len(sources) <= _FEW_INPUTS)
        sharers = max(Counter(recipe.stored.identity for recipe in self._recipes).values())
        if sharers > 1 and joined not in sources:
            joined.hints = replace(joined.hints, sharers=sharers * joined.hints.sharers)
        return joined

    def origin(self) -> Origin:
        names, files = zip(*(each.origin() for each in self._inputs), strict=True)
        return Origin([*names, self._how], None if None in files else [f for e in files for f in e])

    def of_columns(self, names: str | list[str]) -> Stored:
        joined = self.meaning.columns.names if self.meaning.columns else ()
        wanted, recipes = [names] if isinstance(names, str) else names, []
        for place, recipe in enumerate(self._recipes):
            # A table that was joined by position may have other names.
            places = range(len(joined)) if self.join.places is None else self.join.places[place]
            own = [(recipe.columns or [])[places[joined.index(name)]] for name in wanted]
            recipes.append(by_name(recipe, own[0] if isinstance(names, str) else own))
        return _Concat(recipes, "position")


class _UnlikeConcat(_Concat):
    """Inputs whose rows differ in shape, to be cut into patches."""

    def __init__(self, recipes: Sequence[Recipe], how: str | None) -> None:
        # Unpacking moves after a join only for rows that ascend.
        super().__init__([r if r.rows.ascends else as_stored(r) for r in recipes], how)
        self.shapes = [
            shape
            for recipe in recipes
            for shape in (
                recipe.stored.shapes if recipe.unlike else [recipe.shape[1:]] * len(recipe.rows)
            )
        ]

    def _outline_of(self, each: Derived) -> Outline:
        meaning = replace(each.outline.meaning, columns=None, axes=())
        return replace(each.outline, shape=each.outline.shape[:1], meaning=meaning)

    def _wanted_of(self, place: int, wanted: Wanted) -> Wanted:
        every = tuple(map(range, self._inputs[place].outline.shape[1:]))
        return replace(super()._wanted_of(place, wanted), axes=every)


def _packed(recipe: Recipe) -> Recipe:
    """Return it with its stored values, if those can be unpacked after the join.

    Then the buffer holds the smaller numbers, and a gap in integers reaches any later step.
    """
    if not recipe.steps or not recipe.only_unpacks or not isinstance(recipe.rows, SingleRows):
        return recipe
    stored = recipe.stored.outline
    return replace(recipe, steps=(), dtype=stored.dtype, nullable=stored.nullable)
