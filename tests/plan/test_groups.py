"""`epoch_size` and `groups`, against counting."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged, concat, view
from ndbatch.plan import groups as planned
from tests.support import TAILS, expected_batches, same, seeded, through_json, traced_peak


def epochs(count, rows, /, **options):
    it = NDArrayIter(np.arange(rows), None, 1, **{"seed": 0, "shuffle": True} | options)
    return [(it.set_epoch(epoch), it.idx)[1] for epoch in range(count)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(10, 3), (10, 10), (7, 25), (1, 4), (70_000, 50_001)])
def test_epochs_are_stretches_of_the_plain_epochs_end_to_end(rows, size, shuffle):
    passes = np.concatenate(epochs(-(-4 * size // rows), rows, shuffle=shuffle))
    same(epochs(4, rows, shuffle=shuffle, epoch_size=size), passes[: 4 * size].reshape(4, size))


def test_with_a_weight_for_each_row_it_is_the_number_of_draws():
    (drawn,) = epochs(1, 3, weights=[1, 0, 3], epoch_size=4000)
    assert np.bincount(drawn) == pytest.approx([1000, 0, 3000], abs=120)


def draw_groups(rng):
    """Return options, and each source row's group with each group's share of an epoch."""
    rows, count = int(rng.integers(6, 60)), int(rng.integers(1, 7))
    codes = rng.integers(0, count, rows)
    chosen = [None, slice(None, None, -2), rng.permutation(rows)[: rows // 2]][rng.integers(3)]
    iterated = np.arange(rows)[slice(None) if chosen is None else chosen]
    filled = np.bincount(codes[iterated], minlength=count) > 0
    weights = rng.random(count) ** 4 * filled * (rng.random(count) < 0.8)
    options = {"groups": codes, "rows": chosen, "weights": weights if weights.any() else None}
    if rng.integers(4):
        options["epoch_size"] = int(rng.integers(6, 150))
    weights = weights if weights.any() else filled
    return options, iterated, options.get("epoch_size", len(iterated)) * weights / weights.sum()


@pytest.mark.parametrize("seed", range(25))
def test_each_group_has_its_share_and_walks_through_its_rows(seed):
    options, iterated, shares = draw_groups(seeded("groups", str(seed)))
    codes = options["groups"]
    totals, uses = np.zeros(len(shares)), np.zeros(len(codes), int)
    for number, rows in enumerate(epochs(40, len(codes), **options), 1):
        counts = np.bincount(codes[rows], minlength=len(shares))
        assert abs(counts - shares).max() < 1 and counts.sum() == round(shares.sum())
        totals, uses = totals + counts, uses + np.bincount(rows, minlength=len(codes))
        assert abs(totals - number * shares).max() < 1.5
        assert uses[iterated].sum() == uses.sum()
        assert all(np.ptp(uses[iterated][codes[iterated] == n]) <= 1 for n in set(codes[iterated]))


def test_shares_of_under_one_row_are_served_in_turn():
    served = np.concatenate(epochs(70, 10, groups=np.arange(10), epoch_size=3))
    for end in range(3, len(served), 3):
        assert np.ptp(np.bincount(served[:end], minlength=10)) <= 1


def test_shares_carry_over_at_any_epoch():
    weights = np.array([1, 0.3, 1e-3, 0.77])
    for epoch in (2**31 - 1, 5 * 2**32 + 17, 10**15):
        (before, counts), (after, _) = (planned.shares(weights, 11, e) for e in (epoch, epoch + 1))
        assert [b + int(c) for b, c in zip(before, counts, strict=True)] == after
        assert sum(before) == 11 * epoch


def test_a_groups_order_is_new_in_each_pass_and_favours_no_row_or_neighbour():
    halves = np.sort(epochs(400, 40, groups=np.zeros(40, int), epoch_size=20)[::2])
    assert len({tuple(each) for each in halves}) == 200
    has = (halves[:, :, None] == np.arange(40)).any(1).astype(int)
    together = (has.T @ has)[np.triu_indices(40, 1)]
    assert abs(has.sum(0) - 100).max() < 4 * 7.1 and 5 < together.std() < 7.5
    (sparse,) = epochs(1, 10**6, groups="segments", epoch_size=2000)
    gaps = np.diff(np.sort(sparse))
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.1)


def test_groups_are_mixed_throughout_an_epoch():
    (rows,) = epochs(1, 4000, groups=np.arange(4000) < 400)
    assert abs((rows < 400).reshape(10, -1).mean(1) - 0.5).max() < 0.1


def test_a_listed_epoch_is_the_same_as_one_that_is_worked_out(monkeypatch):
    options = {"groups": np.random.default_rng(0).integers(0, 3, 90_000), "weights": [9, 1, 3]}
    listed = epochs(3, 90_000, epoch_size=190_000, **options)
    monkeypatch.setattr(planned, "_LISTED_ROWS", 0)
    same(epochs(3, 90_000, epoch_size=190_000, **options), listed)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_tails_and_parts_apply_and_any_step_resumes_under_other_sizes(seed, grouped, tail):
    rng = seeded(tail, str(seed), str(grouped))
    options = draw_groups(rng)[0] | {"epoch_size": int(rng.integers(24, 50))}
    x = np.arange(len(options["groups"]))
    options = options if grouped else options | {"groups": None, "weights": None}
    orders = [each.tolist() for each in epochs(3, len(x), **options)]

    def parts(count, size, seed=0):
        own = {"seed": seed, "num_parts": count, **options}
        return [NDArrayIter(x, None, size, True, tail, part_index=n, **own) for n in range(count)]

    def step(its):
        own = [(batch := it.next()).data[0][batch.mask] for it in its]
        return [n for each in itertools.zip_longest(*own) for n in each if n is not None]

    its, others = parts(2, 4), parts(3, 2, seed=9)
    for epoch, batches in enumerate(itertools.islice(expected_batches(orders, 8, tail), 2)):
        line, done = [row for rows, pad in batches for row in rows[: len(rows) - pad]], 0
        assert len(its[0]) == len(batches)
        for _ in batches:
            state = through_json(its[1].state_dict())
            if tail == "pad" or len(line) - done >= 6:
                for other in others:
                    other.load_state_dict(state)
                rows = step(others)
                assert others[0].epoch == epoch and rows == line[done:][: len(rows)]
            rows = step(its)
            assert rows == line[done:][: len(rows)]
            done += len(rows)
        assert done == len(line)
        for it in its:
            it.reset()


def test_a_state_is_refused_under_other_groups_weights_or_size():
    options = {"groups": [0, 0, 1, 1], "weights": [1, 2], "epoch_size": 6, "shuffle": True}
    state = NDArrayIter(np.arange(4), **options).state_dict()
    assert state["format"] == 2
    NDArrayIter(np.arange(4), **options | {"weights": {1: 0.2, 0: 0.1}}).load_state_dict(state)
    for change, words in [
        ({"groups": [0, 1, 0, 1]}, "other groups"),
        ({"weights": None}, "other weights for them"),
        ({"groups": None, "weights": None}, "other groups"),
        ({"epoch_size": None}, "epochs of 6 rows, not of 4"),
    ]:
        with pytest.raises(ValueError, match=words):
            NDArrayIter(np.arange(4), **options | change).load_state_dict(state)
    with pytest.raises(ValueError, match="num_data=4"):
        NDArrayIter(np.arange(5), **options | {"groups": [0, 0, 1, 1, 1]}).load_state_dict(state)
    for key, value in [("epoch_size", 2.5), ("epoch_size", -1), ("groups", 3), ("format", 1)]:
        with pytest.raises(ValueError, match="malformed"):
            NDArrayIter(np.arange(4), **options).load_state_dict(state | {key: value})
    plain = NDArrayIter(np.arange(4), shuffle=True, epoch_size=4).state_dict()
    assert plain["format"] == 1
    with pytest.raises(ValueError, match="epochs of 4 rows, not of 3"):
        NDArrayIter(np.arange(4), shuffle=True, epoch_size=3).load_state_dict(plain)


def test_recorded_states_give_their_recorded_batches():
    for case in json.loads(Path(__file__).with_name("states_v2.json").read_text()):
        options = dict(case["options"])
        if modulus := options.get("groups"):
            options["groups"] = np.arange(case["state"]["num_data"]) ** 2 % modulus
        it = NDArrayIter(range(case["state"]["num_data"]), **options)
        it.load_state_dict(case["state"])
        assert [batch.index.tolist() for batch in itertools.islice(it.repeat(), 3)] == case["next"]


def test_weights_go_by_category_or_by_code():
    kinds = pd.Series(pd.Categorical(list("bbbbac"), ["c", "unused", "b", "a"]))
    named = {"a": 1, "b": 2, "c": 0}
    for groups in (kinds, view(kinds), concat([kinds[:2], kinds[2:]])):
        for weights in (named, [0, 0, 2, 1], pd.Series(named), pd.Series([0, 0, 2, 1])):
            (rows,) = epochs(1, 6, groups=groups, weights=weights, epoch_size=12)
            assert np.bincount(rows, minlength=6).tolist() == [2, 2, 2, 2, 4, 0]
    for groups in (np.array([7, 7, 10**12]), np.float32([0, 0, 3]), [True, True, False]):
        assert np.bincount(epochs(1, 3, groups=groups, epoch_size=8)[0]).tolist() == [2, 2, 4]
    counts = pd.Series(codes := [0, 1, 1, 1]).value_counts()  # The most frequent comes first.
    assert sorted(epochs(1, 4, groups=codes, weights=counts)[0]) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="several numbers for a group"):
        epochs(1, 4, groups=codes, weights={0: [1, 2], 1: [1, 2]})
    gappy = np.ma.masked_equal([0, 9, 1, 1], 9)
    assert sorted(epochs(1, 4, groups=gappy, rows=[0, 2, 3], epoch_size=4)[0]) == [0, 0, 2, 3]


def test_pieces_are_the_outermost_concats_inputs_through_any_view(tmp_path):
    web, code = concat([np.zeros((40, 4)), np.zeros((9, 4))]), np.ones((11, 4))
    both = concat([web, np.zeros((0, 4)), code])
    for each in (
        both,
        both[5::2].astype("f4"),
        both.map(abs).cache(tmp_path, key=1),
        both.windows(3, stride=2, episodes=both.segments, pad=(2, 1)),
        both.windows(5, stride=3, episodes=[60], pad=(1, 0)),
        both.windows(2, episodes="rows"),
        both.patches((3,), stride=1),
        concat(
            [
                web.windows(2, episodes=web.segments),
                code[:0, None].repeat(2, 1),
                view(code).windows(2),
            ]
        ),
    ):
        it = NDArrayIter(each, None, 100, True, groups="pieces", weights=[1, 0, 4], epoch_size=100)
        assert it.next().data[0].reshape(100, -1)[:, 0].sum() == 80
    it = NDArrayIter(both, None, 90, True, groups="segments", epoch_size=90)
    assert np.histogram(it.idx, [0, 40, 49, 60])[0].tolist() == [30, 30, 30]


def test_segments_and_pieces_take_no_memory_for_each_row():
    shards = [np.broadcast_to(np.uint16(n), 10**9) for n in range(20)]
    with traced_peak() as peak:
        web, code = (concat(own) for own in (shards[:10], shards[10:]))
        corpus = concat(
            [each.windows(65, stride=8, episodes=each.segments) for each in (web, code)]
        )
        for groups, weights in (("pieces", [0.8, 0.2]), ("segments", [8] * 10 + [2] * 10)):
            it = NDArrayIter(corpus, None, 500, True, groups=groups, weights=weights)
            it.load_state_dict(it.state_dict() | {"epoch": 9, "position": 10**9, "batches": 2})
            assert (it.next().data[0][:, 0] < 10).mean() == pytest.approx(0.8, abs=0.07)
    assert len(corpus) > 2e9 and peak[0] < 2**26


def test_a_data_loader_has_the_same_order(workers):
    both = concat([np.arange(5), np.arange(5, 30)])
    options = {"seed": 1, "groups": "pieces", "epoch_size": 22}
    loader = DataLoader(ArrayDataset(both).transform(int), 4, True, **options, **workers)
    it = NDArrayIter(both, None, 4, True, "keep", **options)
    assert (len(loader), loader.num_data) == (6, 22)
    for ours, batch in zip(loader.repeat(2), pickle.loads(pickle.dumps(it)).repeat(2), strict=True):
        same(ours, batch.data[0])
    by_code = DataLoader(list(range(30)), 22, True, **options | {"groups": [0] * 5 + [1] * 25})
    same(by_code.idx, it.idx)


CODES = [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"epoch_size": 0}, ValueError, "epoch_size=0"),
        ({"epoch_size": 1e6}, TypeError, "epoch_size=1000000.0"),
        ({"epoch_size": 2**50}, ValueError, "too large"),
        ({"epoch_size": 2, "shuffle": "chunks"}, ValueError, "epoch_size and shuffle='chunks'"),
        ({"epoch_size": 2, "buckets": [4]}, ValueError, "epoch_size and buckets"),
        ({"groups": CODES, "shuffle": "chunks"}, ValueError, "groups and shuffle='chunks'"),
        ({"groups": CODES, "buckets": [4]}, ValueError, "groups and buckets"),
        ({"groups": CODES, "shuffle": False}, ValueError, "Pass shuffle=True"),
        ({"groups": CODES, "num_parts": 2}, ValueError, "same seed"),
        ({"groups": "files"}, ValueError, "'segments', 'pieces'"),
        ({"groups": "pieces"}, ValueError, r"no concat\(\)"),
        ({"groups": [0, 1], "rows": [0, 1]}, ValueError, "inputs have 4 rows"),
        ({"groups": list("aabb")}, TypeError, r"encode\(\)"),
        ({"groups": [0, -1, 1, 1]}, ValueError, "Row 1 has no group.*rows="),
        ({"groups": [0, 1, np.nan, 1]}, ValueError, "Row 2 has no group"),
        ({"groups": [0, 1, 0.5, 1]}, ValueError, "Row 2 has no group"),
        ({"groups": pd.Series(["a", None] * 2, dtype="category")}, ValueError, "Row 1 has no"),
        ({"groups": CODES, "weights": [1]}, ValueError, "there are 2 groups"),
        ({"groups": CODES, "weights": [1, 1, 1, 1]}, ValueError, "group 2 has a weight above 0"),
        ({"groups": CODES, "weights": [1, 1], "rows": [0]}, ValueError, "group 1 has a weight"),
        ({"groups": CODES, "weights": [0, 0]}, ValueError, "all zero"),
        ({"groups": CODES, "weights": [1, -1]}, ValueError, "not negative"),
        ({"groups": CODES, "weights": {0: 1}}, ValueError, "no number for the group 1"),
        ({"groups": CODES, "weights": {"a": 1}}, ValueError, "key 'a'.*numbered from 0"),
        ({"weights": {0: 1}}, TypeError, "with groups="),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        NDArrayIter(Ragged([[1]] * 4), **{"shuffle": True} | options)


def test_weights_by_number_never_go_to_another_segment_after_a_slice():
    files = concat([np.full(2, number) for number in range(3)])
    options = {"shuffle": True, "groups": "segments", "weights": {0: 0, 1: 1, 2: 0}}
    with pytest.raises(ValueError, match=r"key 2, and there are 2 groups.*rows="):
        NDArrayIter(files[2:], **options)
    same(NDArrayIter(files, None, 4, rows=range(2, 6), **options).next().data[0], [1] * 4)


def test_groups_that_cannot_be_found_are_refused():
    both = concat([np.arange(3), np.arange(4)])
    for kind in ("segments", "pieces"):
        with pytest.raises(ValueError, match=r"another order.*rows="):
            NDArrayIter(both[::-1], shuffle=True, groups=kind)
    with pytest.raises(ValueError, match="epoch_size and sampler"):
        DataLoader(both, 2, sampler=[0], epoch_size=1)
    with pytest.raises(ValueError, match=r"no concat\(\)"):
        DataLoader(ArrayDataset(both).filter(bool), 2, True, groups="pieces")
