"""Checking a compressed frame's own length. These decoders believe it, and read on past its end."""

from __future__ import annotations

import bz2
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np

_BLOSC_HEADER = 16
_SCALE_OFFSET_HEADER = 21


def require_blosc(data: Any) -> None:
    """Raise ValueError unless a blosc frame is all there."""
    if not _BLOSC_HEADER <= int.from_bytes(data[12:_BLOSC_HEADER], "little") <= len(data):
        raise ValueError("it is shorter than its blosc header says")


def require_blocks(data: Any, element_bytes: int = 0) -> None:
    """The same for HDF5's lz4 filter or, given the size of an element, for bitshuffle.

    A frame has its plain size and that of a block, and then each block after its stored size.
    """
    try:
        (plain, block), end = struct.unpack_from(">QI", data), 12
        # bitshuffle compresses elements in eights, and leaves the rest as they are.
        left = plain % (8 * element_bytes) if element_bytes else 0
        for _ in range(0, plain - left, max(1, block)):
            end += 4 + struct.unpack_from(">I", data, end)[0]
        whole = end + left <= len(data)
    except struct.error:
        whole = False
    if not whole:
        raise ValueError("it is shorter than its blocks say")


def require_scale_offset(data: Any, count: int) -> None:
    """The same for `count` values under HDF5's scaleoffset filter, which opens with their bits."""
    if len(data) < _SCALE_OFFSET_HEADER + -(-count * int.from_bytes(data[:4], "little") // 8):
        raise ValueError("it is shorter than its scaleoffset header says")


def require_bzip2(data: Any, most: int) -> None:
    """The same for a stream of at most `most` plain bytes. HDF5's filter hangs on a short one."""
    stream = bz2.BZ2Decompressor()
    with suppress(OSError):
        stream.decompress(data, most)
    if not stream.eof:
        raise ValueError("its bzip2 stream does not end")


def guard_numcodecs() -> None:
    """Make numcodecs' blosc refuse a short frame, for zarr and for any library over zarr.

    It is the one place that every store, shard and version of zarr passes through.
    """
    blosc = getattr(sys.modules.get("numcodecs"), "Blosc", None)
    if blosc is None or getattr(decode := blosc.decode, "__module__", None) == __name__:
        return

    def checked(self: Any, buf: Any, *others: Any, **options: Any) -> Any:
        stored = buf if isinstance(buf, bytes) else np.asarray(buf).ravel("K").view(np.uint8).data
        require_blosc(stored)
        return decode(self, buf, *others, **options)

    blosc.decode = checked
