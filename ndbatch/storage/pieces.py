"""Facts about how an input is stored. Sources state them, and the plan and the budget read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ndbatch.arrays import Rows
from ndbatch.columns import Column, RowSpec


@dataclass(frozen=True, eq=False)
class Piece:
    """One array or one file's dataset. An input is one piece, or several joined end to end.

    These facts feed the order of `shuffle="chunks"`. So they come from the stored metadata alone,
    and never from the way in which the piece happens to be read.
    """

    spec: RowSpec
    #: The rows in a storage chunk, or for a sparse matrix the stored values. `None` is no chunks.
    chunk: int | None = None
    #: Whether it is an HDF5 dataset that is delivered as Python objects, such as strings.
    hdf5_objects: bool = False
    #: A chunk's length on each of the later axes, if that is known.
    sides: tuple[int, ...] = ()
    #: If the rows are the steps of trajectories: their length, after which the chunks start anew.
    period: int | None = None
    #: If it is a view: the storage that it is made from.
    beneath: Beneath | None = None

    @property
    def chunked(self) -> bool:
        """Whether it is stored in chunks."""
        return any(p.chunked for p in self.beneath.pieces) if self.beneath else bool(self.chunk)


@dataclass(frozen=True, eq=False)
class Beneath:
    """The stored rows that a view's rows are made from."""

    pieces: Sequence[Piece]
    #: Returns how many of the view's rows start before each of some stored rows. It is `None` if
    #: the view's rows do not ascend in storage.
    rows_before: Callable[[Rows], Rows] | None
    #: Reads the selected values of stored rows, to size Python objects and sparse rows.
    take: Callable[[Rows], Column] | None = None
    #: The selected values of the stored rows, unless those are all.
    selected: RowSpec | None = None
    #: If the view's rows are windows: the stored rows that one reaches over, and their stride.
    length: int = 1
    stride: int = 1


class DamagedChunk(OSError):
    """A chunk's stored bytes are wrong. Unlike a failed read, every rank finds that every time."""
