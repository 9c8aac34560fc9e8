"""Sources that read less of another source, or give its rows in another form."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import (
    Array,
    DType,
    RowList,
    Rows,
    ascends,
    compact,
    count_below,
    distinct,
    index_dtype,
    is_all,
    picked,
    runs_of,
    spelled_out,
    within,
)
from ndbatch.casting import may_round, promoted
from ndbatch.columns import (
    Column,
    Csr,
    CsrSpec,
    Dense,
    DenseSpec,
    RaggedRows,
    RaggedSpec,
    RowSpec,
    dense_array,
)
from ndbatch.machine import require_memory
from ndbatch.sources.memory import IN_MEMORY, ArraySource, CategoricalSource
from ndbatch.sources.protocol import JOB_BYTES, Crop, Reshaped, RowGroups, Source, Strided
from ndbatch.storage.layout import Beneath, Piece

# --------------------------------------------------------------------------------------------------
# What the wrappers that keep their source's rows have in common.


class Wrapper(Source):
    """The same rows as `inner`, in the same groups and chunks, but in the form of `spec`."""

    def __init__(self, inner: Source, spec: RowSpec) -> None:
        hints, groups = inner.hints, inner.groups
        if groups:
            # Jobs are sized by what is read, which may be far more than what is kept.
            whole = inner.spec.bytes_of(range(inner.spec.shape[0])) // max(1, inner.spec.shape[0])
            groups = replace(groups, decoded_bytes=max(groups.decoded_bytes, groups.rows * whole))
            hints = replace(hints, work_bytes=hints.work_bytes + 2 * JOB_BYTES)
        super().__init__(spec, hints, reads=[inner], groups=groups, pieces=inner.pieces)
        self.inner = inner

    def request(self, starts: Rows, stops: Rows) -> int:
        return self.inner.request(starts, stops)


class RowWise(Wrapper):
    """A wrapper that reads whole rows, and then changes them."""

    @abstractmethod
    def changed(self, column: Column) -> Column:
        """Return some of the source's rows in this wrapper's form."""

    def take(self, rows: Rows) -> Column:
        columns = [self.changed(self.inner.take(rows[s])) for s in self.inner.stretches(rows)]
        return columns[0] if len(columns) == 1 else columns[0].concat(columns)


# --------------------------------------------------------------------------------------------------
# Rows in another dtype: promoted for a join, or cut down to some fields.


def converted(title: str, source: Source, dtype: DType) -> Source:
    """Return the source promoted to `dtype`. An integer that this would round is an error."""
    if source.spec.dtype == dtype:
        return source
    convert = partial(promoted, title, dtype=dtype)
    return Converted(
        source, source.spec.retyped(dtype), convert, may_round(source.spec.dtype, dtype)
    )


def with_fields(title: str, source: Source, names: Sequence[str], dtype: DType) -> Source:
    """Return the compound's fields `names` as the fields of `dtype`, one for one."""
    stored, pairs = source.spec.dtype, list(zip(dtype.names or (), names, strict=True))
    if stored == dtype and tuple(names) == dtype.names:
        return source

    def convert(values: Array) -> Array:
        out = np.zeros(values.shape, dtype)
        for new, old in pairs:
            out[new] = promoted(f"Field {old!r} of {title}", values[old], dtype[new].base)
        return out

    rounds = any(may_round(stored[old].base, dtype[new].base) for new, old in pairs)
    return Converted(source, source.spec.retyped(dtype), convert, rounds)


class Converted(RowWise):
    """The same rows, with each value converted by itself."""

    def __init__(
        self, inner: Source, spec: RowSpec, convert: Callable[[Array], Array], may_fail: bool
    ) -> None:
        super().__init__(inner, spec)
        self._convert, self.chunk_starts = convert, inner.chunk_starts
        if may_fail:
            # To keep it would convert a whole group at once, and so fail at another row's batch.
            self.hints = replace(self.hints, stable=False)

    def changed(self, column: Column) -> Column:
        return column.converted(self._convert, self.spec)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        self.inner.read_crop(rows, crop, stored := np.empty(out.shape, self.inner.spec.dtype))
        out[...] = self._convert(stored)

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        return self.inner.request_crop(starts, stops, crop)


# --------------------------------------------------------------------------------------------------
# Some places on the later axes of dense rows.


def cropped(source: Source, axes: Sequence[RowList]) -> Source:
    """Return a source of the places `axes[k]`, in any order, on each later axis `k`."""
    spec = source.spec
    if all(map(is_all, axes, spec.shape[1:])):
        return source
    assert isinstance(spec, DenseSpec)
    if isinstance(source, Strided) and all(isinstance(places, range) for places in axes):
        return Reshaped(source, lambda a: picked(a, axes), spec.cropped(axes), source.pieces)
    return _Cropped(source, spec.cropped(axes), axes)


class _Cropped(Wrapper):
    def __init__(self, inner: Source, spec: DenseSpec, axes: Sequence[RowList]) -> None:
        super().__init__(inner, spec)
        self._axes = axes
        if inner.chunk_starts and all(map(len, axes)) and all(map(ascends, axes)):
            self.chunk_starts = list(map(_chunk_starts, axes, inner.chunk_starts))

    def take(self, rows: Rows) -> Dense:
        out = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        self._read(rows, self._axes, out)
        return Dense(out)

    def read_into(self, rows: RowList, out: Array) -> None:
        self._read(spelled_out(rows), self._axes, out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        self._read(rows, list(map(within, self._axes, crop)), out)

    def request(self, starts: Rows, stops: Rows) -> int:
        return self.request_crop(starts, stops, list(map(range, self.spec.shape[1:])))

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        if not all(self.spec.shape):
            return 0
        places = map(within, self._axes, crop)
        return self.inner.request_crop(starts, stops, [distinct(each)[0] for each in places])

    def _read(self, rows: Rows, axes: Sequence[RowList], out: Array) -> None:
        if not out.size:
            return
        crop, order = zip(*map(distinct, axes), strict=True)
        if all(map(is_all, order, map(len, crop))):
            return self.inner.read_crop(rows, crop, out)
        self.inner.read_crop(rows, crop, read := np.empty((len(rows), *map(len, crop)), out.dtype))
        out[...] = picked(read, order)


def _chunk_starts(places: RowList, starts: RowList) -> Rows:
    """Return which of the ascending `places` are the first in their chunks."""
    first, end = count_below(starts, np.array([places[0], places[-1]]) + 1).tolist()
    return np.unique(np.append(0, count_below(places, spelled_out(starts[first:end]))))


# --------------------------------------------------------------------------------------------------
# An array that is longer than what was stored of it, as a netCDF variable can be.


def lengthened(source: Source, shape: tuple[int, ...], fill: Any) -> Source:
    """Return dense rows of `shape`, with `fill` beyond the source's end on any axis."""
    return source if shape == source.spec.shape else _Lengthened(source, shape, fill)


class _Lengthened(Source):
    def __init__(self, inner: Source, shape: tuple[int, ...], fill: Any) -> None:
        self._inner, self._fill = inner, fill
        spec, piece = DenseSpec(shape, inner.spec.dtype), inner.pieces[0]
        hints = replace(inner.hints, work_bytes=inner.hints.work_bytes + 2 * JOB_BYTES)
        pieces = [replace(piece, spec=spec)]
        super().__init__(spec, hints, reads=[inner], groups=inner.groups, pieces=pieces)

    def take(self, rows: Rows) -> Dense:
        out = np.full((len(rows), *self.spec.shape[1:]), self._fill, self.spec.dtype)
        count, *sides = self._inner.spec.shape
        if (stored := rows < count).any() and all(sides):
            picked(out, [*map(range, sides)])[stored] = dense_array(self._inner.take(rows[stored]))
        return Dense(out)

    def request(self, starts: Rows, stops: Rows) -> int:
        stops = np.minimum(stops, self._inner.spec.shape[0])
        stored = starts < stops
        return self._inner.request(starts[stored], stops[stored]) if stored.any() else 0


# --------------------------------------------------------------------------------------------------
# Categorical codes as other codes, or as the names that they stand for.


@dataclass(frozen=True, eq=False)
class Recoding:
    """Puts `new[i]` in place of the code `old[i]`. The old codes ascend."""

    title: str
    old: Rows
    new: Array

    @classmethod
    def of(cls, title: str, new: Mapping[int, Any], dtype: DType) -> Recoding:
        """Return the recoding that puts `new[code]` in place of each code."""
        old = sorted(new)
        return cls(title, np.array(old), np.fromiter(map(new.get, old), dtype, len(old)))

    def __call__(self, codes: Array) -> Array:
        codes = np.where(codes == codes, codes, -1) if codes.dtype.kind in "fO" else codes
        places = self.old.searchsorted(codes).clip(0, len(self.old) - 1)
        if (unnamed := self.old[places] != codes).any():
            raise ValueError(
                f"{self.title} has the code {codes[unnamed][0]}, which has no name, so it cannot "
                "be matched with the other pieces. Leave its rows out, or use that piece by itself."
            )
        new: Array = self.new[places]
        return new


def recoded(source: Source, recoding: Recoding) -> Source:
    """Return the source with all its values recoded."""
    if isinstance(source, CategoricalSource):  # Its codes are in memory, and all have names.
        return source.recoded(recoding)
    return Converted(source, source.spec.retyped(recoding.new.dtype), recoding, may_fail=True)


def with_recoded(source: Source, recodings: Mapping[str | int, Recoding]) -> Source:
    """The same for some fields by name, or for some places on the last axis."""
    return _RecodedColumns(source, recodings) if recodings else source


def as_names(title: str, source: Source, name_of: Mapping[int, Any]) -> Source:
    """Return categorical codes as their names."""
    spec, count = source.spec, source.spec.shape[0]
    assert isinstance(spec, DenseSpec)
    missing = np.zeros(spec.shape, bool) if spec.missing is None else spec.missing
    if count and -1 not in name_of:
        missing = missing | (dense_array(source.take(np.arange(count))) == -1)
    recoding = Recoding.of(title, {-1: "", **name_of}, np.dtype(object))
    spec = DenseSpec(spec.shape, recoding.new.dtype, missing if missing.any() else None)
    return Converted(source, spec, recoding, may_fail=not isinstance(source, CategoricalSource))


class _RecodedColumns(RowWise):
    def __init__(self, inner: Source, recodings: Mapping[str | int, Recoding]) -> None:
        super().__init__(inner, inner.spec)
        self._recodings = recodings
        self.hints = replace(self.hints, stable=False)  # As for a `Converted` that may fail.

    def changed(self, column: Column) -> Column:
        values = dense_array(column).copy()
        for key, recoding in self._recodings.items():
            own = values[key] if isinstance(key, str) else values[..., key]
            np.copyto(own, recoding(own), "unsafe", where=own == own)
        return Dense(values)


# --------------------------------------------------------------------------------------------------
# Some columns of a sparse matrix.


def with_columns(source: Source, columns: RowList) -> Source:
    """Return a source of these columns, none of them twice. A column of -1 is all zeros."""
    return source if is_all(columns, source.spec.shape[1]) else _Columns(source, columns)


class _Columns(RowWise):
    spec: CsrSpec

    def __init__(self, inner: Source, columns: RowList) -> None:
        spec, remedy = inner.spec, "Choose them in transform=."
        require_memory(
            f"To choose among {spec.shape[1]:,} columns",
            8 * spec.shape[1] + 40 * len(columns),
            remedy,
        )
        columns = spelled_out(columns)
        assert isinstance(spec, CsrSpec)
        places = np.flatnonzero(columns >= 0)
        self._drops = len(places) < spec.shape[1]
        self._ascends = bool((np.diff(columns[places]) > 0).all())
        # Where each stored column goes, or -1.
        self._places = np.full(spec.shape[1], -1, index_dtype(len(columns)))
        self._places[columns[places]] = places
        shape, bounded = (spec.shape[0], len(columns)), spec.bounded or self._drops
        super().__init__(inner, replace(spec, shape=shape, bounded=bounded))

    def changed(self, column: Column) -> Csr:
        assert isinstance(column, Csr)
        data, indices, pointers = column.data, self._places.take(column.indices), column.pointers
        if self._drops:
            kept = np.flatnonzero(indices >= 0)
            data, indices, pointers = (
                data.take(kept),
                indices.take(kept),
                kept.searchsorted(pointers),
            )
        rows = self.spec.column(data, indices, pointers)
        rows.canonical = column.canonical and self._ascends
        return rows


# --------------------------------------------------------------------------------------------------
# Ragged rows that have one length.


class Evened(RowWise):
    """The same as dense rows."""

    def __init__(self, inner: Source, length: int) -> None:
        count, _, *rest = inner.spec.shape
        super().__init__(inner, DenseSpec((count, length, *rest), inner.spec.dtype))

    def changed(self, column: Column) -> Column:
        assert isinstance(column, RaggedRows)
        return Dense(column.end_to_end().reshape(column.count(), *self.spec.shape[1:]).copy())


# --------------------------------------------------------------------------------------------------
# Trajectories as one line of time steps, so that a window of one needs only its own steps.

# Steps that lie in no chunk are read about this much at a time.
_RUN_BYTES = 2**16


def has_flat_steps(source: Source, axis: int) -> bool:
    """Say whether the source's steps lie end to end as they are."""
    if not isinstance(source, Strided):
        return isinstance(source.spec, RaggedSpec)
    array = source.array()
    return len(array) == 1 or array.strides[0] == array.strides[1 + axis] * array.shape[1 + axis]


def time_steps(source: Source, axis: int) -> Source:
    """Return a source with a row for each place on the later axis `axis` of each row."""
    spec = source.spec
    if isinstance(spec, RaggedSpec):
        return _RaggedSteps(source, spec)
    assert isinstance(spec, DenseSpec)
    length, others = spec.shape[1 + axis], spec.shape[1 : 1 + axis] + spec.shape[2 + axis :]
    shape, missing = (spec.shape[0] * length, *others), spec.missing
    if missing is not None:
        missing = np.moveaxis(missing, 1 + axis, 1).reshape(shape)
    spec = replace(spec, shape=shape, missing=missing)
    piece = Piece(spec, beneath=Beneath(source.pieces, lambda rows: rows * length, None, spec))
    if isinstance(source, Strided) and has_flat_steps(source, axis):
        return Reshaped(
            source, lambda a: np.moveaxis(a, 1 + axis, 1).reshape(shape), spec, (piece,)
        )
    return _Steps(source, axis, piece)


class _Steps(Source):
    """Its groups are runs of steps where storage allows that, and otherwise whole trajectories."""

    spec: DenseSpec

    def __init__(self, inner: Source, axis: int, piece: Piece) -> None:
        self._inner, self._axis = inner, axis
        count, self._length = inner.spec.shape[0], (length := inner.spec.shape[1 + axis])
        stored, alone = inner.pieces[0], len(inner.pieces) == 1
        step_bytes = max(1, piece.spec.bytes_of(range(1)))
        whole = inner.groups or RowGroups(max(1, _RUN_BYTES // (step_bytes * length)))
        #: The steps of one trajectory that are read at once.
        self._run = min(length, stored.sides[axis]) if alone and stored.sides else length
        if not (inner.chunked or inner.hints.foreign):
            self._run = min(length, max(1, _RUN_BYTES // step_bytes))
        if self._run < length and (stored.chunk == 1 or not inner.chunked):
            starts = np.add.outer(np.arange(count) * length, np.arange(0, length, self._run))
            decoded = whole.decoded_bytes // whole.rows // starts.shape[1]
            groups = RowGroups.at(np.append(starts, count * length), decoded)
            if inner.chunked:
                piece = Piece(piece.spec, self._run, period=length)
        else:
            edges = None if whole.edges is None else whole.edges * length
            size = max(whole.decoded_bytes, whole.rows * length * step_bytes)
            groups = RowGroups(whole.rows * length, size, edges)
        hints = replace(inner.hints, work_bytes=inner.hints.work_bytes + 2 * JOB_BYTES)
        super().__init__(piece.spec, hints, reads=[inner], groups=groups, pieces=[piece])

    def take(self, rows: Rows) -> Dense:
        out = np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype)
        if not out.size:
            return Dense(out)
        trajectories, times = np.divmod(rows, self._length)
        order = (times // self._run).argsort(kind="stable")
        for low, high in runs_of(times[order] // self._run):
            own = order[low:high]
            out[own] = self._read(trajectories[own], times[own])
        return Dense(out)

    def _read(self, trajectories: Rows, times: Rows) -> Array:
        rows, row_of = np.unique(trajectories, return_inverse=True)
        steps, step_of = np.unique(times, return_inverse=True)
        crop: list[RowList] = list(map(range, self._inner.spec.shape[1:]))
        crop[self._axis] = compact(steps)
        values = np.empty((len(rows), *map(len, crop)), self.spec.dtype)
        self._inner.read_crop(rows, crop, values)
        found: Array = np.moveaxis(values, 1 + self._axis, 1)[row_of, step_of]
        return found


class _RaggedSteps(Source):
    def __init__(self, inner: Source, ragged: RaggedSpec) -> None:
        self._inner, self._pointers = inner, (pointers := ragged.pointers.astype(np.int64))
        spec, groups = DenseSpec((int(pointers[-1]), *ragged.shape[2:]), ragged.dtype), inner.groups
        if groups:
            edges = groups.edges
            edges = (
                np.r_[0 : ragged.shape[0] : groups.rows, ragged.shape[0]]
                if edges is None
                else edges
            )
            steps = np.unique(pointers[edges])
            size = int(np.diff(steps).max(initial=0)) * spec.row_bytes
            groups = RowGroups.at(steps, max(groups.decoded_bytes, size))
        piece = Piece(spec, beneath=Beneath(inner.pieces, pointers.take, None, spec))
        super().__init__(spec, inner.hints, reads=[inner], groups=groups, pieces=[piece])

    def take(self, rows: Rows) -> Dense:
        owners = self._pointers.searchsorted(rows, "right") - 1
        needed, which = np.unique(owners, return_inverse=True)
        column = self._inner.take(needed)
        assert isinstance(column, RaggedRows)
        return Dense(column.values[column.starts[which] + rows - self._pointers[owners]])

    def request(self, starts: Rows, stops: Rows) -> int:
        first = self._pointers.searchsorted(starts, "right") - 1
        return self._inner.request(first, self._pointers.searchsorted(stops))


# --------------------------------------------------------------------------------------------------
# A whole array as one row.


def as_one_row(source: Source | Array) -> Source:
    """Return a source whose only row is all of a dense one, or a scalar."""
    if isinstance(source, np.ndarray):
        return ArraySource(source[None], hints=replace(IN_MEMORY, stable=True))
    own = source.spec
    assert isinstance(own, DenseSpec)
    spec = DenseSpec((1, *own.shape), own.dtype, None if own.missing is None else own.missing[None])
    if isinstance(source, Strided):
        return Reshaped(source, lambda array: array[None], spec, (Piece(spec),))
    return _OneRow(source, spec)


class _OneRow(Source):
    def __init__(self, inner: Source, spec: DenseSpec) -> None:
        stored, rows = inner.pieces[0], inner.groups.rows if inner.groups else 1
        sides = (stored.chunk, *stored.sides) if stored.chunk else ()
        piece = Piece(spec, stored.chunk and 1, stored.hdf5_objects, sides)
        groups = inner.groups and RowGroups(1, spec.row_bytes)
        super().__init__(spec, inner.hints, reads=[inner], groups=groups, pieces=[piece])
        if inner.groups and spec.row_bytes:
            later = inner.chunk_starts or [range(1)] * (len(spec.shape) - 2)
            self.chunk_starts = (range(0, spec.shape[1], rows), *later)
        # The inner rows that are read at once: whole groups, of about a job in all.
        self._inner = inner
        self._step = rows * max(1, JOB_BYTES // max(1, inner.spec.bytes_of(range(rows))))

    def take(self, rows: Rows) -> Dense:
        self.read_into(rows, out := np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype))
        return Dense(out)

    def read_into(self, rows: RowList, out: Array) -> None:
        self.read_crop(spelled_out(rows), list(map(range, self.spec.shape[1:])), out)

    def read_crop(self, rows: Rows, crop: Crop, out: Array) -> None:
        own, whole = spelled_out(crop[0]), all(map(is_all, crop[1:], self.spec.shape[2:]))
        for low, high in runs_of(own // self._step) if out.size else ():
            if whole and out.flags.c_contiguous:
                self._inner.read_into(own[low:high], out[0, low:high])
            else:
                self._inner.read_crop(own[low:high], crop[1:], out[0, low:high])
        out[1:] = out[0]

    def request(self, starts: Rows, stops: Rows) -> int:
        return self._inner.request(np.array([0]), np.array(self.spec.shape[1:2]))

    def request_crop(self, starts: Rows, stops: Rows, crop: Crop) -> int:
        return self._inner.request_crop(own := spelled_out(crop[0]), own + 1, crop[1:])


# --------------------------------------------------------------------------------------------------
# AnnData's nullable columns, which are values beside a mask.


def with_mask(title: str, values: Source, mask: Array) -> Source:
    """Return the source of the values, with a gap wherever `mask` is true."""
    if mask.shape != values.spec.shape:
        raise ValueError(
            f"{title} has a mask of shape {mask.shape}, and values of {values.spec.shape}. "
            "Write the file again."
        )
    assert isinstance(values.spec, DenseSpec)
    values.spec = replace(values.spec, missing=mask.astype(bool) if mask.any() else None)
    return values
