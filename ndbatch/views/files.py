"""`open_hdf5`: datasets in files that are opened only while they are read."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ndbatch.lazy import cached_property
from ndbatch.sources import Source, hdf5
from ndbatch.sources.join import join as join_sources
from ndbatch.sources.layouts import layout_for
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin
from ndbatch.views.join import Join
from ndbatch.views.stored import Stored, Wanted, narrowed
from ndbatch.views.unpack import Part


class InFiles(Stored):
    """What `key` names in each of `files`, end to end."""

    def __init__(
        self,
        files: tuple[hdf5.SeenFile, ...],
        key: str | tuple[str, ...],
        axis: int,
        how: str | None,
        unpack: bool | None,
    ) -> None:
        self.files, self.key = files, key
        self._axis, self._how, self._unpack = axis, how, unpack
        where = repr(files[0].path) if len(files) == 1 else f"{len(files)} files"
        what = repr(key) if isinstance(key, str) else f"{len(key)} keys"
        segments = [piece.outline.shape[0] for piece in self.join.pieces]
        super().__init__(f"HDF5 {what} in {where}", self.join.outline, segments, self.join.unpack)
        self._axis %= len(self.outline.shape)
        self._axis *= self.outline.kind == "dense"
        self.transposed, self.paths = bool(self._axis), tuple(file.path for file in files)

    @cached_property
    def join(self) -> Join:
        """How the datasets are made alike. A lone one's labels are not read for that."""
        lone = len(self.files) == 1 and isinstance(self.key, str) and not set(self.key) & set("*?[")
        return self._read_join(labels=not lone)

    @property
    def identity(self) -> Hashable:
        return self.files, self.key, self._axis, self._how

    def open(self, title: str, wanted: Wanted) -> Source:
        join, held = self.join, wanted.held_files
        with hdf5.sources_in(title, self.files, self.key, layout_for(self._axis), held) as sources:
            for place, source in enumerate(sources):
                source = narrowed(title, source, join.wanted_of(place, wanted))
                sources[place] = join.made_alike(title, place, source, wanted)
            return join_sources(sources, "files" if len(sources) == len(self.files) else "datasets")

    def origin(self) -> Origin:
        paths = [os.path.realpath(file.path) for file in self.files]
        read = [
            path for _, item in hdf5.items_in(self.files, self.key) for path in hdf5.files_of(item)
        ]
        return Origin([paths, self.key, self._axis, self._how], list(dict.fromkeys(paths + read)))

    def remade(self, axis: int | None, unpack: bool | None) -> Stored:
        if axis is not None and (self._axis or self.join.pieces[1:]):
            return super().remade(axis, unpack)
        unpack = self._unpack if unpack is None else unpack
        return InFiles(self.files, self.key, axis or self._axis, self._how, unpack)

    def _labelled(self) -> Meaning:
        join = self.join if self.join.pieces[1:] else self._read_join(labels=True)
        return join.outline.meaning

    def _read_join(self, labels: bool) -> Join:
        pieces, seen = [], dict[Any, Any]()
        for title, item in hdf5.items_in(self.files, self.key):
            outline = hdf5.outline_of("The key", item, self._axis, labels)
            # Thousands of files may have the same labels.
            own = outline.meaning.columns, outline.meaning.axes
            columns, axes = seen.setdefault(own, own)
            meaning = replace(outline.meaning, columns=columns, axes=axes)
            pieces.append(Part.of(title, replace(outline, meaning=meaning), self._unpack))
        return Join.of(pieces, self._how)
