"""How netCDF4 lays out its variables in HDF5. What netCDF4 gives is not always the dataset."""

from __future__ import annotations

import math
import posixpath
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Rows, consecutive
from ndbatch.sources.hdf5 import allow_list, encodings
from ndbatch.sources.hdf5.chunks import list_chunks
from ndbatch.sources.packing import Unwritten, default_fill
from ndbatch.storage.layout import grid

#: A variable is stored under this prefix if its name is taken by a dimension.
RENAMED = "_nc4_non_coord_"
_NO_VALUES = "This is a netCDF dimension but not a netCDF variable"
# What goes wrong when an attribute of netCDF's is not as netCDF writes it.
_ODD = (AttributeError, IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError)
_last_length: dict[Any, int] = {}


def is_variable(dataset: Any) -> bool:
    """Say whether a dataset is in a netCDF file."""
    if h5py.h5a.exists(dataset.id, b"_NCProperties", obj_name=b"/"):
        return True
    if not h5py.h5a.get_num_attrs(dataset.id):
        return False
    # Before netCDF 4.4, only the dimensions tell, or the mark of the classic model.
    marked = [dataset, *filter(None, _attached(dataset))]
    classic = h5py.h5a.exists(dataset.id, b"_nc3_strict", obj_name=b"/")
    return classic or any(h5py.h5a.exists(d.id, b"_Netcdf4Dimid") or _is_bare(d) for d in marked)


def variable(item: Any) -> Any:
    """Return what netCDF4 gives under this item's name. A dimension without values is None."""
    if not (isinstance(item, h5py.Dataset) and _is_bare(item)):
        return item
    group, name = posixpath.split(item.name or "")
    return encodings.member(item.file, posixpath.join(group, RENAMED + name))


def dimensions(dataset: Any) -> list[Any]:
    """Return the dataset that stands for each of a variable's dimensions, or None."""
    if encodings.text(dataset, "CLASS") != "DIMENSION_SCALE":
        return _attached(dataset) or [None] * dataset.ndim
    # A variable that is its own first dimension lists the others by number.
    with suppress(*_ODD):
        later = [_numbered(dataset, n) for n in dataset.attrs["_Netcdf4Coordinates"][1:]]
        if len(later) == dataset.ndim - 1:
            return [dataset, *later]
    return [dataset, *[None] * (dataset.ndim - 1)]


def coordinates(dimension: Any) -> Any:
    """Return the variable that labels a dimension's places, if there is one."""
    return dimension if dimension.ndim == 1 and not _is_bare(dimension) else None


def full_shape(dataset: Any) -> tuple[int, ...]:
    """Return a variable's shape. An unlimited dimension is as long as its longest variable."""
    if not is_variable(dataset) or None not in dataset.maxshape:
        return tuple(dataset.shape)
    axes = zip(dataset.shape, dataset.maxshape, dimensions(dataset), strict=True)
    return tuple(n if most or not each else max(n, _length(each)) for n, most, each in axes)


def fill_value(dataset: Any) -> Any:
    """Return what netCDF4 gives beyond the end of a variable's dataset."""
    if h5py.check_string_dtype(dataset.dtype):
        return ""
    stated = np.ravel(dataset.attrs.get("_FillValue", ()))
    if stated.shape == (1,) and stated.dtype.kind in "iuf":
        return stated[0]
    return default_fill(dataset.dtype) or 0


def unwritten(dataset: Any, shape: tuple[int, ...], axis: int) -> Unwritten:
    """Return the rows, on `axis`, in which a variable of this `shape` was never written.

    Where its filler already marks a gap, they need not be known.
    """
    held, fill = (
        dataset.fillvalue.item(),
        np.array(fill_value(dataset)).astype(dataset.dtype).item(),
    )
    # Without filling, HDF5 gives zeros. Those count only in rows that hold nothing else.
    filled = held == fill or held != held
    if filled and ("_FillValue" in dataset.attrs or dataset.dtype.kind == "f"):
        return Unwritten()
    if any(length > dataset.shape[n] for n, length in enumerate(shape) if n != axis):
        return Unwritten((0, shape[axis]), (fill,))
    edges = (*_unstored(dataset, axis, partly=filled), dataset.shape[axis], shape[axis])
    return Unwritten(edges, (held, fill))


def _unstored(dataset: Any, axis: int, partly: bool) -> list[int]:
    """Return where each run of rows starts and stops that lacks its storage, or only `partly`."""
    count = dataset.shape[axis]
    if not dataset.size or dataset.is_virtual or dataset.external:
        return []
    if not dataset.id.get_storage_size():
        return [0, count]
    if not dataset.chunks or allow_list.every_chunk_exists(dataset):
        return []
    try:
        allow_list.chunk_listing(dataset)
    except allow_list.NotAllowed:
        return [0, count] * partly
    firsts = [np.zeros(0, np.int64)]

    def note(masks: Rows, addresses: Rows, sizes: Rows, corners: Rows) -> None:
        firsts.append(corners[(corners < dataset.shape).all(1), axis])

    list_chunks(dataset, note)
    counts, length = grid(dataset.shape, dataset.chunks), dataset.chunks[axis]
    bands, stored = np.unique(np.concatenate(firsts) // length, return_counts=True)
    bands = bands[stored == math.prod(counts) // counts[axis]] if partly else bands
    ends = [band * length for run in consecutive(bands) for band in (run.start, run.stop)]
    return [min(edge, count) for edge in (0, *ends, count)]


def _is_bare(dataset: Any) -> bool:
    """Say whether a dataset only stands for a dimension."""
    named = h5py.h5a.exists(dataset.id, b"NAME")
    return bool(named) and (encodings.text(dataset, "NAME") or "").startswith(_NO_VALUES)


def _attached(dataset: Any) -> list[Any]:
    if h5py.h5a.exists(dataset.id, b"DIMENSION_LIST"):
        with suppress(*_ODD):
            listed, file = dataset.attrs["DIMENSION_LIST"], dataset.file
            found = [file[each[0]] if len(each) else None for each in listed]
            if len(found) == dataset.ndim and all(not d or d.ndim for d in found):
                return found
    return []


def _numbered(dataset: Any, number: int) -> Any:
    """Return the dimension with this number, in a variable's group or one above it."""
    group = dataset
    while group.name != "/":
        for each in (group := group.parent).values():
            is_dimension = each is not None and encodings.text(each, "CLASS") == "DIMENSION_SCALE"
            if is_dimension and each.attrs.get("_Netcdf4Dimid") == number:
                return each
    return None


def _length(dimension: Any) -> int:
    """Each of a file's hundreds of variables asks this, so the last answer is kept."""
    fixed = dimension.file.id.get_intent() == h5py.h5f.ACC_RDONLY
    # libhdf5 gives a file another number each time that it is opened.
    if (length := _last_length.get(key := (dimension.id.fileno, dimension.name))) is None:
        lengths = [0 if _is_bare(dimension) else dimension.shape[0]]
        for reference, axis in dimension.attrs.get("REFERENCE_LIST", ()):
            with suppress(*_ODD):  # A variable may have been deleted.
                lengths.append(h5py.h5r.dereference(reference, dimension.id).shape[axis])
        length = int(max(lengths))
        _last_length.clear()
        _last_length.update({key: length} if fixed else {})
    return length
