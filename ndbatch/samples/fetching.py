"""Reading several samples of a dataset that is not ours, by `__getitems__` where it has one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

#: While a loader reads a sample: what returns that sample's generator. It is not an argument, so
#: that it also passes through wrappers such as torch's `ConcatDataset`.
SAMPLE_RNG: ContextVar[Callable[[], np.random.Generator]] = ContextVar("SAMPLE_RNG")
#: From a place in a list of indices to the sample there.
Getter = Callable[[int], Any]


@dataclass(frozen=True)
class Singly:
    """A `Getter` that indexes the dataset for each sample."""

    dataset: Any
    keys: Any

    def __call__(self, place: int) -> Any:
        return self.dataset[self.keys[place]]


@dataclass(frozen=True)
class Collated:
    """A `Getter` for a dataset whose `__getitems__` gave a finished `batch`, and not a list."""

    batch: Any
    get: Callable[[], Getter]

    def __call__(self, place: int) -> Any:
        return self.get()(place)


class _NeedsGenerator(BaseException):
    """A transform wants one sample's generator. The dataset's own `except` must not catch this."""


def is_torch_subset(dataset: Any) -> bool:
    """Say whether `dataset` is torch's `Subset`, and indexes as that does."""
    subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
    return _indexing_class(dataset) is subset


def reads_batches(dataset: Any) -> bool:
    """Say whether the dataset's class has `__getitems__`, with no later `__getitem__` above it."""
    return vars(_indexing_class(dataset)).get("__getitems__") is not None


def fetched(dataset: Any, keys: list[Any]) -> Getter:
    """Read the samples at `keys` with `__getitems__`, and return the way to each."""
    token = SAMPLE_RNG.set(_refuse_generator) if len(keys) > 1 else None
    try:
        samples = dataset.__getitems__(list(keys))
    except _NeedsGenerator:  # Each sample has a generator of its own, so they are read apart.
        if _reads_samples(dataset):
            return Singly(dataset, keys)
        return lambda place: fetched(dataset, keys[place : place + 1])(0)
    finally:
        if token is not None:
            SAMPLE_RNG.reset(token)
    if isinstance(samples, list) and len(samples) == len(keys):
        return samples.__getitem__
    return Collated(samples, lambda: _samples_of(dataset, keys, samples))


def _samples_of(dataset: Any, keys: list[Any], batch: Any) -> Getter:
    """Return the way to the samples, if `__getitems__` gave something other than a list of them."""
    count = len(batch) if isinstance(batch, Sized) and not isinstance(batch, Mapping) else None
    fault = (
        f"{type(dataset).__name__}.__getitems__ gave a {type(batch).__name__}"
        f"{'' if count is None else f' of {count}'} for {len(keys)} indices"
    )
    if _reads_samples(dataset):
        if isinstance(batch, list):
            warnings.warn(f"{fault}, so its samples are read with __getitem__.", stacklevel=2)
        return Singly(dataset, keys)
    if count != len(keys):
        raise ValueError(
            f"{fault}. Return a list with a sample for each index, or pass a collate_fn that "
            "takes what it returns."
        )
    return Singly(batch, range(count))


def _indexing_class(dataset: Any) -> type:
    for owner in type(dataset).__mro__:
        if "__getitems__" in vars(owner) or "__getitem__" in vars(owner):
            return owner
    return object


def _reads_samples(dataset: Any) -> bool:
    """Say whether there is a `__getitem__`, other than that of torch's base class, which raises."""
    base = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
    own = getattr(type(dataset), "__getitem__", None)
    return own is not None and own is not getattr(base, "__getitem__", None)


def _refuse_generator() -> NoReturn:
    raise _NeedsGenerator
