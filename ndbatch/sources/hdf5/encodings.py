"""How AnnData and 10x Genomics lay out matrices, categoricals and nullable columns in HDF5."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.machine import require_memory
from ndbatch.sources.named import listed
from ndbatch.storage.layout import grid

_MATRIX = ("data", "indices", "indptr")
#: The members of a group that belong to its matrix, categorical or nullable column.
MEMBERS = (*_MATRIX, "shape", "codes", "categories", "values", "mask")


def name(item: Any) -> str:
    """Name a group or a dataset for errors."""
    kind = "group" if isinstance(item, h5py.Group) else "dataset"
    return f"{kind} {item.name!r} of {item.file.filename!r}"


def members(group: Any) -> str:
    """List a group's keys for errors."""
    return listed(sorted(group, key=str))  # A name that is not UTF-8 comes as bytes.


def categorical(item: Any) -> tuple[Any, Any] | None:
    """Return the datasets of a categorical's codes and names, if `item` is one."""
    if not isinstance(item, h5py.Group) or text(item, "encoding-type") != "categorical":
        return None
    codes, names = member(item, "codes"), member(item, "categories")
    # pandas' newer strings are written as a group of values and a mask.
    found = codes, member(names, "values") if isinstance(names, h5py.Group) else names
    return found if all(isinstance(each, h5py.Dataset) and each.shape for each in found) else None


def nullable(item: Any) -> tuple[Any, Any] | None:
    """Return the datasets of a nullable column's values and mask, if `item` is one."""
    kind = text(item, "encoding-type") if isinstance(item, h5py.Group) else None
    if not (kind and kind.startswith("nullable-")):
        return None
    found = member(item, "values"), member(item, "mask")
    return found if all(isinstance(each, h5py.Dataset) for each in found) else None


def old_categories(dataset: Any) -> Any:
    """Return the dataset of names that AnnData 0.7 links to from a plain dataset of codes."""
    link = dataset.attrs.get("categories") if "categories" in dataset.attrs else None
    is_codes = isinstance(link, h5py.Reference) and dataset.dtype.kind in "iu"
    with suppress(KeyError, OSError, RuntimeError, ValueError):  # A copied dataset has a dead link.
        if is_codes and getattr(names := dataset.file[link], "ndim", None) == 1:
            return names
    return None


def member(group: Any, key: str | bytes) -> Any:
    """Return `group[key]`, or None if there is none or its link leads nowhere."""
    try:
        return group[key]
    except (KeyError, OSError, RuntimeError):
        return None


def link(group: Any, key: str | bytes) -> Any:
    """Return the link `key` of a group, whether it leads anywhere or not, or None."""
    with suppress(AttributeError, KeyError, OSError, RuntimeError, UnicodeError):
        return group.get(key, getlink=True)
    return None


def dead_link(group: Any, key: str | bytes) -> str:
    """Say, as the rest of a sentence, where a link leads that `member` cannot follow."""
    if isinstance(found := link(group, key), h5py.ExternalLink):
        return (
            f" is a link to {found.path!r} in the file {found.filename!r}, which is missing or "
            "cannot be opened. Put that file beside this one"
        )
    return (
        f" is a link to {found.path!r}, which leads nowhere"
        if isinstance(found, h5py.SoftLink)
        else ""
    )


def is_matrix(item: Any) -> bool:
    """Say whether `item` is a group with the three datasets of a compressed sparse matrix."""
    return isinstance(item, h5py.Group) and all(
        isinstance(member(item, key), h5py.Dataset) for key in _MATRIX
    )


def matrix_shape(title: str, group: Any) -> tuple[int, ...]:
    """Return the shape of the CSR matrix in `group`, or say why it has none."""
    if is_matrix(group):
        kind = text(group, "encoding-type") or text(group, "h5sparse_format")
        shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
        if kind in ("csr_matrix", "csr") and shape is not None:
            return _shape(title, group, shape)
        if kind in ("csc_matrix", "csc"):
            raise ValueError(
                f"{title}, {name(group)}, is CSC, so every row is spread over the whole file. "
                "Write it as CSR: `adata.X = adata.X.tocsr()`, then `adata.write_h5ad(...)`."
            )
        if not kind and isinstance(group.get("shape"), h5py.Dataset):
            # 10x stores genes by cells as CSC, which is cells by genes as CSR.
            stored = group["shape"]
            return _shape(title, group, stored[()] if stored.shape == (2,) else stored)[::-1]
    for key in MEMBERS:
        if member(group, key) is None and (fault := dead_link(group, key)):
            raise ValueError(f"{key!r} of {title}, {name(group)},{fault}.")
    raise TypeError(
        f"{title} is the {name(group)}, which is not an AnnData CSR matrix or column, or a "
        f"10x matrix. Pass one of its members: {members(group)}."
    )


def _shape(title: str, group: Any, stored: Any) -> tuple[int, ...]:
    numbers = np.asarray(stored) if not isinstance(stored, h5py.Dataset) else np.empty(0)
    sound = numbers.ndim == 1 and len(numbers) and numbers.dtype.kind in "iuf"
    if not (sound and all(0 <= n < 2**62 and n == int(n) for n in numbers.tolist())):
        raise ValueError(
            f"{title}, {name(group)}, is not a valid CSR matrix: its shape is {stored!r:.80}, and "
            "not two counts. Write the file again."
        )
    return tuple(map(int, numbers.tolist()))


def text(item: Any, attribute: str) -> str | None:
    """Return an attribute, if it is text."""
    value = item.attrs.get(attribute)
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, str) else None


# --------------------------------------------------------------------------------------------------
# Refusing sizes that a file declares, before anything is allocated for them.

# So much of what has to be read whole may be fill values that were never written.
_MOST_UNWRITTEN_BYTES = 2**26
#: What a Python object takes at least, with the reference to it.
OBJECT_BYTES = 64
_DAMAGED = "If the file is not that large, it is damaged: write it again."


def require_chunks(title: str, dataset: Any) -> None:
    """Refuse a dataset of which not even one chunk could be decoded."""
    size = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    require_memory(f"A chunk of {title}, {name(dataset)},", 2 * size, "Store it in smaller chunks.")


def require_whole(title: str, dataset: Any, count: int | None = None) -> None:
    """Refuse a dataset that has to be held in memory, or `count` elements of it, and cannot be."""
    count = (dataset.size or 0) if count is None else count
    each = dataset.dtype.itemsize + OBJECT_BYTES * (dataset.dtype.kind in "OS")
    require_memory(f"{count:,} values of {title}, {name(dataset)},", 2 * count * each, _DAMAGED)
    require_written(title, dataset, count * each)


def require_written(title: str, dataset: Any, size: int) -> None:
    """Refuse a dataset of which `size` bytes are needed, if those are many and mostly absent."""
    each = dataset.dtype.itemsize + OBJECT_BYTES * (dataset.dtype.kind in "OS")
    if size > _MOST_UNWRITTEN_BYTES and _written_share(dataset) * dataset.size * each < size / 16:
        raise ValueError(
            f"{title} needs {size / 1e6:,.0f} MB of {name(dataset)}, whose shape is "
            f"{dataset.shape}, and nearly all of that was never written. Write the file again."
        )


def require_some_chunks(title: str, dataset: Any, size: int) -> None:
    """Refuse an index of `size` bytes, if that is many and the dataset is all but absent."""
    if size > _MOST_UNWRITTEN_BYTES and _written_share(dataset) < 1 / 1024:
        raise ValueError(
            f"{title}, {name(dataset)}, has the shape {dataset.shape}, and nearly all of "
            "that was never written. Write the file again, at the size of its data."
        )


def _written_share(dataset: Any) -> float:
    if dataset.is_virtual or dataset.external:
        return 1.0
    if not dataset.chunks:
        return float(dataset.id.get_storage_size() > 0)
    return float(dataset.id.get_num_chunks() / math.prod(grid(dataset.shape, dataset.chunks)))
