"""Counting an iterator's work, for `stats()`. No count steers anything.

Several iterators can share a source, so a count goes to the iterator whose batch is being read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


class Stats(dict[str, Any]):
    """A dict whose values can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"stats() has no {name!r}. It has {', '.join(self)}.")
        return self[name]


@dataclass(slots=True)
class Counters:
    """One iterator's counts. They need no lock, since Python switches no thread within a `+=`."""

    chunks_decoded: int = 0
    bytes_read: int = 0
    seconds_waiting: float = 0.0
    scratch_now: int = 0
    scratch_peak: int = 0

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function, and count here what it reads."""
        token = COUNTERS.set(self)
        try:
            return function(*arguments)
        finally:
            COUNTERS.reset(token)

    def stats(self) -> Stats:
        """Return the counts so far."""
        return Stats(
            chunks_decoded=self.chunks_decoded,
            bytes_read=self.bytes_read,
            seconds_waiting=self.seconds_waiting,
            scratch_bytes=self.scratch_peak,
        )


#: The counters of the iterator that this thread is reading for.
COUNTERS: ContextVar[Counters] = ContextVar("COUNTERS", default=Counters())  # noqa: B039


def count_read(size: int, chunks: int = 0) -> None:
    """Count `size` bytes that were read from an input, and the `chunks` that were decoded."""
    counters, size, chunks = COUNTERS.get(), int(size), int(chunks)
    counters.bytes_read += size
    counters.chunks_decoded += chunks
