"""Opening files by name: for `open_hdf5`, and again in worker processes."""

from __future__ import annotations

import fnmatch
import glob
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import h5py

from ndbatch.machine import lost_names
from ndbatch.sources.hdf5 import encodings
from ndbatch.sources.hdf5.handle import H5PY_LOCK, Handle, absolute, changed, reopening
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.hdf5.netcdf import RENAMED
from ndbatch.sources.hdf5.open import open_item
from ndbatch.sources.protocol import Source
from ndbatch.storage.bytes import stamp
from ndbatch.text import printable

# --------------------------------------------------------------------------------------------------
# The datasets that `open_hdf5` names: finding them, and opening them for an iterator.

#: An iterator holds this many of an input's files open, and opens the others for each read.
HELD_FILES = 16


class SeenFile(NamedTuple):
    """A file as `open_hdf5` saw it."""

    path: str
    stamp: tuple[int, int]

    def check(self, key: object) -> None:
        """Raise if it has changed since."""
        if not os.path.exists(self.path) or stamp(os.stat(self.path)) != self.stamp:
            raise changed(f"{key!r} of {self.path!r}")


def seen_files(given: Any) -> tuple[SeenFile, ...]:
    """Return the files that a path, a list of paths or a glob names."""
    paths = _paths(given)
    for path in paths:
        if not os.path.isfile(path):
            open_file(path).close()  # For its error.
    return tuple(SeenFile(path, stamp(os.stat(path))) for path in paths)


def items_in(files: Sequence[SeenFile], key: str | tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each dataset or group that `key` names in each file, after its name in errors."""
    for seen in files:
        seen.check(key)
        with open_file(seen.path) as file:
            for name in _keys(file, key):
                yield f"{seen.path!r} ({name!r})", find(file, name)


@contextmanager
def sources_in(
    title: str, files: Sequence[SeenFile], key: str | tuple[str, ...], layout: str, held: int
) -> Iterator[list[Source]]:
    """Lend a source for each of those items. Closing or dropping them closes the `held` files."""
    sources: list[Source] = []
    with ExitStack() as on_error:
        for place, seen in enumerate(files):
            seen.check(key)
            file = open_file(seen.path)
            with ExitStack() as now:
                hold: Callable[[Any], Handle] = partial(Handle, opened_by_us=file)
                if place < held:
                    on_error.callback(file.close)
                else:
                    hold = now.enter_context(reopening(file))
                sources += [
                    open_item(title, find(file, name), layout, hold) for name in _keys(file, key)
                ]
        yield sources
        on_error.pop_all()


def open_file(path: str) -> Any:
    """Open an HDF5 file for reading, or raise a one-line error that names it."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        reason = (
            os.strerror(error.errno) if error.errno else printable(" ".join(str(error).split()))
        )
        with suppress(OSError):
            if os.path.isfile(path) and not error.errno and not h5py.is_hdf5(path):
                reason = "It is not an HDF5 file"
        if isinstance(error, BlockingIOError):
            reason = "Another process has it open for writing"
        if "locking flag" in reason:
            reason = "This process has it open with other locking. Close it, or pass its dataset"
        raise type(error)(f"Cannot open {path!r}. {reason}.") from None


def find(file: Any, key: str) -> Any:
    """Return `file[key]`, or raise an error that lists the keys that exist."""
    group = file
    for step in filter(None, key.split("/")):
        item = encodings.member(group, step) if isinstance(group, h5py.Group) else None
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


def _keys(file: Any, key: str | tuple[str, ...]) -> list[str]:
    if not isinstance(key, str):
        return [name for each in key for name in _keys(file, each)]
    if glob.escape(key) == key or encodings.member(file, key) is not None:
        return [key]
    found = [""]
    for pattern in filter(None, key.split("/")):
        found = [f"{path}/{name}" for path in found for name in _matches(file, path, pattern)]
    if not found:
        start = re.split(r"[^/]*[*?[]", key)[0]
        raise KeyError(
            f"{file.filename!r} has no key that matches {key!r}. The keys in {start or '/'!r} are "
            f"{encodings.members(find(file, start))}."
        )
    return sorted(found, key=encodings.natural)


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


def _paths(given: Any) -> list[str]:
    if isinstance(given, str | bytes | os.PathLike):
        pattern = os.path.expanduser(os.fsdecode(given))
        if os.path.exists(pattern) or glob.escape(pattern) == pattern:
            paths = [pattern]
        else:
            paths = sorted(glob.glob(pattern, recursive=True), key=encodings.natural)
    elif isinstance(given, Iterable) and not isinstance(given, h5py.HLObject | set | frozenset):
        paths = [os.path.expanduser(os.fsdecode(path)) for path in given]
    else:
        raise TypeError(f"open_hdf5() got {given!r}. Pass a path, a list of paths or a glob.")
    if not paths:
        raise FileNotFoundError(f"open_hdf5() found no file in {given!r}. Check the path or glob.")
    return list(map(absolute, paths))


# --------------------------------------------------------------------------------------------------
# h5py objects in worker processes: inherited through a fork, or opened again by name.


def ready_for_fork() -> list[int] | None:
    """Return the descriptors of the open files, or None if a forked child could not read them."""
    descriptors = []
    with H5PY_LOCK:
        kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
        files = {h5py.h5i.get_file_id(item) for item in h5py.h5f.get_obj_ids(types=kinds)}
        for file in map(h5py.File, files):
            if file.driver not in ("sec2", "core"):  # Others seek, and children share a position.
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
        "open_hdf5(path, key) in its place."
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
