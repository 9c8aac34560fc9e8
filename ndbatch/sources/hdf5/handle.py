"""The user's open dataset: its name in errors, its health, and our own way into its file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py


class Handle:
    """A dataset that we read, and never write to or close."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        file = dataset.file  # For an external link, this is the file that holds the data.
        self._name = f"dataset {dataset.name!r} of {file.filename!r}"
        self.driver: str = file.driver
        # `file.mode` will not do: a SWMR reader says "r" while chunks move.
        self.read_only: bool = file.id.get_intent() == h5py.h5f.ACC_RDONLY
        self.user_block: int = file.userblock_size
        #: libhdf5's own descriptor, whose number means something else once the file is closed.
        self._borrowed: int | None = None
        self._path = os.path.abspath(file.filename) if self.driver == "stdio" else None
        if self.driver == "sec2" and os.name == "posix":
            self._borrowed = file.id.get_vfd_handle()
        self._stat = self._stat_now()

    def __str__(self) -> str:
        return self._name

    @property
    def file_size(self) -> int:
        """The size that the file had when we were given it."""
        return self._stat.st_size if self._stat else 0

    def check(self) -> None:
        """Raise if the file has been closed or cut short.

        Another process's `h5py.File(path, "w")` fails on the lock, but has emptied the file by
        then. A map of it would die of SIGBUS, and h5py would return zeros.
        """
        now = self._stat_now()
        if not self.dataset.id.valid:
            raise self._closed()
        if now and self._stat and os.path.samestat(now, self._stat):
            # libhdf5 itself may shorten a file that it is writing.
            least = self.file_size if self.read_only else min(1, self.file_size)
            if now.st_size < least:
                raise OSError(
                    f"Cannot read {self}: the file has shrunk from {self.file_size} to "
                    f"{now.st_size} bytes. Restore it, and do not write to it while it is read."
                )

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """Lend a descriptor of our own for the very file that h5py has open.

        The file's name is no use, since it points elsewhere after `chdir` or `os.replace`.
        """
        assert self._borrowed is not None and self._stat is not None
        self.check()
        try:
            descriptor = os.open(f"/proc/self/fd/{self._borrowed}", os.O_RDONLY)
        except OSError:
            self.check()
            descriptor = os.dup(self._borrowed)  # Second best: it shares libhdf5's file lock.
        try:
            if not os.path.samestat(os.fstat(descriptor), self._stat):
                raise self._closed()
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, key: tuple[slice, ...]) -> Any:
        """Return `dataset[key]`, read by h5py."""
        self.check()
        try:
            values = self.dataset[key]
        except Exception as error:
            self.check()
            if isinstance(error, OSError):
                raise OSError(f"Cannot read {self}: {error}") from error
            raise
        self.check()
        return values

    def _stat_now(self) -> os.stat_result | None:
        target = self._path if self._borrowed is None else self._borrowed
        try:
            return None if target is None else os.stat(target)
        except OSError:
            return None

    def _closed(self) -> ValueError:
        return ValueError(
            f"Cannot read {self}: the file has been closed. Keep it open for as long as the "
            "iterator is used."
        )
