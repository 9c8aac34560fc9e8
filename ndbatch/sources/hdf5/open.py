"""Which reader a dataset or a group gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, index_dtype, rows_first
from ndbatch.sources.chunked import contiguous_array
from ndbatch.sources.hdf5 import allow_list, encodings, netcdf
from ndbatch.sources.hdf5.chunks import (
    StoredPlaces,
    chunked_dataset,
    decoder_of,
    load_plugins,
    locate_chunks,
    require_filters,
    require_listable,
)
from ndbatch.sources.hdf5.fallback import RaggedDataset, SlicedDataset, values_dtype
from ndbatch.sources.hdf5.handle import H5PY_LOCK, Handle, file_object
from ndbatch.sources.hdf5.linked_files import LinkedFiles
from ndbatch.sources.hdf5.memory_map import CHUNKS_ROUTE, MappedChunks, MappedDataset
from ndbatch.sources.hdf5.remote import handle_for, require_inside
from ndbatch.sources.hdf5.verify import ChunkVerifier
from ndbatch.sources.join import join
from ndbatch.sources.matrix import MatrixSource, check_form, check_pointer_count
from ndbatch.sources.memory import CategoricalSource, ragged_source
from ndbatch.sources.narrow import lengthened, with_mask
from ndbatch.sources.outline import batch_axis
from ndbatch.sources.protocol import Hints, Source
from ndbatch.storage.codecs import Decoder
from ndbatch.storage.layout import grid
from ndbatch.text import as_text, printable

CATEGORICAL_ROUTE = "HDF5 categorical, with its codes held in memory"


def recognises(value: object) -> bool:
    """Say whether `value` is something in an HDF5 file, AnnData's backed `X` included."""
    return isinstance(_unwrapped(value), h5py.Dataset | h5py.Group)


def open_item(
    title: str, value: Any, layout: str, hold: Callable[[Any], Handle] = handle_for
) -> Source:
    """Return the fastest reader that is sure to give h5py's values. `hold` makes its handles."""
    with H5PY_LOCK:  # Another iterator's threads may be inside libhdf5.
        return _source(title, opened_item(title, value), layout, hold)


def open_unindexed(title: str, dataset: Any) -> Source | None:
    """As `open_item`, without listing the chunks. Variable-length rows have no such source."""
    handle = _typed(title, handle_for(dataset))
    if values_dtype(dataset) is not None:
        require_filters(handle)
        return None
    return _variable(title, handle, "N", indexed=False)


def checked_matrix(title: str, group: Any) -> tuple[int, ...]:
    """Return the shape of the matrix in `group`, if the rest of its metadata agrees."""
    shape = encodings.matrix_shape(title, group)
    title = f"{title}, {encodings.name(group)},"
    check_form(title, shape, "N")
    if group["data"].ndim != 1 or group["indices"].ndim != 1:
        raise ValueError(
            f"{title} is not a valid CSR matrix: its data and indices need one axis "
            "each. Build it again."
        )
    check_pointer_count(title, group["indptr"].shape, shape[0])
    return shape


def opened_item(title: str, value: Any) -> Any:
    """Return the h5py dataset or group that `value` stands for, unless its file is closed."""
    if not (item := _unwrapped(value)).id.valid:
        raise ValueError(
            f"{title} is in an HDF5 file that has been closed. Keep the file open for as long as "
            "the iterator is used."
        )
    if (variable := netcdf.variable(item)) is None:
        raise ValueError(
            f"{title}, {encodings.name(item)}, is a netCDF dimension, and has no values. Name a "
            "variable."
        )
    require_inside(variable)
    return variable


def in_file_object(value: Any) -> tuple[Any, str] | None:
    """Return the Python file object beneath something that is open for reading, and its key."""
    if not (recognises(value) and (item := _unwrapped(value)).id.valid):
        return None
    with H5PY_LOCK:
        plain = item.file.driver == "fileobj" and item.file.mode == "r"
        return (file_object(item.file), item.name) if plain and isinstance(item.name, str) else None


def read_scalar(title: str, dataset: Any) -> Array:
    """Return the value of a dataset that has no axes. Text is an object."""
    value = read_whole(title, dataset)
    if h5py.check_string_dtype(dataset.dtype):
        return np.array(as_text(value), object)
    return np.asarray(value, dataset.dtype.base)


def read_whole(title: str, dataset: Any) -> Array:
    """Return all of a dataset that has to be held in memory, such as a list of names."""
    values: Array = _for_h5py(title, dataset).read(())
    return values


def _source(title: str, value: Any, layout: str, hold: Callable[[Any], Handle]) -> Source:
    if categorical := encodings.categorical(value):
        codes, names = categorical
        title = f"{title}, {encodings.name(codes)},"
        return CategoricalSource(title, read_whole(title, codes), len(names), CATEGORICAL_ROUTE)
    if nullable := encodings.nullable(value):
        values = _dataset(title, _checked(title, hold(nullable[0])), "N")
        return with_mask(
            f"{title}, {encodings.name(value)},", values, read_whole(title, nullable[1])
        )
    if isinstance(value, h5py.Dataset):
        handle = _typed(title, hold(value))
        if (dtype := values_dtype(value)) is None:
            return _variable(title, handle, layout)
        require_filters(handle)
        source = RaggedDataset(title, handle, dtype, layout)
        if not (lacking := netcdf.full_shape(value)[0] - len(value)):
            return source
        empty = ragged_source(
            np.zeros(0, dtype), np.zeros(lacking + 1, np.int64), np.zeros((), dtype)
        )
        return join([source, empty], "stretches")
    shape = checked_matrix(title, value)
    data, indices = (
        _dataset(title, _checked(title, hold(value[name])), "N") for name in ("data", "indices")
    )
    with _for_h5py(title, value["indptr"]).opened() as pointers:
        # libhdf5 clips what does not fit, and the check of the pointers then refuses it.
        narrow = (
            index_dtype(data.spec.shape[0] + 1) if pointers.dtype.kind in "iu" else pointers.dtype
        )
        pointers = pointers.astype(narrow)[()]
    title = f"{title}, {encodings.name(value)},"
    if pointers.dtype.kind in "iu":
        encodings.require_written(
            title, value["indices"], int(pointers[-1]) * indices.spec.dtype.itemsize
        )
    return MatrixSource(title, shape, layout, (data, indices), pointers)


def _variable(title: str, handle: Handle, layout: str, indexed: bool = True) -> Source:
    """Return a dense dataset's source, at the length that netCDF4 would give it."""
    source, dataset = _dataset(title, handle, layout, indexed), handle.dataset
    if (shape := netcdf.full_shape(dataset)) == dataset.shape:
        return source
    shape = rows_first((*shape, *dataset.dtype.shape), batch_axis(title, source.spec.shape, layout))
    return lengthened(source, shape, netcdf.fill_value(dataset))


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
    encodings.require_chunks(title, dataset := handle.dataset)
    if dataset.is_virtual or dataset.external:
        handle.linked = LinkedFiles(dataset, load_plugins)
    return handle


def _checked(title: str, handle: Handle) -> Handle:
    """Return the handle of a matrix's or a categorical's dataset, if its elements are single."""
    if values_dtype(_typed(title, handle).dataset) is not None:
        raise TypeError(
            f"{title}, {handle}, has variable-length elements. Store it as plain numbers."
        )
    return handle


def _for_h5py(title: str, dataset: Any) -> Handle:
    handle = _checked(title, handle_for(dataset))
    encodings.require_whole(title, dataset)
    if dataset.shape:  # Over a remote file, this has all of it fetched at once.
        rows = np.array([0]), np.array(dataset.shape[:1])
        handle.reading(int, lambda: StoredPlaces(handle, 0).request(*rows))
    require_filters(handle)
    if dataset.chunks:
        with handle.opened():
            ChunkVerifier(handle, 0).verify(
                dataset, np.arange(grid(dataset.shape, dataset.chunks)[0])
            )
    return handle


def _dataset(title: str, handle: Handle, layout: str, indexed: bool = True) -> Source:
    dataset = handle.dataset
    axis = batch_axis(title, dataset.shape and (*dataset.shape, *dataset.dtype.shape), layout)
    if axis >= dataset.ndim:
        raise ValueError(
            f"layout={layout!r} puts the rows of {title} inside the array elements of {handle}. "
            "Use a layout with N earlier."
        )
    try:
        allow_list.plain_elements(dataset)
        if dataset.chunks is not None:
            return _chunked(handle, axis, indexed)
        allow_list.direct_reading(handle)
        offset = allow_list.contiguous_offset(handle, dataset.dtype.itemsize)
        if not handle.remote:
            return MappedDataset(handle, axis, offset)
        hints = Hints("HDF5 fast path: ranges of its file", stable=True, remote=True)
        return contiguous_array(handle, offset, dataset.shape, dataset.dtype, axis, hints, [handle])
    except Exception as error:
        reason = _reason(error)
    require_filters(handle)
    if (
        dataset.dtype.base.kind in "OS" or dataset.dtype.hasobject
    ):  # Some rows are read, for their size.
        encodings.require_whole(title, dataset, dataset.size // max(1, dataset.shape[axis]))
    return SlicedDataset(handle, axis, reason)


def _chunked(handle: Handle, axis: int, indexed: bool) -> Source:
    allow_list.plain_chunks(handle.dataset)
    decoder = decoder_of(handle.dataset, handle.dataset.dtype.itemsize)
    try:
        allow_list.direct_reading(handle)
        require_listable(handle)
        index = locate_chunks(handle, decoder, axis) if indexed else None
    except Exception as error:
        if not (decoder.filtered and allow_list.every_chunk_exists(handle.dataset)):
            raise
        # h5py can still fetch the stored bytes. Decoding them here is faster, and checks them.
        return chunked_dataset(handle, axis, decoder, None, _reason(error))
    if index is None:
        return _unindexed(handle, axis, decoder)
    if handle.remote or decoder.filtered or (index.sizes != decoder.chunk_bytes).any():
        return chunked_dataset(handle, axis, decoder, index)
    return MappedChunks(handle, axis, index.offsets)


def _unindexed(handle: Handle, axis: int, decoder: Decoder) -> Source:
    """Return a source with the route and the groups that its index would give it."""
    source: Source = chunked_dataset(handle, axis, decoder, None)
    if not (handle.remote or decoder.filtered) and allow_list.every_chunk_exists(handle.dataset):
        source.groups, source.hints = None, replace(source.hints, route=CHUNKS_ROUTE)
    return source


def _reason(error: Exception) -> str:
    # An odd file can make any probe fail, and h5py may still read it.
    return (
        str(error)
        if isinstance(error, allow_list.NotAllowed)
        else f"probing it failed ({printable(error)})"
    )
