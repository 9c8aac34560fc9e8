"""Checkpoints: a position as plain values, and back. `docs/internals/formats.md` has the keys."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ndbatch.plan.chunks import Decks
from ndbatch.plan.epoch import TAILS, Epoch, Order, Plan
from ndbatch.plan.fingerprints import reordered
from ndbatch.text import a_type

#: The newest. A state has the oldest format that can hold it.
FORMAT = 2
_NUMBERS = ("seed", "epoch", "carried", "position", "batches", "global_batch_size")
# Format 1 calls the decks "windows".
_ARRANGEMENTS = ("windows", "carried_windows")
# A lane is a part, and takes memory.
_MOST_LANES = 2**22


def save(epoch: Epoch, taken: int) -> dict[str, Any]:
    """Return the state after `taken` batches of `epoch`."""
    _check_known(epoch.plan, "state_dict()")
    if taken == epoch.batches:
        epoch, taken = epoch.following(finished=True), 0
    plan = epoch.plan
    decks = [order.decks if order else None for order in (epoch.order, epoch.before)]
    # Between two epochs the order of the files makes no difference.
    files = [*map(list, plan.files)] if taken or epoch.carried else []
    drawing = _drawing(plan) if any(_drawing(plan).values()) else {}
    return {
        "format": 2 if files or drawing else 1,
        **_ordering(plan),
        "seed": plan.seed,
        "epoch": epoch.number,
        "carried": epoch.carried,
        "position": epoch.on_line(epoch.start_of(taken)),
        "batches": taken,
        "global_batch_size": plan.global_size,
        **{key: list(w) if w else None for key, w in zip(_ARRANGEMENTS, decks, strict=True)},
        "chunks": plan.chunks.fingerprint if plan.chunks and any(decks) else None,
        **({"files": files, **drawing} if files or drawing else {}),
    }


def restore(plan: Plan, state: Any) -> Epoch:
    """Return the rest of the epoch that `state` was saved in, as `plan` cuts it."""
    _check_known(plan, "load_state_dict()")
    state = _checked(plan, state)
    for chunks in plan.released_chunks:
        if chunks.fingerprint == state["chunks"]:
            plan = replace(plan, chunks=chunks)
    _check_match(plan, state)
    for key in _ARRANGEMENTS:
        if state[key] and plan.chunks:
            each, lanes = state[key]
            if each > -(-plan.chunks.count // lanes) or min(lanes, plan.size) > _MOST_LANES:
                raise _malformed(state, key)
    plan = replace(plan, seed=state["seed"])
    number, carried = state["epoch"], state["carried"]
    position, taken = state["position"], state["batches"]
    decks, before = (Decks(*state[key]) if state[key] else None for key in _ARRANGEMENTS)
    lanes = decks.lanes if decks else 1
    if not position and lanes != plan.parts:
        decks = plan.decks  # No row is out yet, and each part would read the others' chunks.
    epoch = Epoch(
        Order(plan, number, plan.size, decks),
        carried,
        Order(plan, number - 1, plan.size, before) if carried else None,
        taken,
        position - taken * plan.global_size,
    )
    # Under a larger batch, what is left may be no more than the tail.
    return epoch if taken < epoch.batches else epoch.following(finished=True)


def _ordering(plan: Plan) -> dict[str, Any]:
    """Return what a state must agree with, by the name of the argument behind it."""
    return {
        "num_data": len(plan.selection),
        "shuffle": False if plan.weights else plan.shuffle,
        "tail": plan.tail,
        "rows": plan.selection.fingerprint,
        "weights": plan.weights and plan.weights.fingerprint,
        "buckets": plan.buckets and plan.buckets.fingerprint,
    }


def _drawing(plan: Plan) -> dict[str, Any]:
    """The same for the keys that only format 2 has, and only if one of them is set."""
    return {
        "epoch_size": None if plan.size == len(plan.selection) else plan.size,
        "groups": plan.groups and plan.groups.fingerprint,
    }


def _check_known(plan: Plan, call: str) -> None:
    if plan.sampled is not None:
        raise ValueError(
            f"{call} cannot know the order of your own {plan.sampled.argument}. Use shuffle= or "
            "weights= instead, and for a subset ArrayDataset(rows).transform(dataset.__getitem__)."
        )


def _checked(plan: Plan, state: Any) -> dict[str, Any]:
    """Return a state that is well formed, with any numpy values in it as plain ones."""
    if not isinstance(state, Mapping):
        raise TypeError(f"The state is {a_type(state)}. Pass what state_dict() returned.")
    state = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in state.items()}
    if _count(state.get("format")) and state["format"] > FORMAT:
        raise ValueError(
            f"The state has format {state['format']}, and this ndbatch reads up to {FORMAT}. "
            "Upgrade ndbatch."
        )
    later = ["files"] * (state.get("format") == 2)
    for key in ("format", *_ordering(plan), *_NUMBERS, *_ARRANGEMENTS, "chunks", *later):
        if key not in state:
            raise ValueError(f"The state has no {key!r}. Pass what state_dict() returned, whole.")

    def require(key: str, holds: bool) -> None:
        if not holds:
            raise _malformed(state, key)

    for key in ("format", "num_data", *_NUMBERS):
        require(key, _count(state[key]))
    for key in ("shuffle", "tail", "rows", "weights", "buckets", "chunks"):
        require(key, isinstance(state[key], bool | str | None))
    for key, kind in (("epoch_size", int), ("groups", str)):
        value = state.setdefault(key, None)
        require(key, value is None or (type(value) is kind and state["format"] > 1))
    size = state["epoch_size"] or state["num_data"]
    carried, position = state["carried"], state["position"]
    require("format", state["format"] > 0)
    require("tail", state["tail"] in TAILS)
    require("global_batch_size", state["global_batch_size"] > 0)
    require("carried", carried < size if state["tail"] == "roll_over" else not carried)
    require("carried", state["epoch"] > 0 or not carried)
    require("position", position < carried + size)
    require("batches", min(position, 1) <= state["batches"] <= position)
    for key in _ARRANGEMENTS:
        if (pair := state[key]) is not None:
            require(key, isinstance(pair, list | tuple) and len(pair) == 2)
            require(key, all(map(_count, pair)) and 0 < pair[0] <= size and pair[1] > 0)
            require("chunks", state["chunks"] is not None)
    files = state.setdefault("files", [])
    require("files", isinstance(files, list | tuple) and (state["format"] > 1 or not files))
    for pair in files:
        texts = isinstance(pair, list | tuple) and all(isinstance(each, str) for each in pair)
        require("files", texts and len(pair) == 2)
    return dict(state)


def _malformed(state: Mapping[str, Any], key: str) -> ValueError:
    return ValueError(
        f"The state is malformed: {key}={reprlib.repr(state[key])} is impossible. "
        "Pass what state_dict() returned, unchanged."
    )


def _check_match(plan: Plan, state: Mapping[str, Any]) -> None:
    wanted = _ordering(plan) | _drawing(plan)
    # The tail is a part of the order only where rows are carried, or set aside before a sort.
    if not (state["carried"] or (plan.buckets and "discard" in (plan.tail, state["tail"]))):
        del wanted["tail"]
    if plan.buckets:
        wanted["global_batch_size"] = plan.global_size
    for key, ours in wanted.items():
        if state[key] != ours:
            name = plan.tail_argument if key == "tail" else key
            fault = f"{name}={state[key]!r}, and this iterator has {ours!r}"
            if key in ("rows", "weights", "buckets"):
                fault = f"other {key}{' or row lengths' * (key == 'buckets')} than this iterator's"
            if key == "epoch_size":
                fault = f"epochs of {state[key] or len(plan.selection)} rows, not of {plan.size}"
            if key == "groups":
                fault = "other groups, or other weights for them, than this iterator's"
            remedy = "Build the iterator with the same data and arguments"
            if key == "global_batch_size":
                remedy = "With buckets, keep batch_size * num_parts as it was"
            raise ValueError(f"The state was made for {fault}. {remedy}.")
    if reordered(state["files"], plan.files):
        raise ValueError(
            "The state is from the middle of an epoch over the same files in another order, so "
            "rows would be lost and repeated. Join them in the order that they had. A glob, or "
            "sorted(), gives one order every time, and os.listdir() does not."
        )
    if state["chunks"] not in (None, plan.chunks and plan.chunks.fingerprint):
        raise ValueError(
            "The state was made for shuffle='chunks' over other chunks than this iterator's. "
            "Read the same file, or one with the same chunk shape."
        )


def _count(value: object) -> bool:
    return type(value) is int and value >= 0
