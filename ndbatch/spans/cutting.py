"""Cutting a block of rows into batches that share no element."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Column, csr
from ndbatch.sources import RaggedRows

#: The most memory that a kept batch may pin beside its own.
PINNED_BYTES = 10**6


def cut(column: Column, axis: int, batch_size: int) -> Any:
    """Return a sequence of batches, each with its rows on `axis`. The last may be short."""
    count = column.shape[0]
    if axis:
        return [
            np.moveaxis(column[start : start + batch_size], 0, axis).copy()
            for start in range(0, count, batch_size)
        ]
    if count <= batch_size:
        return [column]
    if not isinstance(column, np.ndarray):
        return _cut_csr(column, batch_size)
    if count % batch_size:
        return [column[start : start + batch_size] for start in range(0, count, batch_size)]
    # Iterating over an array makes its views twice as fast as slicing does.
    return column.reshape(count // batch_size, batch_size, *column.shape[1:])


def join(head: Column, rest: Column) -> Column:
    """Return the rows of `head` and then those of `rest`."""
    if isinstance(head, np.ndarray):
        return np.concatenate([head, rest], dtype=head.dtype)
    if isinstance(head, RaggedRows):
        return head.join(rest)
    values = np.concatenate([head.data, rest.data])
    indices = np.concatenate([head.indices, rest.indices])
    pointers = np.concatenate([head.indptr[:-1], rest.indptr + head.indptr[-1]])
    return csr(type(head), values, indices, pointers, head.shape[1])


def _cut_csr(block: Column, batch_size: int) -> list[Column]:
    kind, (count, columns) = type(block), block.shape
    # Blocks are sized for average rows, so one of long rows can be far larger than planned.
    oversized = block.data.nbytes + block.indices.nbytes > 1.25 * PINNED_BYTES
    batches = []
    for start in range(0, count, batch_size):
        pointers = block.indptr[start : start + batch_size + 1]
        part = slice(pointers[0], pointers[-1])
        data, indices = block.data[part], block.indices[part]
        if oversized:
            data, indices = data.copy(), indices.copy()
        batches.append(csr(kind, data, indices, pointers - part.start, columns))
    return batches
