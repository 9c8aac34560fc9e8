"""Datasets of variable-length numbers, as ragged rows."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, DType, Rows, is_number
from ndbatch.sources.base import JOB_BYTES, Request, SlowSource, runs_of
from ndbatch.sources.csr import pointers_for, row_lengths
from ndbatch.sources.hdf5 import allow
from ndbatch.sources.hdf5.filters import Decoder
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.index import stored_raw
from ndbatch.sources.hdf5.vetting import Vetting, stored_size
from ndbatch.sources.ragged import RaggedStore, check_layout

# Reading this many rows more costs about as much as one more call of h5py.
_SLAB_ROWS = 8


def values_dtype(dataset: Any) -> DType | None:
    """Return the dtype of the values in a dataset's variable-length rows, if it has such rows."""
    base = h5py.check_vlen_dtype(dataset.dtype)
    return None if base in (None, str, bytes) else np.dtype(base)


class VlenSource(SlowSource):
    """The values lie in heaps that only libhdf5 can walk. The dataset itself holds the lengths."""

    route = "HDF5 through h5py, because its rows differ in length"
    ragged = True
    useful_threads = 1  # h5py has one lock.

    def __init__(self, title: str, handle: Handle, dtype: DType, layout: str) -> None:
        dataset = handle.dataset
        if dataset.ndim != 1 or not is_number(dtype):
            raise TypeError(
                f"{title}, {handle}, has shape {dataset.shape} and variable-length elements of "
                f"{dtype}. Only one axis of rows of numbers can be batched: store it that way."
            )
        if not dtype.isnative:
            raise TypeError(
                f"{title}, {handle}, has variable-length rows in a foreign byte order ({dtype}), "
                "which h5py reads wrongly. Store them in this machine's order."
            )
        check_layout(title, layout)
        self._handle, self._vetting = handle, Vetting(handle, 0)
        self.stable = handle.read_only and not dataset.is_virtual
        self.unit_rows = dataset.chunks[0] if dataset.chunks else _SLAB_ROWS
        self.chunk_rows = self.unit_rows if dataset.chunks else None
        lengths = self._lengths()
        self._pointers = self.pointers = pointers_for(lengths)
        self.shape, self.dtype = (len(lengths), int(lengths.max(initial=0))), dtype

    @property
    def scratch_bytes(self) -> int:
        return 3 * JOB_BYTES  # A unit is read in pieces.

    def check(self) -> None:
        self._handle.check()

    def read(self, request: Request, store: RaggedStore) -> None:
        rows, slots = map(np.concatenate, zip(*request.pieces(), strict=True))
        ascending = rows.argsort()
        rows, slots = rows[ascending], slots[ascending]
        # One slice serves each run of near rows, up to about a job's bytes.
        runs = np.cumsum(np.diff(rows, prepend=rows[0]) > _SLAB_ROWS, dtype=np.int64)
        runs += self._pointers[rows] * self.dtype.itemsize // JOB_BYTES + rows // 2**12
        with self._handle.opened() as dataset:
            self._vetting.vet(dataset, request.units)
            for low, high in runs_of(runs):
                wanted = rows[low:high]
                values = dataset[wanted[0] : wanted[-1] + 1][wanted - wanted[0]]
                if list(map(len, values)) != row_lengths(self._pointers, wanted).tolist():
                    raise OSError("its rows have changed in length. Build a new iterator.")
                store.put(slots[low:high], values)

    def _lengths(self) -> Rows:
        count = len(self._handle.dataset)
        with suppress(allow.NotAllowed, ValueError):
            return np.concatenate(list(self._stored_lengths()), dtype=np.int64)[:count]
        # Then every row has to be read once.
        lengths, start, step = np.empty(count, np.int64), 0, 1
        with self._handle.opened() as dataset:
            self._vetting.vet(dataset, np.arange(-(-count // self.unit_rows)))
            while start < count:
                lengths[start : start + step] = found = list(
                    map(len, dataset[start : start + step])
                )
                start += step
                step = max(1, min(2 * step, 2**12, JOB_BYTES // (1 + max(found))))
        return lengths

    def _stored_lengths(self) -> Iterator[Array]:
        """Yield the lengths from the stored elements, each of which opens with its own."""
        dataset = self._handle.dataset
        size = stored_size(dataset)
        element = np.dtype({"names": ["length"], "formats": ["<u4"], "itemsize": size})
        if dataset.chunks is None:
            allow.direct_reading(self._handle)
            start = allow.contiguous_offset(self._handle, size)
            end = start + len(dataset) * size
            with self._handle.descriptor() as descriptor:
                for offset in range(start, end, size << 16):
                    stored = os.pread(descriptor, min(size << 16, end - offset), offset)
                    yield np.frombuffer(stored, element)["length"].copy()
            return
        allow.require(self._handle.read_only, "its chunks may not have been flushed")
        allow.require(allow.every_chunk_exists(dataset), "it is partly written")
        decoder = Decoder(dataset, size)
        allow.require(decoder.planes == 1, "its bytes are shuffled")
        with self._handle.opened():
            if not decoder.filtered:
                self._vetting.vet(dataset, np.arange(-(-len(dataset) // self.unit_rows)))
            for row in range(0, len(dataset), self.unit_rows):
                mask, stored = dataset.id.read_direct_chunk((row,))
                if decoder.filtered:
                    allow.require(not stored_raw(dataset, (row,), len(stored), decoder), "unsure")
                    (stored,) = decoder.decode([stored], mask)
                yield np.frombuffer(stored, element)["length"].copy()
