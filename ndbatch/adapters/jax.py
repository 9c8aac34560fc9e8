"""The JAX backend: batches that are pytrees of arrays, with as few shapes as can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.sparse import BCSR
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from ndbatch.adapters.base import Adapter, Form
from ndbatch.arrays import Array, Column, DType, Rows, is_number, native
from ndbatch.batch import DataBatch, Schema, assemble

# Up to this size a compiled identity moves a batch several times as fast as `device_put`.
_SMALL_BYTES = 2**20
_INT32_MAX = 2**31 - 1


class JaxAdapter(Adapter):
    """Delivers arrays on a device, or spread over several by a `NamedSharding`."""

    most_batches = 16

    def __init__(self, device: Any) -> None:
        if isinstance(device, jax.Device):
            # JAX's name for a sharding on one device differs between versions.
            device = jax.device_put(np.zeros(0, np.int8), device).sharding
        single = isinstance(device, Sharding) and len(device.device_set) == 1
        if not (single or isinstance(device, NamedSharding | None)):
            raise TypeError(
                f"device={device!r} means nothing to backend='jax'. Pass a jax.Device, such as "
                "jax.devices()[0], or a NamedSharding."
            )
        if device is not None and not device.is_fully_addressable:
            raise ValueError(
                f"device={device!r} includes devices of other processes. Use this process's own."
            )
        self._sharding: Sharding | None = device
        # Settled now, so that the descriptors stay true if the setting is changed for a while.
        self._index_dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
        self._stored: list[int] = []

    def dtype(self, title: str, dtype: DType) -> DType:
        held = native(dtype)
        if not is_number(dtype) or not _holds(held):
            raise TypeError(
                f"{title} has dtype {dtype}, which backend='jax' cannot hold. Convert it with "
                "dtype=, label_dtype= or transform=, or use backend='numpy'."
            )
        if self._index_dtype == np.int32 and held.itemsize == (16 if held.kind == "c" else 8):
            return np.dtype(f"{held.kind}{held.itemsize // 2}")
        return held

    def accept(self, forms: Sequence[Form]) -> None:
        self._stored = [form.stored_bound() if form.stored_bound else 1 for form in forms]
        for form in forms:
            if form.sparse and self._index_dtype == np.int32 and form.shape[1] > _INT32_MAX:
                raise _too_wide(f"{form.title} has {form.shape[1]} columns")
            if not isinstance(self._sharding, NamedSharding):
                continue
            if form.sparse:
                raise ValueError(
                    f"{form.title} is sparse, and JAX cannot shard that. "
                    "Add dense=True, or pass one device as device=."
                )
            sharding = _moved(self._sharding, len(form.shape), form.axis)
            if not _divides(sharding, form.shape):
                raise ValueError(
                    f"{form.title} has batches of shape {form.shape}, which device={sharding} "
                    "does not divide evenly. Change the sharding's spec."
                )

    def accept_rows(self, batch_sizes: Iterable[int], highest_row: int) -> None:
        if highest_row > np.iinfo(self._index_dtype).max:
            raise _too_wide(f"batch.index must hold row number {highest_row}")
        if not isinstance(self._sharding, NamedSharding):
            return
        for size in batch_sizes:
            if not _divides(_moved(self._sharding, 1, 0), (size,)):
                raise ValueError(
                    f"device={self._sharding} cannot divide a batch of {size} rows evenly. Make "
                    "batch_size a multiple of its devices, and use a last_batch_handle other than "
                    "'keep'."
                )

    def deliver(
        self, pieces: list[Any], schema: Schema, rows: Rows, batch_size: int, pad: int
    ) -> list[DataBatch]:
        if self._index_dtype == np.int64 and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
            raise RuntimeError(
                "The iterator was built with jax_enable_x64 on, and it is now off, so JAX would "
                "wrap its integers. Use the iterator under the setting that it was built with."
            )
        origin = (schema, rows.astype(self._index_dtype), batch_size, np.asarray)
        axes = [(layout or "N").index("N") for layout in schema.layouts]
        return [self._on_device(batch, axes) for batch in assemble(pieces, origin, pad)]

    def _on_device(self, batch: DataBatch, axes: list[int]) -> DataBatch:
        columns = [*batch, batch.index, batch.mask]
        arrays: list[Array] = []
        shardings: list[Sharding | None] = []
        for place, (column, axis) in enumerate(zip(columns, [*axes, 0, 0], strict=True)):
            parts = [column] if isinstance(column, np.ndarray) else self._padded(column, place)
            arrays += parts
            shardings += [_moved(self._sharding, part.ndim, axis) for part in parts]
        placed = iter(_put(arrays, tuple(shardings)))
        *inputs, batch.index, batch.mask = [
            next(placed) if isinstance(column, np.ndarray) else _bcsr(placed, column.shape)
            for column in columns
        ]
        batch.data, batch.label = inputs[: len(batch.data)], inputs[len(batch.data) :]
        return batch

    def _padded(self, matrix: Column, place: int) -> list[Array]:
        """Return a CSR matrix's arrays, padded to a length that few batches differ in."""
        length, stored = self._stored[place], len(matrix.data)
        while length < stored:
            length *= 2
        values = np.zeros(length, matrix.dtype)
        # JAX marks padding with an index that is out of bounds.
        index_dtype = np.int32 if max(matrix.shape[1], length) <= _INT32_MAX else np.int64
        indices = np.full(length, matrix.shape[1], index_dtype)
        values[:stored], indices[:stored] = matrix.data, matrix.indices
        return [values, indices, matrix.indptr.astype(index_dtype)]


def _holds(dtype: DType) -> bool:
    found = getattr(jax.numpy, dtype.name, None)
    return found is not None and np.dtype(found) == dtype


def _too_wide(fault: str) -> OverflowError:
    return OverflowError(
        f"{fault}, which does not fit the 32-bit integers that JAX is using. "
        "Call jax.config.update('jax_enable_x64', True) first."
    )


@cache
def _moved(sharding: Any, ndim: int, axis: int) -> Any:
    """Return `sharding` for `ndim` axes, with the first entry of its spec moved to `axis`."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    batch, *rest = [*sharding.spec, *[None] * ndim][:ndim]
    rest.insert(axis, batch)
    while rest and rest[-1] is None:
        rest.pop()
    spec = PartitionSpec(*rest)  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _divides(sharding: Sharding, shape: tuple[int, ...]) -> bool:
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return False
    return True


def _put(arrays: list[Array], shardings: tuple[Sharding | None, ...]) -> Sequence[jax.Array]:
    placed: Sequence[jax.Array]
    if sum(array.nbytes for array in arrays) <= _SMALL_BYTES:
        placed = _identity(shardings)(*arrays)
    else:
        placed = jax.device_put(tuple(arrays), shardings)
    return placed


@cache
def _identity(shardings: tuple[Sharding | None, ...]) -> Callable[..., Sequence[jax.Array]]:
    def ndbatch_to_device(*arrays: jax.Array) -> Sequence[jax.Array]:
        return arrays

    if shardings[0] is None:
        return jax.jit(ndbatch_to_device)
    return jax.jit(ndbatch_to_device, in_shardings=shardings, out_shardings=shardings)


def _bcsr(placed: Any, shape: tuple[int, int]) -> BCSR:
    arrays = next(placed), next(placed), next(placed)
    return BCSR(arrays, shape=shape, indices_sorted=True, unique_indices=True)


def _flatten(batch: DataBatch) -> tuple[tuple[Any, ...], tuple[Schema, Any]]:
    # `pad` is left out and found again from `mask`: as static data it would cost a trace for the
    # last batch, and as a leaf it would have no batch axis to shard or map over.
    children = (batch.data, batch.label, batch.index, batch.mask, batch.lengths)
    return children, (batch._schema, batch.bucket_key)


def _unflatten(static: tuple[Schema, Any], children: Iterable[Any]) -> DataBatch:
    batch = object.__new__(DataBatch)
    batch._schema, batch.bucket_key = static
    batch.data, batch.label, batch.index, batch.mask, batch.lengths = children
    return batch


jax.tree_util.register_pytree_node(DataBatch, _flatten, _unflatten)
