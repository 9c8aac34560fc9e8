"""`open_array`: arrays in files that are opened only while they are read, end to end."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from ndbatch.arrays import RowList, spelled_out
from ndbatch.lazy import cached_property
from ndbatch.sources import Source, inside_array_like, narrow
from ndbatch.sources.formats import container_at, places_of
from ndbatch.sources.join import join as join_sources
from ndbatch.sources.meaning import Axis, Meaning
from ndbatch.sources.named import Container, Key
from ndbatch.sources.outline import Origin, Outline
from ndbatch.sources.packing import Unwritten
from ndbatch.views.finishing import Part
from ndbatch.views.join import Join
from ndbatch.views.recipe import Stored, Wanted, narrowed, unlike_rows
from ndbatch.views.stored import digest_of
from ndbatch.workers import ThreadPool

T = TypeVar("T")
#: Each file, with the names of its inputs.
Files = Sequence[tuple[Container, Sequence[str]]]

# Remote files are opened this many at a time, since that is mostly waiting.
_OPENING_THREADS = 32


def containers_of(paths: Any, options: Mapping[str, Any] | None) -> list[Container]:
    """Return the files and the stores that the user has named."""
    places = places_of(paths, options)
    remote = not all(isinstance(place, str) for place in places)
    return _results([partial(container_at, place) for place in places], remote)


def named_in(containers: Sequence[Container], key: Key) -> Files:
    """Return the inputs that `key` names in each."""
    remote = any(each.remote for each in containers)
    names = _results([partial(each.names, key) for each in containers], remote)
    return list(zip(containers, names, strict=True))


def _results(functions: Sequence[Callable[[], T]], remote: bool) -> list[T]:
    if not remote or len(functions) == 1 or inside_array_like():
        return [function() for function in functions]
    with closing(ThreadPool(_OPENING_THREADS)) as pool:
        return list(map(pool.result, pool.submit_all(functions)))


class InFiles(Stored):
    """The inputs in `files`, end to end. With `axis=None` each is one row."""

    def __init__(
        self, files: Files, key: Key, axis: int | None, how: str | None, unpack: bool | None
    ) -> None:
        self._files, self.key = files, key
        self._axis, self._how, self._unpack = axis, how, unpack
        self._inputs = [(place, name) for place, (_, names) in enumerate(files) for name in names]
        self._remote = any(file.remote for file, _ in files)
        formats = " and ".join(dict.fromkeys(file.format for file, _ in files))
        where = repr(files[0][0].path) if len(files) == 1 else f"{len(files)} files"
        what = "" if not key else f" {key!r}" if isinstance(key, str) else f" {len(key)} keys"
        segments = [piece.outline.shape[0] for piece in self.join.pieces]
        name = f"{formats}{what} in {where}"
        super().__init__(name, self.join.outline, segments, self.join.unpack)
        if axis is not None:
            self._axis = axis % len(self.outline.shape) * (self.outline.kind == "dense")
        self.transposed, self.paths = bool(self._axis), tuple(file.path for file, _ in files)

    @cached_property
    def join(self) -> Join:
        """How the inputs are made alike. A lone one's labels are not read for that."""
        return self._read_join(labels=len(self._inputs) > 1)

    @cached_property
    def identity(self) -> Hashable:
        files = tuple((file.identity, *names) for file, names in self._files)
        return files, self._axis, self._how, self.outline.shape

    def open(self, title: str, wanted: Wanted) -> Source:
        return self.open_some(title, wanted, range(len(self._inputs)))

    def open_some(self, title: str, wanted: Wanted, places: Sequence[int]) -> Source:
        """Return the source of the inputs at these places."""
        if self.shapes and len(shapes := sorted({self.shapes[place] for place in places})) != 1:
            raise unlike_rows(title, shapes)
        sources = self._opened(title, wanted, places)
        one_each = len(sources) == len({self._inputs[place][0] for place in places})
        return join_sources(sources, "files" if one_each else "datasets")

    def open_parts(self, title: str, wanted: Wanted) -> list[Source]:
        return self._opened(title, wanted, range(len(self._inputs)))

    def _opened(self, title: str, wanted: Wanted, places: Sequence[int]) -> list[Source]:
        openers = [
            partial(self._sources, title, file, names, n < wanted.held_files)
            for n, (file, names) in enumerate(self._calls(places))
        ]
        sources = [source for own in _results(openers, self._remote) for source in own]
        for n, place in enumerate(places):
            source = narrowed(title, sources[n], self.join.wanted_of(place, wanted))
            sources[n] = self.join.made_alike(title, place, source, wanted)
        return sources

    def of_rows(self, rows: RowList) -> Stored:
        return _SomeRows(self, spelled_out(rows).tolist())

    def origin(self) -> Origin:
        stamps = [file.stamps(names) for file, names in self._files]
        known = [
            [file.path if file.remote else os.path.realpath(file.path), *names]
            for file, names in self._files
        ]
        if None in stamps:
            places = [0] if self.shapes else range(len(self._inputs))
            shape = self.shapes[0] if self.shapes else self.outline.shape[1:]
            digest = digest_of(self.open_some(self.name, Wanted(tuple(map(range, shape))), places))
            return Origin([known, self._axis, self._how, digest], None)
        return Origin([known, self._axis, self._how], [s for own in stamps for s in own or ()])

    def remade(self, axis: int | None, unpack: bool | None) -> Stored:
        if axis is not None and (self._axis != 0 or self._inputs[1:]):
            return super().remade(axis, unpack)
        unpack = self._unpack if unpack is None else unpack
        return InFiles(self._files, self.key, axis or self._axis, self._how, unpack)

    def _calls(self, places: Sequence[int]) -> Iterator[tuple[Container, list[str]]]:
        """Yield the inputs at these places in runs that are opened together."""
        for number, own in groupby((self._inputs[place] for place in places), itemgetter(0)):
            file, names = self._files[number][0], [name for _, name in own]
            yield from ((file, [name]) for name in names) if file.concurrent else [(file, names)]

    def _sources(self, title: str, file: Container, names: list[str], held: bool) -> list[Source]:
        found = file.sources(title, names, self._axis, held)
        return [narrow.as_one_row(each) if self._axis is None else each for each in found]  # type: ignore[misc]

    def _labelled(self) -> Meaning:
        join = self.join if self._inputs[1:] else self._read_join(labels=True)
        return join.outline.meaning

    def _read_join(self, labels: bool) -> Join:
        # Thousands of files may have the same labels.
        shared, axis = dict[Any, Any](), self._axis

        def outlines(file: Container, names: Sequence[str]) -> list[Outline]:
            found = file.outlines(names, axis, labels and axis is not None)
            for place, outline in enumerate(found):
                own = outline.meaning.columns, outline.meaning.axes
                columns, axes = shared.setdefault(own, own)
                meaning = replace(outline.meaning, columns=columns, axes=axes)
                found[place] = replace(outline, meaning=meaning)
            return found

        calls = self._calls(range(len(self._inputs)))
        found = _results([partial(outlines, *each) for each in calls], self._remote)
        every = [outline for own in found for outline in own]
        titles = [
            repr(self._files[place][0].path) + f" ({name!r})" * bool(name)
            for place, name in self._inputs
        ]
        if axis is None:
            shapes = [outline.shape for outline in every]
            self.shapes = shapes if len(set(shapes)) > 1 else ()
            every = list(map(partial(_one_row, alike=not self.shapes), titles, every))
        parts = [Part.of(*each, self._unpack) for each in zip(titles, every, strict=True)]
        return Join.of(parts, self._how)


def _one_row(title: str, outline: Outline, alike: bool) -> Outline:
    """Return the outline of an array as one row. Unless all are `alike` it has no later axes."""
    if outline.kind != "dense":
        raise ValueError(
            f"axis=None would make one row of {title}, which is {outline.kind}. Leave axis out."
        )
    meaning, packing = outline.meaning, outline.meaning.packing
    if packing and packing.unwritten.edges:  # Any of its values may be netCDF's filler.
        packing = replace(packing, unwritten=Unwritten((0, 1), packing.unwritten.values[-1:]))
    axes = (Axis(), *meaning.axes) if meaning.axes and alike else ()
    meaning = replace(meaning, axes=axes, packing=packing)
    return replace(outline, shape=(1, *outline.shape[: None if alike else 0]), meaning=meaning)


class _SomeRows(Stored):
    """Some of the arrays of unlike shapes. They keep the dtype and the codes of the `whole`."""

    def __init__(self, whole: InFiles, places: list[int]) -> None:
        self.whole, self._places, self.paths = whole, places, whole.paths
        shapes, unpack = {whole.shapes[place] for place in places}, whole.unpack
        self.shapes = [whole.shapes[place] for place in places] if len(shapes) > 1 else ()
        if unpack is not None:
            numbers = unpack.numbers[unpack.first_rows.searchsorted(places, "right") - 1]
            unpack = replace(unpack, numbers=numbers, first_rows=np.arange(len(places) + 1))
        outline = replace(
            whole.outline, shape=(len(places), *(shapes.pop() if len(shapes) == 1 else ()))
        )
        name = f"{len(places)} of the rows of {whole.name}"
        super().__init__(name, outline, [1] * len(places), unpack)

    def open(self, title: str, wanted: Wanted) -> Source:
        return self.whole.open_some(title, wanted, self._places)

    def open_parts(self, title: str, wanted: Wanted) -> list[Source]:
        return self.whole._opened(title, wanted, self._places)

    def of_rows(self, rows: RowList) -> Stored:
        return _SomeRows(self.whole, [self._places[row] for row in rows])

    def origin(self) -> Origin:
        name, files = self.whole.origin()
        return Origin([name, self._places], files)
