"""Arrow tables and arrays. They may be maps of files, so each chunk is read where it lies."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.join import join
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.ragged import ragged_source
from ndbatch.sources.tables.stack import Opener


def columns_of(table: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it."""
    columns = zip(table.schema.names, table.columns, strict=True)
    return [(name, partial(open_column, column)) for name, column in columns]


def open_column(column: Any, title: str) -> Source:
    """Return the source for an array, chunked or not."""
    chunks = getattr(column, "chunks", [column]) or [sys.modules["pyarrow"].nulls(0, column.type)]
    if sys.modules["pyarrow"].types.is_dictionary(column.type):
        return _categorical(chunks)
    return join([_open_chunk(chunk, title) for chunk in chunks], "Arrow chunks", direct=True)


def _categorical(chunks: list[Any]) -> Source:
    code_of: dict[Any, int] = {}
    dictionary, renumbered, codes = None, np.empty(0), []
    for chunk in chunks:
        if dictionary is None or not chunk.dictionary.equals(dictionary):  # Most share theirs.
            names = (dictionary := chunk.dictionary).to_pylist()
            listed = [
                -1 if name is None else code_of.setdefault(name, len(code_of)) for name in names
            ]
            renumbered = np.array([*listed, -1], np.int32)
        codes.append(renumbered[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
    return CategoricalSource(np.concatenate(codes), list(code_of), "in memory")


def _open_chunk(chunk: Any, title: str) -> Source:
    types, kind = sys.modules["pyarrow"].types, chunk.type
    missing = _to_numpy(chunk.is_null()) if chunk.null_count else None
    if types.is_floating(kind) or types.is_temporal(kind):
        return ArraySource(_to_numpy(chunk))
    if _is_number(kind):
        filled = (
            chunk.fill_null(False if types.is_boolean(kind) else 0) if chunk.null_count else chunk
        )
        return ArraySource(_to_numpy(filled), missing=missing)
    if hasattr(chunk, "to_numpy_ndarray") and len(chunk) and not chunk.null_count:
        return ArraySource(chunk.to_numpy_ndarray())  # A tensor, which may permute its axes.
    shape = getattr(kind, "shape", None)  # Hugging Face's arrays are nested lists with a shape.
    levels = [chunk.storage if shape and None not in shape else chunk]
    while _is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    *lists, values = levels
    if not shape and all(types.is_fixed_size_list(each.type) for each in lists):
        shape = [each.type.list_size for each in lists]
    if not (_is_number(values.type) and (shape or len(lists) == 1)):
        return _Objects(chunk, missing)
    if any(each.null_count for each in (lists if types.is_floating(values.type) else levels)):
        raise ValueError(
            f"{title} has a list that is missing, or a missing value in one. Drop those rows, or "
            "fill them, in Arrow first."
        )
    flat = _to_numpy(values)
    if shape:
        return ArraySource(flat.reshape(len(chunk), *shape))
    pointers = chunk.offsets.to_numpy().astype(np.int64) if len(chunk) else np.zeros(1, np.int64)
    return ragged_source(flat, pointers - pointers[0], np.zeros((), flat.dtype))


def _is_number(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _to_numpy(chunk: Any) -> Array:
    return np.asarray(chunk.to_numpy(zero_copy_only=False))


class _Objects(Source):
    """Text, and whatever else is not numbers, as Python objects that are made as they are read."""

    def __init__(self, chunk: Any, missing: Array | None) -> None:
        spec = DenseSpec((len(chunk),), np.dtype(object), missing=missing)
        # The size of such a row is not known, so few are gathered at once.
        super().__init__(spec, Hints("in memory", in_memory=True, most_batches=4), reads=())
        self._chunk = chunk

    def take(self, rows: Rows) -> Dense:
        values = (self._chunk[row].as_py() for row in rows.tolist())
        return Dense(np.fromiter(values, object, len(rows)))
