"""Raw arrays in files of our own, through memory maps."""

from __future__ import annotations

import mmap
import os
from collections.abc import Hashable

import numpy as np

from ndbatch.arrays import Array, DType, Rows, index_dtype, pointers_for
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec
from ndbatch.sources.memory.columns import ColumnSource
from ndbatch.sources.memory.csr import check_indices, check_pointers
from ndbatch.sources.outline import Outline
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.ragged import ragged_source
from ndbatch.sources.strided import Reshape, Strided
from ndbatch.storage.bytes import stamp
from ndbatch.storage.pages import map_bytes, request_from_map

_HINTS = Hints("memory map of its cache", paged=True, stable=True, threads=2, cached=True)


class MappedFile:
    """A whole file. Unless it is `held_open` it takes no descriptor, and gets no requests."""

    notices_writes = held_open = True

    def __init__(self, path: str, held_open: bool) -> None:
        self._path = path
        self.identity: Hashable = path
        with open(path, "rb") as file:
            self._stat = os.fstat(file.fileno())
            self._bytes = np.empty(0, np.uint8)
            if self._stat.st_size and (held_open or os.name != "posix"):
                self._bytes = np.frombuffer(
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8
                )
            elif self._stat.st_size:
                self._bytes = map_bytes(file.fileno(), 0, self._stat.st_size)

    def array(self, dtype: DType) -> Array:
        """Return its values."""
        return np.ndarray(len(self._bytes) // max(1, dtype.itemsize), dtype, self._bytes)

    def is_current(self) -> bool:
        """Say whether the path still leads to this file, as it was when it was mapped."""
        now = os.stat(self._path)
        return os.path.samestat(now, self._stat) and stamp(now) == stamp(self._stat)

    def check(self) -> None:
        """Raise if it has been written to. If it was cut short, its map would die of SIGBUS."""
        try:
            now = os.stat(self._path)
        except OSError:
            return  # A map outlives its file's name.
        if stamp(now) != stamp(self._stat) and os.path.samestat(now, self._stat):
            raise OSError(
                f"Cannot read {self._path!r}: it has been cut short or written to. Call "
                ".cache() again."
            )

    def stamp(self) -> None:
        """It needs none, since `check` refuses any change."""

    def close(self) -> None:
        """Its map ends with the last array that uses it."""


class MappedArray(Strided):
    """Dense rows."""

    def __init__(self, file: MappedFile, spec: DenseSpec) -> None:
        super().__init__(spec, _HINTS, reads=[file])
        self._array = file.array(spec.dtype).reshape(spec.shape)

    def array(self) -> Array:
        self.check()
        return self._array

    def take(self, rows: Rows) -> Dense:
        return Dense(self.array().take(rows, 0))

    def request(self, starts: Rows, stops: Rows) -> int:
        return request_from_map(self._array, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return request_from_map(reshape(self._array), starts, stops)


def mapped_ragged(file: MappedFile, lengths: Rows, outline: Outline) -> Source:
    """Return rows of these `lengths`."""
    pointers = pointers_for(lengths)
    values = file.array(outline.dtype).reshape(pointers[-1], *outline.shape[2:])
    rows = ragged_source(values, pointers, np.array(outline.pad_value, outline.dtype))
    return ColumnSource(rows.spec, rows.column, _HINTS, [file])


class MappedMatrix(ColumnSource):
    """Sparse rows of these `lengths`, whose indices are sorted and have no duplicates."""

    spec: CsrSpec

    def __init__(
        self, title: str, files: list[MappedFile], lengths: Rows, outline: Outline
    ) -> None:
        pointers = pointers_for(lengths)
        pointers = pointers.astype(index_dtype(pointers[-1], *outline.shape))
        spec = CsrSpec(outline.shape, outline.dtype, pointers, outline.sparse_class)
        data, indices = (
            files[0].array(spec.working_dtype),
            files[1].array(index_dtype(spec.shape[1])),
        )
        check_pointers(title, pointers, spec.shape[0], min(len(data), len(indices)))
        super().__init__(spec, Csr(spec, data, indices, pointers, canonical=True), _HINTS, files)
        self._title = title

    def take(self, rows: Rows) -> Column:
        column = super().take(rows)
        assert isinstance(column, Csr)
        indices = column.indices
        if len(indices) and indices.view(f"u{indices.itemsize}").max() >= self.spec.shape[1]:
            check_indices(self._title, indices, self.spec.shape[1])  # Negative ones look large.
        return column
