"""Rows of different lengths, and padding them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndbatch.arrays import Array, DType, RowList, Rows, pointers_for, ranges
from ndbatch.casting import filler
from ndbatch.columns.protocol import MEMORY, Column, Cut, Space, UnevenSpec


@dataclass(frozen=True, eq=False)
class RaggedSpec(UnevenSpec):
    """Rows that differ in their first axis. `shape[1]` is the longest."""

    pad_value: Array

    @property
    def value_bytes(self) -> int:
        return math.prod(self.shape[2:]) * self.dtype.itemsize

    def lengths(self, rows: RowList) -> Rows:
        return super().lengths(rows).astype(np.int64, copy=False)  # Users get these.

    def allocate(self, rows: RowList, space: Space = MEMORY) -> RaggedRows:
        pointers = space.holding(self.pointers_of(rows, np.dtype(np.int64)))
        values = space.array((int(pointers[-1]), *self.shape[2:]), self.dtype)
        return RaggedRows(values, pointers[:-1], pointers[1:], self.pad_value)

    def retyped(self, dtype: DType) -> RaggedSpec:
        return replace(self, dtype=dtype, pad_value=filler("pad_value", self.pad_value[()], dtype))

    def joined(self, specs: Sequence[RaggedSpec]) -> RaggedSpec:
        spec, longest = super().joined(specs), max(spec.shape[1] for spec in specs)
        return replace(spec, shape=(spec.shape[0], longest, *spec.shape[2:]))


@dataclass(frozen=True, slots=True, eq=False)
class RaggedRows(Column):
    """Rows that are not yet padded. Row `i` is `values[starts[i]:stops[i]]`.

    Padding copies the values anyway, so `take` shares them.
    """

    values: Array
    starts: Rows
    stops: Rows
    pad_value: Array

    def count(self) -> int:
        return len(self.starts)

    def take(self, slots: Rows) -> RaggedRows:
        starts, stops = self.starts.take(slots), self.stops.take(slots)
        return RaggedRows(self.values, starts, stops, self.pad_value)

    def put(self, starts: Rows, stops: Rows, rows: RaggedRows, space: Space) -> None:
        space.write(*self.places(starts, stops)[0], rows.end_to_end())

    def places(self, starts: Rows, stops: Rows) -> list[tuple[Array, Rows, Rows]]:
        return [(self.values, self.starts[starts], self.stops[stops - 1])]

    @classmethod
    def concat(cls, columns: Sequence[RaggedRows], spare: int = 0) -> RaggedRows:
        """`spare` is room for that many more values after the last row."""
        values, pad_value = columns[0].values, columns[0].pad_value
        room = np.zeros((spare, *values.shape[1:]), values.dtype)
        values = np.concatenate([*(column.end_to_end() for column in columns), room])
        pointers = pointers_for(np.concatenate([c.stops - c.starts for c in columns]))
        return RaggedRows(values, pointers[:-1], pointers[1:], pad_value)

    def cut(self, how: Cut) -> list[Array]:
        batches = self._padded(how.batch_size, how.widths)
        return batches if how.convert is None else list(map(how.convert, batches))

    def row(self, slot: int) -> Array:
        return self.values[self.starts[slot] : self.stops[slot]].copy()

    def converted(self, convert: Callable[[Array], Array], spec: RaggedSpec) -> RaggedRows:
        pointers, values = pointers_for(self.stops - self.starts), convert(self.end_to_end())
        return RaggedRows(values, pointers[:-1], pointers[1:], spec.pad_value)

    def end_to_end(self) -> Array:
        """Return the rows' values. They may be a view of the column's own."""
        if (self.starts[1:] == self.stops[:-1]).all():
            return self.values[self.starts[0] : self.stops[-1]]
        return self.values[ranges(self.starts, self.stops)]

    def _padded(self, batch_size: int, widths: Sequence[int] | None) -> list[Array]:
        """Copy each row at its batch's full width, with whatever follows it, and mask that out.

        Two gathers of whole rows are several times as fast as any indexing of single values.
        """
        firsts, lengths = range(0, len(self.starts), batch_size), self.stops - self.starts
        if widths is None:
            widths = np.maximum.reduceat(lengths, firsts).tolist()
        widest, dtype, trailing = max(widths), self.values.dtype, self.values.shape[1:]
        overruns = self.starts.max() + widest > len(self.values)
        rows = self.concat([self], widest) if overruns else self
        word = np.dtype(f"u{math.gcd(dtype.itemsize, 8)}")
        step = math.prod(trailing) * dtype.itemsize // word.itemsize
        line = rows.values.reshape(-1).view(word)
        ones_then_zeros = np.zeros(2 * widest * step, word)
        ones_then_zeros[: widest * step] = np.iinfo(word).max
        starts, spare = rows.starts * step, (widest - lengths) * step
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
