"""Inputs that are in memory, or that numpy maps into it."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.arrays import (
    Array,
    Rows,
    is_number,
    native,
    numpy_dtype,
    pointers_for,
    scipy_holds,
    unmasked,
)
from ndbatch.casting import concatenated, filler, from_lists
from ndbatch.columns import Column, Dense, DenseSpec, RaggedRows, RaggedSpec, RowSpec
from ndbatch.sources.meaning import Categories, Meaning
from ndbatch.sources.outline import require_rows_first
from ndbatch.sources.protocol import File, Hints, Reshape, Source, Strided
from ndbatch.storage.bytes import map_of, request_from_map
from ndbatch.text import a_type

# --------------------------------------------------------------------------------------------------
# Sources over rows that are in memory already.


class ColumnSource(Source):
    """All the rows, as one column, whose arrays may be maps of `files`."""

    def __init__(
        self, spec: RowSpec, column: Column, hints: Hints, files: Sequence[File] = ()
    ) -> None:
        super().__init__(spec, hints, reads=files)
        self.column = column

    def take(self, rows: Rows) -> Column:
        self.check()
        return self.column.take(rows)

    def request(self, starts: Rows, stops: Rows) -> int:
        return sum(request_from_map(*runs) for runs in self.column.places(starts, stops))


IN_MEMORY = Hints("in memory", in_memory=True)


class Computed(Source):
    """Dense rows that `make` returns for their numbers, each as cheap to reach as any other."""

    def __init__(
        self,
        spec: DenseSpec,
        make: Callable[[Rows], Array],
        hints: Hints = IN_MEMORY,
        reads: Sequence[Source | File] = (),
    ) -> None:
        super().__init__(spec, hints, reads=reads)
        self._make = make

    def take(self, rows: Rows) -> Dense:
        return Dense(self._make(rows).astype(self.spec.dtype, copy=False))


class ArraySource(Strided):
    """A numpy array or memory map, of any strides or byte order. It is never copied whole."""

    def __init__(
        self, array: Array, axis: int = 0, missing: Array | None = None, hints: Hints | None = None
    ) -> None:
        paged = map_of(array) is not None
        route = "memory map" if paged else "in memory"
        hints = hints or Hints(route, in_memory=not isinstance(array, np.memmap), paged=paged)
        self._array = array = np.moveaxis(np.asarray(array), axis, 0)
        missing = np.moveaxis(missing, axis, 0) if missing is not None and missing.any() else None
        super().__init__(DenseSpec(array.shape, array.dtype, missing=missing), hints, reads=())
        # np.take copies a non-contiguous or unaligned array whole before it gathers.
        self._takes = array.flags.c_contiguous and array.flags.aligned

    def array(self) -> Array:
        return self._array

    def take(self, rows: Rows) -> Dense:
        array = self._array
        return Dense(array.take(rows, 0) if self._takes else np.ascontiguousarray(array[rows]))

    def request(self, starts: Rows, stops: Rows) -> int:
        return request_from_map(self._array, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        return request_from_map(reshape(self._array), starts, stops)


# --------------------------------------------------------------------------------------------------
# Categoricals. Their codes take a byte or two a row, so they are held in memory.


class CategoricalSource(Source):
    """int64 codes into a list of `count` names, with -1 for a missing value."""

    def __init__(self, title: str, codes: Array, count: int, route: str) -> None:
        plain = codes.ndim == 1 and codes.dtype.kind in "iu"
        if not plain or codes.min(initial=0) < -1 or (codes >= count).any():
            raise ValueError(
                f"{title} does not hold one code a row from -1 to {count - 1}, as its categories "
                "require. Write it again."
            )
        spec = DenseSpec(codes.shape, np.dtype(np.int64))
        super().__init__(spec, Hints(route, in_memory=True, stable=True), reads=())
        self._codes, self._count = codes.astype(np.min_scalar_type(-count - 1)), count

    @classmethod
    def named(cls, title: str, codes: Array, categories: Categories) -> CategoricalSource:
        """Return a table's column."""
        source = cls(title, codes, len(categories.names), "in memory")
        source.meaning = Meaning(categories)
        return source

    @classmethod
    def join(cls, sources: Sequence[CategoricalSource]) -> CategoricalSource:
        """Join several that have the same codes end to end."""
        codes = np.concatenate([source._codes for source in sources])
        return cls("", codes, max(source._count for source in sources), sources[0].hints.route)

    def recoded(self, recode: Callable[[Array], Array]) -> CategoricalSource:
        """Return the same rows with other codes."""
        table = recode(np.append(np.arange(self._count), -1))
        count = int(table.max()) + 1
        codes = table.astype(np.min_scalar_type(-count - 1))[self._codes]
        return CategoricalSource("", codes, count, self.hints.route)

    def take(self, rows: Rows) -> Dense:
        return Dense(self._codes.take(rows).astype(np.int64))


# --------------------------------------------------------------------------------------------------
# Lists of numbers or strings, and ranges.

# numpy pads every string to the longest. That is done at once if it adds this many characters a row
# at most, and otherwise a block at a time.
_MOST_PADDING = 16


def open_list(title: str, values: Sequence[Any], layout: str) -> Source:
    """Return the source for a list of numbers or of strings, with every value as it was."""
    if isinstance(values, range) and values and max(map(abs, (values[0], values[-1]))) < 2**62:
        spec = DenseSpec((len(values),), np.dtype(np.int64))
        return Computed(spec, lambda rows: rows * values.step + values.start)
    kinds = set(map(type, values))
    for text, code, nul in ((str, "U", "\0"), (bytes, "S", b"\0")):
        if kinds and all(issubclass(kind, text) for kind in kinds):
            return _texts(values, code, nul)
    if not all(issubclass(kind, numbers.Number | np.generic) for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(
            f"{title} is a list of {names}, which is ambiguous. For one input with these as its "
            "rows, pass np.asarray(...) of it, or Ragged(...) if they differ in length. For "
            "several inputs, pass a dict of arrays."
        )
    array = np.asarray(values)
    rounded = array.dtype.kind == "f" and any(
        isinstance(value, numbers.Integral) and int(value) != int(stored)
        for value, stored in zip(values, array.tolist(), strict=True)
    )
    if array.dtype.kind in "SU" or rounded:
        raise ValueError(
            f"{title} is a list whose values would change as one {array.dtype} array. "
            "Pass np.asarray(..., dtype=...) with the dtype that you mean."
        )
    return ArraySource(array)


def _texts(values: Sequence[Any], code: str, nul: Any) -> Source:
    objects, width = np.fromiter(values, object, len(values)), max(1, *map(len, values))
    if any(value.endswith(nul) for value in values):  # numpy's strings drop trailing NULs.
        return ArraySource(objects)
    if width > sum(map(len, values)) / len(values) + _MOST_PADDING:
        return Computed(DenseSpec(objects.shape, np.dtype(f"{code}{width}")), objects.take)
    array = np.asarray(values)
    # numpy spells some subclasses otherwise, such as an enum's members.
    return ArraySource(array if array.tolist() == list(values) else objects)


# --------------------------------------------------------------------------------------------------
# `Ragged`, and its source.


class Ragged:
    """Sequences of numbers that differ in length, as one input. They are copied into one buffer.

    Each batch is padded with `pad_value`, and `batch.lengths` has its rows' own lengths. A
    sequence may have more axes, on which all must agree.

    >>> from ndbatch import NDArrayIter
    >>> batch = NDArrayIter(Ragged([[1, 2, 3], [4]], pad_value=-1), batch_size=2).next()
    >>> batch.data[0].tolist(), batch.lengths["data"].tolist()
    ([[1, 2, 3], [4, -1, -1]], [3, 1])
    """

    def __init__(self, sequences: Iterable[Any], pad_value: Any = 0) -> None:
        if not isinstance(sequences, Iterable) or isinstance(sequences, Mapping | str | bytes):
            raise TypeError(
                f"sequences is {a_type(sequences)}. Pass a list with a list or an array "
                "for each row."
            )
        rows = [_row(number, sequence) for number, sequence in enumerate(sequences)]
        self._pointers = pointers_for(np.array([len(row) for row in rows], np.int64))
        self._values = _end_to_end(rows, pad_value)
        self._pad_value = filler("pad_value", pad_value, self._values.dtype)

    @property
    def lengths(self) -> Rows:
        """The length of each row."""
        return np.diff(self._pointers)

    def __len__(self) -> int:
        return len(self._pointers) - 1

    def __getitem__(self, index: int) -> Array:
        row = range(len(self))[operator.index(index)]
        return self._values[self._pointers[row] : self._pointers[row + 1]].copy()

    def __repr__(self) -> str:
        longest = self.lengths.max(initial=0)
        return f"<Ragged: {len(self)} rows of up to {longest} {self._values.dtype}>"


def ragged_of(values: Array, pointers: Rows, pad_value: Array) -> Ragged:
    """Return a `Ragged` that takes over these arrays."""
    rows = object.__new__(Ragged)
    rows._values, rows._pointers, rows._pad_value = values, pointers, pad_value
    return rows


def _row(number: int, sequence: Any) -> Array:
    try:
        convert = from_lists if isinstance(sequence, list | tuple) else unmasked
        row = convert(f"sequences[{number}]", sequence)
    except ValueError as error:
        raise ValueError(f"sequences[{number}] is not one array of numbers: {error}") from None
    if not row.ndim or not is_number(row.dtype):
        raise TypeError(
            f"sequences[{number}] is {a_type(sequence)} of shape {row.shape} and dtype "
            f"{row.dtype}. Give each row as a list or an array of numbers."
        )
    if not len(row) and not hasattr(sequence, "dtype"):
        return np.empty(0, object)  # numpy would make floats of `[]`.
    return row


def _end_to_end(rows: list[Array], pad_value: Any) -> Array:
    # Empty rows have a say in the dtype only if there are no others.
    full = [row for row in rows if len(row)] or [row for row in rows if row.dtype != object][:1]
    if not full:
        return np.empty(0, np.asarray(pad_value).dtype)
    for number, row in enumerate(rows):
        if len(row) and row.shape[1:] != full[0].shape[1:]:
            raise ValueError(
                f"sequences[{number}] has shape {row.shape}, and an earlier one {full[0].shape}. "
                "Only the first axis may differ; for more, use a DataLoader with batchify.Pad."
            )
    # With room after the last row for it to be read at any batch's width.
    room = np.zeros((max(map(len, full)), *full[0].shape[1:]), full[0].dtype)
    values = concatenated("sequences", [*full, room])
    return values.astype(native(values.dtype), order="C", copy=False)


def open_ragged(title: str, rows: Ragged, layout: str) -> ColumnSource:
    """Return the source for a `Ragged`."""
    require_rows_first(title, "ragged", layout)
    return ragged_source(rows._values, rows._pointers, rows._pad_value)


def ragged_source(values: Array, pointers: Rows, pad_value: Array) -> ColumnSource:
    """Return the source whose row `i` is `values[pointers[i] : pointers[i + 1]]`."""
    shape = (len(pointers) - 1, int(np.diff(pointers).max(initial=0)), *values.shape[1:])
    column = RaggedRows(values, pointers[:-1], pointers[1:], pad_value)
    spec = RaggedSpec(shape, values.dtype, pointers, pad_value)
    return ColumnSource(spec, column, Hints("in memory, ragged", in_memory=True))


# --------------------------------------------------------------------------------------------------
# torch, JAX and MXNet arrays, as numpy or scipy ones. No framework is imported.
#
# An array on the CPU is shared (MXNet's is copied); one on a GPU is copied to the host once.


def from_torch(title: str, tensor: Any) -> Any:
    """Return a dense tensor as a numpy array, and a sparse one as a scipy matrix."""
    torch = sys.modules["torch"]
    try:
        dtype = numpy_dtype(tensor.dtype)
    except TypeError as error:
        raise TypeError(
            f"{title} has dtype {tensor.dtype}: {error}. Or convert it with .float() first."
        ) from None
    tensor = tensor.detach().cpu()
    if tensor.layout == torch.strided:
        if dtype.type.__module__ == "numpy":
            return tensor.numpy(force=True)
        return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
    if tensor.ndim != 2 or tensor.dense_dim() or not scipy_holds(dtype):
        raise TypeError(
            f"{title} is a sparse {tensor.dtype} tensor of shape {tuple(tensor.shape)}, which is "
            "not a matrix that scipy can hold. Convert it with .to_dense() or .float()."
        )
    if tensor.layout != torch.sparse_csr:
        tensor = tensor.to_sparse_coo().coalesce().to_sparse_csr()
    arrays = (tensor.values(), tensor.col_indices(), tensor.crow_indices())
    return scipy.sparse.csr_matrix(tuple(array.numpy() for array in arrays), tuple(tensor.shape))


def from_jax(title: str, array: Any) -> Any:
    """Return a dense JAX array as a numpy array."""
    if hasattr(array, "nse"):
        raise TypeError(
            f"{title} is a JAX {type(array).__name__}, which cannot be read by rows. "
            "Pass a scipy sparse matrix, or its .todense()."
        )
    return np.asarray(array)


def from_mxnet(title: str, array: Any) -> Any:
    """Return an MXNet array as a numpy array, or as a scipy matrix if it is CSR."""
    return array.asscipy() if getattr(array, "stype", None) == "csr" else array.asnumpy()
