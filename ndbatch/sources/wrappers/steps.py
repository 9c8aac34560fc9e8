"""Trajectories as one line of time steps, so that a window of one needs only its own steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ndbatch.arrays import Array, RowList, Rows, compact, runs_of
from ndbatch.columns import Dense, DenseSpec, RaggedRows, RaggedSpec
from ndbatch.sources.protocol import JOB_BYTES, RowGroups, Source
from ndbatch.sources.strided import Reshaped, Strided
from ndbatch.storage.pieces import Beneath, Piece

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
