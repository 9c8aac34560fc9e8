"""Opening files by name: for `open_array`, and again in worker processes."""

from __future__ import annotations

import fnmatch
import glob
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import h5py

from ndbatch.arrays import Array
from ndbatch.machine import lost_names
from ndbatch.sources.hdf5 import encodings, remote
from ndbatch.sources.hdf5.contents import stand_in, storage_of, visited
from ndbatch.sources.hdf5.handle import H5PY_LOCK, SIGNATURE, Handle, open_objects, reopening
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.hdf5.meanings import files_of, outline_of
from ndbatch.sources.hdf5.netcdf import RENAMED, variable
from ndbatch.sources.hdf5.open import open_item, read_scalar
from ndbatch.sources.named import REFUSALS, Container, Entry, Inspected, SeenFile, natural
from ndbatch.sources.outline import Outline, Stamps, layout_for
from ndbatch.sources.protocol import Source
from ndbatch.storage.bytes import absolute
from ndbatch.text import as_text, printable

# --------------------------------------------------------------------------------------------------
# The datasets that `open_array` names: finding them, and opening them for an iterator.

T = TypeVar("T")


class Hdf5File(Container):
    """A local file is opened for each call. A remote one keeps the metadata that it has fetched."""

    format = "HDF5"

    def __init__(self, file: SeenFile) -> None:
        self._file, self.path = file, file.path
        self.remote, self.identity = file.remote, file.identity
        self._pages = remote.Pages(file) if file.remote else None
        if not is_signed(file.head):  # It may have a large user block.
            self._each([""], lambda *_: None)
        file.head = b""  # There may be thousands.

    def matches(self, key: str) -> list[str]:
        return [key] if glob.escape(key) == key else self._each([key], _keys)[0]

    def entries(self, key: str) -> list[Entry]:
        # A level at a time, so that a remote file's groups are fetched together.
        found, seen, level = [], set[Any](), [tuple[Any, ...]()]
        while level:
            visits = self._each(level, lambda file, names: visited(find(file, key), names))
            above, level = level, []
            for names, (entry, group, members) in zip(above, visits, strict=True):
                if group not in seen:  # Links can make a cycle.
                    seen |= {group} - {None}
                    steps = (*filter(None, key.split("/")), *map(as_text, names))
                    found += [replace(entry, steps=steps)] if entry else []
                    level += [(*names, name) for name in members]
        return sorted(found, key=lambda entry: list(map(natural, entry.steps)))

    def outlines(self, names: Sequence[str], axis: int | None, labels: bool) -> list[Outline]:
        return self._each(names, lambda f, name: outline_of("The key", find(f, name), axis, labels))

    def sources(
        self, title: str, names: Sequence[str], axis: int | None, held: bool
    ) -> list[Source | Array]:
        def opened(file: Any, name: str, hold: Any = remote.handle_for) -> Source | Array:
            if getattr(item := find(file, name), "shape", None) == () and axis is None:
                return read_scalar(title, item)
            return open_item(title, item, layout_for(axis or 0), hold)

        if self.remote:
            return self._each(names, opened)
        self._file.check()
        file = self._opened(self.path)
        if held:  # Closing the sources, or dropping them, closes it.
            with ExitStack() as on_error:
                on_error.callback(file.close)
                found = [opened(file, name, partial(Handle, opened_by_us=file)) for name in names]
                on_error.pop_all()
            return found
        with reopening(file) as hold:
            return [opened(file, name, hold) for name in names]

    def stamps(self, names: Sequence[str]) -> Stamps:
        read = [] if self.remote else self._each(names, lambda f, name: files_of(find(f, name)))
        return [*dict.fromkeys([*self._file.stamps(), *(path for own in read for path in own)])]

    def storage(self, name: str) -> list[str]:
        return self.inspected([name])[0].lines

    def inspected(self, names: Sequence[str]) -> list[Inspected]:
        def inspected(file: Any, name: str) -> Inspected:
            lines: list[str] = []
            try:
                item = variable(item := find(file, name)) or item
                lines += storage_of(item)
                source = stand_in(f"data {name!r}", item)
                return Inspected(lines, (outline_of(f"/{name}", item, 0), source))
            except REFUSALS as error:
                return Inspected(lines, error)

        # The file stays open for as long as those sources last.
        if self.remote:
            return self._each(names, inspected)
        return list(map(partial(inspected, self._opened(self.path)), names))

    def _each(self, names: Sequence[Any], function: Callable[[Any, Any], T]) -> list[T]:
        if self._pages is not None:
            return self._pages.opening(names, function, self._opened)
        self._file.check()
        with self._opened(self.path) as file:
            return [function(file, name) for name in names]

    def _opened(self, file: Any) -> Any:
        """Open it for reading, or raise a one-line error that names it."""
        try:
            return h5py.File(file, "r")
        except OSError as error:
            words = printable(" ".join(str(error).split()))
            reason = os.strerror(error.errno) if error.errno else words
            if "signature not found" in words:
                reason = (
                    "It is not an HDF5 file, nor .npy or .npz. For a table of text, pass what "
                    "pandas.read_csv(path) gives"
                )
            if isinstance(error, BlockingIOError):
                reason = "Another process has it open for writing"
            if "locking flag" in reason:
                reason = (
                    "This process has it open with other locking. Close it, or pass its dataset"
                )
            raise type(error)(f"Cannot open {self.path!r}. {reason}.") from None


def is_signed(head: bytes) -> bool:
    """Say whether the start of a file has HDF5's signature, there or after a user block."""
    return any(head.startswith(SIGNATURE, start) for start in (0, 2**9, 2**10, 2**11, 2**12, 2**13))


def find(file: Any, key: str) -> Any:
    """Return `file[key]`, or raise an error that lists the keys that exist."""
    group = file
    for text in filter(None, key.split("/")):
        # A name that is not UTF-8 is known by its bytes.
        step = text if text.isprintable() else text.encode(errors="surrogateescape")
        linked = isinstance(remote.is_opening() and encodings.link(group, step), h5py.ExternalLink)
        found = isinstance(group, h5py.Group) and not linked
        item = encodings.member(group, step) if found else None
        if linked:
            raise KeyError(
                f"{step!r} in {file.filename!r} is a link to another file, and those are not "
                "followed from a URL. Open that file."
            )
        if item is None and isinstance(encodings.link(group, step), h5py.ExternalLink):
            raise KeyError(f"{step!r} in {file.filename!r}{encodings.dead_link(group, step)}.")
        if item is None:
            group = group if isinstance(group, h5py.Group) else group.parent
            raise KeyError(
                f"{file.filename!r} has no {key!r}. The keys in {group.name!r} are "
                f"{encodings.members(group)}."
            )
        group = item
    return group


def _keys(file: Any, key: str) -> list[str]:
    if encodings.member(file, key) is not None:
        return [key]
    found = [""]
    for pattern in filter(None, key.split("/")):
        for path in found if remote.is_opening() else ():  # Then all are fetched at once.
            encodings.link(encodings.member(file, path or "/"), pattern)
        found = [f"{path}/{name}" for path in found for name in _matches(file, path, pattern)]
    if not found:
        start = re.split(r"[^/]*[*?[]", key)[0]
        raise KeyError(
            f"{file.filename!r} has no key that matches {key!r}. The keys in {start or '/'!r} are "
            f"{encodings.members(find(file, start))}."
        )
    return sorted(found, key=natural)


def _matches(file: Any, path: str, pattern: str) -> list[str]:
    if not isinstance(group := encodings.member(file, path or "/"), h5py.Group):
        if group is None:
            find(file, path)  # A link that leads nowhere may stand for an episode.
        return []
    if (named := encodings.link(group, pattern) is not None) or glob.escape(pattern) == pattern:
        return [pattern] * named
    # A variable that netCDF has renamed is reached through the name that it gives way to.
    names = (name for name in group if isinstance(name, str) and not name.startswith(RENAMED))
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


# --------------------------------------------------------------------------------------------------
# h5py objects in worker processes: inherited through a fork, or opened again by name.


def ready_for_fork() -> list[int] | None:
    """Return the descriptors of the open files, or None if a forked child could not read them."""
    descriptors = []
    with H5PY_LOCK:
        for file in map(h5py.File, {file for _, file in open_objects()}):
            # Other drivers seek, and children share a position.
            if file.driver not in ("sec2", "core") and not remote.is_ours(file):
                return None
            if file.mode != "r":
                file.flush()  # A child that evicts unwritten data from a cache would write it.
            if file.driver == "sec2":
                descriptors.append(file.id.get_vfd_handle())
    return descriptors


def unpicklable(title: str) -> TypeError:
    """Return the error for copying an iterator or a view over an h5py object."""
    return TypeError(
        f"{title} is in an open h5py file, so it cannot be pickled or deep-copied. Pass "
        "open_array(path, key) in its place."
    )


class _Opening(NamedTuple):
    """A file, and how the parent opened it."""

    path: str
    identity: tuple[int, int]
    swmr: bool
    locking: bool | str | None
    #: The slots, bytes and policy of its chunk cache.
    chunk_cache: tuple[int, int, float]
    #: Whether `hdf5plugin` is loaded, and where libhdf5 looks for other plugins.
    plugins: bool
    plugin_folders: tuple[bytes, ...]


def reduce(value: Any) -> Any:
    """Return how to pickle an h5py file, group or dataset, or NotImplemented for anything else."""
    if not isinstance(value, h5py.Dataset | h5py.Group):
        return NotImplemented
    file = value.file
    if file.driver not in ("sec2", "stdio", "windows") or not value.name:
        raise TypeError(f"{value!r} is not in a file on disk that can be opened again")
    path, stat = _path_of(file)
    if isinstance(value, h5py.Dataset) and value.is_virtual:
        # libhdf5 keeps a source open, and a new interpreter would look for it by name.
        for source in set(map(os.path.realpath, LinkedFiles(value).paths)) & lost_names():
            raise TypeError(f"{source!r}, a source of {value!r}, has been replaced")
    intent, access = file.id.get_intent(), file.id.get_access_plist()
    locking: bool | str | None = None
    if hasattr(access, "get_file_locking"):
        locks, unless_disabled = access.get_file_locking()
        locking = bool(locks) and ("best-effort" if unless_disabled else True)
    if intent & h5py.h5f.ACC_RDWR:
        file.flush()
        locking = False  # The parent holds the lock.
    opening = _Opening(
        path,
        (stat.st_dev, stat.st_ino),
        bool(intent & (h5py.h5f.ACC_SWMR_READ | h5py.h5f.ACC_SWMR_WRITE)),
        locking,
        access.get_cache()[1:],
        "hdf5plugin" in sys.modules,
        tuple(map(h5py.h5pl.get, range(h5py.h5pl.size()))),
    )
    return _opened, (opening, None if isinstance(value, h5py.File) else value.name)


def _path_of(file: Any) -> tuple[str, os.stat_result]:
    """Return a path that leads to this very file now."""
    paths = [absolute(file.filename)]
    if file.driver == "sec2" and os.name == "posix":  # This one is right after a `chdir`.
        paths.insert(0, os.path.realpath(f"/proc/self/fd/{file.id.get_vfd_handle()}"))
    for path in paths:
        with suppress(OSError):
            stat = os.stat(path)
            flags = file.id.get_intent() & ~(h5py.h5f.ACC_RDWR | h5py.h5f.ACC_SWMR_WRITE)
            if file.driver == "sec2" and os.name == "posix":
                same = os.path.samestat(stat, os.fstat(file.id.get_vfd_handle()))
            else:  # libhdf5 gives a file that it has open already the same number.
                again = h5py.h5f.open(os.fsencode(path), flags, file.id.get_access_plist())
                same = again.fileno == file.id.fileno
            if same:
                return path, stat
    raise TypeError(
        f"{file.filename!r} no longer leads to the HDF5 file that was opened by that name: it has "
        "been replaced or removed, or the working directory has changed"
    )


def _opened(opening: _Opening, key: str | None) -> Any:
    return _file(opening) if key is None else _file(opening)[key]


@cache
def _file(opening: _Opening) -> Any:
    if opening.plugins:
        importlib.import_module("hdf5plugin")
    known = set(map(h5py.h5pl.get, range(h5py.h5pl.size())))
    for folder in opening.plugin_folders:
        if folder not in known:
            h5py.h5pl.append(folder)
    slots, size, policy = opening.chunk_cache
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": policy}
    try:
        file = h5py.File(opening.path, "r", swmr=opening.swmr, locking=opening.locking, **options)
    except OSError:  # HDF5 1.14.2 does not report that the parent turned locking off.
        file = h5py.File(opening.path, "r", swmr=opening.swmr, locking=False, **options)
    if ((stat := os.stat(opening.path)).st_dev, stat.st_ino) != opening.identity:
        raise OSError(f"{opening.path!r} was replaced while the workers started. Open it again.")
    return file
