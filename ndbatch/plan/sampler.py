"""An order that the user's own `sampler` or `batch_sampler` gives, asked once for each epoch."""

from __future__ import annotations

import copy
import itertools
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
