"""Which rows make which batch. The plan sees counts, never data."""

from ndbatch.plan.epoch import TAILS, Epoch, Plan
from ndbatch.plan.seeds import transform_rng
from ndbatch.plan.selection import Selection, select

__all__ = ["TAILS", "Epoch", "Plan", "Selection", "select", "transform_rng"]
