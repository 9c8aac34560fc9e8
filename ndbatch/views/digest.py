"""What a cache knows an input by, where no file's size and time can tell."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np

from ndbatch.allocation import stretches
from ndbatch.arrays import Array
from ndbatch.columns import Column, Csr, RaggedRows, dense_array
from ndbatch.reading.store import take_now
from ndbatch.sources import JOB_BYTES, Source
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.strided import Strided

_SPREAD_ROWS = 16
_MOST_ROWS = 2**16


def digest_of(source: Source, in_memory: bool = False) -> str:
    """Return a digest of all its values if they are in memory, and otherwise of a few rows."""
    if isinstance(source, Strided) and 0 in (array := source.array()).strides:
        # A broadcast array may stand for far more values than it holds.
        held = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        source = (
            ArraySource(held, missing=source.spec.missing) if source.hints.in_memory else source
        )
    count, digest = source.spec.shape[0], hashlib.sha256()
    if in_memory or source.hints.in_memory:
        step = JOB_BYTES * count // max(1, source.spec.bytes_of(range(count)))
        runs = (np.arange(s.start, s.stop) for s in stretches(count, min(1 + step, _MOST_ROWS)))
    else:
        spread = np.unique(np.linspace(0, count - 1, min(count, _SPREAD_ROWS)).astype(np.int64))
        runs = (spread[n : n + 1] for n in range(len(spread)))
    for rows in runs:
        for array in _arrays(take_now(source, rows)):
            digest.update(_bytes(array))
    if (missing := getattr(source.spec, "missing", None)) is not None:
        digest.update(_bytes(missing))
    return digest.hexdigest()


def _arrays(column: Column) -> Iterator[Array]:
    if isinstance(column, Csr):
        yield from (column.data, column.indices, column.pointers)
    elif isinstance(column, RaggedRows):
        yield from (column.end_to_end(), column.stops - column.starts)
    else:  # Each field by itself, since the bytes between them are junk.
        values = dense_array(column)
        yield from (values[name] for name in values.dtype.names) if values.dtype.names else [values]


def _bytes(array: Array) -> bytes:
    return ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
