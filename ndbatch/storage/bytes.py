"""What the reader of chunks needs of a file, wherever that file is."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np

from ndbatch.storage.pages import request_from_file

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Bytes(Protocol):
    """A file's bytes. Any thread may read them."""

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """Read these stretches end to end, up to one that is not all there. Return the bytes."""

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """Start to fetch these stretches, and return the bytes that were asked for."""

    def stamp(self) -> Hashable:
        """Return what changes when the file is written or replaced."""


class LocalFile:
    """A file that is opened for each read. Given its `stamp`, any other file there has no bytes."""

    __slots__ = ("_path", "_stamp")

    def __init__(self, path: str, stamp: Hashable = None) -> None:
        self._path, self._stamp = path, stamp

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        # A file object would make twice the system calls, and each hands the GIL to another thread.
        descriptor = os.open(self._path, _READING)
        try:
            if self._stamp is not None and self._stamp != local_stamp(os.fstat(descriptor)):
                return 0
            return read_stretches(descriptor, offsets, sizes, out)
        finally:
            os.close(descriptor)

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        with open(self._path, "rb", buffering=0) as file:
            return request_from_file(file.fileno(), np.array(offsets), np.add(offsets, sizes))

    def stamp(self) -> tuple[int, int, int]:
        """Return its size, its time and its number."""
        return local_stamp(os.stat(self._path))


def read_stretches(
    descriptor: int, offsets: Sequence[int], sizes: Sequence[int], out: memoryview
) -> int:
    """As `Bytes.read_into`, for an open file. Stretches that touch are read together."""
    edges = [0, *itertools.accumulate(sizes)]
    shifts = list(map(operator.sub, offsets, edges))
    breaks = itertools.compress(itertools.count(1), map(operator.ne, shifts, shifts[1:]))
    for low, high in itertools.pairwise([0, *breaks, len(sizes)]):
        room = out[edges[low] : edges[high]]
        if (count := len(room) and os.preadv(descriptor, [room], offsets[low])) < len(room):
            return edges[low] + count
    return edges[-1]


def stamp(stat: os.stat_result) -> tuple[int, int]:
    """Return what changes when a file is written, and is the same on every machine that sees it."""
    return stat.st_size, stat.st_mtime_ns


def local_stamp(stat: os.stat_result) -> tuple[int, int, int]:
    """As `stamp`, with what changes on this machine when a file is replaced."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ino
