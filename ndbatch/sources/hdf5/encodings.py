"""How AnnData and 10x Genomics lay out matrices, categoricals and nullable columns in HDF5."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import h5py

_MATRIX = ("data", "indices", "indptr")
#: The members of a group that belong to its matrix, categorical or nullable column.
MEMBERS = (*_MATRIX, "shape", "codes", "categories", "values", "mask")
_LISTED = 30


def name(item: Any) -> str:
    """Name a group or a dataset for errors."""
    kind = "group" if isinstance(item, h5py.Group) else "dataset"
    return f"{kind} {item.name!r} of {item.file.filename!r}"


def members(group: Any) -> str:
    """List a group's keys for errors."""
    keys = sorted(group, key=str)  # A name that is not UTF-8 comes as bytes.
    return f"{keys[:_LISTED]}" + (f" and {len(keys) - _LISTED} more" if keys[_LISTED:] else "")


def categorical(item: Any) -> tuple[Any, Any] | None:
    """Return the datasets of a categorical's codes and names, if `item` is one."""
    if not isinstance(item, h5py.Group) or _text(item, "encoding-type") != "categorical":
        return None
    if "codes" not in item or "categories" not in item:
        return None
    names = item["categories"]
    # pandas' newer strings are written as a group of values and a mask.
    return item["codes"], names["values"] if isinstance(names, h5py.Group) else names


def nullable(item: Any) -> tuple[Any, Any] | None:
    """Return the datasets of a nullable column's values and mask, if `item` is one."""
    kind = _text(item, "encoding-type") if isinstance(item, h5py.Group) else None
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


def is_matrix(item: Any) -> bool:
    """Say whether `item` is a group with the three datasets of a compressed sparse matrix."""
    return isinstance(item, h5py.Group) and all(
        isinstance(member(item, key), h5py.Dataset) for key in _MATRIX
    )


def matrix_shape(title: str, group: Any) -> tuple[int, ...]:
    """Return the shape of the CSR matrix in `group`, or say why it has none."""
    if is_matrix(group):
        kind = _text(group, "encoding-type") or _text(group, "h5sparse_format")
        shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
        if kind in ("csr_matrix", "csr") and shape is not None:
            return tuple(map(int, shape))
        if kind in ("csc_matrix", "csc"):
            raise ValueError(
                f"{title}, {name(group)}, is CSC, so every row is spread over the whole file. "
                "Write it as CSR: `adata.X = adata.X.tocsr()`, then `adata.write_h5ad(...)`."
            )
        if not kind and isinstance(group.get("shape"), h5py.Dataset):
            # 10x stores genes by cells as CSC, which is cells by genes as CSR.
            return tuple(map(int, group["shape"][()][::-1]))
    raise TypeError(
        f"{title} is the {name(group)}, which is not an AnnData CSR matrix or column, or a "
        f"10x matrix. Pass one of its members: {members(group)}."
    )


def _text(item: Any, attribute: str) -> str | None:
    value = item.attrs.get(attribute)
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, str) else None
