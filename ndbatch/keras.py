"""Our iterators as Keras 3 datasets. This is the only importer of Keras."""

from __future__ import annotations

import operator
from typing import Any

import keras

from ndbatch.batch import DataBatch
from ndbatch.loader import Loader

__all__ = ["Dataset"]

# Keras reads up to this many batches for their shapes, and then starts again.
_PROBE_BATCHES = 2


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """An `NDArrayIter` or a `DataLoader` for Keras's `fit`, `evaluate` and `predict`.

    Each pass that Keras makes is an epoch of `it`, less its filler. Batches come in the iterator's
    order whichever numbers Keras asks for, which is what lets it read ahead.

    >>> from ndbatch import NDArrayIter
    >>> [(x.tolist(), y.tolist()) for x, y in Dataset(NDArrayIter([1, 2, 3], [4, 5, 6], 2))]
    [([1, 2], [4, 5]), ([3], [6])]
    """

    def __init__(self, it: Loader[Any]) -> None:
        super().__init__()
        if not isinstance(it, Loader) or iter(it) is it:  # As MXNet's is.
            raise TypeError(
                f"it is a {type(it).__module__}.{type(it).__name__}. "
                "Pass an ndbatch.NDArrayIter or an ndbatch.DataLoader."
            )
        plan = it._stream.current.epoch.plan
        if plan.tail == "roll_over":
            raise ValueError(
                f"Keras counts the batches once, but {plan.tail_argument}='roll_over' makes some "
                "epochs longer. Use 'keep' or 'discard'."
            )
        if plan.tail == "pad" and plan.parts > 1:
            raise ValueError(
                f"With num_parts={plan.parts} a batch can be all filler, and Keras cannot skip it. "
                "Use last_batch_handle='keep' or 'discard'."
            )
        self._it = it
        # The batch numbers that this pass has asked for.
        self._asked: set[int] = set()
        self._ended = self._counted = True

    def __len__(self) -> int:
        return len(self._it)

    @property
    def num_batches(self) -> int:
        """The batches in an epoch."""
        self._counted = True
        return len(self)

    def on_epoch_end(self) -> None:
        """Note that one of Keras's epochs has ended."""
        self._ended = True

    def __getitem__(self, index: int) -> Any:
        if not 0 <= (index := operator.index(index)) < len(self):
            raise IndexError(f"Batch {index} is out of range for an epoch of {len(self)}.")
        # Under `steps_per_epoch` a pass runs on through several of Keras's epochs. It counts the
        # batches only when it starts a new one.
        if (self._ended and self._counted) or index in self._asked:
            self._start_pass()
        self._ended = self._counted = False
        batch = self._it.next()
        self._asked.add(index)
        if isinstance(batch, DataBatch):
            return _unpacked(batch)
        return batch if isinstance(batch, tuple | list) else (batch,)

    def _start_pass(self) -> None:
        stream = self._it._stream
        if stream.current.epoch.first:
            raise ValueError(
                "The iterator was loaded in the middle of an epoch, and Keras runs only whole "
                "ones. Resume with it.set_epoch(n) and fit(initial_epoch=n)."
            )
        self._asked.clear()
        if stream.current.finished or stream.current.taken > _PROBE_BATCHES:
            stream.reset()
        else:
            stream.rewind()


def _unpacked(batch: DataBatch) -> tuple[Any, ...]:
    """Return `(x,)` or `(x, y)`: each an array, or a tuple or dict as the inputs were given."""
    real, groups = len(batch.index) - batch.pad, list[Any]()
    for arrays, descs in ((batch.data, batch.provide_data), (batch.label, batch.provide_label)):
        named = {}
        for array, desc in zip(arrays, descs or (), strict=True):
            if desc.get_batch_axis(desc.layout):
                raise ValueError(f"Keras needs the rows first, not layout={desc.layout!r}.")
            named[desc.name] = array[:real] if batch.pad else array
        if len(named) == 1:
            groups += named.values()
        elif named:
            groups.append(tuple(named.values()) if next(iter(named)).startswith("_0_") else named)
    return tuple(groups)
