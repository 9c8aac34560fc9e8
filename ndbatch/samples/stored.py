"""A loader's samples that are made from compressed rows.

A worker would decode a chunk for each sample. So the loader reads those rows itself, through the
store as `NDArrayIter` does, and each task takes its own along.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import Column
from ndbatch.plan import Epoch, Plan, Selection
from ndbatch.reading.budget import Limits
from ndbatch.reading.rows import column_reader
from ndbatch.samples.datasets import stored_columns
from ndbatch.samples.maker import Task


class StoredSamples:
    """Makes the tasks for a dataset. It keeps what its reader does, from one epoch to the next."""

    def __init__(self, dataset: Any, limits: Limits) -> None:
        self._dataset, self._limits = dataset, limits
        self._reader: Any = None

    def __reduce__(self) -> Any:
        return StoredSamples, (self._dataset, self._limits)

    def tasks(self, epoch: Epoch, first: int) -> Generator[Task, None, None]:
        """Yield the tasks from the batch `first` on."""
        with closing(self._rows(epoch, first)) as rows:
            for batch in range(first, epoch.batches):
                task = Task.of(epoch, batch)
                # After a failed read the workers read for themselves, and name the sample at fault.
                with suppress(Exception):
                    task = replace(task, rows=next(rows))
                yield task

    def close(self) -> None:
        """Drop the rows that were kept. The dataset's files stay open."""
        self._reader = None

    def _rows(self, epoch: Epoch, first: int) -> Generator[dict[int, Any], None, None]:
        """Yield each batch's rows of the stored columns, if there are any."""
        views, subsets = stored_columns(self._dataset)
        if not views:
            return
        plan, groups, batches = epoch.plan, epoch.order.groups, range(first, epoch.batches)
        counts = (len(groups[n]) if groups else len(_stretch(epoch, n)) for n in batches)
        if subsets or plan.sampled is not None:
            # Then the epoch's rows are listed. They may be any of the views' in the next one.
            own = (
                np.concatenate(groups[first:])
                if groups
                else epoch.rows(epoch.start_of(first), epoch.end)
            )
            for indices in subsets:
                own = np.asarray(indices)[own]
            count = next(iter(views.values())).spec.shape[0]
            own, size = _checked(own, count), len(groups[first]) if groups else plan.batch_size
            epoch, first = Plan(Selection(own), size, "keep", False, 0).epoch(0), 0
            scattered = plan.random or not epoch.plan.in_order
            plan = Plan(Selection(range(count)), size, "keep", scattered, 0)
        self._reader = self._reader or column_reader([*views.values()], plan, self._limits)
        with closing(self._reader.feed(epoch, first)) as blocks:
            for columns in _recut((own for block in blocks for own in block), counts):
                yield {place: own.samples() for place, own in zip(views, columns, strict=True)}


def _stretch(epoch: Epoch, batch: int) -> range:
    return range(epoch.start_of(batch), epoch.start_of(batch + 1))


def _checked(rows: Rows, count: int) -> Rows:
    """Return a subset's indices as rows. Any that are none are left to the dataset to refuse."""
    if rows.dtype.kind not in "iu" or rows.min() < -count or rows.max() >= count:
        raise IndexError("These are not all row numbers.")
    return rows.astype(np.int64) % count


def _recut(blocks: Iterator[list[Column]], counts: Iterator[int]) -> Iterator[list[Column]]:
    """Yield the rows of `blocks` again, in runs of these `counts`."""
    waiting: list[list[Column]] = []
    for count in counts:
        while (have := sum(columns[0].count() for columns in waiting)) < count:
            waiting.append(next(blocks))
        whole = [
            own[0] if len(own) == 1 else own[0].concat(own) for own in zip(*waiting, strict=True)
        ]
        waiting = (
            [[column.take(np.arange(count, have)) for column in whole]] if have > count else []
        )
        yield [column.take(np.arange(count)) for column in whole] if waiting else whole
