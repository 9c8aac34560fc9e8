"""What an iterator says about how it reads: `explain()`, `ndbatch inspect` and the warnings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ndbatch.arrays import holds_numbers
from ndbatch.plan import Epoch, Plan
from ndbatch.spans.budget import Budget
from ndbatch.spans.fetchers import Cost
from ndbatch.spans.fields import Field
from ndbatch.text import printable

# A random order cannot help decoding again, so it warns only when that is extreme. Any other
# order is expected to decode once.
_MANY_RANDOM_DECODES = 16
_MANY_DECODES = 1.95
_MANY_WINDOW_DECODES = 2.1
_FEW_CHUNKS = 16


@dataclass(frozen=True, slots=True)
class FieldReport:
    """How one field is read."""

    title: str
    #: Its shape and dtype.
    form: str
    route: str
    #: Its source's cost for a loop that waits for data, and for one that does not.
    costs: tuple[Cost, Cost]
    #: The field whose reads it shares, if any.
    shares: str | None

    @property
    def reading(self) -> str:
        """The route and the cost, in words."""
        least, most = self.costs
        if least.way == "direct":
            return self.route
        if self.shares:
            return f"{self.route}; read together with {self.shares}"
        if least.way == "cached":
            once = ", so each chunk is decoded once" if least.decodes else ""
            return f"{self.route}; kept in memory{once}"
        words = f"{self.route}; read a span at a time"
        if least.decodes and most.decodes:
            times = dict.fromkeys(f"{n:.1f}" for n in sorted([least.decodes, most.decodes]))
            words += f", decoding each chunk about {' to '.join(times)} times an epoch"
        return words


def reports(fields: list[Field], epoch: Epoch, budget: Budget) -> list[FieldReport]:
    """Return a report for each field, for an epoch in the order of `epoch`."""
    first = {field.view.source: field for field in reversed(fields)}
    costs = {source: budget.costs(source, Epoch(epoch.order)) for source in first}
    return [
        FieldReport(
            field.title,
            field.form,
            "; ".join(
                filter(None, [field.view.description, (source := field.view.source).hints.route])
            ),
            costs[source],
            None if first[source] is field else first[source].title,
        )
        for field in fields
    ]


def explain(fields: list[Field], epoch: Epoch, budget: Budget) -> str:
    """Say how the rows are ordered, how each field is read, and what its numbers mean."""
    plan, found = epoch.plan, reports(fields, epoch, budget)
    order = f"shuffled with seed {plan.seed}" if plan.shuffle else "in order"
    if plan.weights:
        order = f"drawn by weight with seed {plan.seed}"
    if plan.decks:
        order += f" in {plan.decks.each} decks of chunks"
    if plan.buckets:
        order += f" by buckets {plan.buckets.widths.tolist()}"
    if plan.parts > 1:
        order += f", part {plan.part} of {plan.parts}"
    summary = (
        f"{plan.size} rows in {epoch.batches} batches of {plan.batch_size}, {order}, "
        f"tail {plan.tail!r}, {budget.threads} worker thread{'' if budget.threads == 1 else 's'}"
    )
    own = [report.costs for report in found if not report.shares]
    if memory := max(sum(costs[pace].memory_bytes for costs in own) for pace in (0, 1)):
        summary += f", buffers of {memory / 1e6:,.1f} MB"
    lines = (
        printable("; ".join([f"{each.title} {each.form}: {each.reading}", *f.view.meaning.lines()]))
        for f, each in zip(fields, found, strict=True)
    )
    return "\n".join([summary, *lines])


def advice(fields: list[Field], plan: Plan, leader: Field | None, budget: Budget) -> Iterator[str]:
    """Yield the warnings that the user of an `NDArrayIter` should have about this order."""
    if plan.shuffle == "chunks" and (field := _not_by_chunks(fields, leader)):
        yield (
            f"shuffle='chunks' means shuffle=True for {field.title} "
            f"({field.view.source.hints.route}), which is not in memory and whose chunks, if it "
            "has any, cannot be seen. Pass the chunked h5py or zarr array itself as the first data "
            "input, or say shuffle=True."
        )
    decks = plan.decks.each if plan.decks else 1
    if plan.chunks and decks > 1 and (mixed := plan.chunks.count / decks) < _FEW_CHUNKS:
        yield (
            f"shuffle='chunks' mixes the rows of only about {mixed:.0f} chunks at a time, so "
            "batches will follow the order of the file. Raise buffer_bytes, or use shuffle=True."
        )
    if worst := repeated_decodes(fields, plan, budget):
        words, field = worst
        yield f"{words} Raise buffer_bytes{_remedy(plan, field is leader)}.{caching(field)}"


def repeated_decodes(fields: list[Field], plan: Plan, budget: Budget) -> tuple[str, Field] | None:
    """Return a sentence about the field that is decoded most often, if that is too often."""
    exact = plan.random and not plan.chunks
    most, worst = _MANY_RANDOM_DECODES if exact else _MANY_DECODES, None
    # Spans of rows of one size are full, and no chunk is decoded more often than there are spans.
    few_spans = exact and plan.size / plan.parts <= most * budget.lone.batches * plan.batch_size
    for fetcher in () if plan.sampled else budget.rereading:
        if not (few_spans and fetcher.demand.even):
            times = fetcher.cost(budget.lone.sample(plan.epoch(0))).decodes or 0
            # Windows reach into the next chunk, which under "chunks" is read for them too.
            if times > (
                max(most, _MANY_WINDOW_DECODES)
                if plan.decks and not fetcher.demand.single
                else most
            ):
                most, worst = times, next(f for f in fields if f.view.source is fetcher.source)
    if worst is None:
        return None
    order = "An exact shuffle" if exact else "shuffle='chunks'" if plan.shuffle else "This order"
    return f"{order} decodes each chunk of {worst.title} about {most:.0f} times an epoch.", worst


def caching(field: Field) -> str:
    """Return the advice to cache a field that is decoded repeatedly, if a cache can hold it."""
    row_map, hints = field.view.row_map, field.view.source.hints
    if not holds_numbers(field.spec.dtype):
        return ""
    call = "cache(folder)" if hints.stable and not hints.foreign else "cache(folder, key=...)"
    if row_map and row_map.windowed:
        return f" Or decode it once, with .{call} before .windows()."
    return f" Or decode it once, with view(...).{call}."


def _remedy(plan: Plan, leads: bool) -> str:
    """Return what else helps against repeated decodes, if anything does."""
    if plan.weights or plan.buckets:
        return ""
    if plan.shuffle is True:
        return ', or use shuffle="chunks", which decodes each once'
    if plan.shuffle and not leads:
        return ", or read that input into memory first"
    if not plan.shuffle and not plan.selection.ordered:
        return ", or sort rows="
    return ", or store it in chunks of fewer rows"


def _not_by_chunks(fields: list[Field], leader: Field | None) -> Field | None:
    """Return a field on disk that "chunks" was perhaps meant for, and does not follow."""
    if leader is None:
        return next((f for f in fields if not f.view.source.hints.in_memory), None)
    return next((f for f in fields[: fields.index(leader)] if f.view.source.hints.foreign), None)
