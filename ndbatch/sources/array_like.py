"""Anything else with `shape`, `dtype` and row indexing, such as a zarr array."""

from __future__ import annotations

import itertools
import math
import os
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    count_below,
    is_number,
    native,
    numpy_dtype,
    picked,
    pointers_for,
    rows_first,
    run_edges,
    runs_of,
    spelled_out,
    stretches,
    unmasked,
)
from ndbatch.columns import Column, Csr, CsrSpec, Dense, DenseSpec
from ndbatch.columns.protocol import take_runs
from ndbatch.foreign import is_from, package_of
from ndbatch.lazy import cached_property
from ndbatch.sources.behind import files_behind
from ndbatch.sources.matrix import check_form, check_indices
from ndbatch.sources.memory import Computed
from ndbatch.sources.outline import batch_axis
from ndbatch.sources.protocol import JOB_BYTES, Crop, File, Hints, RowGroups, Source
from ndbatch.sources.zarr_files import (
    Folder,
    anchored,
    is_zarr_array,
    open_chunks,
    remote_folder_of,
)
from ndbatch.sources.zarr_remote import RemoteFolder, one_read
from ndbatch.stats import count_read
from ndbatch.storage.layout import Piece, Tile, grid, tiles
from ndbatch.text import a_type, printable

# One lock for all array-likes, since two of them can share a library that is not thread-safe, as
# netCDF4's variables do. It is kept by process, because a fork may inherit one that is taken.
_LOCKS: dict[int, threading.RLock] = {}
_thread = threading.local()
# zarr holds about 2.5 KB of Python objects for each chunk of a read, however small the chunk is.
_LEAST_CHUNK_BYTES = 2**12
_UNMASK = "Have it give them a value, as numpy's .filled(value) does."
# An error that comes from inside one of these is about a file, unless it is about the index.
_READERS = {"h5py", "netCDF4", "numcodecs", "zarr"}
_WRONG_INDEX = (LookupError, MemoryError, NotImplementedError, TypeError)
_LIBRARIES = {*_READERS, "anndata", "dask", "h5netcdf", "ndbatch", "xarray"}
# Arrays of these take slices and boxes. Ours is the wrapper of a netCDF4 variable.
_CHUNKED_LIBRARIES = {"dask", "ndbatch", "xarray", "zarr"}
_is_dask = is_from({"dask"}, {"Array"})
is_xarray = is_from({"xarray"}, {"DataArray", "Variable"})


class SparseRows(Exception):
    """An array-like has answered with a sparse matrix."""


def inside_array_like() -> bool:
    """Say whether this thread is running an array-like, so that no other thread can read one."""
    return getattr(_thread, "inside", False)


@contextmanager
def array_like_lock(array: Any) -> Iterator[None]:
    """Keep other threads from reading any array-like, while this one reads `array`."""
    if remote_folder_of(array):  # That store is ours and thread-safe, and mostly waits.
        yield
        return
    outer = inside_array_like()
    with _LOCKS.setdefault(os.getpid(), threading.RLock()):
        try:
            _thread.inside = True
            yield
        finally:
            _thread.inside = outer


def answer(
    title: str, array: Any, key: Any, files: Sequence[File] = (), *, listed: bool = False
) -> Any:
    """Return `array[key]`, computed if it is lazy, unless one of the `files` behind it is cut.

    If its rows are `listed`, each axis is indexed by itself where the array can do that.
    """
    with array_like_lock(array):
        indexer = getattr(array, "oindex", array) if listed else array
        for file in files:
            file.check()
        try:
            with one_read() if remote_folder_of(array) else nullcontext():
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
    with array_like_lock(array):
        reader = _Reader(title, array, layout)
    source = open_chunks(reader.array, reader.axis, reader.box, reader.watched)
    source = source or (_best_source(reader) if reader.declared else None)
    if source is None and reader.follow_first_row():
        source = _best_source(reader)
    reader.settled = True
    return source or _row_by_row(reader)


def _is_damage(error: Exception) -> bool:
    """A timeout, an error that the system names, and an `OSError` of ours all stay as they are."""
    named = isinstance(error, TimeoutError | ConnectionError) or getattr(error, "errno", None)
    if named or isinstance(error, _WRONG_INDEX):
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    ours = isinstance(error, OSError) and packages[-1] == "ndbatch"
    return not (ours or _READERS.isdisjoint(packages))


def _best_source(reader: _Reader) -> Source | None:
    """Return a source that reads many rows at a time, if the object gives them as it should."""
    with array_like_lock(reader.array):
        many = _ManyRows(reader)
    # An object that takes one row can answer an array of them with any error, or with its axes in
    # another order. A count that no other axis has shows the latter.
    count = next(n for n in itertools.count(2) if n not in reader.spec.shape[1:])
    if count > reader.spec.shape[0]:
        return None
    try:
        if not many.takes_boxes_of(count):  # Whole rows may be far more than is ever wanted.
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
    return many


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
        values, typed = self._index(rows, box)
        values = values if isinstance(rows, int) else np.moveaxis(values, self.axis, 0)
        if values.shape != shape or not self._fits(values, typed):
            raise ValueError(
                f"{self.title} gave shape {values.shape} and dtype {values.dtype}, but declares "
                f"{shape} and {self.spec.dtype}, as its first rows bear out. Have it give every "
                "row one shape and dtype."
            )
        return values

    def box(self, box: tuple[slice, ...]) -> Array:
        """Return a box of it, with its axes as they are stored."""
        rows, *others = sides = rows_first(box, self.axis)
        values = self.get(rows, tuple(side.stop - side.start for side in sides), tuple(others))
        return np.moveaxis(values, 0, self.axis)

    def _index(self, rows: Rows | slice | int, box: tuple[slice, ...] = ()) -> tuple[Array, bool]:
        """Return its answer, and whether that had a dtype of its own."""
        axis, listed = self.axis, isinstance(rows, np.ndarray)
        key = (*(box or [slice(None)] * axis)[:axis], rows, *box[axis:]) if axis or box else rows
        with array_like_lock(self.array):
            try:
                values = answer(self.title, self.array, key, self.watched, listed=listed)
            finally:  # It explains a failed read too.
                for folder in self.watched if is_zarr_array(self.array) else ():
                    assert isinstance(folder, Folder | RemoteFolder)
                    sides = box or tuple(slice(0, length) for length in self.spec.shape[1:])
                    own = np.array([rows]) if isinstance(rows, int) else rows
                    folder.require_chunks((*sides[:axis], own, *sides[axis:]))
            if scipy.sparse.issparse(values):
                raise SparseRows(f"{self.title} gave sparse rows after dense ones")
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
        self._reader, self._library = reader, package_of(type(array)) in _CHUNKED_LIBRARIES
        self._tiles: list[Tile] = []
        self._starts = starts = _chunk_starts(array, spec.shape, axis)
        groups = RowGroups(chunk or 1)
        if starts and not chunk:
            first = starts[0]
            groups = (
                RowGroups(first.step)
                if isinstance(first, range)
                else RowGroups.at(np.append(first, spec.shape[0]))
            )
        band = step = groups.rows * spec.row_bytes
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
            f"indexing of {a_type(array)}",
            # Another handle can write to a read-only array. Only in a folder is that noticed.
            stable=getattr(array, "read_only", False) is True and bool(reader.watched),
            foreign=True,
            remote=any(isinstance(each, RemoteFolder) for each in reader.watched),
            threads=int(bool(chunk)),
            thread_bound=not chunk,
            work_bytes=3 * max(JOB_BYTES, step),
        )
        groups, pieces = (
            replace(groups, decoded_bytes=band),
            [Piece(spec, chunk, sides=self._sides)],
        )
        super().__init__(spec, hints, reads=reader.watched, groups=groups, pieces=pieces)

        self.chunk_starts = starts[1:] if self._library else ()

    def takes_boxes_of(self, count: int) -> bool:
        """Say whether it is a library's, and gives one value of each of its first `count` rows."""
        rank = len(self.spec.shape)
        if not (self._library and rank > 1 and is_number(self.spec.dtype)):
            return False
        with suppress(IndexError, TypeError, ValueError):
            self._reader.get(
                np.arange(count), (count, *[1] * (rank - 1)), (slice(0, 1),) * (rank - 1)
            )
            return True
        return False

    def take(self, rows: Rows) -> Dense:
        return Dense(self._get(rows).astype(self.spec.dtype, copy=False))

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
            line = np.ascontiguousarray(self._get(range(first, end)), dtype)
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
            tile.of(out)[...] = picked(self._get(rows, box), kept)

    def _get(self, rows: RowList, box: tuple[slice, ...] = ()) -> Array:
        """Read ascending rows. The libraries spend less on a slice than on a list of its rows."""
        first, count = int(rows[0]), len(rows)
        run = self._library and rows[-1] - first == count - 1
        sides = box or tuple(slice(0, length) for length in self.spec.shape[1:])
        shape = (count, *(side.stop - side.start for side in sides))
        values = self._reader.get(
            slice(first, first + count) if run else spelled_out(rows), shape, box
        )
        chunks = 0
        if self._starts:
            ends = (np.array([side.start + 1, side.stop]) for side in sides)
            chunks = math.prod(int(np.ptp(e)) + 1 for e in map(count_below, self._starts[1:], ends))
            chunks *= len(run_edges(count_below(self._starts[0], spelled_out(rows) + 1))) - 1
        count_read(values.nbytes, chunks)
        return values


def _chunk_starts(array: Any, shape: tuple[int, ...], axis: int) -> tuple[RowList, ...]:
    """Return where an array-like's chunks start on each axis, rows first, if it tells."""
    chunks = chunks_of(array)
    if chunks is None and is_xarray(array) and not is_loaded(array):
        sides = array.encoding.get("preferred_chunks") or {}
        chunks = sides and tuple(map(sides.get, array.dims, array.shape))
    elif package_of(type(array)) in _LIBRARIES and hasattr(array, "chunking"):  # netCDF4's.
        chunks = array.chunking()
    if not isinstance(chunks, tuple | list) or len(chunks) != len(shape) or not all(shape):
        return ()
    starts: list[RowList] = []
    for side, length in zip(rows_first(tuple(chunks), axis), shape, strict=True):
        if type(side) is int and side > 0:
            starts.append(range(0, length, side))
        elif isinstance(side, tuple) and sum(side) == length:  # dask lists each chunk's length.
            starts.append(np.unique(pointers_for(np.array(side)))[:-1])
        else:
            return ()
    return tuple(starts)


def is_loaded(array: Any) -> bool:
    """Say whether an xarray array's values are a numpy array."""
    return isinstance(getattr(array, "variable", array)._data, np.ndarray)


def _row_by_row(reader: _Reader) -> Source:
    """Return an array-like that takes one row at a time, so that blocks would gain nothing."""

    def make(rows: Rows) -> Array:
        taken = np.empty((len(rows), *reader.spec.shape[1:]), reader.spec.dtype)
        for place, row in enumerate(rows.tolist()):
            taken[place, ...] = reader.get(row, reader.spec.shape[1:])
        count_read(taken.nbytes)
        return taken

    hints = Hints("indexing, a row at a time", foreign=True, thread_bound=True, most_batches=1)
    return Computed(reader.spec, make, hints, reader.watched)


# --------------------------------------------------------------------------------------------------
# Array-likes whose rows are sparse, as a lazy AnnData's are.

# Without chunks to go by, the rows are counted this many at a time.
_COUNTED_ROWS = 2**10


def open_dense_or_sparse(title: str, array: Any, layout: str) -> Source:
    """Return the source for an array-like, by whether its rows are sparse."""
    try:
        return open_array_like(title, array, layout)
    except SparseRows:
        return _SparseLike(title, array, layout)


class _SparseLike(Source):
    """A buffer needs the rows' lengths beforehand, so they are all read once, to count them."""

    spec: CsrSpec

    def __init__(self, title: str, array: Any, layout: str) -> None:
        check_form(title, shape := tuple(map(int, array.shape)), layout)
        self._title, self._array, self._watched = title, array, files_behind(title, array)
        chunks = (chunks_of(array) or [None])[0]
        if isinstance(chunks, tuple):  # dask lists each chunk's rows.
            edges = np.unique(pointers_for(np.array(chunks)))
        else:
            step = chunks if isinstance(chunks, int) else _COUNTED_ROWS
            edges = np.array([0, *(stretch.stop for stretch in stretches(shape[0], step))])
        lengths = []
        for rows in map(slice, edges.tolist(), edges[1:].tolist()):
            lengths.append(np.diff((matrix := self._matrix(rows)).indptr))
        spec = CsrSpec(shape, native(matrix.dtype), pointers_for(np.concatenate(lengths)))
        size = int(spec.run_bytes(edges[:-1], edges[1:]).max()) if chunks else 0
        hints = Hints(
            f"indexing of a sparse {type(array).__name__}",
            foreign=True,
            threads=int(bool(chunks)),
            thread_bound=not chunks,
            work_bytes=3 * max(JOB_BYTES, size),
        )
        groups = RowGroups.at(edges, size) if chunks else RowGroups(1)
        super().__init__(spec, hints, reads=self._watched, groups=groups)

    def take(self, rows: Rows) -> Csr:
        matrix, pointers = self._matrix(rows), pointers_for(self.spec.lengths(rows))
        if not np.array_equal(matrix.indptr, pointers) or matrix.dtype != self.spec.dtype:
            raise ValueError(
                f"{self._title} gave other rows than when the iterator was built. Build a new one "
                "after changing it."
            )
        check_indices(self._title, indices := matrix.indices[: pointers[-1]], self.spec.shape[1])
        assert self.groups is not None
        chunks = len(np.unique(self.groups.of(rows))) if self.groups.edges is not None else 0
        count_read(self.spec.bytes_of(rows), chunks)
        return self.spec.column(matrix.data[: pointers[-1]].copy(), indices.copy(), pointers)

    def _matrix(self, rows: Rows | slice) -> Any:
        matrix = scipy.sparse.csr_matrix(
            answer(self._title, self._array, rows, self._watched), copy=True
        )
        matrix.sum_duplicates()
        return matrix
