"""HDF5 files at URLs. libhdf5 reads only bytes that are here already.

h5py holds its global lock while a file object reads. To wait for a server there would stop every
other thread's HDF5, and deadlock if the network's own thread freed an h5py object. So a read of
bytes that are not here fails, and is noted. They are fetched without the lock, and the work that
needed them is tried again.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import h5py
import numpy as np

from ndbatch.arrays import Rows, consecutive, disjoint, ranges
from ndbatch.sources.hdf5 import encodings
from ndbatch.sources.hdf5.handle import (
    H5PY_LOCK,
    SIGNATURE,
    Handle,
    file_object,
    open_objects,
    release,
)
from ndbatch.sources.named import HEAD_BYTES, SeenFile

T = TypeVar("T")

# The nodes of a chunk index take 2 to 3 KB, and lie among the chunks. Larger pages would waste.
_PAGE = 2**10
# A miss fetches `HEAD_BYTES`, or twice as much as the last if it follows that, up to this.
_MOST_AHEAD_BYTES = 2**25
# A longer read while a file is opened is taken for values, and is not kept.
_MOST_METADATA_BYTES = 2**16
# A version 1 B-tree's node has a header, and then keys with a child's address after each. Those of
# an index of chunks have room for 64 children, and the leaves of a group's take this much.
_TREE, _TREE_HEADER, _CHUNK_CHILDREN, _GROUP_LEAF_BYTES = b"TREE", 24, 64, 328
_thread = threading.local()
_FILE_OBJECTS: weakref.WeakSet[_FileObject] = weakref.WeakSet()


@dataclass
class _Work:
    """What the tries of some functions have fetched, and what the last ones lacked."""

    owner: Pages
    pages: dict[int, bytes] = field(default_factory=dict)
    #: Stretches that libhdf5 read, and that were requested ahead of it.
    missed: list[tuple[int, int]] = field(default_factory=list)
    requested: list[tuple[Rows, Rows]] = field(default_factory=list)
    #: The inner nodes of B-trees that libhdf5 has read. It will go on to their children.
    nodes: set[bytes] = field(default_factory=set)
    #: Where the last miss's fetch ended, and its size.
    last: tuple[int, int] = (-1, 0)
    #: The h5py file that is being opened, if one is.
    file: Any = None

    @property
    def lacks(self) -> int:
        return len(self.missed) + len(self.requested)


class Pages:
    """The metadata of a remote file, as far as it has been needed."""

    def __init__(self, file: SeenFile) -> None:
        self.file, self._kept = file, _paged(file.head)
        # Addresses count from the superblock.
        self._base = max(0, file.head.find(SIGNATURE))

    def opening(
        self, names: Sequence[str], function: Callable[[Any, str], T], opener: Callable[[Any], Any]
    ) -> list[T]:
        """Return `function(file, name)` for each name. They wait for their bytes together."""

        def tried(name: str, work: _Work) -> T:
            lacked, work.file = work.lacks, work.file or opener(_FileObject(self))
            try:
                return function(work.file, name)
            finally:  # libhdf5 may remember a failure.
                work.file = work.file if work.lacks == lacked else None

        return self._finished([partial(tried, name) for name in names], opening=True)

    def reading(self, function: Callable[[], T], request: Callable[[], object]) -> T:
        """Return what a function reads of an open dataset. `request` says what it will need."""

        def tried(work: _Work) -> T:
            lacked = work.lacks
            request()
            if work.lacks > lacked:
                raise OSError("Some of its bytes have not been fetched yet.")
            return function()

        return tried(work) if (work := self._work) else self._finished([tried], False)[0]

    def request(self, starts: Rows, stops: Rows) -> int:
        """Ask for the pages of stretches. A function that is being tried only notes them."""
        if (work := self._work) is None:
            starts, stops = self._page_runs(starts, stops)
            sizes = np.minimum(stops * _PAGE, self.file.size) - starts * _PAGE
            return self.file.will_need((starts * _PAGE).tolist(), sizes.tolist())
        if len(absent := self._absent(work, starts, stops)):
            work.requested.append((absent * _PAGE, (absent + 1) * _PAGE))
        return 0

    def read(self, offset: int, size: int) -> bytes:
        """Return a stretch, or raise if it has to be fetched."""
        work, stop = self._work or _Work(self), min(offset + size, self.file.size)
        pages = []
        for number in range(offset // _PAGE, -(-stop // _PAGE)):
            if (page := self._kept.get(number) or work.pages.get(number)) is None:
                work.missed.append((number * _PAGE, stop))
                raise OSError("Some of its bytes have not been fetched yet.")
            pages.append(page)
        data = b"".join(pages)[offset % _PAGE :][: max(0, stop - offset)]
        if data.startswith(_TREE) and data[4:6] != b"\1\0":
            work.nodes.add(data)
        return data

    @property
    def _work(self) -> _Work | None:
        work: _Work | None = getattr(_thread, "work", None)
        return work if work is not None and work.owner is self else None

    def _finished(self, functions: Sequence[Callable[[_Work], T]], opening: bool) -> list[T]:
        work, results = _Work(self), dict[int, T]()
        while True:
            try:
                _thread.work = work
                for place, function in enumerate(functions):
                    lacked = work.lacks
                    try:
                        if place not in results:
                            result = function(work)
                            # h5py, and we, take some failed reads for things that are absent.
                            results |= {place: result} if work.lacks == lacked else {}
                    except Exception:
                        if work.lacks == lacked:
                            raise
            finally:
                _thread.work = None
            if not work.lacks:
                return [results[place] for place in range(len(functions))]
            self._fetch_lacking(work, opening)

    def _fetch_lacking(self, work: _Work, opening: bool) -> None:
        metadata, values = self._children(work.nodes), list(work.requested)
        for start, stop in sorted(set(work.missed)):
            end, size = work.last
            size = min(2 * size, _MOST_AHEAD_BYTES) if 0 <= start - end <= size else HEAD_BYTES
            work.last = (stop := max(stop, start + size)), size
            small = opening and stop - start <= _MOST_METADATA_BYTES
            (metadata if small else values).append((np.array([start]), np.array([stop])))
        work.missed, work.requested, work.nodes = [], [], set()
        while metadata or values:
            fetched = self._fetched(work, metadata + values)
            work.pages |= fetched
            nodes = set()
            for starts, stops in metadata:
                numbers = self._pages_of(starts, stops).tolist()
                self._kept |= {n: fetched[n] for n in numbers if n in fetched}
                # An index of chunks is always listed whole, and a group may be asked for one name.
                for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                    if stop - start < HEAD_BYTES and 0 <= start < self.file.size:
                        nodes.add(self.read(start, stop - start))
            metadata, values = self._children(n for n in nodes if n.startswith(_TREE + b"\1")), []

    def _children(self, nodes: Iterable[bytes]) -> list[tuple[Rows, Rows]]:
        """Return where the children of B-tree nodes lie. A wrong guess only wastes a request."""
        found = []
        for node in (each for each in nodes if len(each) > _TREE_HEADER):
            of_chunks, level, count = node[4], node[5], int.from_bytes(node[6:8], "little")
            key = (len(node) - _TREE_HEADER - 8 * _CHUNK_CHILDREN) // (_CHUNK_CHILDREN + 1)
            key = key if of_chunks else 8
            fits = key > 0 and count * (key + 8) + _TREE_HEADER < len(node)
            if fits and (level or not of_chunks):
                starts = np.ndarray(count, "<i8", node, _TREE_HEADER + key, (key + 8,)) + self._base
                size = len(node) if level else _GROUP_LEAF_BYTES
                starts = starts[(starts >= 0) & (starts < self.file.size)]
                # Only nodes that are new lead further, so a damaged tree cannot lead in a circle.
                starts = starts[[n not in self._kept for n in (starts // _PAGE).tolist()]]
                found += [(starts, starts + size)] * bool(len(starts))
        return found

    def _fetched(self, work: _Work, stretches: list[tuple[Rows, Rows]]) -> dict[int, bytes]:
        numbers = self._absent(work, *map(np.concatenate, zip(*stretches, strict=True)))
        runs = consecutive(numbers)
        starts = [run.start * _PAGE for run in runs]
        sizes = [min(run.stop * _PAGE, self.file.size) - run.start * _PAGE for run in runs]
        self.file.read_into(starts, sizes, room := memoryview(bytearray(sum(sizes))))
        return dict(zip(numbers.tolist(), _paged(room).values(), strict=True))

    def _absent(self, work: _Work, starts: Rows, stops: Rows) -> Rows:
        numbers = self._pages_of(starts, stops).tolist()
        return np.array([n for n in numbers if n not in self._kept and n not in work.pages], int)

    def _pages_of(self, starts: Rows, stops: Rows) -> Rows:
        return ranges(*self._page_runs(starts, stops))

    def _page_runs(self, starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
        starts, stops = (np.clip(ends, 0, self.file.size).astype(int) for ends in (starts, stops))
        filled = stops > starts
        return disjoint(starts[filled] // _PAGE, -(-stops[filled] // _PAGE))


def _paged(data: Any) -> dict[int, bytes]:
    starts = range(0, len(data), _PAGE)
    return {start // _PAGE: bytes(data[start : start + _PAGE]) for start in starts}


class _FileObject:
    """What h5py reads. It takes a file's name from this one's `repr`."""

    def __init__(self, pages: Pages) -> None:
        self._pages, self._position = pages, 0
        _FILE_OBJECTS.add(self)

    def __repr__(self) -> str:
        return self._pages.file.path

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._pages.file.size)[whence]
        return self._position

    def read(self, size: int) -> bytes:
        data = self._pages.read(self._position, size)
        self._position += len(data)
        return data.ljust(size, b"\0")


def is_ours(file: Any) -> bool:
    """Say whether an h5py file reads one of these, whose position a fork does not share."""
    return file.driver == "fileobj" and isinstance(file_object(file), _FileObject)


@atexit.register
def _close_all() -> None:
    """libhdf5 closes what is left once Python has ended, and over a file object that crashes."""
    if _FILE_OBJECTS:
        with H5PY_LOCK:
            release([own for own, file in open_objects() if is_ours(h5py.File(file))])


def is_opening() -> bool:
    """Say whether this thread is opening a remote file."""
    return getattr(getattr(_thread, "work", None), "file", None) is not None


def handle_for(dataset: Any) -> Handle:
    """Return the handle of a dataset in a file that stays open."""
    return RemoteHandle(dataset, _thread.work.owner) if is_opening() else Handle(dataset)


def require_inside(item: Any) -> None:
    """Refuse what a remote file keeps in others. libhdf5 would look here, or in the same file."""
    linked = isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)
    if is_opening() and (linked or item.id.fileno != _thread.work.file.id.fileno):
        raise ValueError(
            f"The {encodings.name(item)} is virtual, external or behind a link to another file, "
            "and those are not followed from a URL. Open the files that hold its values."
        )


class RemoteHandle(Handle):
    """A dataset in a remote file. Its chunks are fetched without libhdf5."""

    remote = True

    def __init__(self, dataset: Any, pages: Pages) -> None:
        require_inside(dataset)
        super().__init__(dataset)
        self._pages, self.held_open = pages, False
        if dataset.chunks:  # All of its index is fetched now, so no later listing can fail.
            dataset.id.get_num_chunks()

    @property
    def file_size(self) -> int:
        return self._pages.file.size

    @property
    def notices_writes(self) -> bool:
        return True

    def check(self) -> None:
        """Each answer is checked, so between reads there is nothing to check."""

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        if getattr(_thread, "work", None) is not None:
            out[:] = b"".join(map(self._pages.read, offsets, sizes))
            return len(out)
        return self._pages.file.read_into(offsets, sizes, out)

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        if getattr(_thread, "work", None) is not None:
            return super().will_need(offsets, sizes)
        return self._pages.file.will_need(offsets, sizes)

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._pages.request(starts, stops)

    def reading(self, function: Callable[[], T], request: Callable[[], object] = int) -> T:
        return self._pages.reading(function, request)
