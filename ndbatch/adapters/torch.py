"""The torch backend: no copy on the CPU, and pinned, non-blocking copies to a GPU."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ndbatch.adapters.base import Adapter, plain
from ndbatch.arrays import Array, Column, DType, Rows, is_number, native
from ndbatch.batch import DataBatch, Schema, assemble


class TorchAdapter(Adapter):
    """Delivers tensors on `device`."""

    def __init__(self, device: Any) -> None:
        self._device = _usable(device)
        if self._device.type != "cpu":
            self.most_batches = 8

    def dtype(self, title: str, dtype: DType) -> DType:
        held = native(dtype)
        unheld_on_mps = self._device.type == "mps" and held in (np.float64, np.complex128)
        if not is_number(dtype) or _torch_dtype(held) is None or unheld_on_mps:
            raise TypeError(
                f"{title} has dtype {dtype}, which backend='torch' cannot hold on {self._device}. "
                "Convert it with dtype=, label_dtype= or transform=, or use backend='numpy'."
            )
        return held

    def deliver(
        self, pieces: list[Any], schema: Schema, rows: Rows, batch_size: int, pad: int
    ) -> list[DataBatch]:
        place = partial(_dense, self._device)
        return assemble(list(map(self._tensors, pieces)), (schema, rows, batch_size, place), pad)

    def _tensors(self, arrays: Any) -> list[torch.Tensor]:
        first = arrays[0]
        if not isinstance(first, np.ndarray):
            return [_sparse(self._device, matrix) for matrix in arrays]
        if self._device.type == "cpu" and first.dtype.isbuiltin == 1 and plain(first) is first:
            # Not views of one tensor: those share a version counter, and are saved whole.
            return list(map(torch.from_numpy, arrays))
        return [_dense(self._device, array) for array in arrays]


def _usable(device: Any) -> torch.device:
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type != "cuda":
            torch.empty(0, device=chosen)
        elif (chosen.index or 0) >= torch.cuda.device_count():  # This does not start CUDA.
            raise RuntimeError(f"torch sees {torch.cuda.device_count()} CUDA devices")
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={device!r} is not a usable torch device ({str(error).splitlines()[0]}). "
            "Name one that exists, such as 'cpu' or 'cuda:0'."
        ) from None
    return chosen


@cache
def _torch_dtype(dtype: DType) -> torch.dtype | None:
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) and found.itemsize == dtype.itemsize else None


def _dense(device: torch.device, array: Array) -> torch.Tensor:
    array = plain(array)
    if array.dtype.type.__module__ == "numpy":
        tensor = torch.from_numpy(array)
    else:  # Such as bfloat16, which torch has but does not know numpy to have.
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        tensor = bits.view(getattr(torch, array.dtype.name))
    if device.type == "cuda":
        # torch's allocator keeps the pinned block from reuse until the copy has finished.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def _sparse(device: torch.device, matrix: Column) -> torch.Tensor:
    pointers, indices, values = (
        _dense(device, part) for part in (matrix.indptr, matrix.indices, matrix.data)
    )
    # The invariants were checked, or established, when the rows were read.
    return torch.sparse_csr_tensor(
        pointers, indices, values, matrix.shape, device=values.device, check_invariants=False
    )
