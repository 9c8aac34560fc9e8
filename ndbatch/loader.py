"""What the two front doors share: the members for epochs, parts and checkpoints."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ndbatch import arguments, trainer_warnings
from ndbatch.adapters import Adapter
from ndbatch.arrays import Rows
from ndbatch.parts import found_parts, given_parts, group_parts, warn_of_tasks
from ndbatch.plan import Epoch, Plan
from ndbatch.stream import Batches, Cursor, Stream

B = TypeVar("B")
_Self = TypeVar("_Self", bound="Loader[Any]")


class Loader(ABC, Generic[B]):
    """Epochs of batches of type `B`, by a `plan` for one part that is divided here."""

    def __init__(
        self, plan: Plan, seeded: bool, adapter: Adapter, num_parts: Any, part_index: Any
    ) -> None:
        self._whole, self._seeded, self._adapter = plan, seeded, adapter
        parts = given_parts(num_parts, part_index) or group_parts()
        # Without a group yet, one part stands in, and refuses bad arguments now.
        self._settled, self._used_alone = parts is not None, False
        self._current = self._divided(*(parts or (1, 0)))

    @abstractmethod
    def _open(self, plan: Plan) -> tuple[Plan, Batches[B]]:
        """Return the plan as it is to be read, and what reads it."""

    @property
    def num_data(self) -> int:
        """The number of rows iterated, by all parts together."""
        return self._current.current.epoch.order.size

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self._current.current.epoch.number

    @property
    def idx(self) -> Rows:
        """This part's source rows for the current epoch, in delivery order and without filler."""
        return self._stream.current.epoch.all_rows()

    @property
    def sampler(self) -> Any:
        """What Lightning calls `set_epoch` on."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> Any:
        """`None`. Lightning looks for it."""
        return None

    def __len__(self) -> int:
        """The batches in the epoch that a loop is in, or else in the one that it would run."""
        return len(self._stream)

    def __iter__(self) -> Iterator[B]:
        return self._cursor(1)

    def repeat(self, epochs: int | None = None) -> Iterator[B]:
        """Return one loop over `epochs` epochs, or over epochs without end."""
        epochs = None if epochs is None else arguments.integer("epochs", epochs, 0)
        return self._cursor(epochs)

    def next(self) -> B:
        """Take the next batch. At the end, raise StopIteration until the next epoch is started."""
        return self._stream.take()

    def __next__(self) -> B:
        return self.next()

    def peek(self) -> B:
        """Return a copy of what `next()` would, without taking it."""
        return self._stream.peek()

    def reset(self) -> None:
        """Start the next epoch, if a batch was taken since the last reset or load."""
        self._current.reset()

    def hard_reset(self) -> None:
        """Leave an epoch that is under way, and drop any rows that were rolled over."""
        self._current.hard_reset()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, as an unbroken run would have had it."""
        self._stream.set_epoch(arguments.integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batches taken, as plain values. All parts give the same."""
        return self._stream.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with its seed. If it is refused, nothing changes."""
        self._stream.load(state, self._check)
        trainer_warnings.after_load(self._current, state)

    def close(self) -> None:
        """End the workers, and let go of the buffers. Your own files stay open."""
        self._settled = True
        self._current.close()

    def __copy__(self: _Self) -> _Self:
        """Return one that shares the inputs, and goes on from this position by itself."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _current=copy.copy(self._current))
        return twin

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _stream(self) -> Stream[B]:
        # The question stays open while there is no group, or a look at the iterator before the
        # group is started would leave every rank reading every row.
        if not self._settled and (parts := found_parts()):
            alone, divided = self._current, self._current
            if parts != (1, 0):
                divided = self._divided(*parts)
                alone.pass_for_loop().pause()
                state = alone.save() | ({} if self._seeded else {"seed": 0})
                if state["epoch"] or state["position"]:
                    divided.load(state, self._check)
            self._current, self._settled = divided, True
        elif not (self._settled or self._used_alone):
            self._used_alone = True
            warn_of_tasks()
        return self._current

    def _cursor(self, epochs: int | None) -> Iterator[B]:
        return Cursor(self._stream, epochs)

    def _check(self, epoch: Epoch) -> None:
        self._adapter.accept_rows(epoch.batch_sizes, 0)

    def _divided(self, parts: int, part: int) -> Stream[B]:
        plan = replace(self._whole, parts=parts, part=part)
        if parts > 1 and plan.sampled is not None:
            raise ValueError(
                f"num_parts={parts} cannot divide your own {plan.sampled.argument}, whose order "
                "may differ between ranks. Use shuffle= or weights= instead, or have the sampler "
                "divide the rows and leave num_parts out."
            )
        if parts > 1 and not self._seeded:
            if plan.random:
                raise ValueError(
                    f"num_parts={parts} draws rows at random with seed=None, so the parts would "
                    "disagree on the order. Pass the same seed= on every rank."
                )
            plan = replace(plan, seed=0)  # A drawn one would make the parts' states differ.
        return Stream(*self._open(plan))

    def _repr(self, summary: str) -> str:
        plan = self._current.current.epoch.plan
        if plan.parts > 1:
            summary += f", num_parts={plan.parts}, part_index={plan.part}"
        state = "closed" if self._current.closed else f"epoch={self.epoch}"
        return f"<{type(self).__name__} {summary}, {state}>"


def stream_of(loader: Loader[B]) -> Stream[B]:
    """Return the owner of a loader's position. This is for the package's own use."""
    return loader._stream


class _Sampler:
    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        trainer_warnings.before_epoch(self._loader._stream, epoch)
        self._loader.set_epoch(epoch)
