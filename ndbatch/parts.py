"""The `num_parts` and `part_index` arguments, and asking a process group for them."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from ndbatch import arguments

# What srun, Open MPI, MPICH and its kin, and MVAPICH tell each task. SLURM_NTASKS is not here,
# because the one process of a batch script has it too.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def given_parts(num_parts: Any, part_index: Any) -> tuple[int, int] | None:
    """Return the number of parts and this one's index, or None if they are to be found."""
    part = arguments.integer("part_index", part_index, 0)
    if isinstance(num_parts, str):
        if num_parts != "auto":
            raise ValueError(f"num_parts={num_parts!r} is unknown. Pass a number, or 'auto'.")
        if part:
            raise ValueError(
                f"part_index={part} cannot go with num_parts='auto', which finds it too. "
                "Give both as numbers, or leave part_index out."
            )
        return None
    parts = arguments.integer("num_parts", num_parts, 1)
    if part >= parts:
        raise ValueError(
            f"part_index={part} is out of range for num_parts={parts}. "
            "Pass the number of processes as num_parts, and a smaller part_index, from 0."
        )
    return parts, part


def group_parts() -> tuple[int, int] | None:
    """Return the size of the initialised process group and our rank, if there is such a group."""
    # A framework that was never imported has no group.
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    found = set()
    if torch and torch.is_available() and torch.is_initialized():
        found.add((torch.get_world_size(), torch.get_rank()))
    if jax and jax.distributed.is_initialized():
        found.add((jax.process_count(), jax.process_index()))
    if len(found) > 1:
        raise RuntimeError(
            "num_parts='auto' found groups of both torch and JAX, which disagree on "
            f"(size, rank): {sorted(found)}. Pass num_parts and part_index as numbers."
        )
    return found.pop() if found else None


def found_parts() -> tuple[int, int] | None:
    """As `group_parts`, but a launcher's ranks must have started their group by now."""
    if (group := group_parts()) is None and (size := _count("WORLD_SIZE")) > 1:
        raise RuntimeError(
            f"num_parts='auto' found no process group, but WORLD_SIZE is {size}, so every rank "
            "would read every row. Call torch.distributed.init_process_group() or "
            "jax.distributed.initialize() before the iterator's first use, len() included."
        )
    return group


def warn_of_tasks() -> None:
    """Warn if this is one of several tasks, which may be meant to share the rows or may not."""
    if name := next((name for name in _TASK_COUNTS if _count(name) > 1), None):
        warnings.warn(
            f"num_parts='auto' found no process group, so this task reads every row, but {name} "
            f"is {_count(name)}. To share the rows, start the group first, or pass the number of "
            "tasks as num_parts and this one's as part_index. If the tasks are independent, leave "
            "num_parts out.",
            stacklevel=4,
        )


def _count(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0
