"""Checking chunks before libhdf5 decodes them.

libhdf5 does not check the length that a chunk decodes to. From a short one it returns whatever
lay beyond in memory, or crashes.
"""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows, ranges
from ndbatch.sources.hdf5 import allow_list
from ndbatch.sources.hdf5.chunk_index import list_chunks, stored_raw
from ndbatch.sources.hdf5.filters import decoder_of
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.trial_decoding import TrialDecoder
from ndbatch.storage.codecs import Decoder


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
        # Where we cannot list the chunks, libhdf5's word has to do.
        with suppress(allow_list.NotAllowed, OSError, RuntimeError):
            allow_list.require(dataset.chunks, "it has no chunks")
            self._decoder = decoder = _decoder(dataset)
            self._partly = not allow_list.every_chunk_exists(dataset)
            if decoder.filtered and not (self._partly and _is_listed_rightly(dataset)):
                self._unchecked = np.ones(-(-dataset.shape[axis] // dataset.chunks[axis]), bool)
                return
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
        try:
            self._verify_bands(dataset, bands)
        finally:
            if isinstance(self._decoder, TrialDecoder):
                self._decoder.close()

    def _verify_bands(self, dataset: Any, bands: Rows) -> None:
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
        try:
            # For a chunk that was never written, h5py may allocate a garbage size.
            room = bytearray(2 * self._decoder.chunk_bytes + 2**12) if self._partly else None
            mask, stored = dataset.id.read_direct_chunk(corner, out=room)
        except (OSError, RuntimeError, ValueError):
            if self._partly:
                return
            raise
        try:
            if not stored_raw(dataset, corner, len(stored), self._decoder.chunk_bytes):
                self._decoder.decode([stored], mask)
        except ValueError as error:
            raise self._handle.damaged(corner, error) from None


def stored_size(dataset: Any) -> int:
    """Return the bytes that an element takes in the file."""
    address_bytes = int(dataset.file.id.get_create_plist().get_sizes()[0])
    return _size_in_file(dataset.id.get_type(), address_bytes)


def _size_in_file(kind: Any, address_bytes: int) -> int:
    """libhdf5 gives the size in memory, where variable-length values are pointers."""
    size: int = kind.get_size()
    if isinstance(kind, h5py.h5t.TypeCompoundID):
        members = map(kind.get_member_type, range(kind.get_nmembers()))
        return size + sum(_size_in_file(each, address_bytes) - each.get_size() for each in members)
    if isinstance(kind, h5py.h5t.TypeArrayID):
        return math.prod(kind.get_array_dims()) * _size_in_file(kind.get_super(), address_bytes)
    text = isinstance(kind, h5py.h5t.TypeStringID) and kind.is_variable_str()
    if text or isinstance(kind, h5py.h5t.TypeVlenID):
        return 4 + address_bytes + 4  # A length, an address and an index in a heap.
    allow_list.require(kind.get_class() != h5py.h5t.REFERENCE, "its elements are references")
    return size


def _decoder(dataset: Any) -> Decoder | TrialDecoder:
    size = stored_size(dataset)
    try:
        return decoder_of(dataset, size)
    except allow_list.NotAllowed:
        return TrialDecoder(dataset, size)


def _is_listed_rightly(dataset: Any) -> bool:
    with suppress(allow_list.NotAllowed):
        allow_list.chunk_listing(dataset)
        return True
    return False
