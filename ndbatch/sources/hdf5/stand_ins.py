"""Sources that cost what an input's would, from its metadata alone, for `ndbatch inspect`."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import DenseSpec
from ndbatch.sources.hdf5 import encodings, variable_length
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.sources.hdf5.open import CATEGORICAL_ROUTE, checked_matrix, open_unindexed
from ndbatch.sources.matrix import matrix_route
from ndbatch.sources.protocol import Hints, RowGroups, Source
from ndbatch.storage.pieces import Piece


def stand_in(title: str, item: Any) -> Source:
    """Return a source that has the route and about the cost of `item`. It may not be readable."""
    with H5PY_LOCK:
        if categorical := encodings.categorical(item):
            return _StandIn(categorical[0].shape[:1], Hints(CATEGORICAL_ROUTE))
        dataset = (encodings.nullable(item) or [item])[0]
        if hasattr(dataset, "keys"):
            return _matrix(title, item)
        source = open_unindexed(title, dataset)
        return source or _StandIn(dataset.shape, Hints(variable_length.ROUTE))


def _matrix(title: str, group: Any) -> Source:
    """Take every row to be of average length."""
    rows = checked_matrix(title, group)[0]
    arrays = [a for name in ("data", "indices") if (a := open_unindexed(title, group[name]))]
    hints, values = Hints.over(arrays, matrix_route(arrays)), group["data"].size / max(1, rows)
    size = int(values * sum(array.spec.dtype.itemsize for array in arrays)) + 4
    chunk = max(array.pieces[0].chunk or 0 for array in arrays)
    if not any(array.groups for array in arrays):
        return _StandIn((rows, size), hints)
    return _StandIn((rows, size), hints, max(1, round(chunk / max(1, values))), bool(chunk))


class _StandIn(Source):
    def __init__(
        self, shape: tuple[int, ...], hints: Hints, rows: int = 0, chunked: bool = False
    ) -> None:
        spec = DenseSpec(shape, np.dtype(np.uint8))
        groups = RowGroups(rows, rows * spec.row_bytes * chunked) if rows else None
        piece = Piece(spec, rows if chunked else None)
        super().__init__(spec, hints, reads=(), groups=groups, pieces=[piece])

    @property
    def notices_writes(self) -> bool:
        return self.hints.stable

    def take(self, rows: Rows) -> NoReturn:
        raise TypeError("A stand-in has no rows to read.")
