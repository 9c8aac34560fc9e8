"""Calling the user's `transform` on one batch, and checking what it returns."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from ndbatch import arguments
from ndbatch.adapters import NARROWED, Adapter
from ndbatch.arrays import Array, DType, Values, scipy_holds, unmasked
from ndbatch.casting import cast_values
from ndbatch.plan import Epoch, transform_rng
from ndbatch.reading.fields import Field
from ndbatch.sources import batch_axis

Transform = (
    Callable[[dict[str, Any]], Mapping[str, Any]]
    | Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
)
#: The name, shape and dtype of each array in an output that has passed all the checks.
Usual = Sequence[tuple[str, tuple[int, ...], DType]]


class Key(NamedTuple):
    """One array of a batch: a field's, or one that the transform added."""

    name: str
    role: str
    field: Field | None

    @property
    def title(self) -> str:
        """Its name in errors."""
        return f"{self.role} {self.name!r}"


def rng_passed(transform: Any) -> Literal["by place", "by name"] | None:
    """Say how `transform` gets a generator, if it does, or raise if it cannot be called.

    It gets one if its second parameter is required or is named `rng`.
    """
    form = "fn(arrays) or fn(arrays, rng)"
    arguments.function("transform", transform, form)
    try:
        second = [*inspect.signature(transform).parameters.values()][1]
    except (IndexError, ValueError):  # Some built-in functions have no signature.
        arguments.takes("transform", transform, 1, form)
        return None
    bound = "rng" in getattr(transform, "keywords", ())  # By `functools.partial`.
    if second.kind is second.KEYWORD_ONLY and second.name == "rng" and not bound:
        arguments.takes("transform", partial(transform, rng=None), 1, form)
        return "by name"
    wanted = second.default is second.empty or second.name == "rng"
    by_place = wanted and second.kind < second.VAR_POSITIONAL
    arguments.takes("transform", transform, 1 + by_place, form)
    return "by place" if by_place else None


class Transformer:
    """Runs a transform on any thread. An output may pin `spare_bytes` beside its own memory."""

    def __init__(
        self, function: Any, fields: list[Field], layout: str, adapter: Adapter, spare_bytes: int
    ) -> None:
        self._function, self._rng_passed = function, rng_passed(function)
        self._layout, self._adapter, self._spare_bytes = layout, adapter, spare_bytes
        self._given = {field.name: Key(field.name, field.role, field) for field in fields}

    def call(self, arrays: Iterable[Values], epoch: Epoch, batch: int) -> Any:
        """Return whatever the function makes of each field's array in one batch."""
        given = dict(zip(self._given, arrays))  # noqa: B905, since a keyword doubles zip's cost.
        try:
            if self._rng_passed:
                plan = epoch.plan
                rng = transform_rng(plan.seed, epoch.number, batch, plan.part)
                by_place = self._rng_passed == "by place"
                output = self._function(given, rng) if by_place else self._function(given, rng=rng)
            else:
                output = self._function(given)
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("transform raised StopIteration") from error
        return output

    def checked(self, output: Any, rows: int, shared: Container[int] = ()) -> dict[str, Values]:
        """Return the output for a batch of `rows` rows, fit for the backend.

        `shared` has the `id` of each array of the block that the batch was cut from, if any.
        """
        if not isinstance(output, Mapping):
            raise TypeError(
                f"transform returned a {type(output).__name__}. Return a dict of arrays, such as "
                f"the one that it was given, with the keys {list(self._given)}."
            )
        spare = self._spare_bytes / max(1, len(output))
        return {name: self._checked(name, output[name], rows, spare, shared) for name in output}

    def as_usual(self, output: Any, usual: Usual, shared: Container[int]) -> list[Values] | None:
        """Return an output's arrays in the order of `usual`, if `checked` would change nothing."""
        if type(output) is not dict or len(output) != len(usual):
            return None
        arrays: list[Values] = []
        for name, shape, dtype in usual:
            array = output.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
                return None
            base = array.base
            if base is not None and id(base) not in shared and _pinned_beyond(array):
                return None
            arrays.append(array)
        return arrays

    def keys(self, output: Mapping[str, Values]) -> list[Key]:
        """Return an output's keys as they are delivered: kept data, new data, kept labels."""
        kept = [key for name, key in self._given.items() if name in output]
        added = [Key(name, "data", None) for name in output if name not in self._given]
        if not (data := [key for key in kept if key.role == "data"] + added):
            raise ValueError(
                f"transform returned the keys {list(output)}, which leaves the batch no data. "
                "Keep one of the data inputs, or add a key."
            )
        return data + [key for key in kept if key.role != "data"]

    def _checked(
        self, name: Any, array: Any, rows: int, spare: float, shared: Container[int]
    ) -> Values:
        """Check one output, and make it fit for the backend."""
        if not isinstance(name, str):
            raise TypeError(f"transform returned the key {name!r}. Name each array with a string.")
        key = self._given.get(name) or Key(name, "data", None)
        title = f"The transform's output for {key.title}"
        if scipy.sparse.issparse(array):
            if array.ndim != 2 or self._layout[0] != "N" or not scipy_holds(array.dtype):
                raise ValueError(
                    f"{title} is sparse, which needs two axes, N first in layout and a dtype that "
                    f"scipy supports, not {array.shape}, {self._layout!r} and {array.dtype}."
                )
            # The transform may have edited the indices in place, behind scipy's cached flags.
            csr = array.tocsr()
            array = type(csr)((csr.data, csr.indices, csr.indptr), shape=csr.shape, copy=True)
            array.check_format()
            array.sum_duplicates()
        else:
            array = unmasked(title, array)
            if id(array.base) not in shared and _pinned_beyond(array) > spare:
                array = array.copy()
        found = array.shape[batch_axis(title, array.shape, self._layout)]
        if found != rows:
            raise ValueError(
                f"{title} has {found} rows, not the {rows} that it was given. A transform keeps "
                "the rows and their order; choose rows with rows=."
            )
        return cast_values(title, array, self._adapter.dtype(title, array.dtype), NARROWED)


def _pinned_beyond(array: Array) -> float:
    """Return the memory that an array keeps alive beside its own, as a slice does."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if hasattr(owner, "untyped_storage"):  # A torch tensor may be a slice itself.
        return float(owner.untyped_storage().nbytes() - array.nbytes)
    return float(getattr(getattr(owner, "obj", owner), "nbytes", math.inf) - array.nbytes)
