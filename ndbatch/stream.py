"""The one owner of the position: which epoch this is, and how many of its batches are taken."""

from __future__ import annotations

import atexit
import copy
import os
import traceback
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, Generic, Protocol, TypeVar

from ndbatch.batch import register_with_jax
from ndbatch.plan import Epoch, Plan, restore, save
from ndbatch.stats import COUNTERS, Counters

B = TypeVar("B")


class Batches(Protocol[B]):
    """Where a stream's batches come from."""

    def feed(self, epoch: Epoch, first: int) -> Generator[list[B], None, None]:
        """Yield the batches from `first` on, in lists. Closing it frees what it runs on."""

    def one(self, epoch: Epoch, batch: int) -> B:
        """Read one batch by itself."""

    def close(self) -> None:
        """End what lasts from one epoch to the next."""


class _Pass(Generic[B]):
    """One go through one epoch."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch
        #: Batches read and not yet taken, the next one last. Taking one is `ready.pop()` and no
        #: more, which is what keeps a loop over small batches fast.
        self.ready: list[B] = []
        #: Whether a cursor has taken a batch, and how many cursors are under way.
        self.looped = False
        self.loops = 0
        #: What reads ahead. There is none once the pass is paused, ended or wholly read.
        self.feed: Generator[list[B], None, None] | None = None
        #: The epoch of the state that it was loaded from, which it is past if only a tail was left.
        self.loaded_from: int | None = None
        self._read, self._batches = epoch.first, epoch.batches
        self._block: list[B] = []
        self._pid = 0

    @property
    def taken(self) -> int:
        return self._read - len(self.ready)

    @property
    def begun(self) -> bool:
        """Whether a batch was taken, other than before a load."""
        return self.taken > self.epoch.first

    @property
    def finished(self) -> bool:
        return self._read >= self._batches and not self.ready

    @property
    def last_taken(self) -> B | None:
        return self._block[-len(self.ready) - 1] if self._block else None

    def take(self, source: Batches[B], counters: Counters) -> B:
        """Take the next batch. If that fails the position stays, so no row is skipped."""
        if not self.ready:
            if self._read >= self._batches:
                raise StopIteration
            began, token = perf_counter(), COUNTERS.set(counters)
            try:
                if self.feed is None or self._pid != os.getpid():  # A fork has no threads.
                    self.feed, self._pid = source.feed(self.epoch, self._read), os.getpid()
                    _READING.add(self)
                del self._block[:-1]  # Their memory is in the cache, and so is best used again.
                self._block = next(self.feed)
            except BaseException as error:
                self.pause()
                _drop_our_locals(error)
                raise
            finally:
                COUNTERS.reset(token)
                waited = perf_counter() - began
                counters.seconds_waiting += waited
            # No call lies between these two, so Ctrl-C cannot separate them.
            self._read += len(self._block)
            self.ready += self._block[::-1]
            if self._read == self._batches:
                self.pause()  # Some loops never ask for the StopIteration.
        return self.ready.pop()

    def pause(self) -> None:
        """Stop reading ahead. The next `take` starts again."""
        feed, self.feed = self.feed, None
        # A signal handler or another thread may close the iterator while the loop waits in it.
        if feed is not None and not feed.gi_running:  # type: ignore[attr-defined]
            feed.close()

    def end(self) -> None:
        """Stop for good, and leave this pass's cursors nothing to take."""
        self.pause()
        self._read, self._block = self.taken, []
        self.ready.clear()

    def __getstate__(self) -> dict[str, Any]:
        kept = {"_read": self.taken, "looped": self.looped, "loaded_from": self.loaded_from}
        return vars(_Pass(self.epoch)) | kept


_READING: weakref.WeakSet[_Pass[Any]] = weakref.WeakSet()


@atexit.register
def _pause_all() -> None:
    """Python may clear our modules before it drops a loop, which could then no longer clean up."""
    for each in list(_READING):
        each.pause()


def _drop_our_locals(error: BaseException) -> None:
    """A notebook keeps the last traceback, which would keep the buffers and the scratch files."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("ndbatch."):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()


class Stream(Generic[B]):
    """Epochs of batches, by rules that serve loops that call `reset()` and loops that never do."""

    def __init__(
        self, plan: Plan, source: Batches[B], guard: Callable[[], None] | None = None
    ) -> None:
        self._source: Batches[B] | None = source
        #: Raises if a loop may not start in this process.
        self._guard = guard
        self.current: _Pass[B] = _Pass(plan.epoch(0))
        self.counters = Counters()

    @property
    def closed(self) -> bool:
        return self._source is None

    @property
    def source(self) -> Batches[B]:
        if self._source is None:
            raise ValueError(
                "The iterator is closed. Use it inside its `with` block, or build a new one."
            )
        return self._source

    def __len__(self) -> int:
        moves_on = self._loop_moves_on() and not self.current.loops
        return (self._following() if moves_on else self.current.epoch).batches

    def __copy__(self) -> Stream[B]:
        twin = object.__new__(Stream)
        twin._guard, twin.counters = self._guard, Counters()
        twin._source, twin.current = copy.copy(self._source), copy.copy(self.current)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"counters": Counters()}

    def check_open(self) -> None:
        _ = self.source

    def before_loop(self) -> None:
        self.check_open()
        register_with_jax()
        if self._guard is not None:
            self._guard()

    def take(self) -> B:
        if (current := self.current).feed is None and not current.ready:
            self.before_loop()
        return current.take(self.source, self.counters)

    def peek(self, ahead: int = 0) -> B:
        """Read by itself the batch that is so many after the next."""
        source, current = self.source, self.current
        if current.taken + ahead >= current.epoch.batches:
            raise StopIteration
        return self.counters.call(source.one, current.epoch, current.taken + ahead)

    def reset(self) -> None:
        if self.current.begun:
            self._start(self._following())

    def hard_reset(self) -> None:
        if self.current.taken:
            self._start(self.current.epoch.following(finished=False))
        elif self.current.epoch.carried:
            self._start(Epoch(self.current.epoch.order))

    def rewind(self) -> None:
        """Go back to the start of this epoch."""
        self._start(self.current.epoch)

    def set_epoch(self, number: int) -> None:
        epoch = self.current.epoch
        if number == epoch.number + 1 and self.current.finished:
            self.reset()
        elif number not in (epoch.number, self.current.loaded_from) or self.current.begun:
            self._start(epoch.plan.epoch(number))

    def skip_to(self, batch: int) -> None:
        """Go to a batch of this epoch, as if those before it had been taken."""
        if batch != self.current.taken:
            self._start(replace(self.current.epoch, first=batch))

    def restored(self, state: Any) -> Epoch:
        """Return the rest of the epoch that `state` was saved in, without going there."""
        return restore(self.current.epoch.plan, state)

    def save(self) -> dict[str, Any]:
        return save(self.current.epoch, self.current.taken)

    def load(self, state: Any, check: Callable[[Epoch], None]) -> None:
        check(epoch := self.restored(state))
        self._start(epoch)
        self.current.loaded_from = state["epoch"]

    def pass_for_loop(self) -> _Pass[B]:
        """Return the pass that a new loop runs in."""
        if self._loop_moves_on():
            self._start(self._following())
        return self.current

    def close(self) -> None:
        self.current.end()
        source, self._source = self._source, None
        if source is not None:
            source.close()

    def _loop_moves_on(self) -> bool:
        return self.current.looped or self.current.finished

    def _following(self) -> Epoch:
        return self.current.epoch.following(finished=self.current.finished)

    def _start(self, epoch: Epoch) -> None:
        self.current.end()
        self.current = _Pass(epoch)


class Cursor(Generic[B]):
    """One loop over `epochs` epochs, or over all of them if `None`.

    Not a generator: one of those that has raised goes on to report the end of the epoch.
    """

    __slots__ = ("_epochs", "_pass", "_ready", "_stream")

    def __init__(self, stream: Stream[B], epochs: int | None = 1) -> None:
        self._stream, self._epochs = stream, epochs
        self._pass: _Pass[B] | None = None
        self._ready: list[B] = []

    def __iter__(self) -> Cursor[B]:
        return self

    def __next__(self) -> B:
        if self._ready:
            return self._ready.pop()
        own = self._pass
        if own is not None and own.feed is not None and self._ready is own.ready:  # Mid-epoch.
            return own.take(self._stream.source, self._stream.counters)
        return self._advance()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._stream, self._epochs, self._pass  # Batches that are ready are read again.

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self._stream, self._epochs, self._pass), self._ready = state, []
        if self._pass is not None:
            self._pass.loops += 1

    def __copy__(self) -> Cursor[B]:
        twin = Cursor(copy.copy(self._stream))
        twin.__setstate__(self._state_in(twin._stream))
        return twin

    def __del__(self) -> None:
        if hasattr(self, "_pass"):  # Its copying may have failed.
            self._leave()

    def _state_in(self, stream: Stream[B]) -> tuple[Any, ...]:
        """Return the state of a cursor that is as far in `stream`, a copy of ours."""
        overtaken = self._pass is not self._stream.current
        return stream, self._epochs, copy.copy(self._pass) if overtaken else stream.current

    def _advance(self) -> B:
        if self._pass is not None:
            self._check_not_overtaken()
            if self._pass.finished:
                self._leave()
                self._epochs = self._epochs and self._epochs - 1
        current = self._pass or self._enter()
        batch = current.take(self._stream.source, self._stream.counters)
        current.looped, self._ready = True, current.ready
        return batch

    def _check_not_overtaken(self) -> None:
        self._stream.check_open()
        if self._pass is not None and self._pass is not self._stream.current:
            raise RuntimeError(
                f"This loop over epoch {self._pass.epoch.number} was overtaken: reset(), "
                "set_epoch(), a load or another loop has started the iterator anew. Give each "
                "loop an iterator of its own, and look ahead with peek()."
            )

    def _enter(self) -> _Pass[B]:
        if self._epochs == 0:
            raise StopIteration
        self._stream.before_loop()
        self._pass = self._stream.pass_for_loop()
        self._pass.loops += 1
        return self._pass

    def _leave(self) -> None:
        left, self._pass, self._ready = self._pass, None, []
        if left is not None:
            left.loops -= 1
            left.pause()
