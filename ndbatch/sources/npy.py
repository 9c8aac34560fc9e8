"""numpy's own files: `.npy`, and `.npz`, which is a zip of those. No pickle is ever loaded."""

from __future__ import annotations

import fnmatch
import io
import itertools
import math
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple, cast

import numpy as np

from ndbatch.arrays import Array, DType, RowList, Rows, count_below, rows_first, spelled_out
from ndbatch.columns import Column, Dense, DenseSpec, dense_array
from ndbatch.sources.chunked import contiguous_array
from ndbatch.sources.memory import ArraySource
from ndbatch.sources.named import HEAD_BYTES, Container, Entry, SeenFile, listed, natural, no_rows
from ndbatch.sources.narrow import RowWise
from ndbatch.sources.outline import Outline, Stamps, row_axis
from ndbatch.sources.protocol import JOB_BYTES, Hints, Reshape, RowGroups, Source
from ndbatch.sources.watched import watched
from ndbatch.stats import count_read
from ndbatch.storage.bytes import MOST_MAPS, axes_of, map_bytes, request_rows
from ndbatch.storage.layout import Piece
from ndbatch.text import printable

# numpy's own limit, since a header is parsed as Python.
_MOST_HEADER_BYTES = 10_000
# The headers of a member, zip's and numpy's, nearly always fit in this.
_MEMBER_HEAD_BYTES = 2**12
# deflate shrinks nothing by more than this.
_MOST_RATIO = 1032
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_AGAIN = "Save it again."
_MAPPED: weakref.WeakSet[Source] = weakref.WeakSet()


class _Stored(NamedTuple):
    """An array's header, and where its values start: in the file, or in a `compressed` member."""

    what: str
    shape: tuple[int, ...]
    fortran: bool
    dtype: DType
    offset: int
    compressed: zipfile.ZipInfo | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class NpyFile(Container):
    """A file of one array, whose name is empty."""

    format = ".npy"

    def __init__(self, file: SeenFile) -> None:
        self._file, self.path = file, file.path
        self.remote, self.identity = file.remote, file.identity
        self._headers: dict[str, _Stored] = {}

    def matches(self, key: str) -> list[str]:
        raise KeyError(f"{self.path!r} is one array, so it has no {key!r}. Leave key out.")

    def entries(self, key: str) -> list[Entry]:
        found = []
        for name in self.matches(key) if key.strip("/") else self.every_name():
            found.append(Entry(tuple(filter(None, [name])), object(), 0))
            with suppress(OSError, TypeError):  # Its refusal comes when it is opened.
                _, shape, fortran, dtype, _, compressed = self._stored(name)
                found[-1].likeness = shape[1:], fortran, dtype, compressed is None
                found[-1].rows = sum(shape[:1])
        return found

    def outlines(self, names: Sequence[str], axis: int | None, labels: bool) -> list[Outline]:
        found = []
        for what, shape, _, dtype, *_ in map(self._stored, names):
            if axis is not None and not shape:
                raise no_rows(what)
            shape = (
                shape if axis is None else rows_first(shape, row_axis(what, "dense", shape, axis))
            )
            found.append(Outline("dense", shape, dtype))
        return found

    def sources(
        self, title: str, names: Sequence[str], axis: int | None, held: bool
    ) -> list[Source | Array]:
        self._file.check()
        return [_opened(self._file, self._stored(name), axis or 0) for name in names]

    def stamps(self, names: Sequence[str]) -> Stamps:
        return self._file.stamps()

    def storage(self, name: str) -> list[str]:
        stored = self._stored(name)
        words = ", in Fortran's order" * stored.fortran + ", compressed" * bool(stored.compressed)
        return [f"{stored.shape} {stored.dtype}{words}"]

    def every_name(self) -> list[str]:
        return [""]

    def _stored(self, name: str) -> _Stored:
        if name not in self._headers:
            self._headers[name] = self._read_header(name)
        return self._headers[name]

    def _read_header(self, name: str) -> _Stored:
        return _header(repr(self.path), io.BytesIO(self._file.head), self._file.size)


class NpzFile(NpyFile):
    """A zip of such files."""

    format = ".npz"

    def __init__(self, file: SeenFile) -> None:
        super().__init__(file)
        self.concurrent, stream = file.remote, io.BufferedReader(_Raw(file), HEAD_BYTES)
        with _unzipping(repr(self.path)), zipfile.ZipFile(stream) as archive:
            every = archive.infolist()
        # macOS's archiver adds a file of its own for each member.
        own = (each for each in every if not each.filename.startswith("__MACOSX/"))
        self._members = {m.filename[:-4]: m for m in own if m.filename.endswith(".npy")}
        if every and not self._members:
            raise OSError(
                f"Cannot open {self.path!r}. It is a zip file with no .npy in it. For zarr, unzip "
                "it. For a file of torch's, pass the tensors that torch.load() gives."
            )

    def names(self, key: Any) -> list[str]:
        if key is None and {"format", "shape", "data"} <= self._members.keys():
            raise ValueError(
                f"{self.path!r} is a sparse matrix. Pass what scipy.sparse.load_npz() gives."
            )
        return super().names(key)

    def matches(self, key: str) -> list[str]:
        for name in (key, key.strip("/"), key.removesuffix(".npy")):
            if name in self._members:
                return [name]
        if found := [name for name in self.every_name() if fnmatch.fnmatchcase(name, key)]:
            return found
        raise KeyError(f"{self.path!r} has no {key!r}. Its keys are {listed(self.every_name())}.")

    def every_name(self) -> list[str]:
        return sorted(self._members, key=natural)

    def _read_header(self, name: str) -> _Stored:
        what, member = f"{name!r} of {self.path!r}", self._members[name]
        with _unzipping(what):
            stream, start = _member(self._file, member, _MEMBER_HEAD_BYTES)
            stored = _header(what, stream, member.file_size)
        most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MOST_RATIO}.get(member.compress_type)
        room = min(member.compress_size, self._file.size - member.header_offset)
        if most and member.file_size > most * room:
            raise OSError(f"Cannot read {what}: the zip file is too short to hold it. {_AGAIN}")
        if most != 1:
            return stored._replace(compressed=member)
        return stored._replace(offset=start + stored.offset)


def _header(what: str, stream: IO[bytes], size: int) -> _Stored:
    """Return the header that a file of `size` starts with, if it describes that file."""
    try:
        version = np.lib.format.read_magic(stream)[0]
        length = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
        if version not in (1, 2, 3) or length > _MOST_HEADER_BYTES:
            raise ValueError(f"it has version {version}, and {length:,} bytes")
        if len(text := stream.read(length)) < length:
            raise ValueError("it is cut short")
        # numpy has no public reader for version 3, which is version 2 in UTF-8.
        text = text.decode().encode("ascii", "backslashreplace") if version == 3 else text
        header = io.BytesIO(struct.pack("<I", len(text)) + text)
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(header)
        if dtype.shape or not all(0 <= n < 2**62 for n in (*shape, math.prod(filter(None, shape)))):
            raise ValueError(f"no array has the shape {shape} and the dtype {dtype}")
        np.empty((0,) * len(shape), dtype)
    except (OSError, CancelledError):
        raise
    except Exception as error:  # A parser of Python raises errors of many kinds.
        fault = printable(f"{error!s:.200}")
        raise OSError(f"Cannot read {what}: its header is damaged ({fault}). {_AGAIN}") from None
    if dtype.hasobject:
        raise TypeError(
            f"{what} holds Python objects, which are stored as a pickle, and no pickle is loaded. "
            "Save it as numbers or text. If you trust it, pass np.load(..., allow_pickle=True)."
        )
    stored = _Stored(what, tuple(map(int, shape)), fortran and len(shape) > 1, dtype, stream.tell())
    if (held := size - stored.offset) != stored.size:
        remedy = _AGAIN if held < stored.size else "Save one array in a file."
        raise OSError(
            f"Cannot read {what}: its header says {shape} {dtype}, which is {stored.size:,} bytes, "
            f"and {held:,} follow it. {remedy}"
        )
    return stored


def _opened(file: SeenFile, stored: _Stored, axis: int) -> Source | Array:
    if not stored.shape or not stored.size:
        values = np.zeros(stored.shape, stored.dtype)
        if stored.size:
            with _unzipping(stored.what), _stream(file, stored) as stream:
                stream.seek(stored.offset)
                values = np.frombuffer(stream.read(stored.size), stored.dtype).reshape(())
        return ArraySource(values, axis) if stored.shape else values
    if not (stored.compressed or file.remote) and len(_MAPPED) < MOST_MAPS:
        return watched(_Mapped(file, stored, axis), [file])
    shape = stored.shape[::-1] if stored.fortran else stored.shape
    axis = len(shape) - 1 - axis if stored.fortran else axis
    if stored.compressed:
        source: Source = _Streamed(file, stored, shape, axis)
    else:
        hints = Hints("ranges of its file", stable=True, remote=file.remote)
        source = contiguous_array(file, stored.offset, shape, stored.dtype, axis, hints, [file])
    source = _Transposed(source) if stored.fortran and len(shape) > 2 else source
    source.pieces = (Piece(source.spec, in_runs=not stored.compressed),)
    return source


class _Mapped(ArraySource):
    """Its map takes no descriptor, so that there can be thousands."""

    def __init__(self, file: SeenFile, stored: _Stored, axis: int) -> None:
        with open(file.path, "rb") as opened:
            if os.name == "posix":
                memory = map_bytes(opened.fileno(), stored.offset, stored.size)
            else:
                memory = np.memmap(opened, np.uint8, "r", stored.offset, (stored.size,))
        order: Any = "F" if stored.fortran else "C"
        array: Array = np.ndarray(stored.shape, stored.dtype, memory, order=order)
        super().__init__(array, axis, hints=Hints("memory map", paged=True, stable=True, threads=1))
        self.pieces = (Piece(self.spec, in_runs=True),)
        self._file, self._origin = file, memory.ctypes.data - stored.offset
        _MAPPED.add(self)

    def request(self, starts: Rows, stops: Rows) -> int:
        return self.request_reshaped(lambda array: array, starts, stops)

    def request_reshaped(self, reshape: Reshape, starts: Rows, stops: Rows) -> int:
        offset = (rows := reshape(self.array())).ctypes.data - self._origin
        return request_rows(self._file.request, offset, axes_of(rows), starts, stops)


class _Transposed(RowWise):
    """Rows whose own axes are stored last to first."""

    def __init__(self, inner: Source) -> None:
        count, *sides = inner.spec.shape
        super().__init__(inner, replace(inner.spec, shape=(count, *sides[::-1])))

    def changed(self, column: Column) -> Column:
        return Dense(np.moveaxis(dense_array(column).T, -1, 0))


class _Streamed(Source):
    """A compressed member. It can only be decoded from its start, so it is one row group."""

    def __init__(self, file: SeenFile, stored: _Stored, shape: tuple[int, ...], axis: int) -> None:
        route, work = "decoded as a stream", (3 + 4 * file.remote) * JOB_BYTES
        hints = Hints(route, stable=True, threads=1, work_bytes=work, remote=file.remote)
        spec = DenseSpec(rows_first(shape, axis), stored.dtype)
        super().__init__(spec, hints, reads=[file], groups=RowGroups(shape[axis], stored.size))
        self._file, self._stored, self._lead = file, stored, shape[:axis]
        # Streams that no thread is using. A read goes on with the one that is nearest before it.
        self._idle: list[IO[bytes]] = []

    def take(self, rows: Rows) -> Dense:
        self.read_into(rows, out := np.empty((len(rows), *self.spec.shape[1:]), self.spec.dtype))
        return Dense(out)

    def read_into(self, rows: RowList, out: Array) -> None:
        count, rest = self.spec.shape[0], out.shape[1 + len(self._lead) :]
        size = math.prod(rest) * out.itemsize
        step, start = max(1, JOB_BYTES // size), self._stored.offset
        with _unzipping(self._stored.what):
            stream = self._stream_before(start + int(rows[0]) * size)
            # Unless the rows come first, they lie once in each place of the axes before them.
            for place in itertools.product(*map(range, self._lead)):
                done = 0
                while done < len(rows):
                    first = int(rows[done])
                    own = slice(done, done := int(count_below(rows, np.array([first + step]))[0]))
                    wanted = spelled_out(rows[own]) - first
                    while (gap := start + first * size - stream.tell()) > 0:
                        _read(stream, min(gap, JOB_BYTES))
                    values = np.frombuffer(_read(stream, (wanted[-1] + 1) * size), out.dtype)
                    target: Any = (own, *place)
                    out[target] = values.reshape(-1, *rest)[wanted]
                start += count * size
        self._idle = [*self._idle[-3:], stream]

    def request(self, starts: Rows, stops: Rows) -> int:
        if (member := self._stored.compressed) is None or self._idle:  # Its start has been read.
            return 0
        return self._file.will_need([member.header_offset], [_buffer_bytes(self._file, member)])

    def _stream_before(self, offset: int) -> IO[bytes]:
        for stream in sorted(self._idle, key=lambda each: -each.tell()):
            with suppress(ValueError):  # Another thread has taken it.
                self._idle.remove(stream)
                if stream.tell() <= offset:
                    return stream
                self._idle.append(stream)
        count_read(0, 1)
        return _stream(self._file, self._stored)


def _read(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends too soon")
    count_read(size)
    return data


def _stream(file: SeenFile, stored: _Stored) -> IO[bytes]:
    """Return the file or the member in which `stored.offset` counts."""
    if stored.compressed is None:
        return io.BufferedReader(_Raw(file))
    return _member(file, stored.compressed, _buffer_bytes(file, stored.compressed))[0]


def _buffer_bytes(file: SeenFile, member: zipfile.ZipInfo) -> int:
    room = min(file.size - member.header_offset, JOB_BYTES * (1 + 3 * file.remote))
    return min(member.compress_size + 2**10, room)


def _member(file: SeenFile, member: zipfile.ZipInfo, buffer_bytes: int) -> tuple[IO[bytes], int]:
    """Open a member, and return where its bytes start. `ZipFile` has one position for them all."""
    stream = io.BufferedReader(_Raw(file), buffer_bytes)
    stream.seek(min(max(member.header_offset, 0), file.size))
    # Its own header ends with the lengths of its name and its extras, which follow.
    signature, *lengths = struct.unpack("<4s22x2H", stream.read(30))
    if signature != b"PK\3\4" or member.flag_bits & 1:
        raise zipfile.BadZipFile("it is encrypted, or is not where the directory says")
    start = stream.seek(sum(lengths), os.SEEK_CUR)
    return cast(IO[bytes], zipfile.ZipExtFile(stream, "r", member)), start


@contextmanager
def _unzipping(what: str) -> Iterator[None]:
    try:
        yield
    except (*_ZIP_FAULTS, UnicodeError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failed read for damage.
            raise error.__context__ from None
        raise OSError(f"Cannot read {what}: it is damaged ({printable(error)}). {_AGAIN}") from None


class _Raw(io.RawIOBase):
    """A file's bytes for zipfile, at a position that no other thread or process shares."""

    def __init__(self, file: SeenFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, room: Any) -> int:
        room = memoryview(room)[: max(0, self._file.size - self._position)]
        self._position += (count := self._file.read_into([self._position], [len(room)], room))
        return count
