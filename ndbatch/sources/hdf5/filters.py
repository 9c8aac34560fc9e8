"""A dataset's filters, and undoing those that we know."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import h5py

from ndbatch.sources.hdf5.allow_list import NotAllowed, require
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.storage import codecs
from ndbatch.text import as_text, printable

_GZIP, _SHUFFLE, _FLETCHER32, _LZF, _BLOSC, _ZSTD = 1, 2, 3, 32000, 32001, 32015
_EXTRA = {_LZF: "lzf", _BLOSC: "blosc", _ZSTD: "zstd"}
_NAMES = {_GZIP: "gzip", _SHUFFLE: "shuffle", _FLETCHER32: "fletcher32", **_EXTRA}


@dataclass(frozen=True, slots=True)
class Filter:
    """One entry of a dataset's filter list."""

    code: int
    name: str
    values: tuple[int, ...]


def filters_of(dataset: Any) -> list[Filter]:
    """Return the filters in the order of writing. `dataset.compression` hides most of this."""
    properties = dataset.id.get_create_plist()
    filters = []
    for code, _, values, stored_name in map(
        properties.get_filter, range(properties.get_nfilters())
    ):
        name = printable(as_text(stored_name).partition(";")[0]) or f"filter {code}"
        filters.append(Filter(code, _NAMES.get(code, name), values))
    return filters


def load_plugins(dataset: Any) -> list[Filter]:
    """Load `hdf5plugin` if h5py lacks one of the dataset's filters. Return those still missing."""

    def missing() -> list[Filter]:
        return [entry for entry in filters_of(dataset) if not h5py.h5z.filter_avail(entry.code)]

    if missing():
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")
    return missing()


def require_filters(handle: Handle) -> None:
    """Raise if h5py cannot read the dataset for want of a filter."""
    if (lacking := load_plugins(handle.dataset)) and handle.dataset.size:
        try:  # An optional filter may have been skipped when the file was written.
            handle.dataset[(0,) * handle.dataset.ndim]
        except OSError:
            raise OSError(
                f"Cannot read {handle}: it needs {lacking[0].name!r} (HDF5 filter number "
                f"{lacking[0].code}), which is not installed. Try `pip install hdf5plugin`."
            ) from None


def decoder_of(dataset: Any, element_bytes: int) -> codecs.Decoder:
    """Return the decoder of a dataset's chunks, if we know all its filters."""
    filters = filters_of(dataset)
    name = " + ".join(entry.name for entry in filters)
    chunk_bytes = size = math.prod(dataset.chunks) * element_bytes
    steps: list[tuple[int, Callable[[Any], Any]]] = []
    planes, compressed = 1, False
    for place, entry in enumerate(filters):
        bit = 1 << place
        if entry.code == _FLETCHER32:
            steps.append((bit, partial(_each, codecs.verified)))
            size += 4
        elif compressed or entry.code not in _NAMES:
            raise NotAllowed(f"its chunks are {name}")
        elif entry.code != _SHUFFLE:
            steps.append((bit, partial(_decompressor(entry), size)))
            compressed = True
        elif place or entry.values != (element_bytes,):
            require(len(entry.values) == 1 and entry.values[0], "its shuffle filter is odd")
            steps.append((bit, partial(_each, partial(codecs.unshuffled, entry.values[0]))))
        else:
            planes = element_bytes
    together = codecs.blosc_as_one_frame if len(steps) == 1 and filters[-1].code == _BLOSC else None
    return codecs.Decoder(name, chunk_bytes, steps[::-1], planes, together)


def _each(step: Callable[[Any], Any], chunks: list[Any]) -> list[Any]:
    return list(map(step, chunks))


def _decompressor(entry: Filter) -> Callable[[int, Any], Any]:
    if entry.code == _GZIP:
        return codecs.inflated
    try:
        return codecs.from_imagecodecs(entry.name)
    except ImportError:
        raise NotAllowed(
            f"its chunks are {entry.name}; `pip install imagecodecs` makes that faster"
        ) from None
