"""`View.encode`."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndbatch.arrays import Array
from ndbatch.sources.meaning import Categories
from ndbatch.views.fillna import gaps
from ndbatch.views.read import scan
from ndbatch.views.recipe import Recipe, abridged
from ndbatch.views.step import Block, Step

_CODES = np.dtype(np.int64)


def encoded(recipe: Recipe, categories: Any) -> Recipe:
    """Return the recipe as codes into `categories`, or into its own sorted values."""
    if recipe.kind != "dense" or recipe.dtype.kind not in "biufOSTU":
        raise TypeError(
            f"encode() cannot be applied to {recipe.name}, which is {recipe.outline}. "
            "Choose a dense column of strings, numbers or categories."
        )
    names = _sorted_values(recipe) if categories is None else _listed(categories)
    text = ".encode()" if categories is None else f".encode({abridged(names)})"
    code_of = {name: code for code, name in enumerate(names) if name is not None}
    own = recipe.categories
    if own and own.numbered and not any(isinstance(name, str) for name in names):
        own = None  # The list is of an enum's numbers.
    if recipe.dtype.kind == "f" and own is None:  # As float32, 0.1 is not 0.1.
        with np.errstate(over="ignore"):
            floats = {
                float(recipe.dtype.type(n)): c for n, c in code_of.items() if isinstance(n, float)
            }
        code_of = floats | code_of
    step = _Encode(own.name_of() if own else None, code_of)
    details = None if categories is None else names
    listed = Categories(names)
    return recipe.then(text, details, step=step, dtype=_CODES, categories=listed, nullable=False)


def _listed(categories: Any) -> list[Any]:
    if not isinstance(categories, Iterable) or isinstance(
        categories, str | bytes | set | frozenset
    ):
        raise TypeError(
            f"categories={categories!r:.80} is not a list. Pass the values in the order of their "
            "codes, such as another view's .categories."
        )
    names = [name.item() if isinstance(name, np.generic) else name for name in categories]
    for name, times in Counter(names).items():
        if times > 1 and name is not None:  # An enum has None at each unused code.
            raise ValueError(f"categories has {name!r} {times} times. List each value once.")
    return names


def _sorted_values(recipe: Recipe) -> list[Any]:
    step = _Collect(recipe.categories.name_of() if recipe.categories else None)
    collecting = {"dtype": _CODES, "categories": None, "nullable": False}
    deque(scan(recipe.ascending()[0].then("", step=step, **collecting)), 0)
    try:
        return sorted(step.found)
    except TypeError as error:
        raise TypeError(
            f"The values of {recipe.name} cannot be sorted ({error}). Pass encode() a list of them."
        ) from None


@dataclass(frozen=True, eq=False)
class _Coding(Step):
    #: What the values stand for, if they are codes already.
    name_of: dict[int, Any] | None

    def apply(self, block: Block) -> None:
        present = ~gaps(block)
        if self.name_of is not None and -1 not in self.name_of:
            present &= block.values != -1
        values = block.values[present]
        # Objects may be of types that cannot be sorted together.
        if values.dtype.kind in "OT" and self.name_of is None:
            found = self.codes(block.title, values.tolist())
        else:
            distinct, places = np.unique(values, return_inverse=True)
            names = distinct.tolist()
            if self.name_of is not None:
                names = [self._name(block.title, int(code), self.name_of) for code in names]
            found = self.codes(block.title, names)[places]
        block.values, block.missing = np.full(present.shape, -1, _CODES), None
        block.values[present] = found

    @staticmethod
    def _name(title: str, code: int, name_of: dict[int, Any]) -> Any:
        if code not in name_of:
            raise ValueError(
                f"{title} has the code {code}, which has no name for encode() to go by. Leave "
                "those rows out."
            )
        return name_of[code]

    @abstractmethod
    def codes(self, title: str, names: list[Any]) -> Array:
        """Return the code of each name."""


@dataclass(frozen=True, eq=False)
class _Encode(_Coding):
    code_of: dict[Any, int]

    def codes(self, title: str, names: list[Any]) -> Array:
        try:
            return np.fromiter(map(self.code_of.__getitem__, names), _CODES, len(names))
        except KeyError as error:
            raise ValueError(
                f"{title} has the value {error.args[0]!r:.80}, which is not among the "
                f"{len(self.code_of)} categories given to encode(). Add it to them, or leave those "
                "rows out."
            ) from None


@dataclass(frozen=True, eq=False)
class _Collect(_Coding):
    found: set[Any] = field(default_factory=set)

    def codes(self, title: str, names: list[Any]) -> Array:
        self.found.update(names)
        return np.zeros(len(names), _CODES)
