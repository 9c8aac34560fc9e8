"""The nesting of samples: taking it apart, seeing that all share it, and rebuilding it."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

#: The keys that lead from a sample to one of its members.
Path = tuple[Hashable, ...]

MOST_DEPTH = 32
_ARRAY_SIGNS = ("__array__", "__array_interface__", "asnumpy")


def named(path: Path) -> str:
    """Return a path as it is written in errors: `sample['meta'][0]`."""
    return "sample" + "".join(f"[{key!r}]" for key in path)


def check_depth(path: Path) -> None:
    """Refuse a path that is too long to be meant, as that into a sample which holds itself is."""
    if len(path) > MOST_DEPTH:
        raise ValueError(
            f"{named(path[:4])}... is nested more than {MOST_DEPTH} deep. Flatten the sample, and "
            "see that it does not hold itself."
        )


def listed(samples: Iterable[Any]) -> list[Any]:
    """Return the samples of one batch."""
    if not (samples := list(samples)):
        raise ValueError("The batch has no samples. Pass at least one.")
    return samples


def kind_of(value: Any) -> str:
    """Return what `value` is, with its article."""
    if isinstance(value, str | bytes):
        return "a string"
    if isinstance(value, Mapping) and not scipy.sparse.issparse(value):  # DOK is a dict.
        return "a dict"
    if isinstance(value, tuple):
        return "a tuple"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, int | float | complex) or any(hasattr(value, s) for s in _ARRAY_SIGNS):
        return "an array"
    return "a sparse matrix" if scipy.sparse.issparse(value) else "an object"


def common_kind(samples: Sequence[Any], path: Path, kind_of: Callable[[Any], str] = kind_of) -> str:
    """Return the kind that all the samples are at `path`."""
    check_depth(path)
    kinds = set(map(kind_of, {type(sample): sample for sample in samples}.values()))
    if kinds == {"a list", "an array"}:
        return "an array"
    if len(kinds) > 1:
        place = next(
            n for n, sample in enumerate(samples) if kind_of(sample) != kind_of(samples[0])
        )
        first, other = (f"of type {type(samples[n]).__name__}" for n in (0, place))
        raise differing(path, f"is {first}", other, place)
    return kinds.pop()


def kind_of_lists(samples: Sequence[list[Any]], path: Path) -> str:
    """Say whether lists are arrays of numbers, lists of strings, or to be taken apart."""
    while items := next(filter(None, samples), None):
        if all(isinstance(item, numbers.Number | np.number | np.bool_) for item in items):
            break
        if all(isinstance(item, str | bytes) for item in items):
            return "a string"
        if not all(isinstance(item, list) for item in items):
            return "a list"
        samples, path = items, (*path, 0)
        check_depth(path)
    return "an array"


def by_key(samples: Sequence[Mapping[Any, Any]], path: Path) -> dict[Any, list[Any]]:
    """Return the samples' values for each key, in the first sample's order."""
    keys = samples[0].keys()
    for place, sample in enumerate(samples):
        if sample.keys() != keys:
            key = next(key for key in (*keys, *sample) if (key in keys) != (key in sample))
            states = ["is present", "missing"] if key in keys else ["is missing", "present"]
            raise differing((*path, key), states[0], states[1], place)
    return {key: [sample[key] for sample in samples] for key in keys}


def by_place(samples: Sequence[Sequence[Any]], path: Path) -> list[list[Any]]:
    """Return the samples' first items, their second items, and so on."""

    def form(sample: Sequence[Any]) -> str:
        fields = getattr(sample, "_fields", None)
        return f"{len(sample)} items" if fields is None else f"the fields {reprlib.repr(fields)}"

    size, fields = len(samples[0]), getattr(samples[0], "_fields", None)
    for place, sample in enumerate(samples):
        if len(sample) != size or getattr(sample, "_fields", None) != fields:
            raise differing(path, f"has {form(samples[0])}", form(sample), place)
    return list(map(list, zip(*samples, strict=True)))


def like(sample: Any, items: Iterable[Any]) -> Any:
    """Return `items` as the list, tuple or named tuple that `sample` is."""
    if hasattr(sample, "_fields"):
        return type(sample)._make(items)
    return list(items) if isinstance(sample, list) else tuple(items)


def differing(path: Path, first: str, other: str, place: int) -> ValueError:
    """Return the error for samples that differ in structure."""
    return ValueError(
        f"{named(path)} {first} in the batch's first sample, but {other} in its sample {place}. "
        "Give every sample one structure, or keep this member as a list with batchify.AsList()."
    )
