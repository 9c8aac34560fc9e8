"""Files in memory that carry a worker's result to its parent.

A pipe is several times as slow, and a worker that is killed halfway through writing to one leaves
its reader waiting for good. A slot has no name, so nothing is left of it when the parent ends.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

# A write of less than PIPE_BUF to a pipe is whole or nothing.
_PIPED_BYTES = 3000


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
    """In a worker: write the parts to the slot and return their sizes, or else return them."""
    if slot is not None and sum(part.nbytes for part in parts) > _PIPED_BYTES:
        with suppress(OSError), open(f"/proc/{slot.owner}/fd/{slot.descriptor}", "r+b") as file:
            # The number means another file if the parent has closed the slot.
            if _identity(file.fileno()) == slot.identity:
                file.writelines(parts)
                return [part.nbytes for part in parts]
    return list(map(bytearray, parts))


def receive(slot: Slot | None, sent: list[Any]) -> list[Any]:
    """Return the parts for what `send` returned, each in memory of its own."""
    if slot is None or not isinstance(sent[0], int):
        return sent
    parts = [np.empty(size, np.uint8) for size in sent]
    with open(slot.descriptor, "rb", closefd=False) as file:
        file.seek(0)
        for part in parts:
            file.readinto(part.data)
    return parts


def _identity(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_dev, stat.st_ino
