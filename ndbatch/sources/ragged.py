"""Rows of different lengths: `Ragged`, and what ragged sources on disk share with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows, is_number, native, ranges, unmasked
from ndbatch.casting import filler, from_lists, joined
from ndbatch.sources.base import DirectSource, Source, allocate
from ndbatch.sources.csr import pointers_for, row_lengths


class Ragged:
    """Sequences of numbers that differ in length, as one input. They are copied into one buffer.

    Each batch is padded with `pad_value`, and `batch.lengths` has its rows' own lengths. A
    sequence may have more axes, on which all must agree.

    >>> from ndbatch import NDArrayIter
    >>> batch = NDArrayIter(Ragged([[1, 2, 3], [4]], pad_value=-1), batch_size=2).next()
    >>> batch.data[0].tolist(), batch.lengths["data"].tolist()
    ([[1, 2, 3], [4, -1, -1]], [3, 1])
    """

    def __init__(self, sequences: Iterable[Any], pad_value: Any = 0) -> None:
        if not isinstance(sequences, Iterable) or isinstance(sequences, Mapping | str | bytes):
            raise TypeError(
                f"sequences is a {type(sequences).__name__}. Pass a list with a list or an array "
                "for each row."
            )
        rows = [_row(number, sequence) for number, sequence in enumerate(sequences)]
        self._pointers = pointers_for(np.array([len(row) for row in rows], np.int64))
        self._values = _end_to_end(rows, pad_value)
        self._pad_value = filler("pad_value", pad_value, self._values.dtype)

    @property
    def lengths(self) -> Rows:
        """The length of each row."""
        return np.diff(self._pointers)

    def __len__(self) -> int:
        return len(self._pointers) - 1

    def __getitem__(self, index: int) -> Array:
        row = range(len(self))[operator.index(index)]
        return self._values[self._pointers[row] : self._pointers[row + 1]].copy()

    def __repr__(self) -> str:
        longest = self.lengths.max(initial=0)
        return f"<Ragged: {len(self)} rows of up to {longest} {self._values.dtype}>"


def _row(number: int, sequence: Any) -> Array:
    try:
        convert = from_lists if isinstance(sequence, list | tuple) else unmasked
        row = convert(f"sequences[{number}]", sequence)
    except ValueError as error:
        raise ValueError(f"sequences[{number}] is not one array of numbers: {error}") from None
    if not row.ndim or not is_number(row.dtype):
        raise TypeError(
            f"sequences[{number}] is a {type(sequence).__name__} of shape {row.shape} and dtype "
            f"{row.dtype}. Give each row as a list or an array of numbers."
        )
    if not len(row) and not hasattr(sequence, "dtype"):
        return np.empty(0, object)  # numpy would make floats of `[]`.
    return row


def _end_to_end(rows: list[Array], pad_value: Any) -> Array:
    # Empty rows have a say in the dtype only if there are no others.
    full = [row for row in rows if len(row)] or [row for row in rows if row.dtype != object][:1]
    if not full:
        return np.empty(0, np.asarray(pad_value).dtype)
    for number, row in enumerate(rows):
        if len(row) and row.shape[1:] != full[0].shape[1:]:
            raise ValueError(
                f"sequences[{number}] has shape {row.shape}, and an earlier one {full[0].shape}. "
                "Only the first axis may differ; for more, use a DataLoader with batchify.Pad."
            )
    # With room after the last row for it to be read at any batch's width.
    room = np.zeros((max(map(len, full)), *full[0].shape[1:]), full[0].dtype)
    values = joined("sequences", [*full, room])
    return values.astype(native(values.dtype), order="C", copy=False)


@dataclass(frozen=True, slots=True)
class RaggedRows:
    """Rows that are not yet padded. Row `i` is `lengths[i]` of the `values`, from `starts[i]`."""

    values: Array
    starts: Rows
    lengths: Rows
    pad_value: Array

    @property
    def shape(self) -> tuple[int]:
        """The number of rows."""
        return (len(self.starts),)

    def copy(self, room: int = 0) -> RaggedRows:
        """Return the rows end to end in memory of their own, with `room` to spare after them."""
        pointers = pointers_for(self.lengths)
        values = np.zeros((pointers[-1] + room, *self.values.shape[1:]), self.values.dtype)
        values[: pointers[-1]] = self.values[ranges(self.starts, self.starts + self.lengths)]
        return replace(self, values=values, starts=pointers[:-1])

    def join(self, rest: RaggedRows) -> RaggedRows:
        """Return these rows and then those of `rest`."""
        values = np.concatenate([rows.copy().values for rows in (self, rest)])
        lengths = np.concatenate([self.lengths, rest.lengths])
        return RaggedRows(values, pointers_for(lengths)[:-1], lengths, self.pad_value)

    def padded(self, batch_size: int, widths: Sequence[int] | None) -> list[Array]:
        """Return batches, each padded to its entry of `widths` or else to its longest row.

        A row is copied at the full width, with whatever follows it, and that is then masked out.
        Two gathers of whole rows are several times as fast as any indexing of single values.
        """
        firsts = range(0, len(self.starts), batch_size)
        if widths is None:
            widths = np.maximum.reduceat(self.lengths, firsts).tolist()
        widest, dtype, trailing = max(widths), self.values.dtype, self.values.shape[1:]
        rows = self.copy(widest) if self.starts.max() + widest > len(self.values) else self
        word = np.dtype(f"u{math.gcd(dtype.itemsize, 8)}")
        step = math.prod(trailing) * dtype.itemsize // word.itemsize
        line = rows.values.reshape(-1).view(word)
        ones_then_zeros = np.zeros(2 * widest * step, word)
        ones_then_zeros[: widest * step] = np.iinfo(word).max
        starts, spare = rows.starts * step, (widest - rows.lengths) * step
        cells = widest * math.prod(trailing)
        pad_words = self.pad_value.reshape(1).view(word)
        padding = (
            np.tile(pad_words, cells * min(batch_size, len(starts))) if pad_words.any() else None
        )
        runs = {
            width: _runs(width * step, line, ones_then_zeros)
            for width in set(widths)
            if width * step
        }
        batches = []
        for first, width in zip(firsts, widths, strict=True):
            if width not in runs:  # numpy has no element of no bytes.
                batches.append(
                    np.empty((min(batch_size, len(starts) - first), width, *trailing), dtype)
                )
                continue
            values, masks = runs[width]
            taken = values[starts[first : first + batch_size]]
            words = np.frombuffer(taken, word)
            if padding is not None:
                words ^= padding[: len(words)]
            words &= np.frombuffer(masks[spare[first : first + batch_size]], word)
            if padding is not None:
                words ^= padding[: len(words)]
            batches.append(np.ndarray((len(taken), width, *trailing), dtype, taken))
        return batches


def _runs(length: int, *lines: Array) -> list[Array]:
    """Return views in which element `i` is `line[i : i + length]`, and so is copied as one."""
    run = np.dtype((np.void, length * lines[0].itemsize))
    return [np.ndarray(len(line) - length + 1, run, line, 0, line.strides) for line in lines]


class RaggedSource(DirectSource):
    """A `Ragged`."""

    route = "in memory, ragged"
    ragged = True

    def __init__(self, title: str, rows: Ragged, layout: str) -> None:
        check_layout(title, layout)
        self._values, self._pad_value = rows._values, rows._pad_value
        self._pointers = self.pointers = rows._pointers
        self.shape = (len(rows), int(rows.lengths.max(initial=0)), *self._values.shape[1:])
        self.dtype = self._values.dtype

    def take(self, rows: Rows) -> RaggedRows:
        return _take(self._values, self._pointers, rows, self._pad_value)


class RaggedStore:
    """Room for the `held` rows of a ragged source, which are written as they are read."""

    def __init__(self, source: Source, held: range | Array) -> None:
        assert source.pointers is not None
        self._pointers = pointers_for(row_lengths(source.pointers, held))
        self._dtype: DType = source.dtype
        self._values = allocate((int(self._pointers[-1]),), source.dtype)

    def put(self, slots: Rows, rows: Iterable[Array]) -> None:
        """Write the rows `slots`."""
        for start, row in zip(self._pointers[slots].tolist(), rows, strict=True):
            self._values[start : start + len(row)] = row

    def take(self, slots: Rows, axis: int = 0) -> RaggedRows:
        """Return the rows `slots`, as an array's `take` would."""
        return _take(self._values, self._pointers, slots, np.zeros((), self._dtype)).copy()


def _take(values: Array, pointers: Array, rows: Rows, pad_value: Array) -> RaggedRows:
    starts = pointers.take(rows)
    return RaggedRows(values, starts, pointers[1:].take(rows) - starts, pad_value)


def check_layout(title: str, layout: str) -> None:
    """Refuse a layout that does not have the rows first."""
    if layout[0] != "N":
        raise ValueError(
            f"{title} is ragged, which needs N first in layout, not {layout!r}. "
            "Use a layout such as 'NT'."
        )
