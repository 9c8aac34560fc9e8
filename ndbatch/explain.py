"""The text of `NDArrayIter.explain()`."""

from __future__ import annotations

from ndbatch.budget import Budget
from ndbatch.fields import Field
from ndbatch.plan import Epoch
from ndbatch.sources import SlowSource


def explain(fields: list[Field], epoch: Epoch, budget: Budget) -> str:
    """Say how each field is read."""
    plan = epoch.plan
    order = f"shuffled with seed {plan.seed}" if plan.shuffle else "in order"
    lines = [
        f"{plan.size} rows in {epoch.batches} batches of {plan.batch_size}, {order}, "
        f"tail {plan.tail!r}, {budget.threads} worker thread{'' if budget.threads == 1 else 's'}"
    ]
    for field in fields:
        source = field.source
        line = f"{field.title} {field.batch_shape(source.shape[0])} {source.dtype}: {source.route}"
        if field.name in budget.kept:
            line += "; read once and kept in memory"
        elif isinstance(source, SlowSource):
            spans = -(-epoch.batches // budget.span_batches)
            line += f"; read in {spans} span{'' if spans == 1 else 's'} an epoch"
        lines.append(line)
    return "\n".join(lines)
