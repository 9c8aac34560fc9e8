"""A cache's files: writing them so that a copy is whole or absent, and mapping them again.

A copy is a folder of raw arrays and a manifest. The manifest is removed first and written last, and
nothing counts without it. Arrays are never rewritten in place, so a map of an old one stays valid.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ndbatch.arrays import Array, index_dtype
from ndbatch.columns import Column, Csr, DenseSpec, RaggedRows, dense_array
from ndbatch.sources import Source
from ndbatch.sources.mapped_file import MappedArray, MappedFile, MappedMatrix, mapped_ragged
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin, Outline
from ndbatch.storage.bytes import stamp
from ndbatch.views.recipe import Recipe
from ndbatch.views.stored import Stored, Wanted, narrowed
from ndbatch.workers import Call, ThreadPool

_FORMAT = 1
# File systems keep times in steps, of up to 2 seconds. A write must not fall in the build's own.
_BACKDATED_NS = 4 * 10**9
_FLUSHED_BLOCKS = 16
_MANIFEST, _UNFINISHED = "manifest.json", "manifest.tmp"
_ARRAYS = {
    "dense": ("values.bin",),
    "sparse": ("values.bin", "indices.bin", "lengths.bin"),
    "ragged": ("values.bin", "lengths.bin"),
}


@dataclass(frozen=True, eq=False)
class CopyFolder:
    """Where one view's copy is. It is stale unless it was made from sources in this `state`."""

    path: Path
    state: str
    outline: Outline

    def is_whole(self) -> bool:
        """Say whether the copy is there, fresh, of this format, and as it was written."""
        with suppress(OSError, ValueError, RecursionError):
            return bool(json.loads((self.path / _MANIFEST).read_bytes()) == self._manifest())
        return False

    def lock(self) -> AbstractContextManager[Any]:
        """Return the lock for building it. The system releases that if its holder is killed."""
        from filelock import FileLock  # It takes longer to import than all of this package.

        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "lock")

    def clear(self) -> None:
        """Remove the files that a copy has, and no others."""
        for name in (_MANIFEST, _UNFINISHED, *_ARRAYS["sparse"]):
            (self.path / name).unlink(missing_ok=True)

    def write(self, columns: Iterable[Column]) -> None:
        """Write the copy of these rows, or leave nothing."""
        try:
            with ExitStack() as stack:
                names = _ARRAYS[self.outline.kind]
                files = [stack.enter_context((self.path / name).open("xb")) for name in names]
                self._append(files, columns)
                for file in files:
                    _flush(file)
            for path in (self.path / name for name in names):
                os.utime(path, ns=(path.stat().st_mtime_ns - _BACKDATED_NS,) * 2)
            with (self.path / _UNFINISHED).open("xb") as manifest:
                manifest.write(json.dumps(self._manifest()).encode())
                _flush(manifest)
            (self.path / _UNFINISHED).replace(self.path / _MANIFEST)
        except BaseException:
            self.clear()
            raise

    def open(self, title: str, held_open: bool) -> Source:
        """Return the copy's rows."""
        outline = self.outline
        gone = OSError(
            f"Cannot read {title}: its copy in {str(self.path)!r} has been removed, written to or "
            "replaced. Call .cache() again."
        )
        if not self.is_whole():
            raise gone
        files = [MappedFile(str(self.path / name), held_open) for name in _ARRAYS[outline.kind]]
        # Another process may have begun to build it again while the files were opened.
        if not (self.is_whole() and all(file.is_current() for file in files)):
            raise gone
        if outline.kind == "dense":
            return MappedArray(files[0], DenseSpec(outline.shape, outline.dtype))
        lengths = files.pop().array(np.dtype(np.int64))
        if outline.kind == "ragged":
            return mapped_ragged(files[0], lengths, outline)
        return MappedMatrix(title, files, lengths, outline)

    def _append(self, files: Sequence[IO[bytes]], columns: Iterable[Column]) -> None:
        """Write the rows. A thread sends them to the disk meanwhile, so the last flush is short."""
        flushes: list[Call[None]] = []
        with closing(ThreadPool(1)) as pool:
            for number, column in enumerate(columns, 1):
                for file, array in zip(files, self._arrays(column), strict=True):
                    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                if not number % _FLUSHED_BLOCKS:
                    flushes += [pool.submit(partial(os.fsync, file.fileno())) for file in files]
            for flush in flushes:  # The system reports a failed write only once.
                pool.result(flush)

    def _manifest(self) -> dict[str, Any]:
        stamps = {name: [*stamp((self.path / name).stat())] for name in _ARRAYS[self.outline.kind]}
        return {"format": _FORMAT, "state": self.state, "files": stamps}

    def _arrays(self, column: Column) -> list[Array]:
        if isinstance(column, Csr):
            column.make_canonical()
            indices = column.indices.astype(index_dtype(self.outline.shape[1]), copy=False)
            return [column.data, indices, np.diff(column.pointers).astype(np.int64)]
        if isinstance(column, RaggedRows):
            return [column.end_to_end(), (column.stops - column.starts).astype(np.int64)]
        return [dense_array(column).astype(self.outline.dtype, copy=False)]


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


class Copy(Stored):
    """The rows in a cache."""

    def __init__(self, name: str, folder: CopyFolder, source: Recipe) -> None:
        super().__init__(name, replace(folder.outline, nullable=False))
        self._folder, self._meaning = folder, source.meaning(labels=True)
        self.paths = source.stored.paths

    def _labelled(self) -> Meaning:
        return self._meaning

    def open(self, title: str, wanted: Wanted) -> Source:
        return narrowed(title, self._folder.open(title, wanted.held_files > 0), wanted)

    def origin(self) -> Origin:
        return Origin([str(self._folder.path)], [str(self._folder.path / _MANIFEST)])
