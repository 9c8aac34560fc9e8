"""What this process has of the machine: memory, cores and open files."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import resource

# --------------------------------------------------------------------------------------------------
# The memory and the cores that this process may have, and refusing a size beyond those.

# Less than this is not worth the system calls.
_SMALL_BYTES = 2**26


# How torchrun, Open MPI and MPICH say how many ranks share this machine.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_CGROUPS, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def local_ranks() -> int:
    """Return the number of ranks that share this machine."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return max([1, *(int(count) for count in counts if count.isdecimal())])


def usable_cores() -> int:
    """Return the cores that this process may run on, or its share if ranks divide the machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # A limit is a time that may be used in each period.
    for quota, period in _cgroup_limits("cpu", ["max"], ["cfs_quota_us", "cfs_period_us"]):
        machine = min(machine, -(-quota // period))
    return max(1, min(allowed, machine // local_ranks()))


def physical_bytes() -> float:
    """Return the memory of the machine, or the least that any enclosing cgroup allows."""
    limits = [math.inf, *(n for (n,) in _cgroup_limits("memory", ["max"], ["limit_in_bytes"]))]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)


def _cgroup_limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in these files of this process's cgroup, and of each one above it."""
    try:
        lines = [line.split(":", 2) for line in Path(_MEMBERSHIP).read_text().splitlines()]
    except (OSError, ValueError):
        return
    for _, controllers, path in lines:
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (f"{_CGROUPS}/{controller}", v1) if controllers else (_CGROUPS, v2)
        # A container sees its own cgroup at the root, and none of the folders below that.
        steps = path.rstrip("/").split("/")
        for folder in (root + "/".join(steps[:depth]) for depth in range(1, len(steps) + 1)):
            with suppress(OSError, ValueError):  # No limit is written "max", or -1.
                texts = [Path(f"{folder}/{controller}.{name}").read_text() for name in names]
                if (numbers := [*map(int, " ".join(texts).split())]) and numbers[0] > 0:
                    yield numbers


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


# --------------------------------------------------------------------------------------------------
# Finding a file among those that this process has open.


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
