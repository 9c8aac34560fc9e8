"""An iterator's named inputs, and checking that they fit together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import DType, scipy_holds
from ndbatch.backends import Adapter
from ndbatch.casting import parse_dtype
from ndbatch.columns import CsrSpec, DenseSpec, RaggedSpec, RowSpec
from ndbatch.columns.protocol import LARGE_WINDOW_BYTES
from ndbatch.plan import Buckets, Selection, bucket_rows
from ndbatch.sources import SourceView

_LIST = " A list of arrays is several inputs: to make them rows, use np.stack(...) or Ragged(...)."


@dataclass(frozen=True, eq=False)
class Field:
    """One named input, and the form that the user asked for it in."""

    role: str
    name: str
    #: What the user passed.
    value: Any
    view: SourceView
    axis: int
    dtype: DType
    #: Whether its batches are sparse, which those of a sparse input are without `dense=True`.
    sparse: bool
    #: If it is ragged: the most that its batches are padded to.
    width: int | None = None
    #: Whether its value is an h5py object, or a view of one.
    in_open_file: bool = False
    #: Whether `dtype` is the backend's choice and not the user's, and so must round no integer.
    cast_by_default: bool = False

    @property
    def title(self) -> str:
        """Its name in errors."""
        return f"{self.role} {self.name!r}"

    @property
    def spec(self) -> RowSpec:
        """Its rows as they are read."""
        return self.view.spec

    @property
    def form(self) -> str:
        """Its shape and dtype, for people."""
        return f"{self.batch_shape(self.spec.shape[0])} {self.spec.dtype}"

    @property
    def densified(self) -> bool:
        """Whether it is read sparse and delivered dense."""
        return isinstance(self.spec, CsrSpec) and not self.sparse

    @property
    def gathered_under_gil(self) -> bool:
        """Whether to gather it is mostly work that threads cannot share."""
        spec, row_map = self.spec, self.view.row_map
        if self.view.source.hints.holds_gil and not self.densified:
            return True
        if not isinstance(spec, DenseSpec):
            return isinstance(spec, RaggedSpec)
        windows = row_map is not None and row_map.length > 1
        return spec.dtype.hasobject or (windows and spec.row_bytes < LARGE_WINDOW_BYTES)

    def row_bytes(self, selection: Selection) -> int:
        """Return the memory for an average selected row: as read or as delivered, the larger."""
        read = max(
            -(-self.spec.bytes_of(selection.rows) // len(selection)), self.view.gathered_bytes
        )
        if self.sparse:
            return read * -(-self.dtype.itemsize // self.spec.dtype.itemsize)
        itemsize = max(self.dtype.itemsize, self.spec.dtype.itemsize)
        return max(read, math.prod(self.batch_shape(1)) * itemsize)

    def batch_shape(self, rows: int) -> tuple[int, ...]:
        """Return the shape of a batch of `rows` rows."""
        rest = self.spec.shape[1:]
        if self.width is not None:
            rest = (self.width, *rest[1:])
        return (*rest[: self.axis], rows, *rest[self.axis :])


def common_length(fields: list[Field]) -> int:
    """Check that the fields make one table, and return its number of rows."""
    if not fields or fields[0].role != "data":
        raise ValueError(
            "data is empty. Pass an array with at least one row, or a list or dict of such arrays."
        )
    first, length = fields[0], fields[0].spec.shape[0]
    named = {field.name: field for field in reversed(fields)}
    for field in fields:
        if named[field.name] is not field:
            raise ValueError(
                f"{field.title} has the same name as a data input. Give each input its own name, "
                "with dict keys, data_name or label_name."
            )
        if field.spec.shape[0] != length:
            hint = _LIST * first.name.startswith("_0_")
            if (
                not hint
                and (rows := field.spec.shape[0]) in first.spec.shape[1:]
                and not first.axis
            ):
                axis = first.spec.shape.index(rows)
                hint = f" If the data's rows lie on axis {axis}, pass view(it, axis={axis})."
            raise ValueError(
                f"{field.title} has {field.spec.shape[0]} rows but {first.title} has {length}. "
                f"Every input needs the same length on its batch axis.{hint}"
            )
    if not length:
        raise ValueError(f"{first.title} has no rows. Pass at least one.")
    return length


def with_buckets(
    fields: list[Field], selection: Selection, widths: list[int] | None
) -> tuple[list[Field], Buckets | None]:
    """Return the fields with the widths of the ragged ones, and the rows' buckets if asked for."""
    lengths = {
        field.title: field.spec.lengths(selection.rows)
        for field in fields
        if isinstance(field.spec, RaggedSpec)
    }
    buckets = None if widths is None else bucket_rows(widths, selection, lengths)
    widest = {title: widths[-1] if widths else int(each.max()) for title, each in lengths.items()}
    return [replace(field, width=widest.get(field.title)) for field in fields], buckets


def with_dtypes(fields: list[Field], argument: str, dtype: Any, adapter: Adapter) -> list[Field]:
    """Return the fields with the dtypes that `argument` asks for."""
    names = [field.name for field in fields]
    wanted = dtype if isinstance(dtype, Mapping) else dict.fromkeys(names, dtype)
    if not fields and wanted is not dtype and dtype is not None:
        parse_dtype(argument, dtype, "nothing", np.dtype(bool))  # Unused, but a typo all the same.
    known = set(names)
    for name in wanted:
        if name not in known:
            raise ValueError(
                f"{argument} names {name!r}, which is not one of the inputs that it applies to: "
                f"{names}. Use dtype for data, and label_dtype for labels."
            )
    result = []
    for field in fields:
        by_default = wanted.get(field.name) is None
        value = adapter.default_dtype(field.value) if by_default else wanted[field.name]
        if value is not None:
            target = parse_dtype(argument, value, field.title, field.dtype)
            field = replace(field, dtype=target, cast_by_default=by_default)
        if field.sparse and not scipy_holds(field.dtype):
            raise TypeError(
                f"{field.title} is sparse, and scipy cannot hold {field.dtype}. "
                f"Add dense=True, or choose another {argument}."
            )
        result.append(field)
    return result
