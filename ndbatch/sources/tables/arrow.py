"""Arrow tables and arrays. They may be maps of files, so each chunk is read where it lies."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.join import join
from ndbatch.sources.meaning import Categories
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.columns import ArraySource
from ndbatch.sources.protocol import Hints, Source
from ndbatch.sources.ragged import ragged_source
from ndbatch.sources.tables.stack import Opener
from ndbatch.sources.watched import files_mapped_at, watched


def columns_of(table: Any) -> list[tuple[Any, Opener]]:
    """Return the name of each column, and what opens it. An index that pandas stored is none."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", ())
    pairs = zip(table.schema.names, table.columns, strict=True)
    columns: list[tuple[Any, Opener]] = [(n, partial(open_column, each)) for n, each in pairs]
    return [(name, opener) for name, opener in columns if name not in indexes] or columns


def open_column(column: Any, title: str) -> Source:
    """Return the source for an array, chunked or not."""
    chunks = _chunks(column)
    if is_categorical(column):
        return _categorical(chunks, title)
    # pyarrow lets nobody write to a map of a file, or to memory that it has only borrowed.
    borrowed = (b for chunk in chunks for b in chunk.buffers() if b and not b.is_mutable)
    files = files_mapped_at(title, [buffer.address for buffer in borrowed])
    for file in files:
        file.check()
    source = join([_open_chunk(chunk, title) for chunk in chunks], "Arrow chunks", direct=True)
    return watched(source, files)


def is_categorical(column: Any) -> bool:
    """Say whether an array is of a dictionary type."""
    return bool(sys.modules["pyarrow"].types.is_dictionary(column.type))


def nests_gaps_in_integers(column: Any) -> bool:
    """Say whether an array of lists or structs lacks some of the integers in those."""
    waiting = [chunk for chunk in _chunks(column) if chunk.type.num_fields]
    for each in waiting:
        if each.null_count and sys.modules["pyarrow"].types.is_integer(each.type):
            return True
        if each.type.num_fields and hasattr(each, "flatten"):
            inner = [each.keys, each.items] if hasattr(each, "items") else each.flatten()
            waiting += inner if isinstance(inner, list) else [inner]
    return False


def _chunks(column: Any) -> list[Any]:
    return getattr(column, "chunks", [column]) or [sys.modules["pyarrow"].nulls(0, column.type)]


def _categorical(chunks: list[Any], title: str) -> Source:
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
    return CategoricalSource.named(title, np.concatenate(codes), Categories(list(code_of)))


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
    # A tensor is one list of its values, and one of Hugging Face's arrays is nested lists.
    shape = getattr(kind, "shape", None)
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
        # Not `to_numpy_ndarray`, which scrambles the values if three axes trade places.
        order = getattr(kind, "permutation", None) or range(len(shape))
        return ArraySource(flat.reshape(len(chunk), *shape).transpose(0, *(1 + n for n in order)))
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
