"""Raw arrays in files of our own, through memory maps."""

from __future__ import annotations

import mmap
import os
from collections.abc import Hashable

import numpy as np

from ndbatch.arrays import Array, DType, Rows, index_dtype, pointers_for
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec, RaggedRows, RaggedSpec
from ndbatch.sources.hdf5.handle import stamp
from ndbatch.sources.hdf5.memory_map import map_bytes
from ndbatch.sources.memory.csr import check_indices, check_pointers
from ndbatch.sources.outline import Outline
from ndbatch.sources.pages import request_from_map
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.strided import Reshape, Strided

_HINTS = Hints("memory map of its cache", paged=True, stable=True, threads=2)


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


class MappedRagged(Source):
    """Rows of these `lengths`."""

    spec: RaggedSpec

    def __init__(self, file: MappedFile, lengths: Rows, outline: Outline) -> None:
        pointers, trailing = pointers_for(lengths), outline.shape[2:]
        shape = (len(lengths), int(lengths.max()), *trailing)
        pad_value = np.array(outline.pad_value, outline.dtype)
        super().__init__(
            RaggedSpec(shape, outline.dtype, pointers, pad_value), _HINTS, reads=[file]
        )
        values = file.array(outline.dtype).reshape(pointers[-1], *trailing)
        self._rows = RaggedRows(values, pointers[:-1], pointers[1:], pad_value)

    def take(self, rows: Rows) -> Column:
        self.check()
        return self._rows.take(rows)

    def request(self, starts: Rows, stops: Rows) -> int:
        pointers = self.spec.pointers
        return request_from_map(self._rows.values, pointers[starts], pointers[stops])


class MappedMatrix(Source):
    """Sparse rows of these `lengths`, whose indices are sorted and have no duplicates."""

    spec: CsrSpec

    def __init__(
        self, title: str, files: list[MappedFile], lengths: Rows, outline: Outline
    ) -> None:
        pointers = pointers_for(lengths)
        pointers = pointers.astype(index_dtype(pointers[-1], *outline.shape))
        super().__init__(
            spec := CsrSpec(outline.shape, outline.dtype, pointers, outline.sparse_class),
            _HINTS,
            reads=files,
        )
        data, indices = (
            files[0].array(spec.working_dtype),
            files[1].array(index_dtype(spec.shape[1])),
        )
        check_pointers(title, pointers, spec.shape[0], min(len(data), len(indices)))
        self._title, self._rows = title, Csr(spec, data, indices, pointers, canonical=True)

    def take(self, rows: Rows) -> Column:
        self.check()
        column = self._rows.take(rows)
        indices = column.indices
        if len(indices) and indices.view(f"u{indices.itemsize}").max() >= self.spec.shape[1]:
            check_indices(self._title, indices, self.spec.shape[1])  # Negative ones look large.
        return column

    def request(self, starts: Rows, stops: Rows) -> int:
        runs = self.spec.offsets(starts), self.spec.offsets(stops)
        return sum(request_from_map(a, *runs) for a in (self._rows.data, self._rows.indices))
