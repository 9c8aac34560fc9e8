"""Looking at the objects of other libraries and of the user, without importing anything."""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, cast

import numpy as np

# --------------------------------------------------------------------------------------------------
# Recognising a library's objects by the names of their classes, without importing it.


def is_from(packages: set[str], classes: set[str] | None = None) -> Callable[[Any], bool]:
    """Return the test for an instance of one of these classes, or of any in the packages."""

    @lru_cache(maxsize=64)
    def has(cls: Any) -> bool:
        return any(
            package_of(base) in packages and (classes is None or base.__name__ in classes)
            for base in cls.__mro__
        )

    return lambda value: has(cast(Any, type(value)))


def package_of(item: Any) -> str:
    """Return the top-level package that defines a class or a function."""
    return str(getattr(item, "__module__", "")).partition(".")[0]


# --------------------------------------------------------------------------------------------------
# Going through what a user's object holds, a few attributes deep.

_PLAIN = (str, bytes, int, float, np.generic, types.ModuleType, types.NoneType)


def reachable(root: Any, members: Callable[[Any], Iterable[Any]], most: int) -> Iterator[Any]:
    """Yield `root`, its `members`, theirs and so on, nearest first, and `most` in all."""
    waiting, seen = [root], {id(root)}
    for each in itertools.islice(waiting, most):
        yield each
        for member in members(each):
            if not isinstance(member, _PLAIN) and id(member) not in seen:
                seen.add(id(member))
                waiting.append(member)


def held_by(value: Any, most: int) -> Iterable[Any]:
    """Return `most` of a container's items, an object's attributes, or a function's closure."""
    if isinstance(value, type | np.ndarray):
        return ()
    if type(value) in (list, tuple, dict):  # It may hold millions of samples.
        return [*itertools.islice(value.values() if type(value) is dict else value, most)]
    if isinstance(value, types.FunctionType):  # Its globals would lead everywhere.
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)[:most]
