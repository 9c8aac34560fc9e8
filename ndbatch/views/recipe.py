"""A view as plain values. Every kind of view is a function from one recipe to another."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType, RowList, Rows, ascends, distinct, is_all
from ndbatch.columns import CsrSpec, RaggedSpec
from ndbatch.lazy import cached_property
from ndbatch.sources import Source, narrow
from ndbatch.sources.meaning import Axis, Categories, Columns, Meaning
from ndbatch.sources.named import HELD_FILES
from ndbatch.sources.outline import Kind, Origin, Outline
from ndbatch.views.finishing import Step, Unpack
from ndbatch.views.row_maps import Patches, SingleRows, ViewRows, Windows

# --------------------------------------------------------------------------------------------------
# The stored rows beneath a view, and how little of them an iterator wants.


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
    #: Each row's shape, if those differ. Then it is read through `of_rows` or `open_parts`.
    shapes: Sequence[tuple[int, ...]] = ()
    #: The views whose same rows it is `made_of`, if it is.
    inputs: Sequence[Recipe] = ()
    #: Whether it holds an h5py object.
    in_open_file = False
    #: The files that its rows are joined from, in order, as far as those are known.
    paths: tuple[str, ...] = ()
    #: Whether its rows are made from windows or patches that have padding.
    padded = False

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

    def open_parts(self, title: str, wanted: Wanted) -> list[Source]:
        """Return the same as several, each with chunks of its own."""
        return self.open(title, wanted).parts()

    def made_of(self, arrays: Sequence[Array], rows: Rows) -> Array:
        """Return some `rows`, given those of its `inputs`."""
        raise NotImplementedError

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

    def of_rows(self, rows: RowList) -> Stored:
        """Return some of its rows of unlike `shapes`."""
        raise NotImplementedError

    def remade(self, axis: int | None, unpack: bool | None) -> Stored:
        """Return the same input with its rows on `axis`, or under `unpack`, where one is given."""
        name, value = ("unpack", unpack) if axis is None else ("axis", axis)
        raise ValueError(
            f"{name}={value} cannot be applied to {self.name}. Pass {name}= to the view() or "
            "open_array() that it is made from."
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
        return narrow.with_columns(source, axes[0])
    ragged = isinstance(source.spec, RaggedSpec)
    if time is None:
        source = source if ragged else narrow.cropped(source, axes)
    elif ragged or (
        is_all(axes[time], source.spec.shape[1 + time]) and narrow.has_flat_steps(source, time)
    ):
        source = narrow.cropped(narrow.time_steps(source, time), axes[:time] + axes[time + 1 :])
    else:
        source = narrow.time_steps(narrow.cropped(source, axes), time)
    if wanted.fields is None:
        return source
    return narrow.with_fields(title, source, wanted.fields, only(source.spec.dtype, wanted.fields))


def only(dtype: DType, fields: Sequence[str] | None) -> DType:
    """Return the compound of these fields of `dtype`, without gaps. `None` is `dtype` itself."""
    return dtype if fields is None else np.dtype([(name, dtype[name]) for name in fields])


class CutFrom(NamedTuple):
    """What patches were cut from, and the `digest` and the `added` axes that they had then."""

    recipe: Recipe
    pad_value: Any
    digest: bytes
    added: tuple[int, ...]
    #: The views whose rows, end to end, are the stored rows, if those were made for the patches.
    wholes: Sequence[Recipe] = ()


@dataclass(frozen=True, eq=False)
class Recipe:
    """Stored rows, a map from the view's rows to those, a crop of each, and steps.

    The view's axes are its rows, any window's axis, the stored axes that the crop keeps, and then
    those that the steps `add`. Of patches, all but the window's count as added.
    """

    stored: Stored
    rows: ViewRows
    #: The places that are kept on each later stored axis. An integer drops its axis.
    crop: tuple[int | RowList, ...]
    steps: tuple[Step, ...]
    added: tuple[int, ...]
    #: The names of the places on the last of the added axes.
    added_columns: list[str] | None
    kind: Kind
    dtype: DType
    categories: Categories | None
    #: Whether it may still have missing values.
    nullable: bool
    segments: Rows | None
    #: How it was made from the stored rows, as Python. Long lists are abridged.
    text: str = ""
    #: Stands for all of that text, unabridged.
    digest: bytes = b""
    #: Its rows before each input of its outermost `concat`, and before the end, if those are known.
    piece_edges: Rows | None = None
    cut_from: CutFrom | None = None

    @classmethod
    def of(cls, stored: Stored) -> Recipe:
        """Return the recipe for all the stored rows, unpacked if they are to be."""
        outline, unpack = stored.outline, stored.unpack
        recipe = cls(
            stored,
            SingleRows(range(outline.shape[0])),
            tuple(map(range, outline.shape[1:])),
            (),
            (),
            None,
            outline.kind,
            outline.dtype,
            outline.meaning.categories,
            outline.nullable,
            stored.segments,
        )
        if unpack is None:
            return recipe
        nullable = unpack.leaves_gaps or (outline.nullable and unpack.dtype.kind in "biu")
        details = unpack.rules, unpack.numbers, unpack.first_rows
        return recipe.then("", *details, step=unpack, dtype=unpack.dtype, nullable=nullable)

    def then(self, text: str, *details: Any, step: Step | None = None, **changes: Any) -> Recipe:
        """Return the recipe after one more operation. `details` are what its `text` leaves out."""
        digest = hashlib.sha256(self.digest + ascii(text).encode())
        for detail in details:
            digest.update(
                detail.tobytes() if hasattr(detail, "tobytes") else ascii(detail).encode()
            )
        changes.setdefault("steps", (*self.steps, step) if step else self.steps)
        return replace(self, text=self.text + text, digest=digest.digest(), **changes)

    def divided_as(self, other: Recipe) -> Recipe:
        """Return it with the segments and the pieces of one that has as many rows."""
        return replace(self, segments=other.segments, piece_edges=other.piece_edges)

    @property
    def name(self) -> str:
        """Its name in errors."""
        return self.stored.name + self.text

    @property
    def bare(self) -> bool:
        """Whether it is as `of` made it."""
        return not self.text and self.only_unpacks

    @property
    def only_unpacks(self) -> bool:
        """Whether it has no step that the user added."""
        return all(step is self.stored.unpack for step in self.steps)

    @property
    def windows(self) -> Windows | None:
        """The windows that its rows are, or are patches of."""
        return self.rows.windows

    @property
    def patches(self) -> Patches | None:
        """Its rows, if they are patches."""
        return self.rows if isinstance(self.rows, Patches) else None

    @property
    def padded(self) -> bool:
        """Whether it, or any view that it is made from, has padding."""
        own = (self.windows and any(self.windows.pad)) or (self.patches and self.patches.padded)
        return bool(own) or self.stored.padded

    @property
    def unlike(self) -> bool:
        """Whether its rows differ in shape."""
        return bool(self.stored.shapes) and self.patches is None

    @property
    def time_axis(self) -> int | None:
        """The entry of `crop` whose axis has become that of the windows."""
        return self.windows.episodes.time_axis if self.windows else None

    @property
    def kept_axes(self) -> list[int]:
        """The entries of `crop` that are axes of the view."""
        return self.read_axes if self.patches is None else []

    @property
    def read_axes(self) -> list[int]:
        """The same before any patches are cut."""
        listed = (axis for axis, places in enumerate(self.crop) if not isinstance(places, int))
        return [] if self.kind == "ragged" else [axis for axis in listed if axis != self.time_axis]

    @property
    def places(self) -> list[RowList]:
        """The crop, with each integer as a range."""
        return [range(p, p + 1) if isinstance(p, int) else p for p in self.crop]

    @property
    def shape(self) -> tuple[int, ...]:
        """Ragged rows have one axis."""
        kept = (len(self.places[axis]) for axis in self.kept_axes)
        return (len(self.rows), *self.rows.lead, *kept, *self.added)

    @property
    def outline(self) -> Outline:
        """What it delivers."""
        stored = self.stored.outline
        shape = (len(self.rows), *stored.shape[1:]) if self.kind == "ragged" else self.shape
        return replace(
            stored,
            kind=self.kind,
            shape=shape,
            dtype=self.dtype,
            meaning=self.meaning(),
            nullable=self.nullable,
        )

    @property
    def columns(self) -> list[Any] | None:
        """The names of its fields, or of the places on its last axis."""
        return None if (columns := self._columns()) is None else list(columns.names)

    def meaning(self, labels: bool = False) -> Meaning:
        """Return what its numbers stand for, with or without the `labels`."""
        stored = self.stored.meaning if labels else self.stored.outline.meaning
        axes: tuple[Axis, ...] = ()
        if stored.axes:
            kept = (stored.axes[axis].chosen(self.places[axis]) for axis in self.kept_axes)
            axes = (*[Axis()] * len(self.rows.lead), *kept, *[Axis()] * len(self.added))
        columns = self._columns() if labels else None
        if self.categories is not stored.categories:  # Its values have become codes.
            return Meaning(self.categories, columns=columns, axes=axes)
        names = self.columns if stored.coded else None
        coded = {name: stored.coded[name] for name in names or () if name in stored.coded}
        return replace(stored, coded=coded, columns=columns, axes=axes)

    def _columns(self) -> Columns | None:
        if self.dtype.names:
            return Columns(self.dtype.names)
        if (
            self.added
            or len(self.crop) - 1 not in self.kept_axes
            or self.stored.outline.dtype.names
        ):
            return None if self.added_columns is None else Columns(tuple(self.added_columns))
        columns = self.stored.meaning.columns
        return columns and columns.chosen(self.places[-1])

    def wanted(self, held_files: int) -> Wanted:
        """Return what it needs of each stored row."""
        first = self.steps[0] if self.steps else None
        axes = tuple(distinct(places)[0] for places in self.places)
        fields, undecoded = (first.fields, first.undecoded) if first else (None, False)
        return Wanted(axes, fields, self.time_axis, undecoded, held_files)

    def ascending(self) -> tuple[Recipe, RowList | None]:
        """Return it with its rows in storage order and, if they move, where each one has gone."""
        if ascends(self.rows.chosen):
            return self, None
        chosen, places = distinct(self.rows.chosen)
        rows = replace(self.rows, chosen=chosen)
        return replace(self, rows=rows, segments=None, piece_edges=None), places


def unlike_rows(title: str, shapes: Iterable[tuple[int, ...]]) -> ValueError:
    """Return the error for rows of different shapes, where only a choice or patches will do."""
    return ValueError(
        f"{title} has rows of different shapes, such as {sorted(set(shapes))[:3]}. Take its "
        ".patches(shape) first, or choose rows of one shape, as in v[[0, 2]] or v[0]."
    )


def abridged(values: Any) -> str:
    """Spell a list or an array for people."""
    if len(values) > 6:
        return f"<{len(values)} listed>"
    return repr(values.tolist() if hasattr(values, "tolist") else list(values))
