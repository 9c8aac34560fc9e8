"""Which reader a dataset gets."""

from __future__ import annotations

from typing import Any

import h5py

from ndbatch.sources.base import Source, batch_axis
from ndbatch.sources.hdf5 import allow
from ndbatch.sources.hdf5.chunked import ChunkedSource
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.library import LibrarySource
from ndbatch.sources.hdf5.mapped import MappedSource


def recognises(value: object) -> bool:
    """Say whether `value` is something in an HDF5 file."""
    return isinstance(value, h5py.Dataset | h5py.Group)


def open_source(title: str, value: Any, layout: str) -> Source:
    """Return the fastest reader that is sure to give h5py's values."""
    if not value.id.valid:
        raise ValueError(
            f"{title} is in an HDF5 file that has been closed. Keep the file open for as long as "
            "the iterator is used."
        )
    if isinstance(value, h5py.Group):
        raise TypeError(
            f"{title} is the HDF5 group {value.name!r}, not a dataset. "
            f"Pass one of its members: {list(value)[:20]}."
        )
    handle = Handle(value)
    dtype = _dtype(title, handle)
    axis = batch_axis(title, value.shape and (*value.shape, *dtype.shape), layout)
    if axis >= value.ndim:
        raise ValueError(
            f"layout={layout!r} puts the rows of {title} inside the array elements of {handle}. "
            "Use a layout with N earlier."
        )
    try:
        allow.direct_reading(handle)
        if value.chunks is None:
            return MappedSource(handle, axis, allow.contiguous_offset(handle))
        return ChunkedSource(handle, axis)
    except allow.NotAllowed as refusal:
        reason = str(refusal)
    except Exception as error:  # An odd file can make any probe fail, and h5py may still read it.
        reason = f"probing its storage failed ({error})"
    return LibrarySource(handle, axis, reason)


def _dtype(title: str, handle: Handle) -> Any:
    try:
        dtype = handle.dataset.dtype
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{title}, {handle}, has a type that numpy lacks ({error}). Store it as another type."
        ) from None
    if h5py.check_vlen_dtype(dtype) not in (None, str, bytes):
        raise TypeError(
            f"{title}, {handle}, has rows of different lengths. Store them padded to one length."
        )
    return dtype
