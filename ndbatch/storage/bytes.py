"""A file's bytes: reading them, mapping them, and asking for them ahead."""

from __future__ import annotations

import ctypes
import errno
import itertools
import math
import mmap
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import numpy as np

from ndbatch.arrays import Array, Rows, disjoint, ranges, stretches
from ndbatch.machine import open_twin

# --------------------------------------------------------------------------------------------------
# What the reader of chunks needs of a file, wherever that file is.

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
#: Says whether what this thread is reading is no longer wanted, so that a long wait may end.
UNWANTED: ContextVar[Callable[[], bool]] = ContextVar("UNWANTED", default=bool)


class Unreachable(ConnectionError):
    """A request has failed in every try. That says nothing of any one row."""


class Bytes(Protocol):
    """A file's bytes. Any thread may read them."""

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """Read these stretches end to end, up to one that is not all there. Return the bytes."""

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """Start to fetch these stretches, and return the bytes that were asked for."""

    def stamp(self) -> Hashable:
        """Return what changes when the file is written or replaced."""


class LocalFile:
    """A file that is opened for each read. Given its `stamp`, any other file there has no bytes."""

    __slots__ = ("_path", "_stamp")

    def __init__(self, path: str, stamp: Hashable = None) -> None:
        self._path, self._stamp = path, stamp

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        # A file object would make twice the system calls, and each hands the GIL to another thread.
        descriptor = os.open(self._path, _READING)
        try:
            if self._stamp is not None and self._stamp != local_stamp(os.fstat(descriptor)):
                return 0
            return read_stretches(descriptor, offsets, sizes, out)
        finally:
            os.close(descriptor)

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        with open(self._path, "rb", buffering=0) as file:
            return request_from_file(file.fileno(), np.array(offsets), np.add(offsets, sizes))

    def stamp(self) -> tuple[int, int, int]:
        """Return its size, its time and its number."""
        return local_stamp(os.stat(self._path))


def read_stretches(
    descriptor: int, offsets: Sequence[int], sizes: Sequence[int], out: memoryview
) -> int:
    """As `Bytes.read_into`, for an open file. Stretches that touch are read together."""
    edges = [0, *itertools.accumulate(sizes)]
    shifts = list(map(operator.sub, offsets, edges))
    breaks = itertools.compress(itertools.count(1), map(operator.ne, shifts, shifts[1:]))
    for low, high in itertools.pairwise([0, *breaks, len(sizes)]):
        room = out[edges[low] : edges[high]]
        if (count := len(room) and os.preadv(descriptor, [room], offsets[low])) < len(room):
            return edges[low] + count
    return edges[-1]


def stamp(stat: os.stat_result) -> tuple[int, int]:
    """Return what changes when a file is written, and is the same on every machine that sees it."""
    return stat.st_size, stat.st_mtime_ns


def changed(what: str) -> OSError:
    """Return the error for a file that is no longer the one that was opened by its name."""
    return OSError(
        f"Cannot read {what}: the file has been changed, replaced or removed since it was opened. "
        "Call open_array() again."
    )


def absolute(path: str) -> str:
    """Return an absolute path. `abspath` would misread a ".." that follows a symbolic link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def local_stamp(stat: os.stat_result) -> tuple[int, int, int]:
    """As `stamp`, with what changes on this machine when a file is replaced."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ino


# --------------------------------------------------------------------------------------------------
# Mapping files, and asking the system to fetch parts of them before they are read.
#
# A request returns without waiting, so the disk works on many at once, and it fetches only the
# pages named. A fault on a memory map waits for one read at a time, and fetches hundreds of KB
# around it. Each request returns the bytes that it asked for, which is 0 on a system without the
# call.

_PAGE = mmap.PAGESIZE
#: Linux allows a process 65,530 maps, and the files of one format may have a quarter of those.
MOST_MAPS = 2**14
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
    if map_of(array) is None or not hasattr(mmap, "MADV_WILLNEED"):
        return 0
    return request_rows(_advise, array.ctypes.data, axes_of(array), starts, stops)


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


def _advise(starts: Rows, stops: Rows) -> int:
    """Ask for stretches of addresses. Python's own `madvise` would hold the GIL meanwhile."""
    starts, sizes = _requests(starts, stops)
    each = starts.tolist(), sizes.tolist(), itertools.repeat(mmap.MADV_WILLNEED)
    deque(map(_c_library().madvise, *each), 0)
    return int(sizes.sum())


def _requests(starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """Return the starts and sizes of ascending requests that name each of the pages once."""
    filled = stops > starts
    starts, stops = disjoint(starts[filled] & -_PAGE, stops[filled] + _PAGE - 1 & -_PAGE)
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
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def map_bytes(descriptor: int, offset: int, size: int, owner: object = None) -> Array:
    """Return a stretch of a file as a read-only array, which is unmapped when it is dropped.

    This calls the C library because, before Python 3.13, `mmap.mmap` holds a descriptor for as
    long as the map lives. The array keeps `owner` alive.
    """
    libc, lead = _c_library(), offset % mmap.ALLOCATIONGRANULARITY
    length = lead + size
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - lead)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_ubyte * length).from_address(address)
    vars(pages)["owner"] = owner
    weakref.finalize(pages, libc.munmap, address, length).atexit = False
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8, offset=lead)


# --------------------------------------------------------------------------------------------------
# Pickling arrays small: a map as its place in a file, and windows as the memory beneath them.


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
