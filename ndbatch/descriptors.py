"""Finding a file among those that this process has open."""

from __future__ import annotations

import os
from contextlib import suppress


def open_descriptors(folder: str = "/proc/self/fd") -> list[int]:
    """Return those that `folder` lists, if this system has it. Some may have been closed since."""
    return list(map(int, os.listdir(folder))) if os.path.isdir(folder) else []


def open_twin(stat: os.stat_result) -> os.stat_result | None:
    """Return the present state of a file that was once `stat`, if it is open, whatever its name."""
    for descriptor in open_descriptors("/dev/fd"):
        with suppress(OSError):
            if os.path.samestat(now := os.fstat(descriptor), stat):
                return now
    return None


def lost_names() -> set[str]:
    """Return the paths that no longer lead to the files opened by them. Only Linux tells."""
    names = set()
    for descriptor in open_descriptors():
        with suppress(OSError):
            names.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {name.removesuffix(" (deleted)") for name in names if name.endswith(" (deleted)")}
