"""Hints for names that a newcomer may try: keywords of other loaders, and members of arrays."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_TORCH = {
    "generator": "Pass seed= instead.",
    "in_order": "Leave it out: batches always come in order.",
    "pin_device_id": "Pass device= instead.",
}
_OWN_ORDER = "Choose rows with rows=, groups= or weights=, or pass it to ndbatch.DataLoader."
SUBSET = "Some rows of a dataset are ArrayDataset(rows).transform(dataset.__getitem__)."
_ONLY_ARRAYS = "Only NDArrayIter has it."

#: What to do instead of each keyword that a class does not have.
ITERATOR_KEYWORDS = {
    **_TORCH,
    **dict.fromkeys(("x", "X", "dataset"), "Pass the array as data=."),
    "y": "Pass label= instead.",
    "drop_last": "Pass last_batch_handle='discard' to drop the last rows, or 'keep'.",
    "last_batch": "Pass last_batch_handle= instead.",
    **dict.fromkeys(
        ("collate_fn", "batchify_fn"), "Batches come stacked. To change each, pass transform=."
    ),
    **dict.fromkeys(("sampler", "batch_sampler"), _OWN_ORDER),
    "pin_memory": "Pass backend='torch' and device='cuda', which pins by itself.",
    **dict.fromkeys(
        ("prefetch", "prefetch_factor"), "Leave it out: buffer_bytes limits what is read ahead."
    ),
    **dict.fromkeys(
        ("persistent_workers", "thread_pool", "worker_init_fn", "timeout"),
        "Leave it out: its workers are threads. ndbatch.DataLoader has worker processes.",
    ),
}
LOADER_KEYWORDS = {
    **_TORCH,
    "multiprocessing_context": (
        "Leave it out: workers are forked where that is safe. For threads, pass thread_pool=True."
    ),
    "pin_memory_device": "Pass device=, or pin_memory=True, instead.",
    "prefetch_factor": "Pass prefetch=, which counts the batches of all workers together.",
    "last_batch_handle": "Pass last_batch= instead.",
    "transform": "Pass ArrayDataset(...).transform(fn) as the dataset.",
    **dict.fromkeys(("label", "labels", "y"), "Pass ArrayDataset(x, y) as the dataset."),
    "rows": f"{SUBSET} Pass that as the dataset.",
    **dict.fromkeys(("buffer_bytes", "buckets", "dense", "dtype", "layout"), _ONLY_ARRAYS),
}
#: The same for members of numpy's arrays that a view lacks.
VIEW_MEMBERS = {
    **dict.fromkeys(
        ("mean", "std", "sum", "min", "max", "tolist", "toarray", "numpy", "values"),
        "It is lazy. Use .read() for all of it in memory, or v[:1000].read() for some.",
    ),
    **dict.fromkeys(
        ("reshape", "transpose", "squeeze", "flatten", "T"),
        "Change each row with .map(fn). If the rows are stored on another axis, pass axis=.",
    ),
    "ndim": "Use len(v.shape).",
    "close": "It holds no file open.",
}


def refuse_keywords(
    owner: Callable[..., Any], keywords: Iterable[str], instead: Mapping[str, str]
) -> None:
    """Raise for the first of some keywords that `owner` does not have."""
    for keyword in keywords:
        close = difflib.get_close_matches(keyword, inspect.signature(owner).parameters, 1, 0.75)
        hint = instead.get(keyword) or "".join(f"Did you mean {name}=?" for name in close)
        raise TypeError(
            f"{owner.__name__} got an unexpected keyword argument {keyword!r}. {hint}".rstrip()
        )
