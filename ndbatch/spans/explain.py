"""What an iterator says about how it reads: `explain()`, and its warnings."""

from __future__ import annotations

from collections.abc import Iterator

from ndbatch.plan import Epoch, Plan
from ndbatch.sources import SlowSource
from ndbatch.spans.budget import Budget, decodes
from ndbatch.spans.fields import Field

_MANY_DECODES = 16
_FEW_CHUNKS = 16


def explain(fields: list[Field], epoch: Epoch, budget: Budget) -> str:
    """Say how each field is read."""
    plan = epoch.plan
    order = f"shuffled with seed {plan.seed}" if plan.shuffle else "in order"
    if plan.weights:
        order = f"drawn by weight with seed {plan.seed}"
    if plan.windows:
        order += f" in {plan.windows.each} windows of chunks"
    if plan.buckets:
        order += f" by buckets {plan.buckets.widths.tolist()}"
    if plan.parts > 1:
        order += f", part {plan.part} of {plan.parts}"
    lines = [
        f"{plan.size} rows in {epoch.batches} batches of {plan.batch_size}, {order}, "
        f"tail {plan.tail!r}, {budget.threads} worker thread{'' if budget.threads == 1 else 's'}"
    ]
    for field in fields:
        source = field.source
        shape = field.batch_shape(source.shape[0])
        lines.append(f"{field.title} {shape} {source.dtype}: {source.route}")
        if isinstance(source, SlowSource):
            lines[-1] += f"; {_cost(field, plan, budget)}"
    return "\n".join(lines)


def advice(fields: list[Field], plan: Plan, budget: Budget) -> Iterator[str]:
    """Yield the warning, if any, that the user should have about this shuffle."""
    if plan.chunks and plan.windows:
        mixed = plan.chunks.count / plan.windows.each
        if plan.windows.each > 1 and mixed < _FEW_CHUNKS:
            yield (
                f"shuffle='chunks' mixes the rows of only about {mixed:.0f} chunks at a time, so "
                "batches will follow the order of the file. Raise buffer_bytes, or "
                "use shuffle=True."
            )
        return
    costs = [
        (decodes(f.source, plan, budget.lone_span_batches), f.title)
        for f in fields
        if budget.stages(f)
    ]
    if plan.random and costs and max(costs)[0] > _MANY_DECODES:
        times, title = max(costs)
        other = ', or use shuffle="chunks", which decodes each once'
        yield (
            f"An exact shuffle decodes each chunk of {title} about {times:.0f} times an epoch. "
            f"Raise buffer_bytes{'' if plan.weights or plan.buckets else other}."
        )


def _cost(field: Field, plan: Plan, budget: Budget) -> str:
    if not budget.stages(field):
        return (
            "kept in memory, so each chunk is decoded once"
            if field.source.chunk_rows
            else "kept in memory"
        )
    cost = "read a span at a time"
    least, most = (
        f"{decodes(field.source, plan, batches):.1f}"
        for batches in (budget.lone_span_batches, budget.span_batches)
    )
    if field.source.chunk_rows:
        times = least if least == most else f"{least} to {most}"
        cost += f", decoding each chunk about {times} times an epoch"
    return cost
