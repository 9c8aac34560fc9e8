"""`astype`, `fillna` and `encode`: the steps that a user adds to a view."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType, is_number, numpy_dtype
from ndbatch.casting import cast, filler, same_dtype
from ndbatch.sources.meaning import Categories
from ndbatch.views.finishing import Block, Step
from ndbatch.views.open import scan
from ndbatch.views.recipe import Recipe, abridged

# --------------------------------------------------------------------------------------------------
# `View.astype`.


def as_type(recipe: Recipe, value: Any) -> Recipe:
    """Return the recipe cast to a dtype, or with its text as `bytes`."""
    try:
        dtype, own = numpy_dtype(value), recipe.dtype
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"astype({value!r}) names no dtype ({error}). Use one such as 'float32'."
        ) from None
    if dtype == np.dtype(bytes) and own.kind in "OSTU":
        return recipe.then(".astype(bytes)", step=_AsBytes(), dtype=np.dtype(object))
    if value is not None and same_dtype(dtype, own):
        return recipe
    if value is None or not (is_number(dtype) and (is_number(own) or own.kind == "O")):
        remedy = (
            "Choose its fields by name first." if own.names else "For codes of text, use .encode()."
        )
        raise TypeError(
            f"astype({value!r}) cannot be applied to {recipe.name} of dtype {own}: only numbers "
            f"are cast, and text to bytes. {remedy}"
        )
    if own.kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"astype({value!r}) would drop the imaginary part of {recipe.name}. "
            "Use a complex dtype, or take .real or abs() in transform=."
        )
    if recipe.kind == "ragged":
        filler("pad_value", recipe.stored.outline.pad_value, dtype)
    nullable = recipe.nullable and dtype.kind in "biu"
    return recipe.then(
        f".astype({str(dtype)!r})", step=_Cast(dtype), dtype=dtype, nullable=nullable
    )


@dataclass(frozen=True, eq=False)
class _Cast(Step):
    dtype: DType

    def apply(self, block: Block) -> None:
        if block.missing is not None:
            block.values[block.missing] = 0  # What is stored there may not fit.
        remedy = "Give astype() a wider type or, for NaN, use .fillna(value) before it."
        block.values = cast(block.title, block.values, self.dtype, remedy)


class _AsBytes(Step):
    undecoded = True

    def apply(self, block: Block) -> None:
        values = block.values.astype(object, copy=False)
        if block.missing is not None:
            values[block.missing] = b""
        texts = values.reshape(-1).tolist()
        for text in texts:
            if not isinstance(text, str | bytes):
                raise TypeError(
                    f"{block.title} has the value {text!r:.80}, which is not text for "
                    "astype(bytes). If it stands for a missing one, use .fillna() first."
                )
        stored = (t.encode("utf-8", "surrogateescape") if isinstance(t, str) else t for t in texts)
        block.values = np.fromiter(stored, object, len(texts)).reshape(values.shape)


# --------------------------------------------------------------------------------------------------
# `View.fillna`, and finding missing values.


def filled(recipe: Recipe, value: Any) -> Recipe:
    """Return the recipe with `value` in place of missing values and NaN."""
    text = f".fillna({value!r})"
    categories = recipe.categories
    name_of = categories.name_of() if categories else {}
    if categories and (isinstance(value, str) or not categories.numbered):
        if (code := next((code for code, name in name_of.items() if name == value), None)) is None:
            raise ValueError(
                f"value={value!r} is not one of the categories of {recipe.name}. Add it first, "
                f"with .encode([*v.categories, {value!r}])."
            )
        value = code
    step = _Fill(held("value", value, recipe.dtype), bool(categories) and -1 not in name_of)
    return recipe.then(text, step=step, nullable=False)


def held(argument: str, value: Any, dtype: DType) -> Array:
    """Return the user's `value` for padding or filling as `dtype`, which must hold it."""
    if is_number(dtype):
        return filler(argument, value, dtype)
    array = np.empty((), dtype)
    kinds = {"U": str, "T": str, "S": bytes, "M": np.datetime64, "m": np.timedelta64}
    if dtype.kind == "O" or isinstance(value, kinds.get(dtype.kind, ())):
        array[()] = value
        if dtype.kind == "O" or array[()] == value or array[()] != array[()]:
            return array
    remedy = (
        "Choose its fields by name first."
        if dtype.names
        else f"Pass a {kinds.get(dtype.kind, object).__name__} that it holds."
    )
    raise TypeError(f"{argument}={value!r} cannot be held by the dtype {dtype}. {remedy}")


def gaps(block: Block) -> Array:
    """Return where a block has no value: by its mask, or as NaN, None or pandas' NA."""
    values = block.values
    if values.dtype.kind == "O":
        found = np.fromiter(map(_is_gap, values.flat), bool, values.size).reshape(values.shape)
    else:
        found = values != values
    return found if block.missing is None else found | block.missing


def _is_gap(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


@dataclass(frozen=True, eq=False)
class _Fill(Step):
    value: Array
    #: Whether the values are a categorical's codes, in which -1 is a missing one.
    of_codes: bool = False

    def apply(self, block: Block) -> None:
        where = gaps(block) | (block.values == -1) if self.of_codes else gaps(block)
        np.copyto(block.values, self.value, where=where)
        block.missing = None


# --------------------------------------------------------------------------------------------------
# `View.encode`.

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
