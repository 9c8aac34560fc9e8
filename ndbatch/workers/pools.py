"""Workers that run one function on task after task, and last until they are closed."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

# A thread stuck in the user's code must not turn closing into a hang.
_JOIN_SECONDS = 1.0


class Stuck(Exception):
    """No result came in time."""


class Pool(ABC):
    """Threads or processes. It is used by one thread."""

    @abstractmethod
    def submit(self, task: Any) -> Future[Any]:
        """Queue a task."""

    @abstractmethod
    def result(self, future: Future[Any], timeout: float | None) -> Any:
        """Return what the function did for a task, or raise what it raised, or `Stuck`."""

    @abstractmethod
    def abandon(self, future: Future[Any]) -> None:
        """Say that a task's result will not be asked for."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, without waiting for their tasks."""


def wait(future: Future[Any], timeout: float | None) -> None:
    """Return once `future` is done. Ctrl-C inside its own `result` can become a RuntimeError."""
    if not future.done():
        done = SimpleQueue[Any]()
        future.add_done_callback(lambda _: done.put(None))
        try:
            done.get(timeout=timeout)
        except Empty:
            raise Stuck from None


class ThreadPool(Pool):
    """Daemon threads. `ThreadPoolExecutor` would wait at exit for one that is stuck."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self._tasks = SimpleQueue[tuple[Future[Any], Any] | None]()
        self._threads = [
            threading.Thread(
                target=_serve, args=(function, self._tasks), name="ndbatch", daemon=True
            )
            for _ in range(size)
        ]
        for thread in self._threads:
            thread.start()

    @staticmethod
    def any_running() -> bool:
        """Say whether any pool has threads, which may hold the locks of a dataset."""
        return any(thread.daemon and thread.name == "ndbatch" for thread in threading.enumerate())

    def submit(self, task: Any) -> Future[Any]:
        self._tasks.put((future := Future[Any](), task))
        return future

    def result(self, future: Future[Any], timeout: float | None) -> Any:
        wait(future, timeout)
        try:
            return future.result()
        finally:
            del future  # Or an error's traceback would hold the future that holds the error.

    def abandon(self, future: Future[Any]) -> None:
        future.cancel()

    def close(self) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        with suppress(Empty):
            while item := self._tasks.get_nowait():
                item[0].cancel()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector runs on any.
                thread.join(max(0.0, deadline - time.monotonic()))


def _serve(
    function: Callable[[Any], Any], tasks: SimpleQueue[tuple[Future[Any], Any] | None]
) -> None:
    while item := tasks.get():
        if item[0].set_running_or_notify_cancel():
            try:
                item[0].set_result(function(item[1]))
            except BaseException as error:
                item[0].set_exception(error)
        del item  # An idle thread holds no batch.
