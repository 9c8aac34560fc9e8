"""Text from a user's file, and text for a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ndbatch.arrays import Array

# A shorter wait gets no progress bar.
_PATIENCE_SECONDS = 2.0


def as_text(value: Any) -> Any:
    """Decode stored bytes. Files that declare ASCII often hold UTF-8, and escapes keep the rest."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def flat(attribute: Any) -> Array:
    """Return an attribute's values. JSON's lists may be uneven, and then they are one text."""
    try:
        return np.ravel(attribute)
    except ValueError:
        return np.array([str(attribute)])


def a_type(value: object) -> str:
    """Return the name of a value's type after "a" or "an"."""
    name = type(value).__name__
    return f"{'an' if name.lower().startswith((*'aeio', 'nd')) else 'a'} {name}"


def add_note(error: Exception, note: str) -> None:
    """Have a traceback show a note with an error that the user's code raised."""
    if sys.version_info >= (3, 11):
        vars(error).setdefault("__notes__", []).append(note)  # `add_note` fails if it is frozen.
    else:  # Notes are not shown yet, and causes are.
        cause = Exception(note)
        cause.__cause__ = error.__cause__ or error.__context__
        object.__setattr__(error, "__cause__", cause)


def printable(text: object) -> str:
    """Return text in which whatever a terminal would act on, newlines too, is spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


@contextmanager
def progress_bar(
    title: str, total: int, unit: str, delay: float | None = None
) -> Iterator[Callable[[int], None]]:
    """Lend the function that counts work done. After `delay` seconds, a terminal gets a bar."""
    bar, done = None, 0
    due = time.monotonic() + (_PATIENCE_SECONDS if delay is None else delay)

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() >= due and sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            # tqdm's monitor is a thread that would never end.
            kind = type("Bar", (tqdm,), {"monitor_interval": 0})
            bar = kind(desc=title, total=total, initial=done, unit=unit, unit_scale=True)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
