"""Where each chunk lies in the file, and fetching it from there."""

from __future__ import annotations

import array
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.hdf5 import allow
from ndbatch.sources.hdf5.filters import Decoder
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.tiles import grid

#: The offset given to a chunk that only h5py can be trusted with.
ASK_H5PY = -1


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    """Each chunk's offset, stored size and filter mask, on a grid with the batch axis first."""

    offsets: Rows
    sizes: Array
    masks: Array

    def of(self, key: Any) -> tuple[list[int], ...]:
        """Return the three for the chunks `grid[key]`."""
        return tuple(
            table[key].ravel().tolist() for table in (self.offsets, self.sizes, self.masks)
        )


def locate_chunks(handle: Handle, decoder: Decoder, axis: int) -> ChunkIndex:
    """List the dataset's chunks, marking those that cannot be read from the file as they are."""
    allow.chunk_listing(handle)
    dataset = handle.dataset
    shape, chunk = np.array(dataset.shape), np.array(dataset.chunks)
    counts = grid(dataset.shape, dataset.chunks)
    listed = listing(dataset)
    allow.require(len(listed), "it has never been written")
    allow.require(math.prod(counts) <= 4 * len(listed) + 2**20, "most of it was never written")
    masks, starts, lengths = listed[:, :3].T
    corners = listed[:, 3:]
    whole = decoder.filtered or (lengths == decoder.chunk_bytes).all()
    allow.require(whole, "one of its chunks has the wrong length")
    starts += _address_base(handle, listed[starts.argmin()])
    usable = (corners < shape).all(1)
    if decoder.filtered:  # See `stored_raw`.
        usable &= (lengths != decoder.chunk_bytes) | (corners + chunk <= shape).all(1)
    # A chunk that cannot be where the index says is read as empty, and so fails as damaged.
    impossible = (lengths >= 2**31) | (starts < 0) | (starts + lengths > handle.file_size)
    starts[impossible] = lengths[impossible] = 0
    places = tuple((corners[usable] // chunk).T)

    def table(values: Rows, blank: int, dtype: type) -> Array:
        filled: Array = np.full(counts, blank, dtype)
        filled[places] = values[usable]
        return np.moveaxis(filled, axis, 0)

    # Chunks that were never written stay with h5py too, which knows the rules for fill values.
    offsets = table(starts, ASK_H5PY, np.int64)
    return ChunkIndex(offsets, table(lengths, 0, np.uint32), table(masks, 0, np.uint32))


def read_chunks(descriptor: int, offsets: list[int], sizes: list[int]) -> list[Any]:
    """Return each chunk's stored bytes, or None for one to ask h5py for."""
    chunks: list[Any] = []
    while (first := len(chunks)) < len(offsets):
        start = offsets[first]
        if start == ASK_H5PY:
            chunks.append(None)
            continue
        # Chunks that touch in the file are read together.
        stop, end = first + 1, start + sizes[first]
        while stop < len(offsets) and offsets[stop] == end:
            stop, end = stop + 1, end + sizes[stop]
        stored = memoryview(os.pread(descriptor, end - start, start))
        for number in range(first, stop):
            place = offsets[number] - start
            chunks.append(stored[place : place + sizes[number]])
    return chunks


def stored_raw(dataset: Any, corner: tuple[int, ...], size: int, decoder: Decoder) -> bool:
    """Say whether a chunk may be unfiltered though its mask is 0: DONT_FILTER_PARTIAL_CHUNKS."""
    if size != decoder.chunk_bytes:
        return False
    return any(map(int.__gt__, map(int.__add__, corner, dataset.chunks), dataset.shape))


def listing(dataset: Any) -> Rows:
    """Return a line for each stored chunk: filter mask, address, size, then its corner."""
    numbers = array.array("q")
    dataset.id.chunk_iter(
        lambda info: numbers.extend(
            (info.filter_mask, info.byte_offset, info.size, *info.chunk_offset)
        )
    )
    return np.frombuffer(numbers, np.int64).reshape(-1, 3 + dataset.ndim)


def _address_base(handle: Handle, line: Rows) -> int:
    """Find by trial what addresses count from: the file in HDF5 2, the user block's end in 1.14."""
    _, address, size, *corner = line.tolist()
    _, expected = handle.dataset.id.read_direct_chunk(tuple(corner))
    with handle.descriptor() as descriptor:
        bases = [
            base
            for base in {0, handle.user_block}
            if os.pread(descriptor, size, address + base) == expected
        ]
    allow.require(len(bases) == 1, "its chunk addresses could not be confirmed")
    return bases[0]
