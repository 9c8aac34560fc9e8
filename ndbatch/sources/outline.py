"""What can be said of an input without reading its rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import scipy.sparse

from ndbatch.arrays import DType
from ndbatch.columns import CsrSpec, DenseSpec, RaggedSpec, RowSpec
from ndbatch.sources.packing import Packing

Kind = Literal["dense", "sparse", "ragged"]


@dataclass(frozen=True, eq=False)
class Outline:
    """The rows come first in `shape`. Ragged rows have the length 0 on the axis that differs."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: DType
    categories: list[Any] | None = None
    #: Whether it may have missing values, beside NaN.
    nullable: bool = False
    packing: Packing | None = None
    #: What ragged rows are padded with.
    pad_value: Any = 0
    #: scipy's class for sparse rows.
    sparse_class: Any = scipy.sparse.csr_matrix

    @classmethod
    def of(cls, spec: RowSpec) -> Outline:
        """Return the outline of an open source's rows."""
        if isinstance(spec, RaggedSpec):
            shape = (spec.shape[0], 0, *spec.shape[2:])
            return cls("ragged", shape, spec.dtype, pad_value=spec.pad_value.item())
        if isinstance(spec, CsrSpec):
            return cls("sparse", spec.shape, spec.dtype, sparse_class=spec.kind)
        assert isinstance(spec, DenseSpec)
        return cls("dense", spec.shape, spec.dtype, spec.categories, spec.missing is not None)

    def __str__(self) -> str:
        kind = self.kind if self.categories is None else "categorical"
        return f"{kind} {self.shape[:1] if kind == 'ragged' else self.shape} {self.dtype}"


class Origin(NamedTuple):
    """Where an input's values come from, for a cache to know it by."""

    #: Plain values that tell it from other inputs, in any process.
    name: list[Any]
    #: The files whose sizes and times change when its values do. `None` if they cannot tell.
    files: list[str] | None
