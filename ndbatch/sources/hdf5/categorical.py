"""Categoricals. Their codes take a byte or two a row, so they are read whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.sources.base import DirectSource
from ndbatch.sources.hdf5.handle import Handle
from ndbatch.sources.hdf5.library import decoded


class CategoricalSource(DirectSource):
    """int64 codes into `categories`, with -1 for a missing value."""

    route = "HDF5 categorical, with its codes held in memory"
    categories: list[Any]

    def __init__(self, codes: Array, categories: list[Any]) -> None:
        self._codes = codes.astype(np.min_scalar_type(-len(categories) - 1), copy=False)
        self.shape, self.dtype, self.categories = codes.shape, np.dtype(np.int64), categories

    @classmethod
    def read(cls, title: str, codes: Handle, names: Handle) -> CategoricalSource:
        """Read one from its two datasets."""
        values = codes.read(())
        categories = [decoded(n) if isinstance(n, bytes) else n for n in names.read(()).tolist()]
        plain = values.ndim == 1 and values.dtype.kind in "iu"
        if not plain or values.min(initial=0) < -1 or (values >= len(categories)).any():
            raise ValueError(
                f"{title}, {codes}, does not hold one code a row from -1 to {len(categories) - 1}, "
                "as its categories require. Write the file again."
            )
        return cls(values, categories)

    @classmethod
    def join(cls, parts: list[CategoricalSource]) -> CategoricalSource:
        """Join several end to end, numbering their categories in order of first appearance."""
        names = list(dict.fromkeys(name for part in parts for name in part.categories))
        code_of = {name: code for code, name in enumerate(names)}
        narrow = np.min_scalar_type(-len(names) - 1)
        tables = [np.array([*map(code_of.get, part.categories), -1], narrow) for part in parts]
        codes = [table[part._codes] for table, part in zip(tables, parts, strict=True)]
        return cls(np.concatenate(codes), names)

    def take(self, rows: Rows) -> Array:
        return self._codes.take(rows).astype(np.int64)
