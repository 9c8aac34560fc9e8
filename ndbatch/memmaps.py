"""Pickling arrays small: a map as its place in a file, and windows as the memory beneath them."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array


def reduce_array(array: Array, mode: str = "c") -> Any:
    """Return how to pickle a view of an `np.memmap` or one that overlaps itself.

    A map is opened again in `mode`. For any other array the answer is NotImplemented.
    """
    whole = _whole(array)
    plain = type(array) in (np.ndarray, np.memmap, np.recarray) and not array.dtype.hasobject
    if not (plain and array.size and (whole.flags.c_contiguous or whole.flags.f_contiguous)):
        return NotImplemented
    start = array.ctypes.data - whole.ctypes.data
    reaches = [
        stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)
    ]
    low = start + sum(reach for reach in reaches if reach < 0)
    high = start + sum(reach for reach in reaches if reach > 0) + array.itemsize
    if low < 0 or high > whole.nbytes:
        return NotImplemented
    if isinstance(whole, np.memmap) and whole.mode != "c" and (inode := _inode(whole)) is not None:
        place = (os.fspath(whole.filename or ""), inode, mode, whole.offset, whole.nbytes)
        return _mapped, (*place, array.shape, array.dtype, start, array.strides)
    if high - low >= array.nbytes:
        return NotImplemented
    memory = whole.reshape(-1, order="A").view(np.uint8, np.ndarray)[low:high]
    return _over, (memory, array.shape, array.dtype, start - low, array.strides)


def place_in_file(array: Array) -> list[Any] | None:
    """Return the path, the first byte and the strides of a view of an `np.memmap`."""
    if not (isinstance(whole := _whole(array), np.memmap) and whole.filename):
        return None
    return [
        str(whole.filename),
        whole.offset + array.ctypes.data - whole.ctypes.data,
        array.strides,
    ]


def _whole(array: Array) -> Array:
    owner: Any = array
    while (owner := getattr(owner, "base", None)) is not None:  # `as_strided` puts another between.
        array = owner if isinstance(owner, np.ndarray) else array
    return array


def _inode(mapped: np.memmap[Any, Any]) -> int | None:
    """Return the number of the mapped file, if its name still leads to it."""
    if not mapped.filename or not os.path.exists(mapped.filename):
        return None
    stat = os.stat(mapped.filename)
    with suppress(OSError), open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= mapped.ctypes.data < high:
                same = line.rstrip("\n").endswith(f" {os.path.realpath(mapped.filename)}")
                return stat.st_ino if same else None
    if os.name != "posix":  # Windows lets nobody replace a mapped file.
        return stat.st_ino
    for descriptor in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):  # The map holds a descriptor of its file.
            if os.path.samestat(os.fstat(int(descriptor)), stat):
                return stat.st_ino
    return None


def _mapped(path: str, inode: int, mode: Any, offset: int, size: int, *view: Any) -> Array:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(f"{path!r} has been replaced since it was mapped. Map it again.")
        return _over(np.memmap(file, np.uint8, mode, offset, (size,)), *view)


def _over(memory: Array, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, memory, start, strides)
