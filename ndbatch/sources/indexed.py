"""Anything else with `shape`, `dtype` and row indexing, such as a zarr array."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, numpy_dtype
from ndbatch.sources.base import SlowSource, rows_first


class IndexedSource(SlowSource):
    """An array-like, asked for ascending rows without repeats, by one thread at a time."""

    def __init__(self, title: str, array: Any, axis: int) -> None:
        self._title, self._array, self._axis = title, array, axis
        self._lock = threading.Lock()
        self.shape = rows_first(tuple(map(int, array.shape)), axis)
        try:
            self.dtype = numpy_dtype(array.dtype)
        except TypeError as error:
            raise TypeError(
                f"{title} has dtype {array.dtype!r}, which numpy does not know ({error}). "
                "Convert it to a numpy array first."
            ) from None
        chunks = getattr(array, "chunks", None)
        chunk_rows = chunks[axis] if isinstance(chunks, tuple) and len(chunks) > axis else None
        self.unit_rows = max(1, chunk_rows) if isinstance(chunk_rows, int) else 1
        # An object that we know nothing about may be tied to the thread that made it.
        self.useful_threads = int(isinstance(chunk_rows, int))
        self.stable = getattr(array, "read_only", False) is True
        self.route = f"indexing of a {type(array).__name__}, a span at a time"
        self._get: Callable[[IndexedSource, Rows], Array] | None = None

    def read(self, rows: Rows, out: Array, slots: Rows) -> None:
        unique, places = np.unique(rows, return_inverse=True)
        with self._lock:
            values = self._checked(unique, self._indexing(unique[:1])(self, unique))
        out[slots] = values if len(unique) == len(rows) else values[places]

    def _indexing(self, row: Rows) -> Callable[[IndexedSource, Rows], Array]:
        """Find, once, whether the object takes many rows at a time."""
        if self._get is None:
            with suppress(TypeError, IndexError, KeyError, ValueError, NotImplementedError):
                pair = np.unique(np.append(row, min(row[0] + 1, self.shape[0] - 1)))
                self._checked(pair, self._together(pair))
                self._get = IndexedSource._together
            self._get = self._get or IndexedSource._one_by_one
        return self._get

    def _together(self, rows: Rows) -> Array:
        values = getattr(self._array, "oindex", self._array)[self._key(rows)]
        return np.moveaxis(np.asarray(values), self._axis, 0)

    def _one_by_one(self, rows: Rows) -> Array:
        return np.stack([np.asarray(self._array[self._key(row)]) for row in rows.tolist()])

    def _key(self, rows: Rows | int) -> Any:
        return (*[slice(None)] * self._axis, rows) if self._axis else rows

    def _checked(self, rows: Rows, values: Array) -> Array:
        shape = (len(rows), *self.shape[1:])
        if values.shape != shape or not self._fits(values):
            raise ValueError(
                f"{self._title} gave shape {values.shape} and dtype {values.dtype} for "
                f"{len(rows)} rows, but declares {shape} and {self.dtype}. "
                "Make its `shape` and `dtype` agree with its indexing."
            )
        return values

    def _fits(self, values: Array) -> bool:
        if values.dtype == self.dtype or self.dtype.kind == "O":
            return True
        # Python numbers arrive as 64-bit types whatever was declared; they fit if nothing changes.
        with np.errstate(all="ignore"), suppress(TypeError, ValueError):
            cast = values.astype(self.dtype)
            return bool(((cast == values) | ((cast != cast) & (values != values))).all())
        return False
