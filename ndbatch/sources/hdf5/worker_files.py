"""h5py objects in worker processes: inherited through a fork, or opened again by name."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import h5py

from ndbatch.descriptors import lost_names
from ndbatch.sources.hdf5.handle import H5PY_LOCK, absolute
from ndbatch.sources.hdf5.linked_files import LinkedFiles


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
