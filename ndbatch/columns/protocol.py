"""What every kind of rows can do, and copying runs of their values."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    Recycler,
    RowList,
    Rows,
    Values,
    allocate,
    as_slice,
    index_dtype,
    picked,
    pointers_for,
    ranges,
    spelled_out,
    stretches,
)

if TYPE_CHECKING:
    from typing_extensions import Self

# --------------------------------------------------------------------------------------------------
# Copying runs of values into a column's memory and out.

# Runs shorter than this are copied by numpy, a value at a time, and longer ones by slicing.
_LONG_RUN = 32
#: Smaller windows are gathered in a faster way, during which numpy may keep the GIL.
LARGE_WINDOW_BYTES = 2**12


# numpy keeps the GIL while it copies this many elements or fewer, however large they are.
_GIL_ELEMENTS = 500


class Space:
    """Where a column's arrays lie. This one is memory, and a subclass is a scratch file."""

    def array(self, shape: tuple[int, ...], dtype: DType, bound: bool = False) -> Array:
        """Return an array that is not yet written. If `shape` is a `bound`, most never may be."""
        return allocate(shape, dtype)

    def holding(self, values: Array) -> Array:
        """Return an array with these values."""
        return values

    def write(self, target: Array, starts: Rows, stops: Rows, values: Array) -> None:
        """Write `values` into `target[starts[i]:stops[i]]`, one run after another."""
        length = int(stops[0] - starts[0])
        if len(starts) == 1:
            target[starts[0] : stops[0]] = values
        elif target.dtype.hasobject or not values.size:
            target[ranges(starts, stops)] = values
        elif (stops - starts == length).all():
            _scatter(target, starts, length, values)
        elif target.ndim > 1 or len(values) < _LONG_RUN * len(starts):
            _scatter(target, ranges(starts, stops), 1, values)
        else:
            done = 0
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                target[start:stop] = values[done : (done := done + stop - start)]


MEMORY = Space()


def _scatter(target: Array, starts: Rows, length: int, values: Array) -> None:
    """Write runs of `length` rows each."""
    # Seen as one element, a run is copied at once, and all runs in one call. numpy lets go of
    # the GIL only for many elements, so a few long runs are cut into equal pieces: a power of
    # two of them, since that most often divides a run's bytes.
    row_bytes = target.nbytes // len(target)
    run_bytes, wanted = length * row_bytes, 1 << (_GIL_ELEMENTS // len(starts)).bit_length()
    size = run_bytes // math.gcd(run_bytes, wanted)
    piece = np.dtype((np.void, size))
    plain = np.ascontiguousarray(values, target.dtype).reshape(-1).view(np.uint8)
    places = starts.astype(np.int64)[:, None] * row_bytes + np.arange(0, run_bytes, size)
    overlapping(target.reshape(-1).view(np.uint8), piece)[places.ravel()] = plain.view(piece)


def gather_runs(memory: Array, addresses: Rows, lengths: Rows, dtype: DType) -> Array:
    """Return the `lengths[i]` values that start at byte `addresses[i]`, end to end."""
    total, size = int(lengths.sum()), dtype.itemsize
    if total < _LONG_RUN * len(lengths):
        before = (np.cumsum(lengths) - lengths) * size
        each = np.repeat(addresses - before, lengths) + np.arange(0, total * size, size)
        values: Array = overlapping(memory, dtype)[each]
        return values
    slices = map(slice, addresses.tolist(), (addresses + lengths * size).tolist())
    return np.frombuffer(bytearray().join(map(memory.data.__getitem__, slices)), dtype)


def take_runs(values: Array, starts: Rows, stops: Rows) -> Array:
    """Return `values[starts[i]:stops[i]]` of a contiguous array with one axis, end to end."""
    if not (lengths := stops - starts).any():
        return np.empty(0, values.dtype)
    return gather_runs(values.view(np.uint8), starts * values.itemsize, lengths, values.dtype)


def window_gatherer(array: Array, length: int) -> Callable[[Rows], Array]:
    """Return the function that stacks `array[start : start + length]` for each of some starts."""
    size, shape, dtype = array.nbytes // len(array) * length, array.shape[1:], array.dtype
    if not (array.flags.c_contiguous and size) or dtype.hasobject:
        return lambda starts: np.ascontiguousarray(array[np.add.outer(starts, np.arange(length))])
    memory, step = array.reshape(-1).view(np.uint8), size // length
    if size < LARGE_WINDOW_BYTES:  # Seen as one element, a window is copied at once.
        windows = overlapping(memory, np.dtype(f"V{size}"), step)
    else:
        windows = np.ndarray((len(array) - length + 1, size), np.uint8, memory.data, 0, (step, 1))
    return lambda starts: np.ndarray((len(starts), length, *shape), dtype, windows[starts])


def gather_crop(array: Array, rows: Array, crop: Sequence[RowList]) -> Array:
    """Return the places `crop[k]` on each later axis `k` of some rows, and touch no others."""
    lists = [axis for axis, places in enumerate(crop) if not isinstance(places, range)]
    listed = lists[-1] + 1 if lists else 0
    found: Array = picked(array, crop[listed:], listed + 1)[
        np.ix_(rows, *map(spelled_out, crop[:listed]))
    ]
    return found


def overlapping(memory: Array, dtype: DType, step: int = 1) -> Array:
    """Return a view in which element `i` is the value that starts at byte `i * step`."""
    count = (memory.nbytes - dtype.itemsize) // step + 1
    return np.ndarray((count,), dtype, memory.data, strides=(step,))


# --------------------------------------------------------------------------------------------------
# What every kind of rows can do. A `RowSpec` describes rows, and a `Column` holds some.


class Cut(NamedTuple):
    """How a column is cut into batches."""

    batch_size: int
    #: Where the rows lie in a batch.
    axis: int = 0
    #: What is done to the values, such as a cast.
    convert: Callable[[Array], Array] | None = None
    #: What each batch of ragged rows is padded to, if not to its longest row.
    widths: Sequence[int] | None = None


class Column(ABC):
    """Some rows of one input. A row's place in a column is its *slot*."""

    __slots__ = ()

    @abstractmethod
    def count(self) -> int:
        """Return the number of rows."""

    @abstractmethod
    def take(self, slots: Rows) -> Self:
        """Return the rows in `slots`, in any order and with repeats."""

    @abstractmethod
    def put(self, starts: Rows, stops: Rows, rows: Self, space: Space) -> None:
        """Write `rows` into the runs of slots `range(starts[i], stops[i])`."""

    @abstractmethod
    def places(self, starts: Rows, stops: Rows) -> list[tuple[Array, Rows, Rows]]:
        """Return each array of values, with where these runs of slots start and stop in it."""

    @classmethod
    @abstractmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        """Return the columns end to end, in new memory."""

    @abstractmethod
    def cut(self, how: Cut) -> Sequence[Values]:
        """Return batches that share no element, and use up the column. The last may be short."""

    @abstractmethod
    def row(self, slot: int) -> Values:
        """Return one row, as a sample."""

    @abstractmethod
    def converted(self, convert: Callable[[Array], Array], spec: Any) -> Self:
        """Return the same rows with each stored value converted, to the dtype of `spec`."""

    def samples(self) -> Any:
        """Return a sequence of each `row`."""
        return list(map(self.row, range(self.count())))

    def densified(self, recycler: Recycler | None = None) -> Column:
        """Return the rows with their zeros spelled out, if they are sparse."""
        return self

    def room(self, start: int, stop: int) -> Array | None:
        """Return these slots as a plain array to read into, if they are one."""
        return None


@dataclass(frozen=True, eq=False)
class RowSpec(ABC):
    """All the rows of an input. They come first in `shape`, wherever they lie in storage."""

    shape: tuple[int, ...]
    dtype: DType

    @abstractmethod
    def run_bytes(self, starts: Rows, stops: Rows) -> Rows:
        """Return the memory that each run of rows `range(starts[i], stops[i])` takes."""

    @abstractmethod
    def bytes_of(self, rows: RowList) -> int:
        """Return the memory that these very rows take."""

    @abstractmethod
    def allocate(self, rows: RowList, space: Space = MEMORY) -> Column:
        """Return a column with an empty slot for each of `rows`."""

    @property
    def index_bytes(self) -> int:
        """The memory that the description itself takes."""
        return 0

    def offsets(self, rows: Rows) -> Rows:
        """Return where rows start along the axis that storage divides into chunks."""
        return rows

    def retyped(self, dtype: DType) -> Self:
        """Describe the same rows in another dtype."""
        return replace(self, dtype=dtype)

    def chosen(self, rows: RowList) -> Self:
        """Describe these rows only, in this order."""
        return replace(self, shape=(len(rows), *self.shape[1:]))

    def joined(self, specs: Sequence[Self]) -> Self:
        """Describe the rows of `specs`, which differ from these only in number, end to end."""
        return replace(self, shape=(sum(spec.shape[0] for spec in specs), *self.shape[1:]))


@dataclass(frozen=True, eq=False)
class UnevenSpec(RowSpec):
    """Rows that differ in how many values they store."""

    #: The stored values before each row, and before the end.
    pointers: Array

    @property
    @abstractmethod
    def value_bytes(self) -> int:
        """The memory for one stored value."""

    @property
    def index_bytes(self) -> int:
        return self.pointers.nbytes

    def lengths(self, rows: RowList) -> Array:
        """Return the number of values stored in each of `rows`."""
        starts, stops = self._bounds(rows)
        lengths: Array = stops - starts
        return lengths

    def values_in(self, rows: RowList) -> int:
        """Return the number of values stored in all of `rows`."""
        if isinstance(rows, range) and rows and rows.step == 1:
            return int(self.pointers[rows.stop] - self.pointers[rows.start])
        return sum(int(self.lengths(rows[s]).sum(dtype=np.int64)) for s in stretches(len(rows)))

    def pointers_of(self, rows: RowList, dtype: DType) -> Array:
        """Return the pointers that `rows` have when they are laid end to end."""
        pointers = allocate((len(rows) + 1,), dtype)
        pointers[0] = 0
        for stretch in stretches(len(rows)):
            ends = self.lengths(rows[stretch]).cumsum(dtype=dtype)
            pointers[1:][stretch] = ends + pointers[stretch.start]
        return pointers

    def run_bytes(self, starts: Rows, stops: Rows) -> Rows:
        values = (self.pointers[stops] - self.pointers[starts]).astype(np.int64)
        sizes: Rows = values * self.value_bytes + (stops - starts) * self.pointers.itemsize
        return sizes

    def bytes_of(self, rows: RowList) -> int:
        return self.values_in(rows) * self.value_bytes + len(rows) * self.pointers.itemsize

    def chosen(self, rows: RowList) -> Self:
        pointers = self.pointers_of(rows, index_dtype(self.values_in(rows)))
        return replace(super().chosen(rows), pointers=pointers)

    def joined(self, specs: Sequence[Self]) -> Self:
        totals = pointers_for(np.array([spec.pointers[-1] for spec in specs])).tolist()
        dtype = index_dtype(totals[-1])
        ends = [np.add(s.pointers[1:], n, dtype=dtype) for s, n in zip(specs, totals, strict=False)]
        return replace(super().joined(specs), pointers=np.concatenate([np.zeros(1, dtype), *ends]))

    def _bounds(self, rows: RowList) -> tuple[Array, Array]:
        if not isinstance(rows, range):
            return self.pointers.take(rows), self.pointers[1:].take(rows)
        return self.pointers[:-1][as_slice(rows)], self.pointers[1:][as_slice(rows)]
