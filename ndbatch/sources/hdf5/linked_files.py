"""The other files that a dataset's values are in: a virtual dataset's sources, or external storage.

libhdf5 reads what is missing from those as zeros or fill values, without a word.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from ndbatch.sources.hdf5 import encodings
from ndbatch.text import printable

# Virtual datasets may have each other for sources. libhdf5 itself would recurse without end.
_MOST_DEPTH = 16


@dataclass
class LinkedFiles:
    """What a dataset draws on."""

    paths: list[str] = field(default_factory=list)
    #: Each one's size when it was last seen whole.
    sizes: list[int] = field(default_factory=list)
    #: For each, the first and the last place of the dataset that it fills, on every axis.
    boxes: Any = field(default_factory=list)
    #: What cannot be read, in words.
    faults: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: Any, visit: Callable[[Any], object] = id) -> LinkedFiles:
        """Find them. `visit` is called with each dataset that a virtual one draws on."""
        found = cls()
        if dataset.shape:
            found._follow(dataset, None, visit, ())
        found.boxes = np.array(found.boxes, np.uint64).reshape(len(found.paths), 2, dataset.ndim)
        return found

    def check(self, dataset: Any, rows: tuple[int, int, int] | None) -> None:
        """Raise if one has been cut short. `rows` are an axis, and a first and last place on it."""
        places: Any = range(len(self.paths))
        if rows is not None:
            low, high = self.boxes[:, :, rows[0]].T
            places = np.flatnonzero((low <= rows[2]) & (high >= rows[1])).tolist()
        for place in places:
            path, then = self.paths[place], self.sizes[place]
            size = os.path.getsize(path) if os.path.exists(path) else None
            if size is None or (
                size < then and not (dataset.is_virtual and _is_whole(path, dataset))
            ):
                fault = "is gone" if size is None else f"has shrunk from {then} to {size} bytes"
                raise OSError(f"{path!r}, which holds its values, {fault}. Restore that file.")
            self.sizes[place] = size

    def _add(self, path: str, box: Any) -> None:
        self.paths.append(path)
        self.sizes.append(os.path.getsize(path))
        self.boxes.append(box)

    def _follow(
        self, dataset: Any, box: Any, visit: Callable[[Any], object], above: tuple[Any, ...]
    ) -> None:
        whole = box or [[0] * dataset.ndim, dataset.shape]
        left = dataset.size * dataset.id.get_type().get_size() if dataset.external else 0
        for name, offset, size in dataset.external or ():
            prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
            if os.path.isfile(raw := os.path.join(prefix, name)):  # libhdf5 says if it is not.
                self._add(raw, whole)
                if left > 0 and self.sizes[-1] < offset + min(size, left):
                    self.faults.append(f"its external file {raw!r} is too short")
            left -= size
        if not dataset.is_virtual:
            return
        if dataset.id in above or len(above) > _MOST_DEPTH:
            raise ValueError(
                f"The virtual {encodings.name(dataset)} draws on itself, or on more than "
                f"{_MOST_DEPTH} layers of others. Write it again."
            )
        for space, name, key in _sources(dataset):
            own = whole
            with suppress(OSError, RuntimeError, ValueError):  # An unlimited selection has none.
                own = box or space.get_select_bounds() or whole
            for path in self._paths(dataset, name):
                try:
                    with _opened(path, dataset) as file:
                        source = encodings.member(file, key.replace("%b", "0").replace("%%", "%"))
                        if path is not None:
                            self._add(path, own)
                        if isinstance(source, h5py.Dataset):
                            if source.file != file:  # It is behind an external link.
                                self._add(os.path.abspath(source.file.filename), own)
                            visit(source)
                            self._follow(source, own, visit, (*above, dataset.id))
                        elif "%b" not in key:
                            self.faults.append(f"its source {path or name!r} has no {key!r}")
                except OSError as error:
                    self.faults.append(f"its source {path!r} cannot be opened ({printable(error)})")

    def _paths(self, dataset: Any, name: str) -> list[str | None]:
        """Look for a source where libhdf5 does. `None` is the dataset's own file."""
        if name == ".":
            return [None]
        own = os.path.abspath(dataset.file.filename)
        prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
        folders = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), prefix]
        folders = [
            *filter(None, folders),
            os.path.dirname(own),
            ".",
            os.path.dirname(os.path.realpath(own)),
        ]
        relative = os.path.basename(name) if os.path.isabs(name) else name
        places = [name] * os.path.isabs(name) + [os.path.join(f, relative) for f in folders]
        # In a name, %b stands for each number that there is a file for.
        patterns = [
            re.sub("%[%b]", lambda m: "%" if m[0] == "%%" else "[0-9]*", glob.escape(p))
            for p in places
        ]
        found = next(filter(None, map(glob.glob, patterns)), [])
        if not found and "%b" not in name:
            self.faults.append(f"its source file {name!r} is missing")
        return list(map(os.path.abspath, found))


def _sources(dataset: Any) -> Iterator[tuple[Any, str, str]]:
    properties = dataset.id.get_create_plist()
    for n in range(properties.get_virtual_count()):
        yield (
            properties.get_virtual_vspace(n),
            properties.get_virtual_filename(n),
            properties.get_virtual_dsetname(n),
        )


@contextmanager
def _opened(path: str | None, dataset: Any) -> Iterator[Any]:
    """Open a source for reading, with the locking of the virtual dataset's own file."""
    if path is None:
        yield dataset.file
        return
    own = dataset.file.id
    access = own.get_access_plist() if dataset.file.driver == "sec2" else None
    flags = h5py.h5f.ACC_RDONLY | (own.get_intent() & h5py.h5f.ACC_SWMR_READ)
    yield h5py.File(h5py.h5f.open(os.fsencode(path), flags, access))  # Dropping it closes it.


def _is_whole(path: str, dataset: Any) -> bool:
    """Say whether a source is as long as libhdf5 believes. One that is written may shrink."""
    with suppress(OSError), _opened(path, dataset) as file:
        return bool(os.path.getsize(path) >= file.id.get_filesize())
    return False
