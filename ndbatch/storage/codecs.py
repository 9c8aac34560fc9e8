"""Undoing codecs. Each raises ValueError on bad bytes, and none holds the GIL for long."""

from __future__ import annotations

import bz2
import importlib
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from ndbatch.arrays import Array, pointers_for

#: A reader leaves this much before the chunks that it lays end to end, for each of them. Then they
#: can be given one header without a copy.
HEADER_ROOM = 2**6
_MODULUS = 2**16 - 1
_WORDS_IN_LINE = 2**10
# A blosc frame opens with 16 bytes: 4 of format, then its plain, block and stored sizes.
_BLOSC_VERSION, _BLOSC_COPIED, _BLOSC_UNSPLIT = 2, 0x02, 0x10
_BLOSC_MOST_STREAMS, _BLOSC_LEAST_STREAM = 16, 128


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
    #: Does what `decode` does for chunks with no mask, into an array with a line for each, or
    #: returns False if it cannot vouch for the result.
    together: Callable[[list[Any], Array], bool] | None = None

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


def blosc_as_one_frame(chunks: list[Any], out: Array) -> bool:
    """Decode the blocks of some blosc frames as those of one, as `Decoder.together`.

    blosc is so quick that, called for each chunk, two threads spend their time passing the GIL.
    """
    sizes = np.array(list(map(len, chunks)))
    if len(sizes) < 2 or sizes.min() <= _BLOSC_HEADER or max(sizes.sum(), out.size) >= 2**30:
        return False
    form, plain, block, _ = np.frombuffer(chunks[0], "<u4", 4).tolist()
    version, _, flags, width = bytes(chunks[0][:4])
    if version != _BLOSC_VERSION or flags & _BLOSC_COPIED or plain != out.shape[1]:
        return False
    if not (block and width) or plain % block or 4 * (plain // block) >= sizes.min():
        return False
    # The table says where each block starts. A block is a few streams, each after its length.
    table = _BLOSC_HEADER + 4 * (plain // block)
    lead = _BLOSC_HEADER + (table - _BLOSC_HEADER) * len(chunks)
    stored, starts = _after_room(lead, chunks), pointers_for(sizes)[:-1, None] + lead
    numbers = np.ndarray((len(stored) - 3,), "<u4", stored, strides=(1,))
    headers = numbers[starts + np.arange(0, _BLOSC_HEADER, 4)]
    lengths = headers[:, 3:]
    if (headers[:, :3] != headers[0, :3]).any() or (lengths[:, 0] > sizes).any():
        return False
    if lengths.min() <= table:
        return False
    offsets = numbers[starts + np.arange(_BLOSC_HEADER, table, 4)]
    ends = places = starts + offsets
    split = width <= _BLOSC_MOST_STREAMS and block // width >= _BLOSC_LEAST_STREAM
    for _ in range(width if split and not flags & _BLOSC_UNSPLIT else 1):
        ends = ends + 4 + numbers[np.minimum(ends, len(numbers) - 1)]
    if offsets.min() < table or (ends > starts + lengths).any():
        return False  # A block would reach into another chunk.
    stored[:lead] = np.append([form, out.size, block, len(stored)], places).astype("<u4").view("u1")
    try:
        decode = importlib.import_module("imagecodecs").blosc_decode
        return len(decode(stored, out=out.reshape(-1), numthreads=1)) == out.size
    except RuntimeError:
        return False


def _after_room(lead: int, chunks: list[Any]) -> Array:
    """Return the chunks end to end, after `lead` bytes that may be written."""
    memory, size = getattr(chunks[0], "obj", None), sum(map(len, chunks))
    if isinstance(memory, np.ndarray) and lead <= len(memory) - size == HEADER_ROOM * len(chunks):
        return memory[-size - lead :]
    return np.frombuffer(bytearray().join([bytes(lead), *chunks]), np.uint8)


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


# --------------------------------------------------------------------------------------------------
# Checking a compressed frame's own length. These decoders believe it, and read on past its end.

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
