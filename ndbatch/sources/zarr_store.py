"""A zarr store by name: in a folder, or at a URL, where zarr reads it through our requests."""

from __future__ import annotations

import glob
import importlib
import itertools
import os
import posixpath
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ndbatch.arrays import Array, native
from ndbatch.sources import zarr_groups
from ndbatch.sources.array_like import open_array_like
from ndbatch.sources.matrix import check_form
from ndbatch.sources.named import Container, Entry, listed, natural, no_rows
from ndbatch.sources.outline import Outline, Stamps, layout_for, row_axis
from ndbatch.sources.protocol import Source
from ndbatch.sources.zarr_files import is_zarr_array
from ndbatch.sources.zarr_remote import MARKS, RemoteFolder
from ndbatch.storage.bytes import changed
from ndbatch.text import printable

_INPUTS = ("csr_matrix", "csc_matrix", "categorical", "nullable-")


class ZarrStore(Container):
    """An array, or a group of them. An array's own name is empty."""

    format = "zarr"

    def __init__(self, folder: str | RemoteFolder) -> None:
        self._folder, self.remote = folder, isinstance(folder, RemoteFolder)
        self.path = folder if isinstance(folder, str) else str(folder.location)
        self.identity = folder if isinstance(folder, str) else folder.location
        self.concurrent = self.remote
        # What each input was like when it was first seen.
        self._forms: dict[str, str] = {}
        try:
            importlib.import_module("zarr")
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                f"{self.path!r} is a zarr store, and zarr is missing. Run `pip install zarr`.",
                name="zarr",
            ) from None

    def matches(self, key: str) -> list[str]:
        if glob.escape(key) == key or self._marked([key]):
            return [key]
        names = [""]
        for pattern in filter(None, key.split("/")):
            if glob.escape(pattern) == pattern:
                names = self._marked([posixpath.join(name, pattern) for name in names])
            else:
                names = [member for name in names for member in self._members(name, pattern)]
        if not names:
            raise self._lacks(key)
        return sorted(names, key=natural)

    def entries(self, key: str) -> list[Entry]:
        steps = tuple(filter(None, key.split("/")))
        if steps and self._found(key) is None and self._marked([key]):
            return [Entry(steps, object(), 0)]  # Its refusal comes when it is opened.
        item = self._item(key)
        if not (is_zarr_array(item) or _kind(item).startswith(_INPUTS)):
            return [e for name in self._members(key) for e in self.entries(name)]
        first = item if is_zarr_array(item) else next(_arrays(item))[1]
        shape = first.shape if is_zarr_array(item) else item.attrs.get("shape", first.shape)
        arrays = [(name, a.shape[1:], _words(a)) for name, a in _arrays(item)]
        units = [item.attrs.get(name) for name in ("units", "scale_factor", "add_offset")]
        return [Entry(steps, repr([arrays, shape[1:], units]), sum(shape[:1]))]

    def outlines(self, names: Sequence[str], axis: int | None, labels: bool) -> list[Outline]:
        return [self._outline(name, axis, labels) for name in names]

    def sources(
        self, title: str, names: Sequence[str], axis: int | None, held: bool
    ) -> list[Source | Array]:
        return [_opened(title, self._unchanged(name), axis or 0) for name in names]

    def stamps(self, names: Sequence[str]) -> Stamps | None:
        if self.remote:  # Any one of millions of chunks may have been written.
            return None
        walks = (os.walk(os.path.join(self.path, name.strip("/"))) for name in names)
        return sorted(os.path.join(at, n) for walk in walks for at, _, files in walk for n in files)

    def storage(self, name: str) -> list[str]:
        return [
            f"{member}: " * bool(member) + f"{a.shape} {a.dtype}, chunks {a.chunks}, {_words(a)[1]}"
            for member, a in _arrays(self._item(name))
        ]

    def require_like(self, item: Any) -> None:
        """Have the array or the group that the user has opened count as the one first seen."""
        self._forms[item.path] = _form(item)

    def _outline(self, name: str, axis: int | None, labels: bool) -> Outline:
        item, what = self._unchanged(name), f"{name!r} of " * bool(name) + repr(self.path)
        if _kind(item) == "csr_matrix":  # Its source would read all its row pointers.
            check_form(what, shape := tuple(map(int, item.attrs["shape"])), "N")
            row_axis(what, "sparse", shape, axis or 0)
            meaning = zarr_groups.meaning_of(what, item, 0, labels)
            return Outline("sparse", shape, native(item["data"].dtype), meaning)
        shape = item.shape if is_zarr_array(item) else (0,)
        if axis is not None and not shape:
            raise no_rows(what)
        axis = row_axis(what, "dense", shape, axis) if axis else 0
        source, meaning = (
            _opened(what, item, axis),
            zarr_groups.meaning_of(what, item, axis, labels),
        )
        if isinstance(source, Source):
            return Outline.of(source.spec, meaning)
        return Outline("dense", (), source.dtype, meaning)

    def _unchanged(self, name: str) -> Any:
        form = _form(item := self._item(name))
        if self._forms.setdefault(name, form) != form:
            raise changed(f"{name!r} of {self.path!r}")
        return item

    def _item(self, name: str) -> Any:
        if (item := self._found(name)) is None:
            raise self._lacks(name)
        return item

    def _found(self, name: str) -> Any:
        steps = list(filter(None, name.split("/")))
        if {".", ".."} & set(steps):
            return None
        if isinstance(self._folder, RemoteFolder):
            return zarr_groups.found_in(self._folder.store(), "/".join(self._folder.top + steps))
        return zarr_groups.found_in(self._folder, "/".join(steps))

    def _marked(self, names: list[str]) -> list[str]:
        """Return those that have the metadata of an array or a group, sound or not."""
        if isinstance(folder := self._folder, RemoteFolder):
            return list(itertools.compress(names, folder.marked(names)))
        return [name for name in names if is_marked(os.path.join(folder, name.strip("/")))]

    def _members(self, name: str, pattern: str = "*") -> list[str]:
        """Return the keys of those members of a group that match."""
        if is_zarr_array(group := self._item(name)):
            return []
        if isinstance(self._folder, str):
            names = os.listdir(os.path.join(self._folder, name.strip("/")))
        else:
            names = self._folder.members(group.path)
        names = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        return self._marked([posixpath.join(name, each) for each in sorted(names, key=natural)])

    def _lacks(self, key: str) -> Exception:
        if self._found("") is None or self._marked([key]):
            what = f"{key!r} of " * bool(key.strip("/")) + repr(self.path)
            return OSError(
                f"Cannot open {what}. zarr cannot read its metadata{self._reason(key)}. Restore "
                "it, or install any codec that it names, or a newer zarr."
            )
        known, keys = "", []
        for step in filter(None, key.split("/")[:-1]):
            if glob.escape(step) != step or self._found(f"{known}/{step}") is None:
                break
            known += f"/{step}"
        with suppress(ValueError):  # Its server lists nothing.
            keys = list(map(posixpath.basename, self._members(known)))
        return KeyError(
            f"{self.path!r} has no {key!r}. "
            + (f"The keys in {known or '/'!r} are {listed(keys)}." if keys else "Check the key.")
        )

    def _reason(self, key: str) -> str:
        store, steps = self._folder, list(filter(None, key.split("/")))
        if isinstance(store, RemoteFolder):
            store, steps = store.store(), store.top + steps
        try:
            sys.modules["zarr"].open_array(store, mode="r", path="/".join(steps) or None)
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            return f" ({printable(f'{error!s:.200}')})"
        return ""


def is_marked(folder: str) -> bool:
    """Say whether a folder has the metadata of an array or a group."""
    return any(os.path.exists(os.path.join(folder, name)) for name in MARKS)


def _opened(title: str, item: Any, axis: int) -> Source | Array:
    if not is_zarr_array(item):
        return zarr_groups.open_zarr_group(title, item, "N")
    if item.shape:
        return open_array_like(title, item, layout_for(axis))
    return np.asarray(zarr_groups.read_whole(title, item), item.dtype)


def _form(item: Any) -> str:
    return repr([sorted(item.attrs.items()), *((a.shape, a.dtype) for _, a in _arrays(item))])


def _kind(item: Any) -> str:
    return "" if is_zarr_array(item) else str(item.attrs.get("encoding-type", ""))


def _arrays(item: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays that an input's rows are stored in."""
    kind = _kind(item)
    names = ["codes"] if kind == "categorical" else ["values"] * kind.startswith("nullable-")
    if is_zarr_array(item):
        yield "", item
    for name in ["data", "indices", "indptr"] if kind.endswith("_matrix") else names:
        yield name, item[name]


def _words(array: Any) -> tuple[str, str]:
    """Return an array's dtype, and its codecs with any shards."""
    codecs = getattr(array, "compressors", None)
    codecs = filter(None, [array.compressor]) if codecs is None else codecs
    names = [getattr(each, "codec_id", None) or each.to_dict()["name"] for each in codecs]
    shards = f", shards {array.shards}" if getattr(array, "shards", None) else ""
    return str(array.dtype), (" + ".join(names) or "not compressed") + shards
