"""The fingerprints by which a checkpoint recognises the arguments that it was made for."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np


def digest(dtype: str, *arrays: Any) -> str:
    """Return a short hash of the arrays' values as `dtype`, which must name its byte order."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(len(array).to_bytes(8, "little"))
        state.update(np.ascontiguousarray(array, dtype).data)
    return state.hexdigest()[:16]
