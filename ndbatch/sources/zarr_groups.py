"""What AnnData keeps in groups of a zarr store: sparse matrices, columns and the names of genes."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndbatch.columns import DenseSpec
from ndbatch.sources.array_like import alone, open_array_like
from ndbatch.sources.genes import gene_names
from ndbatch.sources.libraries import is_from, package_of
from ndbatch.sources.matrix import MatrixSource
from ndbatch.sources.memory.categorical import CategoricalSource
from ndbatch.sources.memory.csr import check_form, check_pointer_count
from ndbatch.sources.protocol import Source

_is_group = is_from({"zarr"}, {"Group"})


def is_zarr_group(value: Any) -> bool:
    """Say whether `value` is a group in a zarr store, or AnnData's wrapper of one."""
    return _is_group(_unwrapped(value))


def open_zarr_group(title: str, value: Any, layout: str) -> Source:
    """Return the source for a CSR matrix or a column that AnnData wrote to a zarr store."""
    group = _unwrapped(value)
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
    with alone():
        shape, stored = tuple(map(int, group.attrs["shape"])), group["indptr"]
        check_form(title, shape, layout)
        check_pointer_count(title, stored.shape, shape[0])
        pointers = stored[:]
    return MatrixSource(
        f"{title}, zarr group {group.path!r},", shape, layout, (data, indices), pointers
    )


def zarr_gene_names(value: Any, count: int) -> list[str] | None:
    """Return the names of the columns of a matrix, dense or sparse, in a zarr store."""
    if package_of(type(item := _unwrapped(value))) != "zarr":
        return None
    zarr, place = sys.modules["zarr"], zarr_folder(item)

    def lookup(path: str) -> Any:
        with suppress(KeyError, OSError, ValueError):
            if place is None:
                return zarr.open_group(item.store, mode="r")[path]
            return zarr.open(os.path.join(os.path.dirname(os.path.dirname(place)), path), mode="r")
        return None

    with alone():
        # A store may have been opened at the matrix itself, and then its folders lead to the rest.
        path = item.path if place is None else "/".join(Path(place).parts[-2:])
        return gene_names(lookup, path, count)


def zarr_folder(value: Any) -> str | None:
    """Return where a zarr array or group is, if that is on a local disk."""
    store = getattr(item := _unwrapped(value), "store", None)
    root = getattr(store, "root", None) or getattr(store, "path", None)
    if package_of(type(item)) != "zarr" or not isinstance(root, str | os.PathLike):
        return None
    return os.path.abspath(os.path.join(root, item.path)) if os.path.isdir(root) else None


def _column(title: str, group: Any, kind: str) -> Source:
    """Return the source for a categorical or a nullable column."""
    with alone():
        if kind != "categorical":
            source, mask = open_array_like(title, group["values"], "N"), group["mask"][:]
            assert isinstance(source.spec, DenseSpec)
            source.spec = replace(source.spec, missing=mask if mask.any() else None)
            return source
        names = group["categories"]
        names = (names["values"] if _is_group(names) else names)[:].tolist()
        return CategoricalSource(group["codes"][:], names, "zarr categorical, held in memory")


def _unwrapped(value: Any) -> Any:
    return getattr(value, "group", value) if package_of(type(value)) == "anndata" else value
