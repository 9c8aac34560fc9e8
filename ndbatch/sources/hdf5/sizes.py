"""Refusing sizes that a file declares, before anything is allocated for them."""

from __future__ import annotations

import math
from typing import Any

from ndbatch.limits import require_memory
from ndbatch.sources.hdf5 import encodings
from ndbatch.storage.tiles import grid

# So much of what has to be read whole may be fill values that were never written.
_MOST_UNWRITTEN_BYTES = 2**26
#: What a Python object takes at least, with the reference to it.
OBJECT_BYTES = 64
_DAMAGED = "If the file is not that large, it is damaged: write it again."


def require_chunks(title: str, dataset: Any) -> None:
    """Refuse a dataset of which not even one chunk could be decoded."""
    size = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    require_memory(
        f"A chunk of {title}, {encodings.name(dataset)},", 2 * size, "Store it in smaller chunks."
    )


def require_whole(title: str, dataset: Any, count: int | None = None) -> None:
    """Refuse a dataset that has to be held in memory, or `count` elements of it, and cannot be."""
    count = (dataset.size or 0) if count is None else count
    each = dataset.dtype.itemsize + OBJECT_BYTES * (dataset.dtype.kind in "OS")
    require_memory(
        f"{count:,} values of {title}, {encodings.name(dataset)},", 2 * count * each, _DAMAGED
    )
    require_written(title, dataset, count * each)


def require_written(title: str, dataset: Any, size: int) -> None:
    """Refuse a dataset of which `size` bytes are needed, if those are many and mostly absent."""
    each = dataset.dtype.itemsize + OBJECT_BYTES * (dataset.dtype.kind in "OS")
    if size > _MOST_UNWRITTEN_BYTES and _written_share(dataset) * dataset.size * each < size / 16:
        raise ValueError(
            f"{title} needs {size / 1e6:,.0f} MB of {encodings.name(dataset)}, whose shape is "
            f"{dataset.shape}, and nearly all of that was never written. Write the file again."
        )


def require_some_chunks(title: str, dataset: Any, size: int) -> None:
    """Refuse an index of `size` bytes, if that is many and the dataset is all but absent."""
    if size > _MOST_UNWRITTEN_BYTES and _written_share(dataset) < 1 / 1024:
        raise ValueError(
            f"{title}, {encodings.name(dataset)}, has the shape {dataset.shape}, and nearly all of "
            "that was never written. Write the file again, at the size of its data."
        )


def _written_share(dataset: Any) -> float:
    if dataset.is_virtual or dataset.external:
        return 1.0
    if not dataset.chunks:
        return float(dataset.id.get_storage_size() > 0)
    return float(dataset.id.get_num_chunks() / math.prod(grid(dataset.shape, dataset.chunks)))
