"""Where each chunk lies in the file."""

from __future__ import annotations

import array
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, rows_first
from ndbatch.sources.chunked import ASK_LIBRARY
from ndbatch.sources.hdf5 import allow_list
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.storage.codecs import Decoder
from ndbatch.storage.tiles import grid

_LISTED_NUMBERS = 2**16
_WRONG_LENGTH = "one of its chunks has the wrong length"


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    """Each chunk's offset, stored size and filter mask, on a grid with the batch axis first."""

    offsets: Rows
    sizes: Array
    masks: Array


def require_listable(handle: Handle) -> None:
    """Check that an index of the dataset's chunks can be had, and is worth its memory."""
    allow_list.chunk_listing(dataset := handle.dataset)
    allow_list.require(dataset.id.get_num_chunks(), "it has never been written")
    counts = grid(dataset.shape, dataset.chunks)
    allow_list.require(mostly_written(dataset, counts), "most of it was never written")


def locate_chunks(handle: Handle, decoder: Decoder, axis: int) -> ChunkIndex:
    """List the chunks of a listable dataset, marking those that cannot be read as they are."""
    dataset = handle.dataset
    shape, chunk = np.array(dataset.shape), np.array(dataset.chunks)
    counts = rows_first(grid(dataset.shape, dataset.chunks), axis)
    # Chunks that were never written stay with h5py too, which knows the rules for fill values.
    tables = np.full(counts, ASK_LIBRARY, np.int64), np.zeros(counts, "u4"), np.zeros(counts, "u4")
    first = dataset.id.chunk_iter(lambda info: info)  # Returning something ends the iteration.
    allow_list.require(decoder.filtered or first.size == decoder.chunk_bytes, _WRONG_LENGTH)
    base = _address_base(handle, first)

    def enter(masks: Rows, starts: Rows, sizes: Rows, corners: Rows) -> None:
        whole = decoder.filtered or (sizes == decoder.chunk_bytes).all()
        allow_list.require(whole, _WRONG_LENGTH)
        starts = starts + base
        usable = (corners < shape).all(1)
        if decoder.filtered:  # See `stored_raw`.
            usable &= (sizes != decoder.chunk_bytes) | (corners + chunk <= shape).all(1)
        # A chunk that cannot be where the index says is read as empty, and so fails as damaged.
        possible = (sizes < 2**31) & (starts >= 0) & (starts + sizes <= handle.file_size)
        places = rows_first(tuple((corners[usable] // chunk).T), axis)
        for table, values in zip(tables, (starts * possible, sizes * possible, masks), strict=True):
            table[places] = values[usable]

    list_chunks(dataset, enter)
    return ChunkIndex(*tables)


def mostly_written(dataset: Any, counts: tuple[int, ...]) -> bool:
    """Say whether tables for a grid of `counts` chunks are in proportion to the chunks stored."""
    return bool(math.prod(counts) <= 4 * dataset.id.get_num_chunks() + 2**20)


def stored_raw(dataset: Any, corner: tuple[int, ...], size: int, chunk_bytes: int) -> bool:
    """Say whether a chunk may be unfiltered though its mask is 0: DONT_FILTER_PARTIAL_CHUNKS."""
    if size != chunk_bytes:
        return False
    return any(map(int.__gt__, map(int.__add__, corner, dataset.chunks), dataset.shape))


def list_chunks(dataset: Any, consume: Callable[[Rows, Rows, Rows, Rows], None]) -> None:
    """Pass on the stored chunks' filter masks, addresses, sizes and corners, some at a time."""
    numbers, width = array.array("q"), 3 + dataset.ndim

    def flush() -> None:
        lines = np.array(numbers, np.int64).reshape(-1, width)
        del numbers[:]
        if len(lines):
            consume(lines[:, 0], lines[:, 1], lines[:, 2], lines[:, 3:])

    def note(info: Any) -> None:
        numbers.extend((info.filter_mask, info.byte_offset, info.size, *info.chunk_offset))
        if len(numbers) >= _LISTED_NUMBERS:
            flush()

    dataset.id.chunk_iter(note)
    flush()


def _address_base(handle: Handle, chunk: Any) -> int:
    """Find by trial what addresses count from: the file in HDF5 2, the user block's end in 1.14."""
    _, expected = handle.dataset.id.read_direct_chunk(chunk.chunk_offset)
    with handle.descriptor() as descriptor:
        bases = [
            base
            for base in {0, handle.user_block}
            if os.pread(descriptor, chunk.size, chunk.byte_offset + base) == expected
        ]
    allow_list.require(len(bases) == 1, "its chunk addresses could not be confirmed")
    return bases[0]
