"""Telling whether an open file that may rightly change in size has been cut short."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

import h5py

from ndbatch.sources.libraries import package_of


def size_of_file_object(file: Any) -> Callable[[], int] | None:
    """Return what measures the Python object that an h5py file reads from, if it can be reached.

    Call that under h5py's lock. h5py seeks before each read, so it may move the position.
    """
    try:
        # h5py has no way to ask for the object, but gives libhdf5 its address.
        ask = ctypes.CDLL(h5py.h5p.__file__).H5Pget_driver_info
    except (AttributeError, OSError):
        return None
    ask.argtypes, ask.restype = [ctypes.c_int64], ctypes.c_void_p
    access = file.id.get_access_plist()
    if not (address := ask(access.id)):
        return None
    stream = ctypes.cast(address, ctypes.py_object).value

    def size() -> int:
        stream.seek(0, os.SEEK_END)
        return int(stream.tell())

    # To find its end, a compressed stream is decoded whole.
    return (
        None
        if package_of(type(stream)) in ("bz2", "compression", "gzip", "lzma", "zipfile")
        else size
    )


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
    try:
        if dataset.chunks is None:
            return bool((dataset.id.get_offset() or 0) + dataset.id.get_storage_size() > size)
        # Before HDF5 2, addresses count from the end of the user block.
        room = size - file.userblock_size * (h5py.version.hdf5_version_tuple < (2,))
        return bool(
            dataset.id.chunk_iter(lambda chunk: chunk.byte_offset + chunk.size > room or None)
        )
    except (AttributeError, OSError, RuntimeError):  # The index of chunks was cut off too.
        return True
