"""Scratch files: where they go, how much they may take, and arrays that lie in one."""

from __future__ import annotations

import itertools
import math
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import Array, DType, Rows, pointers_for, run_edges
from ndbatch.columns import Space
from ndbatch.machine import local_ranks
from ndbatch.stats import COUNTERS
from ndbatch.storage.bytes import map_bytes, request_from_file

if sys.platform != "win32":
    import resource

_VARIABLE = "NDBATCH_SCRATCH"
_MOST_BYTES_UNASKED = 64 * 10**9
# A file in memory would be memory that no bound counts. A network's is slow, and is shared. All of
# FUSE is taken for a network's, as it mostly is.
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_SHARED = ("lustre", "gpfs", "beegfs", "ceph", "gluster", "panfs", "wekafs", "pvfs", "gfs", "ocfs")
_ON_NETWORKS = ("nfs", "cifs", "smb", "afs", "afpfs", "webdav", "fuse.", *_SHARED)
_ALIGNMENT = 64
_LEAST_MAP_BYTES = 2**24
# Each open scratch file of this process, for the allowance that they share.
_OPEN: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()


class ScratchError(Exception):
    """A scratch file cannot be had, or cannot grow. The rows must be read in another way."""


@dataclass(frozen=True)
class Scratch:
    """The `scratch` and `scratch_bytes` arguments. The `folder` is `None` for one of our choice."""

    folder: str | None = None
    most_bytes: int | None = None
    #: A lower limit, once a file has failed to grow.
    ceiling: float = math.inf

    @classmethod
    def of(cls, scratch: Any, scratch_bytes: Any) -> Scratch:
        """Check the user's arguments."""
        most = (
            None if scratch_bytes is None else arguments.integer("scratch_bytes", scratch_bytes, 0)
        )
        argument = "scratch"
        if scratch is None and (named := os.environ.get(_VARIABLE)):
            argument, scratch = _VARIABLE, named.lower() != "off" and named
        if scratch is None or scratch is False:
            return cls(None, most if scratch is None else 0)
        if not isinstance(scratch, str | bytes | os.PathLike) or not os.fspath(scratch):
            raise TypeError(
                f"scratch={scratch!r} is not a folder. Pass one such as '/scratch', None for the "
                "temporary folder, or False to write nothing to the disk."
            )
        folder = os.path.realpath(os.path.expanduser(os.fsdecode(scratch)))
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            none = "pass scratch=False" if argument == "scratch" else f"set {_VARIABLE}=off"
            raise OSError(
                error.errno,
                f"Cannot write in {argument}={os.fsdecode(scratch)!r}: {error.strerror}. Name a "
                f"folder that exists and can be written, or {none}.",
            ) from None
        return cls(folder, most)

    def room(self) -> tuple[str, int]:
        """Return the folder, and the bytes that one more iterator may have there."""
        if self.most_bytes == 0 or not hasattr(os, "pwrite"):
            return "", 0
        with suppress(OSError):
            if folder := self.folder or _default_folder():
                files = [file for ref in _OPEN.valuerefs() if (file := ref())]
                free, most = shutil.disk_usage(folder).free, self.most_bytes
                if most is None:
                    half = (free + sum(f.taken for f in files if f.folder == folder)) // 2
                    most = half if self.folder else min(half, _MOST_BYTES_UNASKED)
                    most = most // local_ranks() - sum(file.taken for file in files)
                return folder, max(0, int(min(most, free, self.ceiling, _most_file_bytes())))
        return "", 0


NO_SCRATCH = Scratch(most_bytes=0)


def _default_folder() -> str | None:
    """Return the first of the usual folders that is on a local disk, and can be written."""
    import psutil  # It is slow to import, and seldom needed here.

    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    for folder in map(os.path.realpath, (tempfile.gettempdir(), "/var/tmp")):
        above = (point for point in kinds if f"{folder}/".startswith(point.rstrip("/") + "/"))
        kind = kinds.get(max(above, key=len, default=""), "")
        if not kind.startswith(_IN_MEMORY + _ON_NETWORKS) and os.access(folder, os.W_OK):
            return folder
    return None


def _most_file_bytes() -> float:
    """Return `ulimit -f`. To write beyond it raises a signal, which a program may let end it."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


class ScratchFile(Space):
    """A file that has no name, and so ends with its last user.

    Its arrays are read-only maps. They are written with `pwrite`, since a write through a map to a
    full disk would kill the process. One thread makes them, and any may write them. All of one
    iterator's files together may have `most_bytes`.
    """

    def __init__(self, folder: str, most_bytes: int) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise ScratchError(error) from None
        self._owner = _Owner()
        weakref.finalize(self._owner, _close, self._descriptor, os.getpid()).atexit = False
        #: The bytes of the disk that it has taken.
        self.taken = self._size = 0
        self._counters, self._unused = COUNTERS.get(), np.empty(0, np.uint8)
        # By the `id` of each array: its offset, and whether it takes room only as it is written.
        self._places: dict[int, tuple[int, bool]] = {}
        _OPEN[id(self)] = self

    def __del__(self) -> None:
        if hasattr(self, "_places"):
            self.uncount()

    def uncount(self) -> None:
        """Take it off what this process and its iterator have."""
        self._counters.scratch_now -= self.taken
        self.taken = 0

    @property
    def room(self) -> int:
        """The bytes by which it may still grow."""
        return self._most_bytes - self._counters.scratch_now

    def array(self, shape: tuple[int, ...], dtype: DType, bound: bool = False) -> Array:
        values = math.prod(shape) * dtype.itemsize
        size = max(1, -(-values // _ALIGNMENT)) * _ALIGNMENT
        offset, self._size = self._size, self._size + size
        self._take(0 if bound else values)
        try:
            if bound or not hasattr(os, "posix_fallocate"):
                os.ftruncate(self._descriptor, self._size)
            else:
                os.posix_fallocate(self._descriptor, offset, size)
            if size > len(self._unused):  # A process may have only so many maps.
                length = max(size, offset // 16, _LEAST_MAP_BYTES)
                self._unused = map_bytes(self._descriptor, offset, length, self._owner)
        except OSError as error:
            raise ScratchError(error) from None
        array: Array = np.ndarray(shape, dtype, self._unused)
        self._unused, self._places[id(array)] = self._unused[size:], (offset, bound)
        return array

    def holding(self, values: Array) -> Array:
        array = self.array(values.shape, values.dtype)
        self.write(array, np.array([0]), np.array([len(values)]), values)
        return array

    def write(self, target: Array, starts: Rows, stops: Rows, values: Array) -> None:
        if not values.nbytes:
            return
        (offset, bound), step = self._places[id(target)], target.nbytes // len(target)
        plain = np.ascontiguousarray(values, target.dtype).reshape(-1).view(np.uint8).data
        self._take(len(plain) * bound)
        firsts = pointers_for(stops - starts)
        edges = run_edges(starts - firsts[:-1])  # Runs that touch are written together.
        bounds = (firsts[edges] * step).tolist()
        pieces = map(plain.__getitem__, map(slice, bounds, bounds[1:]))
        places = (starts[edges[:-1]].astype(np.int64) * step + offset).tolist()
        try:
            done = sum(map(os.pwrite, itertools.repeat(self._descriptor), pieces, places))
        except OSError as error:
            raise ScratchError(error) from None
        if done < len(plain):
            raise ScratchError("A write was cut short.")

    def request(self, target: Array, starts: Rows, stops: Rows) -> int:
        """Ask the system to fetch runs of an array's rows, and return the bytes asked for."""
        offset, step = self._places[id(target)][0], target.nbytes // max(1, len(target))
        return request_from_file(self._descriptor, starts * step + offset, stops * step + offset)

    def _take(self, size: int) -> None:
        if size > self.room or self._size > _most_file_bytes():
            raise ScratchError("It would be larger than is allowed.")
        counters = self._counters
        self.taken += size
        counters.scratch_now += size
        counters.scratch_peak = max(counters.scratch_peak, counters.scratch_now)


class _Owner:
    """What a scratch file and its maps all keep alive."""


def _close(descriptor: int, pid: int) -> None:
    if os.getpid() == pid:  # Forks have it open too, and would keep its space. They never read it.
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
    os.close(descriptor)


def _after_fork() -> None:
    for file in list(_OPEN.values()):
        file.uncount()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
