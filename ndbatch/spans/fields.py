"""The `data` and `label` arguments: naming each input, and checking that they fit together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import DType, scipy_holds
from ndbatch.casting import parse_dtype, same_dtype
from ndbatch.plan import Buckets, Selection, bucket_rows
from ndbatch.sources import Source, batch_axis, is_scalar, open_source, row_lengths

_LIST = " A list of arrays is several inputs: to make them rows, use np.stack(...) or Ragged(...)."


@dataclass(frozen=True, eq=False)
class Field:
    """One named input, and the form that the user asked for it in."""

    role: str
    name: str
    #: What the user passed.
    value: Any
    source: Source
    axis: int
    dtype: DType
    #: Whether its batches are sparse, which those of a sparse source are without `dense=True`.
    sparse: bool
    #: If it is ragged: the most that its batches are padded to.
    width: int | None = None

    @property
    def title(self) -> str:
        """Its name in errors."""
        return f"{self.role} {self.name!r}"

    @property
    def as_stored(self) -> bool:
        """Whether `dense` and `dtype` leave its rows as they are read."""
        densified = self.source.sparse and not self.sparse
        return not densified and same_dtype(self.dtype, self.source.dtype)

    @property
    def row_bytes(self) -> int:
        """The memory that a row takes, as read or as delivered, whichever is more."""
        if self.sparse:
            return self.source.row_bytes * -(-self.dtype.itemsize // self.source.dtype.itemsize)
        itemsize = max(self.dtype.itemsize, self.source.dtype.itemsize)
        return max(self.source.row_bytes, math.prod(self.batch_shape(1)) * itemsize)

    def batch_shape(self, rows: int) -> tuple[int, ...]:
        """Return the shape of a batch of `rows` rows."""
        rest = self.source.shape[1:]
        if self.width is not None:
            rest = (self.width, *rest[1:])
        return (*rest[: self.axis], rows, *rest[self.axis :])


def open_fields(
    role: str, inputs: Any, default_name: str, layout: str, dtype: Any, dense: bool
) -> list[Field]:
    """Return the fields of the `data` or the `label` argument, as `role` says."""
    fields = []
    for name, value in _named(role, inputs, default_name).items():
        source = open_source(f"{role} {name!r}", value, layout)
        axis = batch_axis(f"{role} {name!r}", source.shape, layout)
        sparse = source.sparse and not dense
        fields.append(Field(role, name, value, source, axis, source.dtype, sparse))
    return _with_dtypes(fields, "dtype" if role == "data" else "label_dtype", dtype)


def common_length(fields: list[Field]) -> int:
    """Check that the fields make one table, and return its number of rows."""
    if not fields or fields[0].role != "data":
        raise ValueError(
            "data is empty. Pass an array with at least one row, or a list or dict of such arrays."
        )
    first, length = fields[0], fields[0].source.shape[0]
    for place, field in enumerate(fields):
        if any(field.name == other.name for other in fields[:place]):
            raise ValueError(
                f"{field.title} has the same name as a data input. Give each input its own name, "
                "with dict keys, data_name or label_name."
            )
        if field.source.shape[0] != length:
            listed = field.role == "data" and first.name.startswith("_0_")
            raise ValueError(
                f"{field.title} has {field.source.shape[0]} rows but {first.title} has {length}. "
                f"Every input needs the same length on its batch axis.{_LIST * listed}"
            )
    if not length:
        raise ValueError(f"{first.title} has no rows. Pass at least one.")
    return length


def with_buckets(
    fields: list[Field], selection: Selection, widths: list[int] | None
) -> tuple[list[Field], Buckets | None]:
    """Return the fields with the widths of the ragged ones, and the rows' buckets if asked for."""
    lengths = {
        field.title: row_lengths(field.source.pointers, selection.rows)
        for field in fields
        if field.source.ragged and field.source.pointers is not None
    }
    buckets = None if widths is None else bucket_rows(widths, selection, lengths)
    widest = {title: widths[-1] if widths else int(each.max()) for title, each in lengths.items()}
    return [replace(field, width=widest.get(field.title)) for field in fields], buckets


def _named(role: str, inputs: Any, default_name: str) -> dict[str, Any]:
    if not isinstance(default_name, str):
        raise TypeError(f"{role}_name={default_name!r} is not a string. Pass one such as {role!r}.")
    if inputs is None:
        return {}
    # HDF5 groups and scipy's DOK matrices are mappings too, but each is one input.
    if isinstance(inputs, Mapping) and not (hasattr(inputs, "attrs") or hasattr(inputs, "shape")):
        for name in inputs:
            if not isinstance(name, str):
                raise TypeError(f"{role} has the key {name!r}. Name each input with a string.")
        return dict(inputs)
    if isinstance(inputs, list | tuple):
        if not inputs:
            return {}
        one_input = is_scalar(inputs[0]) or all(isinstance(item, list | tuple) for item in inputs)
        if not one_input:
            if len(inputs) == 1:
                return {default_name: inputs[0]}
            return {f"_{place}_{default_name}": item for place, item in enumerate(inputs)}
    return {default_name: inputs}


def _with_dtypes(fields: list[Field], argument: str, dtype: Any) -> list[Field]:
    names = [field.name for field in fields]
    wanted = dtype if isinstance(dtype, Mapping) else dict.fromkeys(names, dtype)
    if not fields and wanted is not dtype and dtype is not None:
        parse_dtype(argument, dtype, "nothing", np.dtype(bool))  # Unused, but a typo all the same.
    for name in wanted:
        if name not in names:
            raise ValueError(
                f"{argument} names {name!r}, which is not one of the inputs that it applies to: "
                f"{names}. Use dtype for data, and label_dtype for labels."
            )
    result = []
    for field in fields:
        if (value := wanted.get(field.name)) is not None:
            field = replace(field, dtype=parse_dtype(argument, value, field.title, field.dtype))
        if field.sparse and not scipy_holds(field.dtype):
            raise TypeError(
                f"{field.title} is sparse, and scipy cannot hold {field.dtype}. "
                f"Add dense=True, or choose another {argument}."
            )
        result.append(field)
    return result
