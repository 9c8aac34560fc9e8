"""The other files that a dataset's values are in: a virtual dataset's sources, or external storage.

libhdf5 reads what is missing from those as zeros or fill values, without a word.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from ndbatch.descriptors import open_twin
from ndbatch.sources.hdf5 import encodings
from ndbatch.text import printable

# Virtual datasets may have each other for sources. libhdf5 itself would recurse without end.
_MOST_DEPTH = 16


@dataclass
class _File:
    #: As it was when it was last seen whole.
    stat: os.stat_result
    #: The datasets that are drawn on, if it is an HDF5 file.
    keys: set[str] = field(default_factory=set)


class LinkedFiles:
    """What a dataset draws on. `visit` is called with each dataset that is a source of it."""

    def __init__(self, dataset: Any, visit: Callable[[Any], object] = id) -> None:
        #: What cannot be read, in words.
        self.faults: list[str] = []
        self._files: dict[str, _File] = {}
        self._visit = visit
        # The paths beneath each source that has been followed, by its file and its key.
        self._followed: dict[tuple[str, str], set[str]] = {}
        whole = [0] * dataset.ndim, dataset.shape or ()
        boxes = {path: [whole] for path in self._external(dataset)}
        properties = dataset.id.get_create_plist()
        for number, paths in enumerate(self._sources(dataset, ())):
            box = whole
            with suppress(OSError, RuntimeError, ValueError):  # An unlimited selection has none.
                box = properties.get_virtual_vspace(number).get_select_bounds() or whole
            for path in paths:
                boxes.setdefault(path, []).append(box)
        self.paths = list(boxes)
        # For each path, the first and the last place of the dataset that it fills, on every axis.
        ends = [np.array(each, np.uint64) for each in boxes.values()]
        self._firsts = np.array([each[:, 0].min(0) for each in ends]).reshape(
            len(ends), dataset.ndim
        )
        self._lasts = np.array([each[:, 1].max(0) for each in ends]).reshape(
            len(ends), dataset.ndim
        )

    def check(self, dataset: Any, rows: tuple[int, int, int] | None) -> None:
        """Raise if one has been cut short. `rows` are an axis, and a first and last place on it."""
        paths = self.paths
        if rows is not None:
            axis, first, last = rows
            read = (self._firsts[:, axis] <= last) & (self._lasts[:, axis] >= first)
            paths = [paths[place] for place in np.flatnonzero(read).tolist()]
        for path in paths:
            if fault := self._fault(path, dataset):
                raise OSError(f"{path!r}, which holds its values, {fault}. Restore that file.")

    def _fault(self, path: str, dataset: Any) -> str:
        file = self._files[path]
        then, now = file.stat, os.stat(path) if os.path.exists(path) else None
        named = now is not None and os.path.samestat(now, then)
        if file.keys and not named:  # libhdf5 keeps a source open once it has read from it.
            now = open_twin(then) or now
        if now is None:
            return "is gone"
        if now.st_size < then.st_size and not (named and _is_whole(path, file.keys, dataset)):
            return f"has shrunk from {then.st_size} to {now.st_size} bytes"
        file.stat = now
        return ""

    def _external(self, dataset: Any) -> set[str]:
        paths, left = set(), (dataset.size or 0) * dataset.id.get_type().get_size()
        for name, offset, size in dataset.external or ():
            prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
            if os.path.isfile(path := os.path.join(prefix, name)):  # libhdf5 says if it is not.
                paths.add(path)
                stat = self._files.setdefault(path, _File(os.stat(path))).stat
                if left > 0 and stat.st_size < offset + min(size, left):
                    self.faults.append(f"its external file {path!r} is too short")
            left -= size
        return paths

    def _sources(self, dataset: Any, above: tuple[Any, ...]) -> list[set[str]]:
        """Return the paths that each mapping of a virtual dataset draws on."""
        if not dataset.is_virtual:
            return []
        if dataset.id in above or len(above) > _MOST_DEPTH:
            raise ValueError(
                f"The virtual {encodings.name(dataset)} draws on itself, or on more than "
                f"{_MOST_DEPTH} layers of others. Write it again."
            )
        properties, own, found = dataset.id.get_create_plist(), _path_of(dataset.file), []
        count, places = properties.get_virtual_count(), dict[str, list[str]]()
        for number in range(count):
            name, key = (
                properties.get_virtual_filename(number),
                properties.get_virtual_dsetname(number),
            )
            if name not in places:
                places[name] = [own] if name == "." else self._located(dataset, own, name)
            for path in places[name]:
                if (path, key) not in self._followed:
                    self._followed[path, key] = self._follow(dataset, path, key, name != ".", above)
            found.append(set[str]().union(*(self._followed[path, key] for path in places[name])))
        return found

    def _follow(
        self, dataset: Any, path: str, key: str, elsewhere: bool, above: tuple[Any, ...]
    ) -> set[str]:
        try:
            file = _opened(path, dataset) if elsewhere else dataset.file
        except OSError as error:
            self.faults.append(f"its source {path!r} cannot be opened ({printable(error)})")
            return set()
        source = encodings.member(file, key.replace("%b", "0").replace("%%", "%"))
        if not isinstance(source, h5py.Dataset):
            self.faults += [f"its source {path!r} has no {key!r}"] * ("%b" not in key)
            return set()
        self._visit(source)
        paths = self._external(source).union(*self._sources(source, (*above, dataset.id)))
        if source.file != dataset.file:  # Behind an external link, that is yet another file.
            paths.add(holder := path if source.file == file else _path_of(source.file))
            self._files.setdefault(holder, _File(os.stat(holder))).keys.add(source.name)
        return paths

    def _located(self, dataset: Any, own: str, name: str) -> list[str]:
        """Look for a source where libhdf5 does."""
        prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
        folders = [
            *filter(None, [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), prefix])
        ]
        folders += [os.path.dirname(own), ".", os.path.dirname(os.path.realpath(own))]
        relative = os.path.basename(name) if os.path.isabs(name) else name
        places = [name] * os.path.isabs(name) + [os.path.join(f, relative) for f in folders]
        # In a name, %b stands for each number that there is a file for.
        patterns = (
            re.sub("%([%b])", lambda m: m[1].replace("b", "[0-9]*"), glob.escape(p)) for p in places
        )
        found = next(filter(None, map(glob.glob, patterns)), [])
        self.faults += [f"its source file {name!r} is missing"] * (not found and "%b" not in name)
        return list(map(os.path.abspath, found))


def _path_of(file: Any) -> str:
    """Return where an open file is, as far as that can be told after a `chdir`."""
    path = os.path.abspath(file.filename)
    if file.driver == "sec2" and os.path.exists(
        link := f"/proc/self/fd/{file.id.get_vfd_handle()}"
    ):
        return (
            path
            if os.path.exists(path) and os.path.samefile(path, link)
            else os.path.realpath(link)
        )
    return str(path)


def _opened(path: str, dataset: Any) -> Any:
    """Open a source for reading, as the virtual dataset's own file is. Dropping it closes it."""
    own = dataset.file.id
    access = own.get_access_plist() if dataset.file.driver == "sec2" else None
    flags = h5py.h5f.ACC_RDONLY | (own.get_intent() & h5py.h5f.ACC_SWMR_READ)
    return h5py.File(h5py.h5f.open(os.fsencode(path), flags, access))


def _is_whole(path: str, keys: set[str], dataset: Any) -> bool:
    """Say whether a source has shrunk only by what is not needed, as one that is written may."""
    with suppress(OSError):
        file = _opened(path, dataset) if keys else None
        long_enough = file is not None and os.path.getsize(path) >= file.id.get_filesize()
        return long_enough and all(encodings.member(file, key) is not None for key in keys)
    return False
