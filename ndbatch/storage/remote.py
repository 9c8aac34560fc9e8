"""Files at URLs: their names without secrets, and their bytes as of one version."""

from __future__ import annotations

import atexit
import bisect
import fnmatch
import glob
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from ndbatch.storage.bytes import UNWANTED, Unreachable, changed

if TYPE_CHECKING:
    from ndbatch.storage.transport import Client

T = TypeVar("T")

#: How often a wait for the network looks whether it is still wanted.
POLL_SECONDS = 0.1
#: A longer range is fetched over several connections.
PIECE_BYTES = 2**21
# Ranges are merged across gaps up to this size, smallest first, while that adds at most this share.
_MOST_GAP_BYTES, _GAP_SHARE = 2**18, 0.1
NO_RANGES = "its server ignores ranges"
_START = attrgetter("start")
_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
# A password may have any character, so one is told from a port, and from a query with an "@".
_USER = re.compile(r"://([^/:@?#[]*:(?!\d+([/?#]|$)).*|[^/?#]*)@", re.DOTALL)
_HTTP = re.compile(r"(?P<root>[^/]*//[^/?#]*)/?(?P<path>[^?#]*)(?P<query>[^#]*)")
_REMEDIES = {
    FileNotFoundError: "Check the URL.",
    PermissionError: "Check your credentials, and storage_options.",
    Unreachable: "Check the server and the network. Asking again tries anew.",
}


@atexit.register
def _close_clients() -> None:
    """Registered on import, this runs after a program's own handlers, which may still read."""
    if transport := sys.modules.get("ndbatch.storage.transport"):
        transport.close_clients()


def is_url(value: object) -> bool:
    """Say whether `value` is text that names a protocol."""
    return isinstance(value, str) and _URL.match(value) is not None


def without_secrets(url: str) -> str:
    """Return a URL without its user, its password and its query."""
    url = _USER.sub("://", url)
    return re.split(r"[?#]" if "http" in url.lower().rpartition("://")[0] else r"\?\w+=", url)[0]


class Version(NamedTuple):
    """What tells one content of a file from another. `written` is a time, or 0 if unknown."""

    size: int
    tag: str
    written: float


class Answer(NamedTuple):
    """Some bytes of a file, and when its server sent them."""

    data: bytes | bytearray
    version: Version
    date: float


@dataclass(frozen=True, repr=False)
class System:
    """How to make one of fsspec's file systems, in any process. Its arguments may be secrets."""

    kind: Any
    token: str
    arguments: tuple[Any, ...] = field(compare=False)
    options: Mapping[str, Any] = field(compare=False)
    #: By process. A client and its connections last for as long as any system has it.
    clients: dict[int, Client] = field(default_factory=dict, compare=False)

    def __reduce__(self) -> Any:
        return System, (self.kind, self.token, self.arguments, self.options)

    @classmethod
    def of(cls, files: Any, more: Mapping[str, Any]) -> System:
        """Return the way to another like `files`, with `more` options."""
        given = {**files.storage_options, **more}
        options = {name: given[name] for name in given if name not in ("asynchronous", "loop")}
        token = importlib.import_module("fsspec.utils").tokenize(files.storage_args, options)
        return cls(type(files), token, files.storage_args, options)

    @property
    def protocols(self) -> tuple[str, ...]:
        """The schemes of its URLs."""
        return (own,) if isinstance(own := self.kind.protocol, str) else tuple(own)

    @property
    def is_http(self) -> bool:
        """Whether its paths are whole URLs."""
        return "http" in self.protocols


@dataclass(frozen=True, repr=False)
class Location:
    """A file or a folder in a `system`. As text it has no secret."""

    system: System
    #: Its path is `root`, the `steps` with slashes between, and `query`.
    root: str
    steps: tuple[str, ...]
    query: str = ""

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> Location:
        """Return where a URL leads."""
        if "::" in re.sub(r"\[[^]]*]|\?.*", "", url):
            raise ValueError(
                f"{url.partition(':')[0]!r} starts a chain of URLs, and those are not read. Pass "
                "the URL of the file itself. For a local copy, use .cache()."
            )
        try:
            files, path = importlib.import_module("fsspec.core").url_to_fs(url, **options)
            return cls.within(files, path)
        except ImportError as error:
            lacking = getattr(error.__cause__, "name", None) or error.name or "fsspec"
            lacking = lacking.partition(".")[0]
            fault: Exception = ModuleNotFoundError(
                f"{without_secrets(url)!r} needs {lacking}, which is not installed. Run `pip "
                f"install {lacking}`. ndbatch's extra `remote` has all that HTTP and S3 need.",
                name=lacking,
            )
        except (KeyError, OSError, TypeError, ValueError) as error:
            unknown = "Protocol not known" in str(error)
            reason = "knows no such protocol" if unknown else f"refuses {list(options)} for it"
            fault = ValueError(
                f"Cannot open {without_secrets(url)!r}: fsspec {reason}. Check the URL, and "
                "storage_options."
            )
        raise fault

    @classmethod
    def within(cls, files: Any, path: str, options: Mapping[str, Any] | None = None) -> Location:
        """Return the location of a path in one of fsspec's file systems."""
        system = System.of(files, options or {})
        if system.is_http and (url := _HTTP.match(path)):
            return cls(system, f"{url['root']}/", tuple(url["path"].split("/")), url["query"])
        return cls(system, "/" * path.startswith("/"), tuple(path.lstrip("/").split("/")))

    def __str__(self) -> str:
        root = self.root if self.system.is_http else f"{self.system.protocols[0]}://"
        return without_secrets(root + "/".join(self.steps))

    @property
    def path(self) -> str:
        """What its file system calls it."""
        return self.root + "/".join(self.steps) + self.query

    @property
    def client(self) -> Client:
        """What sends its requests."""
        from ndbatch.storage.transport import client_of  # asyncio is slow to import.

        if (pid := os.getpid()) not in (clients := self.system.clients):
            clients[pid] = client_of(self.system)
        return clients[pid]

    def at(self, steps: Sequence[str]) -> Location:
        """Return another in the same bucket or host. Steps that differ from its own are text."""
        shared = 0
        while shared < len(self.steps) and steps[shared : shared + 1] == [self.steps[shared]]:
            shared += 1
        rest = map(quote, steps[shared:]) if self.system.is_http else steps[shared:]
        return replace(self, steps=(*self.steps[:shared], *rest))

    def members(self) -> dict[str, bool]:
        """Return the names in this folder, each with whether it is a folder itself."""
        folder = replace(self, steps=(*self.steps, "")) if self.system.is_http else self
        try:
            listed = self.result(self.client.listing(folder.path))
        except FileNotFoundError:
            return {}
        found = {}
        for entry in listed:
            name = (path := entry["name"].rstrip("/")).rpartition("/")[2]
            # An index page also links to other views of itself.
            if path != folder.path.rstrip("/") and not (self.system.is_http and "?" in name):
                found[unquote(name) if self.system.is_http else name] = entry["type"] == "directory"
        return found

    def matches(self) -> Iterator[Location]:
        """Yield what its steps name as a glob. fsspec's own skips a folder that fails to list."""
        first = next((n for n, step in enumerate(self.steps) if glob.escape(step) != step), None)
        if first is None:
            yield self
        else:
            patterns = [step for step in self.steps[first:] if step]
            found = list(replace(self, steps=self.steps[:first])._below(patterns))
            # A server that lists nothing may have a file with brackets in its name.
            yield from found or [self] * ("*" not in "".join(patterns))

    def result(self, request: Future[T | OSError]) -> T:
        """Wait for one of its requests, and raise if that has failed."""
        try:
            while not (request.done() or wait([request], POLL_SECONDS).done):
                if UNWANTED.get()():
                    raise CancelledError
        finally:
            request.cancel()
        if isinstance(found := request.result(), OSError):
            remedy = _REMEDIES.get(type(found), "Check the URL, and storage_options.")
            remedy = "Download it first." if found.args == (NO_RANGES,) else remedy
            raise type(found)(f"Cannot read {str(self)!r}: {found}. {remedy}")
        return found

    def _below(self, patterns: list[str]) -> Iterator[Location]:
        pattern, *rest = patterns
        if pattern == "**" and rest:
            yield from self._below(rest)
        pattern = unquote(pattern) if self.system.is_http else pattern
        members = self.members()
        for name, is_folder in (
            {pattern: members[pattern]} if pattern in members else members
        ).items():
            member = self.at([*self.steps, name])
            if name.startswith(".") and not pattern.startswith("."):
                continue
            if pattern == "**":
                yield from member._below(patterns) if is_folder else [member] * (not rest)
            elif name == pattern or fnmatch.fnmatchcase(name, pattern):
                yield from [member] if not rest else member._below(rest) if is_folder else ()


class _Range:
    """A range that is being fetched, in pieces. To drop it ends its requests."""

    def __init__(self, location: Location, start: int, stop: int) -> None:
        self.start, self.stop, self.pieces = start, stop, list[Future[Answer | OSError]]()
        for low in range(start, stop, PIECE_BYTES):
            high = min(stop, low + PIECE_BYTES)
            self.pieces.append(location.client.get(location.path, low, high))

    def __del__(self) -> None:
        for piece in self.pieces:
            piece.cancel()


class Requested:
    """The ranges that one job has asked for ahead. They serve the reads in its `with` blocks."""

    def __init__(self) -> None:
        outer = _REQUESTED.get()
        #: For each file they ascend by their starts.
        self.ranges: dict[Location, list[_Range]] = dict(outer.ranges) if outer else {}
        self.size = 0

    def __enter__(self) -> Requested:
        self._token = _REQUESTED.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _REQUESTED.reset(self._token)


_REQUESTED: ContextVar[Requested | None] = ContextVar("_REQUESTED", default=None)


@contextmanager
def left_to_the_read() -> Iterator[None]:
    """Ignore a fault in requesting ahead, unless the read would take as long again to meet it."""
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, Unreachable):
            raise


class RemoteFile:
    """`Bytes` at a location. The first answer fixes its version, and any other is an error."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.version: Version | None = None

    def read(self, start: int = 0, stop: int | None = None) -> Answer:
        """Return one range, or as much of it as there is."""
        return self.received(self.location.client.get(self.location.path, start, stop))

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """As `Bytes.read_into`. What has not been requested is merged, and fetched at once."""
        known, new = self._ranges(offsets, sizes)
        done, data, last = 0, memoryview(b""), None
        for offset, size in zip(offsets, sizes, strict=True):
            own = size and (_holding(known, offset, size) or _holding(new, offset, size))
            while own and size:
                number, within = divmod(offset - own.start, PIECE_BYTES)
                if own.pieces[number] is not last:
                    data = memoryview(self.received(last := own.pieces[number]).data)
                if not (count := len(piece := data[within : within + size])):  # The file has ended.
                    return done
                out[done : (done := done + count)] = piece
                offset, size = offset + count, size - count
        return done

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """As `Bytes.will_need`, if a `Requested` is there to hold the answers."""
        if (requested := _REQUESTED.get()) is None:
            return 0
        known, new = self._ranges(offsets, sizes)
        requested.ranges[self.location] = sorted(known + new, key=_START)
        requested.size += (size := sum(each.stop - each.start for each in new))
        return size

    def stamp(self) -> Version:
        """Return its version."""
        if self.version is None:
            self.read_into([0], [1], memoryview(bytearray(1)))
        assert self.version is not None
        return self.version

    def received(self, request: Future[Answer | OSError]) -> Answer:
        """Wait for one of its ranges."""
        try:
            answer = self.location.result(request)
        except FileNotFoundError:
            self.accept(None)
            raise
        self.accept(answer.version)
        return answer

    def accept(self, version: Version | None) -> None:
        """Raise unless this is the version that was seen first. `None` is no file."""
        if (first := self.version or version) and (version is None or version[:2] != first[:2]):
            raise changed(repr(str(self.location))) from None
        self.version = first

    def _ranges(
        self, offsets: Sequence[int], sizes: Sequence[int]
    ) -> tuple[list[_Range], list[_Range]]:
        """Return its ranges that have been requested, and new ones for the other stretches."""
        known = own.ranges.get(self.location, []) if (own := _REQUESTED.get()) else []
        stretches = zip(offsets, sizes, strict=True)
        lacking = [each for each in stretches if each[1] and not _holding(known, *each)]
        return known, [_Range(self.location, *each) for each in merged(lacking)]


def _holding(ranges: list[_Range], offset: int, size: int) -> _Range | None:
    place = bisect.bisect(ranges, offset, key=_START) - 1
    return ranges[place] if place >= 0 and offset + size <= ranges[place].stop else None


def merged(stretches: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the ascending ranges in which to fetch stretches, given their offsets and sizes."""
    if len(stretches) <= 1:
        return [(offset, offset + size) for offset, size in stretches]
    offsets, sizes = np.array(stretches, np.int64).T
    # Sorted apart, starts and stops still cover the same bytes.
    starts, stops = np.sort(offsets), np.sort(offsets + sizes)
    gaps = (starts[1:] - stops[:-1]).clip(0)
    order, kept = gaps.argsort(), gaps > _MOST_GAP_BYTES
    kept[order] |= gaps[order].cumsum() > _GAP_SHARE * sizes.sum()
    starts, stops = starts[np.append(True, kept)], stops[np.append(kept, True)]
    return list(zip(starts.tolist(), stops.tolist(), strict=True))
