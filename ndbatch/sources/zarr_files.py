"""The files of a zarr array: watching them on a local disk, and locating its chunks."""

from __future__ import annotations

import importlib
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, runs_of
from ndbatch.foreign import is_from
from ndbatch.sources.chunked import ASK_LIBRARY, ChunkedArray, ChunkTable, Extents
from ndbatch.sources.protocol import JOB_BYTES, File, Hints, Source
from ndbatch.sources.zarr_remote import RemoteFolder
from ndbatch.storage.bytes import LocalFile, local_stamp
from ndbatch.storage.codecs import Decoder, guard_numcodecs
from ndbatch.storage.layout import grid
from ndbatch.storage.remote import Requested, left_to_the_read

# --------------------------------------------------------------------------------------------------
# Where a zarr array is on a local disk, and whether it is still there.
#
# To zarr, a chunk that it cannot find was never written. So an array whose folder is gone, or whose
# relative path leads elsewhere after a `chdir`, reads as its fill value.

is_zarr_array = is_from({"zarr"}, {"Array"})
_is_zarr = is_from({"zarr"}, {"Array", "Group"})
_is_local = is_from({"zarr"}, {"LocalStore", "DirectoryStore"})
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_CHUNK_NAME = re.compile(r"[c\d][.\d]*")
_DEFAULTS = {"dimension_separator": "."}


def folder_of(item: Any) -> str | None:
    """Return the path by which a zarr array or group finds its files, if those are local."""
    store = getattr(item, "chunk_store", None)
    store = item.store if store is None else store
    protocols = getattr(getattr(store, "fs", None), "protocol", ())
    if not (_is_local(store) or (not isinstance(protocols, str) and "local" in protocols)):
        return None
    return str(os.path.join(getattr(store, "root", None) or store.path, item.path))


def remote_folder_of(item: Any) -> RemoteFolder | None:
    """Return the files of a zarr array or group, if it is one that we have opened at a URL."""
    return getattr(item.store, "remote_folder", None) if _is_zarr(item) else None


def anchored(value: Any) -> Any:
    """Return `value`, or for a zarr array or group with a relative path, its twin by a full one."""
    if not _is_zarr(value) or (folder := folder_of(value)) is None or os.path.isabs(folder):
        return value
    mode = "r" if value.read_only else "r+"
    return sys.modules["zarr"].open(os.path.join(os.getcwd(), folder), mode=mode)


def watched_folders(title: str, item: Any) -> list[File]:
    """Return what watches a zarr array or group that is about to be read."""
    guard_numcodecs()
    if remote := remote_folder_of(item):
        return [remote]
    return [] if (folder := folder_of(item)) is None else [Folder(title, item, folder)]


class Folder:
    """The folder at `path`, as zarr will find it."""

    held_open = notices_writes = True

    def __init__(self, title: str, item: Any, path: str) -> None:
        self._title, self._item, self._path, self._since = title, item, path, time.time_ns()
        self._name = os.path.abspath(path)
        self.identity: Hashable = self._name
        found = [file for name in _METADATA if os.path.exists(file := os.path.join(path, name))]
        if not found:
            raise self._changed("is not there")
        self._file = found[0]
        self._stamp, self._metadata = LocalFile(self._file).stamp(), Path(self._file).read_bytes()
        self._folder = os.stat(path)
        # One chunk stands for all, of which there may be millions.
        self._chunk = _a_chunk(path) if is_zarr_array(item) and item.read_only else None

    def check(self) -> None:
        """Raise if it is gone, or is another array. It may have grown, or have new attributes."""
        try:
            stamp = LocalFile(self._file).stamp()
            metadata = self._metadata if stamp == self._stamp else Path(self._file).read_bytes()
        except OSError:
            raise self._changed("is not there") from None
        if stamp != self._stamp:
            kept = os.path.samestat(os.stat(self._path), self._folder)
            # zarr writes the same metadata again for new attributes, and to make the array anew.
            if metadata == self._metadata and self._item.read_only:
                kept = kept and self._chunk is not None and not self._is_newer(self._chunk)
            shape = getattr(self._item, "shape", ())
            if not (kept and _continues(self._metadata, metadata, shape)):
                raise self._changed("has been replaced or has shrunk")
            self._stamp, self._metadata = stamp, metadata
        if self._chunk and not os.path.exists(os.path.join(self._path, self._chunk)):
            raise self._changed(f"lacks the chunk {self._chunk!r}, and has changed")

    def require_chunks(self, places: Sequence[Array | slice]) -> None:
        """Raise if a chunk with any of these places on each axis is empty, or has gone since.

        A writable array may rightly lose one, since zarr removes a chunk that is set to the fill.
        """
        self.check()
        array = self._item
        try:
            sides = getattr(array, "shards", None) or array.chunks
        except NotImplementedError:  # Its chunks differ in size.
            return
        for cell in itertools.product(*map(_chunks_with, places, sides)):
            if hasattr(array, "metadata"):
                key = array.metadata.encode_chunk_key(cell)
            else:
                key = (array._dimension_separator or ".").join(map(str, cell))
            try:
                size = os.path.getsize(os.path.join(self._path, key))
            except FileNotFoundError:
                if array.read_only and self._may_have_lost(key):
                    raise self._changed(f"lacks the chunk {key!r}, and has changed") from None
            else:
                if not size:  # zarr takes an empty shard for one that was never written.
                    raise self._changed(f"has an empty file for the chunk {key!r}")

    def _may_have_lost(self, key: str) -> bool:
        """Say whether a chunk's folder has changed, and no growth or new attribute explains it."""
        above = next((p for p in Path(key).parents if Path(self._path, p).exists()), "")
        written = (name for name in _METADATA if Path(self._path, name).exists())
        return self._is_newer(str(above)) and not any(map(self._is_newer, written))

    def _is_newer(self, name: str) -> bool:
        try:
            return os.stat(os.path.join(self._path, name)).st_mtime_ns > self._since
        except FileNotFoundError:
            return True

    def stamp(self) -> int:
        """Return a hash of its files' stamps. Another handle may write a read-only array."""
        total, folders = 0, [self._path]
        with suppress(OSError):  # The read itself will say what is wrong.
            for folder in folders:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir():
                            folders.append(entry.path)
                        else:
                            total += hash((entry.path, local_stamp(entry.stat())))
        return total

    def close(self) -> None:
        """It holds nothing open."""

    def _changed(self, how: str) -> OSError:
        again = "again" if os.path.isabs(self._path) else "by a path that outlasts a chdir"
        return OSError(
            f"Cannot read {self._title}: its zarr folder {self._name!r} {how}. Restore it, or open "
            f"it {again}."
        )


def _a_chunk(folder: str) -> str | None:
    """Return the key of any one chunk that is in an array's folder."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                if inside := _a_chunk(entry.path):
                    return f"{entry.name}/{inside}"
            elif _CHUNK_NAME.fullmatch(entry.name):
                return entry.name
    return None


def _chunks_with(places: Array | slice, side: int) -> Iterable[int]:
    if isinstance(places, slice):
        return range(places.start // side, -(-places.stop // side))
    return set((places // side).tolist())


def _continues(before: bytes, after: bytes, shape: tuple[int, ...]) -> bool:
    """Say whether the later metadata leaves all of an array of `shape` as it was."""
    with suppress(ValueError):
        old, new = json.loads(before), json.loads(after)
        lengths = zip(shape, new.get("shape", ()), strict=True)
        free = dict.fromkeys(("shape", "attributes", "consolidated_metadata"))
        # As text, since a fill value of NaN is not equal to itself.
        texts = {json.dumps(_DEFAULTS | each | free, sort_keys=True) for each in (old, new)}
        return all(a <= b for a, b in lengths) and len(texts) == 1
    return False


# --------------------------------------------------------------------------------------------------
# The chunks of a zarr array in a folder, sharded or not, for the reader of chunks.
#
# zarr runs several coroutines for a chunk, which takes ten times as long as to decode a small one.
# Only the plain layouts are read here. Whatever is not as expected, such as a chunk that is missing
# or damaged, is left to zarr, so that the values and the verdict are zarr's own.

_COMPRESSORS, _CHECKSUM = ("zstd", "blosc", "gzip"), "crc32c"
_CHECKSUM_BYTES = 4
_KEPT_INDEXES = 16

#: Has zarr read a box of the array.
# The indexes of this many remote shards are fetched together.
_INDEXES_AT_ONCE = 32
_Indexer = Callable[[tuple[slice, ...]], Array]


def open_chunks(array: Any, axis: int, index: _Indexer, reads: Sequence[File]) -> Source | None:
    """Return a source that decodes the chunks of `array`, if it is a plain one in a folder."""
    zarr, storage = sys.modules.get("zarr"), sys.modules.get("zarr.storage")
    if type(array) is not getattr(zarr, "Array", None) or not hasattr(array, "metadata"):
        return None
    remote, local = remote_folder_of(array), type(array.store) is getattr(storage, "LocalStore", 0)
    try:
        if not (remote or (local and hasattr(os, "preadv"))) or not all(array.chunks + array.shape):
            return None
    except NotImplementedError:  # Its chunks differ in size.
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
    hints = Hints("zarr's chunk files", paged=local, stable=array.read_only, remote=not local)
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
        self._remote = remote_folder_of(array)
        self._folder = f"{array.path}/".lstrip("/")
        #: Returns the bytes at a path, given the stamp that they must have.
        self._file: Any = self._remote and self._remote.file
        if self._remote is None:
            self._folder, self._file = os.path.join(array.store.root, self._folder), LocalFile
        # More than any of the compressors makes of values that it cannot shrink.
        self._most_stored = math.prod(self.chunk) * self.dtype.itemsize * 65 // 64 + 2**10

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        offsets, sizes = [0], [self._most_stored]
        for cell in zip(*(each.tolist() for each in self.cells(numbers)), strict=True):
            yield Extents(self._file(self._path(cell)), offsets, sizes)

    def fetch(self, numbers: Rows) -> tuple[list[Any], list[int]]:
        if self._remote is not None:
            with Requested():  # All of its files at once.
                for file, offsets, sizes in self.locate(numbers):
                    file.will_need(offsets, sizes)
                found = super().fetch(numbers)
            self._remote.require_chunks()
            return found
        with suppress(OSError):
            if self._array.metadata is self._metadata:  # Or it has been resized, perhaps.
                return super().fetch(numbers)
        return [None] * len(numbers), [0] * len(numbers)

    def from_library(self, box: tuple[slice, ...], fault: Exception | None) -> Array:
        # zarr would ask the server again, for one chunk after another.
        cell = tuple(side.start // length for side, length in zip(box, self.chunk, strict=True))
        if fault is None and self._remote is not None and self._unwritten(self._remote, cell):
            fill = 0 if self._array.fill_value is None else self._array.fill_value
            return np.full([side.stop - side.start for side in box], fill, self.dtype)
        return self._index(box)

    def _unwritten(self, remote: RemoteFolder, cell: tuple[int, ...]) -> bool:
        return remote.lacks(self._path(cell))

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
        read = partial(_read_index, self._file, self.index_decoder, size, at_end)
        self._index_of = lru_cache(None if self._remote else _KEPT_INDEXES)(read)
        self._index_place, self._indexed = partial(_index_place, size, at_end), set[str]()

    def locate(self, numbers: Rows) -> Iterator[Extents]:
        shards, cells = np.divmod(self.cells(numbers), np.array(self._each)[:, None])
        entries = np.asarray(np.ravel_multi_index(tuple(cells), self._each))
        for low, high in runs_of(np.append(0, np.diff(shards).any(0).cumsum())):
            path, stamp = self._path(tuple(shards[:, low].tolist())), None
            offsets, sizes = np.zeros((2, high - low), np.int64) - 1
            if self._remote is not None and path not in self._indexed:
                self._fetch_indexes(shards[:, low])
            with suppress(FileNotFoundError, ValueError):
                stamp = self._file(path).stamp()
                offsets, sizes = self._index_of(path, stamp)[entries[low:high]].T
            # A chunk that was never written has -1 for both.
            usable = (offsets >= 0) & (offsets < 2**62) & (sizes > 0) & (sizes <= self._most_stored)
            offsets, sizes = np.where(usable, offsets, ASK_LIBRARY), sizes * usable
            yield Extents(self._file(path, stamp), offsets.tolist(), sizes.tolist())

    def _fetch_indexes(self, shard: Rows) -> None:
        """Fetch the index of a shard and those of the next ones. Each takes two requests."""
        counts = grid(self.shape, self._array.shards)
        first = int(np.ravel_multi_index(tuple(shard), counts))
        count = min(_INDEXES_AT_ONCE, 1 + JOB_BYTES // self._index_place(0)[1][0])
        cells = np.unravel_index(range(first, min(first + count, math.prod(counts))), counts)
        paths = list(map(self._path, map(tuple, np.transpose(cells).tolist())))
        files = {path: self._file(path) for path in paths if path not in self._indexed}
        with Requested():
            for file in files.values():
                file.will_need([0], [1])
            for path, file in list(files.items()):
                with left_to_the_read():
                    del files[path]
                    file.will_need(*self._index_place(file.stamp().size))
                    files[path] = file
            for path, file in files.items():
                with left_to_the_read():
                    self._index_of(path, file.stamp())
        self._indexed.update(paths)

    def _unwritten(self, remote: RemoteFolder, cell: tuple[int, ...]) -> bool:
        shard, inside = np.divmod(cell, self._each)
        if remote.lacks(path := self._path(tuple(shard.tolist()))):
            return True
        with suppress(ValueError):
            index = self._index_of(path, remote.file(path).stamp())
            return bool((index[np.ravel_multi_index(tuple(inside), self._each)] == -1).all())
        return False


def _index_place(size: int, at_end: bool, file_size: int) -> tuple[list[int], list[int]]:
    return [max(0, file_size - size) * at_end], [size]


def _read_index(
    opener: Any, decoder: Any, size: int, at_end: bool, path: str, stamp: tuple[int, ...]
) -> Rows:
    room = np.empty(size, np.uint8).data
    count = opener(path, stamp).read_into(*_index_place(size, at_end, stamp[0]), room)
    return np.frombuffer(decoder.decode([room[:count]])[0], np.int64).reshape(-1, 2)
