"""What `ndbatch.torch.DataLoader` does for each kind of trainer. Nothing here imports one."""

from __future__ import annotations

import gc
import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ndbatch import arguments
from ndbatch.backends import open_adapter
from ndbatch.loader import (
    LIGHTNING,
    Loader,
    arguments_of,
    found_parts,
    replanned,
    stream_of,
    unused_state,
)
from ndbatch.plan import Plan

# --------------------------------------------------------------------------------------------------
# From the user's iterator, and what a trainer asks for, to an iterator of that trainer's own.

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
            plan = replace(plan, shuffle=False, epoch_size=None, groups=None, weights=None)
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


# --------------------------------------------------------------------------------------------------
# The position of a loader that is iterated itself: by Lightning, by Fabric or by hand.

# In a state: the last epoch that the trainer had named and the order that it got, if there is one.
_NAMED = "trainer_epoch"


class Epochs:
    """It opens its iterator only when that is needed, since a trainer may rebuild the loader.

    One rank may read more than another. So the order of a named epoch follows only from the names.
    """

    def __init__(self, share: Share, earlier: Epochs | None = None) -> None:
        self.share = share
        self._it: Loader[Any] | None = None
        self._length: int | None = None
        self._named: int | None = None
        self._order = 0
        # A state that was loaded, until another epoch is started.
        self._loaded: Mapping[str, Any] | None = None
        #: The loops that have been made and not started. Lightning makes its first before it names
        #: the epoch.
        self.unstarted = 0
        # Whether a loop was made since the last load, and whether one was made before it.
        self._looped = self._rolled_back = False
        # Whether no epoch has been named since that load.
        self._resuming = False
        # Whether a look at the first batch has been undone in this named epoch.
        self._undone = False
        # The loader that a trainer has made in place of this one.
        self._successor: Epochs | None = None
        if not (share.predicting or share.unshuffled):
            if state := earlier._waiting() if earlier else unused_state(share.it):
                self._note(state)
            if earlier:
                earlier._successor = self

    @property
    def untouched(self) -> bool:
        """Whether no state is waiting to be resumed."""
        return self._waiting() is None

    def __len__(self) -> int:
        self._length = len(self._opened())
        return self._length

    def loop(self) -> Iterator[Any]:
        """Return a loop over the next epoch, or over the rest of one that was loaded."""
        self._looped, self._successor = True, None
        self.unstarted += 1
        return _Loop(self)

    def started(self) -> Loader[Any]:
        """Return the iterator, at the position for a loop that is taking its first batch."""
        self.unstarted = max(0, self.unstarted - 1)
        current = stream_of(it := self._opened()).current
        number = current.epoch.number
        if not current.begun:
            if self._named is not None and not current.taken and number % CYCLE > self._order:
                self._go_to(number - 1 + CYCLE)  # It was saved between two cycles.
        elif self._only_looked() and (current.epoch.plan.parts > 1 or not self._undone):
            self._undone = True
            self._go_back(number)
        else:
            self._go_to(number + (1 if self._named is None else CYCLE))
        return it

    def set_epoch(self, epoch: int) -> None:
        """Start the trainer's `epoch`. Another number than the last gets an order that is new."""
        epoch, named = arguments.integer("epoch", epoch, 0), self._named
        if self._resuming and (state := self._waiting()) is not None:
            self._resume(epoch, state)
        elif epoch != named:
            self._order = epoch if named is None else max(epoch, self._order + 1)
            self._undone = False
            self._go_to(self._order)
        elif self._it is not None and self.share.parts[0] > 1:
            self._go_back(self._order)
        self._named, self._resuming, self.unstarted = epoch, False, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the position. An order of the user's own can be resumed only between epochs."""
        if self._successor is not None:
            return self._successor.state_dict()
        it = self._opened()
        named = {_NAMED: None if self._named is None else [self._named, self._order]}
        if self.share.whole.sampled is None:
            return it.state_dict() | named
        current = stream_of(it).current
        taken = 0 if current.finished else current.taken
        return {"epoch": it.epoch + current.finished, "batches": taken} | named

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, unless that changes a length which has been asked for."""
        if not _is_sound(state):
            raise ValueError(
                f"The state is malformed: {state!r:.200}. Pass what state_dict() returned, whole."
            )
        if self._successor is not None:
            self._successor.load_state_dict(state)
        elif self._it is not None:
            self._load(self._it, state)
        else:
            self.check(state)
        self._note(state)

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise if a state would be refused."""
        self._load(self.share.opened(), state)

    def _note(self, state: Mapping[str, Any]) -> None:
        self._named, self._order = state.get(_NAMED) or (None, state["epoch"])
        self._loaded, self._resuming, self._undone = state, True, False
        self._rolled_back, self._looped = self._looped, bool(self.unstarted)

    def _resume(self, epoch: int, state: Mapping[str, Any]) -> None:
        """Take the first name after a load, which mostly stands for the loaded position."""
        later = epoch > (self._order if self._named is None else self._named)
        # Lightning makes its loop first, and after `max_steps` gives the rest of an epoch the next
        # number. Fabric's number only counts its loops, and runs on if an earlier state is loaded.
        if later and not (state["batches"] if self._looped else self._rolled_back):
            self._order = max(epoch, self._order + 1)
            if state["epoch"] != self._order:
                self._go_to(self._order)
                return
        elif not state["batches"] and not (self._looped and epoch == self._named):
            self._order = state["epoch"] % CYCLE
        self._go_back(state["epoch"])

    def _waiting(self) -> Mapping[str, Any] | None:
        if self._loaded is None or self._it is None:
            return self._loaded
        return self._loaded if self._only_looked() else None

    def _only_looked(self) -> bool:
        """Say whether the epoch has had no more than a `next(iter(loader))`."""
        current = stream_of(self._opened()).current
        return current.taken <= current.epoch.first + (not current.finished)

    def _go_to(self, number: int) -> None:
        if self._it is not None or self._loaded is not None:
            self._opened().set_epoch(number)
        self._loaded = None

    def _go_back(self, number: int) -> None:
        """Undo what has been read since the load, or else since order `number` was started."""
        if (state := self._waiting()) is None:
            self._go_to(number)
        elif self._it is not None and stream_of(self._it).current.begun:
            self._load(self._it, state)

    def _load(self, it: Loader[Any], state: Mapping[str, Any]) -> None:
        if self.share.whole.sampled is not None and not state["batches"]:
            it.set_epoch(state["epoch"])
            return
        rest = stream_of(it).restored(state)
        if self._length not in (None, rest.batches):
            raise ValueError(
                f"The state makes this epoch {rest.batches} batches long, and the trainer has "
                f"already counted {self._length}, so it would skip rows. Keep batch_size times "
                f"the number of processes at {state['global_batch_size']}, or resume from the "
                "end of an epoch."
            )
        it.load_state_dict(state)

    def _opened(self) -> Loader[Any]:
        # Under num_parts="auto", a group may have been started since.
        if self._it is None or _parts_of(self._it) != self.share.parts:
            it, self._length = self.share.opened(), None
            if self._loaded is not None:
                self._load(it, self._loaded)
            elif self._named is not None:
                it.set_epoch(self._order)
            self._it = it
        return self._it


def _parts_of(it: Loader[Any]) -> tuple[int, int]:
    plan = stream_of(it).current.epoch.plan
    return plan.parts, plan.part


def _is_sound(state: Any) -> bool:
    """The iterator checks the rest of it."""
    named = (state.get(_NAMED) or (0, 0)) if isinstance(state, Mapping) else None
    if not isinstance(named, list | tuple) or len(named) != 2:
        return False
    numbers = (*named, state.get("epoch"), state.get("batches"))
    return all(type(each) is int and each >= 0 for each in numbers)


class _Loop:
    """It finds its position at its first batch, since Lightning makes it before it names it."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> _Loop:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._stream = stream_of(it := self._epochs.started())
            self._batches, self._pass = iter(it), self._stream.pass_for_loop()
        elif self._pass is not self._stream.current and not self._pass.finished:
            raise RuntimeError(
                "This loop was overtaken: set_epoch(), a load or another loop has moved the "
                "loader's one position. Give each loop, such as those for training and for "
                "validation, an ndbatch.torch.DataLoader of its own."
            )
        return next(self._batches)


# --------------------------------------------------------------------------------------------------
# A loader that accelerate has prepared.
#
# accelerate keeps only a loader's dataset and batch sampler. It deals the sampler's batches out to
# the ranks in turn, and asks the dataset for each. So the sampler gives positions in the epoch, and
# the dataset answers with the next batch of an iterator that deals the same way, and reads ahead.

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


# --------------------------------------------------------------------------------------------------
# The states that Lightning has read from a checkpoint, and has not handed to their loaders.
#
# It hands them over only while it sets the loaders up. A model that reads
# `trainer.estimated_stepping_batches`, as for a schedule, has that done before they are read.


def recover_state(dataset: object, check: Callable[[Any], None]) -> None:
    """Have a fit that is starting to read the loader of `dataset` load them, if it resumes."""
    modules = (sys.modules.get(f"{name}.loops.fit_loop") for name in LIGHTNING)
    if not (classes := {module._FitLoop for module in modules if module}):
        return
    for loop in _fit_loops(classes):
        loaders = getattr(loop._combined_loader, "flattened", ())
        stateful = (each for each in loaders if hasattr(each, "load_state_dict"))
        states = getattr(loop, "_combined_loader_states_to_load", ())  # From Lightning 2.2 on.
        for loader, state in zip(stateful, states, strict=False):
            if getattr(loader, "dataset", None) is dataset and loop.trainer.training:
                if loop.restarting:
                    loop._load_combined_loader_states()
                elif not loop.epoch_loop.batch_progress.is_last_batch:  # A stop has cut it short.
                    check(state)
                return


def _fit_loops(classes: set[type]) -> Iterator[Any]:
    """Lightning gives a loader no way to its trainer, so look where one can be found."""
    # The collector does not list what `gc.freeze()` has hidden. A fit on the main thread has this.
    for handler in getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", ()):
        trainer = getattr(getattr(handler, "__self__", None), "trainer", None)
        if type(loop := getattr(trainer, "fit_loop", None)) in classes:
            yield loop
    yield from [each for each in gc.get_objects() if type(each) in classes]
