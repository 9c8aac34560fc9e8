"""One list of categories for pieces that are joined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndbatch.lazy import cached_property
from ndbatch.sources.meaning import Categories
from ndbatch.sources.wrappers import Recoding


@dataclass(frozen=True, eq=False)
class Renumbering:
    """The categories of each piece, and those of the join."""

    each: Sequence[Categories | None]
    categories: Categories
    #: Whether the lists differ, so that every piece gets new codes.
    needed: bool

    @classmethod
    def of(
        cls, titles: Sequence[str], each: Sequence[Categories | None], by_position: bool
    ) -> Renumbering | None:
        """Return it for pieces of which any has categories. The others hold plain numbers."""
        if not (named := [categories for categories in each if categories]):
            return None
        joined = replace(
            named[0],
            numbered=all(categories.numbered for categories in named),
            arbitrary=any(categories.arbitrary for categories in named),
        )
        if all(categories == joined for categories in named):
            return cls(each, joined, False)
        if len(named) < len(each) and not by_position:
            other = next(n for n, categories in enumerate(each) if categories not in (None, joined))
            raise ValueError(
                f"{titles[each.index(joined)]} and {titles[other]} give their categories different "
                f"codes, so it is unclear what the numbers of {titles[each.index(None)]} stand "
                "for. concat() those two first, and then this one if it has their codes."
            )
        names = dict.fromkeys(name for each in named for name in each.name_of().values())
        return cls(each, replace(joined, names=list(names), unlisted=()), True)

    def of_piece(self, title: str, place: int, gaps: Sequence[int] = ()) -> Recoding | None:
        """Return what gives one piece the joined codes, unless it has those. `gaps` become -1."""
        if not self.needed or (own := self.each[place]) is None:
            return None
        codes = {code: self._code_of[name] for code, name in own.name_of().items()}
        return Recoding.of(title, dict.fromkeys([-1, *gaps], -1) | codes, np.dtype(np.int64))

    @cached_property
    def _code_of(self) -> dict[Any, int]:
        return {name: code for code, name in enumerate(self.categories.names)}
