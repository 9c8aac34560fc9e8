"""Long arrays, whose memory goes back to the system when they are dropped.

`malloc` keeps freed blocks of up to 32 MB for each thread, and any thread may plan a span. So what
is as long as a span comes from here, and numpy's own temporaries are kept to a stretch of it.
"""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from ndbatch.arrays import Array, DType

# Below this size an anonymous map costs more than it gives back.
_MAPPED_BYTES = 2**20
# Linux's flag for a map that may be far larger than the part that is used. Python 3.13 names it.
_NORESERVE = 0x4000 if sys.platform == "linux" else 0
# `malloc` reuses smaller arrays well enough by itself.
_RECYCLED_BYTES = 2**22
#: The elements in a stretch. Its temporaries stay in the cache.
STRETCH = 2**14


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialised array. Its pages take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_BYTES or dtype.hasobject or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(shape, dtype)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


class Recycler:
    """Gives out large arrays, and uses their memory again once nothing refers to them.

    `malloc` hands such an array back to the system when several threads take turns at them, and
    to fault the next one in takes as long as to fill it.
    """

    def __init__(self, most_unused: int) -> None:
        self._unused: deque[Array] = deque(maxlen=most_unused)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an uninitialised array of numbers. Any thread may ask."""
        size, memory = math.prod(shape) * dtype.itemsize, None
        if size < _RECYCLED_BYTES:
            return np.empty(shape, dtype)
        with suppress(IndexError):
            memory = self._unused.pop()
        if memory is None or len(memory) != size:
            memory = allocate((size,), np.dtype(np.uint8))
        # Its base is no array, so every view of it refers to it, and not to `memory`.
        flat = np.frombuffer(memory.data, dtype)
        weakref.finalize(flat, _give_back, weakref.ref(self._unused), memory)
        return flat.reshape(shape)


def _give_back(unused: weakref.ref[deque[Array]], memory: Array) -> None:
    if (queue := unused()) is not None:
        queue.append(memory)


def stretches(count: int, length: int = STRETCH) -> Iterator[slice]:
    """Divide `range(count)` into stretches."""
    return (slice(low, min(low + length, count)) for low in range(0, count, length))


def computed(
    count: int, dtype: type | DType, compute: Callable[[slice], Array], length: int = STRETCH
) -> Array:
    """Return a new array of `count` elements, of which `compute` gives each stretch."""
    array = allocate((count,), np.dtype(dtype))
    for stretch in stretches(count, length):
        array[stretch] = compute(stretch)
    return array
