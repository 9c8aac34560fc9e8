"""The other files that a dataset's values are in: a virtual dataset's sources, or external storage.

libhdf5 reads what is missing from those as zeros or fill values, without a word.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np

from ndbatch.arrays import RowList, Rows, spelled_out
from ndbatch.machine import open_twin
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


class _Beneath(NamedTuple):
    """The files that some values are in, and the first reason why any cannot be read."""

    paths: set[str]
    faults: list[str]

    def joined(self, others: Iterable[_Beneath]) -> _Beneath:
        """Return it together with these."""
        paths, faults = zip(self, *others, strict=True)
        return _Beneath(set[str]().union(*paths), next(filter(None, faults), []))


class _Places(NamedTuple):
    """Blocks of places on one axis, `stride` apart, as HDF5 selects them."""

    start: int
    stride: int
    blocks: int
    length: int

    def has_any(self, places: Rows) -> bool:
        """Say whether any of these is among them. A count or a length may be unlimited."""
        after = places[places >= self.start] - self.start
        block, inside = np.divmod(after, self.stride) if self.blocks > 1 else (0, after)
        return bool(np.any((block < float(self.blocks)) & (inside < float(self.length))))


class LinkedFiles:
    """What a dataset draws on. `visit` is called with each dataset that is a source of it."""

    def __init__(self, dataset: Any, visit: Callable[[Any], object] = id) -> None:
        # What cannot be read, in words, with the places on each axis that it would fill.
        self._lost: list[tuple[str, list[_Places]]] = []
        self._files: dict[str, _File] = {}
        self._visit = visit
        # What is beneath each source that has been followed, by its file and its key.
        self._followed: dict[tuple[str, str], _Beneath] = {}
        whole = [0] * dataset.ndim, dataset.shape or ()
        external, sound = self._external(dataset)
        boxes = {path: [whole] for path in external.paths}
        everywhere = [_Places(0, 1, length, 1) for length in dataset.shape or ()]
        if external.faults and everywhere:
            first = sound * len(dataset) // (dataset.size * dataset.id.get_type().get_size())
            rest = _Places(first, 1, len(dataset) - first, 1)
            self._lost.append((external.faults[0], [rest, *everywhere[1:]]))
        properties = dataset.id.get_create_plist()
        for number, (paths, faults) in enumerate(self._sources(dataset, ())):
            box = whole
            with suppress(OSError, RuntimeError, ValueError):  # An unlimited selection has none.
                box = properties.get_virtual_vspace(number).get_select_bounds() or whole
            for path in paths:
                boxes.setdefault(path, []).append(box)
            if faults:
                places = [_Places(a, 1, b + 1 - a, 1) for a, b in zip(*box, strict=True)]
                with suppress(OSError, RuntimeError, ValueError):  # Or it is of no regular form.
                    pattern = properties.get_virtual_vspace(number).get_regular_hyperslab()
                    places = list(map(_Places, *pattern))
                self._lost.append((faults[0], places))
        self.paths = list(boxes)
        # For each path, the first and the last place of the dataset that it fills, on every axis.
        ends = [np.array(each, np.uint64) for each in boxes.values()]
        self._firsts = np.array([each[:, 0].min(0) for each in ends]).reshape(
            len(ends), dataset.ndim
        )
        self._lasts = np.array([each[:, 1].max(0) for each in ends]).reshape(
            len(ends), dataset.ndim
        )

    @property
    def first_fault(self) -> str:
        """Why some of the dataset cannot be read, if that is so."""
        return self._lost[0][0] if self._lost else ""

    def check(self, dataset: Any, rows: tuple[int, RowList] | None) -> None:
        """Raise if one is missing or cut short. `rows` are an axis, and ascending places on it."""
        paths = self.paths
        if rows is not None and not len(rows[1]):
            return
        for fault, places in self._lost:
            if rows is None or places[rows[0]].has_any(spelled_out(rows[1])):
                raise OSError(f"{fault}. Restore that file, or leave its rows out with rows=.")
        if rows is not None:
            axis, first, last = rows[0], int(rows[1][0]), int(rows[1][-1])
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

    def _external(self, dataset: Any) -> tuple[_Beneath, int]:
        """Return the files of external storage, and the bytes before the first that they lack."""
        found, done = _Beneath(set(), []), 0
        sound = total = (dataset.size or 0) * dataset.id.get_type().get_size()
        for name, offset, size in dataset.external or ():
            prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
            if os.path.isfile(path := os.path.join(prefix, name)):  # libhdf5 says if it is not.
                found.paths.add(path)
                held = self._files.setdefault(path, _File(os.stat(path))).stat.st_size - offset
                if done < total and held < min(size, total - done):
                    found.faults.append(f"its external file {path!r} is too short")
                    sound = min(sound, done + max(0, held))
            done += size
        return found, sound

    def _sources(self, dataset: Any, above: tuple[Any, ...]) -> list[_Beneath]:
        """Return what each mapping of a virtual dataset draws on."""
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
            missing = [f"its source file {name!r} is missing"] * (
                not places[name] and "%b" not in name
            )
            followed = (self._followed[path, key] for path in places[name])
            found.append(_Beneath(set(), missing).joined(followed))
        return found

    def _follow(
        self, dataset: Any, path: str, key: str, elsewhere: bool, above: tuple[Any, ...]
    ) -> _Beneath:
        try:
            file = _opened(path, dataset) if elsewhere else dataset.file
        except OSError as error:
            return _Beneath(set(), [f"its source {path!r} cannot be opened ({printable(error)})"])
        source = encodings.member(file, key.replace("%b", "0").replace("%%", "%"))
        if not isinstance(source, h5py.Dataset):
            return _Beneath(set(), [f"its source {path!r} has no {key!r}"] * ("%b" not in key))
        self._visit(source)
        found = self._external(source)[0].joined(self._sources(source, (*above, dataset.id)))
        if source.file != dataset.file:  # Behind an external link, that is yet another file.
            found.paths.add(holder := path if source.file == file else _path_of(source.file))
            self._files.setdefault(holder, _File(os.stat(holder))).keys.add(source.name)
        return found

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
