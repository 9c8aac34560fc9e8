"""Which rows make which batch. The plan sees counts, never data."""

from ndbatch.plan.buckets import Buckets, bucket_rows
from ndbatch.plan.chunk_sizes import StoredInput, leader_of, with_decks
from ndbatch.plan.decks import Chunks
from ndbatch.plan.epoch import TAILS, Epoch, Plan
from ndbatch.plan.files import file_orders
from ndbatch.plan.sampler import Sampled
from ndbatch.plan.seeds import sample_rng, transform_rng, worker_seeds, worker_start_seed
from ndbatch.plan.selection import Selection, select
from ndbatch.plan.state import restore, save
from ndbatch.plan.weights import weigh

__all__ = [
    "TAILS",
    "Buckets",
    "Chunks",
    "Epoch",
    "Plan",
    "Sampled",
    "Selection",
    "StoredInput",
    "bucket_rows",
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
