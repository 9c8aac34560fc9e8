"""What the numbers in a zarr array or group stand for, as xarray and AnnData write them."""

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

from ndbatch.arrays import rows_first
from ndbatch.sources.annotations import Tree, coded_fields, columns_in
from ndbatch.sources.array_like import array_like_lock
from ndbatch.sources.meaning import Axis, Meaning, Units
from ndbatch.sources.packing import SCALING, Packing
from ndbatch.sources.zarr_folders import folder_of, is_zarr_array, watched_folders
from ndbatch.sources.zarr_groups import read_whole, unwrapped

# Nothing that belongs to an item is further from it than this many folders.
_REACH = 2


def meaning_of(title: str, value: Any, axis: int, labels: bool) -> Meaning:
    """Return the meaning of `value`, if its rows are on `axis`, with or without its `labels`."""
    with array_like_lock():
        item = unwrapped(value)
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
    zarr, folder = sys.modules["zarr"], folder_of(item)
    # A store may have been opened at the item itself, and then its folders lead to the rest.
    parts = Path(os.path.abspath(folder or "")).parts
    root, path = parts[:1] + parts[1:-_REACH], "/".join(parts[1:][-_REACH:])

    def lookup(place: str) -> Any:
        watched_folders(title, item)  # Its neighbours must not seem absent because it has moved.
        with suppress(KeyError, OSError, ValueError):
            if folder is None:
                return zarr.open_group(item.store, mode="r")[place]
            return zarr.open(os.path.join(*root, place), mode="r")
        return None

    return Tree(item.path if folder is None else path, lookup, partial(read_whole, title))
