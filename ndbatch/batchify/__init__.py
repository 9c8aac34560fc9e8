"""Samples in, batch out: functions for a `DataLoader`'s `batchify_fn`."""

from ndbatch.batchify.functions import AsList, Dict, Group, Pad, Stack, Tuple

__all__ = ["AsList", "Dict", "Group", "Pad", "Stack", "Tuple"]
