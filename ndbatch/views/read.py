"""Reading all of a view."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ndbatch.arrays import as_slice, pointers_for, scipy_holds
from ndbatch.columns import Column, Csr, RaggedRows, dense_array
from ndbatch.limits import require_memory
from ndbatch.reading.rows import scan_view
from ndbatch.sources.ragged import ragged_of
from ndbatch.views.open import open_recipes
from ndbatch.views.recipe import Recipe


def scan(recipe: Recipe) -> Iterator[Column]:
    """Yield all the rows, about a megabyte at a time."""
    if len(recipe.rows):
        (view,) = open_recipes([(recipe.name, recipe)])
        with closing(view.source):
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
