"""`DataBatch` as a pytree of arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from ndbatch.batch import DataBatch, Schema


def _flatten(batch: DataBatch) -> tuple[tuple[Any, ...], tuple[Schema, Any]]:
    # `pad` is left out and found again from `mask`: as static data it would cost a trace for the
    # last batch, and as a leaf it would have no batch axis to shard or map over.
    children = (batch.data, batch.label, batch.index, batch.mask, batch.lengths)
    return children, (batch._schema, batch.bucket_key)


def _unflatten(static: tuple[Schema, Any], children: Iterable[Any]) -> DataBatch:
    batch = object.__new__(DataBatch)
    batch._schema, batch.bucket_key = static
    batch.data, batch.label, batch.index, batch.mask, batch.lengths = children
    return batch


def register_with_jax() -> None:
    """Teach JAX, if it has been imported, to take any backend's batch apart and put it together."""
    if trees := getattr(sys.modules.get("jax"), "tree_util", None):
        _register(trees)


@cache
def _register(trees: Any) -> None:
    trees.register_pytree_node(DataBatch, _flatten, _unflatten)
