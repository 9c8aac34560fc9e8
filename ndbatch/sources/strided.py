"""Rows that numpy can index where they lie: in memory, or in a map of a file."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from ndbatch.arrays import Array, Rows, picked
from ndbatch.columns import Dense, DenseSpec
from ndbatch.columns.memory import gather_crop, window_gatherer
from ndbatch.sources.protocol import Crop, Source
from ndbatch.storage.pieces import Piece

#: Returns a numpy view of an array.
Reshape = Callable[[Array], Array]


class Strided(Source):
    """Any part of it can be read without touching the rest."""

    spec: DenseSpec

    @abstractmethod
    def array(self) -> Array:
        """Return all the rows, without reading them."""

    @abstractmethod
    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        """As `request`, for the rows of a view of `array()`."""

    def window_gatherer(self, length: int) -> Callable[[Rows], Array]:
        if self._files:  # They are checked before each gather.
            return lambda starts: window_gatherer(self.array(), length)(starts)
        return window_gatherer(self.array(), length)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        out[...] = gather_crop(self.array(), rows, crop)

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        box = [each if isinstance(each, range) else range(each[0], each[-1] + 1) for each in crop]
        return self.request_reshaped(lambda array: picked(array, box), starts, stops)


class Reshaped(Strided):
    """A numpy view of another strided source."""

    def __init__(
        self, inner: Strided, reshape: Reshape, spec: DenseSpec, pieces: tuple[Piece, ...]
    ) -> None:
        super().__init__(spec, inner.hints, reads=[inner], pieces=pieces)
        self._inner, self._reshape = inner, reshape

    def array(self) -> Array:
        return self._reshape(self._inner.array())

    def take(self, rows: Rows) -> Dense:
        return Dense(np.ascontiguousarray(self.array()[rows]))

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._inner.request_reshaped(self._reshape, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return self._inner.request_reshaped(lambda a: reshape(self._reshape(a)), starts, stops)
