"""MXNet's `DataIter`, and `ResizeIter`, without MXNet."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from ndbatch import arguments
from ndbatch.batch import DataBatch, DataDesc
from ndbatch.overrides import GETTERS, through_getters


class DataIter:
    """The base of your own iterators. A loop does not start an epoch: `reset()` does.

    Write `next()`, or else `iter_next()` and `getdata()`, with `getlabel()`, `getpad()` and
    `getindex()` if you have those. Set `provide_data` and `provide_label` for whoever needs them.

    >>> class Countdown(DataIter):
    ...     left = 3
    ...     def iter_next(self):
    ...         self.left -= 1
    ...         return self.left > 0
    ...     def getdata(self):
    ...         return [self.left]
    >>> [batch.data for batch in Countdown()]
    [[2], [1]]
    """

    # A subclass may make these attributes or properties.
    batch_size: Any
    provide_data: Any
    provide_label: Any

    def __init__(self, batch_size: int = 0) -> None:
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[DataBatch]:
        return self

    def __next__(self) -> DataBatch:
        return self.next()

    def reset(self) -> None:
        """Start the next epoch."""

    def next(self) -> DataBatch:
        """Return the next batch, or raise StopIteration at the end of the epoch."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def iter_next(self) -> bool:
        """Move to the next batch. Return whether there is one."""
        return False

    def getdata(self) -> Any:
        """Return the current batch's list of data arrays."""

    def getlabel(self) -> Any:
        """Return its list of labels."""

    def getpad(self) -> Any:
        """Return the number of filler rows at its end."""

    def getindex(self) -> Any:
        """Return the source row at each of its positions."""


class Wrapper(DataIter):
    """An iterator over `inner`, whose `iter_next()` leaves a whole batch in `current_batch`."""

    def __init__(self, inner: Any, data_descs: list[Any]) -> None:
        first = data_descs[0]
        axis = max(0, DataDesc.get_batch_axis(getattr(first, "layout", None)))
        super().__init__(getattr(inner, "batch_size", 0) or first[1][axis])
        self.current_batch: Any = None
        if hasattr(inner, "default_bucket_key"):
            self.default_bucket_key = inner.default_bucket_key

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        batch: DataBatch = self.current_batch
        own = any(getattr(type(self), name) is not getattr(Wrapper, name) for name in GETTERS)
        return through_getters(self, batch) if own else batch

    def getdata(self) -> Any:
        return self._taken().data

    def getlabel(self) -> Any:
        return getattr(self._taken(), "label", None)

    def getpad(self) -> Any:
        return getattr(self._taken(), "pad", None)

    def getindex(self) -> Any:
        return getattr(self._taken(), "index", None)

    def _taken(self) -> Any:
        if self.current_batch is None:
            raise RuntimeError("No batch has been taken. Call iter_next() first.")
        return self.current_batch


class ResizeIter(Wrapper):
    """Epochs of `size` batches from `data_iter`, which is reset whenever it runs out.

    With `reset_internal=False`, a new epoch goes on in `data_iter` from where the last one ended.

    >>> from ndbatch import NDArrayIter
    >>> [batch.data[0].tolist() for batch in ResizeIter(NDArrayIter([1, 2, 3, 4], None, 2), 3)]
    [[1, 2], [3, 4], [1, 2]]
    """

    def __init__(self, data_iter: Any, size: int, reset_internal: bool = True) -> None:
        self.size = arguments.integer("size", size, 0)
        self.reset_internal = arguments.flag("reset_internal", reset_internal)
        self.provide_data, self.provide_label = descriptors("data_iter", data_iter).values()
        super().__init__(data_iter, self.provide_data)
        self.data_iter, self.cur = data_iter, 0

    def __len__(self) -> int:
        return self.size

    def __copy__(self) -> ResizeIter:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), data_iter=copy.copy(self.data_iter))
        return twin

    def reset(self) -> None:
        """Start the next epoch, and with `reset_internal` that of `data_iter` too."""
        self.cur = 0
        if self.reset_internal:
            self.data_iter.reset()

    def iter_next(self) -> bool:
        """Move to the next batch. Return whether there is one."""
        if self.cur >= self.size:
            return False
        if (batch := next_or_none(self.data_iter)) is None:
            self.data_iter.reset()
            if (batch := next_or_none(self.data_iter)) is None:
                raise RuntimeError(
                    f"data_iter has no batch even after reset(), so ResizeIter gave only "
                    f"{self.cur} of size={self.size}. Make its reset() start it again."
                )
        self.current_batch = batch
        self.cur += 1
        return True


def descriptors(argument: str, it: Any) -> dict[str, list[Any]]:
    """Return the descriptors of an iterator's "data" and "label", or raise if it is no iterator."""
    stepped = callable(getattr(it, "next", None)) and callable(getattr(it, "reset", None))
    if not (stepped and (data := getattr(it, "provide_data", None))):
        raise TypeError(
            f"{argument} is a {type(it).__name__}. Pass an object with next(), reset() and "
            "provide_data, such as an NDArrayIter."
        )
    return {"data": list(data), "label": list(getattr(it, "provide_label", None) or ())}


def next_or_none(it: Any) -> Any:
    """Return an iterator's next batch, or None at the end of its epoch."""
    try:
        batch = it.next()
    except StopIteration:
        return None
    if batch is None:
        raise TypeError(
            f"{type(it).__name__}.next() returned None. Return a DataBatch, or raise StopIteration."
        )
    return batch
