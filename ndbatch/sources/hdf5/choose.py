"""Which reader a dataset or a group gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from ndbatch.sources.base import Source, batch_axis
from ndbatch.sources.csr import index_dtype
from ndbatch.sources.hdf5 import allow, encodings
from ndbatch.sources.hdf5.categorical import CategoricalSource
from ndbatch.sources.hdf5.chunked import ChunkedSource
from ndbatch.sources.hdf5.filters import Decoder, require_filters
from ndbatch.sources.hdf5.handle import H5PY_LOCK, Handle
from ndbatch.sources.hdf5.index import locate_chunks
from ndbatch.sources.hdf5.library import LibrarySource
from ndbatch.sources.hdf5.mapped import MappedChunks, MappedSource
from ndbatch.sources.hdf5.sparse import MappedMatrix, StagedMatrix
from ndbatch.sources.hdf5.tiles import grid
from ndbatch.sources.hdf5.vetting import Vetting
from ndbatch.sources.hdf5.vlen import VlenSource, values_dtype


def recognises(value: object) -> bool:
    """Say whether `value` is something in an HDF5 file, AnnData's backed `X` included."""
    return isinstance(_unwrapped(value), h5py.Dataset | h5py.Group)


def open_source(
    title: str,
    value: Any,
    layout: str,
    *,
    hold: Callable[[Any], Handle] = Handle,
    joined: bool = False,
) -> Source:
    """Return the fastest reader that is sure to give h5py's values.

    `hold` is how its datasets are held, and `joined` says that it will be one part of many.
    """
    with H5PY_LOCK:  # Another iterator's threads may be inside libhdf5.
        return _source(title, _unwrapped(value), layout, hold, joined)


def _source(
    title: str, value: Any, layout: str, hold: Callable[[Any], Handle], joined: bool
) -> Source:
    if not value.id.valid:
        raise ValueError(
            f"{title} is in an HDF5 file that has been closed. Keep the file open for as long as "
            "the iterator is used."
        )
    if categorical := encodings.categorical(value):
        codes, names = (_for_h5py(title, dataset) for dataset in categorical)
        return CategoricalSource.read(title, codes, names)
    if isinstance(value, h5py.Dataset):
        handle = _typed(title, hold(value))
        if (dtype := values_dtype(value)) is None:
            return _dataset(title, handle, layout)
        require_filters(handle)
        return VlenSource(title, handle, dtype, layout)
    shape = encodings.matrix_shape(title, value)
    data, indices = (
        _dataset(title, _checked(title, hold(value[name])), "N") for name in ("data", "indices")
    )
    with _for_h5py(title, value["indptr"]).opened() as pointers:
        # libhdf5 clips what does not fit, and the check of the pointers then refuses it.
        narrow = index_dtype(data.shape[0] + 1) if pointers.dtype.kind in "iu" else pointers.dtype
        pointers = pointers.astype(narrow)[()]
    matrix = StagedMatrix(
        f"{title}, {encodings.name(value)},", shape, layout, data, indices, pointers
    )
    return MappedMatrix(matrix) if matrix.mapped and not joined else matrix


def _unwrapped(value: Any) -> Any:
    backed = type(value).__module__.startswith("anndata.")
    return getattr(value, "group", value) if backed else value


def _typed(title: str, handle: Handle) -> Handle:
    try:
        _ = handle.dataset.dtype
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{title}, {handle}, has a type that numpy lacks ({error}). Store it as another type."
        ) from None
    return handle


def _checked(title: str, handle: Handle) -> Handle:
    """Return the handle of a matrix's or a categorical's part, if its elements are single."""
    if values_dtype(_typed(title, handle).dataset) is not None:
        raise TypeError(
            f"{title}, {handle}, has variable-length elements. Store it as plain numbers."
        )
    return handle


def _for_h5py(title: str, dataset: Any) -> Handle:
    handle = _checked(title, Handle(dataset))
    require_filters(handle)
    if dataset.chunks:
        with handle.opened():
            Vetting(handle, 0).vet(dataset, np.arange(grid(dataset.shape, dataset.chunks)[0]))
    return handle


def _dataset(title: str, handle: Handle, layout: str) -> Source:
    dataset = handle.dataset
    axis = batch_axis(title, dataset.shape and (*dataset.shape, *dataset.dtype.shape), layout)
    if axis >= dataset.ndim:
        raise ValueError(
            f"layout={layout!r} puts the rows of {title} inside the array elements of {handle}. "
            "Use a layout with N earlier."
        )
    try:
        allow.plain_elements(dataset)
        if dataset.chunks is not None:
            return _chunked(handle, axis)
        allow.direct_reading(handle)
        return MappedSource(handle, axis, allow.contiguous_offset(handle, dataset.dtype.itemsize))
    except Exception as error:
        reason = _reason(error)
    require_filters(handle)
    return LibrarySource(handle, axis, reason)


def _chunked(handle: Handle, axis: int) -> Source:
    allow.plain_chunks(handle.dataset)
    decoder = Decoder(handle.dataset, handle.dataset.dtype.itemsize)
    try:
        allow.direct_reading(handle)
        index = locate_chunks(handle, decoder, axis)
    except Exception as error:
        if not (decoder.filtered and allow.every_chunk_exists(handle.dataset)):
            raise
        # h5py can still fetch the stored bytes. Decoding them here is faster, and checks them.
        return ChunkedSource(handle, axis, decoder, None, _reason(error))
    if decoder.filtered or (index.sizes != decoder.chunk_bytes).any():
        return ChunkedSource(handle, axis, decoder, index)
    return MappedChunks(handle, axis, index.offsets)


def _reason(error: Exception) -> str:
    # An odd file can make any probe fail, and h5py may still read it.
    return str(error) if isinstance(error, allow.NotAllowed) else f"probing it failed ({error})"
