"""Anything else with `shape`, `dtype` and row indexing, such as a zarr array."""

from __future__ import annotations

import itertools
import os
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, numpy_dtype, unmasked
from ndbatch.sources.base import DirectSource, Request, SlowSource, Source, rows_first


def open_indexed(title: str, array: Any, axis: int) -> Source:
    """Return the source for an array-like, by whether it takes many rows at a time."""
    many = _ManyRows(title, array, axis)
    # An object that takes one row can answer an array of them with any error, or with its axes in
    # another order. A count that no other axis has shows the latter.
    count = next(n for n in itertools.count(2) if n not in many.shape[1:])
    if count <= many.shape[0]:
        with suppress(Exception):
            many.values(np.arange(count))
            return many
    return _RowByRow(title, array, axis)


class _Indexed(Source):
    """An array-like, which is used by one thread at a time."""

    def __init__(self, title: str, array: Any, axis: int) -> None:
        self._title, self._array, self._axis = title, array, axis
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork may inherit one taken.
        self.shape = rows_first(tuple(map(int, array.shape)), axis)
        try:
            self.dtype = numpy_dtype(array.dtype)
        except TypeError as error:
            raise TypeError(
                f"{title} has dtype {array.dtype!r}, which numpy does not know ({error}). "
                "Convert it to a numpy array first."
            ) from None
        self.thread_safe = False  # It may be tied to the thread that made it, as sqlite is.

    def _get(self, indexer: Any, rows: Rows | int, shape: tuple[int, ...]) -> Array:
        key = (*[slice(None)] * self._axis, rows) if self._axis else rows
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                values = unmasked(self._title, indexer[key])
            except StopIteration as error:  # It would look like the end of the epoch.
                raise RuntimeError(f"{self._title} raised StopIteration") from error
        if not isinstance(rows, int):
            values = np.moveaxis(values, self._axis, 0)
        if values.shape != shape or not self._fits(values):
            raise ValueError(
                f"{self._title} gave shape {values.shape} and dtype {values.dtype}, but declares "
                f"{shape} and {self.dtype}. Make its `shape` and `dtype` agree with its indexing."
            )
        return values

    def _fits(self, values: Array) -> bool:
        if values.dtype == self.dtype or self.dtype.kind == "O":
            return True
        # Python numbers arrive as 64-bit types whatever was declared; they fit if nothing changes.
        with np.errstate(all="ignore"), suppress(TypeError, ValueError):
            cast = values.astype(self.dtype)
            return bool(np.all((cast == values) | ((cast != cast) & (values != values))))
        return False


class _ManyRows(_Indexed, SlowSource):
    """It is asked for ascending rows without repeats."""

    def __init__(self, title: str, array: Any, axis: int) -> None:
        super().__init__(title, array, axis)
        self.route = f"indexing of a {type(array).__name__}, a span at a time"
        self.stable = getattr(array, "read_only", False) is True
        chunks = getattr(array, "chunks", None)
        chunk_rows = chunks[axis] if isinstance(chunks, tuple) and len(chunks) > axis else None
        if isinstance(chunk_rows, int):  # A chunked store, such as zarr.
            self.chunk_rows = self.unit_rows = max(1, chunk_rows)
            self.thread_safe, self.useful_threads = True, 1

    def values(self, rows: Rows) -> Array:
        indexer = getattr(self._array, "oindex", self._array)
        return self._get(indexer, rows, (len(rows), *self.shape[1:]))

    def read(self, request: Request, store: Array) -> None:
        # All at once, since we cannot tell the object to keep a chunk between two calls.
        rows, slots = map(np.concatenate, zip(*request.pieces(), strict=True))
        unique, places = np.unique(rows, return_inverse=True)
        store[slots] = self.values(unique)[places]


class _RowByRow(_Indexed, DirectSource):
    """It is asked for one row number at a time, so reading many batches at once gains nothing."""

    route = "indexing, a row at a time"
    most_batches = 1

    def take(self, rows: Rows) -> Array:
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, row in enumerate(rows.tolist()):
            taken[place, ...] = self._get(self._array, row, self.shape[1:])
        return taken
