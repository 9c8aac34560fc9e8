"""From the user's iterator, and what a trainer asks for, to an iterator of that trainer's own."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from ndbatch.adapters import open_adapter
from ndbatch.loader import Loader, arguments_of, replanned
from ndbatch.parts import found_parts
from ndbatch.plan import Plan

#: A loader that is read again within one of the trainer's epochs goes on by this many orders. Then
#: those of its next epochs are still free, and a resume can find them from their numbers alone.
CYCLE = 2**32
_UNDIVIDED = (
    "pass Lightning or Fabric use_distributed_sampler=False, or do not let accelerate prepare the "
    "loader"
)


@dataclass(frozen=True)
class Share:
    """The rows of `it` that one process gets."""

    it: Loader[Any]
    #: The number of parts and this one's index, if a trainer has said.
    asked: tuple[int, int] | None = None
    #: Whether every epoch is to have the same order, and whether that is each row's own.
    unshuffled: bool = False
    predicting: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.it, Loader) or arguments_of(self.it).backend == "mxnet":
            raise TypeError(
                f"it is a {type(self.it).__module__}.{type(self.it).__name__}. Pass an "
                "ndbatch.NDArrayIter, or for a dataset of samples an ndbatch.DataLoader."
            )
        plan, _, given, backend = arguments_of(self.it)
        if backend == "jax":
            raise ValueError("it has backend='jax', and torch needs tensors. Leave backend out.")
        if plan.tail == "roll_over":
            raise ValueError(
                f"A trainer counts the batches once, but {plan.tail_argument}='roll_over' makes "
                "some epochs longer. Use 'keep' or 'discard'."
            )
        if self.asked and self.asked[0] > 1 and plan.sampled is not None:
            raise ValueError(
                f"The trainer would divide your own {plan.sampled.argument}, whose order may "
                "differ between ranks. Use shuffle= or weights= instead. If it divides the rows "
                f"itself, {_UNDIVIDED}."
            )
        if self.asked and isinstance(given, tuple) and given != self.asked:
            raise ValueError(
                f"The trainer takes this process for part {self.asked[1]} of {self.asked[0]}, but "
                f"the iterator has num_parts={given[0]} and part_index={given[1]}. Leave those "
                f"out. If each rank has rows of its own, {_UNDIVIDED}."
            )

    @property
    def parts(self) -> tuple[int, int]:
        """The number of parts, and this one's index."""
        given = self.asked or arguments_of(self.it).parts
        found = found_parts() if isinstance(given, str) else given
        return found or (1, 0)

    @property
    def whole(self) -> Plan:
        """The plan for all parts together."""
        plan, seeded, *_ = arguments_of(self.it)
        if not seeded:  # A drawn seed would differ between ranks, and after a resume.
            plan = replace(plan, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
        if self.unshuffled or self.predicting:
            plan = replace(plan, shuffle=False, weights=None)
        return replace(plan, tail="keep", buckets=None) if self.predicting else plan

    def opened(self) -> Loader[Any]:
        """Return an iterator that has filler only where a rank would otherwise lack a batch."""
        parts, part = self.parts
        plan = replace(self.whole, parts=parts, part=part, uneven=self.predicting)
        kept = replace(plan, tail="keep")
        return self.under(kept if plan.tail == "pad" and kept.gives_every_part_rows else plan)

    def under(self, plan: Plan) -> Loader[Any]:
        """Return an iterator of torch tensors by another plan, with a position of its own."""
        keeps = arguments_of(self.it).backend == "torch"  # And so its device.
        return replanned(self.it, plan, None if keeps else open_adapter("torch", None))
