"""The `num_parts` and `part_index` arguments, and asking a process group for them."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

from ndbatch import arguments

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
