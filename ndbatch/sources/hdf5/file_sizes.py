"""Telling whether an open file that may rightly change in size has been cut short."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
from collections.abc import Callable
from typing import Any

import h5py

from ndbatch.sources.libraries import package_of

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SPLIT_ENDINGS = ("-m.h5", "-r.h5", ".meta", ".raw")


def file_object(file: Any) -> Any:
    """Return the Python object that an h5py file reads from, or None if it cannot be reached."""
    try:
        # h5py has no way to ask for the object, but gives libhdf5 its address.
        ask = ctypes.CDLL(h5py.h5p.__file__).H5Pget_driver_info
    except (AttributeError, OSError):
        return None
    ask.argtypes, ask.restype = [ctypes.c_int64], ctypes.c_void_p
    access = file.id.get_access_plist()
    if not (address := ask(access.id)):
        return None
    return ctypes.cast(address, ctypes.py_object).value


def size_of_file_object(stream: Any) -> Callable[[], int] | None:
    """Return what measures such an object. Call that under h5py's lock.

    h5py seeks before each read, so this may move the position.
    """

    def size() -> int:
        stream.seek(0, os.SEEK_END)
        return int(stream.tell())

    # To find its end, a compressed stream is decoded whole.
    return (
        None
        if package_of(type(stream)) in ("bz2", "compression", "gzip", "lzma", "zipfile")
        else size
    )


def members_of(file: Any) -> list[str]:
    """Return the files of one that the `family` or the `split` driver has opened."""
    if file.driver == "family":
        names = (file.filename % number for number in itertools.count())
        return list(itertools.takewhile(os.path.isfile, names))
    endings = _SPLIT_ENDINGS if file.driver == "unknown" else ()
    return [path for ending in endings if os.path.isfile(path := file.filename + ending)]


def stated_size(path: str | int, user_block: int = 0) -> int:
    """Return the size that a file had at its last flush, by its superblock, or else 0."""
    if isinstance(path, int):
        block = os.pread(path, 64, user_block)
    else:
        with open(path, "rb") as file:
            block = file.read(64)
    if len(block) < 64 or not block.startswith(_SIGNATURE):
        return 0
    # The end of the file is the third address in every version of the superblock.
    first, width = (12, block[9]) if block[8] > 1 else (24 + 4 * block[8], block[13])
    return int.from_bytes(block[first + 2 * width :][:width], "little")


def was_cut(dataset: Any, stated: int, size: int) -> bool:
    """Say whether a writable file lacks values of `dataset` that it had at its last flush.

    A file that was never flushed is shorter than it states, but had no values then.
    """
    return not size or (size < stated and _stores_between(dataset, size, stated))


def is_cut(dataset: Any, before: int, size: int) -> bool:
    """Say whether a file that has shrunk from `before` to `size` has lost values of `dataset`.

    libhdf5 itself shortens a file that it writes. What it believes the size to be also counts what
    it has not written yet, so where that has changed, the dataset's own storage decides.
    """
    file = dataset.file
    if size >= (believed := file.id.get_filesize()):
        return False
    if believed == before or not size:  # Then it was not libhdf5 that shortened it.
        return True
    return _stores_between(dataset, size, math.inf)


def _stores_between(dataset: Any, low: int, high: float) -> bool:
    """Say whether any of a dataset's stored bytes are between these places in its file."""
    if not isinstance(dataset, h5py.Dataset):
        return False
    try:
        if dataset.chunks is None:
            start = dataset.id.get_offset() or 0
            return bool(start < high and start + dataset.id.get_storage_size() > low)
        # Before HDF5 2, addresses count from the end of the user block.
        base = dataset.file.userblock_size * (h5py.version.hdf5_version_tuple < (2,))
        return bool(
            dataset.id.chunk_iter(lambda c: low - c.size < c.byte_offset + base < high or None)
        )
    except (AttributeError, OSError, RuntimeError):  # The index of chunks was cut off too.
        return True
