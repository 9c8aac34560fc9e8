"""Our iterators as Keras 3 datasets. This is the only importer of Keras."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.batch import DataDesc
from ndbatch.batchify.functions import map_leaves
from ndbatch.iterator import NDArrayIter, given_by_name, varying_axes
from ndbatch.loader import Loader, stream_of
from ndbatch.plan import Epoch, Plan
from ndbatch.samples.loader import DataLoader

try:
    import keras
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ndbatch.keras needs Keras 3 and one of its backends ({error}). Run, for example, "
        "`pip install keras jax`, and set KERAS_BACKEND=jax.",
        name=error.name,
    ) from None

__all__ = ["Dataset"]

# Keras's first pass may be only a look at this many batches, for their shapes.
_PROBE_BATCHES = 2
# A pass that starts in one of these is such a look, however long `steps_per_execution` makes it.
_PROBING = ("_symbolic_build", "_maybe_symbolic_build", "get_tf_dataset")


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """An `NDArrayIter` or a `DataLoader` for Keras's `fit`, `evaluate` and `predict`.

    Each pass that Keras makes is an epoch of `it`, less its filler. Batches come in the iterator's
    order whichever numbers Keras asks for, which is what lets it read ahead.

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
        plan = stream_of(it).current.epoch.plan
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
        self._between = self._counted = True
        self._passes, self._probing, self._peeked = 0, False, 0
        # The shapes in the first batch that TensorFlow looked at.
        self._first_shapes: list[tuple[int, ...]] = []

    def __len__(self) -> int:
        return len(self._it)

    @property
    def num_batches(self) -> int:
        """The batches in an epoch, of all the processes among which Keras deals them out."""
        self._counted = True
        if _called_from("predict"):
            _require_every_row_in_order(stream_of(self._it).current.epoch.plan)
        return len(self) * _shards(stream_of(self._it).current.epoch)

    @property
    def workers(self) -> int:
        """Always 1. Keras's own workers would each read a copy of the iterator, or race in it."""
        return 1

    @property
    def use_multiprocessing(self) -> bool:
        """Always false: give the iterator `num_workers` instead."""
        return False

    def on_epoch_begin(self) -> None:
        """Note that Keras is between two of its epochs."""
        self._between = True

    on_epoch_end = on_epoch_begin

    def __iter__(self) -> Iterator[Any]:
        self._between = self._counted = True
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        if not 0 <= index < len(self) * _shards(stream_of(self._it).current.epoch):
            raise IndexError(f"Batch {index} is out of range for an epoch of {len(self)}.")
        # Under `steps_per_epoch` a pass runs on through several of Keras's epochs. It counts the
        # batches only when it starts a new one.
        if (self._between and self._counted) or index in self._asked:
            self._start_pass()
        self._between = self._counted = False
        batch = self._next()
        self._asked.add(index)
        if isinstance(self._it, NDArrayIter):
            return self._unpacked(self._it, batch)
        return map_leaves(_taken_by_keras, batch if isinstance(batch, tuple | list) else (batch,))

    def _next(self) -> Any:
        """Take the next batch. A trial pass only looks, since to start an epoch may cost a scan."""
        plain = type(self._it) in (NDArrayIter, DataLoader)  # A subclass may change its batches.
        if plain and self._probing and len(self._asked) < _PROBE_BATCHES:
            self._peeked += 1
            return stream_of(self._it).peek(self._peeked - 1)
        for _ in range(self._peeked):
            self._it.next()
            self._peeked -= 1
        return self._it.next()

    def _start_pass(self) -> None:
        stream = stream_of(self._it)
        if stream.current.epoch.first:
            raise ValueError(
                "The iterator was loaded in the middle of an epoch, and Keras runs only whole "
                "ones. Resume with it.set_epoch(n) and fit(initial_epoch=n)."
            )
        self._asked.clear()
        self._passes, self._peeked = self._passes + 1, 0
        short = self._passes <= 2 and stream.current.taken <= _PROBE_BATCHES
        if self._probing or (short and not stream.current.finished):
            stream.rewind()
        else:
            stream.reset()
        self._probing = _called_from(*_PROBING)

    def _unpacked(self, it: NDArrayIter, batch: Any) -> tuple[Any, ...]:
        """Return `(x,)` or `(x, y)`: each an array, or a tuple or dict as the inputs were given."""
        arrays = [_taken_by_keras(array, batch.pad) for array in batch]
        if self._probing and _called_from("get_tf_dataset"):
            arrays = self._of_other_widths(it, arrays)
        groups, count = list[Any](), len(batch.data)
        for own, descs, is_dict in zip(
            (arrays[:count], arrays[count:]),
            (batch.provide_data or it.provide_data, batch.provide_label or it.provide_label),
            given_by_name(it),
            strict=True,
        ):
            for desc in descs:
                if DataDesc.get_batch_axis(layout := getattr(desc, "layout", None)):
                    raise ValueError(f"Keras needs the rows first, not layout={layout!r}.")
            if own and is_dict:
                groups.append(dict(zip((desc[0] for desc in descs), own, strict=True)))
            elif own:
                groups.append(own[0] if len(own) == 1 else tuple(own))
        return tuple(groups)

    def _of_other_widths(self, it: NDArrayIter, arrays: list[Any]) -> list[Any]:
        """Show TensorFlow which axes vary. It fixes each on which its first two batches agree."""
        if len(self._asked) == 1:
            self._first_shapes = [tuple(array.shape) for array in arrays]
            return arrays
        shown = list(arrays)
        for place, axes in enumerate(varying_axes(it)[: len(arrays)]):
            if axes:
                shape = [n + (axis in axes) for axis, n in enumerate(self._first_shapes[place])]
                shown[place] = np.zeros(shape, np.asarray(arrays[place]).dtype)
        return shown


def _called_from(*functions: str) -> bool:
    """Say whether one of these functions of Keras's is running, which it tells in no other way."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "keras" and frame.f_code.co_name in functions:
            return True
        frame = frame.f_back
    return False


def _require_every_row_in_order(plan: Plan) -> None:
    """`predict` returns only the outputs, so nothing would say which rows they are for."""
    faults = {
        "shuffle": plan.shuffle,
        "epoch_size": plan.epoch_size not in (None, len(plan.selection)),
        "groups": plan.groups,
        "weights": plan.weights,
        "buckets": plan.buckets,
        plan.tail_argument: plan.tail == "discard" and plan.size % plan.global_size,
        "num_parts": plan.parts > 1,
    }
    if found := [argument for argument, fault in faults.items() if fault]:
        whole = ", with num_parts=1" * (plan.parts > 1)
        raise ValueError(
            "Keras's predict needs every row once, in order, and this iterator has "
            f"{' and '.join(found)}. Build one without that{whole}."
        )


def _shards(epoch: Epoch) -> int:
    """Return the N for which Keras asks this process for only every N-th batch number.

    We ignore the numbers, so that is right only if the iterator is this process's part already.
    """
    spread, plan = keras.distribution.distribution(), epoch.plan
    if not getattr(spread, "auto_shard_dataset", False) or getattr(spread, "num_processes", 1) == 1:
        return 1
    shards: int = spread.num_data_shards
    if (plan.parts, plan.part) != (shards, spread.data_shard_id):
        raise ValueError(
            f"With auto_shard_dataset, Keras takes this process for shard {spread.data_shard_id} "
            f"of {shards}, but the iterator is part {plan.part} of {plan.parts}, so rows would be "
            "lost. Build it with num_parts=distribution.num_data_shards and "
            "part_index=distribution.data_shard_id."
        )
    if plan.tail == "keep" and epoch.order.size % shards:
        raise ValueError(
            f"{plan.tail_argument}='keep' gives the {shards} processes last batches of different "
            f"sizes for {epoch.order.size} rows, and Keras cannot join those. Use 'discard', or a "
            f"multiple of {shards} rows."
        )
    return shards


def _taken_by_keras(array: Any, pad: int = 0) -> Any:
    """Return an array less its filler. A sparse one gets a form that Keras's backend takes."""
    backend = keras.backend.backend()
    if str(getattr(array, "layout", "")).startswith("torch.sparse"):
        array = array.to_dense()
    elif hasattr(array, "nse") and (pad or backend != "jax"):  # JAX's own.
        array = array.todense()
    array = array[: array.shape[0] - pad] if pad else array
    if not scipy.sparse.issparse(array) or backend == "jax":
        return array
    if backend != "tensorflow":
        return array.toarray()  # As Keras does with a matrix that it is given whole.
    entries = array.tocoo()
    places = np.stack([entries.row, entries.col], axis=1)
    return sys.modules["tensorflow"].SparseTensor(places, entries.data, entries.shape)
