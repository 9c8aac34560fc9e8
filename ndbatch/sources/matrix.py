"""CSR matrices on disk. Only their row pointers are held in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ndbatch.arrays import Array, Rows, is_number, native, pointers_for
from ndbatch.columns import Csr, CsrSpec, dense_array
from ndbatch.sources.memory.csr import check_form, check_indices, check_pointers
from ndbatch.sources.protocol import JOB_BYTES, Hints, RowGroups, Source
from ndbatch.storage.pieces import Piece

# A row can lie across two chunks, so the chunk at a group's edge is decoded for both groups. With
# this many chunks in a group, that adds a quarter at most.
_GROUP_CHUNKS = 4
_UNCHUNKED_GROUP_VALUES = 2**14


def matrix_route(arrays: Sequence[Source]) -> str:
    """Say how a matrix whose values and columns are these is read."""
    return f"{' and '.join(dict.fromkeys(a.hints.route for a in arrays))}, as a sparse matrix"


class MatrixSource(Source):
    """A matrix whose stored values, and their columns, are two sources with one axis."""

    spec: CsrSpec

    def __init__(
        self,
        title: str,
        shape: tuple[int, ...],
        layout: str,
        arrays: tuple[Source, Source],
        pointers: Array,
    ) -> None:
        check_form(title, shape, layout)
        data, indices = (array.spec for array in arrays)
        flat = len(data.shape) == len(indices.shape) == 1 and is_number(data.dtype)
        if not flat or not {indices.dtype.kind, pointers.dtype.kind} <= set("iu"):
            raise ValueError(
                f"{title} is not a valid CSR matrix: its data must be numbers, and its indices and "
                "indptr integers, each on one axis. Build it again."
            )
        check_pointers(title, pointers, shape[0], min(data.shape[0], indices.shape[0]))
        self._title, self._arrays = title, arrays
        spec = CsrSpec(shape, native(data.dtype), pointers)
        chunk = max(array.pieces[0].chunk or 0 for array in arrays)
        hints, groups = Hints.over(arrays, matrix_route(arrays)), None
        if any(array.groups for array in arrays):
            values = _GROUP_CHUNKS * chunk or _UNCHUNKED_GROUP_VALUES
            # The two arrays are decoded one after the other.
            size = min(values, int(pointers[-1])) * max(data.dtype.itemsize, indices.dtype.itemsize)
            groups = replace(RowGroups.of_values(pointers, values), decoded_bytes=size)
            # An array's stored, decoded and unshuffled chunks, beside the job's rows.
            hints = replace(hints, work_bytes=4 * max(JOB_BYTES, size))
        else:
            hints = replace(hints, threads=0, holds_gil=True)
        super().__init__(
            spec, hints, reads=arrays, groups=groups, pieces=[Piece(spec, chunk or None)]
        )

    def take(self, rows: Rows) -> Csr:
        starts, stops = self.spec.offsets(rows), self.spec.offsets(rows + 1)
        lengths = stops - starts
        if (filled := np.count_nonzero(lengths)) < len(rows):
            starts, stops = starts[lengths > 0], stops[lengths > 0]
        if filled and self.groups:  # Rows that follow one another are read as one run.
            gaps = starts[1:] != stops[:-1]
            starts, stops = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
        data, indices = [
            dense_array(array.take_runs(starts, stops)) if filled else np.empty(0, array.spec.dtype)
            for array in self._arrays
        ]
        check_indices(self._title, indices, self.spec.shape[1])
        return self.spec.column(data, indices, pointers_for(lengths))

    def request(self, starts: Rows, stops: Rows) -> int:
        starts, stops = self.spec.offsets(starts), self.spec.offsets(stops)
        if not (filled := stops > starts).any():
            return 0
        return sum(array.request(starts[filled], stops[filled]) for array in self._arrays)
