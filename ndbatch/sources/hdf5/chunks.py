"""A dataset's chunks: their filters, and where each lies in the file."""

from __future__ import annotations

import array
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows, disjoint, ranges, rows_first, run_edges
from ndbatch.sources.chunked import ASK_LIBRARY, ChunkedArray, ChunkTable, Extents
from ndbatch.sources.hdf5 import allow_list
from ndbatch.sources.hdf5.allow_list import NotAllowed, require
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.protocol import Hints, Source
from ndbatch.storage import codecs
from ndbatch.storage.bytes import grid_places, request_rows
from ndbatch.storage.codecs import Decoder
from ndbatch.storage.layout import grid
from ndbatch.text import as_text, printable

# --------------------------------------------------------------------------------------------------
# A dataset's filters, and undoing those that we know.

_GZIP, _SHUFFLE, _FLETCHER32, _LZF, _BLOSC, _ZSTD = 1, 2, 3, 32000, 32001, 32015
_EXTRA = {_LZF: "lzf", _BLOSC: "blosc", _ZSTD: "zstd"}
_NAMES = {_GZIP: "gzip", _SHUFFLE: "shuffle", _FLETCHER32: "fletcher32", **_EXTRA}


@dataclass(frozen=True, slots=True)
class Filter:
    """One entry of a dataset's filter list."""

    code: int
    name: str
    values: tuple[int, ...]


def filters_of(dataset: Any) -> list[Filter]:
    """Return the filters in the order of writing. `dataset.compression` hides most of this."""
    properties = dataset.id.get_create_plist()
    filters = []
    for code, _, values, stored_name in map(
        properties.get_filter, range(properties.get_nfilters())
    ):
        name = printable(as_text(stored_name).partition(";")[0]) or f"filter {code}"
        filters.append(Filter(code, _NAMES.get(code, name), values))
    return filters


def load_plugins(dataset: Any) -> list[Filter]:
    """Load `hdf5plugin` if h5py lacks one of the dataset's filters. Return those still missing."""

    def missing() -> list[Filter]:
        return [entry for entry in filters_of(dataset) if not h5py.h5z.filter_avail(entry.code)]

    if missing():
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")
    return missing()


def require_filters(handle: Handle) -> None:
    """Raise if h5py cannot read the dataset for want of a filter."""
    if (lacking := load_plugins(handle.dataset)) and handle.dataset.size:
        try:  # An optional filter may have been skipped when the file was written.
            handle.dataset[(0,) * handle.dataset.ndim]
        except OSError:
            raise OSError(
                f"Cannot read {handle}: it needs {lacking[0].name!r} (HDF5 filter number "
                f"{lacking[0].code}), which is not installed. Try `pip install hdf5plugin`."
            ) from None


def decoder_of(dataset: Any, element_bytes: int) -> codecs.Decoder:
    """Return the decoder of a dataset's chunks, if we know all its filters."""
    filters = filters_of(dataset)
    name = " + ".join(entry.name for entry in filters)
    chunk_bytes = size = math.prod(dataset.chunks) * element_bytes
    steps: list[tuple[int, Callable[[Any], Any]]] = []
    planes, compressed = 1, False
    for place, entry in enumerate(filters):
        bit = 1 << place
        if entry.code == _FLETCHER32:
            steps.append((bit, partial(_each, codecs.verified)))
            size += 4
        elif compressed or entry.code not in _NAMES:
            raise NotAllowed(f"its chunks are {name}")
        elif entry.code != _SHUFFLE:
            steps.append((bit, partial(_decompressor(entry), size)))
            compressed = True
        elif place or entry.values != (element_bytes,):
            require(len(entry.values) == 1 and entry.values[0], "its shuffle filter is odd")
            steps.append((bit, partial(_each, partial(codecs.unshuffled, entry.values[0]))))
        else:
            planes = element_bytes
    together = codecs.blosc_as_one_frame if len(steps) == 1 and filters[-1].code == _BLOSC else None
    return codecs.Decoder(name, chunk_bytes, steps[::-1], planes, together)


def _each(step: Callable[[Any], Any], chunks: list[Any]) -> list[Any]:
    return list(map(step, chunks))


def _decompressor(entry: Filter) -> Callable[[int, Any], Any]:
    if entry.code == _GZIP:
        return codecs.inflated
    try:
        return codecs.from_imagecodecs(entry.name)
    except ImportError:
        raise NotAllowed(
            f"its chunks are {entry.name}; `pip install imagecodecs` makes that faster"
        ) from None


# --------------------------------------------------------------------------------------------------
# Where each chunk lies in the file.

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
    if handle.remote and not handle.user_block:  # The trial would fetch a chunk for nothing.
        return 0
    _, expected = handle.dataset.id.read_direct_chunk(chunk.chunk_offset)
    bases = [
        n
        for n in {0, handle.user_block}
        if handle.stored(chunk.byte_offset + n, chunk.size) == expected
    ]
    allow_list.require(len(bases) == 1, "its chunk addresses could not be confirmed")
    return bases[0]


# --------------------------------------------------------------------------------------------------
# Where in its file a dataset that h5py reads has its rows, so that they can be requested ahead.
#
# A wrong place would only waste a read, so this needs none of the checks of the direct readers.

#: libhdf5 lets a heap grow to this size, unless a single row needs more.
HEAP_BYTES = 2**16


class StoredPlaces:
    """The places of a dataset's elements. Its chunks are listed when they are first needed."""

    def __init__(self, handle: Handle, axis: int) -> None:
        self._handle, self._axis, self._chunk = handle, axis, handle.dataset.chunks
        self._offset = 0
        self._unlisted = bool(self._chunk)
        self._tables: tuple[Rows, Array] | None = None
        if not self._chunk and (size := handle.dataset.id.get_storage_size()):
            self._offset = handle.dataset.id.get_offset()
            self._axes = contiguous_axes((*handle.shape, size // math.prod(handle.shape)), axis)

    def request(self, starts: Rows, stops: Rows) -> int:
        """As `Source.request`."""
        handle = self._handle
        if not handle.addressed:
            return 0
        if self._offset:
            return request_rows(handle.request, self._offset, self._axes, starts, stops)
        if (tables := self.tables()) is None:
            return 0
        (offsets, sizes), length, asked = tables, self._chunk[self._axis], 0
        bands = ranges(*disjoint(starts // length, (stops - 1) // length + 1))
        for band, *cells in grid_places((len(bands), *offsets.shape[1:])):
            chunks = (bands[band], *cells)
            asked += handle.request(offsets[chunks], offsets[chunks] + sizes[chunks])
        return asked

    def tables(self) -> tuple[Rows, Array] | None:
        """Return each chunk's offset and size, on a grid with the batch axis first."""
        if self._unlisted and self._handle.addressed:
            self._unlisted = False
            with suppress(Exception):  # An odd file can make this fail, and h5py may still read it.
                self._tables = self._listed()
        return self._tables

    def _listed(self) -> tuple[Rows, Array] | None:
        handle, counts = self._handle, grid(self._handle.shape, self._chunk)
        with handle.opened() as dataset:
            if not mostly_written(dataset, counts):
                return None
            offsets, sizes = np.zeros(counts, np.int64), np.zeros(counts, np.uint32)
            # Before HDF5 2, addresses count from the end of the user block.
            base = handle.user_block * (h5py.version.hdf5_version_tuple < (2,))

            def note(masks: Rows, addresses: Rows, lengths: Rows, corners: Rows) -> None:
                inside = (corners < handle.shape).all(1)
                places = tuple((corners[inside] // self._chunk).T)
                offsets[places], sizes[places] = addresses[inside] + base, lengths[inside]

            list_chunks(dataset, note)
        return np.moveaxis(offsets, self._axis, 0), np.moveaxis(sizes, self._axis, 0)


class HeapPlaces:
    """The heaps that hold variable-length rows. libhdf5 reads a whole heap for any row in it."""

    def __init__(self, handle: Handle, runs: list[Array]) -> None:
        """Take what `runs` returned for each stretch of the rows, in order."""
        self._handle = handle
        self._first_rows, addresses, largest = np.concatenate(
            [np.zeros((3, 0), np.int64), *runs], 1
        )
        # A heap ends where the next one starts, at the latest.
        known = np.append(np.unique(addresses), handle.file_size)
        following = known[known[:-1].searchsorted(addresses, "right")]
        largest[:] = np.minimum(following, addresses + largest + HEAP_BYTES)
        self._offsets, self._ends = addresses, largest

    @staticmethod
    def runs(first_row: int, addresses: Rows, sizes: Rows) -> Array:
        """Return the first row, the heap and the largest row's bytes of each run in one heap."""
        filled = np.flatnonzero(sizes)
        firsts = filled[run_edges(addresses[filled])[:-1]] if len(filled) else filled
        return np.stack([firsts + first_row, addresses[firsts], np.maximum.reduceat(sizes, firsts)])

    def request(self, starts: Rows, stops: Rows) -> int:
        """As `Source.request`."""
        if not self._handle.addressed:
            return 0
        low = (self._first_rows.searchsorted(starts, "right") - 1).clip(0)
        runs = ranges(*disjoint(low, self._first_rows.searchsorted(stops)))
        base = self._handle.user_block
        return self._handle.request(self._offsets[runs] + base, self._ends[runs] + base)


def contiguous_axes(shape: tuple[int, ...], axis: int) -> list[tuple[int, int]]:
    """Return the stride and length of each axis of an array of bytes, with `axis` first."""
    strides = tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))
    return list(zip(rows_first(strides, axis), rows_first(shape, axis), strict=True))


# --------------------------------------------------------------------------------------------------
# A dataset's chunks, for the reader of chunks, which decodes them without libhdf5 and its lock.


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
    hints = Hints(
        route, paged=handle.lends_descriptor, stable=handle.read_only, remote=handle.remote
    )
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
        return self._handle.reading(partial(self._by_h5py, numbers), partial(self._ask, numbers))

    def _ask(self, numbers: Rows) -> None:
        for file, offsets, sizes in self.locate(numbers):
            file.will_need(offsets, sizes)

    def _by_h5py(self, numbers: Rows) -> tuple[list[Any], list[int]]:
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
