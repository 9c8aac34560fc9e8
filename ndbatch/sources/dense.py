"""numpy arrays, memory maps included."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import DirectSource


class DenseSource(DirectSource):
    """An array of any strides or byte order, which is never copied whole."""

    def __init__(self, array: Array, axis: int, categories: list[Any] | None = None) -> None:
        self.route = "memory map" if isinstance(array, np.memmap) else "in memory"
        self._array = np.moveaxis(np.asarray(array), axis, 0)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self.categories = categories
        # np.take copies a non-contiguous or unaligned array whole before it gathers.
        self._takes = self._array.flags.c_contiguous and self._array.flags.aligned

    def take(self, rows: Rows) -> Array:
        return self._array.take(rows, 0) if self._takes else np.ascontiguousarray(self._array[rows])
