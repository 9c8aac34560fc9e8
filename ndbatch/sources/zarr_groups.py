"""What AnnData keeps in groups of a zarr store: sparse matrices and columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Array
from ndbatch.sources.array_like import answer, array_like_lock, open_array_like
from ndbatch.sources.libraries import is_from, package_of
from ndbatch.sources.matrix import MatrixSource
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.csr import check_form, check_pointer_count
from ndbatch.sources.nullable import with_mask
from ndbatch.sources.protocol import Source
from ndbatch.sources.zarr_folders import watched_folders

_is_group = is_from({"zarr"}, {"Group"})


def is_zarr_group(value: Any) -> bool:
    """Say whether `value` is a group in a zarr store, or AnnData's wrapper of one."""
    return _is_group(unwrapped(value))


def open_zarr_group(title: str, value: Any, layout: str) -> Source:
    """Return the source for a CSR matrix or a column that AnnData wrote to a zarr store."""
    group = unwrapped(value)
    watched_folders(title, group)  # Or its members would seem never to have been written.
    kind = str(group.attrs.get("encoding-type", ""))
    if kind == "categorical" or kind.startswith("nullable-"):
        return _column(title, group, kind)
    if kind != "csr_matrix":
        remedy = "Read it with anndata.io.read_elem(), and pass that."
        raise TypeError(
            f"{title} is the zarr group {group.path!r} ({kind or 'plain'!r}), which is not an "
            f"AnnData CSR matrix or column. {remedy if kind else 'Pass one of its arrays.'}"
        )
    data, indices = (open_array_like(title, group[name], "N") for name in ("data", "indices"))
    with array_like_lock():
        shape, stored = tuple(map(int, group.attrs["shape"])), group["indptr"]
        check_form(title, shape, layout)
        check_pointer_count(title, stored.shape, shape[0])
        pointers = read_whole(title, stored)
    return MatrixSource(
        f"{title}, zarr group {group.path!r},", shape, layout, (data, indices), pointers
    )


def read_whole(title: str, array: Any) -> Array:
    """Return all of an array that has to be held in memory, such as a list of names."""
    return np.asarray(answer(title, array, ..., watched_folders(title, array)))


def unwrapped(value: Any) -> Any:
    """Return the group beneath AnnData's wrapper of a matrix, or else `value`."""
    return getattr(value, "group", value) if package_of(type(value)) == "anndata" else value


def _column(title: str, group: Any, kind: str) -> Source:
    """Return the source for a categorical or a nullable column."""
    named = f"{title}, zarr group {group.path!r},"
    with array_like_lock():
        if kind == "categorical":
            names = group["categories"]
            count = (names["values"] if _is_group(names) else names).shape[0]
            codes = read_whole(title, group["codes"])
            return CategoricalSource(named, codes, count, "zarr categorical, held in memory")
        source = open_array_like(title, group["values"], "N")
        return with_mask(named, source, read_whole(title, group["mask"]))
