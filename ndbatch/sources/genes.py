"""Where AnnData and 10x keep the names of a matrix's columns, in HDF5 or in zarr."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np

from ndbatch.limits import require_memory
from ndbatch.text import as_text

#: Returns the group or the array at a path from the root, or None.
Lookup = Callable[[str], Any]


def gene_names(lookup: Lookup, path: str, count: int) -> list[str] | None:
    """Return the names of the `count` columns of the matrix at `path`, if it has any."""
    parent, name = posixpath.split(path.strip("/"))
    places = [posixpath.join(path, "features/name"), posixpath.join(path, "gene_names")]
    if name in ("X", "raw.X"):
        places.append(posixpath.join(parent, name.replace("X", "var")))
    if posixpath.basename(parent) == "layers":
        places.append(posixpath.join(posixpath.dirname(parent), "var"))
    for place in places:
        found = lookup(place.strip("/"))
        names = None if found is None else _names(found, count)
        if names is not None and names.shape == (count,) and names.dtype.kind in "OSTU":
            return list(map(as_text, names.tolist()))
    return None


def _names(item: Any, count: int) -> Any:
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
        return item[:]["index"] if named else np.asarray(item[:])
    if "_index" in item.attrs:
        index = as_text(item.attrs["_index"])
        return _names(item[index], count) if index in item else None
    if "codes" in item and "categories" in item:
        categories = _names(item["categories"], count)
        return (
            None
            if categories is None or item["codes"].shape != (count,)
            else categories[item["codes"][:]]
        )
    return _names(item["values"], count) if "values" in item else None
