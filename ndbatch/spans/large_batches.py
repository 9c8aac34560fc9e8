"""The short way for batches that are too large to share a block, and need only be gathered.

A large gather evicts the interpreter from the cache, and each call made between two of them then
costs about a microsecond. So the batches are made beforehand, and filled in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ndbatch.arrays import Array, Rows
from ndbatch.batch import DataBatch
from ndbatch.spans.ahead import Ahead
from ndbatch.workers import Crew

#: For one field: a number for each row, and the call that takes rows by those numbers.
Take = tuple[Rows, Callable[[Rows], Array]]
#: Each batch without its arrays, and its stretch of the numbers.
Blanks = Iterator[tuple[DataBatch, slice]]


def gathered(
    blanks: Blanks, takes: list[Take], convert: Callable[[Array], Any]
) -> Iterator[list[DataBatch]]:
    """Yield the batches, each gathered only when it is asked for."""
    for batch, own in blanks:
        arrays, place = batch.data, 0
        for numbers, take in takes:
            if place == len(arrays):
                arrays, place = batch.label, 0
            arrays[place] = convert(take(numbers[own]))
            place += 1
        yield [batch]


def gathered_ahead(
    blanks: Blanks,
    takes: list[Take],
    convert: Callable[[Array], Any],
    crew: Crew,
    ahead: Ahead,
) -> Iterator[list[DataBatch]]:
    """Yield the batches, a few at a time, as the threads gather them."""
    for group, call in ahead.calls(crew, partial(_filled, takes, convert), ahead.groups(blanks)):
        try:
            batches = call.result()
        except Exception:
            crew.close()
            yield from gathered(iter(group[:-1]), takes, convert)  # Those before the one at fault.
            raise
        del group
        yield batches


def _filled(
    takes: list[Take], convert: Callable[[Array], Any], group: list[tuple[DataBatch, slice]]
) -> list[DataBatch]:
    return [batch for (batch,) in gathered(iter(group), takes, convert)]
