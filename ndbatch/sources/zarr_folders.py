"""Where a zarr array is on a local disk, and whether it is still there.

To zarr, a chunk that it cannot find was never written. So an array whose folder is gone, or whose
relative path leads elsewhere after a `chdir`, reads as its fill value.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ndbatch.arrays import Array
from ndbatch.sources.libraries import is_from
from ndbatch.sources.protocol import File
from ndbatch.storage.bytes import LocalFile, local_stamp
from ndbatch.storage.frames import guard_numcodecs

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


def anchored(value: Any) -> Any:
    """Return `value`, or for a zarr array or group with a relative path, its twin by a full one."""
    if not _is_zarr(value) or (folder := folder_of(value)) is None or os.path.isabs(folder):
        return value
    mode = "r" if value.read_only else "r+"
    return sys.modules["zarr"].open(os.path.join(os.getcwd(), folder), mode=mode)


def watched_folders(title: str, item: Any) -> list[File]:
    """Return what watches a zarr array or group that is about to be read."""
    guard_numcodecs()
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
