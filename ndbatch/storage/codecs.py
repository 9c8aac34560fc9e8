"""Undoing codecs. Each raises ValueError on bad bytes, and none holds the GIL for long."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from ndbatch.arrays import Array
from ndbatch.storage.frames import require_blosc

_MODULUS = 2**16 - 1
_WORDS_IN_LINE = 2**10


@dataclass(frozen=True)
class Decoder:
    """Turns chunks' stored bytes into their `chunk_bytes` plain ones."""

    name: str
    chunk_bytes: int
    #: What undoes each codec for a list of chunks, after its bit in a chunk's filter mask. HDF5
    #: sets that bit if it skipped the codec.
    steps: Sequence[tuple[int, Callable[[list[Any]], list[Any]]]]
    #: The number of byte planes that a decoded chunk is laid out in. A shuffle filter that comes
    #: first is left to the caller, who may need only a few of the rows.
    planes: int = 1

    @property
    def filtered(self) -> bool:
        """Whether there is any codec."""
        return bool(self.name)

    def decode(self, chunks: list[Any], mask: int = 0) -> list[Any]:
        """Return the exact bytes of chunks that share a filter mask, or raise ValueError."""
        # Many at once, so that a thread holds the GIL for an instant between two of them.
        for bit, step in self.steps:
            if not mask & bit:
                chunks = step(chunks)
        for size in set(map(len, chunks)) - {self.chunk_bytes}:  # No codec minds short output.
            raise ValueError(f"it decodes to {size} bytes, not {self.chunk_bytes}")
        if mask & 1 and self.planes > 1:
            return [shuffled(self.planes, chunk) for chunk in chunks]
        return chunks


def inflated(size: int, chunks: list[Any]) -> list[Any]:
    """Undo gzip on each chunk, into at most `size` bytes."""
    try:
        return list(map(deflate.zlib_decompress, chunks, itertools.repeat(size)))
    except deflate.DeflateError:
        raise ValueError(f"it does not inflate to {size} bytes") from None


def from_imagecodecs(name: str) -> Callable[[int, Any], Any]:
    """Return a function like `inflated` for "lzf", "zstd" or "blosc", or raise ImportError."""
    imagecodecs = importlib.import_module("imagecodecs")
    if not getattr(imagecodecs, name.upper()).available:
        raise ImportError(name)
    decode = getattr(imagecodecs, f"{name}_decode")
    options = {"numthreads": 1} if name == "blosc" else {}

    def decompressed(size: int, data: Any) -> Any:
        if name == "blosc":
            require_blosc(data)
        try:
            return decode(data, out=bytearray(size), **options)
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    return lambda size, chunks: [decompressed(size, chunk) for chunk in chunks]


def verified(data: Any) -> Any:
    """Return `data` without its trailing Fletcher checksum, if that is right."""
    body = memoryview(data)[:-4]
    stored, (low, high) = bytes(data[-4:]), _fletcher32(np.frombuffer(body, np.uint8))
    # Before version 1.6.3, libhdf5 swapped the bytes of each half; it still accepts that.
    orders: list[Any] = ["little", "big"]
    if all(stored != low.to_bytes(2, order) + high.to_bytes(2, order) for order in orders):
        raise ValueError("its fletcher32 checksum does not match")
    return body


def _fletcher32(data: Array) -> tuple[int, int]:
    """Return the sum of the big-endian 16-bit words, and the sum of their running sums."""
    count, line_bytes = (len(data) + 1) // 2, 2 * _WORDS_IN_LINE
    whole = len(data) // line_bytes * line_bytes
    tail = np.zeros(line_bytes, np.uint8)
    tail[: len(data) - whole] = data[whole:]
    # Word i counts (count - i) times. With the words in lines, that needs only the sums of each
    # line and each column, which are several times as fast as a running sum.
    lines, last = data[:whole].view("<u2").reshape(-1, _WORDS_IN_LINE), tail.view("<u2")
    by_line = np.append(lines.sum(1, np.uint32), last.sum()).astype(np.int64)
    by_column = lines.sum(0, np.uint32 if len(lines) < 2**16 else np.int64) + last.astype(np.int64)
    total = int(by_line.sum())
    if not total:
        return 0, 0
    running = count * total - int(np.arange(_WORDS_IN_LINE) @ (by_column % _MODULUS))
    running -= _WORDS_IN_LINE * int(np.arange(len(by_line)) @ (by_line % _MODULUS))
    # Modulo 65535, swapping a word's bytes multiplies it by 256. libhdf5 writes 65535 for 0.
    return (256 * total - 1) % _MODULUS + 1, (256 * running - 1) % _MODULUS + 1


def unshuffled(width: int, data: Any) -> Any:
    """Undo the shuffle filter for elements of `width` bytes."""
    planes = np.frombuffer(data, np.uint8)
    plain, count = planes.copy(), len(planes) // width  # Bytes left over stay where they are.
    # A plane at a time is several times as fast as one transposing copy.
    for plane in range(width):
        plain[plane : count * width : width] = planes[plane * count : (plane + 1) * count]
    return plain.data


def shuffled(width: int, data: Any) -> bytes:
    """Apply the shuffle filter to whole elements of `width` bytes."""
    return np.frombuffer(data, np.uint8).reshape(-1, width).T.tobytes()
