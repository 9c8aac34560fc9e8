"""Files at URLs: their names without secrets, and their bytes as of one version."""

from __future__ import annotations

import fnmatch
import glob
import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from ndbatch.arrays import ranges
from ndbatch.storage.bytes import UNWANTED, Unreachable, changed

if TYPE_CHECKING:
    from ndbatch.storage.transport import Client

T = TypeVar("T")

#: How often a wait for the network looks whether it is still wanted.
POLL_SECONDS = 0.1
# A longer range is fetched over several connections.
_MOST_RANGE_BYTES = 2**22
# Ranges are merged across gaps up to this size, smallest first, while that adds at most this share.
_MOST_GAP_BYTES, _GAP_SHARE = 2**18, 0.1
_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_HTTP = re.compile(r"(?P<root>[^/]*//[^/?#]*)/?(?P<path>[^?#]*)(?P<query>[^#]*)")
_REMEDIES = {
    FileNotFoundError: "Check the URL.",
    PermissionError: "Check your credentials, and storage_options.",
    Unreachable: "Check the server and the network. Asking again tries anew.",
}


def is_url(value: object) -> bool:
    """Say whether `value` is text that names a protocol."""
    return isinstance(value, str) and _URL.match(value) is not None


def without_secrets(url: str) -> str:
    """Return a URL without its user, its password and its query."""
    url = re.sub(r"://([^/:@]*:(?!\d+(/|$|\?)).*|[^/]*)@", "://", url, flags=re.DOTALL)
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
        """Return where a URL leads. It asks no server."""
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
        except (KeyError, TypeError, ValueError) as error:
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

        return client_of(self.system)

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
            yield from replace(self, steps=self.steps[:first])._below(patterns)

    def result(self, request: Future[T | OSError]) -> T:
        """Wait for one of its requests, and raise if that has failed."""
        try:
            while not wait([request], POLL_SECONDS).done:
                if UNWANTED.get()():
                    raise CancelledError
        finally:
            request.cancel()
        if isinstance(found := request.result(), OSError):
            remedy = _REMEDIES.get(type(found), "Check the URL, and storage_options.")
            raise type(found)(f"Cannot read {str(self)!r}: {found}. {remedy}")
        return found

    def _below(self, patterns: list[str]) -> Iterator[Location]:
        pattern, *rest = patterns
        if pattern == "**":
            yield from self._below(rest or ["*"])
        pattern = unquote(pattern) if self.system.is_http else pattern
        for name, is_folder in self.members().items():
            member = self.at([*self.steps, name])
            if name.startswith(".") and not pattern.startswith("."):
                continue
            if pattern == "**":
                yield from member._below(patterns) if is_folder else ()
            elif name == pattern or fnmatch.fnmatchcase(name, pattern):
                yield from [member] if not rest else member._below(rest) if is_folder else ()


class RemoteFile:
    """`Bytes` at a location. The first answer fixes its version, and any other is an error."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.version: Version | None = None
        self._ahead: tuple[Any, list[tuple[int, Future[Answer | OSError]]]] = None, []

    def read(self, start: int = 0, stop: int | None = None) -> Answer:
        """Return one range, or as much of it as there is."""
        return self.received(self.location.client.get(self.location.path, start, stop))

    def read_into(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> int:
        """As `Bytes.read_into`. Its ranges are merged, and fetched at once."""
        asked, requests = self._ahead
        requests = requests if asked == (offsets, sizes) else self._sent(offsets, sizes)
        try:
            pieces = [memoryview(self.received(request).data) for _, request in requests]
        finally:
            for _, request in requests:
                request.cancel()
        starts, done = [start for start, _ in requests], 0
        firsts = (np.searchsorted(starts, offsets, "right") - 1).tolist()
        for offset, size, place in zip(offsets, sizes, firsts, strict=True):
            while size:
                piece = pieces[place][offset - starts[place] :][:size]
                out[done : (done := done + len(piece))] = piece
                offset, size, place = offset + len(piece), size - len(piece), place + 1
                if size and starts[place : place + 1] != [offset]:  # The file has ended.
                    return done
        return done

    def will_need(self, offsets: Sequence[int], sizes: Sequence[int]) -> int:
        """Start the requests for the next `read_into`, which is to be for these very stretches."""
        self._ahead = (offsets, sizes), self._sent(offsets, sizes)
        return sum(sizes)

    def stamp(self) -> Version:
        """Return its version."""
        return self.version or self.read(0, 1).version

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

    def __del__(self) -> None:
        for _, request in self._ahead[1]:
            request.cancel()

    def _sent(
        self, offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[tuple[int, Future[Answer | OSError]]]:
        get, path = self.location.client.get, self.location.path
        return [(start, get(path, start, stop)) for start, stop in merged(offsets, sizes)]


def merged(offsets: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the ascending ranges in which to fetch these stretches."""
    if len(sizes) == 1 and 0 < sizes[0] <= _MOST_RANGE_BYTES:
        return [(offsets[0], offsets[0] + sizes[0])]
    lengths = np.array(sizes, np.int64)
    starts = np.array(offsets, np.int64)[lengths > 0]
    # Sorted apart, starts and stops still cover the same bytes.
    starts, stops = np.sort(starts), np.sort(starts + lengths[lengths > 0])
    if not len(starts):
        return []
    gaps = (starts[1:] - stops[:-1]).clip(0)
    order, kept = gaps.argsort(), gaps > _MOST_GAP_BYTES
    kept[order] |= gaps[order].cumsum() > _GAP_SHARE * lengths.sum()
    starts, stops = starts[np.append(True, kept)], stops[np.append(kept, True)]
    counts = -((starts - stops) // _MOST_RANGE_BYTES)
    starts = starts.repeat(counts) + ranges(np.zeros_like(counts), counts) * _MOST_RANGE_BYTES
    stops = np.minimum(starts + _MOST_RANGE_BYTES, stops.repeat(counts))
    return list(zip(starts.tolist(), stops.tolist(), strict=True))
