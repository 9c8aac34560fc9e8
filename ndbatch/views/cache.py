"""`View.cache`: finding a view's copy, or building it."""

from __future__ import annotations

import errno
import hashlib
import json
import mmap
import os
import shutil
from collections.abc import Generator, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ndbatch.arrays import Array, DType, Rows, holds_numbers, index_dtype, pointers_for
from ndbatch.columns import Column, Csr, CsrSpec, RaggedRows, dense_array
from ndbatch.reading.reader import scan_view
from ndbatch.reading.store import sampled_share
from ndbatch.sources import Source, SourceView
from ndbatch.sources.matrix import check_indices, check_pointers
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.memory import ArraySource, ColumnSource, ragged_source
from ndbatch.sources.outline import UNSTAMPED, Origin, Outline, Stamps
from ndbatch.sources.protocol import Hints
from ndbatch.sources.watched import watched
from ndbatch.storage.bytes import absolute, map_bytes, stamp
from ndbatch.text import progress_bar
from ndbatch.views.open import open_recipes
from ndbatch.views.recipe import Recipe, Stored, Wanted, narrowed
from ndbatch.views.row_maps import SingleRows
from ndbatch.workers import Call, ThreadPool

# The errors that are the folder's fault.
_FOLDER_FAULTS = {"EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT", "EFBIG", "ENOTDIR", "EEXIST"}
# Below this size, the bound on chosen sparse columns will do for their size.
_UNSAMPLED_BYTES = 2**26


def cached(recipe: Recipe, folder: Any, key: Any) -> Recipe:
    """Return the recipe for an uncompressed copy of `recipe`."""
    _check(recipe, folder, key)
    name, files = recipe.stored.known_by()
    if (files is None or UNSTAMPED in files) and key is None:
        raise ValueError(
            f"No file's size and time would tell a cache of every change to {recipe.name}. Pass "
            "key='v1', say, and change the key with the data, or with any function of map()."
        )
    if not len(recipe.rows):
        return recipe
    ascending, places = recipe.ascending()
    identity = hashlib.sha256(json.dumps([name, recipe.digest.hex(), key]).encode()).hexdigest()
    root = Path(absolute(os.path.expanduser(os.fsdecode(folder))))
    state = _state(ascending, files)
    copy = CopyFolder(root / f"ndbatch-{identity[:24]}", state, ascending.outline)
    if not copy.is_whole():
        try:
            with copy.lock():
                if not copy.is_whole():  # Another process may have built it meanwhile.
                    _build(copy, ascending, files)
        except OSError as error:
            if errno.errorcode.get(error.errno or 0) not in _FOLDER_FAULTS:
                raise
            raise OSError(
                error.errno,
                f"Cannot cache {recipe.name} in {str(root)!r}: {error.strerror}. Pass a folder "
                "that can be written, and has room.",
            ) from None
    found = Recipe.of(Copy(f"{recipe.name}.cache()", copy, recipe))
    if places is not None:
        found = found.then("[<in its order>]", rows=SingleRows(places))
    return found.divided_as(recipe)


def _check(recipe: Recipe, folder: Any, key: Any) -> None:
    if not isinstance(folder, str | bytes | os.PathLike):
        raise TypeError(f"folder={folder!r} is not a path. Pass one such as '/scratch'.")
    if not isinstance(key, str | int | None):
        raise TypeError(f"key={key!r} is not a string. Pass one such as 'v1'.")
    if recipe.stored.shapes:
        raise ValueError(
            f"{recipe.name} is made of rows of different shapes, and a copy has one. Cache each by "
            "itself, as v[[n]].cache(folder).patches(...), and concat() those."
        )
    if recipe.windows or recipe.patches is not None:
        kind = "windows" if recipe.patches is None else "patches"
        raise ValueError(
            f"{recipe.name} is {kind}, and a copy would hold each value once for every one that it "
            f"is in. Cache first, as in v.cache(folder).{kind}(...)."
        )
    if not holds_numbers(recipe.dtype):
        remedy = (
            "Choose its fields of numbers first."
            if recipe.dtype.names
            else "For labels, use .encode() first."
        )
        raise TypeError(
            f"{recipe.name} has the dtype {recipe.dtype}, and a cache holds only numbers. {remedy}"
        )


def _state(recipe: Recipe, files: Stamps | None) -> str:
    """Return what changes when a copy goes stale."""
    stamps = [(f, stamp(os.stat(f))) if isinstance(f, str) else f for f in files or ()]
    return hashlib.sha256(
        json.dumps([stamps, str(recipe.outline), repr(recipe.categories)]).encode()
    ).hexdigest()


def _build(copy: CopyFolder, recipe: Recipe, files: Stamps | None) -> None:
    copy.clear()
    (view,) = open_recipes([(recipe.name, recipe)])
    with closing(view):
        size, free = _expected_bytes(view), shutil.disk_usage(copy.path).free
        if size > free:
            lack = f"it takes {size / 1e6:,.1f} MB, and the free space is {free / 1e6:,.1f} MB"
            raise OSError(errno.ENOSPC, lack)

        def columns() -> Generator[Column, None, None]:
            bar = progress_bar("caching", len(recipe.rows), "row", delay=0)
            with closing(scan_view(view)) as blocks, bar as advance:
                for column in blocks:
                    yield column
                    advance(column.count())
            if _state(recipe, files) != copy.state:
                raise OSError(f"{recipe.name} changed while it was cached. Open it again.")

        with closing(columns()) as blocks:
            copy.write(blocks)


def _expected_bytes(view: SourceView) -> int:
    spec, stored = view.spec, view.source.spec
    size, rows = spec.bytes_of(range(spec.shape[0])), range(stored.shape[0])
    if size < _UNSAMPLED_BYTES or not (isinstance(stored, CsrSpec) and stored.bounded):
        return size
    whole = stored.bytes_of(rows) * spec.shape[0] / len(rows)
    return min(size, int(whole * sampled_share(view.source, rows)))


# --------------------------------------------------------------------------------------------------
# A cache's files: writing them so that a copy is whole or absent, and mapping them again.
#
# A copy is a folder of raw arrays and a manifest. The manifest is removed first and written last,
# and nothing counts without it. Arrays are never rewritten in place, so a map of an old one stays
# valid.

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
            array = files[0].array(outline.dtype).reshape(outline.shape)
            return watched(ArraySource(array, hints=_HINTS), files)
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


# --------------------------------------------------------------------------------------------------
# Raw arrays in files of our own, through memory maps.

_HINTS = Hints("memory map of its cache", paged=True, stable=True, threads=2, cached=True)


class MappedFile:
    """A whole file. Unless it is `held_open` it takes no descriptor, and gets no requests."""

    notices_writes = held_open = True

    def __init__(self, path: str, held_open: bool) -> None:
        self._path = path
        self.identity: Hashable = path
        with open(path, "rb") as file:
            self._stat = os.fstat(file.fileno())
            self._bytes = np.empty(0, np.uint8)
            if self._stat.st_size and (held_open or os.name != "posix"):
                self._bytes = np.frombuffer(
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8
                )
            elif self._stat.st_size:
                self._bytes = map_bytes(file.fileno(), 0, self._stat.st_size)

    def array(self, dtype: DType) -> Array:
        """Return its values."""
        return np.ndarray(len(self._bytes) // max(1, dtype.itemsize), dtype, self._bytes)

    def is_current(self) -> bool:
        """Say whether the path still leads to this file, as it was when it was mapped."""
        now = os.stat(self._path)
        return os.path.samestat(now, self._stat) and stamp(now) == stamp(self._stat)

    def check(self) -> None:
        """Raise if it has been written to. If it was cut short, its map would die of SIGBUS."""
        try:
            now = os.stat(self._path)
        except OSError:
            return  # A map outlives its file's name.
        if stamp(now) != stamp(self._stat) and os.path.samestat(now, self._stat):
            raise OSError(
                f"Cannot read {self._path!r}: it has been cut short or written to. Call "
                ".cache() again."
            )

    def stamp(self) -> None:
        """It needs none, since `check` refuses any change."""

    def close(self) -> None:
        """Its map ends with the last array that uses it."""


def mapped_ragged(file: MappedFile, lengths: Rows, outline: Outline) -> Source:
    """Return rows of these `lengths`."""
    pointers = pointers_for(lengths)
    values = file.array(outline.dtype).reshape(pointers[-1], *outline.shape[2:])
    rows = ragged_source(values, pointers, np.array(outline.pad_value, outline.dtype))
    return ColumnSource(rows.spec, rows.column, _HINTS, [file])


class MappedMatrix(ColumnSource):
    """Sparse rows of these `lengths`, whose indices are sorted and have no duplicates."""

    spec: CsrSpec

    def __init__(
        self, title: str, files: list[MappedFile], lengths: Rows, outline: Outline
    ) -> None:
        pointers = pointers_for(lengths)
        pointers = pointers.astype(index_dtype(pointers[-1], *outline.shape))
        spec = CsrSpec(outline.shape, outline.dtype, pointers, outline.sparse_class)
        data, indices = (
            files[0].array(spec.working_dtype),
            files[1].array(index_dtype(spec.shape[1])),
        )
        check_pointers(title, pointers, spec.shape[0], min(len(data), len(indices)))
        super().__init__(spec, Csr(spec, data, indices, pointers, canonical=True), _HINTS, files)
        self._title = title

    def take(self, rows: Rows) -> Column:
        column = super().take(rows)
        assert isinstance(column, Csr)
        indices = column.indices
        if len(indices) and indices.view(f"u{indices.itemsize}").max() >= self.spec.shape[1]:
            check_indices(self._title, indices, self.spec.shape[1])  # Negative ones look large.
        return column
