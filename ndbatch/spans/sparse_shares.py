"""How much of a sparse matrix its chosen columns are. That is not known until they are read."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ndbatch.arrays import spelled_out
from ndbatch.columns import Csr, CsrSpec
from ndbatch.plan import Plan
from ndbatch.sources import Source
from ndbatch.spans.demand import Demand
from ndbatch.spans.fetchers import take_now

# The size of chosen sparse columns is estimated from this many rows, and taken as a little more.
_SAMPLED_ROWS, _SHARE_MARGIN = 16, 1.15


def with_share(demand: Demand, plan: Plan, buffer_bytes: int) -> Demand:
    """Estimate how much of a sparse matrix its chosen columns are, if the whole would not fit."""
    source, spec = demand.source, demand.source.spec
    if not (source.groups and isinstance(spec, CsrSpec) and spec.bounded):
        return demand
    extent = demand.extent(plan.selection)
    if (whole := demand.stored_bytes(extent)) <= buffer_bytes:
        return demand
    share = sampled_share(source, extent)
    # Neighbouring rows can be unlike the rest, and a scan gains nothing from longer spans.
    useful = not plan.in_order or whole * share <= buffer_bytes
    return replace(demand, share=share) if useful else demand


def sampled_share(source: Source, rows: range) -> float:
    """Return about how much of their bound these rows of a sparse source store."""
    sample, spec = spelled_out(rows[:: -(-len(rows) // _SAMPLED_ROWS)]), source.spec
    with suppress(Exception):  # The batch that needs the row will report it.
        found = take_now(source, sample)
        assert isinstance(found, Csr) and isinstance(spec, CsrSpec)
        return min(1.0, _SHARE_MARGIN * (len(found.data) + 1) / (spec.values_in(sample) + 1))
    return 1.0
