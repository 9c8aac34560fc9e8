"""Worker processes: forked where that is safe, and otherwise new interpreters that loky starts.

Each has a connection of its own, and a thread in the parent hands it one task at a time. So a
worker that dies, at whatever moment, shows as the end of its connection, and holds up no other.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import loky
import psutil

from ndbatch.workers import pickling, worker_main
from ndbatch.workers.threads import Call, Died, Stuck, ThreadPool
from ndbatch.workers.worker_main import unshared_files

# A process that is killed is gone within this, unless it waits for a disk that does not answer.
_REAPING_SECONDS = 5.0
_POLL_SECONDS = 0.2
# The parent's ends of all connections. A forked worker closes them, or they would never end.
_CONNECTIONS: weakref.WeakSet[Any] = weakref.WeakSet()


def can_fork() -> bool:
    """Say whether a forked child is safe from the threads of the libraries in use, and ours."""
    if sys.platform != "linux" or "tensorflow" in sys.modules or ThreadPool.has_daemons():
        return False
    if (jax := sys.modules.get("jax")) is None:
        return True
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return not (started is None or started() or jax.distributed.is_initialized())


class ProcessPool:
    """`size` processes, which run `job` as it was when they started.

    They are forked if `locked` is given: the descriptors whose locks they must not share.
    """

    def __init__(
        self,
        job: worker_main.Job,
        size: int,
        locked: list[int] | None,
        reducer: pickling.Reducer,
    ) -> None:
        self._relays = ThreadPool(size, daemon=True, name="ndbatch-relay")
        self._idle = SimpleQueue[_Worker]()
        self._pid, self._size = os.getpid(), size
        self._workers: list[_Worker] = []
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else None
        lasting = threading.current_thread() is threading.main_thread()
        start = worker_main.Start(self._pid, lasting, dtype)
        self._pickle = None if locked is not None else _pickled(job, reducer)
        if locked is not None:
            pickling.note_inherited_classes()
            files = unshared_files(locked, job.files())
            inherited = worker_main.Inherited(job, files, _CONNECTIONS)
            process: Any = multiprocessing.get_context("fork").Process
            self._process = partial(process, target=partial(start, inherited))
            return
        env = {}
        if jax:  # A new JAX would forget the one, and claim the GPU's memory.
            env = {"JAX_ENABLE_X64": str(int(jax.config.jax_enable_x64)), "JAX_PLATFORMS": "cpu"}
        process = loky.backend.get_context("loky").Process
        self._process = partial(process, target=partial(start, None), env=env)

    def start(self, timeout: float | None) -> None:
        """Start the workers, and return once one is ready. If that fails, `close` ends them."""
        # At exit multiprocessing waits for its children, after it has run these.
        self._at_exit = multiprocessing.util.Finalize(self, _end, (self._workers,), exitpriority=99)
        for number in range(self._size):
            with _interrupts_held():
                self._workers.append(worker := _Worker())
                try:
                    worker.start(self._process, number)
                except OSError as failure:
                    words = f"Worker {len(self._workers)} cannot start: {failure.strerror}."
                    raise OSError(failure.errno, f"{words} Lower num_workers.") from None
        ready, job, self._pickle = SimpleQueue[Any](), self._pickle, None
        self._relays.start(self._size)
        self._relays.submit_all(partial(w.greet, job, ready, self._idle) for w in self._workers)
        try:
            error = ready.get(timeout=timeout)
        except Empty:
            raise Stuck from None
        if error is not None:
            raise error

    def submit(self, task: Any) -> Call[Any]:
        """Queue a task for the first worker that is free."""
        return self._relays.submit(partial(_relay, self._idle, task))

    def result(self, call: Call[Any], timeout: float | None) -> Any:
        """Return what the job did for a task, or raise what it raised, `Stuck` or `Died`."""
        frames, trace = self._relays.result(call, timeout)
        value = pickling.load_result(frames)
        if trace is None:
            return value
        try:
            raise pickling.with_notes(*value) from WorkerTraceback(trace)
        finally:
            del value  # Or the error's traceback would hold the error.

    def close(self) -> None:
        """End the workers, without waiting for their tasks. It may be called again."""
        if os.getpid() == self._pid:
            _end(self._workers)
            self._relays.close()
            while self._workers:
                self._workers.pop().close()


def _relay(idle: SimpleQueue[_Worker], task: Any) -> tuple[list[Any], str | None]:
    """Run a task on a free worker. There are as many as there are threads, so one is."""
    worker = idle.get()
    try:
        return worker.run(task)
    finally:
        idle.put(worker)


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


class _Worker:
    """The parent's side of one process. Dropping it closes its descriptors."""

    process: Any = None
    _connection: Any = None
    _mailbox: Any = None

    def start(self, make: Callable[..., Any], number: int) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        _CONNECTIONS.add(self._connection)
        with theirs:
            self._mailbox = worker_main.Mailbox()
            # Out of descriptors, loky would fail with an error that does not say so.
            for spare in [end for _ in range(3) for end in multiprocessing.Pipe()]:
                spare.close()
            self.process = make(args=(number, theirs, self._mailbox.address))
            self.process.start()

    def greet(self, job: bytes | None, ready: SimpleQueue[Any], idle: SimpleQueue[_Worker]) -> None:
        """Wait for the process to be ready. One that has died says so again for each task."""
        try:
            self._ask(job or b"")
            ready.put(None)
        except Died as error:
            ready.put(error.with_traceback(None))
        finally:
            idle.put(self)

    def close(self) -> None:
        for each in filter(None, (self._connection, self._mailbox)):
            each.close()
        self.process = None  # It holds descriptors too, and a traceback may hold this worker.

    def run(self, task: Any) -> tuple[list[Any], str | None]:
        sent, trace = self._ask(pickle.dumps(task))
        return self._mailbox.receive(sent), trace

    def _ask(self, message: bytes) -> Any:
        if hasattr(signal, "pthread_sigmask"):  # A program may let this signal end it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(EOFError, OSError):
            self._connection.send_bytes(message)
            # A process that the worker has started may keep the connection open after it.
            while not (answered := self._connection.poll(_POLL_SECONDS)):
                if self.process.exitcode is not None:
                    break
            if answered:
                return self._connection.recv()
        _reap(self.process)
        code = self.process.exitcode
        names = {-int(each): each.name for each in signal.Signals}
        raise Died(f"{names.get(code, 'EXIT')}({code})")


def _end(workers: list[_Worker]) -> None:
    """Kill the processes with all that they started, whatever state they are in."""
    started = [w.process for w in list(workers) if w.process is not None and w.process.pid]
    for process in started:
        if process.exitcode is None:
            descendants = []
            with suppress(psutil.Error, OSError):  # It may be out of descriptors.
                descendants = psutil.Process(process.pid).children(recursive=True)
            with suppress(OSError):
                os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            for descendant in descendants:
                with suppress(psutil.Error, OSError):
                    descendant.kill()
    for process in started:
        _reap(process)


def _reap(process: Any) -> None:
    """Wait for a process that is ending. `join` would wait for its children too."""
    deadline = time.monotonic() + _REAPING_SECONDS
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(0.001)
    if process.exitcode is not None:
        process.join()  # Now it only takes it off multiprocessing's list.


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Put off Ctrl-C. It would be swallowed in a fork's hooks, or leave a process with no owner."""
    handler, caught = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    # A new interpreter inherits the mask, and so lives to ignore the signal.
    block = getattr(signal, "pthread_sigmask", None)
    before = block and block(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if block:
            block(signal.SIG_SETMASK, before)
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _pickled(job: worker_main.Job, reducer: pickling.Reducer) -> bytes:
    try:
        return pickling.dump_job(job, reducer)
    except Exception as error:
        raise TypeError(
            f"The dataset or the batchify_fn cannot be sent to a worker process ({error}). "
            "Open such things inside __getitem__, or use thread_pool=True."
        ) from error
