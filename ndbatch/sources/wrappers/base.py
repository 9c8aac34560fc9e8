"""What the wrappers that keep their source's rows have in common."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace

from ndbatch.arrays import Rows
from ndbatch.columns import Column, RowSpec
from ndbatch.sources.protocol import JOB_BYTES, Source


class Wrapper(Source):
    """The same rows as `inner`, in the same groups and chunks, but in the form of `spec`."""

    def __init__(self, inner: Source, spec: RowSpec) -> None:
        hints, groups = inner.hints, inner.groups
        if groups:
            # Jobs are sized by what is read, which may be far more than what is kept.
            whole = inner.spec.bytes_of(range(inner.spec.shape[0])) // max(1, inner.spec.shape[0])
            groups = replace(groups, decoded_bytes=max(groups.decoded_bytes, groups.rows * whole))
            hints = replace(hints, work_bytes=hints.work_bytes + 2 * JOB_BYTES)
        super().__init__(spec, hints, reads=[inner], groups=groups, pieces=inner.pieces)
        self.inner = inner

    def request(self, starts: Rows, stops: Rows) -> int:
        return self.inner.request(starts, stops)


class RowWise(Wrapper):
    """A wrapper that reads whole rows, and then changes them."""

    @abstractmethod
    def changed(self, column: Column) -> Column:
        """Return some of the source's rows in this wrapper's form."""

    def take(self, rows: Rows) -> Column:
        columns = [self.changed(self.inner.take(rows[s])) for s in self.inner.stretches(rows)]
        return columns[0] if len(columns) == 1 else columns[0].concat(columns)
