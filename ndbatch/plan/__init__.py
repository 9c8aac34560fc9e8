"""Which rows make which batch. The plan sees counts, never data."""

from ndbatch.plan.chunks import Chunks, StoredInput, leader_of, with_decks
from ndbatch.plan.epoch import TAILS, Epoch, Plan
from ndbatch.plan.fingerprints import file_orders
from ndbatch.plan.groups import Groups
from ndbatch.plan.order import (
    Buckets,
    Sampled,
    bucket_rows,
    checked_weights,
    sample_rng,
    transform_rng,
    weigh,
    worker_seeds,
    worker_start_seed,
)
from ndbatch.plan.selection import Selection, select
from ndbatch.plan.state import restore, save

__all__ = [
    "TAILS",
    "Buckets",
    "Chunks",
    "Epoch",
    "Groups",
    "Plan",
    "Sampled",
    "Selection",
    "StoredInput",
    "bucket_rows",
    "checked_weights",
    "file_orders",
    "leader_of",
    "restore",
    "sample_rng",
    "save",
    "select",
    "transform_rng",
    "weigh",
    "with_decks",
    "worker_seeds",
    "worker_start_seed",
]
