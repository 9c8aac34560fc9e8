"""Pickling arrays small: a map as its place in a file, and windows as the memory beneath them."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np

from ndbatch.arrays import Array
from ndbatch.descriptors import open_twin


def reduce_array(array: Array, mode: str = "c") -> Any:
    """Return how to pickle a view of an `np.memmap` or one that overlaps itself.

    A map is opened again in `mode`. For any other array the answer is NotImplemented.
    """
    whole = whole_of(array)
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
    if isinstance(whole, np.memmap) and whole.mode != "c" and (stat := _stat(whole)):
        identity = _identity(stat, timed=mode == whole.mode == "r")
        place = (os.fspath(whole.filename or ""), identity, mode, whole.offset, whole.nbytes)
        return _mapped, (*place, array.shape, array.dtype, start, array.strides)
    if high - low >= array.nbytes:
        return NotImplemented
    memory = whole.reshape(-1, order="A").view(np.uint8, np.ndarray)[low:high]
    return _over, (memory, array.shape, array.dtype, start - low, array.strides)


def place_in_file(array: Array) -> list[Any] | None:
    """Return the path, the first byte and the strides of a view of an `np.memmap`."""
    if not (isinstance(whole := whole_of(array), np.memmap) and whole.filename):
        return None
    return [
        str(whole.filename),
        whole.offset + array.ctypes.data - whole.ctypes.data,
        array.strides,
    ]


def whole_of(array: Array) -> Array:
    """Return the array that `array` is a view of, however many lie between."""
    owner: Any = array
    while (owner := getattr(owner, "base", None)) is not None:  # `as_strided` puts another between.
        array = owner if isinstance(owner, np.ndarray) else array
    return array


def _stat(mapped: np.memmap[Any, Any]) -> os.stat_result | None:
    """Return the state of the mapped file, if its name still leads to it."""
    if not mapped.filename or not os.path.exists(mapped.filename):
        return None
    stat = os.stat(mapped.filename)
    with suppress(OSError), open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= mapped.ctypes.data < high:
                same = line.rstrip("\n").endswith(f" {os.path.realpath(mapped.filename)}")
                return stat if same else None
    # Windows lets nobody replace a mapped file. Elsewhere the map holds a descriptor of it.
    return stat if os.name != "posix" or open_twin(stat) else None


def _identity(stat: os.stat_result, timed: bool) -> tuple[int, ...]:
    """A file's number can be used again once nothing maps it, as after a pickle was stored."""
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns) if timed else (stat.st_ino,)


def _mapped(
    path: str, identity: tuple[int, ...], mode: Any, offset: int, size: int, *view: Any
) -> Array:
    with open(path, "rb") as file:
        if _identity(os.fstat(file.fileno()), len(identity) > 1) != identity:
            raise OSError(
                f"{path!r} has been replaced or changed since it was mapped. Map it again."
            )
        return _over(np.memmap(file, np.uint8, mode, offset, (size,)), *view)


def _over(memory: Array, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, memory, start, strides)
