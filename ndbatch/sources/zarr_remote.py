"""The files of a zarr store at a URL, and the store through which zarr itself reads them.

Each chunk is a file with a version of its own. So one counts as changed if it differs from when we
first saw it, or was written after the store was opened.
"""

from __future__ import annotations

import importlib
import json
import posixpath
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from ndbatch.storage.bytes import UNWANTED, changed
from ndbatch.storage.remote import POLL_SECONDS, Answer, Location, RemoteFile, Version

#: One of these is in the folder of every array and group.
MARKS = ("zarr.json", ".zarray", ".zgroup")
_METADATA = (*MARKS, ".zattrs", ".zmetadata")
# Why the read that is under way should end. It is empty while there is no such reason.
_ENDINGS: ContextVar[list[Exception] | None] = ContextVar("_ENDINGS", default=None)


class RemoteFolder:
    """A key is a path from the top of the bucket or host, since an array's names lie above it."""

    held_open, notices_writes = False, True

    def __init__(self, location: Location) -> None:
        self.top = list(filter(None, location.steps))
        self.location = Location(location.system, location.root, (*self.top,), location.query)
        self.identity: Hashable = self.location
        # The version of each file that has been asked for, and the bytes of the metadata.
        self._versions: dict[str, Version | None] = {}
        self._metadata: dict[str, bytes | None] = {}
        self._opened = 0.0
        # A new object whenever a chunk is not found, and the last after which its array was seen.
        self._lacked = self._confirmed = object()
        self._refuses_missing = self._refused = False

    def exists(self) -> bool:
        """Say whether an array or a group is there."""
        # A bucket that may not be listed refuses a missing key, as it does some of these.
        self._refuses_missing = True
        (found,) = self.marked([""])
        self._refuses_missing = found and self._refused
        return found

    def marked(self, names: Sequence[str]) -> list[bool]:
        """Say for each place under the top whether it has an array or a group, and fetch those."""
        places = ["/".join([*self.top, *filter(None, name.split("/"))]) for name in names]
        keys = [posixpath.join(place, name) for place in places for name in _METADATA]
        for key, request in [(key, self.sent(key)) for key in keys]:
            self.received(key, request)
        return [
            any(self._metadata[posixpath.join(place, name)] is not None for name in MARKS)
            for place in places
        ]

    def file(self, key: str, stamp: object = None) -> RemoteFile:
        """Return the bytes of a chunk or a shard. They always have the stamp first seen."""
        return _File(self, key, self.location.at(key.split("/")), self._versions.get(key))

    def lacks(self, key: str) -> bool:
        """Say whether a file has been asked for, and was not found."""
        return self._versions.get(key, True) is None

    def sent(self, key: str, start: int = 0, stop: int | None = None) -> Future[Any] | None:
        """Start to fetch a range of a file, unless it is metadata that we have."""
        location = self.location.at(key.split("/"))
        return None if key in self._metadata else location.client.get(location.path, start, stop)

    def received(self, key: str, request: Future[Answer | OSError] | None) -> bytes | None:
        """Return what was `sent` for, or None if there is no such file."""
        data, is_metadata = self._metadata.get(key), posixpath.basename(key) in _METADATA
        try:
            if request is not None:
                answer = self.file(key).received(request)
                data, self._opened = bytes(answer.data), self._opened or answer.date
        except FileNotFoundError:
            pass
        except PermissionError:
            if not (is_metadata and self._refuses_missing):
                raise
            self._refused = True
        if is_metadata:
            self._metadata[key] = data
        return data

    def accept(self, key: str, version: Version | None) -> None:
        """Raise if a file has changed. `None` is no file."""
        first = self._versions.setdefault(key, version)
        late = version is not None and 0 < self._opened < version.written
        if (first and first[:2]) != (version and version[:2]) or late:
            raise changed(repr(str(self.location.at(key.split("/"))))) from None
        if version is None and posixpath.basename(key) not in _METADATA:
            self._lacked = object()

    def require_chunks(self, places: object = None) -> None:
        """Raise if chunks that were not found may have been removed, together with their array."""
        if (lacked := self._lacked) is not self._confirmed:
            marks = [key for key, data in list(self._metadata.items()) if data]
            files = [self.file(key) for key in marks if posixpath.basename(key) in MARKS]
            for file, sent in [(f, f.location.client.get(f.location.path, 0, 1)) for f in files]:
                file.received(sent)
            self._confirmed = lacked

    def members(self, path: str) -> list[str]:
        """Return the names in a group, from consolidated metadata if its server lists nothing."""
        found = self.location.at(path.split("/")).members()
        if names := [name for name, is_folder in found.items() if is_folder]:
            return names
        top, keys = "/".join(self.top), set[str]()
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            if old := self._metadata.get(f"{top}/.zmetadata".lstrip("/")):
                keys = set(map(posixpath.dirname, json.loads(old)["metadata"]))
            else:
                new = json.loads(self._metadata[f"{top}/zarr.json".lstrip("/")] or "")
                keys = set(new["consolidated_metadata"]["metadata"])
        if not (keys or found or self.location.members()):
            raise ValueError(
                f"The server of {str(self.location)!r} does not list its folders, and the store "
                "has no consolidated metadata. Name an array as key=, without a glob."
            )
        places = (posixpath.split(posixpath.join(top, key)) for key in keys)
        return [name for above, name in places if above == path and name]

    def store(self) -> Any:
        """Return a store for zarr."""
        return _store_class()(self)

    def stamp(self) -> None:
        """It needs none, since any change is an error."""

    def check(self) -> None:
        """Each answer is checked, so between reads there is nothing to check."""

    def close(self) -> None:
        """It holds nothing open."""


class _File(RemoteFile):
    def __init__(
        self, folder: RemoteFolder, key: str, location: Location, version: Version | None
    ) -> None:
        super().__init__(location)
        self._folder, self._key, self.version = folder, key, version

    def stamp(self) -> Version:
        if self._folder.lacks(self._key):
            raise FileNotFoundError(str(self.location))
        return super().stamp()

    def accept(self, version: Version | None) -> None:
        self._folder.accept(self._key, version)
        self.version = version


@contextmanager
def one_read() -> Iterator[None]:
    """Raise our store's first fault at the end, and until then have it tell zarr of no more chunks.

    If zarr 3 saw the fault, it would leave the rest of the read running, even into the exit.
    """
    token = _ENDINGS.set(endings := list[Exception]())
    try:
        yield
    except BaseException:
        # Ctrl-C, a damaged chunk or the exit itself has left the rest running. Let it notice.
        endings.append(CancelledError())
        time.sleep(2 * POLL_SECONDS)
        raise
    finally:
        _ENDINGS.reset(token)
    if endings:
        raise endings.pop()


@cache
def _store_class() -> Any:
    zarr = importlib.import_module("zarr")
    if zarr.__version__.startswith("2."):
        return type("RemoteStore", (_StoreOfZarr2, zarr.storage.Store), {})
    return type("RemoteStore", (_StoreOfZarr3, zarr.abc.store.Store), {})


class _StoreOfZarr2:
    _writeable = _erasable = _listable = False

    def __init__(self, folder: RemoteFolder) -> None:
        self.remote_folder = folder

    def getitems(self, keys: Sequence[str], *, contexts: Any = None) -> Mapping[str, bytes]:
        folder = self.remote_folder
        found = [(key, folder.sent(key)) for key in keys]
        return {key: d for key, sent in found if (d := folder.received(key, sent)) is not None}

    def __getitem__(self, key: str) -> bytes:
        return self.getitems([key])[key]

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __setitem__(self, *arguments: Any) -> None:
        raise PermissionError("The store is read-only.")

    __delitem__ = __setitem__


class _StoreOfZarr3:
    supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

    def __init__(self, folder: RemoteFolder) -> None:
        super().__init__(read_only=True)  # type: ignore[call-arg]
        self.remote_folder = folder

    def __eq__(self, other: object) -> bool:
        return getattr(other, "remote_folder", None) is self.remote_folder

    def __hash__(self) -> int:
        return id(self.remote_folder)

    def __repr__(self) -> str:
        return str(self.remote_folder.location)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
        stop, folder = getattr(byte_range, "end", None), self.remote_folder
        if hasattr(byte_range, "suffix"):
            if await self._fetched(key, 0, 1) is None:
                return None
            start = max(0, folder.file(key).stamp().size - byte_range.suffix)
        data = await self._fetched(key, start, stop)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def exists(self, key: str) -> bool:
        return await self._fetched(key, 0, None) is not None

    async def _fetched(self, key: str, start: int, stop: int | None) -> bytes | None:
        import asyncio  # It is slow to import, and zarr has done so.

        if endings := _ENDINGS.get():
            return None
        try:
            if (request := self.remote_folder.sent(key, start, stop)) is not None:
                answer = asyncio.wrap_future(request)
                while not (await asyncio.wait([answer], timeout=POLL_SECONDS))[0]:
                    if endings or UNWANTED.get()():
                        answer.cancel()
                        raise CancelledError
            return self.remote_folder.received(key, request)
        except Exception as error:
            if endings is None:
                raise
            if not endings:
                endings.append(error)
            return None

    def _refuse(self, *arguments: Any) -> None:
        raise NotImplementedError("The store only reads single keys.")

    get_partial_values = set = set_partial_values = delete = _refuse
    list = list_prefix = list_dir = _refuse
