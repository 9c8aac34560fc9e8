"""Mapping files, and asking the system to fetch parts of them before they are read.

A request returns without waiting, so the disk works on many at once, and it fetches only the pages
named. A fault on a memory map waits for one read at a time, and fetches hundreds of KB around it.
Each request returns the bytes that it asked for, which is 0 on a system without the call.
"""

from __future__ import annotations

import ctypes
import errno
import itertools
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import Array, Rows, ranges

_PAGE = mmap.PAGESIZE
# Linux cuts a request down to the device's read-ahead, which is seldom less than this.
_REQUEST_BYTES = 2**17
# The places of scattered bytes are worked out this many at a time, to bound their memory.
_EXTENTS = 2**15


def map_of(array: object) -> mmap.mmap | None:
    """Return the map that an array's memory is in, however many views lie between."""
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def request_from_file(descriptor: int, starts: Rows, stops: Rows) -> int:
    """Ask for these stretches of a file."""
    if not hasattr(os, "posix_fadvise"):
        return 0
    starts, sizes = _requests(starts, stops)
    each = itertools.repeat(descriptor), starts.tolist(), sizes.tolist()
    deque(map(os.posix_fadvise, *each, itertools.repeat(os.POSIX_FADV_WILLNEED)), 0)
    return int(sizes.sum())


def request_from_map(array: Array, starts: Rows, stops: Rows) -> int:
    """Ask for runs of an array's rows, if it is mapped."""
    pages = map_of(array)
    if pages is None or not hasattr(mmap, "MADV_WILLNEED"):
        return 0
    offset = array.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
    return request_rows(partial(_advise, pages), offset, axes_of(array), starts, stops)


def axes_of(array: Array) -> list[tuple[int, int]]:
    """Return the stride and the length of each axis of an array, and then of an element's bytes."""
    return [*zip(array.strides, array.shape, strict=True), (1, array.itemsize)]


def request_rows(
    request: Callable[[Rows, Rows], int],
    offset: int,
    axes: list[tuple[int, int]],
    starts: Rows,
    stops: Rows,
) -> int:
    """Pass `request` the bytes of runs of rows.

    Their array of bytes starts at `offset`, and has these `axes`, each a stride and a length.
    """
    starts, stops = starts[filled := stops > starts], stops[filled]
    if not (len(starts) and all(length for _, length in axes)):
        return 0
    # A row is one stretch along each axis that leaves no page out. The others repeat the stretch.
    low, high, repeats = offset, offset + 1, []
    for stride, length in sorted(axes[1:], key=lambda axis: abs(axis[0])):
        if abs(stride) < high - low + _PAGE:
            low, high = low + min(0, stride * (length - 1)), high + max(0, stride * (length - 1))
        else:
            repeats.append((stride, length))
    step = axes[0][0]
    if abs(step) >= high - low + _PAGE:
        stops = (starts := ranges(starts, stops)) + 1
    first, last = (starts * step, (stops - 1) * step)[:: -1 if step < 0 else 1]
    if not repeats:
        return request(first + low, last + high)
    strides, lengths = zip(*repeats, strict=True)
    asked = 0
    for places in grid_places(lengths, len(first)):
        shifts = np.dot(strides, places)[:, None]
        asked += request((shifts + first + low).ravel(), (shifts + last + high).ravel())
    return asked


def grid_places(shape: tuple[int, ...], each: int = 1) -> Iterator[tuple[Rows, ...]]:
    """Yield the indices of a grid's cells, as many at once as one request has room for.

    A cell stands for `each` stretches of bytes.
    """
    for stretch in stretches(math.prod(shape), max(1, _EXTENTS // max(1, each))):
        yield np.unravel_index(np.arange(stretch.start, stretch.stop), shape)


def _advise(pages: mmap.mmap, starts: Rows, stops: Rows) -> int:
    starts, sizes = _requests(starts, stops)
    each = itertools.repeat(mmap.MADV_WILLNEED), starts.tolist(), sizes.tolist()
    deque(map(pages.madvise, *each), 0)
    return int(sizes.sum())


def _requests(starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """Return the starts and sizes of ascending requests that name each of the pages once."""
    filled = stops > starts
    # Sorted apart, starts and stops still cover the same bytes.
    starts, stops = np.sort(starts[filled]) & -_PAGE, np.sort(stops[filled]) + _PAGE - 1 & -_PAGE
    if not len(starts):
        return starts, stops
    gaps = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
    counts = -((starts - stops) // _REQUEST_BYTES)
    starts = starts.repeat(counts) + ranges(np.zeros_like(counts), counts) * _REQUEST_BYTES
    return starts, np.minimum(stops.repeat(counts) - starts, _REQUEST_BYTES)


@cache
def _c_library() -> ctypes.CDLL:
    if ctypes.sizeof(ctypes.c_long) != 8:
        raise OSError(errno.ENOTSUP, "memory maps need a 64-bit system")
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def map_bytes(descriptor: int, offset: int, size: int) -> Array:
    """Return a stretch of a file as a read-only array, which is unmapped when it is dropped.

    This calls the C library because, before Python 3.13, `mmap.mmap` holds a descriptor for as
    long as the map lives.
    """
    libc, lead = _c_library(), offset % mmap.ALLOCATIONGRANULARITY
    length = lead + size
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_ubyte * length).from_address(address)
    weakref.finalize(pages, libc.munmap, address, length).atexit = False
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8, offset=lead)
