"""Threads that run numbered jobs ahead of whoever needs them.

A job that is waited for and not yet started is run by the waiter, if that is one of the threads or
there are none. So nothing depends on a thread being alive, and a job may wait for other jobs
without a deadlock. `ThreadPoolExecutor` has neither property, and holds a `Future` for each of
what can be a million queued jobs, all of which it would run before letting the interpreter exit.

Ctrl-C can land between any two calls on the loop's thread. Inside `Condition` or `Event`, which are
written in Python, it can leave a lock taken for good. So that thread uses only what is written in
C, `RLock` and `SimpleQueue`, and it never calls `Thread.start`, which waits on an `Event`.
"""

from __future__ import annotations

import _thread
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

# An idle thread ends after this long, so that none outlives a loop that just stops asking.
_IDLE_SECONDS = 0.25
# A thread stuck in the user's code must not turn a `break` or Ctrl-C into a hang.
_JOIN_SECONDS = 5.0


class Jobs:
    """The calls `run(first)` to `run(count - 1)`, started in that order."""

    def __init__(self, crew: Crew, run: Callable[[int], None], first: int, count: int) -> None:
        self.count = count
        self._crew = crew
        self._run = run
        self._started = first
        #: Every job below this number has succeeded.
        self.finished = first
        self._succeeded: set[int] = set()  # Those above it that have.

    def wait(self, count: int) -> None:
        """Return once the first `count` jobs have succeeded, or raise what one of them raised."""
        while self.finished < count:
            with self._crew.lock:
                if self.finished >= count:
                    return
                if self._crew.closed:
                    raise CancelledError
                if (self, self.finished) in self._crew.errors:
                    raise self._crew.errors[self, self.finished]
                job = self.claim() if self._crew.wants_help() else None
                if job is None:
                    progress = self._crew.watch()
            if job is None:
                progress.get()
            elif job < count:
                self.execute(job)
            else:  # Better than idling. Its error is for whoever waits for it.
                with suppress(Exception):
                    self.execute(job)

    def claim(self) -> int | None:
        """Take the next job, if there is one. The crew's lock must be held."""
        if self._started >= self.count:
            return None
        self._started += 1
        return self._started - 1

    def execute(self, job: int) -> None:
        """Run a claimed job, and tell those who wait how it ended."""
        try:
            self._run(job)
        except BaseException as error:
            self._record(job, error)
            raise
        self._record(job, None)

    def _record(self, job: int, error: BaseException | None) -> None:
        with self._crew.lock:
            if error is None:
                self._succeeded.add(job)
            elif not self._crew.closed:
                self._crew.errors[self, job] = error
            while self.finished in self._succeeded:
                self._succeeded.remove(self.finished)
                self.finished += 1
            if self.finished == self.count:
                del self._run  # It may hold a great deal of memory.
            self._crew.wake()


class Call(Generic[T]):
    """One job with a result."""

    def __init__(self, crew: Crew, function: Callable[[], T], urgent: bool) -> None:
        results: list[T] = []
        self._crew, self._results = crew, results
        self._jobs = crew.start(lambda _: results.append(function()), 1, urgent=urgent)

    def result(self) -> T:
        """Hand over what the function returned, once."""
        self._jobs.wait(1)
        return self._results.pop()

    @property
    def done(self) -> bool:
        """Whether the function has returned."""
        return self._jobs.finished > 0

    def run_here(self) -> None:
        """Run the function on this thread, unless another has begun it. `result` has its error."""
        with self._crew.lock:
            job = self._jobs.claim()
        if job is not None:
            with suppress(Exception):
                self._jobs.execute(job)


class Crew:
    """Up to `size` threads, started when there is work and ended by `close` or by idleness."""

    def __init__(self, size: int) -> None:
        # Re-entrant, because the garbage collector can call `close` on a thread that holds it.
        self.lock = threading.RLock()
        self._watchers: list[SimpleQueue[None]] = []
        self.closed = False
        # Kept here so that `close` can drop them: through its traceback, an error that stays
        # would keep the inputs and their files alive until the next garbage collection.
        self.errors: dict[tuple[Jobs, int], BaseException] = {}
        self._idle: list[SimpleQueue[None]] = []
        self._size = size
        self._pid = os.getpid()
        self._threads: list[threading.Thread] = []
        self._urgent: deque[Jobs] = deque()
        self._ordinary: deque[Jobs] = deque()

    def start(
        self, run: Callable[[int], None], count: int, *, first: int = 0, urgent: bool = False
    ) -> Jobs:
        """Queue the jobs from `first` to `count`. Urgent ones go before all others."""
        jobs = Jobs(self, run, first, count)
        if self._size and (count := count - first):
            with self.lock:
                if not self.closed:
                    (self._urgent if urgent else self._ordinary).append(jobs)
                    _wake(self._idle, count)
            if len(self._threads) < self._size:
                hired = SimpleQueue[None]()
                with suppress(RuntimeError):  # The system has no more threads to give.
                    _thread.start_new_thread(self._hire, (count, hired))
                    hired.get()
        return jobs

    def call(self, function: Callable[[], T], *, urgent: bool = False) -> Call[T]:
        """Queue one function."""
        return Call(self, function, urgent)

    def watch(self) -> SimpleQueue[None]:
        """Return a queue that gets an item at the next `wake`. The lock must be held."""
        self._watchers.append(watcher := SimpleQueue[None]())
        return watcher

    def wake(self) -> None:
        """Have those who wait look again. The lock must be held."""
        _wake(self._watchers, len(self._watchers))

    def wants_help(self) -> bool:
        """Say whether the calling thread should run a job that it waits for."""
        return not self._threads or threading.current_thread() in self._threads

    def close(self) -> None:
        """Drop the jobs not yet started, and wait for the threads to end."""
        if os.getpid() != self._pid:
            return  # After a fork the threads are gone, and one may have taken the lock along.
        with self.lock:
            self.closed = True
            self.errors.clear()
            self._urgent.clear()
            self._ordinary.clear()
            _wake(self._idle, len(self._idle))
            self.wake()
            threads = list(self._threads)
        if threads and threading.current_thread() not in threads:
            deadline = time.monotonic() + _JOIN_SECONDS
            for thread in threads:
                thread.join(max(0.0, deadline - time.monotonic()))

    def _hire(self, count: int, hired: SimpleQueue[None]) -> None:
        try:
            with self.lock, suppress(RuntimeError):
                for _ in range(0 if self.closed else min(count, self._size - len(self._threads))):
                    thread = threading.Thread(target=self._serve, name="ndbatch", daemon=False)
                    thread.start()
                    self._threads.append(thread)
        finally:
            hired.put(None)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        bell, idled = SimpleQueue[None](), False
        while True:
            with self.lock:
                if bell in self._idle:
                    self._idle.remove(bell)
                if (claimed := self._claim()) is not None:
                    break
                if self.closed:
                    return False
                if idled:
                    self._threads.remove(threading.current_thread())
                    self.wake()
                    return False
                self._idle.append(bell)
            try:
                bell.get(timeout=_IDLE_SECONDS)
            except Empty:
                idled = True
        with suppress(BaseException):  # It was recorded, and is raised in whoever waits.
            claimed[0].execute(claimed[1])
        return True

    def _claim(self) -> tuple[Jobs, int] | None:
        if not threading.main_thread().is_alive():
            return None  # The interpreter is waiting for these threads in order to exit.
        for queue in (self._urgent, self._ordinary):
            while queue:
                if (job := queue[0].claim()) is not None:
                    return queue[0], job
                queue.popleft()
        return None


def _wake(waiting: list[SimpleQueue[None]], most: int) -> None:
    for _ in range(min(most, len(waiting))):
        waiting[-1].put(None)  # Before it is dropped, in case of Ctrl-C in between.
        waiting.pop()
