"""The keywords of torch's `DataLoader`: two that are ours under other names, and the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ndbatch import arguments

_INSTEAD = {
    "generator": "Pass seed= instead.",
    "in_order": "Leave it out: batches always come in order.",
    "multiprocessing_context": (
        "Leave it out: workers are forked where that is safe. For threads, pass thread_pool=True."
    ),
    "pin_device_id": "Pass device= instead.",
    "pin_memory_device": "Pass device=, or pin_memory=True, instead.",
    "prefetch_factor": "Pass prefetch=, which counts the batches of all workers together.",
}


def refuse(keywords: Iterable[str]) -> None:
    """Raise for the first of some keywords that `DataLoader` does not have."""
    for keyword in keywords:
        raise TypeError(
            f"DataLoader got an unexpected keyword argument {keyword!r}. "
            f"{_INSTEAD.get(keyword, '')}".rstrip()
        )


def tail(last_batch: Any, drop_last: Any) -> tuple[str, Any]:
    """Return the argument that chooses the tail, and the tail or None."""
    arguments.exclusive({"last_batch": last_batch is not None, "drop_last": drop_last is not None})
    if drop_last is not None and arguments.flag("drop_last", drop_last):
        return "drop_last", "discard"
    return "last_batch", last_batch


def batchify(batchify_fn: Any, collate_fn: Any) -> tuple[str, Any]:
    """Return the argument that makes a batch of samples, and its function or None."""
    given = {"batchify_fn": batchify_fn is not None, "collate_fn": collate_fn is not None}
    arguments.exclusive(given)
    return ("batchify_fn", batchify_fn) if collate_fn is None else ("collate_fn", collate_fn)
