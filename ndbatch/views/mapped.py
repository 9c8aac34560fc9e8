"""`View.map`: rows that the user's function makes of the same rows of some views."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, Rows, unmasked
from ndbatch.sources import Source
from ndbatch.sources.memory import ArraySource
from ndbatch.sources.outline import UNSTAMPED, Origin, Outline
from ndbatch.text import a_type
from ndbatch.views.derived import as_dense, source_of
from ndbatch.views.index import on_axis
from ndbatch.views.open import read
from ndbatch.views.recipe import Recipe, Stored, Wanted
from ndbatch.views.row_maps import SingleRows
from ndbatch.views.stored import digest_of

# So many values of the first row are remembered. Sums may round differently in a larger array.
_SAMPLED_VALUES, _TOLERANCE = 256, 0.01


def mapped(fn: Any, recipes: Sequence[Recipe]) -> Recipe:
    """Return the recipe for what `fn` makes of these."""
    form = f"fn({', '.join(['rows'] * len(recipes))})"
    arguments.takes("fn", arguments.function("fn", fn, form), len(recipes), form)
    first, inputs = recipes[0], [as_dense(recipe) for recipe in recipes]
    for recipe in inputs:
        if recipe.kind != "dense":
            raise TypeError(
                f"{recipe.name} is {recipe.kind}, and map() needs rows of one shape. Apply the "
                "function to its batches, with transform=."
            )
        if len(recipe.rows) != len(first.rows):
            raise ValueError(
                f"{recipe.name} has {len(recipe.rows)} rows, and {first.name} has "
                f"{len(first.rows)}. map() needs as many in each input."
            )
    if not len(first.rows):
        raise ValueError(f"{first.name} has no rows, and map() needs one to learn its result from.")
    ascending, places = first.ascending()
    if places is None or len(ascending.rows) < len(first.rows):
        return Recipe.of(_Mapped(fn, inputs, first.name)).divided_as(first)
    # Beneath windows or patches the rows of a chunk are mapped together, so any other order comes
    # after the function.
    order = places if isinstance(places, range) else places.argsort()
    stored = _Mapped(fn, [on_axis(recipe, 0, order) for recipe in inputs], first.name)
    moved = Recipe.of(stored).then("[<as in its input>]", places, rows=SingleRows(places))
    return moved.divided_as(first)


class _Mapped(Stored):
    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Recipe], name: str) -> None:
        self._fn, self.inputs, self.name = fn, inputs, f"{name}.map()"
        first = self._called([read(on_axis(recipe, 0, 0)) for recipe in inputs])
        shape, self._digest = (len(inputs[0].rows), *first.shape[1:]), digest_of(ArraySource(first))
        super().__init__(self.name, Outline("dense", shape, first.dtype))
        self._sample = _sample(first[0])
        self.in_open_file = any(recipe.stored.in_open_file for recipe in inputs)
        self.paths, self.padded = inputs[0].stored.paths, any(recipe.padded for recipe in inputs)

    def made_of(self, arrays: Sequence[Array], rows: Rows) -> Array:
        place = int(rows.argmin())
        checked = len(rows) > 1 and not rows[place] and self._sample.size
        alone = [array[place : place + 1].copy() for array in arrays] if checked else None
        values, first = self._called(arrays), self.outline
        if (values.shape[1:], values.dtype) != (first.shape[1:], first.dtype):
            raise ValueError(
                f"The function of {self.name} gave rows of {values.shape[1:]} {values.dtype}, and "
                f"for the first row {first.shape[1:]} {first.dtype}. Give every row the same."
            )
        # The input may have been edited since, so a difference is tried again before it counts.
        differs = alone and not _close(_sample(values[place]), self._sample)
        if (
            alone
            and differs
            and not _close(_sample(values[place]), _sample(self._called(alone)[0]))
        ):
            raise ValueError(
                f"The function of {self.name} gives a row other values among others than alone. "
                "It must treat each row by itself: work out any mean or maximum beforehand, and "
                "draw random numbers in a transform."
            )
        return values

    def open(self, title: str, wanted: Wanted) -> Source:
        return source_of(title, Recipe.of(self), wanted)

    def origin(self) -> Origin:
        names, files = zip(*(recipe.stored.known_by() for recipe in self.inputs), strict=True)
        digests = [recipe.digest.hex() for recipe in self.inputs]
        stamps = [UNSTAMPED, *(stamp for own in files for stamp in own or ())]
        return Origin([*names, *digests, "map", str(self.outline), self._digest], stamps)

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # Unlike pickle it takes lambdas. It is slow to import.

        return super().__getstate__() | {"_fn": cloudpickle.dumps(self._fn)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fn=pickle.loads(state["_fn"]))

    def _called(self, arrays: Sequence[Array]) -> Array:
        title, count = f"The function of {self.name}", len(arrays[0])
        try:
            given = self._fn(*arrays)
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError(f"{title} raised StopIteration") from error
        if isinstance(given, tuple) or not (isinstance(given, list) or hasattr(given, "__array__")):
            raise TypeError(f"{title} gave {a_type(given)}. Return one array: map once for each.")
        # A copy, since it may be an array that the function keeps.
        values = np.array(unmasked(f"The result of {self.name}", given), order="C")
        if values.shape[:1] != (count,):
            raise ValueError(
                f"{title} gave the shape {values.shape} for {count} rows. It gets rows on the "
                "first axis, and must return as many there: stack channels with axis=1."
            )
        return values


def _sample(row: Array) -> Array:
    """Return some of a row's values if they are floats, as those of a wrong normalisation are."""
    values = np.ravel(row)
    if values.dtype.kind != "f":
        return np.empty(0)
    return values[:: 1 + len(values) // _SAMPLED_VALUES].astype(np.float64)


def _close(first: Array, second: Array) -> bool:
    room = _TOLERANCE * max(1, np.abs(second[np.isfinite(second)]).max(initial=0))
    return bool(np.allclose(first, second, 0, room, equal_nan=True))
