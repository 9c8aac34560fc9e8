"""`DataLoader`: arguments in, batches out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any, Generic, Literal, NoReturn

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Rows, native
from ndbatch.backends import Adapter, Backend, open_adapter
from ndbatch.batchify.functions import Stack, checked
from ndbatch.foreign import is_from
from ndbatch.grouping import epoch_size_of, groups_of
from ndbatch.inputs import open_fields, reopened
from ndbatch.loader import Loader
from ndbatch.mistakes import LOADER_KEYWORDS, refuse_keywords
from ndbatch.plan import Plan, Sampled, Selection, file_orders, weigh
from ndbatch.reading.budget import BUFFER_BYTES, Limits
from ndbatch.reading.explain import repeated_decodes
from ndbatch.reading.reader import ReaderArguments
from ndbatch.samples.datasets import (
    Sample,
    by_row,
    first_input,
    joined_paths,
    plain_arrays,
    reads_batches,
    takes_keys,
)
from ndbatch.samples.reader import ArrayReader, Delivery, SampleReader, StoredSamples, Workers
from ndbatch.samples.worker import Maker
from ndbatch.sources import Hints
from ndbatch.sources.behind import Watch
from ndbatch.storage.scratch import Scratch
from ndbatch.stream import Batches
from ndbatch.text import a_type

_TAILS = ("keep", "discard", "rollover", "roll_over")
_MOST_INPUTS = 4
_is_group = is_from({"h5py"}, {"Group"})


class DataLoader(Loader[Any], Generic[Sample]):
    """Mini-batches from a dataset that gives one sample at a time. Each `for` is one epoch.

    >>> samples = [{"x": n, "name": name} for n, name in enumerate("abc")]
    >>> list(DataLoader(samples, batch_size=2))
    [{'x': array([0, 1]), 'name': ['a', 'b']}, {'x': array([2]), 'name': ['c']}]

    Args:
        dataset: Anything with `__len__`, and `__getitem__` or `__getitems__`. A table is read by
            row.
        batch_size: The samples in a batch, for each part.
        shuffle: Whether every epoch has a new uniform order.
        sampler: Gives an epoch's indices or keys, in place of `shuffle`. It needs a `__len__`.
        last_batch: What becomes of samples that do not fill a batch: "keep" (the default) gives a
            short batch, "discard" drops them, and "rollover" carries them into the next epoch.
        batch_sampler: Gives each batch's indices, in place of the four arguments above.
        batchify_fn: From a list of samples to a batch. The default is `batchify.Stack()`.
        num_workers: Processes that make batches ahead. With 0, the loop's own thread does.
        pin_memory: Whether torch tensors on the CPU are pinned, where there is an accelerator.
        prefetch: The batches made ahead. The default is twice `num_workers`.
        thread_pool: Whether the workers are threads.
        timeout: The seconds to wait for a worker's batch, or `None` for no limit.
        seed: Fixes the order and the transforms' generators. `None` draws one from numpy's
            global generator.
        backend: "numpy", "torch" or "jax".
        device: A torch device, or a JAX device or `NamedSharding`.
        epoch_size: As for `NDArrayIter`.
        groups: The same. The first input is the dataset, or an `ArrayDataset`'s first.
        weights: One number for each of the `groups`, or else for each sample. Each epoch then draws
            samples by weight, with replacement.
        num_parts: How many processes share each epoch, or "auto" to ask torch or JAX. `None` is 1,
            and refuses to loop in a group of several.
        part_index: Which of them this is, from 0.
        drop_last: torch's way to say `last_batch="discard"`.
        collate_fn: torch's name for `batchify_fn`.
        persistent_workers: Whether worker processes last from one epoch to the next. They then
            keep the dataset as it was when they started.
        worker_init_fn: What each worker process calls with its number, when it starts.
        scratch: As for `NDArrayIter`, for the compressed sources of an `ArrayDataset`.
        scratch_bytes: The same.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: Literal["keep", "discard", "rollover"] | str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        *,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float | None = 120,
        seed: int | None = None,
        backend: Backend = "numpy",
        device: Any = None,
        epoch_size: int | None = None,
        groups: Any = None,
        weights: Any = None,
        num_parts: int | Literal["auto"] | str | None = None,
        part_index: int = 0,
        drop_last: bool | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        persistent_workers: bool = False,
        worker_init_fn: Callable[[int], Any] | None = None,
        scratch: str | os.PathLike[str] | Literal[False] | None = None,
        scratch_bytes: int | None = None,
        **unknown: NoReturn,
    ) -> None:
        refuse_keywords(DataLoader, unknown, LOADER_KEYWORDS)
        tail = tail_of(last_batch, drop_last)
        self._batchify_argument, batchify_fn = batchify_of(batchify_fn, collate_fn)
        self._dataset, self._samplers = dataset, (sampler, batch_sampler)
        self._samples = by_row(dataset, sampler is not None or batch_sampler is not None)
        by_sample = weights if groups is None else None
        plan = _plan(self._samples, batch_size, shuffle, sampler, tail, batch_sampler, by_sample)
        own_order = {plan.sampled.argument: True} if plan.sampled is not None else {}
        plan = replace(plan, epoch_size=epoch_size_of(epoch_size, groups, plan.shuffle, own_order))
        if groups is not None:
            first, every = first_input(self._samples), plan.selection
            plan = replace(plan, groups=groups_of(groups, weights, first, every, len(every)))
        count = arguments.integer("num_workers", num_workers, 0)
        self._workers = Workers(
            count,
            arguments.flag("thread_pool", thread_pool),
            2 * count if prefetch is None else arguments.integer("prefetch", prefetch, 0),
            arguments.seconds("timeout", timeout),
            arguments.flag("persistent_workers", persistent_workers),
            worker_init_fn,
        )
        self._limits = Limits(None, BUFFER_BYTES, Scratch.of(scratch, scratch_bytes))
        self._batchify = (
            None if batchify_fn is None else checked(self._batchify_argument, batchify_fn)
        )
        adapter = open_adapter(backend, device, arguments.flag("pin_memory", pin_memory))
        stacked = batchify_fn is None and batch_sampler is None and worker_init_fn is None
        self._arrays = plain_arrays(self._samples) if stacked else None
        self._delivery = Delivery(adapter, batchify_fn is None, device is None)
        for array in self._arrays or ():
            self._delivery.warn_if_moved(array)
        # Any other dataset may use random numbers.
        drawn = arguments.seed(seed, needed=plan.random or self._arrays is None)
        files = file_orders(joined_paths(self._samples))
        super().__init__(
            replace(plan, seed=drawn, files=files), seed is not None, adapter, num_parts, part_index
        )

    @property
    def dataset(self) -> Any:
        """The dataset."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The samples in a batch of this part, or `None` with a `batch_sampler`."""
        return self._whole.batch_size if self._samplers[1] is None else None

    @property
    def num_workers(self) -> int:
        """The number of workers."""
        return self._workers.count

    @property
    def sampler(self) -> Any:
        """Your `sampler`, or else an object with `set_epoch`."""
        return super().sampler if self._samplers[0] is None else self._samplers[0]

    @property
    def batch_sampler(self) -> Any:
        """Your `batch_sampler`, or `None`."""
        return super().batch_sampler if self._samplers[1] is None else self._samplers[1]

    @property
    def num_data(self) -> int:
        """The number of samples in the current epoch, for all parts together."""
        return super().num_data if self._samplers[1] is None else len(self.idx)

    @property
    def idx(self) -> Rows:
        """This part's indices for the current epoch, in delivery order."""
        if self._samplers[1] is None:
            return super().idx
        return np.concatenate(self._stream.current.epoch.order.listed_batches)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, and tell your sampler if it has a `set_epoch` too."""
        epoch = arguments.integer("epoch", epoch, 0)
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        super().set_epoch(epoch)

    def __repr__(self) -> str:
        plan = self._whole
        return self._repr(
            f"{type(self._dataset).__name__} of {len(plan.selection)}, "
            f"batch_size={self.batch_size}, shuffle={plan.shuffle}, last_batch={plan.tail!r}, "
            f"num_workers={self.num_workers}, backend={self._adapter.name!r}"
        )

    def _deliver_by(self, adapter: Adapter) -> None:
        super()._deliver_by(adapter)
        self._delivery = replace(self._delivery, adapter=adapter)

    def _open(self, plan: Plan) -> tuple[Plan, Batches[Any]]:
        adapter = self._adapter
        if self._arrays is not None:
            inputs = {f"source {place}": array for place, array in enumerate(self._arrays)}
            fields = open_fields({"data": inputs}, "N", adapter)
            fields = [replace(field, dtype=native(field.dtype)) for field in fields]
            hints = Hints.over([leaf.source for f in fields for leaf in f.view.leaves], "")
            threads = self.num_workers if hints.threads and not hints.thread_bound else 0
            reading = ReaderArguments(
                fields, "N", None, adapter, replace(self._limits, num_workers=threads), reopened
            )
            plan, reader = reading.open(plan)
            if words := repeated_decodes(fields, plan, reader.budget):
                remedy = 'Or use NDArrayIter, which has buffer_bytes and shuffle="chunks".'
                warnings.warn(f"{words} {remedy}", stacklevel=5)
            return plan, ArrayReader(reader)
        adapter.accept_parts(plan.parts, plan.part, self.batch_size, plan.tail == "keep")
        if self._samplers[1] is None:
            self._check(plan.epoch(0))
        batchify, watch = self._batchify or Stack(), Watch(self._samples)
        maker = Maker(self._samples, batchify, self._batchify_argument, watch)
        workers = self._workers
        limits = replace(self._limits, num_workers=None if workers.count else 0)
        persist = workers.persistent and workers.count > 0 and not workers.threads
        stored = StoredSamples(self._samples, limits, persist)
        return plan, SampleReader(maker, self._dataset, self._delivery, workers, stored)


def _plan(
    dataset: Any,
    batch_size: Any,
    shuffle: Any,
    sampler: Any,
    given_tail: tuple[str, Any],
    batch_sampler: Any,
    weights: Any,
) -> Plan:
    tail_argument, last_batch = given_tail
    readable = hasattr(dataset, "__getitem__") or reads_batches(dataset)
    indexed = isinstance(dataset, Sized) and readable
    own_order = sampler is not None or batch_sampler is not None
    by_name = isinstance(dataset, dict) and 0 not in dataset and not own_order
    by_name |= _is_group(dataset) and not own_order
    if isinstance(dataset, Loader):
        raise TypeError(
            f"dataset is {a_type(dataset)}, which gives batches already. Loop over it as it is, or "
            "for one of torch's trainers pass it to ndbatch.torch.DataLoader."
        )
    if not indexed or by_name or isinstance(dataset, str | bytes):
        raise TypeError(
            f"dataset is {a_type(dataset)}. Pass an object with __len__ and __getitem__, "
            "such as a list of samples, ArrayDataset(x, y) or ArrayDataset(open_array(path, key))."
        )
    if not (size := len(dataset)):
        raise ValueError("dataset is empty. Pass one with at least one sample.")
    if _are_inputs(dataset):
        raise TypeError(
            f"dataset is a tuple of {size} arrays of one length, which would be {size} samples. "
            "For their rows, pass ArrayDataset(*arrays). If they are the samples, pass a list."
        )
    if getattr(batch_size, "shape", ()):
        raise TypeError(
            "batch_size is an array. For labels, pass ArrayDataset(x, y) as the dataset."
        )
    if isinstance(last_batch, str) and last_batch == "pad":
        raise ValueError("last_batch='pad' is unknown here: only NDArrayIter pads. Use 'keep'.")
    shuffle = arguments.flag("shuffle", shuffle)
    ordering = {"shuffle=True": shuffle, "weights": weights is not None}
    keyed = takes_keys(dataset)
    sampled = None if sampler is None else Sampled("sampler", sampler, size, keyed)
    if batch_sampler is not None:
        others = {"batch_size": batch_size, "sampler": sampler, tail_argument: last_batch}
        ordering |= {name: value is not None for name, value in others.items()}
        sampled, batch_size = Sampled("batch_sampler", batch_sampler, size, keyed), 1
    if sampled is not None:
        for name, given in ordering.items():
            arguments.exclusive({sampled.argument: True, name: given})
    if batch_size is None:
        raise TypeError("batch_size is missing. Pass batch_size=, or a batch_sampler.")
    tail = arguments.choice("last_batch", "keep" if last_batch is None else last_batch, _TAILS)
    return Plan(
        Selection(range(size)),
        arguments.integer("batch_size", batch_size, 1),
        tail.replace("rollover", "roll_over"),
        shuffle,
        seed=0,
        weights=None if weights is None else weigh(weights, size),
        sampled=sampled,
        tail_argument=tail_argument,
    )


def _are_inputs(dataset: Any) -> bool:
    """Say whether a dataset is such as `(x, y)`: a few arrays, longer than they are many."""
    if not isinstance(dataset, tuple) or not 1 < len(dataset) <= _MOST_INPUTS:
        return False
    shapes = [(len(x),) if isinstance(x, list) else getattr(x, "shape", ()) for x in dataset]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    arrays = any(hasattr(each, "shape") for each in dataset)
    return arrays and len(lengths) == 1 and lengths.pop() > len(dataset)


# --------------------------------------------------------------------------------------------------
# Two keywords of torch's `DataLoader` are ours under other names.


def tail_of(last_batch: Any, drop_last: Any) -> tuple[str, Any]:
    """Return the argument that chooses the tail, and the tail or None."""
    arguments.exclusive({"last_batch": last_batch is not None, "drop_last": drop_last is not None})
    if drop_last is not None and arguments.flag("drop_last", drop_last):
        return "drop_last", "discard"
    return "last_batch", last_batch


def batchify_of(batchify_fn: Any, collate_fn: Any) -> tuple[str, Any]:
    """Return the argument that makes a batch of samples, and its function or None."""
    given = {"batchify_fn": batchify_fn is not None, "collate_fn": collate_fn is not None}
    arguments.exclusive(given)
    return ("batchify_fn", batchify_fn) if collate_fn is None else ("collate_fn", collate_fn)
