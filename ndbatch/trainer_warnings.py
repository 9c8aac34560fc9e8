"""Warnings for what Lightning's `Trainer` would get wrong without a word. They change no batch."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ndbatch.callers import caller
from ndbatch.stream import Stream


def after_load(stream: Stream[Any], state: Mapping[str, Any]) -> None:
    """Warn if Lightning has resumed in the middle of an epoch, with another batch size."""
    if stream.current.epoch.shift and caller("lightning", "_load_state_dicts"):
        warnings.warn(
            "Lightning goes on counting the batches of the old size, so it will end epochs "
            "early and skip rows. Keep batch_size * num_parts as it was "
            f"({state['global_batch_size']}), or resume from the end of an epoch.",
            stacklevel=3,
        )


def before_epoch(stream: Stream[Any], number: int) -> None:
    """Warn of what will go wrong in a training epoch, if Lightning is starting one."""
    call = caller("lightning", "on_advance_start")
    if (trainer := getattr(call and call.f_locals.get("self"), "trainer", None)) is None:
        return
    current = stream.current
    plan, faults = current.epoch.plan, []
    if number and current.begun and current.epoch.number >= number:
        faults.append(
            "Lightning has cycled this iterator beside a longer one, and now sets its epoch back, "
            "so its orders and random numbers repeat. Use the manual's subclass `Cycled` "
            "(Frameworks, Lightning), whose set_epoch only moves forward."
        )
    if trainer.overfit_batches and plan.random:
        faults.append(
            "overfit_batches cannot turn off this iterator's shuffle or weights, so each epoch "
            "has other rows. Build it without them."
        )
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", plan.parts)
    if plan.parts > replicas:
        faults.append(
            f"The iterator has {plan.parts} parts, but the strategy has {replicas} data-parallel "
            "replicas, whose ranks need the same rows. Take num_parts and part_index from "
            "trainer.distributed_sampler_kwargs."
        )
    for fault in faults:
        warnings.warn(fault, stacklevel=3)
