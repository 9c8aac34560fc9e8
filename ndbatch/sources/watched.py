"""Files that another library reads for us, or has mapped into memory.

Once such a file is cut short, the library gives zeros, and a map kills the process.
"""

from __future__ import annotations

import bisect
import mmap
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Column
from ndbatch.sources.protocol import File, Reshape, Source, Strided
from ndbatch.storage.bytes import map_of, whole_of


class _Watched:
    """A `File` that is not ours to close, and that may rightly be edited."""

    held_open, notices_writes = True, False
    identity: Hashable

    def __init__(self, title: str, name: object, least: int) -> None:
        self._title, self._name, self._least = title, name, least

    def close(self) -> None:
        """Leave it open."""

    def stamp(self) -> None:
        """It has none."""

    def _require(self, size: int) -> None:
        if size < self._least:
            raise OSError(
                f"Cannot read {self._title}: {self._name} has been cut to {size} bytes, and needs "
                f"{self._least}. Restore it, and do not write it anew while it is read."
            )


class WatchedPath(_Watched):
    """A file that is held open, and needs `least` bytes. By default those are what it has now."""

    def __init__(self, title: str, path: str, least: int | None = None) -> None:
        self._path, self._stat = os.path.realpath(path), os.stat(path)
        super().__init__(title, repr(path), self._stat.st_size if least is None else least)
        self.identity = self._path, self._least

    def check(self) -> None:
        """Raise if it is too short. An open file outlives its name."""
        try:
            now = os.stat(self._path)
        except OSError:
            return
        if os.path.samestat(now, self._stat):
            self._require(now.st_size)


class _WatchedMap(_Watched):
    def __init__(self, title: str, name: object, pages: mmap.mmap, least: int) -> None:
        super().__init__(title, name, least)
        self._pages, self.identity = pages, id(pages)

    def check(self) -> None:
        self._require(self._pages.size())


def files_mapped_by(title: str, array: Array) -> list[File]:
    """Return the file that an array is a map of, if it is one of Python's maps."""
    if (pages := map_of(array)) is None:
        return []
    try:
        pages.size()
    except OSError:  # It is a map of no file.
        return []
    array = whole_of(array)
    offset, name = getattr(array, "offset", None) or 0, getattr(array, "filename", None)
    least = offset - offset % mmap.ALLOCATIONGRANULARITY + len(pages)
    return [_WatchedMap(title, repr(str(name)) if name else "its mapped file", pages, least)]


def files_mapped_at(title: str, addresses: Sequence[int]) -> list[File]:
    """Return the files that these addresses are in maps of. Only Linux tells."""
    if not addresses or not (table := Path("/proc/self/maps")).exists():
        return []
    lines, files = table.read_bytes().splitlines(), list[File]()
    starts = [int(line[: line.index(b"-")], 16) for line in lines]
    for number in {bisect.bisect(starts, address) - 1 for address in addresses}:
        span, _, offset, _, _, *name = os.fsdecode(lines[number]).split(maxsplit=5)
        if name and os.path.isfile(name[0]):
            # The file ends somewhere in the map's last page.
            end = int(offset, 16) + int(span.partition("-")[2], 16) - starts[number]
            with suppress(OSError):
                least = max(end - mmap.PAGESIZE + 1, min(end, os.path.getsize(name[0])))
                files.append(WatchedPath(title, name[0], least))
    return files


def watched(source: Source, files: Sequence[File]) -> Source:
    """Return a source in which any row is cheap to reach, with `files` checked before each read."""
    if not files:
        return source
    return (
        _WatchedArray(source, files) if isinstance(source, Strided) else _WatchedRows(source, files)
    )


class _WatchedRows(Source):
    def __init__(self, inner: Source, files: Sequence[File]) -> None:
        super().__init__(inner.spec, inner.hints, reads=[inner, *files], pieces=inner.pieces)
        self._inner = inner

    def take(self, rows: Rows) -> Column:
        self.check(closed_files=True)
        return self._inner.take(rows)

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._inner.request(starts, stops)


class _WatchedArray(_WatchedRows, Strided):
    _inner: Strided

    def array(self) -> Array:
        self.check(closed_files=True)
        return self._inner.array()

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return self._inner.request_reshaped(reshape, starts, stops)
