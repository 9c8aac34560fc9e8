"""Some places on the later axes of dense rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndbatch.arrays import (
    Array,
    RowList,
    Rows,
    ascends,
    count_below,
    distinct,
    is_all,
    picked,
    spelled_out,
    within,
)
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.protocol import Crop, Source
from ndbatch.sources.strided import Reshaped, Strided
from ndbatch.sources.wrappers.base import Wrapper


def cropped(source: Source, axes: Sequence[RowList]) -> Source:
    """Return a source of the places `axes[k]`, in any order, on each later axis `k`."""
    spec = source.spec
    if all(map(is_all, axes, spec.shape[1:])):
        return source
    assert isinstance(spec, DenseSpec)
    if isinstance(source, Strided) and all(isinstance(places, range) for places in axes):
        return Reshaped(source, lambda a: picked(a, axes), spec.cropped(axes), source.pieces)
    return _Cropped(source, spec.cropped(axes), axes)


class _Cropped(Wrapper):
    def __init__(self, inner: Source, spec: DenseSpec, axes: Sequence[RowList]) -> None:
        super().__init__(inner, spec)
        self._axes = axes
        if inner.chunk_starts and all(map(len, axes)) and all(map(ascends, axes)):
            self.chunk_starts = list(map(_chunk_starts, axes, inner.chunk_starts))

    def take(self, rows: Rows) -> Dense:
        out = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        self._read(rows, self._axes, out)
        return Dense(out)

    def read_into(self, rows: RowList, out: Array) -> None:
        self._read(spelled_out(rows), self._axes, out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        self._read(rows, list(map(within, self._axes, crop)), out)

    def request(self, starts: Rows, stops: Rows) -> int:
        if not all(self.spec.shape):
            return 0
        return self.inner.request_crop(starts, stops, [distinct(a)[0] for a in self._axes])

    def _read(self, rows: Rows, axes: Sequence[RowList], out: Array) -> None:
        if not out.size:
            return
        crop, order = zip(*map(distinct, axes), strict=True)
        if all(map(is_all, order, map(len, crop))):
            return self.inner.read_crop(rows, crop, out)
        self.inner.read_crop(rows, crop, read := np.empty((len(rows), *map(len, crop)), out.dtype))
        out[...] = picked(read, order)


def _chunk_starts(places: RowList, starts: RowList) -> Rows:
    """Return which of the ascending `places` are the first in their chunks."""
    first, end = count_below(starts, np.array([places[0], places[-1]]) + 1).tolist()
    return np.unique(np.append(0, count_below(places, spelled_out(starts[first:end]))))
