"""The allow-list for reading a file's bytes without libhdf5.

Each condition guards against a real way to get plausible but wrong values, on HDF5 1.14 or 2.0.
"""

from __future__ import annotations

import math
import os
from typing import Any

import h5py

from ndbatch.sources.hdf5.handle import Handle
from ndbatch.storage.layout import grid


class NotAllowed(Exception):
    """The dataset must be read through h5py. The message says why, for `explain()`."""


def require(condition: object, reason: str) -> None:
    """Send the dataset to h5py for `reason` unless `condition` holds."""
    if not condition:
        raise NotAllowed(reason)


def direct_reading(handle: Handle) -> None:
    """Check what every direct reader needs of the file."""
    if handle.remote:
        return
    require(hasattr(os, "preadv"), "direct reads need a POSIX system")
    # The core, fileobj, family and stdio drivers report offsets too, but not ones to read at.
    require(handle.driver == "sec2", f"the file uses the {handle.driver} driver")
    # Writes that libhdf5 has not flushed are not in the file.
    require(handle.read_only, "the file is open for writing or SWMR; mode 'r' is faster")


def plain_elements(dataset: Any) -> None:
    """Check that the dataset's stored bytes are its values."""
    dtype = dataset.dtype
    require(h5py.check_string_dtype(dtype) is None, "it holds strings")
    require(not dtype.hasobject, "it holds variable-length values or references")
    require(not dtype.shape, "its elements are arrays")
    # 12-bit integers, bit offsets, bfloat16 and space-padded strings hide behind plain dtypes.
    stored_as_is = dataset.id.get_type().equal(h5py.h5t.py_create(dtype, logical=True))
    require(stored_as_is, "its stored type needs converting")
    require(0 not in dataset.shape, "it is empty")


def contiguous_offset(handle: Handle, itemsize: int) -> int:
    """Return where the values of an unchunked dataset start in its file."""
    dataset = handle.dataset
    properties = dataset.id.get_create_plist()
    require(properties.get_layout() == h5py.h5d.CONTIGUOUS, "its layout is compact or virtual")
    require(not properties.get_external_count(), "its values are in external files")
    # With a user block, an unallocated dataset reports an offset all the same.
    allocated = dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
    size = math.prod(dataset.shape) * itemsize
    require(allocated and dataset.id.get_storage_size() == size, "it has never been written")
    offset: int = dataset.id.get_offset()
    require(offset + size <= handle.file_size, "it reaches past the end of the file")
    return offset


def plain_chunks(dataset: Any) -> None:
    """Check that the dataset's chunks are within what one read and one numpy array can take."""
    require(math.prod(dataset.chunks) * dataset.dtype.itemsize < 2**30, "its chunks are too large")
    require(dataset.ndim <= 15, "it has too many axes")  # Merging chunks needs twice as many.


def chunk_listing(dataset: Any) -> None:
    """Check that libhdf5's list of the dataset's chunks can be had, and believed."""
    require(hasattr(dataset.id, "chunk_iter"), "this HDF5 library cannot list chunks quickly")
    # With libver="latest" such a dataset's chunks are listed under the wrong coordinates.
    unlimited = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    require(len(unlimited) != 1 or unlimited == [0], "its one unlimited axis is not the first")


def every_chunk_exists(dataset: Any) -> bool:
    """Say whether `read_direct_chunk` is safe: for a missing chunk it uses a garbage size."""
    return bool(dataset.id.get_num_chunks() == math.prod(grid(dataset.shape, dataset.chunks)))
