"""What a file or a folder must do for its arrays to be opened by name. Each format has a class."""

from __future__ import annotations

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.outline import UNSTAMPED, Outline, Stamps
from ndbatch.sources.protocol import Source
from ndbatch.storage.bytes import changed, request_from_file, stamp
from ndbatch.storage.remote import RemoteFile

#: An iterator holds this many of an input's files open, and opens the others for each read.
HELD_FILES = 16
#: So much of a file is read to tell its format. It holds any header of numpy's too.
HEAD_BYTES = 2**14
#: What the user may pass as `key`.
Key = str | tuple[str, ...] | None
#: The errors that say why an input cannot be batched.
REFUSALS = (KeyError, OSError, RuntimeError, TypeError, ValueError)
_LISTED = 30


class SeenFile:
    """A local file, as it was when it was first seen. It is a `File` and `Bytes`."""

    held_open, notices_writes, remote = False, True, False

    def __init__(self, path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            self._stamp, self.head = stamp(os.fstat(file.fileno())), file.read(HEAD_BYTES)
        self.path, self.size = path, self._stamp[0]
        self.identity: Hashable = path, self._stamp

    def stamps(self) -> Stamps:
        """Return what tells a cache of it that it is stale."""
        return [os.path.realpath(self.path)]

    def stamp(self) -> Hashable:
        """Return its size and its time."""
        return self._stamp

    def check(self) -> None:
        """Raise if it has changed since."""
        with suppress(OSError):
            if stamp(os.stat(self.path)) == self._stamp:
                return
        raise changed(repr(self.path))

    def close(self) -> None:
        """It is opened for each read."""

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """As `Bytes.read_into`."""
        done = 0
        try:
            with open(self.path, "rb") as file:
                for offset, size in zip(offsets, sizes, strict=True):
                    file.seek(offset)
                    done += (count := file.readinto(out[done : done + size]))
                    if count < size:
                        break
        finally:
            self.check()
        return done

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """As `Bytes.will_need`."""
        return self.request(np.array(offsets), np.add(offsets, sizes))

    def request(self, starts: Rows, stops: Rows) -> int:
        """Ask the system for stretches of it."""
        with open(self.path, "rb", buffering=0) as file:
            return request_from_file(file.fileno(), starts, stops)


class SeenRemoteFile(SeenFile):
    """The same at a URL. Each answer is checked, so between reads there is nothing to check."""

    remote = True

    def __init__(self, file: RemoteFile, head: bytes) -> None:
        self._file, self.head, self.path = file, head, str(file.location)
        self.size, self.tag = file.stamp()[:2]
        self._start = hashlib.sha256(head).hexdigest()
        self.identity = file.location, self.size, self.tag

    def stamps(self) -> Stamps:
        # The query is no part of the path, and may choose among files of one size and date.
        dated = self._file.location.query and '"' not in self.tag
        return [(self.path, self.size, self.tag, self._start), *[UNSTAMPED] * bool(dated)]

    def stamp(self) -> Hashable:
        return self.tag

    def check(self) -> None:
        pass

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        return self._file.read_into(offsets, sizes, out)

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        return self._file.will_need(offsets, sizes)


@dataclass(eq=False)
class Entry:
    """An input in a file, for `ndbatch inspect` and for a missing `key`."""

    #: The names that lead to it.
    steps: tuple[str, ...]
    #: It is equal for two that differ only in their rows and in how those are chunked.
    likeness: Any
    rows: int

    @property
    def name(self) -> str:
        """Its key."""
        return "/".join(self.steps)


class Inspected(NamedTuple):
    """How an input is stored, in words, and either a source that costs what it would or why not."""

    lines: list[str]
    found: tuple[Outline, Source] | Exception


class Container(ABC):
    """A file, or a zarr store. It holds nothing open, and can be pickled.

    With `axis=None` a method is about each array as it is stored, scalars too.
    """

    #: Its format, and its path or its URL without secrets.
    format: str
    path: str
    remote: bool
    #: It is equal for two of the same file in the same state.
    identity: Hashable
    #: Whether several threads may each open one of its inputs, and gain by that.
    concurrent = False

    def names(self, key: Key) -> list[str]:
        """Return the inputs that the user's `key` names."""
        if isinstance(key, tuple):
            return [name for each in key for name in self.names(each)]
        if key is not None:
            return self.matches(key)
        if len(names := self.every_name()) == 1:
            return names
        if not names:
            raise ValueError(f"{self.path!r} holds no array. Check that it was written whole.")
        raise ValueError(
            f"{self.path!r} holds {len(names):,} arrays. Pass one as key=: {listed(names)}."
        )

    def every_name(self) -> list[str]:
        """Return the keys of all its inputs."""
        return [entry.name for entry in self.entries("/")]

    @abstractmethod
    def matches(self, key: str) -> list[str]:
        """Return the name itself, or those that it matches as a glob, in natural order."""

    @abstractmethod
    def entries(self, key: str) -> list[Entry]:
        """Return every input at or under `key`."""

    @abstractmethod
    def outlines(self, names: Sequence[str], axis: int | None, labels: bool) -> list[Outline]:
        """Return the form of each input, with its rows on `axis`."""

    @abstractmethod
    def sources(
        self, title: str, names: Sequence[str], axis: int | None, held: bool
    ) -> list[Source | Array]:
        """Open each input, or read it if it is a scalar. A `held` file may stay open for them."""

    @abstractmethod
    def stamps(self, names: Sequence[str]) -> Stamps | None:
        """Return what tells a cache that these inputs have changed, if anything does."""

    @abstractmethod
    def storage(self, name: str) -> list[str]:
        """Return a line for each stored array of an input."""

    def inspected(self, names: Sequence[str]) -> list[Inspected]:
        """Return what `ndbatch inspect` says of each input."""
        found = []
        for name in names:
            lines = []
            try:
                lines, (outline,) = self.storage(name), self.outlines([name], 0, False)
                (source,) = self.sources(f"data {name!r}", [name], 0, False)
                assert isinstance(source, Source)
                found.append(Inspected(lines, (outline, source)))
            except REFUSALS as error:
                found.append(Inspected(lines, error))
        return found


def listed(names: Sequence[Any]) -> str:
    """List keys for errors."""
    return f"{names[:_LISTED]}" + (f" and {len(names) - _LISTED} more" if names[_LISTED:] else "")


def natural(name: str) -> tuple[list[Any], str]:
    """Return the key that sorts "2" before "10"."""
    words = re.split("([0-9]+)", name)
    return [
        (len(w := word.lstrip("0")), w) if n % 2 else word for n, word in enumerate(words)
    ], name


def no_rows(what: str) -> ValueError:
    """Return the error for a scalar."""
    return ValueError(
        f"{what} is a scalar, so it has no rows. Name an array with at least one axis, or pass "
        "axis=None to make it one row."
    )
