"""Checking chunks before libhdf5 decodes them.

libhdf5 does not check the length that a chunk decodes to. From a short one it returns whatever
lay beyond in memory, or crashes.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows, ranges
from ndbatch.sources.hdf5 import allow_list
from ndbatch.sources.hdf5.chunk_index import list_chunks, stored_raw
from ndbatch.sources.hdf5.filters import Decoder
from ndbatch.sources.hdf5.handle import Handle


class ChunkVerifier:
    """Decodes each chunk once, the first time that its band is read, to see that it is whole."""

    def __init__(self, handle: Handle, axis: int) -> None:
        self._handle, self._axis = handle, axis
        # The corners of the chunks to check, sorted by band. `None` is all, and takes no memory.
        self._corners: Array | None = None
        self._unchecked = np.zeros(0, bool)
        self._listed = False

    def _list(self, dataset: Any) -> None:
        axis = self._axis
        # Where we cannot decode or list the chunks, libhdf5's word has to do.
        with suppress(allow_list.NotAllowed, OSError, RuntimeError):
            allow_list.require(dataset.chunks, "it has no chunks")
            self._decoder = decoder = Decoder(dataset, stored_size(dataset))
            if decoder.filtered and allow_list.every_chunk_exists(dataset):
                self._unchecked = np.ones(-(-dataset.shape[axis] // dataset.chunks[axis]), bool)
                return
            if decoder.filtered:
                allow_list.chunk_listing(dataset)
            allow_list.require(hasattr(dataset.id, "chunk_iter"), "its chunks cannot be listed")
            narrow = np.min_scalar_type(max(dataset.shape) + max(dataset.chunks))
            found = [np.zeros((0, dataset.ndim), narrow)]

            def note(masks: Rows, addresses: Rows, sizes: Rows, corners: Rows) -> None:
                # Without filters the size tells, so only the faulty chunks are noted.
                suspect = decoder.filtered | (sizes != decoder.chunk_bytes)
                found.append(corners[suspect & (corners < dataset.shape).all(1)].astype(narrow))

            list_chunks(dataset, note)
            corners = np.concatenate(found)
            self._corners = np.asfortranarray(corners[corners[:, axis].argsort(kind="stable")])
            self._unchecked = np.ones(len(corners), bool)

    def verify(self, dataset: Any, bands: Rows) -> None:
        """Raise if a chunk in one of these bands is damaged."""
        if not self._listed:
            self._list(dataset)
            self._listed = True
        if not len(self._unchecked):
            return
        axis, chunk = self._axis, dataset.chunks
        if self._corners is None:
            sides = list(map(range, itertools.repeat(0), self._handle.shape, chunk))
            for band in bands[self._unchecked[bands]].tolist():
                sides[axis] = range(band * chunk[axis], band * chunk[axis] + 1)
                for corner in itertools.product(*sides):
                    self._verify(dataset, corner)
                self._unchecked[band] = False
            return
        first_rows = self._corners[:, axis]
        wanted = (bands * chunk[axis]).astype(first_rows.dtype)
        numbers = ranges(first_rows.searchsorted(wanted), first_rows.searchsorted(wanted, "right"))
        for number in numbers[self._unchecked[numbers]].tolist():
            self._verify(dataset, tuple(self._corners[number].tolist()))
            self._unchecked[number] = False

    def _verify(self, dataset: Any, corner: tuple[int, ...]) -> None:
        if not self._decoder.filtered:  # `read_direct_chunk` would overrun its buffer.
            raise self._handle.damaged(corner, ValueError("it has the wrong length"))
        mask, stored = dataset.id.read_direct_chunk(corner)
        try:
            if not stored_raw(dataset, corner, len(stored), self._decoder):
                self._decoder.decode([stored], mask)
        except ValueError as error:
            raise self._handle.damaged(corner, error) from None


def stored_size(dataset: Any) -> int:
    """Return the bytes that an element takes in the file."""
    if h5py.check_vlen_dtype(dataset.dtype) is not None:
        # A length, an address and an index in a heap.
        return 4 + int(dataset.file.id.get_create_plist().get_sizes()[0]) + 4
    allow_list.require(not dataset.dtype.hasobject, "its elements have no fixed size")
    return int(dataset.id.get_type().get_size())
