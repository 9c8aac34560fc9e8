"""The position of a loader that is iterated itself: by Lightning, by Fabric or by hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ndbatch import arguments
from ndbatch.loader import Loader, stream_of, unused_state
from ndbatch.trainers.share import Share

# In a state: the last epoch that the trainer had named, if any.
_NAMED = "trainer_epoch"
# A loader that is cycled within the trainer's epoch goes on by this many epochs. Lightning loads no
# state from the end of an epoch, so the orders of the next must follow from its number alone.
_CYCLE = 2**32


class Epochs:
    """It opens its iterator only when that is needed, since a trainer may rebuild the loader."""

    def __init__(self, share: Share, earlier: Epochs | None = None) -> None:
        self.share = share
        self._it: Loader[Any] | None = None
        self._named = 0
        self._length: int | None = None
        # A state that was loaded, until a loop starts from it. Nothing else is taken over: ranks
        # that had looked at different batches would disagree on the order.
        self._loaded: Mapping[str, Any] | None = None
        self._looped = self._rolled_back = False
        # Whether an epoch has been named since the last batch. `None` until one ever is.
        self._told: bool | None = None
        # The loader that a trainer has made in place of this one.
        self._successor: Epochs | None = None
        if not (share.predicting or share.unshuffled):
            if state := earlier._loaded if earlier else unused_state(share.it):
                self._note(state)
            if earlier:
                earlier._successor = self

    @property
    def untouched(self) -> bool:
        """Whether no state is waiting to be resumed."""
        return self._loaded is None

    def __len__(self) -> int:
        self._length = len(self._opened())
        return self._length

    def loop(self) -> Iterator[Any]:
        """Return a loop over the next epoch, or over the rest of one that was loaded."""
        it = self._opened()
        if self._told is False:
            number = (current := stream_of(it).current).epoch.number
            if current.begun:
                it.set_epoch(number + _CYCLE)
            elif not current.taken and number % _CYCLE > self._named:  # It was saved at an end.
                it.set_epoch(number - 1 + _CYCLE)
        self._looped, self._rolled_back, self._loaded, self._successor = True, False, None, None
        return map(self._taken, it)

    def set_epoch(self, epoch: int) -> None:
        """Start the trainer's `epoch`, in an order that this loader has not had yet."""
        epoch, self._told = arguments.integer("epoch", epoch, 0), True
        # Fabric's number only counts its loops, and runs on when an earlier state is loaded.
        forward = epoch > self._named and not self._rolled_back
        if forward and (self._it is not None or self._loaded is not None):
            current = stream_of(it := self._opened()).current
            # After `max_steps`, Lightning gives the rest of an epoch the next number.
            if not (self._looped and current.taken and not current.begun):
                it.set_epoch(max(epoch, current.epoch.number % _CYCLE + bool(current.taken)))
        self._named = epoch if self._rolled_back else max(epoch, self._named)

    def state_dict(self) -> dict[str, Any]:
        """Return the position. An order of the user's own can be resumed only between epochs."""
        if self._successor is not None:
            return self._successor.state_dict()
        it, named = self._opened(), {_NAMED: None if self._told is None else self._named}
        if self.share.whole.sampled is None:
            return it.state_dict() | named
        current = stream_of(it).current
        taken = 0 if current.finished else current.taken
        return {"epoch": it.epoch + current.finished, "batches": taken} | named

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, unless that changes a length which has been asked for."""
        if self._successor is not None:
            self._successor.load_state_dict(state)
        elif self._it is not None:
            self._load(self._it, state)
        else:
            self._load(self.share.opened(), state)  # To refuse a bad one now.
        self._note(state)

    def _note(self, state: Mapping[str, Any]) -> None:
        named = state.get(_NAMED)
        self._named, self._told = (state["epoch"], None) if named is None else (int(named), False)
        self._loaded, self._rolled_back = state, self._looped

    def _taken(self, batch: Any) -> Any:
        self._told = self._told and False  # Lightning makes its first loop before it names it.
        return batch

    def _load(self, it: Loader[Any], state: Mapping[str, Any]) -> None:
        if self.share.whole.sampled is not None and not state["batches"]:
            it.set_epoch(state["epoch"])
        else:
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
        plan = None if self._it is None else stream_of(self._it).current.epoch.plan
        # Under num_parts="auto", a group may have been started since.
        if self._it is None or plan is None or (plan.parts, plan.part) != self.share.parts:
            it, self._length = self.share.opened(), None
            if self._loaded is not None:
                self._load(it, self._loaded)
            elif self._named:
                it.set_epoch(self._named)
            self._it = it
        return self._it
