"""Files in memory that carry a worker's results, several times as fast as its connection does.

A mailbox has no name, so nothing is left of it when its owner ends.
"""

from __future__ import annotations

import os
from contextlib import suppress
from io import FileIO
from typing import Any, NamedTuple

import numpy as np


class Address(NamedTuple):
    """A descriptor in the process `owner`, for the file `identity`."""

    owner: int
    descriptor: int
    identity: tuple[int, int]


class Mailbox:
    """The parent's end. Its `address` is `None` if this system has no such files."""

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self.address: Address | None = None
        with suppress(AttributeError, OSError):
            self._file = FileIO(os.memfd_create("ndbatch"))
            self.address = Address(os.getpid(), self._file.fileno(), _identity(self._file.fileno()))

    def close(self) -> None:
        """Close the file."""
        if self._file is not None:
            self._file.close()

    def receive(self, sent: list[Any]) -> list[Any]:
        """Return the frames for what `send` returned."""
        if self._file is None or not isinstance(sent[0], int):
            return sent
        frames = [np.empty(size, np.uint8) for size in sent]
        self._file.seek(0)
        for frame in frames:
            room = frame.data
            while room:  # One read takes 2 GB at most.
                if not (count := self._file.readinto(room)):
                    raise EOFError("A batch was cut short on its way from a worker.")
                room = room[count:]
        return frames


def send(mailbox: Address | None, frames: list[memoryview]) -> list[Any]:
    """Write the frames to the mailbox and return their sizes, or failing that return the frames."""
    if mailbox is not None:
        # A sandbox may forbid this.
        with (
            suppress(OSError),
            open(f"/proc/{mailbox.owner}/fd/{mailbox.descriptor}", "r+b") as file,
        ):
            if _identity(file.fileno()) == mailbox.identity:  # The number may have been used again.
                file.writelines(frames)
                file.flush()
                return [frame.nbytes for frame in frames]
    return list(map(bytearray, frames))


def _identity(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_dev, stat.st_ino
