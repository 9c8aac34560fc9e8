"""Worker processes, run by loky: forked where that is safe, and otherwise new interpreters."""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import loky

from ndbatch.workers import pickling, slots
from ndbatch.workers.pools import Pool, wait

_WATCH_SECONDS = 0.2
# In a worker: the function that it runs, or what went wrong in loading that.
_function: Any = None


def can_fork() -> bool:
    """Say whether a forked child is safe from the threads of the libraries in use."""
    if sys.platform != "linux" or "tensorflow" in sys.modules:
        return False
    if (jax := sys.modules.get("jax")) is None:
        return True
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return not (started is None or started() or jax.distributed.is_initialized())


class ProcessPool(Pool):
    """`size` processes, which run `function` as it was when they started."""

    def __init__(
        self, function: Callable[[Any], Any], size: int, fork: bool, reducer: pickling.Reducer
    ) -> None:
        job: Any = function
        if fork:
            pickling.note_inherited_classes()
        else:
            try:
                job = pickling.dump_job(function, reducer)
            except Exception as error:
                raise TypeError(
                    f"The dataset or the batchify_fn cannot be sent to a worker process ({error}). "
                    "Open such things inside __getitem__, or use thread_pool=True."
                ) from error
        context = multiprocessing.get_context("fork") if fork else loky.backend.get_context("loky")
        self._executor = loky.ProcessPoolExecutor(
            size, context=context, initializer=_start, initargs=(job, os.getpid())
        )
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._slots: list[slots.Slot] = []
        self._lent: dict[Future[Any], slots.Slot | None] = {}
        self._abandoned: list[Future[Any]] = []

    def start(self, timeout: float | None) -> None:
        """Start the workers, and return once one is ready."""
        ready = self.submit(None)
        # At exit loky waits for every task, stuck ones too. Later hooks of this kind run earlier.
        threading._register_atexit(_closer(self))  # type: ignore[attr-defined]
        self.result(ready, timeout)

    def submit(self, task: Any) -> Future[Any]:
        for done in [future for future in self._abandoned if future.done()]:
            self._abandoned.remove(done)
            del self._lent[done]
        lent = set(self._lent.values())
        slot = next((slot for slot in self._slots if slot not in lent), None)
        if slot is None and (slot := slots.new_slot()) is not None:
            self._slots.append(slot)
        future: Future[Any] = self._executor.submit(_run, task, slot)
        self._lent[future] = slot
        return future

    def result(self, future: Future[Any], timeout: float | None) -> Any:
        wait(future, timeout)
        sent, trace = future.result()
        value = pickling.load_result(slots.receive(self._lent.pop(future), sent))
        if trace is None:
            return value
        try:
            raise value from WorkerTraceback(trace)
        finally:
            del value  # Or the error's traceback would hold the error.

    def abandon(self, future: Future[Any]) -> None:
        self._abandoned.append(future)  # Its slot is free once its worker has done with it.

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        # The garbage collector can call this on loky's own thread, which cannot wait for itself.
        self._executor.shutdown(threading.get_ident() == self._thread, kill_workers=True)
        while self._slots:
            os.close(self._slots.pop().descriptor)


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


def _closer(pool: ProcessPool) -> Callable[[], None]:
    reference = weakref.ref(pool)

    def close() -> None:
        if (pool := reference()) is not None:
            pool.close()

    return close


def _start(job: Any, parent: int) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Not a handler of its that saves a checkpoint.
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    # loky restarts a worker that has grown, and counts the pages of a memory map as growth.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    if isinstance(job, bytes):
        try:
            job = pickling.load_job(job)
        except Exception as error:
            job = error
    else:
        pickling.adopt_classes()
    _function = job
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its OpenMP threads do not survive a fork.
    gc.freeze()  # A collection would copy every inherited page that holds an object.


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _run(task: Any, slot: slots.Slot | None) -> tuple[list[Any], str | None]:
    try:
        if isinstance(_function, Exception):
            raise _function
        return slots.send(slot, _dumped(None if task is None else _function(task))), None
    except BaseException as error:
        trace = "".join(traceback.format_exception(error))
        return slots.send(slot, _dumped_error(error)), f'\n"""\n{trace}"""'
    finally:
        with suppress(Exception):
            sys.stdout.flush()  # A worker is ended by SIGKILL.


def _dumped(batch: object) -> list[memoryview]:
    try:
        return pickling.dump_result(batch)
    except Exception as error:
        raise TypeError(
            f"A batch cannot be sent back from its worker process ({error}). Make it of arrays "
            "and plain values, or use thread_pool=True."
        ) from error


def _dumped_error(error: BaseException) -> list[memoryview]:
    with suppress(Exception):
        return pickling.dump_result(error)
    # It holds something that cannot be pickled. Its type, its text and its notes can.
    bare = type(error).__new__(type(error))
    bare.args = (str(error),)
    vars(bare).update(__notes__=getattr(error, "__notes__", []))
    return pickling.dump_result(bare)
