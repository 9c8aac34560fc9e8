"""Checking chunks before libhdf5 decodes them.

libhdf5 does not check the length that a chunk decodes to. From a short one it returns whatever
lay beyond in memory, or crashes.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Rows, ranges
from ndbatch.sources.hdf5 import allow
from ndbatch.sources.hdf5.filters import Decoder
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.index import listing, stored_raw
from ndbatch.sources.hdf5.tiles import grid


class Vetting:
    """Decodes each chunk once, the first time that its band is read, to see that it is whole."""

    def __init__(self, handle: Handle, axis: int) -> None:
        self._handle = handle
        self._bands: Rows = np.zeros(0, np.int64)
        dataset = handle.dataset
        # Where we cannot decode or list the chunks, libhdf5's word has to do.
        with suppress(allow.NotAllowed, OSError, RuntimeError):
            allow.require(dataset.chunks, "it has no chunks")
            self._decoder = Decoder(dataset, stored_size(dataset))
            if not self._decoder.filtered:  # The list tells, so only the faulty ones are noted.
                allow.require(hasattr(dataset.id, "chunk_iter"), "its chunks cannot be listed")
                listed = listing(dataset)
                corners = listed[listed[:, 2] != self._decoder.chunk_bytes, 3:]
            elif allow.every_chunk_exists(dataset):
                cells = np.indices(grid(dataset.shape, dataset.chunks)).reshape(dataset.ndim, -1)
                corners = cells.T * dataset.chunks
            else:
                allow.chunk_listing(handle)
                corners = listing(dataset)[:, 3:]
            self._corners = corners[np.argsort(corners[:, axis], kind="stable")]
            self._bands = self._corners[:, axis] // dataset.chunks[axis]
        self._unseen = np.ones(len(self._bands), bool)

    def vet(self, dataset: Any, bands: Rows) -> None:
        """Raise if a chunk in one of these bands is damaged."""
        chunks = ranges(self._bands.searchsorted(bands), self._bands.searchsorted(bands + 1))
        for number in chunks[self._unseen[chunks]].tolist():
            corner = tuple(self._corners[number].tolist())
            if not self._decoder.filtered:  # `read_direct_chunk` would overrun its buffer.
                raise self._handle.damaged(corner, ValueError("it has the wrong length"))
            mask, stored = dataset.id.read_direct_chunk(corner)
            try:
                if not stored_raw(dataset, corner, len(stored), self._decoder):
                    self._decoder.decode([stored], mask)
            except ValueError as error:
                raise self._handle.damaged(corner, error) from None
            self._unseen[number] = False


def stored_size(dataset: Any) -> int:
    """Return the bytes that an element takes in the file."""
    if (
        h5py.check_vlen_dtype(dataset.dtype) is not None
    ):  # A length, an address and an index in a heap.
        return 4 + int(dataset.file.id.get_create_plist().get_sizes()[0]) + 4
    allow.require(not dataset.dtype.hasobject, "its elements have no fixed size")
    return int(dataset.id.get_type().get_size())
