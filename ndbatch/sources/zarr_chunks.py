"""Decoding the chunk files of a zarr array in a folder, without zarr's cost for each chunk.

zarr runs several coroutines for a chunk, which takes ten times as long as to decode a small one.
Only the plain layouts are read here. Whatever is not as expected, such as a chunk that is missing
or damaged, is left to zarr, so that the values and the verdict are zarr's own.
"""

from __future__ import annotations

import importlib
import itertools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ndbatch.arrays import Array, Rows

_COMPRESSORS = ("zstd", "blosc", "gzip")
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class ChunkFiles:
    """Reads rows of `array`, whose chunks `decode` turns into C-ordered values of its dtype."""

    def __init__(self, array: Any, decode: Callable[[bytes], Any]) -> None:
        self._array, self._metadata, self._decode = array, array.metadata, decode
        self._folder = os.path.join(array.store.root, array.path, "")
        self._shape, self._chunk, self._dtype = array.shape, array.chunks, array.dtype
        self.chunk_bytes = math.prod(self._chunk) * self._dtype.itemsize
        # More than any of the compressors makes of values that it cannot shrink.
        self._most_stored = self.chunk_bytes + self.chunk_bytes // 64 + 2**10

    def read(self, rows: Rows | slice, box: tuple[slice, ...]) -> Array | None:
        """Return ascending `rows`, or a `box` of them on the later axes, or else `None`."""
        if self._array.metadata is not self._metadata:  # It has been resized, perhaps.
            return None
        height = self._chunk[0]
        places: Rows | slice
        if isinstance(rows, slice):
            bands = list(range(rows.start // height, (rows.stop - 1) // height + 1))
            places = slice(rows.start - bands[0] * height, rows.stop - bands[0] * height)
            count = rows.stop - rows.start
        else:
            own, within = np.divmod(rows, height)
            first = np.append(True, own[1:] != own[:-1])
            bands, places = own[first].tolist(), (first.cumsum() - 1) * height + within
            count = len(rows)
        box = box or tuple(slice(0, length) for length in self._shape[1:])
        out = np.empty((count, *(side.stop - side.start for side in box)), self._dtype)
        for cell in itertools.product(*map(_cells, box, self._chunk[1:])):
            numbers, inside, target = zip(*cell, strict=True) if cell else ((), (), ())
            try:
                values = self._joined([(band, *numbers) for band in bands])
            except Exception:
                return None
            values = values[places] if isinstance(places, slice) else values.take(places, 0)
            out[(slice(None), *target)] = values[(slice(None), *inside)]
        return out

    def _joined(self, chunks: list[tuple[int, ...]]) -> Array:
        decoded = [self._decode(self._stored(chunk)) for chunk in chunks]
        if any(memoryview(each).nbytes != self.chunk_bytes for each in decoded):
            raise ValueError("A chunk has the wrong size.")
        joined = decoded[0] if len(decoded) == 1 else b"".join(decoded)
        return np.frombuffer(joined, self._dtype).reshape(-1, *self._chunk[1:])

    def _stored(self, chunk: tuple[int, ...]) -> bytes:
        # A file object would make twice the system calls, and each hands the GIL to another thread.
        descriptor = os.open(self._folder + self._metadata.encode_chunk_key(chunk), _READING)
        try:
            return os.read(descriptor, self._most_stored)
        finally:
            os.close(descriptor)


def chunk_files(array: Any) -> ChunkFiles | None:
    """Return the short way to the rows of `array`, if it is a plain zarr array in a folder."""
    zarr = sys.modules.get("zarr")
    if type(array) is not getattr(zarr, "Array", None):
        return None
    if type(array.store) is not getattr(sys.modules.get("zarr.storage"), "LocalStore", None):
        return None
    if array.dtype.kind not in "biufc" or (decode := _decoder(array)) is None:
        return None
    return ChunkFiles(array, decode)


def _decoder(array: Any) -> Callable[[bytes], Any] | None:
    metadata = array.metadata
    if metadata.zarr_format == 2:
        compressor = metadata.compressor
        names = [] if compressor is None else [compressor.codec_id]
        plain = metadata.order == "C" and not metadata.filters
    else:
        layout, *rest = (codec.to_dict() for codec in metadata.codecs)
        names = [codec["name"] for codec in rest]
        order = layout.get("configuration", {}).get("endian", sys.byteorder)
        plain = layout["name"] == "bytes" and order == sys.byteorder and array.dtype.isnative
    if not plain or len(names) > 1 or not set(names) <= set(_COMPRESSORS):
        return None
    if not names:
        return bytes
    # Each of these formats records how it was compressed. zarr depends on numcodecs.
    codec = importlib.import_module("numcodecs").get_codec({"id": names[0]})
    return cast("Callable[[bytes], Any]", codec.decode)


def _cells(side: slice, step: int) -> list[tuple[int, slice, slice]]:
    """Return each chunk along one side of a box: its number, its part in the box, and where."""
    cells = []
    for number in range(side.start // step, -(-side.stop // step)):
        start = number * step
        low, high = max(side.start, start), min(side.stop, start + step)
        inside, target = (
            slice(low - start, high - start),
            slice(low - side.start, high - side.start),
        )
        cells.append((number, inside, target))
    return cells
