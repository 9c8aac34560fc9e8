"""Checkpoints. `test_contract.py` resumes every source at every step."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged
from tests.support import TAILS, Lazy, needs, same, through_json, values

SAVED = json.loads((Path(__file__).parent / "states_v1.json").read_text())


def saved_iterator(case, stored):
    """Build the iterator that a case of `states_v1.json` describes."""
    options, count = dict(case["options"]), case["rows"]
    data = np.broadcast_to(np.float32(0), (count, 16))
    if "buckets" in options:
        data = Ragged([[1] * (row * 7 % 13) for row in range(count)])
    if options.get("shuffle") == "chunks":
        data = stored(data, chunks=(10, 16), compression=1)
    if case.get("weighted"):
        options["weights"] = np.arange(count) % 5
    return NDArrayIter(data, **options)


@pytest.mark.parametrize("name", SAVED)
def test_states_of_format_1_give_the_batches_saved_with_them(name, stored):
    case = SAVED[name]
    it = saved_iterator(case, stored)
    it.load_state_dict(case["state"])
    batches = itertools.islice(it.repeat(), len(case["next"]))
    assert [batch.index.tolist() for batch in batches] == case["next"]
    assert len(json.dumps(it.state_dict())) < 1000


def ranks(source, count, size, tail, **options):
    options = {"shuffle": True, "seed": 5, "last_batch_handle": tail, **options}
    return [
        NDArrayIter(source, None, size, num_parts=count, part_index=rank, **options)
        for rank in range(count)
    ]


def real(batches):
    return [row for batch in batches for row in batch.data[0][batch.mask].tolist()]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("how", ["shuffle", "weights", "chunks"])
@pytest.mark.parametrize(
    ("before", "after"), [((4, 3), (3, 5)), ((3, 5), (1, 2)), ((1, 7), (2, 9))]
)
@pytest.mark.once
def test_other_parts_and_batch_sizes_lose_and_repeat_no_row(tail, how, before, after, stored):
    source, options = np.arange(101), {"weights": np.arange(101)} if how == "weights" else {}
    if how == "chunks":
        source = stored(source, chunks=(4,), compression=1)
        options = {"shuffle": "chunks", "buffer_bytes": 700}
    old = ranks(source, *before, tail, **options)
    for it in old:
        list(it)
        it.reset()
    twin = ranks(source, *before, "keep" if tail == "discard" else tail, **options)
    line = Counter(row for it in twin for row in (it.set_epoch(1) or it.idx).tolist())
    seen, size = Counter(), after[0] * after[1]
    for step in range(1, len(old[0])):
        seen.update(real(it.next() for it in old))
        (state,) = {json.dumps(it.state_dict()) for it in old}
        options |= {"buffer_bytes": 100 * step, "seed": 99}
        new = ranks(source, *after, tail, **options)
        try:
            for it in new:
                it.load_state_dict(json.loads(state))
        except ValueError:
            assert tail == "keep" and 101 - seen.total() < after[0]
            continue
        lengths = {len(it) - step for it in new}
        rest = [list(it) if it.epoch == 1 else [] for it in new]
        assert lengths == {len(batches) for batches in rest} or not rest[0]
        got = seen + Counter(real(itertools.chain(*rest)))
        if tail in ("pad", "keep"):
            assert got == line
        elif tail == "discard":
            assert not got - line and (line - got).total() < size
        else:  # What is left over opens the next epoch, and completes two epochs' draws.
            left = 101 + 101 % (before[0] * before[1]) - got.total()
            following = np.stack([it.reset() or it.idx for it in new], 1).ravel().tolist()
            first = ranks(source, *before, tail, **{**options, "seed": 5, "buffer_bytes": 700})
            assert 0 <= left < size and not line - got - Counter(following[:left])
            if how != "weights":
                total = got + Counter(following[:left]) + Counter(real(itertools.chain(*first)))
                assert total == Counter(2 * list(range(101)))


def test_a_resumed_chunk_shuffle_keeps_its_order_and_then_takes_up_the_new_buffer(stored):
    dataset = stored(np.arange(2000), chunks=(10,), compression=1)
    small, large = (
        lambda size=size: NDArrayIter(dataset, None, 8, "chunks", seed=0, buffer_bytes=size)
        for size in (8000, 2**20)
    )
    for old, new in ((small, large), (large, small)):
        unbroken, resumed, fresh = old(), new(), new()
        unbroken.next()
        resumed.load_state_dict(unbroken.state_dict())
        assert values(resumed) == values(unbroken)
        fresh.set_epoch(1)
        assert values(resumed) == values(fresh)


def loaded(steps, tail="pad"):
    old, new = (NDArrayIter(np.arange(10), None, 3, True, tail) for _ in range(2))
    for _ in range(steps):
        old.next()
    new.load_state_dict(through_json(old.state_dict()))
    return old, new


def test_a_loaded_position_survives_iter_reset_and_set_epoch():
    old, new = loaded(2)
    iter(new)
    new.reset()
    new.sampler.set_epoch(0)
    assert len(new) == 4 and new.state_dict() == old.state_dict()
    same(new.idx, old.idx)
    assert values(new) == values(old) and values(new) == values(old)


def test_a_position_at_the_end_loads_as_the_start_of_the_next_epoch():
    old, new = loaded(3, "roll_over")
    assert (old.epoch, new.epoch) == (0, 1)
    new.reset()
    assert values(new.repeat(3)) == values(old.repeat(3))


def test_hard_reset_leaves_a_loaded_epoch_as_it_would_an_unbroken_one():
    its = loaded(2, "roll_over")
    assert [it.hard_reset() or it.epoch for it in its] == [1, 1] and values(its[0]) == values(
        its[1]
    )


def test_a_load_overtakes_a_running_loop():
    old, new = loaded(1)
    next(cursor := iter(new))
    new.load_state_dict(old.state_dict())
    with pytest.raises(RuntimeError, match="overtaken"):
        next(cursor)


def test_loading_reads_no_skipped_rows_even_of_a_billion():
    source = Lazy(np.broadcast_to(np.int8(0), 10**9))
    it = NDArrayIter(source, None, 100, True, seed=0)
    state = {**it.state_dict(), "position": 10**9 - 100, "batches": 10**7 - 1}
    source.keys.clear()
    it.load_state_dict(state)
    assert len(list(it)) == 1 and sum(map(np.size, source.keys)) == 100


@needs("torch")
def test_a_state_passes_torch_load_and_serves_another_backend_and_door(tmp_path):
    import torch

    old, _ = loaded(1, "keep")
    torch.save(old.state_dict(), tmp_path / "state")
    new = DataLoader(list(range(10)), 3, True, backend="torch")
    new.load_state_dict(torch.load(tmp_path / "state"))
    assert [batch.tolist() for batch in new] == values(old)


@pytest.mark.parametrize("tail", ["keep", "discard", "rollover"])
@pytest.mark.parametrize("weights", [None, np.arange(10)])
@pytest.mark.once
def test_a_data_loader_resumes_at_every_step(tail, weights, workers):
    dataset = ArrayDataset(range(10)).transform(lambda n, rng: n + rng.random(), rng=True)
    options = {"last_batch": tail, "weights": weights, **workers}
    # To fork for each epoch is slow, so only one case does.
    options["persistent_workers"] = tail != "rollover" or weights is not None
    with (
        DataLoader(dataset, 3, True, last_batch=tail, weights=weights) as old,
        DataLoader(dataset, 3, True, **options) as new,
    ):
        states, batches = [old.state_dict()], []
        for batch in old.repeat(3):
            states.append(through_json(old.state_dict()))
            batches.append(batch.tolist())
        for step, state in enumerate(states[:-1]):
            new.load_state_dict(state)
            rest = itertools.islice(new.repeat(), len(coming := batches[step:][:5]))
            assert [batch.tolist() for batch in rest] == coming


def refused(it, state, message):
    it.next()
    before = it.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        it.load_state_dict(state)
    assert it.state_dict() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": Ragged([[1]] * 11)}, "num_data=12, and this iterator has 11"),
        ({"shuffle": False}, "shuffle=True, and this iterator has False"),
        ({"shuffle": "chunks", "buckets": None}, "shuffle=True"),
        ({"last_batch_handle": "discard"}, "last_batch_handle='pad'"),
        ({"rows": slice(None, None, -1)}, "other rows"),
        ({"buckets": [2, 8]}, "other buckets"),
        ({"data": Ragged([[1]] * 12)}, "other buckets or row lengths"),
        ({"batch_size": 3}, r"global_batch_size=4.*batch_size \* num_parts"),
    ],
)
def test_a_state_of_another_ordering_is_refused(options, message):
    usual = {
        "data": Ragged([[1], [1] * 3] * 6),
        "batch_size": 4,
        "shuffle": True,
        "buckets": [2, 4],
    }
    refused(NDArrayIter(**{**usual, **options}), NDArrayIter(**usual).state_dict(), message)


def test_fingerprints_go_by_value(stored):
    def state(**options):
        return NDArrayIter(np.arange(6), seed=0, **options).state_dict()

    assert state(rows=[0, 1, 2, 3, 4, 5]) == state() and state(rows=[1, 3]) == state(
        rows=slice(1, 4, 2)
    )
    assert state(weights=np.ones(6, "f4"), shuffle=True) == state(
        weights=[2, 2, 2, 2, 2, 2 + 1e-15]
    )
    refused(NDArrayIter(np.arange(6), rows=[0, 1, 4]), state(rows=[0, 1, 3]), "other rows")
    refused(NDArrayIter(np.arange(6), weights=range(6)), state(weights=[1] * 6), "other weights")
    its = [
        NDArrayIter(stored(np.arange(60), chunks=(rows,)), shuffle="chunks", buffer_bytes=200)
        for rows in (2, 3)
    ]
    refused(its[0], its[1].state_dict(), "over other chunks")


def test_a_remainder_that_cannot_give_every_part_a_row_is_refused():
    old, _ = loaded(3, "keep")
    new = NDArrayIter(np.arange(10), None, 3, True, "keep", seed=0, num_parts=2)
    refused(new, old.state_dict(), "cannot give each of num_parts=2 a row.*1 rows are to come")


GOOD = loaded(1)[0].state_dict()


@pytest.mark.parametrize("key", GOOD)
def test_a_malformed_state_is_refused(key):
    states = [{name: value for name, value in GOOD.items() if name != key}]
    states += [{**GOOD, key: junk} for junk in (-1, 1.5, "x", [0, 0], {}, np.arange(3))]
    if key in ("format", "num_data", "carried", "position", "batches"):
        states.append({**GOOD, key: 50})
    for state in states:
        refused(loaded(0)[1], state, "Pass what state_dict|Build the iterator|Upgrade|same file")


def test_a_newer_format_and_what_is_no_state_are_refused():
    refused(loaded(0)[1], {"format": 3}, "format 3.*Upgrade ndbatch")
    refused(loaded(0)[1], [GOOD], "The state is a list")


def test_a_state_loads_under_another_tail_unless_it_carries_rows():
    old, _ = loaded(1, "keep")
    new = NDArrayIter(np.arange(10), None, 4, True, "pad")
    new.load_state_dict({**old.state_dict(), "position": np.int64(3)})
    assert real(new) == real(old)
    new.reset()
    refused(new, loaded(3, "roll_over")[0].state_dict(), "last_batch_handle='roll_over'")


def test_set_epoch_does_not_replay_an_epoch_of_which_only_a_tail_was_left():
    old, new = (NDArrayIter(np.arange(10), None, size, False, "roll_over") for size in (2, 5))
    assert real(old.next() for _ in range(3)) == list(range(6))
    new.load_state_dict(old.state_dict())
    new.set_epoch(0)
    assert real([new.next()]) == [6, 7, 8, 9, 0]
