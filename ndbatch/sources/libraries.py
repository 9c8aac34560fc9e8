"""Recognising a library's objects by the names of their classes, without importing it."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast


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
