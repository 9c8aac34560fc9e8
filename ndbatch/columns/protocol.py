"""What every kind of rows can do. A `RowSpec` describes rows, and a `Column` holds some."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ndbatch.allocation import Recycler, allocate, stretches
from ndbatch.arrays import Array, DType, RowList, Rows, Values, as_slice, index_dtype, pointers_for
from ndbatch.columns.memory import MEMORY, Space

if TYPE_CHECKING:
    from typing_extensions import Self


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
