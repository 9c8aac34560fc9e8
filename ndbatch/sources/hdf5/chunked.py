"""Filtered chunks, decoded without libhdf5 and its lock."""

from __future__ import annotations

import math
import os
from collections.abc import Generator
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES, Request, SlowSource, rows_first
from ndbatch.sources.hdf5 import codecs
from ndbatch.sources.hdf5.filters import Decoder, load_plugins
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.index import ASK_H5PY, ChunkIndex
from ndbatch.sources.hdf5.tiles import Tile, grid, row_runs, tiles

# Below this size a chunk costs more in Python than in decoding, and threads fight for the GIL.
_THREADED_CHUNK_BYTES = 2**12
_MOST_THREADS = 8


class ChunkedSource(SlowSource):
    """A chunked dataset of any chunk shape. Its unit is a band of chunks.

    With an `index`, the chunks are read from the file. Without, h5py fetches them, for `reason`.
    """

    def __init__(
        self,
        handle: Handle,
        axis: int,
        decoder: Decoder,
        index: ChunkIndex | None,
        reason: str = "",
    ) -> None:
        dataset = handle.dataset
        self._handle, self._axis, self._decoder, self._index = handle, axis, decoder, index
        self._stored_shape, self._stored_chunk = dataset.shape, dataset.chunks
        self.shape, self.dtype = rows_first(dataset.shape, axis), dataset.dtype
        chunk = rows_first(dataset.chunks, axis)
        self.chunk_rows, self.unit_rows, self._trailing = chunk[0], chunk[0], chunk[1:]
        self._tiles = list(tiles(self.shape[1:], chunk[1:], JOB_BYTES // decoder.chunk_bytes))
        self.stable = handle.read_only
        self.useful_threads = _MOST_THREADS if decoder.chunk_bytes >= _THREADED_CHUNK_BYTES else 1
        if index is None:
            self.route = f"HDF5: {decoder.name} chunks fetched by h5py, because {reason}"
        else:
            self.route = f"HDF5 fast path: direct decoding of {decoder.name} chunks"
        if index is None or (index.offsets == ASK_H5PY).any():
            load_plugins(dataset)

    @property
    def unit_bytes(self) -> int:
        return math.prod(grid(self.shape[1:], self._trailing)) * self._decoder.chunk_bytes

    @property
    def scratch_bytes(self) -> int:
        return 2 * max(JOB_BYTES, self._decoder.chunk_bytes) + 3 * JOB_BYTES

    def check(self) -> None:
        self._handle.check()

    def read(self, request: Request, store: Array) -> None:
        bands, length = request.units, self.unit_rows
        for tile in self._tiles:
            decoded = self._decode(bands, tile)
            for rows, slots in request.pieces(JOB_BYTES // 4 * len(bands) * length // len(decoded)):
                band, within = np.divmod(rows, length)
                tile.put(store, slots, self._pick(decoded, tile, bands.searchsorted(band), within))
            del decoded  # Before the next one is made.

    def whole(self, units: Rows) -> Array:
        """Return these chunks of a one-axis dataset, end to end and each at its full length."""
        decoded, planes = self._decode(units, self._tiles[0]), self._decoder.planes
        if planes == 1:
            return decoded.view(self.dtype)
        plain = np.empty((len(units), self.unit_rows, planes), np.uint8)
        for plane in range(planes):
            plain[..., plane] = decoded.reshape(len(units), planes, -1)[:, plane]
        return plain.reshape(-1).view(self.dtype)

    def _decode(self, bands: Rows, tile: Tile) -> Array:
        """Return the bytes of the tile's chunks in each band, end to end."""
        chunks: list[Any] = []
        decode = self._decoder.decode
        fetched = (self._from_file if self._index else self._from_h5py)(bands, tile)
        try:
            for stored, mask in fetched:
                if stored is None:
                    chunks.append(self._decoded_by_h5py(self._corner(bands, tile, len(chunks))))
                    continue
                try:
                    chunks.append(decode(stored, mask))
                except ValueError as error:
                    self.check()
                    raise OSError(
                        f"Cannot read {self._handle}: the chunk at "
                        f"{self._corner(bands, tile, len(chunks))} is damaged ({error}). Restore "
                        "the file, or leave those rows out with rows=."
                    ) from None
        finally:
            fetched.close()
        return np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)

    def _from_file(
        self, bands: Rows, tile: Tile
    ) -> Generator[tuple[bytes | None, int], None, None]:
        """Yield each chunk's stored bytes and filter mask, or None for one to ask h5py about."""
        assert self._index is not None
        offsets, sizes, masks = self._index.of((bands, *tile.chunks))
        with self._handle.descriptor() as descriptor:
            for offset, size, mask in zip(offsets, sizes, masks, strict=True):
                try:
                    yield None if offset == ASK_H5PY else os.pread(descriptor, size, offset), mask
                except OSError as error:
                    raise OSError(error.errno, f"Cannot read {self._handle}: {error}") from None

    def _from_h5py(
        self, bands: Rows, tile: Tile
    ) -> Generator[tuple[bytes | None, int], None, None]:
        with self._handle.opened() as dataset:
            for number in range(len(bands) * math.prod(tile.counts)):
                corner = self._corner(bands, tile, number)
                mask, stored = dataset.id.read_direct_chunk(corner)
                ends = map(int.__add__, corner, self._stored_chunk)
                edge = any(map(int.__gt__, ends, self._stored_shape))
                raw = edge and len(stored) == self._decoder.chunk_bytes
                yield None if raw else stored, mask

    def _corner(self, bands: Rows, tile: Tile, number: int) -> tuple[int, ...]:
        """Return where in the dataset the chunk `number` of `_decode` starts."""
        cell: list[int] = []
        for side in reversed(tile.chunks):
            number, place = divmod(number, side.stop - side.start)
            cell.insert(0, side.start + place)
        cell.insert(self._axis, int(bands[number]))
        return tuple(map(int.__mul__, cell, self._stored_chunk))

    def _decoded_by_h5py(self, corner: tuple[int, ...]) -> bytes:
        """Return one chunk as the decoder would have."""
        ends = map(int.__add__, corner, self._stored_chunk)
        values = self._handle.read(tuple(map(slice, corner, ends)))
        whole = np.zeros(self._stored_chunk, self.dtype)
        whole[tuple(map(slice, values.shape))] = values
        return codecs.shuffled(self._decoder.planes, whole.reshape(-1).view(np.uint8))

    def _pick(self, decoded: Array, tile: Tile, which: Rows, within: Rows) -> Array:
        """Return the tile's part of row `within[i]` of decoded band `which[i]`, for each i."""
        cells, planes = math.prod(tile.counts), self._decoder.planes
        first_row, run = row_runs(self._stored_chunk, self._axis)
        plane_runs = len(first_row) * self.unit_rows
        # `decoded` is in the order (band, chunk, plane, run).
        runs = decoded.reshape(-1, run * self.dtype.itemsize // planes)
        in_band = (np.arange(cells)[:, None] * (planes * plane_runs) + first_row).ravel()
        wanted = (which * (cells * planes * plane_runs) + within)[:, None] + in_band
        if planes == 1:
            return tile.merge(runs.take(wanted, 0), self.dtype, self._trailing)
        # A plane at a time is several times as fast as one transposing copy.
        picked = np.empty((*wanted.shape, run, planes), np.uint8)
        for plane in range(planes):
            picked[..., plane] = runs[plane * plane_runs :].take(wanted, 0)
        return tile.merge(picked, self.dtype, self._trailing)
