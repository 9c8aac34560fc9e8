"""Compressed chunks, read and decoded without libhdf5 and its lock."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES, SlowSource, rows_first
from ndbatch.sources.hdf5.allow import require
from ndbatch.sources.hdf5.filters import Decoder
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.index import ASK_H5PY, locate_chunks
from ndbatch.sources.hdf5.tiles import Tile, tiles

# Below this size a chunk costs more in Python than in decoding, and threads fight for the GIL.
_THREADED_CHUNK_BYTES = 2**12
_MOST_THREADS = 8


class ChunkedSource(SlowSource):
    """A chunked dataset of any chunk shape. Its unit is a band of chunks."""

    stable = True

    def __init__(self, handle: Handle, axis: int) -> None:
        dataset = handle.dataset
        self._handle, self._axis = handle, axis
        self.shape, self.dtype = rows_first(dataset.shape, axis), dataset.dtype
        self._stored_chunk: tuple[int, ...] = dataset.chunks
        self.unit_rows, *trailing = rows_first(dataset.chunks, axis)
        self._trailing = tuple(trailing)
        self._chunk_bytes: int = math.prod(dataset.chunks) * self.dtype.itemsize
        require(self._chunk_bytes < 2**30, "its chunks are too large for one read")
        require(dataset.ndim <= 15, "it has too many axes")  # `_pick` needs twice as many.
        self._decoder = Decoder(dataset, self._chunk_bytes)
        self._offsets, self._sizes = (
            np.moveaxis(table, axis, 0) for table in locate_chunks(handle, self._chunk_bytes)
        )
        self._tiles = list(tiles(self.shape[1:], self._trailing, self._chunk_bytes))
        self.useful_threads = _MOST_THREADS if self._chunk_bytes >= _THREADED_CHUNK_BYTES else 1
        self.route = f"HDF5 fast path: direct decoding of {self._decoder.name} chunks"

    @property
    def unit_bytes(self) -> int:
        return math.prod(self._offsets.shape[1:]) * self._chunk_bytes

    @property
    def scratch_bytes(self) -> int:
        return 2 * max(JOB_BYTES, self._chunk_bytes) + 3 * JOB_BYTES

    def check(self) -> None:
        self._handle.check()

    def read(self, rows: Rows, out: Array, slots: Rows) -> None:
        band_of_row, within = np.divmod(rows, self.unit_rows)
        bands, which = np.unique(band_of_row, return_inverse=True)
        with self._handle.descriptor() as descriptor:
            for tile in self._tiles:
                decoded = self._decode(descriptor, bands, tile)
                step = max(1, JOB_BYTES // 4 * len(bands) * self.unit_rows // len(decoded))
                for start in range(0, len(rows), step):
                    part = slice(start, start + step)
                    picked = self._pick(decoded, tile, which[part], within[part])
                    tile.put(out, slots[part], picked)
                del decoded  # Before the next one is made.

    def _decode(self, descriptor: int, bands: Rows, tile: Tile) -> Array:
        """Return the bytes of the tile's chunks in each band, end to end."""
        key: Any = (bands, *tile.chunks)
        offsets, sizes = self._offsets[key], self._sizes[key]

        def corner(number: int) -> tuple[int, ...]:
            band, *rest = map(int, np.unravel_index(number, offsets.shape))
            cell = [side.start + place for side, place in zip(tile.chunks, rest, strict=True)]
            cell.insert(self._axis, int(bands[band]))
            return tuple(a * b for a, b in zip(cell, self._stored_chunk, strict=True))

        chunks: list[bytes | bytearray] = []
        for offset, size in zip(offsets.ravel().tolist(), sizes.ravel().tolist(), strict=True):
            if offset == ASK_H5PY:
                chunks.append(self._through_h5py(corner(len(chunks))))
                continue
            try:
                stored = os.pread(descriptor, size, offset)
                if len(stored) != size:
                    raise ValueError("the file ends inside it")
                chunks.append(self._decoder.decode(stored))
            except (OSError, ValueError) as error:
                self.check()
                raise OSError(
                    f"Cannot read {self._handle}: the chunk at {corner(len(chunks))} is damaged "
                    f"({error}). Restore the file, or leave those rows out with rows=."
                ) from None
        return np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)

    def _through_h5py(self, corner: tuple[int, ...]) -> bytes:
        """Return one chunk as the decoder would have."""
        sides = zip(corner, self._stored_chunk, strict=True)
        values = self._handle.read(tuple(slice(start, start + length) for start, length in sides))
        whole = np.zeros(self._stored_chunk, self.dtype)
        whole[tuple(map(slice, values.shape))] = values
        return whole.view(np.uint8).reshape(-1, self._decoder.planes).T.tobytes()

    def _pick(self, decoded: Array, tile: Tile, which: Rows, within: Rows) -> Array:
        """Return the tile's part of row `within[i]` of decoded band `which[i]`, for each i."""
        counts = [side.stop - side.start for side in tile.chunks]
        cells, planes, length = math.prod(counts), self._decoder.planes, self.unit_rows
        outer = math.prod(self._stored_chunk[: self._axis])
        # `decoded` is indexed by (band, cell, plane, outer, row), and holds a run of bytes there.
        runs = decoded.reshape(-1, self._chunk_bytes // (planes * outer * length))
        in_band = (np.arange(cells)[:, None] * planes * outer + np.arange(outer)).ravel() * length
        wanted = (which * (cells * planes * outer * length) + within)[:, None] + in_band
        if planes == 1:
            picked = runs.take(wanted, 0)
        else:
            # A plane at a time is several times as fast as one transposing copy.
            picked = np.empty((*wanted.shape, runs.shape[1], planes), np.uint8)
            for plane in range(planes):
                picked[..., plane] = runs[plane * outer * length :].take(wanted, 0)
        values: Array = picked.reshape(-1).view(self.dtype)
        values = values.reshape(len(which), *counts, *self._trailing)
        # Put each axis of the chunks beside the same axis of the grid, and merge the two.
        rank = len(counts)
        paired = [axis for k in range(1, rank + 1) for axis in (k, k + rank)]
        merged = [count * side for count, side in zip(counts, self._trailing, strict=True)]
        values = values.transpose(0, *paired).reshape(len(which), *merged)
        crop = [slice(side.stop - side.start) for side in tile.elements]
        return values[(slice(None), *crop)]
