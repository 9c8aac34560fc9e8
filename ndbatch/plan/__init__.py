"""Which rows make which batch. The plan sees counts, never data."""

from ndbatch.plan.epoch import TAILS, Epoch, Plan
from ndbatch.plan.seeds import transform_rng
from ndbatch.plan.selection import Selection, select
from ndbatch.plan.windows import divide

__all__ = ["TAILS", "Epoch", "Plan", "Selection", "divide", "select", "transform_rng"]
