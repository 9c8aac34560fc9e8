"""AnnData's nullable columns, which are values beside a mask."""

from __future__ import annotations

from dataclasses import replace

from ndbatch.arrays import Array
from ndbatch.columns import DenseSpec
from ndbatch.sources.protocol import Source


def with_mask(title: str, values: Source, mask: Array) -> Source:
    """Return the source of the values, with a gap wherever `mask` is true."""
    if mask.shape != values.spec.shape:
        raise ValueError(
            f"{title} has a mask of shape {mask.shape}, and values of {values.spec.shape}. "
            "Write the file again."
        )
    assert isinstance(values.spec, DenseSpec)
    values.spec = replace(values.spec, missing=mask.astype(bool) if mask.any() else None)
    return values
