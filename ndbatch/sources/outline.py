"""What can be said of an input without reading its rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import scipy.sparse

from ndbatch.arrays import DType
from ndbatch.columns import CsrSpec, DenseSpec, RaggedSpec, RowSpec
from ndbatch.sources.meaning import Meaning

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


class Origin(NamedTuple):
    """Where an input's values come from, for a cache to know it by."""

    #: Plain values that tell it from other inputs, in any process.
    name: list[Any]
    #: The files whose sizes and times change when its values do. `None` if they cannot tell.
    files: list[str] | None
