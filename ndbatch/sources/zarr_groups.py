"""What AnnData and xarray keep in a zarr store: matrices, columns, and what they mean."""

from __future__ import annotations

import base64
import os
import struct
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ndbatch.arrays import Array, rows_first
from ndbatch.foreign import is_from, package_of
from ndbatch.sources.array_like import answer, array_like_lock, open_array_like
from ndbatch.sources.matrix import MatrixSource, check_form, check_pointer_count
from ndbatch.sources.meaning import Axis, Meaning, Tree, Units, coded_fields, columns_in
from ndbatch.sources.memory import CategoricalSource
from ndbatch.sources.narrow import with_mask
from ndbatch.sources.packing import SCALING, Packing
from ndbatch.sources.protocol import Source
from ndbatch.sources.zarr_files import folder_of, is_zarr_array, watched_folders

# --------------------------------------------------------------------------------------------------
# What AnnData keeps in groups of a zarr store: sparse matrices and columns.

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
    with array_like_lock(group):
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


def found_in(store: Any, path: str) -> Any:
    """Return the array or the group at a path in a store or a folder, for reading, or None."""
    with suppress(FileNotFoundError, KeyError, NotADirectoryError, TypeError, ValueError):
        store = os.fspath(store) if isinstance(store, os.PathLike) else store
        return sys.modules["zarr"].open(store, mode="r", path=path or None)
    return None


def unwrapped(value: Any) -> Any:
    """Return the group beneath AnnData's wrapper of a matrix, or else `value`."""
    return getattr(value, "group", value) if package_of(type(value)) == "anndata" else value


def _column(title: str, group: Any, kind: str) -> Source:
    """Return the source for a categorical or a nullable column."""
    named = f"{title}, zarr group {group.path!r},"
    with array_like_lock(group):
        if kind == "categorical":
            names = group["categories"]
            count = (names["values"] if _is_group(names) else names).shape[0]
            codes = read_whole(title, group["codes"])
            return CategoricalSource(named, codes, count, "zarr categorical, held in memory")
        source = open_array_like(title, group["values"], "N")
        return with_mask(named, source, read_whole(title, group["mask"]))


# --------------------------------------------------------------------------------------------------
# What the numbers in a zarr array or group stand for, as xarray and AnnData write them.

# Nothing that belongs to an item is further from it than this many folders.
_REACH = 2


def meaning_of(title: str, value: Any, axis: int, labels: bool) -> Meaning:
    """Return the meaning of `value`, if its rows are on `axis`, with or without its `labels`."""
    with array_like_lock(item := unwrapped(value)):
        tree, meaning = _tree(title, item), Meaning()
        if is_zarr_array(item):
            meaning, shape = _of_array(title, item, axis, labels, tree), item.shape
        elif item.attrs.get("encoding-type") == "categorical":
            return Meaning(tree.categories(item["categories"]))
        else:
            shape = tuple(item.attrs.get("shape", ()))
        if labels and len(shape) == 2:
            count, sparse = rows_first(shape, axis)[1], not is_zarr_array(item)
            return replace(meaning, columns=columns_in(tree, axis, count, sparse))
        return meaning


def _of_array(title: str, array: Any, axis: int, labels: bool, tree: Tree) -> Meaning:
    attributes, categories = dict(array.attrs), None
    # AnnData 0.7 wrote a categorical as its codes, with the path of its names.
    if isinstance(link := attributes.get("categories"), str) and array.dtype.kind in "iu":
        names = tree.at("..", link)
        categories = tree.categories(names) if getattr(names, "ndim", 0) == 1 else None
    dimensions = _dimensions(array)
    later = rows_first(dimensions, axis)[1:] if dimensions else ()
    axes = tuple(_axis(name, tree) if labels and name else Axis.of(name) for name in later)
    coded = coded_fields(tree, array.dtype)
    return Meaning(categories, coded, None, axes, Units.of(attributes), _packing(array))


def _dimensions(array: Any) -> tuple[Any, ...]:
    names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if isinstance(names, list | tuple) and len(names) == array.ndim else ()


def _packing(array: Any) -> Packing | None:
    attributes, dtype = dict(array.attrs), array.dtype
    if not _dimensions(array):
        return Packing.of(attributes, dtype, "other")
    if getattr(getattr(array, "metadata", None), "zarr_format", 2) == 2:
        # xarray keeps its marker there, but 0 is also what zarr puts where nobody chose one.
        if dtype.kind in "iuf" and array.fill_value:
            attributes["_FillValue"] = array.fill_value
    elif dtype.kind == "f" and "_FillValue" not in attributes and attributes.keys() & set(SCALING):
        return Packing.of(attributes, dtype, "other")  # Anyone may name the dimensions in zarr 3.
    elif isinstance(marker := attributes.get("_FillValue"), str) and dtype.kind == "f":
        with suppress(ValueError, struct.error):  # JSON has no NaN, so xarray writes the bytes.
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(marker))
    return Packing.of(attributes, dtype, "xarray")


def _axis(name: str, tree: Tree) -> Axis:
    if not is_zarr_array(array := tree.at("..", name)) or _dimensions(array) != (name,):
        return Axis.of(name)
    return Axis.stored(name, tree.read(array), dict(array.attrs), _packing(array))


def _tree(title: str, item: Any) -> Tree:
    folder = folder_of(item)
    # A store may have been opened at the item itself, and then its folders lead to the rest.
    parts = Path(os.path.abspath(folder or "")).parts
    root, path = parts[:1] + parts[1:-_REACH], "/".join(parts[1:][-_REACH:])

    def lookup(place: str) -> Any:
        watched_folders(title, item)  # Its neighbours must not seem absent because it has moved.
        with suppress(PermissionError):  # It may lie above what the user may read.
            return found_in(*((item.store, place) if folder is None else (Path(*root, place), "")))
        return None

    return Tree(item.path if folder is None else path, lookup, partial(read_whole, title))
