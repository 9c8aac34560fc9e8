"""The JAX backend: batches that are pytrees of arrays, with as few shapes as can be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, cast

import jax
import numpy as np
from jax.experimental.sparse import BCSR
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from ndbatch.arrays import Array, DType, Matrix, Values, is_number, native
from ndbatch.backends import NARROWED, Adapter, Form
from ndbatch.batch import Block, DataBatch, assemble, register_with_jax

# A compiled identity moves a batch several times as fast as `device_put`. But it is compiled for
# each shape, and padded batches can have very many.
_MOST_COMPILED = 16
_UNPLACED = (np.ndarray, jax.core.Tracer)
_INT32_MAX = 2**31 - 1


class JaxAdapter(Adapter):
    """Delivers arrays on a device, or spread over several by a `NamedSharding`."""

    name = "jax"
    most_batches = 16

    def __init__(self, device: Any) -> None:
        if isinstance(device, jax.Device):
            if device.process_index != jax.process_index():
                raise ValueError(f"device={device!r} belongs to another process. Use a local one.")
            # JAX's name for a sharding on one device differs between versions.
            device = jax.device_put(np.zeros(0, np.int8), device).sharding
        single = isinstance(device, Sharding) and len(device.device_set) == 1
        if not (single or isinstance(device, NamedSharding | None)):
            raise TypeError(
                f"device={device!r} means nothing to backend='jax'. Pass a jax.Device, such as "
                "jax.devices()[0], or a NamedSharding."
            )
        self.global_arrays = device is not None and not device.is_fully_addressable
        if self.global_arrays and not isinstance(device, NamedSharding):
            raise ValueError(f"device={device!r} reaches other processes. Use a NamedSharding.")
        # The parts that a delivered array holds.
        self._parts = 1
        self._sharding: Sharding | None = device
        # Settled now, so that the descriptors stay true if the setting is changed for a while.
        self._index_dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
        self._stored: list[int] = []
        self._sparse = False
        # Whether the user reads `index` and `mask`, which cost as much to place as small data does.
        self._places_index = self.global_arrays
        self._compiled: dict[tuple[tuple[int, ...], ...], Callable[..., list[Any]]] = {}
        # The shapes and sparseness that `convert` last accepted.
        self._form: list[tuple[tuple[int, ...], bool]] = []

    def dtype(self, title: str, dtype: DType) -> DType:
        held = native(dtype)
        if not is_number(dtype) or not _holds(held):
            raise TypeError(
                f"{title} has dtype {dtype}, which backend='jax' cannot hold. Convert it with "
                "dtype=, label_dtype= or transform=, or use backend='numpy'. For text labels, pass "
                "view(it).encode()."
            )
        if self._index_dtype == np.int32 and held.itemsize == (16 if held.kind == "c" else 8):
            return np.dtype(f"{held.kind}{held.itemsize // 2}")
        return held

    def zero_copy(self, dtype: DType) -> None:
        return None

    def accept(self, forms: Sequence[Form]) -> None:
        self._stored = [form.stored_bound() if form.stored_bound else 1 for form in forms]
        self._sparse = any(form.sparse for form in forms)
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
            sharding = moved(self._sharding, len(form.shape), form.axis)
            shape = global_shape(form.shape, form.axis, self._parts)
            if not divides(sharding, shape):
                raise ValueError(
                    f"{form.title} has batches of shape {shape}, which device={sharding} "
                    "does not divide evenly. Change the sharding's spec."
                )

    def accept_parts(self, parts: int, part: int, batch_size: int | None, short: bool) -> None:
        if not (self.global_arrays and isinstance(self._sharding, NamedSharding)):
            return
        if short or batch_size is None:
            raise ValueError(
                f"device={self._sharding} makes one array of the batches of all processes, so "
                "they must be of one size. Use a batch_size, and a tail other than 'keep'."
            )
        check_split(self._sharding, parts, part, batch_size)
        self._parts = parts

    def accept_rows(self, batch_sizes: Iterable[int], highest_row: int) -> None:
        if highest_row > np.iinfo(self._index_dtype).max:
            raise _too_wide(f"batch.index must hold row number {highest_row}")
        if not isinstance(self._sharding, NamedSharding):
            return
        for size in batch_sizes:
            if not divides(moved(self._sharding, 1, 0), (size * self._parts,)):
                raise ValueError(
                    f"device={self._sharding} cannot divide a batch of {size} rows evenly. Make "
                    "batch_size a multiple of its devices, and use a tail other than 'keep'."
                )

    def deliver(self, inputs: Sequence[Any], block: Block) -> list[DataBatch]:
        self._check_setting()
        schema, rows, lengths, batch_size, pad, _ = block
        lengths = {name: each.astype(self._index_dtype) for name, each in lengths.items()}
        rows = rows.astype(self._index_dtype)
        batches = assemble(inputs, block._replace(rows=rows, lengths=lengths))
        axes = [(layout or "N").index("N") for layout in schema.layouts]
        data, count = schema.data_count, len(axes)
        if not self._places_index:
            for batch in batches:
                placed = self._placed(batch.data + batch.label, axes)
                batch.data, batch.label = placed[:data], placed[data:]
            return batches
        by_row = [rows, np.arange(len(rows)) < len(rows) - pad, *lengths.values()]
        axes += [0] * len(by_row)
        for start, batch in zip(itertools.count(0, batch_size), batches):
            own = [array[start : start + batch_size] for array in by_row]
            placed = self._placed(batch.data + batch.label + own, axes)
            batch.data, batch.label = placed[:data], placed[data:count]
            batch.index, batch.mask, *rest = placed[count:]
            batch.lengths = dict(zip(lengths, rest, strict=True)) if rest else {}
        return batches

    def to_backend(self, array: Array) -> Any:
        """Place an `index`, a `mask` or `lengths`. From now on they go along with the data."""
        self._places_index = True
        self._check_setting()
        return self._put([array], [0])[0]

    def convert(self, inputs: list[Values]) -> Sequence[Any]:
        form = [(values.shape, not isinstance(values, np.ndarray)) for values in inputs]
        if form != self._form:
            if self.global_arrays and self._form:
                raise ValueError(
                    f"A batch has arrays of the shapes {[shape for shape, _ in form]}, unlike the "
                    "first, so the processes may disagree on the array that device= makes of "
                    "theirs. Pad every sample to one shape."
                )
            self.accept([Form("An array", shape, 0, sparse, None) for shape, sparse in form])
            self._form = form
        self._check_setting()
        return self._placed(inputs, [0] * len(inputs)) if inputs else []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}

    def _check_setting(self) -> None:
        if self._index_dtype == np.int64 and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
            raise RuntimeError(
                "The iterator was built with jax_enable_x64 on, and it is now off, so JAX would "
                "wrap its integers. Use the iterator under the setting that it was built with."
            )

    def _placed(self, inputs: list[Values], axes: list[int]) -> list[Any]:
        if not self._sparse:  # `accept` refuses sparse inputs for global arrays.
            dense = cast("list[Array]", inputs)
            if self.global_arrays:
                return list(map(self._global_array, dense, axes))
            return self._put(dense, axes)
        arrays: list[Array] = []
        for place, values in enumerate(inputs):
            arrays += [values] if isinstance(values, np.ndarray) else self._padded(values, place)
        placed = iter(self._put(arrays, [0] * len(arrays)))  # They are on one device.
        return [
            next(placed) if isinstance(values, np.ndarray) else _bcsr(placed, values.shape)
            for values in inputs
        ]

    def _put(self, arrays: list[Array], axes: list[int]) -> list[Any]:
        shapes = (*[array.shape for array in arrays], tuple(axes))
        identity = self._compiled.get(shapes)
        if identity is None and len(self._compiled) < _MOST_COMPILED:
            identity = self._compiled[shapes] = _identity(self._shardings(arrays, axes))
        # Under these settings a compiled function fails on data with a NaN or an infinity.
        checks = jax.debug_nans.value or jax.debug_infs.value
        if identity is not None and not checks:
            # A transfer guard or a mesh may forbid this. Without jit it does nothing, and inside
            # a trace it gives tracers, which would outlive that.
            try:
                copies = identity(*arrays)
                if not isinstance(copies[0], _UNPLACED):
                    return copies
            except (RuntimeError, ValueError):
                pass
        with jax.ensure_compile_time_eval():
            return list(jax.device_put(tuple(arrays), self._shardings(arrays, axes)))

    def _shardings(self, arrays: list[Array], axes: list[int]) -> tuple[Sharding | None, ...]:
        return tuple(
            moved(self._sharding, a.ndim, axis) for a, axis in zip(arrays, axes, strict=True)
        )

    def _global_array(self, array: Array, axis: int) -> jax.Array:
        if not array.ndim:
            raise ValueError(
                "A batch holds an array with no axes, on which the processes could disagree. "
                "Give it a row for each sample."
            )
        shape = global_shape(array.shape, axis, self._parts)
        sharding = moved(self._sharding, array.ndim, axis)

        def shard(index: Any) -> Array:
            rows = range(shape[axis])[index[axis]]
            first = rows.start % array.shape[axis]  # `accept_parts` saw that they are ours.
            return array[(*index[:axis], slice(first, first + len(rows)), *index[axis + 1 :])]

        return jax.make_array_from_callback(shape, sharding, shard)

    def _padded(self, matrix: Matrix, place: int) -> list[Array]:
        """Return a CSR matrix's arrays, padded to a length that few batches differ in."""
        length, stored = self._stored[place], len(matrix.data)
        while length < stored:
            length *= 2
        values = np.zeros(length, matrix.data.dtype)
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
        f"{fault}, which does not fit the 32-bit integers that JAX is using. {NARROWED}"
    )


@cache
def _identity(shardings: tuple[Sharding | None, ...]) -> Callable[..., list[Any]]:
    def ndbatch_to_device(*arrays: jax.Array) -> list[Any]:
        return list(arrays)

    # What is donated is the device's copy of an argument, which then need not be copied again.
    options: dict[str, Any] = {"donate_argnums": tuple(range(len(shardings)))}
    if shardings[0] is not None:
        options |= {"in_shardings": shardings, "out_shardings": list(shardings)}
    return jax.jit(ndbatch_to_device, **options)


def _bcsr(placed: Any, shape: tuple[int, int]) -> BCSR:
    arrays = next(placed), next(placed), next(placed)
    return BCSR(arrays, shape=shape, indices_sorted=True, unique_indices=True)


register_with_jax()


# --------------------------------------------------------------------------------------------------
# What a `NamedSharding` means for each input, and which ones can be served.


@cache
def moved(sharding: Any, ndim: int, axis: int) -> Any:
    """Return `sharding` for `ndim` axes, with the first entry of its spec moved to `axis`."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = [*sharding.spec, *[None] * ndim][:ndim]
    if entries:
        entries.insert(axis, entries.pop(0))
    while entries and entries[-1] is None:
        entries.pop()
    spec = PartitionSpec(*entries)  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def divides(sharding: Sharding, shape: tuple[int, ...]) -> bool:
    """Say whether every device gets an equal share of an array of `shape`."""
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return False
    return True


def global_shape(shape: tuple[int, ...], axis: int, parts: int) -> tuple[int, ...]:
    """Return the shape of all parts' batches together."""
    return tuple(length * parts if place == axis else length for place, length in enumerate(shape))


def check_split(sharding: NamedSharding, parts: int, part: int, batch_size: int) -> None:
    """Refuse a sharding over several processes unless each one's devices hold one part's rows.

    JAX would take each process's word for its share, and build an array on which they disagree.
    """
    by_row, size = moved(sharding, 1, 0), parts * batch_size
    if not divides(by_row, (size,)):
        raise ValueError(
            f"device={sharding} cannot divide batch_size={batch_size} times num_parts={parts} "
            "rows evenly. Use num_parts='auto', and a batch_size that is a multiple of a "
            "process's devices."
        )
    shares: dict[int, set[range]] = {}
    for device, index in by_row.devices_indices_map((size,)).items():
        shares.setdefault(device.process_index, set()).add(range(size)[index[0]])
    held = {}
    for process, stretches in shares.items():
        held[process] = {row // batch_size for rows in stretches for row in (rows[0], rows[-1])}
        if len(held[process]) > 1 or sum(map(len, stretches)) != batch_size or parts == 1:
            raise ValueError(
                f"device={sharding} does not split the batch into num_parts={parts} parts by "
                "process. Use num_parts='auto', and name the mesh axis that runs across the "
                "processes first in the spec."
            )
    if (ours := held.get(jax.process_index())) != {part}:
        raise ValueError(
            f"device={sharding} gives this process part {ours and min(ours)} of the batch, but "
            f"part_index is {part}. Build the mesh from jax.devices(), in order."
        )
