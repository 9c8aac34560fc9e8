"""Where a `DataLoader`'s batches come from: samples made on workers, or plain arrays read whole."""

from __future__ import annotations

import copy
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from ndbatch import arguments
from ndbatch.batch import DataBatch
from ndbatch.batchify.stacking import is_tensor
from ndbatch.plan import Epoch
from ndbatch.reading.reader import Reader
from ndbatch.samples.maker import Maker, Task
from ndbatch.samples.stored import StoredSamples
from ndbatch.samples.worker import Worker
from ndbatch.sources import hdf5
from ndbatch.stats import count_read
from ndbatch.workers import Call, Died, Stuck, ThreadPool

if TYPE_CHECKING:
    from ndbatch.workers.processes import ProcessPool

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
