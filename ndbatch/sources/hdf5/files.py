"""The datasets that `open_hdf5` names: finding them, and opening them for an iterator."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import h5py

from ndbatch.sources.hdf5 import encodings
from ndbatch.sources.hdf5.handle import Handle, absolute, changed, reopening
from ndbatch.sources.hdf5.netcdf import RENAMED
from ndbatch.sources.hdf5.open import open_item
from ndbatch.sources.protocol import Source
from ndbatch.storage.bytes import stamp
from ndbatch.text import printable

#: An iterator holds this many of an input's files open, and opens the others for each read.
HELD_FILES = 16


class SeenFile(NamedTuple):
    """A file as `open_hdf5` saw it."""

    path: str
    stamp: tuple[int, int]

    def check(self, key: object) -> None:
        """Raise if it has changed since."""
        if not os.path.exists(self.path) or stamp(os.stat(self.path)) != self.stamp:
            raise changed(f"{key!r} of {self.path!r}")


def seen_files(given: Any) -> tuple[SeenFile, ...]:
    """Return the files that a path, a list of paths or a glob names."""
    paths = _paths(given)
    for path in paths:
        if not os.path.isfile(path):
            open_file(path).close()  # For its error.
    return tuple(SeenFile(path, stamp(os.stat(path))) for path in paths)


def items_in(files: Sequence[SeenFile], key: str | tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each dataset or group that `key` names in each file, after its name in errors."""
    for seen in files:
        seen.check(key)
        with open_file(seen.path) as file:
            for name in _keys(file, key):
                yield f"{seen.path!r} ({name!r})", find(file, name)


@contextmanager
def sources_in(
    title: str, files: Sequence[SeenFile], key: str | tuple[str, ...], layout: str, held: int
) -> Iterator[list[Source]]:
    """Lend a source for each of those items. Closing or dropping them closes the `held` files."""
    sources: list[Source] = []
    with ExitStack() as on_error:
        for place, seen in enumerate(files):
            seen.check(key)
            file = open_file(seen.path)
            with ExitStack() as now:
                hold: Callable[[Any], Handle] = partial(Handle, opened_by_us=file)
                if place < held:
                    on_error.callback(file.close)
                else:
                    hold = now.enter_context(reopening(file))
                sources += [
                    open_item(title, find(file, name), layout, hold) for name in _keys(file, key)
                ]
        yield sources
        on_error.pop_all()


def open_file(path: str) -> Any:
    """Open an HDF5 file for reading, or raise a one-line error that names it."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        reason = (
            os.strerror(error.errno) if error.errno else printable(" ".join(str(error).split()))
        )
        with suppress(OSError):
            if os.path.isfile(path) and not error.errno and not h5py.is_hdf5(path):
                reason = "It is not an HDF5 file"
        if isinstance(error, BlockingIOError):
            reason = "Another process has it open for writing"
        if "locking flag" in reason:
            reason = "This process has it open with other locking. Close it, or pass its dataset"
        raise type(error)(f"Cannot open {path!r}. {reason}.") from None


def find(file: Any, key: str) -> Any:
    """Return `file[key]`, or raise an error that lists the keys that exist."""
    group = file
    for step in filter(None, key.split("/")):
        item = encodings.member(group, step) if isinstance(group, h5py.Group) else None
        if item is None and isinstance(encodings.link(group, step), h5py.ExternalLink):
            raise KeyError(f"{step!r} in {file.filename!r}{encodings.dead_link(group, step)}.")
        if item is None:
            group = group if isinstance(group, h5py.Group) else group.parent
            raise KeyError(
                f"{file.filename!r} has no {key!r}. The keys in {group.name!r} are "
                f"{encodings.members(group)}."
            )
        group = item
    return group


def _keys(file: Any, key: str | tuple[str, ...]) -> list[str]:
    if not isinstance(key, str):
        return [name for each in key for name in _keys(file, each)]
    if glob.escape(key) == key or encodings.member(file, key) is not None:
        return [key]
    found = [""]
    for pattern in filter(None, key.split("/")):
        found = [f"{path}/{name}" for path in found for name in _matches(file, path, pattern)]
    if not found:
        start = re.split(r"[^/]*[*?[]", key)[0]
        raise KeyError(
            f"{file.filename!r} has no key that matches {key!r}. The keys in {start or '/'!r} are "
            f"{encodings.members(find(file, start))}."
        )
    return sorted(found, key=encodings.natural)


def _matches(file: Any, path: str, pattern: str) -> list[str]:
    if not isinstance(group := encodings.member(file, path or "/"), h5py.Group):
        if group is None:
            find(file, path)  # A link that leads nowhere may stand for an episode.
        return []
    if (named := encodings.link(group, pattern) is not None) or glob.escape(pattern) == pattern:
        return [pattern] * named
    # A variable that netCDF has renamed is reached through the name that it gives way to.
    names = (name for name in group if isinstance(name, str) and not name.startswith(RENAMED))
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _paths(given: Any) -> list[str]:
    if isinstance(given, str | bytes | os.PathLike):
        pattern = os.path.expanduser(os.fsdecode(given))
        if os.path.exists(pattern) or glob.escape(pattern) == pattern:
            paths = [pattern]
        else:
            paths = sorted(glob.glob(pattern, recursive=True), key=encodings.natural)
    elif isinstance(given, Iterable) and not isinstance(given, h5py.HLObject | set | frozenset):
        paths = [os.path.expanduser(os.fsdecode(path)) for path in given]
    else:
        raise TypeError(f"open_hdf5() got {given!r}. Pass a path, a list of paths or a glob.")
    if not paths:
        raise FileNotFoundError(f"open_hdf5() found no file in {given!r}. Check the path or glob.")
    return list(map(absolute, paths))
