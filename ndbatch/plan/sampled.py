"""An order that the user's own `sampler` or `batch_sampler` gives, asked once for each epoch."""

from __future__ import annotations

import itertools
import operator
import reprlib
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Rows


@dataclass(frozen=True, eq=False)
class Sampled:
    """The `sampler` passed as `argument`, for a dataset of `samples` samples."""

    argument: str
    sampler: Any
    samples: int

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
        entries = list(itertools.islice(self.sampler, count + 1))  # It may never end.
        if len(entries) != count:
            gave = len(entries) if len(entries) < count else "more"
            raise ValueError(
                f"{self.argument} had a len() of {count} when the epoch began, and gave {gave}. "
                "Make its __len__ agree with its __iter__, which each epoch calls anew."
            )
        if self.argument == "sampler":
            return self._indices(entries), []
        for entry in entries:
            if not (isinstance(entry, Sized) and _iterable(entry) and len(entry)):
                raise ValueError(
                    f"batch_sampler gave {reprlib.repr(entry)}. Each batch must be a list of at "
                    "least one index; for single indices use sampler=."
                )
        return np.arange(count, dtype=np.int64), list(map(self._indices, entries))

    def _indices(self, entries: Iterable[Any]) -> Rows:
        try:
            indices = list(map(operator.index, entries))
        except TypeError as error:
            raise TypeError(f"{self.argument} must give integer indices: {error}.") from None
        for extreme in (min(indices), max(indices)):
            if not 0 <= extreme < self.samples:
                raise IndexError(
                    f"{self.argument} gave the index {extreme}, but the dataset has "
                    f"{self.samples} samples. Give indices from 0 to {self.samples - 1}."
                )
        return np.array(indices, np.int64)


def _iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")
