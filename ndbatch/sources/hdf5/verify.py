"""Checking chunks before libhdf5 decodes them.

libhdf5 does not check the length that a chunk decodes to. From a short one it returns whatever
lay beyond in memory, or crashes.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import h5py
import numpy as np

from ndbatch.arrays import Array, Rows, ranges
from ndbatch.sources.hdf5 import allow_list
from ndbatch.sources.hdf5.allow_list import NotAllowed, require
from ndbatch.sources.hdf5.chunks import Filter, decoder_of, filters_of, list_chunks, stored_raw
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.storage import codecs
from ndbatch.storage.codecs import Decoder


class ChunkVerifier:
    """Decodes each chunk once, the first time that its band is read, to see that it is whole."""

    def __init__(self, handle: Handle, axis: int) -> None:
        self._handle, self._axis = handle, axis
        # The corners of the chunks to check, sorted by band. `None` is all, and takes no memory.
        self._corners: Array | None = None
        self._unchecked = np.zeros(0, bool)
        self._listed = False

    def _list(self, dataset: Any) -> None:
        axis = self._axis
        # Where we cannot list the chunks, libhdf5's word has to do.
        with suppress(allow_list.NotAllowed, OSError, RuntimeError):
            allow_list.require(dataset.chunks, "it has no chunks")
            self._decoder = decoder = _decoder(dataset)
            self._partly = not allow_list.every_chunk_exists(dataset)
            if decoder.filtered and not (self._partly and _is_listed_rightly(dataset)):
                self._unchecked = np.ones(-(-dataset.shape[axis] // dataset.chunks[axis]), bool)
                return
            allow_list.require(hasattr(dataset.id, "chunk_iter"), "its chunks cannot be listed")
            narrow = np.min_scalar_type(max(dataset.shape) + max(dataset.chunks))
            found = [np.zeros((0, dataset.ndim), narrow)]

            def note(masks: Rows, addresses: Rows, sizes: Rows, corners: Rows) -> None:
                # Without filters the size tells, so only the faulty chunks are noted.
                suspect = decoder.filtered | (sizes != decoder.chunk_bytes)
                found.append(corners[suspect & (corners < dataset.shape).all(1)].astype(narrow))

            list_chunks(dataset, note)
            corners = np.concatenate(found)
            self._corners = np.asfortranarray(corners[corners[:, axis].argsort(kind="stable")])
            self._unchecked = np.ones(len(corners), bool)

    def verify(self, dataset: Any, bands: Rows) -> None:
        """Raise if a chunk in one of these bands is damaged."""
        if not self._listed:
            self._list(dataset)
            self._listed = True
        if not len(self._unchecked):
            return
        try:
            self._verify_bands(dataset, bands)
        finally:
            if isinstance(self._decoder, TrialDecoder):
                self._decoder.close()

    def _verify_bands(self, dataset: Any, bands: Rows) -> None:
        axis, chunk = self._axis, dataset.chunks
        if self._corners is None:
            sides = list(map(range, itertools.repeat(0), self._handle.shape, chunk))
            for band in bands[self._unchecked[bands]].tolist():
                sides[axis] = range(band * chunk[axis], band * chunk[axis] + 1)
                for corner in itertools.product(*sides):
                    self._verify(dataset, corner)
                self._unchecked[band] = False
            return
        first_rows = self._corners[:, axis]
        wanted = (bands * chunk[axis]).astype(first_rows.dtype)
        numbers = ranges(first_rows.searchsorted(wanted), first_rows.searchsorted(wanted, "right"))
        for number in numbers[self._unchecked[numbers]].tolist():
            self._verify(dataset, tuple(self._corners[number].tolist()))
            self._unchecked[number] = False

    def _verify(self, dataset: Any, corner: tuple[int, ...]) -> None:
        if not self._decoder.filtered:  # `read_direct_chunk` would overrun its buffer.
            raise self._handle.damaged(corner, ValueError("it has the wrong length"))
        try:
            # For a chunk that was never written, h5py may allocate a garbage size.
            room = bytearray(2 * self._decoder.chunk_bytes + 2**12) if self._partly else None
            mask, stored = dataset.id.read_direct_chunk(corner, out=room)
        except (OSError, RuntimeError, ValueError):
            if self._partly:
                return
            raise
        try:
            if not stored_raw(dataset, corner, len(stored), self._decoder.chunk_bytes):
                self._decoder.decode([stored], mask)
        except ValueError as error:
            raise self._handle.damaged(corner, error) from None


def stored_size(dataset: Any) -> int:
    """Return the bytes that an element takes in the file."""
    address_bytes = int(dataset.file.id.get_create_plist().get_sizes()[0])
    return _size_in_file(dataset.id.get_type(), address_bytes)


def _size_in_file(kind: Any, address_bytes: int) -> int:
    """libhdf5 gives the size in memory, where variable-length values are pointers."""
    size: int = kind.get_size()
    if isinstance(kind, h5py.h5t.TypeCompoundID):
        members = map(kind.get_member_type, range(kind.get_nmembers()))
        return size + sum(_size_in_file(each, address_bytes) - each.get_size() for each in members)
    if isinstance(kind, h5py.h5t.TypeArrayID):
        return math.prod(kind.get_array_dims()) * _size_in_file(kind.get_super(), address_bytes)
    text = isinstance(kind, h5py.h5t.TypeStringID) and kind.is_variable_str()
    if text or isinstance(kind, h5py.h5t.TypeVlenID):
        return 4 + address_bytes + 4  # A length, an address and an index in a heap.
    allow_list.require(kind.get_class() != h5py.h5t.REFERENCE, "its elements are references")
    return size


def _decoder(dataset: Any) -> Decoder | TrialDecoder:
    size = stored_size(dataset)
    try:
        return decoder_of(dataset, size)
    except allow_list.NotAllowed:
        return TrialDecoder(dataset, size)


def _is_listed_rightly(dataset: Any) -> bool:
    with suppress(allow_list.NotAllowed):
        allow_list.chunk_listing(dataset)
        return True
    return False


# --------------------------------------------------------------------------------------------------
# Trying a chunk whose filters only libhdf5 can undo, before its values are believed.
#
# libhdf5 does not say what a chunk decodes to. So the chunk is put into a dataset in memory that
# has the same filters, with one of ours before and after each, which looks at the bytes as they
# pass.

# HDF5 leaves the numbers from 32768 to 65535 to filters that are not shared.
_OURS = 61_453
_SZIP, _NBIT, _SCALE_OFFSET = 4, 5, 6
_BZIP2, _BLOSC, _LZ4, _BITSHUFFLE = 307, 32001, 32004, 32008
_SIZE, _ADDRESS = ctypes.c_size_t, ctypes.c_void_p
_Function = ctypes.CFUNCTYPE(
    _SIZE, ctypes.c_uint, _SIZE, _ADDRESS, _SIZE, _ADDRESS, ctypes.POINTER(_ADDRESS)
)
_Check = Callable[[Any], None]
_NAMES = itertools.count()
# The checks that the chunk on trial has yet to pass, and why it failed one. h5py's lock is held.
_waiting: list[_Check] = []
_faults: list[str] = []


class TrialDecoder:
    """Has the members of a `Decoder` that a `ChunkVerifier` uses."""

    filtered = True

    def __init__(self, dataset: Any, element_bytes: int) -> None:
        self._chunk, self._filters = dataset.chunks, filters_of(dataset)
        self.chunk_bytes = math.prod(self._chunk) * element_bytes
        # Variable-length values are addresses in another file, and must not be followed.
        opaque = h5py.h5t.create(h5py.h5t.OPAQUE, element_bytes)
        self._type = opaque if dataset.dtype.hasobject else dataset.id.get_type().copy()
        self._fill = dataset.fillvalue if dataset.scaleoffset is not None else None
        self._file: Any = None
        self._twin: Any = None
        self._usable, self._plain = True, 0

    def decode(self, chunks: list[Any], mask: int = 0) -> None:
        """Raise ValueError for a chunk that is not whole."""
        checks: list[_Check] = [self._require_plain]
        skipped, count = 0, math.prod(self._chunk)
        for place, each in enumerate(self._filters):
            if mask >> place & 1:  # Skip it, and the one of ours that follows it.
                skipped |= 0b110 << 2 * place
            else:
                checks.append(partial(_require_frame, each, count, self.chunk_bytes))
        szip = self._filters[-1].code == _SZIP and not mask >> len(self._filters) - 1 & 1
        for chunk in chunks:
            checks[-1](chunk)  # This much can be told of any filters.
            with suppress(NotAllowed):
                self._try(chunk, skipped, checks)
                if szip:  # Its stream has no length, but what follows a whole one does not count.
                    plain = self._plain
                    self._try(bytes(chunk) + b"\x55\xaa" * 32, skipped, checks)
                    if self._plain != plain:
                        raise ValueError("its szip stream ends too soon")

    def close(self) -> None:
        """Let go of the file in memory. The next trial makes another."""
        self._file = self._twin = None

    def _try(self, chunk: Any, mask: int, checks: list[_Check]) -> None:
        require(self._usable, "its filters cannot be tried")
        if mask:  # libhdf5 keeps the old mask of a chunk that is written again at the same size.
            self.close()
        if self._file is None:
            self._file = h5py.File(
                f"trial {next(_NAMES)}", "w", driver="core", backing_store=False, rdcc_nbytes=0
            )
            self._usable = False
            self._twin, self._usable = self._made_twin(), True
        corner, room = (0,) * len(self._chunk), np.empty(1, f"V{self._type.get_size()}")
        self._twin.write_direct_chunk(corner, chunk, mask)
        if mask:  # Until it is opened again, libhdf5 ignores the mask.
            self._twin = None
            self._twin = h5py.h5d.open(self._file.id, b"twin")
        first = self._twin.get_space()
        first.select_hyperslab(corner, (1,) * len(corner))
        _waiting[:], _faults[:] = checks, []
        try:
            self._twin.read(h5py.h5s.create_simple((1,)), first, room, self._type)
        except OSError as error:
            raise ValueError(_faults[0] if _faults else error) from None
        finally:
            if mask:  # It would stick to the next chunk.
                self.close()

    def _made_twin(self) -> Any:
        """Return a dataset of one chunk, whose filters have exactly the values of the user's."""
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk(self._chunk)
        if self._fill is not None:
            properties.set_fill_value(np.array(self._fill))
        try:
            properties.set_filter(_registered())
            for each in self._filters:
                # bitshuffle puts three values of its own before those that it is given.
                given = each.values[3 * (each.code == _BITSHUFFLE) :]
                properties.set_filter(each.code, h5py.h5z.FLAG_OPTIONAL, given)
                properties.set_filter(_OURS)
            space = h5py.h5s.create_simple(self._chunk)
            twin = h5py.h5d.create(self._file.id, b"twin", self._type, space, properties)
        except (OSError, RuntimeError, ValueError):
            raise NotAllowed("its filters cannot be tried") from None
        found = [each.values for each in filters_of(h5py.Dataset(twin))[1::2]]
        for each, values in zip(self._filters, found, strict=True):
            own = 2 * (each.code in (_BLOSC, _BITSHUFFLE))  # These open with the plugin's version.
            if each.values[own:] != values[own:]:
                raise NotAllowed("its filters cannot be tried")
        return twin

    def _require_plain(self, data: Any) -> None:
        if len(data) < self.chunk_bytes:
            raise ValueError(f"it decodes to {len(data)} bytes, not {self.chunk_bytes}")
        self._plain = zlib.crc32(data[: self.chunk_bytes])


def _require_frame(entry: Filter, count: int, size: int, data: Any) -> None:
    """Check what a filter is about to be given, for a chunk of `count` values and `size` bytes."""
    values = entry.values
    if entry.code == _BLOSC:
        codecs.require_blosc(data)
    elif entry.code == _BZIP2:
        codecs.require_bzip2(data, 2 * size + 2**10)
    elif entry.code == _LZ4:
        codecs.require_blocks(data)
    elif entry.code == _BITSHUFFLE and any(values[4:5]):
        codecs.require_blocks(data, values[2])
    elif entry.code == _SCALE_OFFSET:
        codecs.require_scale_offset(data, count)
    elif entry.code == _NBIT and len(values) == 8:  # So many describe a plain number.
        _, unused, *_, bits, _ = values
        if not unused and 8 * len(data) < count * bits:
            raise ValueError("it is shorter than its values' bits")


def _look(flags: int, count: int, values: int, size: int, room: int, data: Any) -> int:
    """Run the next check. To libhdf5, 0 is a failure and `size` leaves the bytes as they are."""
    try:
        if size > sys.maxsize:  # zstd's filter passes on its code for an error as a size.
            raise ValueError("it cannot be decompressed")
        _waiting.pop()(memoryview((ctypes.c_ubyte * size).from_address(data[0])).cast("B"))
    except ValueError as error:
        _faults.append(str(error))
        return 0
    return size


class _FilterClass(ctypes.Structure):
    """libhdf5's `H5Z_class2_t`."""

    _fields_ = (
        ("version", ctypes.c_int),
        ("id", ctypes.c_int),
        ("encoder_present", ctypes.c_uint),
        ("decoder_present", ctypes.c_uint),
        ("name", ctypes.c_char_p),
        ("can_apply", _ADDRESS),
        ("set_local", _ADDRESS),
        ("filter", _Function),
    )


_CLASS = _FilterClass(1, _OURS, 1, 1, b"ndbatch trial", None, None, _Function(_look))


@cache
def _registered() -> int:
    h5py.h5z.register_filter(ctypes.addressof(_CLASS))
    return _OURS
