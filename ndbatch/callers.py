"""Finding a framework's function among our callers, where it tells us in no other way."""

from __future__ import annotations

import inspect
from types import FrameType


def caller(package: str, *functions: str) -> FrameType | None:
    """Return the nearest call of one of `functions`, in a package with `package` in its name."""
    frame = inspect.currentframe()
    while frame is not None:
        named = frame.f_code.co_name in functions
        if named and package in frame.f_globals.get("__name__", "").partition(".")[0]:
            return frame
        frame = frame.f_back
    return None
