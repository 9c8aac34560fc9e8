"""`NDArrayIter` for MXNet's `Module`. This is the only importer of MXNet."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ndbatch import ndarray_iter
from ndbatch.adapters import Adapter
from ndbatch.arrays import Array, Column, DType, Rows, native
from ndbatch.batch import DataBatch, Schema
from ndbatch.casting import parse_dtype
from ndbatch.spans.fields import Field, open_fields

try:
    import mxnet as mx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ndbatch.mxnet needs MXNet ({error}). Run `pip install mxnet==1.9.1 'numpy<1.24'`, or use "
        "ndbatch.NDArrayIter, which does not.",
        name=error.name,
    ) from None

__all__ = ["NDArrayIter"]

_DTYPES = ("float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")


class _MxnetAdapter(Adapter):
    most_batches = 16

    def __init__(self, device: Any) -> None:
        if not isinstance(device, mx.Context | None):
            raise TypeError(
                f"device={device!r} is not an MXNet context. Pass one such as mx.cpu()."
            )
        self._context = device

    def dtype(self, title: str, dtype: DType) -> DType:
        if dtype.name not in _DTYPES:
            raise TypeError(
                f"{title} has dtype {dtype}, which MXNet cannot hold. "
                f"Use one of {', '.join(_DTYPES)}."
            )
        return native(dtype)

    def sharing(self, dtype: DType) -> None:
        return None

    def deliver(
        self,
        pieces: list[Any],
        schema: Schema,
        rows: Rows,
        lengths: dict[str, Array],
        batch_size: int,
        pad: int,
    ) -> list[DataBatch]:
        batches = super().deliver(pieces, schema, rows, lengths, batch_size, pad)
        return list(map(self._batch, batches))

    def _batch(self, ours: DataBatch) -> Any:
        batch = mx.io.DataBatch(
            list(map(self._array, ours.data)),
            list(map(self._array, ours.label)),
            ours.pad,
            ours.index,
            provide_data=_descs(ours.provide_data),
            provide_label=_descs(ours.provide_label),
        )
        batch.mask, batch.lengths = ours.mask, ours.lengths
        return batch

    def _array(self, column: Column) -> Any:
        if isinstance(column, np.ndarray):
            return mx.nd.array(column, self._context, column.dtype)
        parts = (column.data, column.indices, column.indptr)
        return mx.nd.sparse.csr_matrix(parts, column.shape, self._context, column.dtype)


def _descs(descs: list[Any] | None) -> list[Any]:
    return [mx.io.DataDesc(*desc, np.dtype(desc.dtype).type, desc.layout) for desc in descs or ()]


class NDArrayIter(ndarray_iter.NDArrayIter, mx.io.DataIter):  # type: ignore[misc]
    """`ndbatch.NDArrayIter` as an `mx.io.DataIter`, with the same arguments but for `backend`.

    As in MXNet, inputs are sorted by name and are float32 unless they are MXNet arrays or `dtype`
    says otherwise, and a loop does not start an epoch: `reset()` does. `device` is a context.

    >>> it = NDArrayIter(np.eye(3), [0, 1, 2], batch_size=2)
    >>> [(batch.label[0].asnumpy().tolist(), batch.pad) for batch in it]
    [([0.0, 1.0], 0), ([2.0, 0.0], 1)]
    """

    def __init__(self, data: Any, *args: Any, **options: Any) -> None:
        if "backend" in options:
            raise TypeError(
                f"backend={options['backend']!r} is not an argument of ndbatch.mxnet.NDArrayIter, "
                "which gives MXNet arrays. Use ndbatch.NDArrayIter."
            )
        super().__init__(data, *args, backend="mxnet", **options)

    def __iter__(self) -> NDArrayIter:
        return self

    def next(self) -> Any:
        """Take the next batch, through `getdata()` and its kin, which a subclass may override."""
        batch = copy.copy(super().next())
        batch.data, batch.label, batch.pad = self.getdata(), self.getlabel(), self.getpad()
        return batch

    @staticmethod
    def _open_adapter(backend: str, device: Any, pin_memory: bool = False) -> Adapter:
        return _MxnetAdapter(device)

    @staticmethod
    def _open_fields(
        role: str, inputs: Any, default_name: str, layout: str, dtype: Any, dense: bool
    ) -> list[Field]:
        fields = open_fields(role, inputs, default_name, layout, dtype, dense)
        for place, field in enumerate(fields):
            asked = dtype.get(field.name) if isinstance(dtype, Mapping) else dtype
            if asked is None and not isinstance(field.value, mx.nd.NDArray):
                usual = parse_dtype("dtype", "float32", field.title, field.dtype)
                fields[place] = replace(field, dtype=usual)
        return sorted(fields, key=lambda field: field.name)

    def _described(self) -> list[Any]:
        return _descs(super()._described())
