"""What an iterator says about how it reads: `explain()`, `ndbatch inspect` and the warnings."""

from __future__ import annotations

from collections.abc import Iterator

from ndbatch.columns import CsrSpec
from ndbatch.plan import Epoch, Plan
from ndbatch.reading.budget import Budget, Input
from ndbatch.reading.fields import Field
from ndbatch.reading.policy import Way
from ndbatch.sources import Source, SourceView
from ndbatch.text import printable

# A random order cannot help decoding again, so it warns only when that is extreme. Any other
# order is expected to decode once, or twice where a span ends.
_MANY_RANDOM_DECODES, _MANY_DECODES = 16, 2
_FEW_CHUNKS = 16


def readings(fields: list[Field], budget: Budget) -> list[str]:
    """Say for each field how it is read."""
    first, inputs = _first_fields(fields), {each.source: each for each in budget.inputs}

    def reading(view: SourceView, field: Field) -> str:
        if view.inputs:
            each = " and ".join(dict.fromkeys(f"({reading(v, field)})" for v in view.inputs))
            return "; ".join(filter(None, [view.description, f"mapped from {each}"]))
        way, shared = _way(inputs[view.source]), first[view.source]
        way = f"read together with {shared.title}" if way and shared is not field else way
        return "; ".join(filter(None, [view.description, view.source.hints.route, way]))

    return [reading(field.view, field) for field in fields]


def _first_fields(fields: list[Field]) -> dict[Source, Field]:
    return {leaf.source: field for field in reversed(fields) for leaf in field.view.leaves}


def _way(each: Input) -> str:
    if each.way is Way.DIRECT:
        return ""
    words = {
        Way.KEEP: "kept in memory",
        Way.KEEP_IN_SCRATCH: "kept in a scratch file",
        Way.HOLD: "read a span at a time",
        Way.PILES: "dealt into piles in a scratch file",
    }[each.way]
    if not each.needs.decodes_chunks:
        return words
    if (sharers := each.source.hints.sharers) > 1:
        return f"{words}, and up to {sharers} pieces that share a chunk each decode it"
    if each.decodes > 1:
        return f"{words}, decoding each chunk up to about {each.decodes} times an epoch"
    if each.way is Way.HOLD:
        return f"{words}, decoding each chunk about once an epoch"
    # A sparse row can lie across two chunks.
    once = "about once" if isinstance(each.source.spec, CsrSpec) else "once"
    return f"{words}, so each chunk is decoded {once}{'' if each.lasting else ' an epoch'}"


def explain(fields: list[Field], epoch: Epoch, budget: Budget) -> str:
    """Say how the rows are ordered, how each field is read, and what its numbers mean."""
    plan = epoch.plan
    order = f"shuffled with seed {plan.seed}" if plan.shuffle else "in order"
    if plan.weights:
        order = f"drawn by weight with seed {plan.seed}"
    if plan.groups:
        order += f" from {len(plan.groups.sizes):,} groups"
    if plan.size != len(plan.selection):
        order += f" out of {len(plan.selection):,} rows"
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
    if memory := sum(each.size for each in budget.inputs if each.way in (Way.KEEP, Way.HOLD)):
        summary += f", buffers of {memory / 1e6:,.1f} MB"
    if scratch := sum(each.size for each in budget.inputs if each.in_scratch):
        summary += f", {scratch / 1e6:,.1f} MB of scratch in {budget.folder!r}"
    lines = (
        "; ".join([f"{field.title} {field.form}: {reading}", *field.view.meaning.lines()])
        for field, reading in zip(fields, readings(fields, budget), strict=True)
    )
    return "\n".join(map(printable, [summary, *lines]))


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
    if words := repeated_decodes(fields, plan, budget):
        chunks = plan.shuffle is True and plan.each_row_once and not plan.buckets
        yield f"{words} Or raise buffer_bytes" + ', or use shuffle="chunks"' * chunks + "."


def repeated_decodes(fields: list[Field], plan: Plan, budget: Budget) -> str:
    """Return a warning about the field that is decoded most often, if that is too often."""
    exact = (plan.random or plan.sampled is not None) and not plan.chunks
    decoded = [each for each in budget.inputs if each.needs.decodes_chunks]
    worst = max(decoded, key=lambda each: each.decodes, default=None)
    if worst is None or worst.decodes <= (_MANY_RANDOM_DECODES if exact else _MANY_DECODES):
        return ""
    title = _first_fields(fields)[worst.source].title
    order = "An exact shuffle" if exact else "shuffle='chunks'" if plan.shuffle else "This order"
    remedy = "Give scratch= a folder with more room, and raise scratch_bytes if you have set it."
    if worst.source.spec.dtype.hasobject:
        remedy = "A scratch file holds no text or objects, so read that input into memory first."
    return f"{order} decodes each chunk of {title} up to {worst.decodes} times an epoch. {remedy}"


def _not_by_chunks(fields: list[Field], leader: Field | None) -> Field | None:
    """Return a field on disk that "chunks" was perhaps meant for, and does not follow."""
    if leader is None:
        return next((f for f in fields if not f.view.source.hints.in_memory), None)
    return next((f for f in fields[: fields.index(leader)] if f.view.source.hints.foreign), None)
