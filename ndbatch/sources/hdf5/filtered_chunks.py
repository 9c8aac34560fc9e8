"""Filtered chunks, decoded without libhdf5 and its lock."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, rows_first, spelled_out
from ndbatch.columns import DenseSpec
from ndbatch.lazy import cached_property
from ndbatch.sources.hdf5 import bulk, codecs
from ndbatch.sources.hdf5.chunk_index import ASK_H5PY, ChunkIndex, read_chunks, stored_raw
from ndbatch.sources.hdf5.filters import Decoder, load_plugins
from ndbatch.sources.hdf5.grouped import STRIDE, GroupedDataset, groups_holding
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.places import StoredPlaces, request_bands
from ndbatch.sources.protocol import JOB_BYTES, Crop, Hints, RowGroups
from ndbatch.sources.tiles import Tile, chunks_holding, grid, row_runs, tiles
from ndbatch.storage import Piece

# Below this size a chunk costs more in Python than in decoding, and threads fight for the GIL.
_THREADED_CHUNK_BYTES = 2**12


class ChunkedDataset(GroupedDataset):
    """A dataset of any chunk shape. Its row group is a band of chunks.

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
        self._stored_chunk, self._places = dataset.chunks, StoredPlaces(handle, axis)
        spec = DenseSpec(rows_first(dataset.shape, axis), dataset.dtype)
        chunk, chunk_bytes = rows_first(dataset.chunks, axis), decoder.chunk_bytes
        self._trailing = chunk[1:]
        self._whole_rows = not axis and chunk[1:] == spec.shape[1:]
        route = f"HDF5 fast path: direct decoding of {decoder.name} chunks"
        if reason:
            route = f"HDF5: {decoder.name} chunks fetched by h5py, because {reason}"
        if index is None or index.offsets.min() == ASK_H5PY:
            load_plugins(dataset)
        hints = Hints(
            route,
            paged=handle.lends_descriptor,
            stable=handle.read_only,
            threads=sys.maxsize if chunk_bytes >= _THREADED_CHUNK_BYTES else 1,
            # Chunks as stored and as decoded, and rows as picked, merged and returned.
            scratch_bytes=2 * max(JOB_BYTES, chunk_bytes) + 3 * JOB_BYTES,
        )
        groups = RowGroups(chunk[0], math.prod(grid(spec.shape[1:], chunk[1:])) * chunk_bytes)
        piece = Piece(spec, chunk[0], sides=chunk[1:])
        super().__init__(spec, hints, reads=[handle], groups=groups, pieces=[piece])

    def read_into(self, rows: RowList, out: Array) -> None:
        bands, length = groups_holding(rows, self.groups.rows), self.groups.rows
        if self._whole_rows and len(rows) == len(bands) * length:
            return self.read_whole(bands, out)
        self._read_tiles(rows, bands, self._tiles, out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        most = JOB_BYTES // self._decoder.chunk_bytes
        needed = tiles(self.spec.shape[1:], self._trailing, most, crop)
        self._read_tiles(rows, groups_holding(rows, self.groups.rows), needed, out)

    def read_whole(self, groups: Rows, out: Array) -> None:
        plain, planes = out.reshape(len(groups), -1).view(np.uint8), self._decoder.planes
        if planes == 1:
            self._decode(groups, self._tiles[0], plain)
            return
        decoded = self._decode(groups, self._tiles[0]).reshape(len(groups), planes, -1)
        for plane in range(planes):
            plain[:, plane::planes] = decoded[:, plane]

    def request(self, starts: Rows, stops: Rows) -> int:
        if self._index is None:
            return self._places.request(starts, stops)
        tables = self._index.offsets, self._index.sizes
        return request_bands(self._handle, *tables, self.groups.rows, starts, stops)

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        if self._index is None:
            return super().request_crop(starts, stops, crop)
        tables = self._index.offsets, self._index.sizes
        cells = list(map(chunks_holding, crop, self._trailing))
        return request_bands(self._handle, *tables, self.groups.rows, starts, stops, cells)

    @cached_property
    def _tiles(self) -> list[Tile]:
        return list(
            tiles(self.spec.shape[1:], self._trailing, JOB_BYTES // self._decoder.chunk_bytes)
        )

    def _read_tiles(self, rows: RowList, bands: Rows, needed: Iterable[Tile], out: Array) -> None:
        length = self.groups.rows
        for tile in needed:
            decoded = self._decode(bands, tile).reshape(-1)
            step = max(1, min(STRIDE, JOB_BYTES * len(bands) * length // len(decoded)))
            for low in range(0, len(rows), step):
                band, within = np.divmod(spelled_out(rows[low : low + step]), length)
                picked = self._pick(decoded, tile, bands.searchsorted(band), within)
                tile.of(out)[low : low + step] = picked
            del decoded  # Before the next one is made.

    def _decode(self, bands: Rows, tile: Tile, out: Array | None = None) -> Array:
        """Return a line of bytes for each of the tile's chunks in each band, in `out` if given."""
        shape = len(bands) * math.prod(tile.counts), self._decoder.chunk_bytes
        if self._index is None:
            return _in_lines(self._one_by_one(bands, tile, *self._from_h5py(bands, tile)), out)
        offsets, sizes, masks = self._index.of((bands, *tile.chunks))
        with self._handle.any_descriptor() as descriptor:
            try:
                lead = bulk.headroom(math.prod(shape), len(sizes))
                stored, starts = read_chunks(descriptor, offsets, sizes, lead)
            except OSError as error:
                self._handle.check()
                raise OSError(error.errno, f"Cannot read {self._handle}: {error}") from None
        if self._decoder.bulk and not masks.any() and sizes.all():
            lines = np.empty(shape, np.uint8) if out is None else out
            if self._decoder.bulk(stored, starts, sizes, lines):
                return lines
            del lines
        chunks = [
            None if offset == ASK_H5PY else stored.data[start : start + size]
            for offset, start, size in zip(
                offsets.tolist(), starts.tolist(), sizes.tolist(), strict=True
            )
        ]
        return _in_lines(self._one_by_one(bands, tile, chunks, masks.tolist()), out)

    def _one_by_one(
        self, bands: Rows, tile: Tile, stored: list[Any], masks: list[int]
    ) -> list[Any]:
        """Decode chunks with any filter masks. One that is None is left to h5py."""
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
                self._handle.check()
                raise self._handle.damaged(self._corner(bands, tile, number), error) from None
        return chunks

    def _from_h5py(self, bands: Rows, tile: Tile) -> tuple[list[bytes | None], list[int]]:
        chunks, masks = [], []
        with self._handle.opened() as dataset:
            for number in range(len(bands) * math.prod(tile.counts)):
                corner = self._corner(bands, tile, number)
                mask, stored = dataset.id.read_direct_chunk(corner)
                raw = stored_raw(dataset, corner, len(stored), self._decoder.chunk_bytes)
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
        whole = np.zeros(self._stored_chunk, self.spec.dtype)
        whole[tuple(map(slice, values.shape))] = values
        return codecs.shuffled(self._decoder.planes, whole.reshape(-1).view(np.uint8))

    def _pick(self, decoded: Array, tile: Tile, which: Rows, within: Rows) -> Array:
        """Return the tile of row `within[i]` of decoded band `which[i]`, for each i."""
        cells, planes = math.prod(tile.counts), self._decoder.planes
        first_row, run = row_runs(self._stored_chunk, self._axis)
        plane_runs = len(first_row) * self.groups.rows
        # `decoded` is in the order (band, chunk, plane, run).
        runs = decoded.reshape(-1, run * self.spec.dtype.itemsize // planes)
        in_band = (np.arange(cells)[:, None] * (planes * plane_runs) + first_row).ravel()
        wanted = (which * (cells * planes * plane_runs) + within)[:, None] + in_band
        if planes == 1:
            return tile.merge(runs.take(wanted, 0), self.spec.dtype, self._trailing)
        # A plane at a time is several times as fast as one transposing copy.
        picked = np.empty((*wanted.shape, run, planes), np.uint8)
        for plane in range(planes):
            picked[..., plane] = runs[plane * plane_runs :].take(wanted, 0)
        return tile.merge(picked, self.spec.dtype, self._trailing)


def _in_lines(chunks: list[Any], out: Array | None) -> Array:
    lines = [np.frombuffer(chunk, np.uint8) for chunk in chunks]
    if out is None and len(lines) == 1:
        return lines[0][None]
    # Unlike `bytes.join`, this lets go of the GIL while it copies.
    joined: Array = np.concatenate(lines, out=None if out is None else out.reshape(-1))
    return joined.reshape(len(lines), -1)
