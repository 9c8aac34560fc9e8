"""The steps that finish a view's rows, and the one that files ask for: unpacking."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ndbatch.arrays import Array, DType, Rows, pointers_for
from ndbatch.casting import common_dtype, promoted
from ndbatch.sources.outline import Outline
from ndbatch.sources.packing import Rule, as_floats
from ndbatch.views.row_maps import ViewRows

# --------------------------------------------------------------------------------------------------
# What a view does to its values once they are gathered.


@dataclass(slots=True)
class Block:
    """Some of a view's rows, on their way through its steps. A step may write to `values`."""

    title: str
    values: Array
    #: True where a value is missing, if any may be.
    missing: Array | None
    #: The view's numbers for these rows, and what maps those to stored rows.
    rows: Rows
    row_map: ViewRows
    #: Whether `values` are only placeholders, for finding what becomes of `missing`.
    blank: bool = False


class Step(ABC):
    """A step treats each stored row by itself."""

    #: As a recipe's first step: the only fields that it needs, and whether it takes undecoded text.
    fields: tuple[str, ...] | None = None
    undecoded = False

    @abstractmethod
    def apply(self, block: Block) -> None:
        """Change the block."""

    def reshaped(self, mask: Array) -> Array:
        """Return a mask of the values that it is given, in the shape of those that it gives."""
        return mask


# --------------------------------------------------------------------------------------------------
# From stored numbers to real ones. It is a step, so that buffers hold the smaller stored ones.

#: The length and the rule of each run of rows.
Runs = Sequence[tuple[int, Rule]]


class Part(NamedTuple):
    """One of the inputs of a view, as it is stored."""

    title: str
    outline: Outline
    #: How it is to be unpacked, if it is.
    runs: Runs | None = None

    @classmethod
    def of(cls, title: str, outline: Outline, unpack: bool | None) -> Part:
        """Return the part under the user's `unpack`, or say why that cannot be applied."""
        meaning, rows = outline.meaning, outline.shape[0]
        packing, categories = meaning.packing, meaning.categories
        if unpack and (outline.kind != "dense" or outline.dtype.kind not in "iuf" or categories):
            raise TypeError(
                f"unpack=True is for arrays of real numbers, and {title} is {outline}. "
                "Leave it out."
            )
        runs = packing.rules(title, rows, unpack) if packing else None
        if packing is None or runs is None:
            return cls(title, outline, [(rows, as_floats(outline.dtype))] if unpack else None)
        if packing.scaled and (outline.kind != "dense" or categories):
            raise ValueError(
                f"{title} is {outline} with {packing}, which cannot be applied to that. Pass "
                "unpack=False to open_array() or view() for the stored values."
            )
        if outline.kind != "dense":  # netCDF4 finds no gaps in such rows either.
            return cls(title, outline)
        if categories:  # A marker that has a name is a category like any other.
            named = categories.name_of()
            runs = [
                (count, replace(rule, markers=tuple(m for m in rule.markers if m not in named)))
                for count, rule in runs
            ]
        meaning = replace(meaning, packing=packing.decoded())
        return cls(title, replace(outline, meaning=meaning), runs)


@dataclass(frozen=True, eq=False)
class Unpack(Step):
    """Unpacks each run of stored rows by its own rule."""

    rules: tuple[Rule, ...]
    #: Which of those each run has, and the stored rows before each run.
    numbers: Rows
    first_rows: Rows
    dtype: DType

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Unpack | None:
        """Return the step for these end to end, unless it would change nothing."""
        if all(rule == Rule.keeping(rule.stored) for part in parts for _, rule in part.runs or ()):
            return None
        runs = [
            run
            for _, outline, own in parts
            for run in own or [(outline.shape[0], Rule.keeping(outline.dtype))]
        ]
        number_of = {rule: n for n, rule in enumerate(dict.fromkeys(rule for _, rule in runs))}
        dtype = common_dtype(rule.dtype for rule in number_of)
        assert dtype is not None  # The stored values have one.
        numbers = np.array([number_of[rule] for _, rule in runs])
        return cls(tuple(number_of), numbers, pointers_for(np.array([n for n, _ in runs])), dtype)

    @property
    def leaves_gaps(self) -> bool:
        """Whether it may find gaps in integers, which have no NaN."""
        return self.dtype.kind in "iu" and any(rule.marks_gaps for rule in self.rules)

    def runs_in(self, rows: ViewRows) -> Runs:
        """Return the runs among some single rows, which ascend."""
        counts = np.diff(rows.rows_before(self.first_rows)).tolist()
        return [(count, self.rules[n]) for count, n in zip(counts, self.numbers, strict=True)]

    def apply(self, block: Block) -> None:
        shape = block.values.shape
        if block.blank or not block.values.size:
            block.values = np.zeros(shape, self.dtype)
            return
        if len(self.rules) == 1:
            block.values, gaps = self.rules[0].apply(block.values)
        else:
            block.values, gaps = self._by_run(block)
        if gaps is not None:
            block.missing = gaps if block.missing is None else gaps | block.missing

    def _by_run(self, block: Block) -> tuple[Array, Array | None]:
        stored, row_map, shape = block.row_map.stored(block.rows), block.row_map, block.values.shape
        if windows := row_map.windows:  # Its stored rows may be the steps of trajectories.
            stored = stored // (windows.episodes.stored_rows // self.first_rows[-1])
        numbers = self.numbers[self.first_rows.searchsorted(stored, "right") - 1]
        values = block.values.reshape(len(stored), -1)
        out, missing = np.empty(values.shape, self.dtype), None
        for number in np.unique(numbers).tolist():
            real, gaps = self.rules[number].apply(values[own := numbers == number])
            if gaps is not None:
                missing = np.zeros(values.shape, bool) if missing is None else missing
                missing[own], real[gaps] = gaps, 0
            out[own] = promoted(block.title, real, self.dtype)
        return out.reshape(shape), None if missing is None else missing.reshape(shape)
