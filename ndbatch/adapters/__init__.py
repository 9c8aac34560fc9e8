"""numpy in, framework out. A framework is imported only when it is asked for."""

from __future__ import annotations

import importlib
import warnings
from typing import Any, Literal

from ndbatch.adapters.base import NARROWED, Adapter, Form

__all__ = ["NARROWED", "Adapter", "Backend", "Form", "open_adapter"]

#: An editor offers the literals, and a plain `str` still passes a type check.
Backend = Literal["numpy", "torch", "jax"] | str


def open_adapter(backend: str | Adapter, device: Any, pin_memory: bool = False) -> Adapter:
    """Return the adapter for the user's `backend` and `device`. `ndbatch.mxnet` brings its own."""
    if isinstance(backend, Adapter):
        return backend
    if not isinstance(backend, str) or backend not in ("numpy", "torch", "jax"):
        raise ValueError(f"backend={backend!r} is unknown. Use 'numpy', 'torch' or 'jax'.")
    if pin_memory and backend != "torch":
        warnings.warn(
            f"pin_memory=True does nothing with backend={backend!r}. Add backend='torch', or "
            "leave pin_memory out.",
            stacklevel=3,
        )
    if backend == "numpy":
        if device is not None:
            raise ValueError(
                f"device={device!r} means nothing to backend='numpy'. "
                "Add backend='torch' or backend='jax', or leave device out."
            )
        return Adapter()
    try:
        module = importlib.import_module(f"{__name__}.{backend}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != backend:
            raise
        raise ModuleNotFoundError(
            f"backend={backend!r} needs {backend}, which is not installed. "
            f"Run `pip install {backend}`, or use backend='numpy'.",
            name=backend,
        ) from None
    adapter: Adapter = (
        module.TorchAdapter(device, pin_memory) if backend == "torch" else module.JaxAdapter(device)
    )
    return adapter
