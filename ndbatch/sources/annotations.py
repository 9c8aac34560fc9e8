"""Where AnnData, 10x and loom keep the names of columns and of codes, in HDF5 or in zarr."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ndbatch.arrays import Array, DType
from ndbatch.limits import require_memory
from ndbatch.sources.meaning import Categories, Columns
from ndbatch.text import as_text


@dataclass(frozen=True)
class Tree:
    """The file or the store that an array or a group is in."""

    #: Where that item is, from the root.
    path: str
    #: Returns the group or the array at a path from the root, or None.
    lookup: Callable[[str], Any]
    #: Returns all the values of an array.
    read: Callable[[Any], Array]

    def at(self, *steps: str) -> Any:
        """Return what these steps lead to from the item, or None. ".." is a step up."""
        path = posixpath.normpath(posixpath.join(self.path.strip("/"), *steps))
        return None if path.startswith("..") else self.lookup(path)

    def categories(self, names: Any) -> Categories:
        """Return the categories that an array names."""
        names = names if hasattr(names, "dtype") else names["values"]  # pandas' newer strings.
        return Categories(list(map(as_text, self.read(names).tolist())))


def columns_in(tree: Tree, axis: int, count: int, sparse: bool) -> Columns | None:
    """Return the names of the `count` columns of a matrix whose rows are on `axis`, if any."""
    parent, name = posixpath.split(tree.path.strip("/"))
    root = "../.." if posixpath.basename(parent) == "layers" else ".."
    layer = root != ".."
    if axis:  # loom stores genes by cells.
        places = [(f"{root}/row_attrs/Gene", "")] * (layer or name == "matrix")
    else:
        places = [("features/name", "features/id"), ("gene_names", "genes")] * sparse
        places += [(f"../{name.replace('X', 'var')}", "")] * (name in ("X", "raw.X"))
        places += [(f"{root}/var", "")] * layer
    for names_at, ids_at in places:
        if (names := _texts(tree, names_at, count)) is not None:
            return Columns.of(names, _texts(tree, ids_at, count) if ids_at else None)
    return None


def coded_fields(tree: Tree, dtype: DType) -> dict[str, Categories]:
    """Return the categories of the fields of `obs` or `var`, as AnnData 0.6 wrote them."""
    if posixpath.basename(tree.path) not in ("obs", "var", "raw.var"):
        return {}
    codes = (name for name in dtype.names or () if dtype[name].kind in "iu")
    found = {name: tree.at("../uns", f"{name}_categories") for name in codes}
    return {n: tree.categories(each) for n, each in found.items() if getattr(each, "ndim", 0) == 1}


def _texts(tree: Tree, place: str, count: int) -> list[str] | None:
    found = tree.at(place)
    names = None if found is None else _names(tree, found, count)
    if names is None or names.shape != (count,) or names.dtype.kind not in "OSTU":
        return None
    return list(map(as_text, names.tolist()))


def _names(tree: Tree, item: Any, count: int) -> Any:
    if hasattr(item, "dtype"):  # AnnData 0.6 wrote `var` as one compound dataset.
        named = "index" in (item.dtype.names or ())
        if (
            len(item.shape or ()) != 1
            or item.shape[0] > count
            or not (named or item.dtype.kind in "OSTU")
        ):
            return None
        require_memory(
            f"The names of {count:,} columns",
            count * (item.dtype.itemsize + 64),
            "If there are not so many, write the file again.",
        )
        return tree.read(item)["index"] if named else tree.read(item)
    if "_index" in item.attrs:
        index = as_text(item.attrs["_index"])
        return _names(tree, item[index], count) if index in item else None
    if "codes" in item and "categories" in item:
        categories = _names(tree, item["categories"], count)
        return (
            None
            if categories is None or item["codes"].shape != (count,)
            else categories[tree.read(item["codes"])]
        )
    return _names(tree, item["values"], count) if "values" in item else None
