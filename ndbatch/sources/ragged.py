"""`Ragged`, and its source."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows, is_number, native, pointers_for, unmasked
from ndbatch.casting import concatenated, filler, from_lists
from ndbatch.columns import RaggedRows, RaggedSpec
from ndbatch.sources.layouts import require_rows_first
from ndbatch.sources.memory.columns import ColumnSource
from ndbatch.sources.protocol import Hints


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


def ragged_of(values: Array, pointers: Rows, pad_value: Array) -> Ragged:
    """Return a `Ragged` that takes over these arrays."""
    rows = object.__new__(Ragged)
    rows._values, rows._pointers, rows._pad_value = values, pointers, pad_value
    return rows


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
    values = concatenated("sequences", [*full, room])
    return values.astype(native(values.dtype), order="C", copy=False)


def open_ragged(title: str, rows: Ragged, layout: str) -> ColumnSource:
    """Return the source for a `Ragged`."""
    require_rows_first(title, "ragged", layout)
    return ragged_source(rows._values, rows._pointers, rows._pad_value)


def ragged_source(values: Array, pointers: Rows, pad_value: Array) -> ColumnSource:
    """Return the source whose row `i` is `values[pointers[i] : pointers[i + 1]]`."""
    shape = (len(pointers) - 1, int(np.diff(pointers).max(initial=0)), *values.shape[1:])
    column = RaggedRows(values, pointers[:-1], pointers[1:], pad_value)
    spec = RaggedSpec(shape, values.dtype, pointers, pad_value)
    return ColumnSource(spec, column, Hints("in memory, ragged", in_memory=True))
