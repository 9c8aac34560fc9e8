"""The one pool of threads. It reads ahead, runs a loader's samples, and relays to processes.

`ThreadPoolExecutor` would not do. It has no priorities, its waiter cannot run a call that no thread
has begun, and at exit it runs all that is queued and waits for a thread that is stuck.

Ctrl-C can land between any two calls on the loop's thread, and can leave any lock taken for good.
So there is no lock here, only single operations on lists, deques and `SimpleQueue`. The loop's
thread also never calls `Thread.start`, which waits on a lock.
"""

from __future__ import annotations

import _thread
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ndbatch.stats import COUNTERS
from ndbatch.storage.bytes import UNWANTED

T = TypeVar("T")

# An idle thread ends after this long, so that none outlives a loop that just stops asking.
_IDLE_SECONDS = 0.25
# A thread stuck in the user's code must not turn a `break` or Ctrl-C into a hang. The interpreter
# does not wait for daemons, so those are given less time.
_JOIN_SECONDS, _DAEMON_JOIN_SECONDS = 5.0, 1.0


class Stuck(Exception):
    """No result came in time."""


class Died(Exception):
    """A worker process has ended. The message says how."""


class Call(Generic[T]):
    """A function that is run once, by the first thread that claims it."""

    __slots__ = ("cancelled", "counters", "finished", "outcome", "unclaimed")

    def __init__(self, function: Callable[[], T]) -> None:
        self.unclaimed, self.counters, self.cancelled = [function], COUNTERS.get(), False
        #: Empty until it has ended. Then it holds its value and its error, or `None` for that.
        self.outcome: list[Any] = []
        self.finished: SimpleQueue[None] = SimpleQueue()

    @property
    def done(self) -> bool:
        """Whether it has returned or raised."""
        return bool(self.outcome)

    def cancel(self) -> None:
        """Say that its result will not be asked for."""
        self.cancelled = True
        self.unclaimed.clear()


class ThreadPool:
    """Up to `size` threads, which start when there is work. One thread at a time waits for it.

    They end when they are idle, and a waiter runs its call itself if there is none. With `daemon`
    they last until `close`, and only they run calls, so that a wait can time out.
    """

    def __init__(self, size: int, *, daemon: bool = False, name: str = "ndbatch") -> None:
        self._size, self._pid = size, os.getpid()
        self._state = _PoolState(self, size, daemon, name)

    @staticmethod
    def has_daemons() -> bool:
        """Say whether any pool has lasting threads, which may hold the locks of a dataset."""
        return any(thread.daemon and thread.name == "ndbatch" for thread in threading.enumerate())

    @property
    def closed(self) -> bool:
        """Whether it has been closed, so that a long call may as well end."""
        return self._state.closed

    def start(self, count: int) -> None:
        """Start up to `count` more threads, or raise RuntimeError if the system has no more."""
        _thread.start_new_thread(self._state.start_threads, (count, done := SimpleQueue[Any]()))
        if (error := done.get()) is not None:
            raise RuntimeError(f"The workers cannot start ({error}). Lower num_workers.")

    def submit(self, function: Callable[[], T], *, urgent: bool = False) -> Call[T]:
        """Queue a function. Urgent ones go before all others."""
        return self.submit_all([function], urgent=urgent)[0]

    def submit_all(
        self, functions: Iterable[Callable[[], T]], *, urgent: bool = False
    ) -> list[Call[T]]:
        """Queue functions, which start in this order."""
        calls, state = list(map(Call, functions)), self._state
        if self._size and calls and not state.closed:
            (state.urgent if urgent else state.ordinary).extend(calls)
            for _ in range(min(len(calls), self._size - state.wakeup.qsize())):
                state.wakeup.put(None)
            if state.vacancies:
                with suppress(RuntimeError):
                    self.start(len(calls))
        return calls

    def run_here(self, call: Call[Any]) -> None:
        """Run a call on this thread, unless another has begun it. `result` has its error."""
        self._state.run(call)

    def result(self, call: Call[T], timeout: float | None = None) -> T:
        """Hand over what a call returned, once, or raise what it raised.

        Raise `Stuck` after `timeout` seconds, not counting any that went on cancelled calls.
        """
        state, since, wasted = self._state, time.monotonic(), self._state.wasted
        while not call.outcome:
            if state.closed:
                raise CancelledError
            if not state.daemon and len(state.vacancies) == self._size:
                state.run(call)
            with suppress(Empty):
                call.finished.get(timeout=min(timeout or _IDLE_SECONDS, _IDLE_SECONDS))
            if wasted != state.wasted:
                since, wasted = time.monotonic(), state.wasted
            if timeout is not None and not call.outcome and time.monotonic() - since >= timeout:
                raise Stuck
        (value, error), call.outcome[0] = call.outcome, None
        if error is None:
            return value  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # Or the error's traceback would hold the error.

    def close(self) -> None:
        """Drop the calls not yet begun, and wait for the threads to end. It may be called again."""
        if os.getpid() != self._pid:
            return  # After a fork the threads are gone.
        state = self._state
        state.stop()
        deadline = time.monotonic() + (_DAEMON_JOIN_SECONDS if state.daemon else _JOIN_SECONDS)
        threads = list(state.threads)
        if threading.current_thread() not in threads:  # The garbage collector runs on any.
            for thread in threads:
                while thread in state.threads and (left := deadline - time.monotonic()) > 0:
                    with suppress(RuntimeError):  # Its start was interrupted, and is not yet over.
                        thread.join(left)
                        break
                    time.sleep(0.001)
        while state.failures:
            state.failures.pop()[1] = CancelledError()


class _PoolState:
    """What a pool shares with its threads, which must not keep the pool itself alive."""

    def __init__(self, pool: ThreadPool, size: int, daemon: bool, name: str) -> None:
        self.daemon, self._name, self.closed = daemon, name, False
        self.urgent: deque[Call[Any]] = deque()
        self.ordinary: deque[Call[Any]] = deque()
        self.wakeup: SimpleQueue[Any] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self._ended: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        #: An item for each thread that may still be started.
        self.vacancies = [None] * size
        #: How many calls were cancelled while they ran, and have ended since.
        self.wasted = 0
        #: The outcomes that hold an error, for `close` to drop. Through its traceback, one that
        #: stayed would keep the inputs and their files alive until the next garbage collection.
        self.failures: deque[list[Any]] = deque()
        # So even a pool whose closing is interrupted ends its threads, once it is dropped.
        self._pool = weakref.ref(pool, self.wakeup.put)

    def stop(self) -> None:
        self.closed = True
        self.wakeup.put(None)
        self.urgent.clear()
        self.ordinary.clear()

    def start_threads(self, count: int, done: SimpleQueue[Any]) -> None:
        error = None
        try:
            for thread in list(self.threads):
                if thread in self._ended and not thread.is_alive():
                    with suppress(ValueError):
                        self.threads.remove(thread)
            for _ in range(count):
                self._start_one()
        except IndexError:  # There is no vacancy left.
            pass
        except RuntimeError as failure:
            error = str(failure)
        finally:
            done.put(error)

    def _start_one(self) -> None:
        self.vacancies.pop()
        # It is listed before `closed` is read, so either it never starts or `close` waits for it.
        thread = threading.Thread(target=self._serve, name=self._name, daemon=self.daemon)
        self.threads.append(thread)
        try:
            if not self.closed:
                thread.start()
        finally:
            if thread.ident is None:
                self.threads.remove(thread)
                self.vacancies.append(None)

    def run(self, call: Call[Any]) -> None:
        try:
            function = call.unclaimed.pop()
        except IndexError:
            return
        token = COUNTERS.set(call.counters)
        try:
            value = function()
            del function  # Before anyone goes on, since it may hold a great deal of memory.
            call.outcome += value, None
        except BaseException as error:
            call.outcome += None, error
            if not self.daemon:
                self.failures.append(call.outcome)
            if not isinstance(error, Exception):
                raise
        finally:
            call.finished.put(None)
            self.wasted += call.cancelled
            COUNTERS.reset(token)

    def _serve(self) -> None:
        idle = False
        UNWANTED.set(lambda: self.closed or not (self._pool() and _main_is_alive()))
        # Once the main thread has ended, the interpreter is waiting for these in order to exit.
        while not self.closed and self._pool() and (self.daemon or _main_is_alive()):
            if self._run_next():
                idle = False
            elif idle:
                # A call that is queued from now on starts a new thread. One that came just before
                # is run by another thread, or else by its waiter.
                break
            else:
                try:
                    self.wakeup.get(timeout=None if self.daemon else _IDLE_SECONDS)
                except Empty:
                    idle = True
        self._ended.add(threading.current_thread())
        self.vacancies.append(None)
        if self.closed or not self._pool():
            self.wakeup.put(None)  # For the next thread.

    def _run_next(self) -> bool:
        for queue in (self.urgent, self.ordinary):
            try:
                call = queue.popleft()
            except IndexError:
                continue
            with suppress(BaseException):  # It was recorded, and is raised in whoever waits.
                self.run(call)
            return True
        return False


def _main_is_alive() -> bool:
    return threading.main_thread().is_alive()
