"""What the two front doors share: the members for epochs, parts and checkpoints."""

from __future__ import annotations

import copy
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from ndbatch import arguments
from ndbatch.arrays import Rows
from ndbatch.backends import Adapter
from ndbatch.batch import register_with_jax
from ndbatch.plan import Epoch, Plan
from ndbatch.stats import Stats
from ndbatch.stream import Batches, Cursor, Stream

# --------------------------------------------------------------------------------------------------
# The `num_parts` and `part_index` arguments, and asking a process group for them.

# What srun, Open MPI, MPICH and its kin, and MVAPICH tell each task. SLURM_NTASKS is not here,
# because the one process of a batch script has it too.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


#: What the user said: the number of parts and this one's index, "auto", or nothing.
Given = tuple[int, int] | str | None


def given_parts(num_parts: Any, part_index: Any) -> Given:
    """Return the two arguments, checked."""
    part = arguments.integer("part_index", part_index, 0)
    if isinstance(num_parts, str):
        if num_parts != "auto":
            raise ValueError(f"num_parts={num_parts!r} is unknown. Pass a number, or 'auto'.")
        if part:
            raise ValueError(
                f"part_index={part} cannot go with num_parts='auto', which finds it too. "
                "Give both as numbers, or leave part_index out."
            )
        return num_parts
    parts = 1 if num_parts is None else arguments.integer("num_parts", num_parts, 1)
    if part >= parts:
        raise ValueError(
            f"part_index={part} is out of range for num_parts={parts}. "
            "Pass the number of processes as num_parts, and a smaller part_index, from 0."
        )
    return None if num_parts is None else (parts, part)


def group_parts() -> tuple[int, int] | None:
    """Return the size of the initialised process group and our rank, if there is such a group."""
    if len(found := _groups()) > 1:
        raise RuntimeError(
            "num_parts='auto' found groups of both torch and JAX, which disagree on "
            f"(size, rank): {sorted(found)}. Pass num_parts and part_index as numbers."
        )
    return found.pop() if found else None


def _groups() -> set[tuple[int, int]]:
    # A framework that was never imported has no group.
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    found = set()
    if torch and torch.is_available() and torch.is_initialized():
        found.add((torch.get_world_size(), torch.get_rank()))
    if jax and jax.distributed.is_initialized():
        found.add((jax.process_count(), jax.process_index()))
    return found


def found_parts() -> tuple[int, int] | None:
    """As `group_parts`, but a launcher's ranks must have started their group by now."""
    if (group := group_parts()) is None and (size := _count("WORLD_SIZE")) > 1:
        raise RuntimeError(
            f"num_parts='auto' found no process group, but WORLD_SIZE is {size}, so every rank "
            "would read every row. Call torch.distributed.init_process_group() or "
            "jax.distributed.initialize() before the iterator's first use, len() included."
        )
    if group is None and (name := next((n for n in _TASK_COUNTS if _count(n) > 1), None)):
        raise RuntimeError(
            f"num_parts='auto' found no process group, but {name} is {_count(name)}, so every task "
            "would read every row. Start the group first, or pass the number of tasks as num_parts "
            "and this one's as part_index. If the tasks are independent, pass num_parts=1."
        )
    return group


@dataclass(frozen=True)
class RepeatGuard:
    """Refuses a loop that other processes would run too, where no number of parts is given."""

    #: Whether `num_parts` is "auto", which divides the rows among a group.
    auto: bool
    #: The process that built the iterator.
    pid: int

    def __call__(self) -> None:
        loaders = sys.modules.get("torch.utils.data")
        if loaders and self.pid != os.getpid() and loaders.get_worker_info() is not None:
            raise RuntimeError(
                "Each worker of torch's DataLoader has a copy of this iterator, which num_parts "
                "does not divide, so each would give every row. In place of torch's, use "
                "ndbatch.torch.DataLoader(it), and give the iterator num_workers."
            )
        if not self.auto and (size := max(_groups(), default=(1, 0))[0]) > 1:
            raise RuntimeError(
                f"This process is one of a group of {size}, and the iterator has no num_parts, so "
                "every rank would read every row. Pass num_parts='auto' to divide the rows, or "
                "num_parts=1 if this rank is to read all of its own. For a trainer, use "
                "ndbatch.torch.DataLoader(it)."
            )


def _count(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


B = TypeVar("B")
_Self = TypeVar("_Self", bound="Loader[Any]")
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


class Loader(ABC, Generic[B]):
    """Epochs of batches of type `B`, by a `plan` for one part that is divided here."""

    def __init__(
        self, plan: Plan, seeded: bool, adapter: Adapter, num_parts: Any, part_index: Any
    ) -> None:
        self._whole, self._seeded, self._adapter = plan, seeded, adapter
        self._given = given = given_parts(num_parts, part_index)
        numbered = isinstance(given, tuple) or plan.sampled is not None
        self._guard = None if numbered else RepeatGuard(given == "auto", os.getpid())
        register_with_jax()
        parts = group_parts() if isinstance(given, str) else given or (1, 0)
        # Without a group yet, one part stands in, and refuses bad arguments now.
        self._settled = parts is not None
        self._current = self._divided(*(parts or (1, 0)))

    @abstractmethod
    def _open(self, plan: Plan) -> tuple[Plan, Batches[B]]:
        """Return the plan as it is to be read, and what reads it."""

    def _deliver_by(self, adapter: Adapter) -> None:
        """Take another backend, before the next `_open`."""
        self._adapter = adapter

    @property
    def num_data(self) -> int:
        """The number of rows in an epoch, for all parts together."""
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
        """An object with `set_epoch`, for loops that were written for torch's loader."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> Any:
        """`None`. Every loop of Lightning's reads it, so once that is imported it is an error."""
        if not sys.modules.keys().isdisjoint(LIGHTNING):
            raise TypeError(
                f"Lightning neither divides nor resumes this {type(self).__name__} exactly. "
                "Give it ndbatch.torch.DataLoader(it) instead."
            )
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

    def stats(self) -> Stats:
        """Return the work done since construction.

        The keys are `chunks_decoded`, `bytes_read`, `seconds_waiting` and `scratch_bytes`, which
        is the most that was in scratch files at once.
        """
        return self._current.counters.stats()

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
                divided.counters = alone.counters
                alone.pass_for_loop().pause()
                state = alone.save() | ({} if self._seeded else {"seed": 0})
                if state["epoch"] or state["position"]:
                    divided.load(state, self._check)
            self._current, self._settled = divided, True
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
        return Stream(*self._open(plan), self._guard)

    def _repr(self, summary: str) -> str:
        plan = self._current.current.epoch.plan
        if plan.parts > 1:
            summary += f", num_parts={plan.parts}, part_index={plan.part}"
        state = "closed" if self._current.closed else f"epoch={self.epoch}"
        return f"<{type(self).__name__} {summary}, {state}>"


# What follows is for the package's own use.


def stream_of(loader: Loader[B]) -> Stream[B]:
    """Return the owner of a loader's position."""
    return loader._stream


class Arguments(NamedTuple):
    """What the user built a loader with."""

    #: The plan for all parts together.
    plan: Plan
    seeded: bool
    parts: Given
    backend: str


def arguments_of(loader: Loader[Any]) -> Arguments:
    """Return what the user built a loader with."""
    return Arguments(loader._whole, loader._seeded, loader._given, loader._adapter.name)


def unused_state(loader: Loader[Any]) -> dict[str, Any] | None:
    """Return a state that was loaded, if no batch was taken since."""
    (stream := loader._current).check_open()
    return None if stream.current.loaded_from is None or stream.current.begun else stream.save()


def replanned(loader: _Self, plan: Plan, adapter: Adapter | None) -> _Self:
    """Return a copy at the start of another plan, or with another backend."""
    loader._current.check_open()
    twin = copy.copy(loader)
    twin._whole, twin._seeded, twin._settled, twin._guard = plan, True, True, None
    if adapter is not None:
        twin._deliver_by(adapter)
    twin._current = twin._divided(plan.parts, plan.part)
    twin._current.counters = loader._current.counters
    return twin


class _Sampler:
    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
