"""Sources over rows that are in memory already."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Column, Dense, DenseSpec, RowSpec
from ndbatch.sources.protocol import File, Hints, Source
from ndbatch.sources.strided import Reshape, Strided
from ndbatch.storage.pages import map_of, request_from_map


class ColumnSource(Source):
    """All the rows, as one column, whose arrays may be maps of `files`."""

    def __init__(
        self, spec: RowSpec, column: Column, hints: Hints, files: Sequence[File] = ()
    ) -> None:
        super().__init__(spec, hints, reads=files)
        self.column = column

    def take(self, rows: Rows) -> Column:
        self.check()
        return self.column.take(rows)

    def request(self, starts: Rows, stops: Rows) -> int:
        return sum(request_from_map(*runs) for runs in self.column.places(starts, stops))


class ArraySource(Strided):
    """A numpy array or memory map, of any strides or byte order. It is never copied whole."""

    def __init__(self, array: Array, axis: int = 0, missing: Array | None = None) -> None:
        paged = map_of(array) is not None
        route = "memory map" if paged else "in memory"
        hints = Hints(route, in_memory=not isinstance(array, np.memmap), paged=paged)
        self._array = array = np.moveaxis(np.asarray(array), axis, 0)
        missing = np.moveaxis(missing, axis, 0) if missing is not None and missing.any() else None
        super().__init__(DenseSpec(array.shape, array.dtype, missing=missing), hints, reads=())
        # np.take copies a non-contiguous or unaligned array whole before it gathers.
        self._takes = array.flags.c_contiguous and array.flags.aligned

    def array(self) -> Array:
        return self._array

    def take(self, rows: Rows) -> Dense:
        array = self._array
        return Dense(array.take(rows, 0) if self._takes else np.ascontiguousarray(array[rows]))

    def request(self, starts: Rows, stops: Rows) -> int:
        return request_from_map(self._array, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return request_from_map(reshape(self._array), starts, stops)
