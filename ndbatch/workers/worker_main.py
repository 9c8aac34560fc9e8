"""What runs inside a worker process."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import psutil

from ndbatch.workers import open_files, pickling, shared_memory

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
    files: list[open_files.OpenFile]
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
        mailbox: shared_memory.Address | None,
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
        open_files.reopen(inherited.files if inherited else ())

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


def _run(
    function: Any, task: bytes, mailbox: shared_memory.Address | None
) -> tuple[list[Any], str | None]:
    """Run a task, and return its outcome with any traceback."""
    try:
        if isinstance(function, Exception):
            raise function
        return shared_memory.send(mailbox, _dumped(function(pickle.loads(task)))), None
    except BaseException as error:
        trace = "".join(traceback.format_exception(error))
        return shared_memory.send(mailbox, pickling.dump_error(error)), f'\n"""\n{trace}"""'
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
