"""The stored rows beneath a view, and how little of them an iterator wants."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.arrays import DType, RowList, Rows, is_all
from ndbatch.columns import CsrSpec, RaggedSpec
from ndbatch.lazy import cached_property
from ndbatch.sources import Source, wrappers
from ndbatch.sources.hdf5 import HELD_FILES
from ndbatch.sources.meaning import Meaning
from ndbatch.sources.outline import Origin, Outline
from ndbatch.views.unpack import Unpack


@dataclass(frozen=True, eq=False)
class Wanted:
    """What is to be read of each stored row."""

    #: The places on each later axis, none of them twice.
    axes: tuple[RowList, ...]
    #: A compound's fields, or `None` for all.
    fields: tuple[str, ...] | None = None
    #: Which of `axes` is time, if the source is to have a row for each step.
    time_axis: int | None = None
    #: Whether stored text may be left as bytes.
    undecoded: bool = False
    #: How many files may stay open between reads.
    held_files: int = HELD_FILES


class Stored(ABC):
    """Rows that can be opened as a source. It holds nothing open, and pickles nothing it caches."""

    #: Whether its rows lie on another axis than the first.
    transposed = False
    #: Whether its values are worked out, so that `shuffle="chunks"` counts no bytes for them.
    computed = False
    #: Whether it is a table, whose columns have dtypes of their own.
    tabular = False
    #: Whether it holds an h5py object.
    in_open_file = False
    #: The files that its rows are joined from, in order, as far as those are known.
    paths: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        outline: Outline,
        segments: Sequence[int] | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        self.name, self.unpack = name, unpack
        #: The stored values, without the labels of their meaning.
        self.outline = replace(outline, meaning=outline.meaning.unlabelled())
        self.segments: Rows = np.array(
            outline.shape[:1] if segments is None else segments, np.int64
        )

    @abstractmethod
    def open(self, title: str, wanted: Wanted) -> Source:
        """Return a source of what is `wanted`."""

    @abstractmethod
    def origin(self) -> Origin:
        """Return where its stored numbers come from."""

    def known_by(self) -> Origin:
        """Return what a cache knows it by: that, and what turns those numbers into others."""
        (name, files), meaning = self.origin(), self.outline.meaning
        return Origin([name, ascii([meaning.categories, meaning.coded, meaning.packing])], files)

    @cached_property
    def meaning(self) -> Meaning:
        """What its numbers stand for, with the labels."""
        labelled = self._labelled()
        return replace(self.outline.meaning, columns=labelled.columns, axes=labelled.axes)

    def _labelled(self) -> Meaning:
        """Return a meaning that has its labels."""
        return self.outline.meaning

    @property
    def identity(self) -> Hashable:
        """It is equal for two whose views may share their reads."""
        return id(self)

    def of_columns(self, names: str | list[str]) -> Stored:
        """Return one column of a table, or a table of several."""
        raise NotImplementedError

    def remade(self, axis: int | None, unpack: bool | None) -> Stored:
        """Return the same input with its rows on `axis`, or under `unpack`, where one is given."""
        name, value = ("unpack", unpack) if axis is None else ("axis", axis)
        raise ValueError(
            f"{name}={value} cannot be applied to {self.name}. Pass {name}= to the view() or "
            "open_hdf5() that it is made from."
        )

    def pointers(self) -> Rows:
        """Return the number of values before each ragged row, and before the end."""
        wanted = Wanted(tuple(map(range, self.outline.shape[1:])), held_files=0)
        with closing(self.open(self.name, wanted)) as source:
            assert isinstance(source.spec, RaggedSpec)
            return source.spec.pointers.astype(np.int64)

    def __getstate__(self) -> dict[str, Any]:
        cached = (
            n for n in vars(self) if isinstance(getattr(type(self), n, None), cached_property)
        )
        return {name: vars(self)[name] for name in vars(self).keys() - set(cached)}


def narrowed(title: str, source: Source, wanted: Wanted) -> Source:
    """Return a source of what is `wanted` of one that has everything."""
    source, axes, time = (
        source.undecoded() if wanted.undecoded else source,
        wanted.axes,
        wanted.time_axis,
    )
    if isinstance(source.spec, CsrSpec):
        return wrappers.with_columns(source, axes[0])
    ragged = isinstance(source.spec, RaggedSpec)
    if time is None:
        source = source if ragged else wrappers.cropped(source, axes)
    elif ragged or (
        is_all(axes[time], source.spec.shape[1 + time]) and wrappers.has_flat_steps(source, time)
    ):
        source = wrappers.cropped(wrappers.time_steps(source, time), axes[:time] + axes[time + 1 :])
    else:
        source = wrappers.time_steps(wrappers.cropped(source, axes), time)
    if wanted.fields is None:
        return source
    return wrappers.with_fields(
        title, source, wanted.fields, only(source.spec.dtype, wanted.fields)
    )


def only(dtype: DType, fields: Sequence[str] | None) -> DType:
    """Return the compound of these fields of `dtype`, without gaps. `None` is `dtype` itself."""
    return dtype if fields is None else np.dtype([(name, dtype[name]) for name in fields])
