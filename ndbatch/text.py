"""Text from a user's file."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Array


def as_text(value: Any) -> Any:
    """Decode stored bytes. Files that declare ASCII often hold UTF-8, and escapes keep the rest."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def flat(attribute: Any) -> Array:
    """Return an attribute's values. JSON's lists may be uneven, and then they are one text."""
    try:
        return np.ravel(attribute)
    except ValueError:
        return np.array([str(attribute)])


def printable(text: object) -> str:
    """Return text in which whatever a terminal would act on, newlines too, is spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))
