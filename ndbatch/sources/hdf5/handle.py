"""A dataset that we read: its name in errors, its health, and our own way into its file."""

from __future__ import annotations

import ctypes
import errno
import itertools
import math
import os
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from typing import Any, TypeVar

import h5py
import numpy as np

from ndbatch.arrays import RowList, Rows
from ndbatch.foreign import package_of
from ndbatch.sources.hdf5.encodings import name
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.watched import WatchedPath
from ndbatch.storage.bytes import absolute, changed, read_stretches, request_from_file, stamp
from ndbatch.storage.layout import DamagedChunk
from ndbatch.text import printable

#: h5py's re-entrant lock around libhdf5, which is not thread-safe. Some of h5py's low-level calls,
#: such as `read_direct_chunk`, do not take it themselves.
H5PY_LOCK = h5py._objects.phil

T = TypeVar("T")

# The last two are from a compressed stream that is cut short or damaged.
_FAILED_READS = (OSError, RuntimeError, EOFError, zlib.error)

if hasattr(os, "register_at_fork"):
    # A child forked while one of our threads is inside h5py would inherit its lock, taken for
    # good. Newer versions of h5py guard against that themselves.
    os.register_at_fork(
        before=H5PY_LOCK.acquire,
        after_in_parent=H5PY_LOCK.release,
        after_in_child=H5PY_LOCK.release,
    )


class Handle:
    """A dataset in a file that stays open. `opened_by_us` is that file, if it is ours to close."""

    held_open, remote = True, False

    def __init__(self, dataset: Any, opened_by_us: Any = None) -> None:
        self._opened_by_us = opened_by_us
        #: For building a source. Reading it goes through `opened`.
        self.dataset = dataset
        file = dataset.file  # For an external link, this is the file that holds the data.
        self._name, self.shape = name(dataset), getattr(dataset, "shape", None) or ()
        self.identity: Hashable = file.id.fileno
        self.driver: str = file.driver
        # `file.mode` will not do: a SWMR reader says "r" while chunks move.
        self.read_only: bool = file.id.get_intent() == h5py.h5f.ACC_RDONLY
        self.user_block: int = file.userblock_size
        # What to ask for the file's size: libhdf5's own descriptor, or else a path.
        self._target: int | str | None = None
        if self.lends_descriptor and self.held_open:
            self._target = file.id.get_vfd_handle()
        elif self.driver == "stdio" or not self.held_open:
            self._target = absolute(file.filename)
        self._stat = self._stat_now()
        stream = file_object(file) if self.driver == "fileobj" else None
        self._measure = None if stream is None else size_of_file_object(stream)
        # One that can be written may rightly be edited, as a writable file may.
        self._stream = None if getattr(stream, "writable", bool)() else stream
        self._stream_stamp = _stamp_of(self._stream)
        self._members = [
            WatchedPath(self._name, path) for path in self.read_only * members_of(file)
        ]
        self._size = self._size_of(self._stat)
        #: The other files that hold its values, if there are any.
        self.linked: LinkedFiles | None = None
        if self._size is not None and self._size < (believed := file.id.get_filesize()):
            follows_a_writer = file.id.get_intent() & h5py.h5f.ACC_SWMR_READ
            if self.read_only or (follows_a_writer and is_cut(dataset, 0, self._size)):
                raise self._shrunk(believed, self._size)
            if isinstance(self._target, int):
                stated = stated_size(self._target, self.user_block)
                if was_cut(dataset, stated, self._size):
                    raise self._shrunk(stated or believed, self._size)

    def __str__(self) -> str:
        return self._name

    @property
    def file_size(self) -> int:
        """The size that the file had when we were given it."""
        return self._stat.st_size if self._stat else 0

    @property
    def notices_writes(self) -> bool:
        """Whether `check` can tell that it has been rewritten. With a file object it cannot."""
        return self._stat is not None

    @property
    def lends_descriptor(self) -> bool:
        """Whether `descriptor` works, and libhdf5's addresses are places in that file."""
        return self.driver == "sec2" and os.name == "posix"

    @property
    def addressed(self) -> bool:
        """Whether `read_into` and `request` work."""
        return self.remote or self.lends_descriptor

    def check(self) -> None:
        """Raise if the file has been closed, cut short or rewritten.

        Another process's `h5py.File(path, "w")` fails on the lock, but has emptied the file by
        then. A map of it would die of SIGBUS, and h5py would return zeros.
        """
        # In this order, since another thread may note a later size, of a file that is growing.
        before, now = self._size, self._stat_now()
        if not self.dataset.id.valid:
            raise self._closed()
        if (size := self._size_of(now)) is not None and before is not None:
            if size < before and (self.read_only or is_cut(self.dataset, before, size)):
                raise self._shrunk(before, size)
            self._size = size
        for member in self._members:
            member.check()
        by_path = size is not None and self.read_only
        if (by_path and now and self._stat and stamp(now) != stamp(self._stat)) or (
            self._stream_stamp and _stamp_of(self._stream) not in (None, self._stream_stamp)
        ):
            raise OSError(
                f"Cannot read {self}: the file has been written to since the iterator was "
                "built. Open it again, and build a new iterator."
            )

    def close(self) -> None:
        """Close the file, unless it is the user's."""
        if self._opened_by_us is not None:
            release([self.dataset.id, self._opened_by_us.id])

    def damaged(self, corner: tuple[int, ...], fault: Exception) -> DamagedChunk:
        """Return the error for a chunk that does not decode."""
        return DamagedChunk(
            f"Cannot read {self}: the chunk at {corner} is damaged ({fault}). Restore the file, "
            "or leave those rows out with rows=."
        )

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """As `Bytes.read_into`, for stretches that the file must have."""
        with self.any_descriptor() as descriptor:
            try:
                if read_stretches(descriptor, offsets, sizes, out) < len(out):
                    raise OSError(errno.EIO, "the file ends too soon")
            except OSError as error:
                self.check()
                raise OSError(error.errno, f"Cannot read {self}: {error}") from None
        return len(out)

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """As `Bytes.will_need`."""
        return self.request(np.array(offsets), np.add(offsets, sizes))

    def request(self, starts: Rows, stops: Rows) -> int:
        """Ask for stretches of the file. A damaged one may name any, so they are clipped."""
        with self.any_descriptor() as descriptor:
            size = self.file_size
            return request_from_file(descriptor, starts.clip(0, size), stops.clip(0, size))

    def stamp(self) -> Hashable:
        """Return the file's stamp when we were given it. `check` refuses any other."""
        return self._stat and stamp(self._stat)

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """Lend a descriptor of our own for the very file that the dataset is in."""
        assert self._stat is not None
        self.check()
        # A file object, unlike a bare number, closes itself if Ctrl-C lands just as it is opened.
        with self._open() as file:
            # The number of libhdf5's descriptor means another file once this one is closed.
            if not os.path.samestat(os.fstat(file.fileno()), self._stat):
                self.check()
                raise self._closed()
            yield file.fileno()

    @contextmanager
    def any_descriptor(self) -> Iterator[int]:
        """Lend a descriptor for reads at given offsets, which count only if this then returns.

        libhdf5's own saves three system calls. If the file is closed meanwhile, that number may
        mean another file, so the check comes afterwards. A map must not use it, since it would
        keep libhdf5's file lock.
        """
        if not isinstance(self._target, int):
            with self.descriptor() as descriptor:
                yield descriptor
            return
        if not self.dataset.id.valid:
            raise self._closed()
        yield self._target
        self.check()

    @contextmanager
    def opened(self, rows: tuple[int, RowList] | None = None) -> Iterator[Any]:
        """Lend the dataset under h5py's lock, and check its files before and after.

        `rows` are an axis and the ascending places on it that are read, if those are not all.
        """
        self.check()
        try:
            with H5PY_LOCK, self._dataset() as dataset:
                if not self.read_only and any(map(int.__lt__, dataset.shape, self.shape)):
                    raise OSError(
                        f"it has shrunk to shape {dataset.shape}. Build a new iterator after "
                        "resizing it."
                    )
                try:
                    yield dataset
                finally:  # It explains a failed read too.
                    if self.linked is not None:
                        self.linked.check(dataset, rows)
        except Exception as error:
            self.check()
            if isinstance(error, _FAILED_READS) and str(self) not in str(error):
                raise OSError(f"Cannot read {self}: {printable(error)}") from error
            raise
        self.check()

    def reading(self, function: Callable[[], T], request: Callable[[], object] = int) -> T:
        """Return what a function reads through h5py. `request` asks for the bytes that it needs.

        Over a remote file it may be called several times.
        """
        return function()

    def read(self, key: tuple[slice, ...]) -> Any:
        """Return `dataset[key]`, read by h5py."""

        def read() -> Any:
            with self.opened() as dataset:
                return dataset[key]

        return self.reading(read)

    def stored(self, offset: int, size: int) -> memoryview:
        """Return a stretch of the file, or as much of it as there is."""
        room = memoryview(bytearray(max(0, min(size, self.file_size - offset))))
        return room[: self.read_into([offset], [len(room)], room)]

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        yield self.dataset

    def _open(self) -> FileIO:
        # Not by name, which points elsewhere after `chdir` or `os.replace`.
        assert isinstance(self._target, int)
        try:
            return FileIO(f"/proc/self/fd/{self._target}")
        except OSError:
            self.check()
            return FileIO(os.dup(self._target))  # Second best: it shares libhdf5's file lock.

    def _stat_now(self) -> os.stat_result | None:
        try:
            return None if self._target is None else os.stat(self._target)
        except OSError:
            return None

    def _size_of(self, now: os.stat_result | None) -> int | None:
        """Return the file's size, if that can be known."""
        if self._measure is not None:
            with H5PY_LOCK:
                return self._measure()
        return now.st_size if now and self._stat and os.path.samestat(now, self._stat) else None

    def _shrunk(self, before: int, after: int) -> OSError:
        return OSError(
            f"Cannot read {self}: the file has shrunk from {before} to {after} bytes. Restore it, "
            "and do not write to it while it is read."
        )

    def _closed(self) -> ValueError:
        return ValueError(
            f"Cannot read {self}: the file has been closed. Keep it open for as long as the "
            "iterator is used."
        )


class _ReopenedHandle(Handle):
    """A dataset in a file that is closed between reads, and must be unchanged at each."""

    held_open = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._key = dataset.name

    def check(self) -> None:
        now, then = self._stat_now(), self._stat
        if not (now and then and os.path.samestat(now, then) and stamp(now) == stamp(then)):
            raise changed(str(self))

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        with h5py.File(self._target, "r") as file:
            yield file[self._key]

    def _open(self) -> FileIO:
        assert isinstance(self._target, str)
        return FileIO(self._target)


class _FoundHandle(Handle):
    """A dataset or a group that other code reads, and may close or drop."""

    def __init__(self, title: str, item: Any) -> None:
        super().__init__(item)
        if isinstance(item, h5py.Dataset) and (item.is_virtual or item.external):
            self.linked, self.identity = LinkedFiles(item), id(item)
        self._name, self._item = f"{title}, {self._name}", weakref.ref(item)
        self.dataset = weakref.proxy(item)

    def check(self) -> None:
        with H5PY_LOCK:
            if item := self._item():
                super().check()
                try:
                    if self.linked is not None:
                        self.linked.check(item, None)
                except OSError as error:
                    raise OSError(f"Cannot read {self}: {printable(error)}") from None


def open_objects() -> Iterator[tuple[Any, Any]]:
    """Yield the identifiers of each open object and of its file. Hold h5py's lock."""
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
    for own in h5py.h5f.get_obj_ids(types=kinds):
        yield own, h5py.h5i.get_file_id(own)


def release(identifiers: Sequence[Any]) -> None:
    """Close these. libhdf5 closes a file by itself once its last object is released."""
    with H5PY_LOCK:  # `File.close` would look at every h5py object that there is.
        for own in identifiers:
            while own.valid:
                h5py.h5i.dec_ref(own)


def watched_files(title: str, item: Any) -> list[Handle]:
    """Return what watches the file of an h5py object that is read by other code."""
    with H5PY_LOCK:
        return [_FoundHandle(title, item)] if item else []


@contextmanager
def reopening(file: Any) -> Iterator[Callable[[Any], Handle]]:
    """Lend a maker of handles that outlive `file`, and then close it."""
    handles: list[Handle] = []

    def hold(dataset: Any) -> Handle:
        handles.append(_ReopenedHandle(dataset))
        return handles[-1]

    with file:
        yield hold
    for handle in handles:
        del handle.dataset  # h5py walks over all its objects, dead ones too, at every close.


def _stamp_of(stream: Any) -> tuple[int, int] | None:
    """Return the stamp of the file beneath a Python file object, if there is one."""
    try:
        return stamp(os.fstat(stream.fileno()))
    except (AttributeError, OSError, ValueError):
        return None


# --------------------------------------------------------------------------------------------------
# Telling whether an open file that may rightly change in size has been cut short.

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SPLIT_ENDINGS = ("-m.h5", "-r.h5", ".meta", ".raw")


def file_object(file: Any) -> Any:
    """Return the Python object that an h5py file reads from, or None if it cannot be reached."""
    try:
        # h5py has no way to ask for the object, but gives libhdf5 its address.
        ask = ctypes.CDLL(h5py.h5p.__file__).H5Pget_driver_info
    except (AttributeError, OSError):
        return None
    ask.argtypes, ask.restype = [ctypes.c_int64], ctypes.c_void_p
    access = file.id.get_access_plist()
    if not (address := ask(access.id)):
        return None
    return ctypes.cast(address, ctypes.py_object).value


def size_of_file_object(stream: Any) -> Callable[[], int] | None:
    """Return what measures such an object. Call that under h5py's lock.

    h5py seeks before each read, so this may move the position.
    """

    def size() -> int:
        stream.seek(0, os.SEEK_END)
        return int(stream.tell())

    # To find its end, a compressed stream is decoded whole.
    return (
        None
        if package_of(type(stream)) in ("bz2", "compression", "gzip", "lzma", "zipfile")
        else size
    )


def members_of(file: Any) -> list[str]:
    """Return the files of one that the `family` or the `split` driver has opened."""
    if file.driver == "family":
        names = (file.filename % number for number in itertools.count())
        return list(itertools.takewhile(os.path.isfile, names))
    endings = _SPLIT_ENDINGS if file.driver == "unknown" else ()
    return [path for ending in endings if os.path.isfile(path := file.filename + ending)]


def stated_size(path: str | int, user_block: int = 0) -> int:
    """Return the size that a file had at its last flush, by its superblock, or else 0."""
    if isinstance(path, int):
        block = os.pread(path, 64, user_block)
    else:
        with open(path, "rb") as file:
            block = file.read(64)
    if len(block) < 64 or not block.startswith(SIGNATURE):
        return 0
    # The end of the file is the third address in every version of the superblock.
    first, width = (12, block[9]) if block[8] > 1 else (24 + 4 * block[8], block[13])
    return int.from_bytes(block[first + 2 * width :][:width], "little")


def was_cut(dataset: Any, stated: int, size: int) -> bool:
    """Say whether a writable file lacks values of `dataset` that it had at its last flush.

    A file that was never flushed is shorter than it states, but had no values then.
    """
    return not size or (size < stated and _stores_between(dataset, size, stated))


def is_cut(dataset: Any, before: int, size: int) -> bool:
    """Say whether a file that has shrunk from `before` to `size` has lost values of `dataset`.

    libhdf5 itself shortens a file that it writes. What it believes the size to be also counts what
    it has not written yet, so where that has changed, the dataset's own storage decides.
    """
    file = dataset.file
    if size >= (believed := file.id.get_filesize()):
        return False
    if believed == before or not size:  # Then it was not libhdf5 that shortened it.
        return True
    return _stores_between(dataset, size, math.inf)


def _stores_between(dataset: Any, low: int, high: float) -> bool:
    """Say whether any of a dataset's stored bytes are between these places in its file."""
    if not isinstance(dataset, h5py.Dataset):
        return False
    try:
        if dataset.chunks is None:
            start = dataset.id.get_offset() or 0
            return bool(start < high and start + dataset.id.get_storage_size() > low)
        # Before HDF5 2, addresses count from the end of the user block.
        base = dataset.file.userblock_size * (h5py.version.hdf5_version_tuple < (2,))
        return bool(
            dataset.id.chunk_iter(lambda c: low - c.size < c.byte_offset + base < high or None)
        )
    except (AttributeError, OSError, RuntimeError):  # The index of chunks was cut off too.
        return True
