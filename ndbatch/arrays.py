"""The arrays that pass between the layers: their types, their row numbers and their memory."""

from __future__ import annotations

import importlib
import itertools
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

# --------------------------------------------------------------------------------------------------
# The array types that pass between the layers, and their dtypes in numpy's terms.

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = "np.dtype[Any]"
Rows: TypeAlias = NDArray[np.int64]
#: Row numbers that may be too many to spell out as int64: a range, or any array of integers.
RowList: TypeAlias = "range | Array"


class Matrix(Protocol):
    """What we use of a scipy CSR matrix. scipy ships no types."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]
    dtype: DType
    has_canonical_format: bool

    def sum_duplicates(self) -> None: ...

    def __getitem__(self, key: Any) -> Matrix: ...

    def toarray(self, *, out: Array | None = None) -> Array: ...


#: One input's values in one batch, before the backend.
Values: TypeAlias = "Array | Matrix"

_Each = TypeVar("_Each")

_FILLED = "Use its .filled(value), and its .mask as another input if you need it."
_EXTRA_FLOATS = ("bfloat16", "float8_")


def numpy_dtype(dtype: Any) -> DType:
    """Return the numpy dtype for anything that numpy, torch or JAX takes as one."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype.startswith(_EXTRA_FLOATS):
        try:
            importlib.import_module("ml_dtypes")  # Importing it teaches numpy these names.
        except ImportError:
            raise TypeError(f"numpy has no {dtype} until you `pip install ml_dtypes`") from None
    result: DType = np.dtype(dtype)
    return result


def is_number(dtype: DType) -> bool:
    """Say whether `dtype` holds booleans or numbers, counting extensions such as bfloat16."""
    return dtype.kind in "biufc" or dtype.name.startswith(_EXTRA_FLOATS)


def holds_numbers(dtype: DType) -> bool:
    """Say whether `dtype` is a number, or a compound of nothing else."""
    names = dtype.names
    return all(holds_numbers(dtype[name].base) for name in names) if names else is_number(dtype)


def native(dtype: DType) -> DType:
    """Return a numeric `dtype` in this machine's byte order, under its usual name."""
    return np.dtype(f"{dtype.kind}{dtype.itemsize}") if dtype.kind in "biufc" else dtype


def unmasked(title: str, values: Any, remedy: str = _FILLED) -> Array:
    """Return `values` as a plain array, which must not mean dropping a mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.flatten_mask(values.mask).any():
        raise ValueError(f"{title} has masked values, which a batch cannot mark. {remedy}")
    return np.asarray(values)


def scipy_holds(dtype: DType) -> bool:
    """Say whether scipy's sparse routines work on `dtype`."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQfdgFDG"


def index_dtype(*counts: int) -> DType:
    """Return the narrowest of scipy's index types that holds these numbers."""
    return np.dtype(np.int32 if max(counts) < 2**31 else np.int64)


def csr(kind: Any, data: Array, indices: Array, pointers: Array, columns: int) -> Matrix:
    """Return a scipy CSR matrix of class `kind` over arrays that are known to be valid.

    scipy's constructor costs as much as gathering a batch does, so a blank is copied instead.
    """
    matrix: Matrix = object.__new__(kind)
    vars(matrix).update(
        _blank(kind, len(pointers) - 1, columns), data=data, indices=indices, indptr=pointers
    )
    return matrix


@lru_cache(maxsize=64)
def _blank(kind: Any, rows: int, columns: int) -> dict[str, Any]:
    # What scipy has cached about the blank, such as its indices being sorted, must not carry over.
    attributes = vars(kind((rows, columns)))
    return {
        name: item for name, item in attributes.items() if "has_" not in name and name != "indptr"
    }


def ranges(starts: Rows, stops: Rows) -> Rows:
    """Return `range(start, stop)` for each pair, end to end."""
    lengths = stops - starts
    numbers: Rows = (stops - lengths.cumsum()).repeat(lengths)
    numbers += np.arange(len(numbers))
    return numbers


def disjoint(starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """Return ascending runs that do not touch, and cover the same numbers as these."""
    # Sorted apart, they still cover those. They are often in order already, which suits this sort.
    starts, stops = np.sort(starts, kind="stable"), np.sort(stops, kind="stable")
    apart = np.ones(len(starts) + 1, bool)
    np.greater(starts[1:], stops[:-1], out=apart[1:-1])
    return starts[apart[:-1]], stops[apart[1:]]


def consecutive(ascending: Rows) -> list[range]:
    """Return ascending numbers as the fewest ranges."""
    return list(map(range, *(ends.tolist() for ends in disjoint(ascending, ascending + 1))))


def spelled_out(rows: RowList) -> Rows:
    """Return `rows` as an array of int64."""
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows.astype(np.int64, copy=False)


def at(rows: RowList, places: Rows) -> Rows:
    """Return `rows[places]`, which may be `places` itself."""
    if not isinstance(rows, range):
        return rows.take(places).astype(np.int64, copy=False)
    places = places if rows.step == 1 else places * rows.step
    return places + rows.start if rows.start else places


def within(rows: RowList, places: RowList) -> RowList:
    """As `at`, but a range of a range is a range."""
    return rows[as_slice(places)] if isinstance(places, range) else at(rows, places)


def as_slice(places: range) -> slice:
    """Return the slice that chooses these places."""
    if not places:
        return slice(0, 0)
    return slice(places.start, places.stop if places.stop >= 0 else None, places.step)


def is_all(places: RowList, count: int) -> bool:
    """Say whether `places` is the range of all `count` places, in order."""
    return isinstance(places, range) and places == range(count)


def compact(places: Rows) -> RowList:
    """Return a range in place of ascending numbers that are evenly spaced."""
    if not len(places):
        return range(0)
    step = int(places[1] - places[0]) if len(places) > 1 else 1
    even = step > 0 and (np.diff(places) == step).all()
    return range(int(places[0]), int(places[-1]) + 1, step) if even else places


def ascends(rows: RowList) -> bool:
    """Say whether no row is lower than the one before it."""
    if isinstance(rows, range):
        return rows.step > 0 or len(rows) < 2
    return bool((rows[1:] >= rows[:-1]).all())


def distinct(places: RowList) -> tuple[RowList, RowList]:
    """Return the places ascending and without repeats, and where each of `places` is in those."""
    if isinstance(places, range):
        step = 1 if places.step > 0 else -1
        return places[::step], range(len(places))[::step]
    found, inverse = np.unique(places, return_inverse=True)
    return compact(found), compact(inverse)


def count_below(rows: RowList, limits: Rows) -> Rows:
    """Return how many of the ascending `rows` are lower than each limit."""
    if not isinstance(rows, range):
        return rows.searchsorted(limits)
    return (-((rows.start - limits) // abs(rows.step))).clip(0, len(rows))


def picked(values: Array, axes: Sequence[RowList], first: int = 1) -> Array:
    """Return the places `axes[k]` on each axis `first + k`. Ranges alone give a view."""
    slices = [as_slice(each) if isinstance(each, range) else slice(None) for each in axes]
    values = values[(*[slice(None)] * first, *slices)]
    for axis, places in enumerate(axes, first):
        if not isinstance(places, range):
            values = values.take(places, axis)
    return values


def pointers_for(lengths: Array) -> Rows:
    """Return where runs of these lengths start when laid end to end, and then where they end."""
    pointers = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=pointers[1:])
    return pointers


def run_edges(labels: Array) -> Rows:
    """Return where each run of equal labels starts, and then the number of labels."""
    return np.flatnonzero(np.concatenate([[True], labels[1:] != labels[:-1], [len(labels) > 0]]))


def runs_of(labels: Array) -> Iterator[tuple[int, int]]:
    """Yield where each run of equal labels starts and stops."""
    return itertools.pairwise(run_edges(labels).tolist())


def rows_first(shape: tuple[_Each, ...], axis: int) -> tuple[_Each, ...]:
    """Return `shape` with `axis` moved to the front."""
    return (shape[axis], *shape[:axis], *shape[axis + 1 :])


# --------------------------------------------------------------------------------------------------
# Long arrays, whose memory goes back to the system when they are dropped.
#
# `malloc` keeps freed blocks of up to 32 MB for each thread, and any thread may plan a span. So
# what is as long as a span comes from here, and numpy's own temporaries are kept to a stretch of
# it.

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
