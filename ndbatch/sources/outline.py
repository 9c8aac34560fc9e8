"""What can be said of an input without reading its rows, and on which axis those lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import scipy.sparse

from ndbatch.arrays import DType
from ndbatch.columns import CsrSpec, DenseSpec, RaggedSpec, RowSpec
from ndbatch.sources.meaning import Meaning

# --------------------------------------------------------------------------------------------------
# What can be said of an input without reading its rows.

Kind = Literal["dense", "sparse", "ragged"]


@dataclass(frozen=True, eq=False)
class Outline:
    """The rows come first in `shape`. Ragged rows have the length 0 on the axis that differs."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: DType
    meaning: Meaning = field(default_factory=Meaning)
    #: Whether it may have missing values, beside NaN.
    nullable: bool = False
    #: What ragged rows are padded with.
    pad_value: Any = 0
    #: scipy's class for sparse rows.
    sparse_class: Any = scipy.sparse.csr_matrix

    @classmethod
    def of(cls, spec: RowSpec, meaning: Meaning) -> Outline:
        """Return the outline of an open source's rows."""
        if isinstance(spec, RaggedSpec):
            shape = (spec.shape[0], 0, *spec.shape[2:])
            return cls("ragged", shape, spec.dtype, meaning, pad_value=spec.pad_value.item())
        if isinstance(spec, CsrSpec):
            return cls("sparse", spec.shape, spec.dtype, meaning, sparse_class=spec.kind)
        assert isinstance(spec, DenseSpec)
        return cls("dense", spec.shape, spec.dtype, meaning, spec.missing is not None)

    def __str__(self) -> str:
        kind = "categorical" if self.meaning.categories and self.kind == "dense" else self.kind
        return f"{kind} {self.shape[:1] if kind == 'ragged' else self.shape} {self.dtype}"


#: Paths of files whose sizes and times change with some values, or else such stamps themselves.
Stamps = Sequence[str | tuple[Any, ...]]
#: Among those, it stands for something else that the values depend on, such as a function.
UNSTAMPED = ("unstamped",)


class Origin(NamedTuple):
    """Where an input's values come from, for a cache to know it by."""

    #: Plain values that tell it from other inputs, in any process.
    name: list[Any]
    #: `None` if no file can tell when its values change.
    files: Stamps | None


# --------------------------------------------------------------------------------------------------
# The `layout` and `axis` arguments: on which axis an input has its rows.


def batch_axis(title: str, shape: tuple[int, ...] | None, layout: str) -> int:
    """Return the axis on which an input of `shape` has its rows."""
    if not shape:
        raise ValueError(
            f"{title} is a scalar, so it has no rows. Pass an array with at least one axis."
        )
    axis = 0 if len(shape) == 1 else layout.index("N")
    if axis >= len(shape):
        raise ValueError(
            f"{title} has shape {shape}, but layout={layout!r} puts the rows on axis {axis}. "
            "Give it that axis, or change layout."
        )
    return axis


def require_rows_first(title: str, kind: str, layout: str) -> None:
    """Refuse a layout that does not have the rows first, for a sparse or ragged input."""
    if layout[0] != "N":
        raise ValueError(
            f"{title} is {kind}, which needs N first in layout, not {layout!r}. "
            "Put its rows first, and use a layout such as 'NT'."
        )


def row_axis(title: str, kind: str, shape: tuple[int, ...], axis: int) -> int:
    """Return a view's `axis`, counted from the first."""
    count = 1 if kind == "ragged" else len(shape)
    if not -count <= axis < count:
        raise ValueError(
            f"axis={axis} is out of range for {title}, whose shape is {shape[:count]}. "
            f"Pass one from {-count} to {count - 1}."
        )
    if axis % count and kind == "sparse":
        raise ValueError(
            f"axis={axis} would make rows of the columns of {title}, which is sparse. Store its "
            "transpose as CSR."
        )
    return axis % count


def layout_for(axis: int) -> str:
    """Return a layout that has the rows on `axis`, counted from the first."""
    return "C" * axis + "N"
