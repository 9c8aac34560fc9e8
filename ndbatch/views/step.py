"""What a view does to its values once they are gathered."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ndbatch.arrays import Array, Rows
from ndbatch.views.row_maps import ViewRows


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
