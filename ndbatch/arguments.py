"""Checks of single arguments."""

from __future__ import annotations

import inspect
import numbers
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ndbatch.text import a_type


def integer(name: str, value: Any, least: int) -> int:
    """Return `value` if it is an integer of at least `least`."""
    wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is {a_type(value)}. Pass {wanted}.") from None
    if number < least:
        raise ValueError(f"{name}={number} is too small. Pass {wanted}.")
    return number


def flag(name: str, value: Any, options: str = "True or False") -> bool:
    """Return `value` if it is a boolean, or the 0 or 1 that older scripts pass for one."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name}={value!r} is unknown. Pass {options}.")
    return bool(value)


def shuffle(value: Any) -> bool | str:
    """Return `value` if it is a boolean or "chunks"."""
    if isinstance(value, str) and value == "chunks":
        return value
    return flag("shuffle", value, "True, False or 'chunks'")


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name}={value!r} is unknown. Use {', '.join(map(repr, options))}.")
    return value


def layout(value: Any) -> str:
    """Return `value` if it names one batch axis."""
    if not isinstance(value, str) or value.count("N") != 1:
        raise ValueError(
            f"layout={value!r} does not name one batch axis. "
            "Pass a string with exactly one N, such as 'NCHW' or 'TN'."
        )
    return value


def seconds(name: str, value: Any) -> float | None:
    """Return `value` if it is a positive number of seconds, and None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name}={value!r} is not a positive number. Pass seconds, or None.")
    return float(value) if float(value) < threading.TIMEOUT_MAX else None


def buckets(value: Any) -> list[int]:
    """Return the lengths in `value`, in ascending order."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise TypeError(f"buckets={value!r} is not a list. Pass lengths such as [16, 32, 64].")
    widths = {integer(f"buckets[{place}]", width, 1) for place, width in enumerate(value)}
    if not widths:
        raise ValueError("buckets is empty. Pass lengths such as [16, 32, 64], or None.")
    return sorted(widths)


def exclusive(given: dict[str, bool]) -> None:
    """Refuse more than one of the arguments that are `given`."""
    if len(names := [name for name, is_given in given.items() if is_given]) > 1:
        raise ValueError(f"{' and '.join(names)} cannot be combined. Use one of them.")


def function(name: str, value: Any, form: str) -> Any:
    """Return `value` if it can be called."""
    if not callable(value):
        raise TypeError(f"{name}={value!r} is not callable. Pass {form}.")
    return value


def takes(name: str, function: Any, count: int, form: str) -> None:
    """Refuse a function whose signature shows that it cannot take `count` arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise TypeError(
            f"{name} is called as {form}, and cannot be: {error}. Change its arguments."
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def seed(value: Any, needed: bool) -> int:
    """Return the seed. Without one, numpy's global generator is touched only if one is needed."""
    if value is not None:
        return integer("seed", value, 0)
    # 53 bits survive any JSON reader.
    return int(np.random.randint(2**53, dtype=np.int64)) if needed else 0
