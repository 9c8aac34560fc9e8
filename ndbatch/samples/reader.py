"""Where a `DataLoader`'s batches come from, and handing them to the backend."""

from __future__ import annotations

import copy
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ndbatch import arguments
from ndbatch.arrays import Rows, is_number
from ndbatch.backends import NARROWED, Adapter
from ndbatch.batch import DataBatch
from ndbatch.batchify.functions import leaves, map_leaves
from ndbatch.batchify.stacking import is_tensor
from ndbatch.casting import cast_values
from ndbatch.columns import Column
from ndbatch.plan import Epoch, Plan, Selection
from ndbatch.reading.budget import Limits
from ndbatch.reading.explain import repeated_decodes
from ndbatch.reading.reader import Reader, column_reader
from ndbatch.samples.datasets import stored_columns
from ndbatch.samples.worker import Maker, Task, Worker
from ndbatch.sources import hdf5
from ndbatch.sources.memory import from_torch
from ndbatch.stats import count_read
from ndbatch.workers import Call, Died, Stuck, ThreadPool

if TYPE_CHECKING:
    from ndbatch.workers.processes import ProcessPool

# --------------------------------------------------------------------------------------------------
# Where a `DataLoader`'s batches come from: samples made on workers, or plain arrays read whole.

# A new interpreter may take long to import a framework, whatever a batch may take.
_STARTING_SECONDS = 120


@dataclass(frozen=True)
class Workers:
    """The user's arguments for workers."""

    count: int
    threads: bool
    prefetch: int
    timeout: float | None
    persistent: bool
    init: Callable[[int], Any] | None

    def __post_init__(self) -> None:
        if self.init is not None:
            arguments.function("worker_init_fn", self.init, "a function of the worker's number")
            arguments.takes("worker_init_fn", self.init, 1, "fn(worker_id)")
        if self.init is not None and self.threads:
            raise ValueError(
                "worker_init_fn is for processes, and with thread_pool=True the workers share the "
                "program's own dataset and generators. Set those up yourself, and leave it out."
            )


class _Threads:
    """Runs tasks as a `ProcessPool` does, on `size` threads."""

    def __init__(self, maker: Maker, size: int) -> None:
        self._maker, self._size, self._pool = maker, size, ThreadPool(size, daemon=True)
        self.result, self.close = self._pool.result, self._pool.close

    def start(self, timeout: float | None) -> None:
        self._pool.start(self._size)

    def submit(self, task: Task) -> Call[Any]:
        return self._pool.submit(partial(self._maker.counted, task))


class SampleReader:
    """Makes the batches of any epoch. It holds the workers, but no position."""

    def __init__(
        self,
        maker: Maker,
        dataset: Any,
        deliver: Callable[[Any], Any],
        workers: Workers,
        stored: StoredSamples,
    ) -> None:
        self._stored = stored
        self._maker, self._dataset, self._deliver, self._workers = maker, dataset, deliver, workers
        self._pool: _Threads | ProcessPool | None = None
        self._pid = 0

    def feed(self, epoch: Epoch, first: int) -> Generator[list[Any], None, None]:
        """Yield the batches from `first` on, each in a list of its own."""
        tasks = self._stored.tasks(epoch, first)
        if not self._workers.count:
            with closing(tasks):
                for task in tasks:
                    yield [self._deliver(self._maker(task))]
            return
        ahead: deque[Call[Any]] = deque()
        batch, pool = first, None
        try:
            pool = self._started(epoch)  # Before any thread reads ahead, since it may fork.
            for batch in range(first, epoch.batches):  # noqa: B007
                ahead += map(pool.submit, islice(tasks, self._workers.prefetch + 1 - len(ahead)))
                made, counts = pool.result(ahead.popleft(), self._workers.timeout)
                count_read(*counts)
                yield [self._deliver(made)]
                del made
        except (Stuck, Died, KeyboardInterrupt) as error:
            self._end_workers()  # Asking again starts new workers.
            if isinstance(error, KeyboardInterrupt):
                raise
            raise self._failure(error, Task.of(epoch, batch), batch) from None
        finally:
            for call in ahead:
                call.cancel()
            tasks.close()
            # Threads see the dataset as it is, and so may stay.
            if pool is self._pool and not (self._workers.persistent or self._workers.threads):
                self._end_workers()

    def one(self, epoch: Epoch, batch: int) -> Any:
        """Make one batch by itself, on this thread."""
        return self._deliver(self._maker(Task.of(epoch, batch)))

    def close(self) -> None:
        """End the workers, and drop the rows that were kept."""
        self._end_workers()
        self._stored.close()

    def _end_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
            self._end.detach()

    def __getstate__(self) -> dict[str, Any]:
        stored = copy.copy(self._stored)
        return vars(SampleReader(self._maker, self._dataset, self._deliver, self._workers, stored))

    def _started(self, epoch: Epoch) -> _Threads | ProcessPool:
        if self._pool is not None and self._pid == os.getpid():  # A fork has no workers.
            return self._pool
        workers = self._workers
        pool: _Threads | ProcessPool
        if workers.threads:
            pool = _Threads(self._maker, workers.count)
        else:
            from ndbatch.workers.processes import ProcessPool, can_fork  # loky is slow to import.

            plan, locked = epoch.plan, hdf5.ready_for_fork() if can_fork() else None
            job = Worker(
                self._maker,
                self._dataset,
                workers.init,
                workers.count,
                plan.seed,
                epoch.number,
                plan.part,
            )
            pool = ProcessPool(job, workers.count, locked, self._reduced)
        # It is ours to close before it has a worker, and counts as started once it has them all.
        self._pid, self._end, self._pool = 0, weakref.finalize(self, pool.close), pool
        try:
            pool.start(workers.timeout and max(workers.timeout, _STARTING_SECONDS))
        except BaseException:
            self._end_workers()
            raise
        self._pid = os.getpid()
        return pool

    def _reduced(self, value: Any) -> Any:
        """Return how a new interpreter gets an object that needs care, or NotImplemented."""
        if self._workers.persistent and is_tensor(value) and value.is_cpu and value.is_shared():
            raise TypeError(
                "it holds a tensor in shared memory, whose later values a new interpreter would "
                "not see; leave out persistent_workers"
            )
        return hdf5.reduce(value)

    def _failure(self, error: BaseException, task: Task, batch: int) -> Exception:
        where = f"batch {batch} of epoch {task.epoch}, whose first indices are {task.indices[:8]}"
        if isinstance(error, Stuck):
            return TimeoutError(
                f"The workers did not deliver {where}, within timeout={self._workers.timeout} "
                "seconds. Raise timeout, or use num_workers=0 to see where the dataset waits."
            )
        return RuntimeError(
            f"A worker process died before {where}, was delivered. Its exit code is {error}. "
            "SIGKILL often means that memory ran out: lower num_workers or prefetch. For a crash, "
            "use num_workers=0 to see where."
        )


class ArrayReader:
    """The batches of an `ArrayDataset` of numbers, read as `NDArrayIter` reads them."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._single = reader, len(reader.pipeline.fields) == 1

    def __copy__(self) -> ArrayReader:
        twin = object.__new__(ArrayReader)
        twin._reader, twin._single = copy.copy(self._reader), self._single
        return twin

    def feed(self, epoch: Epoch, first: int) -> Generator[list[Any], None, None]:
        """Yield the batches from `first` on, a block at a time."""
        with closing(self._reader.feed(epoch, first)) as blocks:
            yield from map(self._unpacked, blocks)

    def one(self, epoch: Epoch, batch: int) -> Any:
        """Read one batch by itself."""
        return self._unpacked([self._reader.one(epoch, batch)])[0]

    def close(self) -> None:
        """Close the files that the sources opened."""
        self._reader.close()

    def _unpacked(self, batches: list[DataBatch]) -> list[Any]:
        return [batch.data[0] if self._single else tuple(batch.data) for batch in batches]


# --------------------------------------------------------------------------------------------------
# A loader's samples that are made from compressed rows.
#
# A worker would decode a chunk for each sample. So the loader reads those rows itself, through the
# store as `NDArrayIter` does, and each task takes its own along. It does the same with a writable
# file if worker processes persist, since their libhdf5 would go on with what it has cached of that.


class StoredSamples:
    """Makes the tasks for a dataset. It keeps what its reader does, from one epoch to the next."""

    def __init__(self, dataset: Any, limits: Limits, workers_persist: bool) -> None:
        self._dataset, self._limits, self._workers_persist = dataset, limits, workers_persist
        self._reader: Any = None
        self._shuffled: bool | str = False

    def __reduce__(self) -> Any:
        return StoredSamples, (self._dataset, self._limits, self._workers_persist)

    def tasks(self, epoch: Epoch, first: int) -> Generator[Task, None, None]:
        """Yield the tasks from the batch `first` on."""
        with closing(self._rows(epoch, first)) as rows:
            for batch in range(first, epoch.batches):
                task = Task.of(epoch, batch)
                # After a failed read the workers read for themselves, and name the sample at fault.
                with suppress(Exception):
                    task = replace(task, rows=next(rows))
                yield task

    def close(self) -> None:
        """Drop the rows that were kept. The dataset's files stay open."""
        self._reader = None

    def _rows(self, epoch: Epoch, first: int) -> Generator[dict[int, Any], None, None]:
        """Yield each batch's rows of the stored columns, if there are any."""
        views, subsets = stored_columns(self._dataset, changing=self._workers_persist)
        if not views:
            return
        plan, groups, batches = epoch.plan, epoch.order.listed_batches, range(first, epoch.batches)
        counts = (len(groups[n]) if groups else len(_stretch(epoch, n)) for n in batches)
        if subsets or plan.sampled is not None:
            # Then the epoch's rows are listed. They may be any of the views' in the next one.
            own = (
                np.concatenate(groups[first:])
                if groups
                else epoch.rows(epoch.start_of(first), epoch.end)
            )
            for indices in subsets:
                own = np.asarray(indices)[own]
            count = next(iter(views.values())).spec.shape[0]
            own, size = _checked(own, count), len(groups[first]) if groups else plan.batch_size
            epoch, first = Plan(Selection(own), size, "keep", False, 0).epoch(0), 0
            scattered = plan.random or not epoch.plan.in_order
            plan = Plan(Selection(range(count)), size, "keep", scattered, 0)
        # A sampler may give its first epoch in order, and shuffle the later ones.
        if self._reader is None or (plan.shuffle and not self._shuffled):
            self._reader = reader = column_reader([*views.values()], plan, self._limits)
            self._shuffled = plan.shuffle
            if words := repeated_decodes(reader.pipeline.fields, plan, reader.budget):
                warnings.warn(words, stacklevel=1)
        with closing(self._reader.feed(epoch, first)) as blocks:
            for columns in _recut((own for block in blocks for own in block), counts):
                yield {place: own.samples() for place, own in zip(views, columns, strict=True)}


def _stretch(epoch: Epoch, batch: int) -> range:
    return range(epoch.start_of(batch), epoch.start_of(batch + 1))


def _checked(rows: Rows, count: int) -> Rows:
    """Return a subset's indices as rows. Any that are none are left to the dataset to refuse."""
    if rows.dtype.kind not in "iu" or rows.min() < -count or rows.max() >= count:
        raise IndexError("These are not all row numbers.")
    return rows.astype(np.int64) % count


def _recut(blocks: Iterator[list[Column]], counts: Iterator[int]) -> Iterator[list[Column]]:
    """Yield the rows of `blocks` again, in runs of these `counts`."""
    waiting: list[list[Column]] = []
    for count in counts:
        while (have := sum(columns[0].count() for columns in waiting)) < count:
            waiting.append(next(blocks))
        whole = [
            own[0] if len(own) == 1 else own[0].concat(own) for own in zip(*waiting, strict=True)
        ]
        waiting = (
            [[column.take(np.arange(count, have)) for column in whole]] if have > count else []
        )
        yield [column.take(np.arange(count)) for column in whole] if waiting else whole


# --------------------------------------------------------------------------------------------------
# Handing a batch of any structure to the backend.

_TITLE = "An array of the batch"


@dataclass
class Delivery:
    """Makes a batch's arrays of numbers the backend's. Anything else is left alone."""

    adapter: Adapter
    #: Whether the default made the batch. A user's function that makes torch tensors means them,
    #: so under the numpy backend its batches pass as they are.
    stacked: bool
    #: Whether the user named no device, and has not been told that tensors leave theirs.
    warns: bool

    def __call__(self, batch: Any) -> Any:
        adapter, backend = self.adapter, self.adapter.name
        if backend == "numpy" and not self.stacked:
            return batch
        arrays = list(filter(_is_array, leaves(batch)))
        if backend == "numpy" and not any(map(is_tensor, arrays)):
            return batch
        for array in arrays:
            self.warn_if_moved(array)
        fitted = [a if backend == "torch" and is_tensor(a) else _fit(adapter, a) for a in arrays]
        converted = iter(adapter.convert(fitted))
        batch = map_leaves(lambda leaf: next(converted) if _is_array(leaf) else leaf, batch)
        if adapter.pins:
            return map_leaves(_self_pinned, batch, whole=_pins_itself)
        return batch

    def warn_if_moved(self, array: Any) -> None:
        """Warn, once, if `array` is a tensor that is about to be moved to the CPU."""
        if self.warns and is_tensor(array) and not array.is_cpu and self.adapter.name != "jax":
            self.warns = False
            backend = "" if self.adapter.name == "torch" else "backend='torch' and "
            warnings.warn(
                f"The dataset's tensors are on {array.device}, and their batches are moved to the "
                f"CPU. To have them there, pass {backend}device='{array.device}'.",
                stacklevel=2,
            )


def _pins_itself(value: Any) -> bool:
    return hasattr(type(value), "pin_memory") and not is_tensor(value)


def _self_pinned(value: Any) -> Any:
    return value.pin_memory() if _pins_itself(value) else value


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return is_number(leaf.dtype)
    return not isinstance(leaf, str) and (is_tensor(leaf) or scipy.sparse.issparse(leaf))


def _fit(adapter: Adapter, array: Any) -> Any:
    if is_tensor(array):
        array = from_torch(_TITLE, array)
    if not isinstance(array, np.ndarray):
        array = array.tocsr(copy=True)
        array.sum_duplicates()
    return cast_values(_TITLE, array, adapter.dtype(_TITLE, array.dtype), NARROWED)
