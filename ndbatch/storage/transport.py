"""Requests to a server, through fsspec: many at once, each tried until it has a whole answer.

A library's own errors quote URLs and options, which may hold secrets. So a request that fails
gives an `OSError` in words of ours, with nothing chained to it.
"""

from __future__ import annotations

import asyncio
import os
import random
import re
import selectors
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from ndbatch.storage.bytes import Unreachable
from ndbatch.storage.remote import NO_RANGES, PIECE_BYTES, Answer, System, Version

T = TypeVar("T")

#: The pause doubles after each try, so they add up to 13 seconds.
TRIES, FIRST_PAUSE = 9, 0.05
#: A connection that is silent for this long has failed.
STALL_SECONDS = 10.0
_IN_FLIGHT, _CLOSING_SECONDS = 64, 1.0
# What other file systems call the part of a file's `info` that changes with its bytes.
_TAGS = ("etag", "ETag", "generation", "blob_id", "mtime", "last_modified", "modify", "created")
# Both are by process, since a fork has none of its parent's threads.
_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}
_CLIENTS = weakref.WeakValueDictionary[tuple[int, Any, str], "Client"]()
# What a fork has dropped of its parent's. Their finalizers would close sockets that are shared.
_INHERITED: list[Any] = []
# The global generator is the user's, and its numbers must not depend on the network.
_JITTER = random.SystemRandom()


class _BadAnswer(Exception):
    """An answer that cannot be used: an HTTP `status`, or else a fault that may pass."""

    def __init__(self, words: str = "", status: int | None = None) -> None:
        self.words, self.status = words, status


def client_of(system: System) -> Client:
    """Return this process's client for a file system."""
    if (client := _CLIENTS.get(key := (os.getpid(), system.kind, system.token))) is None:
        kind = _Http if system.is_http else _S3 if "s3" in system.protocols else Client
        client = _CLIENTS.setdefault(key, kind(system))
    return client


def close_clients() -> None:
    """End all requests and connections, at exit."""
    for client in list(_CLIENTS.values()):
        client.close()


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _LOOPS:
        # A fork would share an epoll with its parent, and take the parent's sockets out of it.
        selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)
        loop = asyncio.SelectorEventLoop(selector())
        if _LOOPS.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="ndbatch-network", daemon=True).start()
        else:
            loop.close()
    return _LOOPS[os.getpid()]


class Client:
    """Any file system of fsspec's. It cannot say which version it has read, so that is asked."""

    def __init__(self, system: System, **options: Any) -> None:
        options = {**system.options, **options, "skip_instance_cache": True}
        self._files = system.kind(*system.arguments, **options)
        self._loop, self._slots = _loop(), asyncio.Semaphore(_IN_FLIGHT)
        # The requests that have been answered, and the fault of the last that was given up.
        self._answered, self._given_up = 0, Unreachable()
        # The loop itself holds a task only weakly.
        self._tasks: set[asyncio.Task[Any]] = set()
        self.close = partial(_close, self._files, self._tasks, self._loop, os.getpid())
        weakref.finalize(self, self.close).atexit = False

    def get(self, path: str, start: int, stop: int | None) -> Future[Answer | OSError]:
        """Start to fetch a range, or as much of it as the file has."""
        return self._started(partial(self._get, path, start, stop))

    def listing(self, path: str) -> Future[list[dict[str, Any]] | OSError]:
        """Start to list a folder."""
        self._files.invalidate_cache()
        return self._started(partial(self._listing, path))

    def _started(self, attempt: Callable[[], Awaitable[T]]) -> Future[T | OSError]:
        # The request, and its connection, would keep all that the caller's context holds.
        return Context().run(asyncio.run_coroutine_threadsafe, self._tried(attempt), self._loop)

    async def _listing(self, path: str) -> Any:
        if getattr(self._files, "asynchronous", False):
            return await self._files._ls(path, detail=True)
        return await asyncio.to_thread(self._files.ls, path, detail=True)

    async def _tried(self, attempt: Callable[[], Awaitable[T]]) -> T | OSError:
        earlier, task = self._given_up, asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        async with self._slots:
            if self._given_up is not earlier:  # Or each that is queued would wait as long again.
                return self._given_up
            answered = self._answered
            for number in range(TRIES):
                try:
                    found = await attempt()
                except Exception as error:
                    fault = _judged(error)
                else:
                    self._answered += 1
                    return found
                if not isinstance(fault, Unreachable):
                    return fault
                if number + 1 < TRIES and fault.args != (NO_RANGES,):
                    await asyncio.sleep(FIRST_PAUSE * 2**number * _JITTER.uniform(0.8, 1.2))
            if fault.args == (NO_RANGES,):
                return OSError(NO_RANGES)
            fault = Unreachable(f"{fault} (tried {TRIES} times)")
            self._given_up = fault if answered == self._answered else self._given_up
            return fault

    async def _get(self, path: str, start: int, stop: int | None) -> Answer:
        def version() -> Version:
            self._files.invalidate_cache(path)
            if (info := self._files.info(path))["type"] == "directory":
                raise FileNotFoundError
            return Version(info["size"], next((str(info[n]) for n in _TAGS if n in info), ""), 0)

        def get() -> Answer:
            before = version()
            end = before.size if stop is None else min(stop, before.size)
            data = self._files.cat_file(path, start, end) if start < end else b""
            if len(data) != max(0, end - start) or version() != before:
                raise _BadAnswer("it changed while it was read, or its answer was cut short")
            return Answer(data, before, time.time())

        return await asyncio.to_thread(get)


def _close(
    files: Any, tasks: set[asyncio.Task[Any]], loop: asyncio.AbstractEventLoop, pid: int
) -> None:
    """End a file system's requests and connections. Its own finalizer would wait for that."""

    async def close() -> None:
        for task in tasks:  # Only an exit leaves any.
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for session in (getattr(files, name, None) for name in ("_session", "_s3")):
            if session is not None:
                await session.close()

    if pid != os.getpid():
        _INHERITED.append(files)
        return
    closing = Context().run(asyncio.run_coroutine_threadsafe, close(), loop)
    if not threading.main_thread().is_alive():  # At exit, aiohttp complains of what is still open.
        wait([closing], _CLOSING_SECONDS)


class _Http(Client):
    def __init__(self, system: System) -> None:
        import aiohttp

        super().__init__(system, loop=_loop(), asynchronous=True)
        self._options = dict(self._files.kwargs)
        if "timeout" not in self._files.client_kwargs:
            stall = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            self._files.kwargs.setdefault("timeout", self._options.setdefault("timeout", stall))

    async def _get(self, path: str, start: int, stop: int | None) -> Answer:
        headers = {**(self._options.get("headers") or {}), "Accept-Encoding": "identity"}
        options = {**self._options, "headers": headers | _range(start, stop)}
        session = await self._files.set_session()
        async with session.get(self._files.encode_url(path), **options) as answer:
            return await _whole(answer.status, answer.headers, answer.content.read, start, stop)


class _S3(Client):
    def __init__(self, system: System) -> None:
        ours = {"max_pool_connections": _IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        ours |= {"connect_timeout": STALL_SECONDS, "read_timeout": STALL_SECONDS}
        given = system.options.get("config_kwargs") or {}
        super().__init__(system, loop=_loop(), asynchronous=True, config_kwargs=ours | given)
        self._files.retries = 1

    async def _get(self, path: str, start: int, stop: int | None) -> Answer:
        bucket, key, version = self._files.split_path(path)
        if not key:
            raise FileNotFoundError
        options = {**self._files.req_kw, **_range(start, stop)}
        options |= {"VersionId": version} if version else {}
        try:  # `cat_file` does not tell which range, or which version, it has got.
            answer = await self._files._call_s3("get_object", Bucket=bucket, Key=key, **options)
        except OSError as error:
            if _status(error) == 416:
                return _NOTHING
            raise
        try:
            about, read = answer["ResponseMetadata"], answer["Body"].read
            return await _whole(about["HTTPStatusCode"], about["HTTPHeaders"], read, start, stop)
        finally:
            answer["Body"].close()


# The answer for a range beyond the end: the file is empty, or is no longer the one that was seen.
_NOTHING = Answer(b"", Version(0, "empty", 0), 0)


def _range(start: int, stop: int | None) -> dict[str, str]:
    if not start and stop is None:
        return {}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}


async def _whole(
    status: int,
    headers: Mapping[str, str],
    read: Callable[[int], Awaitable[bytes]],
    start: int,
    stop: int | None,
) -> Answer:
    """Return an answer once it is known to hold just the range that was asked for."""
    if status == 416:
        return _NOTHING
    if status not in (200, 206):
        raise _BadAnswer(status=status)
    size = None
    if status == 206:
        given = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("content-range", ""))
        if not given or int(given[1]) != start:
            raise _BadAnswer("its server answered with another range")
        size = int(given[2])
    elif start:
        raise _BadAnswer(NO_RANGES)
    elif headers.get("content-encoding", "identity") == "identity" and "content-length" in headers:
        size = int(headers["content-length"])
    wanted, done = min(n for n in (stop, size, 2**62) if n is not None) - start, 0
    # To grow many answers side by side would leave gaps in the heap. A stated size may be false.
    data = bytearray(min(wanted, PIECE_BYTES) if size else 0)
    while done < wanted and (piece := await read(min(wanted - done, 2**20))):
        data[done : (done := done + len(piece))] = piece
    del data[done:]
    if size is None and len(data) == wanted:
        raise _BadAnswer(NO_RANGES)
    if size is not None and len(data) != wanted:
        raise _BadAnswer("its answer was cut short")
    written = headers.get("last-modified", "")
    version = Version(size or len(data), headers.get("etag") or written, _seconds(written))
    return Answer(data, version, _seconds(headers.get("date", "")) or time.time())


def _seconds(date: str) -> float:
    with suppress(OverflowError, ValueError):
        return parsedate_to_datetime(date).timestamp()
    return 0


def _status(error: Exception) -> int | None:
    """Return the HTTP status behind an error of ours, of aiohttp's or of s3fs's."""
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    return getattr(error, "status", None)


def _judged(error: Exception) -> OSError:
    """Return the fault in our words. It is `Unreachable` if another try may succeed."""
    status, name = _status(error), type(error).__name__
    words = f"its server answered {status}" if status else getattr(error, "words", name)
    if status == 404 or (not status and isinstance(error, FileNotFoundError)):
        return FileNotFoundError("it was not found")
    if status in (401, 403) or isinstance(error, PermissionError) or "Credentials" in name:
        return PermissionError(f"access was refused ({words})")
    if status:
        return (Unreachable if status in (408, 429) or status >= 500 else OSError)(words)
    if isinstance(error, ImportError | LookupError | NotImplementedError | TypeError | ValueError):
        option = re.search(r"unexpected keyword argument '\w+'", str(error))
        return OSError(f"its client refused the request ({option[0] if option else name})")
    if "Certificate" in name or name == "SSLError":
        return OSError(f"its secure connection failed ({name})")
    if isinstance(error, OSError) and (error.errno or 0) > 0 and "SSL" not in name:
        words = os.strerror(error.errno or 0)
    return Unreachable(words)
