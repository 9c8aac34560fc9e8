"""`NDArrayIter` for MXNet's `Module`. This is the only importer of MXNet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndbatch import iterator
from ndbatch.arrays import DType, Values, native
from ndbatch.backends import Adapter
from ndbatch.batch import Block, DataBatch
from ndbatch.loader import stream_of
from ndbatch.mx_io import through_getters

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
    name = "mxnet"
    sorts_names = True
    most_batches = 16

    def __init__(self, device: Any) -> None:
        if not isinstance(device, mx.Context | None):
            raise TypeError(
                f"device={device!r} is not an MXNet context. Pass one such as mx.cpu()."
            )
        self._context = device

    def default_dtype(self, value: object) -> str | None:
        return None if isinstance(value, mx.nd.NDArray) else "float32"

    def dtype(self, title: str, dtype: DType) -> DType:
        if dtype.name not in _DTYPES:
            raise TypeError(
                f"{title} has dtype {dtype}, which MXNet cannot hold. "
                f"Use one of {', '.join(_DTYPES)}."
            )
        return native(dtype)

    def zero_copy(self, dtype: DType) -> None:
        return None

    def deliver(self, inputs: Sequence[Any], block: Block) -> list[DataBatch]:
        return list(map(self._batch, super().deliver(inputs, block)))

    def _batch(self, ours: DataBatch) -> Any:
        batch = mx.io.DataBatch(
            list(map(self._array, ours.data)),
            list(map(self._array, ours.label)),
            ours.pad,
            ours.index,
            provide_data=_mxnet_descs(ours.provide_data),
            provide_label=_mxnet_descs(ours.provide_label),
        )
        batch.mask, batch.lengths = ours.mask, ours.lengths
        return batch

    def _array(self, values: Values) -> Any:
        if isinstance(values, np.ndarray):
            return mx.nd.array(values, self._context, values.dtype)
        arrays = (values.data, values.indices, values.indptr)
        return mx.nd.sparse.csr_matrix(arrays, values.shape, self._context, values.dtype)


def _mxnet_descs(descs: list[Any] | None) -> list[Any]:
    return [mx.io.DataDesc(*desc, np.dtype(desc.dtype).type, desc.layout) for desc in descs or ()]


class NDArrayIter(iterator.NDArrayIter, mx.io.DataIter):  # type: ignore[misc]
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
        options["backend"] = _MxnetAdapter(options.pop("device", None))
        super().__init__(data, *args, **options)

    @property
    def provide_data(self) -> list[Any]:
        """An `mx.io.DataDesc` for each data input."""
        return _mxnet_descs(super().provide_data)

    @property
    def provide_label(self) -> list[Any]:
        """An `mx.io.DataDesc` for each label."""
        return _mxnet_descs(super().provide_label)

    def __iter__(self) -> NDArrayIter:
        return self

    def next(self) -> Any:
        """Take the next batch, through `getdata()` and its kin, which a subclass may override."""
        return through_getters(self, stream_of(self).take())
