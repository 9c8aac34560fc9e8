"""How much memory this process may have. Too large a size is refused before it is asked for."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import resource

# Less than this is not worth the system calls.
_SMALL_BYTES = 2**26


def physical_bytes() -> float:
    """Return the memory of the machine, or of this process's container."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def fits(size: float) -> bool:
    """Say whether this process may have so many more bytes."""
    return size < _SMALL_BYTES or size <= _most_bytes()


def require_memory(what: str, size: float, remedy: str) -> None:
    """Refuse `what` if its `size` is beyond this process."""
    if not fits(size):
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and this process may have "
            f"{_most_bytes() / 2**30:,.1f} GiB. {remedy}"
        )


def _most_bytes() -> float:
    limits = [physical_bytes()]
    if sys.platform != "win32":
        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                import psutil  # It is slow to import, and seldom needed here.

                limits.append(limit - getattr(psutil.Process().memory_info(), used, 0))
    return max(0, min(limits))
