"""Which rows make which batch. The plan sees counts, never data."""

from ndbatch.plan.buckets import Buckets, bucket_rows
from ndbatch.plan.epoch import TAILS, Epoch, Plan
from ndbatch.plan.sampled import Sampled
from ndbatch.plan.seeds import sample_rng, transform_rng, worker_seeds
from ndbatch.plan.selection import Selection, select
from ndbatch.plan.state import restore, save
from ndbatch.plan.weights import weigh
from ndbatch.plan.windows import Chunks, chunks_of

__all__ = [
    "TAILS",
    "Buckets",
    "Chunks",
    "Epoch",
    "Plan",
    "Sampled",
    "Selection",
    "bucket_rows",
    "chunks_of",
    "restore",
    "sample_rng",
    "save",
    "select",
    "transform_rng",
    "weigh",
    "worker_seeds",
]
