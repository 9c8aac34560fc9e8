"""A dataset's chunks, for the reader of chunks, which decodes them without libhdf5 and its lock."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ndbatch.arrays import Array, Rows
from ndbatch.sources.chunked import ASK_LIBRARY, ChunkedArray, ChunkTable, Extents
from ndbatch.sources.hdf5.chunk_index import ChunkIndex, stored_raw
from ndbatch.sources.hdf5.filters import load_plugins
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.places import StoredPlaces
from ndbatch.sources.protocol import Hints, Source
from ndbatch.storage.codecs import Decoder


def chunked_dataset(
    handle: Handle, axis: int, decoder: Decoder, index: ChunkIndex | None, reason: str = ""
) -> Source:
    """With an `index`, the chunks are read from the file. Without, h5py fetches them: `reason`."""
    name = decoder.name or "unfiltered"
    route = f"HDF5 fast path: direct decoding of {name} chunks"
    if reason:
        route = f"HDF5: {name} chunks fetched by h5py, because {reason}"
    if index is None or index.offsets.min() == ASK_LIBRARY:
        load_plugins(handle.dataset)
    hints = Hints(route, paged=handle.lends_descriptor, stable=handle.read_only)
    return ChunkedArray(_Chunks(handle, axis, decoder.chunk_bytes, index), decoder, hints, [handle])


class _Chunks(ChunkTable):
    def __init__(self, handle: Handle, axis: int, size: int, index: ChunkIndex | None) -> None:
        super().__init__(handle.shape, handle.dataset.chunks, handle.dataset.dtype, axis)
        self._handle, self._chunk_bytes, self._index = handle, size, index
        self._places = StoredPlaces(handle, axis)

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        # Without an index this serves only for requests, which a wrong place cannot harm.
        index = self._index
        if tables := (index.offsets, index.sizes) if index else self._places.tables():
            offsets, sizes = (table.flat[numbers].tolist() for table in tables)
            yield Extents(self._handle, offsets, sizes)

    def fetch(self, numbers: Rows) -> tuple[list[Any], list[int]]:
        if self._index is not None:
            return super().fetch(numbers)[0], self._index.masks.take(numbers).tolist()
        chunks, masks = [], []
        corners = [
            (n * side).tolist() for n, side in zip(self.cells(numbers), self.chunk, strict=True)
        ]
        with self._handle.opened() as dataset:
            for corner in zip(*corners, strict=True):
                mask, stored = dataset.id.read_direct_chunk(corner)
                raw = stored_raw(dataset, corner, len(stored), self._chunk_bytes)
                chunks.append(None if raw else stored)
                masks.append(mask)
        return chunks, masks

    def from_library(self, box: tuple[slice, ...], fault: Exception | None) -> Array:
        if fault is not None:
            self._handle.check()
            raise self._handle.damaged(tuple(side.start for side in box), fault) from None
        values: Array = self._handle.read(box)
        return values
