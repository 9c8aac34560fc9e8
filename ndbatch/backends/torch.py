"""The torch backend: no copy on the CPU, and pinned, non-blocking copies to a GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ndbatch.arrays import Array, DType, Matrix, Values, is_number, native
from ndbatch.backends import Adapter, Form, plain
from ndbatch.batch import Block, DataBatch, assemble
from ndbatch.lazy import cached_property


class TorchAdapter(Adapter):
    """Delivers tensors on `device`, or with `pin_memory` in pinned memory of the CPU."""

    name = "torch"

    def __init__(self, device: Any, pin_memory: bool) -> None:
        self._device, self._pin_memory = _usable(device), pin_memory
        self._shares = self._device.type == "cpu" and not pin_memory
        if self._device.type != "cpu":
            # Each is copied when it is taken, and so on the stream that the loop then has.
            self.most_batches = 1

    @cached_property
    def pins(self) -> bool:
        # Asked only for the first batch: a process that has asked cannot fork and use the GPU.
        if not self._pin_memory:
            return False
        if (accelerator := _accelerator()) == "mps":
            warnings.warn("pin_memory=True does nothing on MPS. Leave it out.", stacklevel=2)
        return accelerator not in (None, "mps")

    def dtype(self, title: str, dtype: DType) -> DType:
        held = native(dtype)
        unheld_on_mps = self._device.type == "mps" and held in (np.float64, np.complex128)
        if not is_number(dtype) or _torch_dtype(held) is None or unheld_on_mps:
            raise TypeError(
                f"{title} has dtype {dtype}, which backend='torch' cannot hold on {self._device}. "
                "Convert it with dtype=, label_dtype= or transform=, or use backend='numpy'. "
                "For text labels, pass view(it).encode()."
            )
        return held

    def zero_copy(self, dtype: DType) -> Callable[[Array], Any] | None:
        return torch.from_numpy if self._shares and dtype.isbuiltin == 1 else None

    def accept(self, forms: Sequence[Form]) -> None:
        for form in forms:
            if form.sparse:
                self._check_sparse(form.title)

    def deliver(self, inputs: Sequence[Any], block: Block) -> list[DataBatch]:
        return assemble([*map(self._tensors, inputs)], block)

    def convert(self, inputs: list[Values]) -> Sequence[Any]:
        return [tensor for values in inputs for tensor in self._tensors([values])]

    @cached_property
    def _through_pinned(self) -> bool:
        """Whether a tensor of the CPU is pinned before it goes to the device, which may be that."""
        kind = self._device.type
        return self.pins if kind == "cpu" else kind != "mps" and kind == _accelerator()

    def _check_sparse(self, title: str) -> None:
        if self._device.type == "mps":
            raise TypeError(
                f"{title} is sparse, and torch has no CSR tensors on device={self._device}. "
                "Make it dense, as dense=True does, or leave it on the CPU."
            )

    def _tensors(self, arrays: Any) -> Iterable[torch.Tensor]:
        if not isinstance(first := arrays[0], np.ndarray):  # A tensor is a dataset's own.
            return map(self._moved if isinstance(first, torch.Tensor) else self._sparse, arrays)
        if self._shares and first.dtype.isbuiltin == 1 and plain(first) is first:
            # Not views of one tensor: those share a version counter, and are saved whole.
            return map(torch.from_numpy, arrays)
        return map(self.to_backend, arrays)

    def to_backend(self, array: Array) -> torch.Tensor:
        array = plain(array)
        if array.dtype.type.__module__ == "numpy":
            return self._moved(torch.from_numpy(array))
        # Such as bfloat16, which torch has but does not know numpy to have.
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return self._moved(bits.view(getattr(torch, array.dtype.name)))

    def _sparse(self, matrix: Matrix) -> torch.Tensor:
        self._check_sparse("An array of the batch")
        pointers, indices, values = map(
            self.to_backend, (matrix.indptr, matrix.indices, matrix.data)
        )
        # The invariants were checked, or established, when the rows were read.
        return torch.sparse_csr_tensor(
            pointers, indices, values, matrix.shape, device=values.device, check_invariants=False
        )

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            tensor = tensor.to(self._device)
        if not (tensor.is_cpu and self._through_pinned):
            return tensor.to(self._device)
        if tensor.layout != torch.strided:
            return tensor.pin_memory() if self._device.type == "cpu" else tensor.to(self._device)
        if 0 in tensor.stride():  # Pinning copies into the same strides, and these overlap.
            tensor = tensor.contiguous()
        # torch's allocator keeps the pinned block from reuse until the copy has finished.
        return tensor.pin_memory().to(self._device, non_blocking=True)


def _accelerator() -> str | None:
    """Return the type of the machine's accelerator, if it has one."""
    if not hasattr(torch, "accelerator"):  # Before torch 2.6.
        return "cuda" if torch.cuda.is_available() else None
    if not torch.accelerator.is_available():
        return None
    return getattr(torch.accelerator.current_accelerator(), "type", None)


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
