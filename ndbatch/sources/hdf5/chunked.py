"""Filtered chunks, decoded without libhdf5 and its lock."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import JOB_BYTES, Request, SlowSource, rows_first
from ndbatch.sources.hdf5 import codecs
from ndbatch.sources.hdf5.filters import Decoder, load_plugins
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.index import ASK_H5PY, ChunkIndex, read_chunks, stored_raw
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
        self._stored_chunk = dataset.chunks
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
        if request.consecutive and not self._axis and self._trailing == self.shape[1:]:
            self._copy(request, store)
            return
        bands, length = request.units, self.unit_rows
        for tile in self._tiles:
            decoded = _joined(self._decode(bands, tile))
            for rows, slots in request.pieces(JOB_BYTES * len(bands) * length // len(decoded)):
                band, within = np.divmod(rows, length)
                tile.put(store, slots, self._pick(decoded, tile, bands.searchsorted(band), within))
            del decoded  # Before the next one is made.

    def whole(self, units: Rows) -> Array:
        """Return these chunks of a one-axis dataset, end to end and each at its full length."""
        return self._unshuffled(self._decode(units, self._tiles[0])).reshape(-1).view(self.dtype)

    def _copy(self, request: Request, store: Array) -> None:
        """Serve runs of rows from chunks that hold whole rows, with one copy for each."""
        chunks = self._decode(request.units, self._tiles[0])
        plain = self._unshuffled(chunks) if self._decoder.planes > 1 else chunks
        memory = store.reshape(-1).view(np.uint8).data
        if (
            isinstance(plain, np.ndarray)
            and (request.stops - request.starts == self.unit_rows).all()
        ):
            # One call, without the GIL, into a view that has a chunk's room starting at every slot.
            shape = (len(store) - self.unit_rows + 1, plain.shape[1])
            np.ndarray(shape, np.uint8, memory, strides=(self.row_bytes, 1))[request.starts] = plain
            return
        skipped = request.rows(request.starts) - request.units * self.unit_rows
        places = np.stack([request.starts, request.stops, skipped], 1) * self.row_bytes
        for chunk, (start, stop, skip) in zip(plain, places.tolist(), strict=True):
            memory[start:stop] = memoryview(chunk)[skip : skip + stop - start]

    def _unshuffled(self, chunks: list[Any]) -> Array:
        """Return a line of plain bytes for each decoded chunk."""
        count, planes = len(chunks), self._decoder.planes
        decoded = _joined(chunks).reshape(count, planes, -1)
        chunks.clear()
        if planes == 1:
            return decoded[:, 0]
        plain = np.empty((count, decoded.shape[2], planes), np.uint8)
        for plane in range(planes):
            plain[..., plane] = decoded[:, plane]
        return plain.reshape(count, -1)

    def _decode(self, bands: Rows, tile: Tile) -> list[Any]:
        """Return the bytes of the tile's chunks in each band."""
        stored, masks = (self._from_file if self._index else self._from_h5py)(bands, tile)
        if not any(masks) and all(stored):
            with suppress(ValueError):  # Then find the chunk at fault.
                return self._decoder.decode(stored)
        chunks: list[Any] = []
        for number, (chunk, mask) in enumerate(zip(stored, masks, strict=True)):
            if chunk is None:
                chunks.append(self._decoded_by_h5py(self._corner(bands, tile, number)))
                continue
            try:
                chunks += self._decoder.decode([chunk], mask)
            except ValueError as error:
                self.check()
                raise self._handle.damaged(self._corner(bands, tile, number), error) from None
        return chunks

    def _from_file(self, bands: Rows, tile: Tile) -> tuple[list[bytes | None], list[int]]:
        """Return each chunk's stored bytes, or None to ask h5py for it, and its filter mask."""
        assert self._index is not None
        offsets, sizes, masks = self._index.of((bands, *tile.chunks))
        with self._handle.descriptor() as descriptor:
            try:
                return read_chunks(descriptor, offsets, sizes), masks
            except OSError as error:
                raise OSError(error.errno, f"Cannot read {self._handle}: {error}") from None

    def _from_h5py(self, bands: Rows, tile: Tile) -> tuple[list[bytes | None], list[int]]:
        chunks, masks = [], []
        with self._handle.opened() as dataset:
            for number in range(len(bands) * math.prod(tile.counts)):
                corner = self._corner(bands, tile, number)
                mask, stored = dataset.id.read_direct_chunk(corner)
                raw = stored_raw(dataset, corner, len(stored), self._decoder)
                chunks.append(None if raw else stored)
                masks.append(mask)
        return chunks, masks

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


def _joined(chunks: list[Any]) -> Array:
    return np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)
