"""The `num_parts` and `part_index` arguments, and asking a process group for them."""

from __future__ import annotations

import os
import sys
from typing import Any

from ndbatch import arguments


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
    group, size = group_parts(), os.environ.get("WORLD_SIZE", "").strip()
    if group is None and size.isdecimal() and int(size) > 1:
        raise RuntimeError(
            f"num_parts='auto' found no process group, but WORLD_SIZE is {size}, so every rank "
            "would read every row. Call torch.distributed.init_process_group() or "
            "jax.distributed.initialize() before the iterator's first use, len() included."
        )
    return group
