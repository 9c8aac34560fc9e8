"""Files in memory that carry a task to its worker, and the result back.

A pipe is several times as slow, and a process that is killed halfway through one leaves the other
end waiting for good. A slot has no name, so nothing is left of it when its owner ends.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np


class Slot(NamedTuple):
    """A descriptor in the process `owner`, for the file `identity`."""

    owner: int
    descriptor: int
    identity: tuple[int, int]


def new_slot() -> Slot | None:
    """Return an empty slot, if this system has them."""
    try:
        descriptor = os.memfd_create("ndbatch")
    except (AttributeError, OSError):
        return None
    return Slot(os.getpid(), descriptor, _identity(descriptor))


def send(slot: Slot | None, parts: list[memoryview]) -> list[Any]:
    """Write the parts to the slot and return their sizes, or failing that return the parts."""
    if slot is not None:
        with suppress(OSError), _opened(slot) as file:
            file.writelines(parts)
            return [part.nbytes for part in parts]
    return list(map(bytearray, parts))


def receive(slot: Slot | None, sent: list[Any]) -> list[Any]:
    """Return the parts for what `send` returned, or raise EOFError if the slot was emptied."""
    if slot is None or not isinstance(sent[0], int):
        return sent
    parts = [np.empty(size, np.uint8) for size in sent]
    with _opened(slot) as file:
        if [file.readinto(part.data) for part in parts] != sent:  # type: ignore[attr-defined]
            raise EOFError
    return parts


def reachable(slot: Slot | None) -> bool:
    """Say whether this process can open the slot, which a sandbox may forbid."""
    if slot is not None:
        with suppress(OSError), _opened(slot):
            return True
    return False


@contextmanager
def _opened(slot: Slot) -> Iterator[BinaryIO]:
    with open(f"/proc/{slot.owner}/fd/{slot.descriptor}", "r+b") as file:
        if _identity(file.fileno()) != slot.identity:  # The number has been used again.
            raise OSError("The slot is closed.")
        yield file


def _identity(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_dev, stat.st_ino
