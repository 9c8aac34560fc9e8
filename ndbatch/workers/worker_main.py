"""What runs inside a worker process, with the files that it needs."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil

from ndbatch.machine import open_descriptors
from ndbatch.workers import pickling

# --------------------------------------------------------------------------------------------------
# Giving a forked worker file positions of its own.
#
# A child shares each open file's position with its parent and its siblings. A library that seeks
# and then reads, as netCDF 3's and zipfile do, would get the bytes that another process had sought.


class OpenFile(NamedTuple):
    """A descriptor of the parent's, and how it is to be opened again."""

    descriptor: int
    flags: int
    position: int


def unshared_files(locked: Iterable[int], held: Iterable[os.stat_result]) -> list[OpenFile]:
    """In the parent: list the files that are open for reading, and those that the dataset holds.

    Any other that is open for writing stays shared, or the workers would write over a log. The
    `locked` ones are opened only for reading, so that their locks stay the parent's alone.
    """
    import fcntl  # Windows has none, and never forks.

    files, locked = [], set(locked)
    identities = {(each.st_dev, each.st_ino) for each in held}
    for descriptor in open_descriptors():
        with suppress(OSError):
            now, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            flags = os.O_RDONLY if descriptor in locked else flags
            mode = flags & os.O_ACCMODE
            own = mode == os.O_RDWR and (now.st_dev, now.st_ino) in identities and descriptor > 2
            if stat.S_ISREG(now.st_mode) and (mode == os.O_RDONLY or own):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                files.append(OpenFile(descriptor, mode | flags & os.O_APPEND, position))
    return files


def reopen(files: Iterable[OpenFile]) -> None:
    """In the child: put a file description of its own behind each of these descriptors."""
    for descriptor, flags, position in files:
        with suppress(OSError):  # The child may have closed it.
            own = os.open(f"/proc/self/fd/{descriptor}", flags)
            try:
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)


# --------------------------------------------------------------------------------------------------
# Files in memory that carry a worker's results, several times as fast as its connection does.
#
# A mailbox has no name, so nothing is left of it when its owner ends.


class Address(NamedTuple):
    """A descriptor in the process `owner`, for the file `identity`."""

    owner: int
    descriptor: int
    identity: tuple[int, int]


class Mailbox:
    """The parent's end. Its `address` is `None` if this system has no such files."""

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self.address: Address | None = None
        with suppress(AttributeError, OSError):
            self._file = FileIO(os.memfd_create("ndbatch"))
            self.address = Address(os.getpid(), self._file.fileno(), _identity(self._file.fileno()))

    def close(self) -> None:
        """Close the file."""
        if self._file is not None:
            self._file.close()

    def receive(self, sent: list[Any]) -> list[Any]:
        """Return the frames for what `send` returned."""
        if self._file is None or not isinstance(sent[0], int):
            return sent
        frames = [np.empty(size, np.uint8) for size in sent]
        self._file.seek(0)
        for frame in frames:
            room = frame.data
            while room:  # One read takes 2 GB at most.
                if not (count := self._file.readinto(room)):
                    raise EOFError("A batch was cut short on its way from a worker.")
                room = room[count:]
        return frames


def send(mailbox: Address | None, frames: list[memoryview]) -> list[Any]:
    """Write the frames to the mailbox and return their sizes, or failing that return the frames."""
    if mailbox is not None:
        # A sandbox may forbid this.
        with (
            suppress(OSError),
            open(f"/proc/{mailbox.owner}/fd/{mailbox.descriptor}", "r+b") as file,
        ):
            if _identity(file.fileno()) == mailbox.identity:  # The number may have been used again.
                file.writelines(frames)
                file.flush()
                return [frame.nbytes for frame in frames]
    return list(map(bytearray, frames))


def _identity(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_dev, stat.st_ino


# --------------------------------------------------------------------------------------------------
# What runs inside a worker process.

_WATCH_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


class Job(Protocol):
    """What a worker runs."""

    def files(self) -> Iterable[os.stat_result]:
        """In the parent: return the open files that it reads, if any may be open for writing."""

    def start(self, number: int) -> None:
        """In the worker: get ready."""

    def __call__(self, task: Any) -> Any: ...


class Inherited(NamedTuple):
    """What a forked worker has from its parent."""

    job: Job
    #: The files whose positions and locks must stay the parent's alone.
    files: list[OpenFile]
    #: The parent's ends of connections.
    connections: Iterable[Any]


@dataclass(frozen=True)
class Start:
    """What a worker starts with. Calling it runs the worker."""

    parent: int
    #: Whether the thread that starts the worker lasts as long as the parent.
    lasting: bool
    torch_dtype: str | None

    def __call__(
        self,
        inherited: Inherited | None,
        number: int,
        connection: Any,
        mailbox: Address | None,
    ) -> None:
        self._detach(inherited)
        with suppress(EOFError, OSError):  # The parent has hung up.
            function = self._adopted(
                connection.recv_bytes() or (inherited and inherited.job), number
            )
            connection.send(None)
            while True:
                connection.send(_run(function, connection.recv_bytes(), mailbox))
        os._exit(0)

    def _detach(self, inherited: Inherited | None) -> None:
        """Leave to the parent what is the parent's, and see to it that this ends when that does."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Its handler might save a checkpoint.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if self.lasting and sys.platform == "linux":  # This needs no GIL, but watches a thread.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=_watch, args=(self.parent, os.getppid()), daemon=True).start()
        for connection in list(inherited.connections) if inherited else ():
            connection.close()
        reopen(inherited.files if inherited else ())

    def _adopted(self, job: Any, number: int) -> Any:
        """Return the function to run, or what went wrong in loading or starting it."""
        try:
            function = pickling.adopt(job)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # Its OpenMP threads do not survive a fork.
                torch.set_default_dtype(getattr(torch, self.torch_dtype or "float32"))
            gc.freeze()  # A collection would copy every inherited page that holds an object.
            function.start(number)
        except Exception as error:
            return error
        return function


def _run(function: Any, task: bytes, mailbox: Address | None) -> tuple[list[Any], str | None]:
    """Run a task, and return its outcome with any traceback."""
    try:
        if isinstance(function, Exception):
            raise function
        return send(mailbox, _dumped(function(pickle.loads(task)))), None
    except BaseException as error:
        trace = "".join(traceback.format_exception(error))
        return send(mailbox, pickling.dump_error(error)), f'\n"""\n{trace}"""'
    finally:
        with suppress(Exception):
            sys.stdout.flush()  # A worker is ended by SIGKILL.


def _watch(parent: int, first_ppid: int) -> None:
    """End this process after its parent. On Windows `getppid` never changes, so psutil is asked."""
    watched = None
    while os.getppid() == first_ppid:
        try:
            watched = watched or psutil.Process(parent)
            if not watched.is_running() or watched.status() == psutil.STATUS_ZOMBIE:
                break
        except (psutil.Error, OSError):  # A sandbox may hide a process that is alive.
            if not psutil.pid_exists(parent):
                break
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _dumped(batch: object) -> list[memoryview]:
    try:
        return pickling.dump_result(batch)
    except Exception as error:
        raise TypeError(
            f"A batch cannot be sent back from its worker process ({error}). Make it of arrays "
            "and plain values, or use thread_pool=True."
        ) from error
