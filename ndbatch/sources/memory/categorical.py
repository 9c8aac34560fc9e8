"""Categoricals. Their codes take a byte or two a row, so they are held in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ndbatch.arrays import Array, Rows
from ndbatch.columns import Dense, DenseSpec
from ndbatch.sources.meaning import Categories, Meaning
from ndbatch.sources.protocol import Hints, Source


class CategoricalSource(Source):
    """int64 codes into a list of `count` names, with -1 for a missing value."""

    def __init__(self, title: str, codes: Array, count: int, route: str) -> None:
        plain = codes.ndim == 1 and codes.dtype.kind in "iu"
        if not plain or codes.min(initial=0) < -1 or (codes >= count).any():
            raise ValueError(
                f"{title} does not hold one code a row from -1 to {count - 1}, as its categories "
                "require. Write it again."
            )
        spec = DenseSpec(codes.shape, np.dtype(np.int64))
        super().__init__(spec, Hints(route, in_memory=True, stable=True), reads=())
        self._codes, self._count = codes.astype(np.min_scalar_type(-count - 1)), count

    @classmethod
    def named(cls, title: str, codes: Array, categories: Categories) -> CategoricalSource:
        """Return a table's column."""
        source = cls(title, codes, len(categories.names), "in memory")
        source.meaning = Meaning(categories)
        return source

    @classmethod
    def join(cls, sources: Sequence[CategoricalSource]) -> CategoricalSource:
        """Join several that have the same codes end to end."""
        codes = np.concatenate([source._codes for source in sources])
        return cls("", codes, max(source._count for source in sources), sources[0].hints.route)

    def recoded(self, recode: Callable[[Array], Array]) -> CategoricalSource:
        """Return the same rows with other codes."""
        table = recode(np.append(np.arange(self._count), -1))
        count = int(table.max()) + 1
        codes = table.astype(np.min_scalar_type(-count - 1))[self._codes]
        return CategoricalSource("", codes, count, self.hints.route)

    def take(self, rows: Rows) -> Dense:
        return Dense(self._codes.take(rows).astype(np.int64))
