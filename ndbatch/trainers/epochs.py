"""The position of a loader that is iterated itself: by Lightning, by Fabric or by hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ndbatch import arguments
from ndbatch.loader import Loader, stream_of, unused_state
from ndbatch.trainers.share import CYCLE, Share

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
