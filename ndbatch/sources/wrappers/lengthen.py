"""An array that is longer than what was stored of it, as a netCDF variable can be."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ndbatch.arrays import Rows, picked
from ndbatch.columns import Dense, DenseSpec, dense_array
from ndbatch.sources.protocol import JOB_BYTES, Source


def lengthened(source: Source, shape: tuple[int, ...], fill: Any) -> Source:
    """Return dense rows of `shape`, with `fill` beyond the source's end on any axis."""
    return source if shape == source.spec.shape else _Lengthened(source, shape, fill)


class _Lengthened(Source):
    def __init__(self, inner: Source, shape: tuple[int, ...], fill: Any) -> None:
        self._inner, self._fill = inner, fill
        spec, piece = DenseSpec(shape, inner.spec.dtype), inner.pieces[0]
        hints = replace(inner.hints, work_bytes=inner.hints.work_bytes + 2 * JOB_BYTES)
        pieces = [replace(piece, spec=spec)]
        super().__init__(spec, hints, reads=[inner], groups=inner.groups, pieces=pieces)

    def take(self, rows: Rows) -> Dense:
        out = np.full((len(rows), *self.spec.shape[1:]), self._fill, self.spec.dtype)
        count, *sides = self._inner.spec.shape
        if (stored := rows < count).any() and all(sides):
            picked(out, [*map(range, sides)])[stored] = dense_array(self._inner.take(rows[stored]))
        return Dense(out)

    def request(self, starts: Rows, stops: Rows) -> int:
        stops = np.minimum(stops, self._inner.spec.shape[0])
        stored = starts < stops
        return self._inner.request(starts[stored], stops[stored]) if stored.any() else 0
