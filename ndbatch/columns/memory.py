"""Copying runs of values into a column's memory and out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ndbatch.allocation import allocate
from ndbatch.arrays import Array, DType, RowList, Rows, picked, ranges, spelled_out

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
