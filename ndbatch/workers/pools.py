"""Workers that run one function on task after task, and last until they are closed.

Ctrl-C can land between any two calls on the loop's thread. So, as in `threads`, that thread uses
only what is written in C, and no `Future`.
"""

from __future__ import annotations

import _thread
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

# A thread stuck in the user's code must not turn closing into a hang.
_JOIN_SECONDS = 1.0


class Stuck(Exception):
    """No result came in time."""


class Died(Exception):
    """A worker process has ended. The message says how."""


class Ticket:
    """A task that has been queued. Its one outcome is a value and an error, or `None` for that."""

    __slots__ = ("abandoned", "outcome", "task")

    def __init__(self, task: Any) -> None:
        self.task, self.abandoned = task, False
        self.outcome = SimpleQueue[tuple[Any, BaseException | None]]()


class _Line:
    """What a pool shares with its threads, which must not keep the pool itself alive."""

    def __init__(self, pool: Pool) -> None:
        #: Tickets, and then anything else to say that the pool has ended.
        self.tickets = SimpleQueue[Any]()
        self.threads: list[threading.Thread] = []
        self.closed = False
        #: How many tasks were abandoned while they ran, and have ended since.
        self.wasted = 0
        # So even a pool whose closing is interrupted ends its threads, once it is dropped.
        self._pool = weakref.ref(pool, self.tickets.put)

    def hire(
        self, servers: Sequence[Callable[[], None]], name: str, done: SimpleQueue[Any]
    ) -> None:
        error = None
        try:
            for serve in servers:
                thread = threading.Thread(target=serve, name=name, daemon=True)
                thread.start()
                self.threads.append(thread)
        except RuntimeError as failure:  # The system has no more threads to give.
            error = failure
        finally:
            done.put(error)

    def serve(self, function: Callable[[Any], Any]) -> None:
        while isinstance(ticket := self.tickets.get(), Ticket):
            if self.closed:
                ticket.outcome.put((None, CancelledError()))
            elif not ticket.abandoned:
                ticket.outcome.put(_outcome(function, ticket.task))
                self.wasted += ticket.abandoned
            del ticket  # An idle thread holds no batch.
        self.tickets.put(None)  # For the next thread.


def _outcome(function: Callable[[Any], Any], task: Any) -> tuple[Any, BaseException | None]:
    try:
        return function(task), None
    except BaseException as error:
        return None, error


class Pool(ABC):
    """Daemon threads that take tasks in turn. It is used by one thread."""

    def __init__(self) -> None:
        self._line = _Line(self)

    @abstractmethod
    def start(self, timeout: float | None) -> None:
        """Start the workers, and return once one is ready. If that fails, `close` ends them."""

    def submit(self, task: Any) -> Ticket:
        """Queue a task. Set the ticket's `abandoned` if its result will not be asked for."""
        if self._line.closed:
            raise CancelledError
        self._line.tickets.put(ticket := Ticket(task))
        return ticket

    def result(self, ticket: Ticket, timeout: float | None) -> Any:
        """Return what the function did for a task, or raise what it raised, or `Stuck`."""
        while True:
            wasted = self._line.wasted
            with suppress(Empty):
                value, error = ticket.outcome.get(timeout=timeout)
                break
            if wasted == self._line.wasted:  # Otherwise the time went on abandoned tasks.
                raise Stuck
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # Or the error's traceback would hold the error.

    def close(self) -> None:
        """End the workers, without waiting for their tasks. It may be called again."""
        line, deadline = self._line, time.monotonic() + _JOIN_SECONDS
        line.closed = True
        try:
            with suppress(Empty):
                while isinstance(ticket := line.tickets.get_nowait(), Ticket):
                    ticket.outcome.put((None, CancelledError()))
        finally:
            line.tickets.put(None)
        for thread in list(line.threads):
            if thread is not threading.current_thread():  # The garbage collector runs on any.
                thread.join(max(0.0, deadline - time.monotonic()))

    def _hire(self, servers: Sequence[Callable[[], None]], name: str) -> None:
        """Start a thread for each server. `Thread.start` waits in Python, so another calls it."""
        _thread.start_new_thread(self._line.hire, (servers, name, done := SimpleQueue[Any]()))
        if (error := done.get()) is not None:
            raise RuntimeError(f"The workers cannot start ({error}). Lower num_workers.")


class ThreadPool(Pool):
    """`size` threads. `ThreadPoolExecutor` would wait at exit for one that is stuck."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        super().__init__()
        self._servers = [partial(self._line.serve, function)] * size

    @staticmethod
    def any_running() -> bool:
        """Say whether any pool has threads, which may hold the locks of a dataset."""
        return any(thread.daemon and thread.name == "ndbatch" for thread in threading.enumerate())

    def start(self, timeout: float | None) -> None:
        self._hire(self._servers, "ndbatch")
