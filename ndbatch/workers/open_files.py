"""Giving a forked worker file positions of its own.

A child shares each open file's position with its parent and its siblings. A library that seeks and
then reads, as netCDF 3's and zipfile do, would get the bytes that another process had sought.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ndbatch.descriptors import open_descriptors


class OpenFile(NamedTuple):
    """A descriptor of the parent's, and how it is to be opened again."""

    descriptor: int
    flags: int
    position: int


def unshared_files(locked: Iterable[int], held: Iterable[os.stat_result]) -> list[OpenFile]:
    """In the parent: list the files that are open for reading, and those that the dataset holds.

    Any other that is open for writing stays shared, or the workers would write over a log. The
    `locked` ones are opened only for reading, so that their locks stay the parent's alone.
    """
    import fcntl  # Windows has none, and never forks.

    files, locked = [], set(locked)
    identities = {(each.st_dev, each.st_ino) for each in held}
    for descriptor in open_descriptors():
        with suppress(OSError):
            now, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            flags = os.O_RDONLY if descriptor in locked else flags
            mode = flags & os.O_ACCMODE
            own = mode == os.O_RDWR and (now.st_dev, now.st_ino) in identities and descriptor > 2
            if stat.S_ISREG(now.st_mode) and (mode == os.O_RDONLY or own):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                files.append(OpenFile(descriptor, mode | flags & os.O_APPEND, position))
    return files


def reopen(files: Iterable[OpenFile]) -> None:
    """In the child: put a file description of its own behind each of these descriptors."""
    for descriptor, flags, position in files:
        with suppress(OSError):  # The child may have closed it.
            own = os.open(f"/proc/self/fd/{descriptor}", flags)
            try:
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)
