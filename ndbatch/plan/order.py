"""The orders of an epoch: a shuffle, passes, draws by weight, buckets, or the user's sampler."""

from __future__ import annotations

import copy
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, runs_of, unmasked
from ndbatch.lazy import cached_property
from ndbatch.plan.fingerprints import digest
from ndbatch.plan.selection import Selection

# --------------------------------------------------------------------------------------------------
# Independent random streams from one seed.
#
# The spawn keys decide every order that a user has ever seen, so they never change.

_ORDER, _TRANSFORM, _SAMPLE, _WORKER, _WORKER_START, _GROUP = range(6)


def order_bits(seed: int, epoch: int, *deck: int) -> np.random.PCG64:
    """Return the bit stream that shuffles `epoch`, or one deck of it."""
    return _bits(seed, _ORDER, epoch, *deck)


def transform_rng(seed: int, epoch: int, batch: int, part: int) -> np.random.Generator:
    """Return the generator that the user's transform gets for one batch."""
    return np.random.Generator(_bits(seed, _TRANSFORM, epoch, batch, part))


def sample_rng(seed: int, epoch: int, *position: int) -> np.random.Generator:
    """Return the generator that a dataset's transforms get for one sample."""
    return np.random.Generator(_bits(seed, _SAMPLE, epoch, *position))


def worker_seeds(seed: int, epoch: int, position: int, count: int) -> list[int]:
    """Return 64-bit seeds for a worker's generators, for the batch at `position`."""
    seeds: list[int] = _bits(seed, _WORKER, epoch, position).random_raw(count).tolist()
    return seeds


def worker_start_seed(seed: int, epoch: int, part: int, worker: int) -> int:
    """Return the seed that a worker has during its `worker_init_fn`. It has 63 bits, as torch's."""
    return int(_bits(seed, _WORKER_START, epoch, part, worker).random_raw()) >> 1


def group_key(seed: int) -> np.uint64:
    """Return the key from which every group's passes are shuffled."""
    return np.uint64(_bits(seed, _GROUP).random_raw())


def _bits(seed: int, *key: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key))


# --------------------------------------------------------------------------------------------------
# An epoch's shuffle: a permutation that can be read at any position without being built.
#
# It uses only raw bit streams and `RandomState`, which numpy keeps the same in every version.

#: The tables of a shuffle take about 100 * sqrt(rows) bytes.
MOST_ROWS = 2**44
# On a small grid a Feistel network is measurably not uniform, and a real permutation is cheap.
_SMALL = 2**16
# With two double rounds, neighbours stay neighbours twice as often as chance. With three, the
# excess is 1 / sqrt(rows) of chance.
_DOUBLE_ROUNDS = 3


def shuffled(size: int, seed: int, epoch: int, *deck: int) -> Callable[[Rows], Rows]:
    """Return the function from positions in `range(size)` to the rows that stand there."""
    bits = order_bits(seed, epoch, *deck)
    if size <= _SMALL:
        return np.random.RandomState(bits).permutation(size).astype(np.int64, copy=False).take
    return _Feistel(size, bits)


class _Feistel:
    """Numbers laid on a grid, whose lines and columns are shifted in turn by random tables."""

    def __init__(self, size: int, bits: np.random.PCG64) -> None:
        self._size = size
        self._shift = ((size - 1).bit_length() + 1) // 2
        width = 1 << self._shift
        height = -(-size // width)

        def table(length: int, bound: int) -> Rows:
            return (bits.random_raw(length) % np.uint64(bound)).astype(np.int64)

        # Line numbers are never reduced modulo the height, which is slow. The tables that they
        # index are repeated instead, once more for each round that has added to them.
        self._rounds = [
            (np.tile(table(height, width), done + 1), table(width, height))
            for done in range(_DOUBLE_ROUNDS)
        ]
        self._line_starts = np.tile(np.arange(height, dtype=np.int64) * width, _DOUBLE_ROUNDS + 1)

    def __call__(self, positions: Rows) -> Rows:
        rows = self._permute(positions)
        # The grid has a few cells past the last row. Permuting those again leads back inside.
        outside = np.flatnonzero(rows >= self._size)
        while len(outside):
            rows[outside] = again = self._permute(rows[outside])
            outside = outside[again >= self._size]
        return rows

    def _permute(self, cells: Rows) -> Rows:
        line = cells >> self._shift
        column = cells & ((1 << self._shift) - 1)
        for across, down in self._rounds:
            column ^= across.take(line, mode="wrap")  # Nothing wraps; this mode is the fastest.
            line += down.take(column, mode="wrap")
        column |= self._line_starts.take(line, mode="wrap")
        return column


# --------------------------------------------------------------------------------------------------
# The `epoch_size` argument: an epoch is a stretch of an endless run of passes over the rows.


class Passes:
    """The function from positions to places, for an epoch that starts at the draw `first`.

    With a `seed`, each pass has the order that the epoch of its number has without `epoch_size`.
    """

    def __init__(self, size: int, seed: int | None, first: int) -> None:
        self._size, self._seed, (self._first, self._offset) = size, seed, divmod(first, size)
        self._last: tuple[int, Callable[[Rows], Rows]] | None = None

    def __call__(self, positions: Rows) -> Rows:
        passes, places = np.divmod(positions + self._offset, self._size)
        for low, high in runs_of(passes) if self._seed is not None and len(passes) else ():
            number = self._first + int(passes[low])
            if (last := self._last) is None or last[0] != number:
                last = self._last = number, shuffled(self._size, self._seed or 0, number)
            places[low:high] = last[1](places[low:high])
        return places


# --------------------------------------------------------------------------------------------------
# The `weights` argument: an epoch of draws with replacement, any of which is found by itself.

# The constants of SplitMix64. numpy's own generators cannot skip to scattered positions at once.
_STEP = np.uint64(0x9E3779B97F4A7C15)
_MIXES = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]


def mixed(numbers: Array, key: Array | np.uint64) -> Array:
    """Return 64 random bits for each of these unsigned numbers."""
    bits: Array = numbers * _STEP + key
    for shift, factor in _MIXES:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


@dataclass(frozen=True, eq=False)
class Weights:
    """Place `i` is drawn by the numbers from `ends[i - 1]` up to `ends[i]`. The last end is 1."""

    ends: Array
    fingerprint: str

    def order(self, seed: int, epoch: int) -> Callable[[Rows], Rows]:
        """Return the function from an epoch's positions to the places drawn for them."""
        return partial(self._draw, np.uint64(order_bits(seed, epoch).random_raw()))

    def _draw(self, key: np.uint64, positions: Rows) -> Rows:
        numbers = (mixed(positions.astype(np.uint64), key) >> np.uint64(11)) * 2.0**-53
        # A search for ascending numbers stays in the cache, which repays the sort twice over.
        ascending, places = numbers.argsort(), np.empty(len(numbers), np.int64)
        places[ascending] = self.ends.searchsorted(numbers[ascending], "right")
        return places


def weigh(weights: Any, size: int) -> Weights:
    """Check the user's `weights` against `size` iterated rows."""
    if (values := checked_weights(weights)).shape != (size,):
        raise ValueError(
            f"weights has shape {values.shape}, but {size} rows are iterated. Pass one number for "
            "each of them. To balance classes, pass groups=labels and no weights."
        )
    ends = np.cumsum(values)
    # Weights that are worked out on another machine can differ in their last bits.
    return Weights(ends / ends[-1], digest("<f4", values))


def checked_weights(weights: Any) -> Array:
    """Return the user's `weights` as floats, of which the largest is 1."""
    values = unmasked("weights", weights)
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"weights has dtype {values.dtype}. Pass one number for each row or, with groups=, for "
            "each group."
        )
    values = values.astype(np.float64) + 0.0  # -0.0 would have another fingerprint.
    bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(bad):
        raise ValueError(
            f"weights[{bad[0]}] is {values.flat[bad[0]]}. Every weight must be finite and not "
            "negative."
        )
    if not values.any():
        raise ValueError("weights are all zero, so no row can be drawn. Make one positive.")
    scaled: Array = values / values.max()  # Or their sum could overflow.
    return scaled


# --------------------------------------------------------------------------------------------------
# The `buckets` argument: an order in which rows of like length share their batches.


@dataclass(frozen=True, eq=False)
class Buckets:
    """Ascending `widths`, and for each place of the selection the first that holds its row."""

    widths: Rows
    numbers: Array

    @cached_property
    def fingerprint(self) -> str:
        """What a checkpoint knows it by."""
        return digest("<i8", self.widths, self.numbers)

    def order(self, batch_size: int, drops_tail: bool, seed: int | None, epoch: int) -> Rows:
        """Return an epoch's places: sorted by bucket, and with a `seed` shuffled batch by batch."""
        size = len(self.numbers)
        full = size - size % batch_size
        places = np.arange(size, dtype=np.int64)
        if seed is not None:
            places = shuffled(size, seed, epoch)(places)
        # A tail that is dropped is set aside first, or it would always be the longest rows.
        used = places[: full if drops_tail else size]
        used[:] = used[self.numbers[used].argsort(kind="stable")]
        if seed is not None and full:
            batches = places[:full].reshape(-1, batch_size)
            batches[:] = batches[shuffled(len(batches), seed, epoch, 0)(np.arange(len(batches)))]
        return places


def bucket_rows(widths: list[int], selection: Selection, lengths: dict[str, Array]) -> Buckets:
    """Sort the selected rows into buckets, given their lengths in each ragged input, by title."""
    if not lengths:
        raise ValueError(
            f"buckets={widths} needs rows that differ in length, and no input has them. "
            "Pass Ragged(sequences) or an HDF5 dataset of variable-length rows."
        )
    for title, each in lengths.items():
        if each.max() > widths[-1]:
            row = selection.at(each.argmax(0, keepdims=True))[0]
            raise ValueError(
                f"Row {row} of {title} has length {each.max()}, but the largest of "
                f"buckets={widths} is {widths[-1]}. Add a larger bucket, or leave the long rows "
                "out with rows=."
            )
    numbers = np.searchsorted(widths, np.maximum.reduce(list(lengths.values())))
    # numpy sorts types of up to 16 bits by radix.
    return Buckets(np.array(widths, np.int64), numbers.astype(np.min_scalar_type(len(widths))))


# --------------------------------------------------------------------------------------------------
# An order that the user's own `sampler` or `batch_sampler` gives, asked once for each epoch.


@dataclass(frozen=True, eq=False)
class Sampled:
    """The `sampler` passed as `argument`, for a dataset of `samples` samples."""

    argument: str
    sampler: Any
    samples: int
    #: Whether the dataset may take keys other than integers. Those make arrays of objects.
    keyed: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.sampler, Sized) and _iterable(self.sampler)):
            raise TypeError(
                f"{self.argument} is a {type(self.sampler).__name__}, so the length of an epoch "
                "is unknown. Pass a list, or an object with __len__ and __iter__."
            )

    def __len__(self) -> int:
        if not (count := len(self.sampler)):
            raise ValueError(f"{self.argument} is empty. It must give at least one index.")
        return count

    def draw(self, count: int) -> tuple[Rows, list[Rows]]:
        """Return an epoch's `count` entries in order, and any batches that they stand for."""
        grouped = self.argument == "batch_sampler"
        given = itertools.islice(self.sampler, count + 1)  # It may never end.
        # Each is converted as it comes, since a sampler may yield one buffer again and again.
        entries: list[Any] = list(map(self._group if grouped else self._index, given))
        if len(entries) != count:
            gave = len(entries) if len(entries) < count else "more"
            raise ValueError(
                f"{self.argument} had a len() of {count} when the epoch began, and gave {gave}. "
                "Make its __len__ agree with its __iter__, which each epoch calls anew."
            )
        return (np.arange(count), entries) if grouped else (_array(entries), [])

    def _group(self, entry: Any) -> Rows:
        listed = isinstance(entry, Sized) and _iterable(entry) and not isinstance(entry, str)
        if not (listed and len(entry)):
            raise ValueError(
                f"batch_sampler gave {reprlib.repr(entry)}. Each batch must be a list of at "
                "least one index; for single indices use sampler=."
            )
        return _array(list(map(self._index, entry)))

    def _index(self, entry: Any) -> Any:
        timed = isinstance(entry, np.datetime64 | np.timedelta64)  # Some convert to integers.
        index = entry.tolist() if hasattr(entry, "tolist") and not timed else entry
        if type(index) is not int:
            if self.keyed and type(index) is not bool:
                return copy.deepcopy(entry) if isinstance(index, list) else entry
            raise TypeError(
                f"{self.argument} gave {reprlib.repr(entry)}. It must give integer indices; for a "
                "mask, pass np.flatnonzero(mask)."
            )
        if not 0 <= index < self.samples:
            raise IndexError(
                f"{self.argument} gave the index {index}, but the dataset has {self.samples} "
                f"samples. Give indices from 0 to {self.samples - 1}."
            )
        return index


def _array(keys: list[Any]) -> Rows:
    if set(map(type, keys)) == {int}:
        return np.array(keys, np.int64)
    return np.fromiter(keys, object, len(keys))


def _iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")
