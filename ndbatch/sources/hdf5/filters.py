"""A dataset's filters, and undoing those that we know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import deflate
import h5py

from ndbatch.sources.hdf5.allow import require


@dataclass(frozen=True, slots=True)
class Filter:
    """One entry of a dataset's filter list."""

    code: int
    name: str
    values: tuple[int, ...]


def filters_of(dataset: Any) -> list[Filter]:
    """Return the filters in the order of writing. `dataset.compression` hides most of this."""
    properties = dataset.id.get_create_plist()
    entries = map(properties.get_filter, range(properties.get_nfilters()))
    return [
        Filter(code, _NAMES.get(code) or name.decode(errors="replace") or f"filter {code}", values)
        for code, _, values, name in entries
    ]


_NAMES = {h5py.h5z.FILTER_DEFLATE: "gzip"}


class Decoder:
    """Turns a chunk's stored bytes into its plain bytes, but for the shuffle filter.

    That one is left to the caller, who may need only a few of the rows.
    """

    def __init__(self, dataset: Any, chunk_bytes: int) -> None:
        filters = filters_of(dataset)
        self.name = " + ".join(entry.name for entry in filters) or "unfiltered"
        self._chunk_bytes = chunk_bytes
        #: The number of byte planes that a decoded chunk is laid out in.
        self.planes = 1
        if filters and filters[0].code == h5py.h5z.FILTER_SHUFFLE:
            self.planes = dataset.dtype.itemsize
            require(filters.pop(0).values == (self.planes,), "its shuffle filter has an odd width")
        gzip = [entry.code for entry in filters] == [h5py.h5z.FILTER_DEFLATE]
        require(gzip, f"its chunks are {self.name}")

    def decode(self, stored: bytes) -> bytearray:
        """Return exactly one chunk's bytes, or raise ValueError."""
        try:
            plain: bytearray = deflate.zlib_decompress(stored, self._chunk_bytes)
        except deflate.DeflateError:
            raise ValueError(f"it does not inflate to {self._chunk_bytes} bytes") from None
        if len(plain) != self._chunk_bytes:  # libdeflate gives short output without an error.
            raise ValueError(f"it inflates to {len(plain)} bytes, not {self._chunk_bytes}")
        return plain
