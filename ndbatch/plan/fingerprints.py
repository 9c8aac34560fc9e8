"""Digests, by which a checkpoint knows its settings and its files again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# --------------------------------------------------------------------------------------------------
# The fingerprints by which a checkpoint recognises the arguments that it was made for.


def digest(dtype: str, *arrays: Any) -> str:
    """Return a short hash of the arrays' values as `dtype`, which must name its byte order."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(len(array).to_bytes(8, "little"))
        state.update(np.ascontiguousarray(array, dtype).data)
    return state.hexdigest()[:16]


# --------------------------------------------------------------------------------------------------
# The order of joined files, as a checkpoint knows it. The files may move, or be cached.

#: A fingerprint of which files these are, and one of their order.
FileOrder = tuple[str, str]


def file_orders(inputs: Iterable[Sequence[str]]) -> tuple[FileOrder, ...]:
    """Return the orders of the inputs that are joined from files, given the paths of each."""
    found: set[FileOrder] = set()
    for paths in {tuple(paths) for paths in inputs}:
        names = list(map(os.path.basename, paths))
        if len(set(names)) < len(set(paths)):  # Such as run1/data.h5 and run2/data.h5.
            shared = os.path.commonprefix([os.path.dirname(path) + os.sep for path in paths])  # noqa: RUF071
            names = [path[shared.rfind(os.sep) + 1 :] for path in paths]
        if len(set(names)) > 1:
            found.add((_fingerprint(sorted(names)), _fingerprint(names)))
    return tuple(sorted(found))


def reordered(saved: Iterable[Sequence[str]], own: Iterable[FileOrder]) -> bool:
    """Say whether some files that were saved now come in an order that they did not have then."""
    orders = {(files, order) for files, order in saved}
    known = {files for files, _ in orders}
    return any(pair[0] in known and pair not in orders for pair in own)


def _fingerprint(names: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(names).encode(errors="surrogateescape")).hexdigest()[:16]
