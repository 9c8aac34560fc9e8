"""Cutting a block of rows into batches that share no element."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ndbatch.arrays import Column

#: The most memory that a kept batch may pin beside its own.
PINNED_BYTES = 2**20


def cut(column: Column, batch_size: int, axis: int) -> Any:
    """Return a sequence of batches, each with its rows on `axis`. The last may be short."""
    count = column.shape[0]
    if not isinstance(column, np.ndarray):
        return [column] if count <= batch_size else _cut_csr(column, batch_size)
    if axis:
        return [
            np.moveaxis(column[start : start + batch_size], 0, axis).copy()
            for start in range(0, count, batch_size)
        ]
    if count % batch_size:
        return [column[start : start + batch_size] for start in range(0, count, batch_size)]
    # Iterating over an array makes its views twice as fast as slicing does.
    return column.reshape(count // batch_size, batch_size, *column.shape[1:])


def _cut_csr(block: Column, batch_size: int) -> list[Column]:
    """Cut a CSR matrix with sorted indices and no duplicates."""
    kind: Any = type(block)
    count, columns = block.shape
    data, indices, pointers = block.data, block.indices, block.indptr
    edges = [*pointers[:-1:batch_size].tolist(), int(pointers[-1])]
    # Blocks are sized for average rows, so one of long rows can be far larger than planned.
    oversized = data.nbytes + indices.nbytes > 1.25 * PINNED_BYTES
    batches = []
    for place, start in enumerate(range(0, count, batch_size)):
        low, high, size = edges[place], edges[place + 1], min(batch_size, count - start)
        # scipy's constructor costs as much as gathering the rows did, so copy a blank instead.
        batch = object.__new__(kind)
        vars(batch).update(_blank(kind, size, columns))
        batch.data, batch.indices = data[low:high], indices[low:high]
        batch.indptr = pointers[start : start + size + 1] - pointers[start]
        if oversized:
            batch.data, batch.indices = batch.data.copy(), batch.indices.copy()
        batches.append(batch)
    return batches


@lru_cache(maxsize=32)
def _blank(kind: Any, rows: int, columns: int) -> dict[str, Any]:
    return dict(vars(kind((rows, columns))))
