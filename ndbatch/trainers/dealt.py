"""A loader that accelerate has prepared.

accelerate keeps only a loader's dataset and batch sampler. It deals the sampler's batches out to
the ranks in turn, and asks the dataset for each. So the sampler gives positions in the epoch, and
the dataset answers with the next batch of an iterator that deals the same way, and reads ahead.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ndbatch import arguments
from ndbatch.loader import Loader, stream_of
from ndbatch.plan import Plan
from ndbatch.trainers.share import CYCLE, Share

# accelerate fetches one batch ahead, so `next(iter(loader))` takes this many.
_LOOKED_AT = 2


class _Deal(NamedTuple):
    """How accelerate divides an epoch."""

    parts: int = 1
    part: int = 0
    #: Whether it divides each batch among the ranks, and whether it evens them with filler.
    splits: bool = False
    evens: bool = False


class DealtEpochs:
    """With no state to save, the order follows from the trainer's number for the epoch."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._it: Loader[Any] | None = None
        self._deal = _Deal()
        self._loop: Iterator[Any] | None = None
        # The trainer's number for the epoch: now, and when the last loop started.
        self._named = self._last_named = 0
        # How often it was named before each. accelerate does so for every loop, and a user's own
        # `set_epoch` adds to that.
        self._namings = self._last_namings = 0
        self._undone = False

    @property
    def used(self) -> bool:
        """Whether it has been asked for a batch."""
        return self._it is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loop": None}

    def set_epoch(self, epoch: int) -> None:
        """Note the trainer's number for the epoch that comes next."""
        self._named = arguments.integer("epoch", epoch, 0)
        self._namings += 1

    def positions(self) -> Iterator[int]:
        """Return the positions of a new epoch. To drop them early ends the reading ahead."""
        self._loop = None
        ending = self._ending()
        next(ending)
        return itertools.chain(range(self._share.whole.size), ending)

    def batch(self, dataset: object, positions: Sequence[int]) -> Any:
        """Return the batch at these positions, for which `dataset` has been asked."""
        if self._loop is None:
            self._loop = self._started(dataset, positions[0])
        assert self._it is not None
        current = stream_of(self._it).current
        plan = current.epoch.plan
        expected = (current.taken * plan.parts + plan.part) * plan.batch_size
        # Beyond the end, accelerate fills up with positions from the start.
        if current.finished or (expected < plan.size and positions[0] != expected):
            raise RuntimeError(
                f"The loader's dataset was asked for position {positions[0]}, and {expected} comes "
                "next. It gives its batches only in order, to one loop at a time: use the loader "
                "itself, or what accelerate's prepare() makes of it."
            )
        return next(self._loop)

    def _ending(self) -> Iterator[int]:
        loop = self._begun = object()
        try:
            yield 0
        except GeneratorExit:
            if self._begun is loop:
                self._loop = None
            raise

    def _started(self, dataset: object, position: int) -> Iterator[Any]:
        deal, skipped = _asked_by_accelerate(dataset)
        before = None if self._it is None else stream_of(self._it).current
        if self._it is None or deal != self._deal:
            share = replace(self._share, asked=(deal.parts, deal.part))
            self._it, self._deal = share.under(_planned(share.whole, deal)), deal
        step = position // self._share.whole.batch_size if skipped is None else skipped
        number = self._named
        if before is None or number != self._last_named:
            self._undone = False
        elif step:  # The rest of an epoch, in the order that it has had.
            number = before.epoch.number
        elif not before.finished and self._namings <= self._last_namings:
            # accelerate does not count a loop that was left early.
            undo = before.taken <= _LOOKED_AT and (deal.parts > 1 or not self._undone)
            number, self._undone = before.epoch.number + CYCLE * (not undo), True
        self._last_named, self._last_namings, self._namings = self._named, self._namings, 0
        self._it.set_epoch(number)
        stream_of(self._it).skip_to(step)
        return iter(self._it)


def _planned(whole: Plan, deal: _Deal) -> Plan:
    tail = whole.tail if whole.tail == "discard" else "pad" if deal.evens else "keep"
    return replace(
        whole,
        batch_size=whole.batch_size // (deal.parts if deal.splits else 1),
        tail=tail,
        parts=deal.parts,
        part=deal.part,
        whole_batches=True,
        uneven=tail == "keep",
    )


def _asked_by_accelerate(dataset: object) -> tuple[_Deal, int | None]:
    """Return the deal of the prepared loader that is starting, and the batches that it skips."""
    state = sys.modules.get("accelerate.state")
    loader = state and state.GradientState().active_dataloader
    if loader is None or loader.dataset is not dataset:
        return _Deal(), None
    if hasattr(loader, "slice_fn") or getattr(loader, "use_stateful_dataloader", False):
        raise ValueError(
            "accelerate's dispatch_batches and use_stateful_dataloader cannot be exact with this "
            "loader. Leave them off: each rank reads its own rows, and resumes with "
            "set_epoch(epoch) and accelerator.skip_first_batches()."
        )
    sampler, skipped = loader.batch_sampler, 0
    while hasattr(sampler, "skip_batches"):
        sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
    if not hasattr(sampler, "num_processes"):
        return _Deal(), skipped
    how = sampler.split_batches, sampler.even_batches
    return _Deal(sampler.num_processes, sampler.process_index, *how), skipped
