"""One pass over a view, in order, for those who want its rows and not batches."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from ndbatch.adapters import Adapter
from ndbatch.arrays import Rows
from ndbatch.columns import Column, CsrSpec, RaggedSpec
from ndbatch.plan import Epoch, Plan, Selection
from ndbatch.sources import SourceView
from ndbatch.spans.budget import allocate, buffer_for_all_cores
from ndbatch.spans.fields import Field
from ndbatch.spans.pipeline import PINNED_BYTES, Pipeline, Prepared
from ndbatch.spans.reader import BUFFER_BYTES, Reader

_LEAST_BUFFER_BYTES = 2**25
_MOST_ROWS = 2**16


def scan_view(view: SourceView) -> Generator[Column, None, None]:
    """Yield all the rows of a view that has some, about a megabyte at a time."""
    spec, source, rows = view.spec, view.source, Selection(range(view.spec.shape[0]))
    width = 1 if isinstance(spec, RaggedSpec) else None  # They are not padded.
    field = Field("view", "", None, view, 0, spec.dtype, isinstance(spec, CsrSpec), width)
    size = min(max(1, PINNED_BYTES // max(1, field.row_bytes(rows))), _MOST_ROWS)
    plan = Plan(rows, size, "keep", False, 0)
    # With room for a few row groups, each is decoded once.
    groups = 4 * source.groups.decoded_bytes if source.groups else 0
    room = min(max(_LEAST_BUFFER_BYTES, groups, buffer_for_all_cores(source)), BUFFER_BYTES)
    pipeline = _AsGathered([field], "N", plan, None, Adapter())
    budget = replace(allocate(pipeline, plan, None, None, room), across_epochs=False)
    with closing(Reader(pipeline, budget, None, None).feed(plan.epoch(0), 0)) as blocks:
        columns: Any
        for columns in blocks:
            yield from columns


class _AsGathered(Pipeline):
    """Delivers each block as its column."""

    @property
    def idle(self) -> bool:
        return False

    def cut(
        self, rows: Rows, columns: list[Column], epoch: Epoch, block: range, *_: Any
    ) -> Prepared:
        return [columns], rows, epoch, block  # type: ignore[list-item]

    def deliver(self, runs: list[Any], rows: Rows, epoch: Epoch, block: range) -> list[Any]:
        return list(runs[0])

    def size_of(self, runs: list[Any]) -> int:
        return PINNED_BYTES
