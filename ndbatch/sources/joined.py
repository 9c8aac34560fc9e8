"""Several sources, end to end."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from ndbatch.arrays import Array
from ndbatch.sources.base import DirectSource, Request, SlowSource, Source, runs_of
from ndbatch.sources.csr import pointers_for

_PACED_BYTES = 2**16


class JoinedSource(SlowSource):
    """The rows of `parts`, which agree in all but length. Its units are theirs."""

    def __init__(self, parts: list[Source]) -> None:
        self._parts = [p if isinstance(p, SlowSource) else _Paced(p) for p in parts]
        self._first_rows = pointers_for(np.array([part.shape[0] for part in parts]))
        starts = [part.edges()[:-1] for part in self._parts]
        self._first_units = pointers_for(np.array(list(map(len, starts))))
        count = int(self._first_rows[-1])
        self.unit_edges = np.concatenate([*map(np.add, starts, self._first_rows), [count]])
        self.unit_rows = -(-count // int(self._first_units[-1]))
        self.shape, self.dtype = (count, *parts[0].shape[1:]), parts[0].dtype
        if parts[0].ragged:
            self.ragged, self.shape = True, (count, max(part.shape[1] for part in parts))
        if pointers := [part.pointers for part in parts if part.pointers is not None]:
            self.pointers = pointers_for(np.concatenate(list(map(np.diff, pointers))))
        if chunk_rows := [part.chunk_rows for part in parts if part.chunk_rows]:
            self.chunk_rows = float(np.mean(chunk_rows))
        self._row_bytes = -(-sum(part.row_bytes * part.shape[0] for part in parts) // count)
        self._unit_bytes = max(part.unit_bytes for part in self._parts)
        self.stable = all(part.stable for part in self._parts)
        self.useful_threads = max(part.useful_threads for part in self._parts)
        routes = Counter(part.route for part in parts).most_common()
        self.route = "; ".join(f"{route} (in {n} of {len(parts)} files)" for route, n in routes)

    @property
    def row_bytes(self) -> int:
        return self._row_bytes

    @property
    def unit_bytes(self) -> int:
        return self._unit_bytes

    @property
    def scratch_bytes(self) -> int:
        return max(part.scratch_bytes for part in self._parts)

    def read(self, request: Request, store: Any) -> None:
        owners = np.searchsorted(self._first_units, request.units, "right") - 1
        for low, high in runs_of(owners):
            owner = owners[low]
            first_unit, first_row = int(self._first_units[owner]), int(self._first_rows[owner])
            self._parts[owner].read(request.part(low, high, first_unit, first_row), store)


class _Paced(SlowSource):
    """A dense direct source among slow ones."""

    stable = True

    def __init__(self, source: Source) -> None:
        assert isinstance(source, DirectSource)
        self._source = source
        self.shape, self.dtype = source.shape, source.dtype
        self.useful_threads = source.useful_threads
        paced_rows = max(1, _PACED_BYTES // max(1, source.row_bytes))
        self.unit_rows = source.unit_rows if source.chunk_rows else paced_rows

    def read(self, request: Request, store: Array) -> None:
        for rows, slots in request.pieces(16 * _PACED_BYTES // max(1, self.row_bytes)):
            store[slots] = self._source.take(rows)
