"""The chunks of a zarr array in a folder, sharded or not, for the reader of chunks.

zarr runs several coroutines for a chunk, which takes ten times as long as to decode a small one.
Only the plain layouts are read here. Whatever is not as expected, such as a chunk that is missing
or damaged, is left to zarr, so that the values and the verdict are zarr's own.
"""

from __future__ import annotations

import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, runs_of
from ndbatch.sources.chunked import ASK_LIBRARY, ChunkedArray, ChunkTable, Extents
from ndbatch.sources.protocol import File, Hints, Source
from ndbatch.storage.bytes import LocalFile
from ndbatch.storage.codecs import Decoder

_COMPRESSORS, _CHECKSUM = ("zstd", "blosc", "gzip"), "crc32c"
_CHECKSUM_BYTES = 4
_KEPT_INDEXES = 16

#: Has zarr read a box of the array.
_Indexer = Callable[[tuple[slice, ...]], Array]


def open_chunks(array: Any, axis: int, index: _Indexer, reads: Sequence[File]) -> Source | None:
    """Return a source that decodes the chunks of `array`, if it is a plain one in a folder."""
    zarr, storage = sys.modules.get("zarr"), sys.modules.get("zarr.storage")
    if type(array) is not getattr(zarr, "Array", None) or not hasattr(os, "preadv"):
        return None
    if type(array.store) is not getattr(storage, "LocalStore", None):
        return None
    size = math.prod(array.chunks) * array.dtype.itemsize
    # As for HDF5, merging chunks needs twice as many axes, and one read takes only so much.
    if array.dtype.kind not in "biufc" or array.ndim > 15 or size >= 2**30:
        return None
    metadata, table = array.metadata, _ChunkFiles(array, axis, index)
    if metadata.zarr_format == 2:
        names = [metadata.compressor.codec_id] if metadata.compressor else []
        plain = metadata.order == "C" and not metadata.filters and set(names) <= {*_COMPRESSORS}
        decoder = _decoder(names, size) if plain else None
    elif [codec.to_dict()["name"] for codec in metadata.codecs] == ["sharding_indexed"]:
        sharding = metadata.codecs[0].to_dict()["configuration"]
        table = _Shards(array, axis, index, sharding)
        decoder = table.index_decoder and _decoder_of(sharding["codecs"], size)
    else:
        decoder = _decoder_of([codec.to_dict() for codec in metadata.codecs], size)
    if decoder is None or (metadata.zarr_format != 2 and not array.dtype.isnative):
        return None
    hints = Hints("zarr's chunk files", paged=True, stable=array.read_only)
    return ChunkedArray(table, decoder, hints, reads)


def _decoder_of(codecs: Sequence[dict[str, Any]], size: int) -> Decoder | None:
    """Return the decoder for a list of codecs of format 3, if they are plain ones."""
    layout, names = codecs[0], [codec["name"] for codec in codecs[1:]]
    order = layout.get("configuration", {}).get("endian", sys.byteorder)
    plain = layout["name"] == "bytes" and order == sys.byteorder
    return _decoder(names, size) if plain and set(names) <= {*_COMPRESSORS, _CHECKSUM} else None


def _decoder(names: Sequence[str], size: int) -> Decoder | None:
    # Each of these formats records how it was compressed. zarr depends on numcodecs.
    get_codec, steps = importlib.import_module("numcodecs").get_codec, []
    for name in reversed(names):
        try:
            codec = get_codec({"id": name, **({"location": "end"} if name == _CHECKSUM else {})})
        except (TypeError, ValueError):  # An old numcodecs lacks the checksum.
            return None
        steps.append((0, partial(_undone, codec)))
    return Decoder(" + ".join(names), size, steps)


def _undone(codec: Any, chunks: list[Any]) -> list[Any]:
    try:
        return [memoryview(codec.decode(chunk)).cast("B") for chunk in chunks]
    except Exception as error:  # Each codec has errors of its own.
        raise ValueError(error) from None


class _ChunkFiles(ChunkTable):
    """Each chunk is a file."""

    def __init__(self, array: Any, axis: int, index: _Indexer) -> None:
        super().__init__(array.shape, array.chunks, array.dtype, axis)
        self._array, self._metadata, self._index = array, array.metadata, index
        self._folder = os.path.join(array.store.root, array.path, "")
        # More than any of the compressors makes of values that it cannot shrink.
        self._most_stored = math.prod(self.chunk) * self.dtype.itemsize * 65 // 64 + 2**10

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        offsets, sizes = [0], [self._most_stored]
        for cell in zip(*(each.tolist() for each in self.cells(numbers)), strict=True):
            yield Extents(LocalFile(self._path(cell)), offsets, sizes)

    def fetch(self, numbers: Rows) -> tuple[list[Any], list[int]]:
        with suppress(OSError):
            if self._array.metadata is self._metadata:  # Or it has been resized, perhaps.
                return super().fetch(numbers)
        return [None] * len(numbers), [0] * len(numbers)

    def from_library(self, box: tuple[slice, ...], fault: Exception | None) -> Array:
        return self._index(box)

    def _path(self, cell: tuple[int, ...]) -> str:
        return f"{self._folder}{self._metadata.encode_chunk_key(cell)}"


class _Shards(_ChunkFiles):
    """Each file is a box of chunks, with an index of each one's offset and size."""

    def __init__(self, array: Any, axis: int, index: _Indexer, sharding: dict[str, Any]) -> None:
        super().__init__(array, axis, index)
        self._each = tuple(map(int.__floordiv__, array.shards, array.chunks))
        size, codecs = 16 * math.prod(self._each), sharding["index_codecs"]
        self.index_decoder = _decoder_of(codecs, size)
        size += _CHECKSUM_BYTES * len(codecs[1:])
        at_end = sharding.get("index_location", "end") == "end"
        read = partial(_read_index, self.index_decoder, size, at_end)
        self._index_of = lru_cache(_KEPT_INDEXES)(read)

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        shards, cells = np.divmod(self.cells(numbers), np.array(self._each)[:, None])
        entries = np.asarray(np.ravel_multi_index(tuple(cells), self._each))
        for low, high in runs_of(np.append(0, np.diff(shards).any(0).cumsum())):
            path, stamp = self._path(tuple(shards[:, low].tolist())), None
            offsets, sizes = np.zeros((2, high - low), np.int64) - 1
            with suppress(FileNotFoundError, ValueError):
                stamp = LocalFile(path).stamp()
                offsets, sizes = self._index_of(path, stamp)[entries[low:high]].T
            # A chunk that was never written has -1 for both.
            usable = (offsets >= 0) & (offsets < 2**62) & (sizes > 0) & (sizes <= self._most_stored)
            offsets, sizes = np.where(usable, offsets, ASK_LIBRARY), sizes * usable
            yield Extents(LocalFile(path, stamp), offsets.tolist(), sizes.tolist())


def _read_index(decoder: Any, size: int, at_end: bool, path: str, stamp: tuple[int, ...]) -> Rows:
    room = np.empty(size, np.uint8).data
    offset = max(0, stamp[0] - size) * at_end
    count = LocalFile(path, stamp).read_into([offset], [size], room)
    return np.frombuffer(decoder.decode([room[:count]])[0], np.int64).reshape(-1, 2)
