"""Anything else with `shape`, `dtype` and row indexing, such as a zarr array."""

from __future__ import annotations

import itertools
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    is_number,
    numpy_dtype,
    picked,
    rows_first,
    runs_of,
    spelled_out,
    unmasked,
)
from ndbatch.columns import Column, Dense, DenseSpec
from ndbatch.columns.memory import take_runs
from ndbatch.lazy import cached_property
from ndbatch.sources.behind import files_behind
from ndbatch.sources.layouts import batch_axis
from ndbatch.sources.libraries import is_from, package_of
from ndbatch.sources.protocol import JOB_BYTES, Crop, File, Hints, RowGroups, Source
from ndbatch.sources.tiles import Tile, grid, tiles
from ndbatch.sources.zarr_chunks import ChunkFiles, chunk_files
from ndbatch.sources.zarr_folders import Folder, anchored, is_zarr_array
from ndbatch.storage import Piece
from ndbatch.text import printable

# One lock for all array-likes, since two of them can share a library that is not thread-safe, as
# netCDF4's variables do. It is kept by process, because a fork may inherit one that is taken.
_LOCKS: dict[int, threading.RLock] = {}
_thread = threading.local()
# zarr holds about 2.5 KB of Python objects for each chunk of a read, however small the chunk is.
_LEAST_CHUNK_BYTES = 2**12
# Smaller chunk files are mostly Python's work, which threads cannot share.
_THREADED_CHUNK_BYTES = 2**14
_UNMASK = "Have it give them a value, as numpy's .filled(value) does."
# An error that comes from inside one of these is about a file, unless it is about the index.
_READERS = {"h5py", "netCDF4", "numcodecs", "zarr"}
_WRONG_INDEX = (LookupError, MemoryError, NotImplementedError, TypeError)
_LIBRARIES = {*_READERS, "anndata", "dask", "h5netcdf", "ndbatch", "xarray"}
_is_dask = is_from({"dask"}, {"Array"})
is_xarray = is_from({"xarray"}, {"DataArray", "Variable"})


class SparseRows(Exception):
    """An array-like has answered with a sparse matrix."""


def inside_array_like() -> bool:
    """Say whether this thread is running an array-like, so that no other thread can read one."""
    return getattr(_thread, "inside", False)


@contextmanager
def alone() -> Iterator[None]:
    """Keep other threads from reading any array-like."""
    outer = inside_array_like()
    with _LOCKS.setdefault(os.getpid(), threading.RLock()):
        try:
            _thread.inside = True
            yield
        finally:
            _thread.inside = outer


def answer(title: str, indexer: Any, key: Any, files: Sequence[File] = ()) -> Any:
    """Return `indexer[key]`, computed if it is lazy, unless one of the `files` behind it is cut."""
    with alone():
        for file in files:
            file.check()
        try:
            values = indexer[key]
            values = values.data if is_xarray(values) else values  # This reads it.
            return values.compute() if _is_dask(values) else values
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError(f"{title} raised StopIteration") from error
        except Exception as error:
            if package_of(type(indexer)) in _LIBRARIES and _is_damage(error):
                raise OSError(
                    f"Cannot read {title}: {printable(error)}. If its file is damaged, restore it, "
                    "or leave those rows out with rows=."
                ) from error
            raise
        finally:  # It explains a failed read too.
            for file in files:
                file.check()


def chunks_of(array: Any) -> Any:
    """Return an array-like's `chunks`, or None. zarr raises for those that differ in size."""
    try:
        return getattr(array, "chunks", None)
    except NotImplementedError:
        return None


def open_array_like(title: str, array: Any, layout: str) -> Source:
    """Return the source for an array-like. It raises `SparseRows` for one that is not dense."""
    with alone():
        reader = _Reader(title, array, layout)
    source = _best_source(reader) if reader.declared else None
    if source is None and reader.follow_first_row():
        source = _best_source(reader)
    reader.settled = True
    return source or _RowByRow(reader)


def _is_damage(error: Exception) -> bool:
    """A timeout, and any other error that the system names, keeps its type."""
    named = isinstance(error, TimeoutError | ConnectionError) or getattr(error, "errno", None)
    if named or isinstance(error, _WRONG_INDEX):
        return False
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] in _READERS for module in modules)


def _best_source(reader: _Reader) -> Source | None:
    """Return a source that reads many rows at a time, if the object gives them as it should."""
    with alone():
        many = _ManyRows(reader)
    # An object that takes one row can answer an array of them with any error, or with its axes in
    # another order. A count that no other axis has shows the latter.
    count = next(n for n in itertools.count(2) if n not in reader.spec.shape[1:])
    if count > reader.spec.shape[0]:
        return None
    try:
        many.take(np.arange(count))
    except SparseRows:
        raise
    except OSError as error:
        # A failed read may pass, and going on would give this rank another order than the rest.
        # But an object with a file for each row finds none for an array, and has no chunks.
        if many.chunked or not isinstance(error, FileNotFoundError):
            raise
        return None
    except Exception:
        return None
    if many.chunked and reader.axis == 0 and (files := chunk_files(reader.array)):
        reader.files = files
        threads = sys.maxsize if files.chunk_bytes >= _THREADED_CHUNK_BYTES else 1
        many.hints = replace(many.hints, route="zarr's chunk files", threads=threads)
        return many
    return _SmallZarrChunks(reader) if _SmallZarrChunks.suits(reader, many) else many


class _Reader:
    """Indexes the object, and checks its answers against what it declares."""

    def __init__(self, title: str, array: Any, layout: str) -> None:
        #: The files that it reads from.
        self.watched = files_behind(title, array)
        if (twin := anchored(array)) is not array:
            array, self.watched = twin, files_behind(title, twin)
        #: Whether its dtype has been learnt.
        self.settled = False
        self.declared = hasattr(array, "shape") and hasattr(array, "dtype")
        shape = tuple(map(int, array.shape)) if hasattr(array, "shape") else (len(array),)
        self.title, self.array, self.axis = title, array, batch_axis(title, shape, layout)
        #: A faster way to many rows than indexing, if there is one.
        self.files: ChunkFiles | None = None
        try:
            dtype = numpy_dtype(array.dtype if self.declared else object)
            # h5py declares a member that is an array in the dtype, and not in the shape.
            shape, dtype = (*shape, *dtype.shape), dtype.base
            # `str` names no length, and an array of it would cut each text to one character.
            self.spec = DenseSpec(rows_first(shape, self.axis), _whole(dtype, dtype.itemsize > 0))
        except TypeError as error:
            raise TypeError(
                f"{title} has dtype {array.dtype!r}, which numpy does not know ({error}). "
                "Convert it to a numpy array first."
            ) from None

    def follow_first_row(self) -> bool:
        """Go by the first row if that is not as declared, and say whether it is not."""
        try:
            row, typed = self._index(0)
        except SparseRows:
            raise
        except Exception:  # The batch that needs the row will report it.
            return False
        fits = self.declared and self._fits(row, typed)
        if fits and row.shape == self.spec.shape[1:]:
            return False
        dtype = self.spec.dtype if fits else _whole(row.dtype, False)
        self.spec = DenseSpec((self.spec.shape[0], *row.shape), dtype)
        return True

    def get(
        self, rows: Rows | slice | int, shape: tuple[int, ...], box: tuple[slice, ...] = ()
    ) -> Array:
        """Return one row or many, or of those only a `box` on the other axes."""
        values = self.files.read(rows, box) if self.files and not isinstance(rows, int) else None
        values, typed = self._index(rows, box) if values is None else (values, True)
        values = values if isinstance(rows, int) else np.moveaxis(values, self.axis, 0)
        if values.shape != shape or not self._fits(values, typed):
            raise ValueError(
                f"{self.title} gave shape {values.shape} and dtype {values.dtype}, but declares "
                f"{shape} and {self.spec.dtype}, as its first rows bear out. Have it give every "
                "row one shape and dtype."
            )
        return values

    def _index(self, rows: Rows | slice | int, box: tuple[slice, ...] = ()) -> tuple[Array, bool]:
        """Return its answer, and whether that had a dtype of its own."""
        axis, listed = self.axis, isinstance(rows, np.ndarray)
        key = (*(box or [slice(None)] * axis)[:axis], rows, *box[axis:]) if axis or box else rows
        with alone():
            indexer = getattr(self.array, "oindex", self.array) if listed else self.array
            if scipy.sparse.issparse(values := answer(self.title, indexer, key, self.watched)):
                raise SparseRows(f"{self.title} gave sparse rows after dense ones")
            for folder in self.watched if is_zarr_array(self.array) else ():
                assert isinstance(folder, Folder)
                sides = box or tuple(slice(0, length) for length in self.spec.shape[1:])
                own = np.array([rows]) if isinstance(rows, int) else rows
                folder.require_chunks((*sides[:axis], own, *sides[axis:]))
            return unmasked(self.title, values, _UNMASK), hasattr(values, "dtype")

    def _fits(self, values: Array, typed: bool) -> bool:
        if values.dtype == self.spec.dtype or self.spec.dtype.kind == "O":
            return True
        # The first rows may be whole numbers by chance, so it is their dtype that counts.
        probing = typed and not self.settled and is_number(values.dtype)
        if probing and not np.can_cast(values.dtype, self.spec.dtype):
            return False
        # Python numbers arrive as 64-bit types whatever was declared; they fit if nothing changes.
        with np.errstate(all="ignore"), suppress(TypeError, ValueError):
            cast = values.astype(self.spec.dtype)
            return bool(np.all((cast == values) | ((cast != cast) & (values != values))))
        return False


def _whole(dtype: DType, sized: bool) -> DType:
    """Return `dtype`, or objects in place of text that has no known longest size."""
    return np.dtype(object) if dtype.kind in "SU" and not sized else dtype


class _ManyRows(Source):
    """An array-like that gets a job's rows in one call, since it may cache no chunk between two."""

    def __init__(self, reader: _Reader) -> None:
        array, spec, axis = reader.array, reader.spec, reader.axis
        chunks = chunks_of(array)
        chunks = chunks if isinstance(chunks, tuple) else ()
        chunk = max(1, chunks[axis]) if chunks[axis:] and isinstance(chunks[axis], int) else None
        self._reader = reader
        self._tiles: list[Tile] = []
        band = step = (chunk or 1) * spec.row_bytes
        boxed = len(chunks) == len(spec.shape) and all(type(n) is int and n > 0 for n in chunks)
        self._sides = rows_first(chunks, axis)[1:] if boxed else ()
        if boxed and hasattr(array, "oindex"):
            sides = spec.shape[1:], rows_first(chunks, axis)[1:]
            size = max(math.prod(chunks) * spec.dtype.itemsize, _LEAST_CHUNK_BYTES)
            band = step = max(band, math.prod(grid(*sides)) * _LEAST_CHUNK_BYTES)
            # With `oindex`, as zarr has, a band of many chunks can be read a few at a time.
            if band > JOB_BYTES and self._takes_boxes:
                self._tiles, step = list(tiles(*sides, JOB_BYTES // size)), size
        hints = Hints(
            f"indexing of a {type(array).__name__}, a span at a time",
            stable=getattr(array, "read_only", False) is True,
            foreign=True,
            threads=int(bool(chunk)),
            thread_bound=not chunk,
            scratch_bytes=3 * max(JOB_BYTES, step),
        )
        groups, pieces = RowGroups(chunk or 1, band), [Piece(spec, chunk, sides=self._sides)]
        super().__init__(spec, hints, reads=reader.watched, groups=groups, pieces=pieces)

    def take(self, rows: Rows) -> Dense:
        values = self._reader.get(rows, (len(rows), *self.spec.shape[1:]))
        return Dense(values.astype(self.spec.dtype, copy=False))

    def read_into(self, rows: RowList, out: Array) -> None:
        if len(self._tiles) < 2:
            return super().read_into(rows, out)
        self._read_tiles(spelled_out(rows), self._tiles, out)

    def take_runs(self, starts: Rows, stops: Rows) -> Column:
        assert self.groups is not None
        dtype, zarr = self.spec.dtype, package_of(type(self._reader.array)) == "zarr"
        if not zarr or self.spec.shape[1:] or dtype.kind not in "biufc":
            return super().take_runs(starts, stops)
        # One slice serves each run of neighbouring chunks.
        gaps = self.groups.of(starts[1:]) - self.groups.of(stops[:-1] - 1) > 1
        found = []
        for low, high in runs_of(np.append(0, gaps.cumsum())):
            first, end = int(starts[low]), int(stops[high - 1])
            line = np.ascontiguousarray(self._reader.get(slice(first, end), (end - first,)), dtype)
            found.append(take_runs(line, starts[low:high] - first, stops[low:high] - first))
        return Dense(np.concatenate(found, dtype=dtype))

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        if not self._takes_boxes:
            return super().read_crop(rows, crop, out)
        sides = self._sides or self.spec.shape[1:]
        most = JOB_BYTES // max(_LEAST_CHUNK_BYTES, math.prod(sides) * self.spec.dtype.itemsize)
        self._read_tiles(rows, tiles(self.spec.shape[1:], sides, most, crop), out)

    @cached_property
    def _takes_boxes(self) -> bool:
        """Whether it can be indexed on the later axes too. It may take nothing but rows."""
        rank = len(self._reader.spec.shape)
        with suppress(Exception):
            self._reader.get(np.arange(1), (1,) * rank, (slice(0, 1),) * (rank - 1))
            return True
        return False

    def _read_tiles(self, rows: Rows, needed: Iterable[Tile], out: Array) -> None:
        for tile in needed:
            box, kept = tile.trimmed()
            shape = (len(rows), *(side.stop - side.start for side in box))
            tile.of(out)[...] = picked(self._reader.get(rows, shape, box), kept)


class _SmallZarrChunks(_ManyRows):
    """zarr spends less on each chunk of a slice than on each chunk of a list of rows."""

    def __init__(self, reader: _Reader) -> None:
        super().__init__(reader)
        self.hints = replace(self.hints, dear_calls=True)

    @staticmethod
    def suits(reader: _Reader, source: Source) -> bool:
        """A slice holds all the rows of its chunks, so those must have a known, small size."""
        small = source.groups is not None and source.groups.decoded_bytes <= JOB_BYTES // 2
        return (
            package_of(type(reader.array)) == "zarr" and small and not source.spec.dtype.hasobject
        )

    def take(self, rows: Rows) -> Dense:
        assert self.groups is not None
        if (np.diff(self.groups.of(rows)) > 1).any():  # A slice would decode the chunks between.
            return super().take(rows)
        first, count = int(rows[0]), int(rows[-1] - rows[0]) + 1
        values = self._reader.get(slice(first, first + count), (count, *self.spec.shape[1:]))
        values = values.take(rows - first, 0) if len(rows) < count else values
        return Dense(values.astype(self.spec.dtype, copy=False))


class _RowByRow(Source):
    """An array-like that takes one row at a time, so gathering many batches gains nothing."""

    def __init__(self, reader: _Reader) -> None:
        hints = Hints("indexing, a row at a time", foreign=True, thread_bound=True, most_batches=1)
        super().__init__(reader.spec, hints, reads=reader.watched)
        self._reader = reader

    def take(self, rows: Rows) -> Dense:
        taken = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        for place, row in enumerate(rows.tolist()):
            taken[place, ...] = self._reader.get(row, self.spec.shape[1:])
        return Dense(taken)
