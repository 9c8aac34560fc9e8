"""`num_parts`, against one process with the global batch size."""

import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter
from tests.support import TAILS, decodes, same, values


def parts_of(count, *arguments, door=NDArrayIter, **options):
    return [door(*arguments, num_parts=count, part_index=r, **options) for r in range(count)]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("seed", range(25))
def test_the_parts_interleave_to_the_global_batches(tail, seed):
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(1, 6)), int(rng.integers(2, 5))
    least = {"pad": 1, "keep": count}.get(tail, count * size)
    x = np.arange(rng.integers(least, least + 40))
    options = {"seed": seed, "weights": rng.random(len(x)) if seed % 3 == 0 else None}
    whole = NDArrayIter(x, None, size * count, seed % 2, tail, **options)
    parts = parts_of(count, x, None, size, seed % 2, tail, **options)
    evened = tail == "keep" and 0 < len(x) % (size * count) < count
    for _ in range(3):
        assert {len(part) for part in parts} == {len(whole)}
        expected, got = list(whole), [list(part) for part in parts]
        for rank, (part, batches) in enumerate(zip(parts, got, strict=True)):
            assert len(batches) == len(expected)
            same(part.idx, whole.idx[rank::count])
            same(np.concatenate([b.data[0][b.mask] for b in batches]), part.idx)
            assert all(0 < len(b.index) <= size and b.pad == (~b.mask).sum() for b in batches)
            assert part.provide_data[0].shape[0] == max(len(b.index) for b in batches)
            for ours, all_parts in list(zip(batches, expected, strict=True))[: -2 * evened or None]:
                same(ours.index, all_parts.index[rank::count])
                same(ours.mask, all_parts.mask[rank::count])


def test_a_parts_last_batch_can_be_all_filler():
    last = [list(part)[-1] for part in parts_of(2, np.arange(65), None, 32)]
    assert [(batch.pad, batch.mask.sum()) for batch in last] == [(31, 1), (32, 0)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, "chunks"])
@pytest.mark.parametrize("buffer_bytes", [0, 400, 2**20])
def test_keep_evens_out_the_last_two_batches_however_they_are_read(
    workers, shuffle, buffer_bytes, stored
):
    x = stored(np.arange(37), chunks=(5,), compression=1)
    options = {"seed": 0, "num_workers": workers, "buffer_bytes": buffer_bytes}
    parts = [list(part) for part in parts_of(3, x, None, 4, shuffle, "keep", **options)]
    assert [[len(b.index) for b in batches] for batches in parts] == [
        [4, 4, 2, 3],
        *[[4, 4, 2, 2]] * 2,
    ]
    batches = [batch for batches in parts for batch in batches]
    assert sorted(np.concatenate([batch.data[0] for batch in batches])) == list(range(37))
    assert all((batch.data[0] == batch.index).all() for batch in batches)


@pytest.mark.parametrize("tail", ["pad", "roll_over"])
@pytest.mark.parametrize("share", [1 / 64, 1 / 4, 2])
@pytest.mark.once
def test_eight_parts_together_decode_each_chunk_about_once(share, tail, stored):
    x = np.arange(40_003 * 32, dtype=np.float32).reshape(-1, 32)
    dataset = stored(x, chunks=(50, 32), compression=1)
    parts = parts_of(
        8, dataset, None, 16, "chunks", tail, seed=1, buffer_bytes=int(x.nbytes * share)
    )
    for epoch in range(2):
        before = sum(map(decodes, parts))
        batches = [batch for part in parts for batch in part]
        count = sum(map(decodes, parts)) - before
        assert count <= 1.25 * 801 and (epoch or count >= 801 - 8)
        rows = np.concatenate([batch.index[batch.mask] for batch in batches])
        same(np.concatenate([batch.data[0][batch.mask] for batch in batches]), x[rows])
        assert tail != "pad" or sorted(rows) == list(range(len(x)))


def test_each_part_has_random_numbers_of_its_own_and_all_have_one_state(workers):
    def noise(arrays, rng):
        return {"data": rng.random(2)}

    dataset = ArrayDataset(range(8)).transform(lambda _, rng: rng.random(), rng=True)
    for parts in (
        parts_of(2, np.zeros(8), None, 2, transform=noise),
        parts_of(2, dataset, 2, door=DataLoader, **workers),
    ):
        assert len({float(np.ravel(list(part.next()))[0]) for part in parts}) == 2
        assert parts[0].state_dict() == parts[1].state_dict()


def test_a_samples_random_numbers_do_not_depend_on_the_parts():
    dataset = ArrayDataset(range(12)).transform(lambda _, rng: rng.random(), rng=True)
    whole = np.concatenate(list(DataLoader(dataset, 4, seed=0)))
    for rank, part in enumerate(parts_of(3, dataset, 2, door=DataLoader, seed=0)):
        same(np.concatenate(list(part)), whole[rank::3])


@pytest.mark.parametrize("door", [NDArrayIter, DataLoader])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_parts": 0}, "num_parts=0"),
        ({"num_parts": "all"}, "num_parts='all' is unknown"),
        ({"num_parts": 2, "part_index": 2}, "part_index=2 is out of range"),
        ({"part_index": -1}, "part_index=-1"),
        ({"num_parts": "auto", "part_index": 1}, "finds it too"),
        ({"num_parts": 2, "shuffle": True}, "same seed= on every rank"),
        ({"num_parts": 2, "weights": np.ones(5)}, "same seed= on every rank"),
        ({"num_parts": 6, "tail": "keep"}, "cannot give each of num_parts=6 a row"),
        ({"num_parts": 2, "tail": "keep", "batch_size": 1}, "a larger batch_size"),
        ({"num_parts": 3, "tail": "discard"}, "batch_size=2 for each of num_parts=3"),
    ],
)
def test_bad_parts_are_refused(door, options, message):
    tail = "last_batch" if door is DataLoader else "last_batch_handle"
    options = {tail if key == "tail" else key: value for key, value in options.items()}
    with pytest.raises(ValueError, match=message):
        door(np.arange(5), **{"batch_size": 2, **options})


@pytest.mark.parametrize("options", [{"sampler": [0], "batch_size": 1}, {"batch_sampler": [[0]]}])
def test_a_users_sampler_has_no_parts_and_no_checkpoints(options):
    with pytest.raises(ValueError, match=r"cannot divide your own.*Use shuffle="):
        DataLoader([1, 2], num_parts=2, **options)
    state = DataLoader([1, 2], 1).state_dict()
    for call in (DataLoader.state_dict, lambda loader: loader.load_state_dict(state)):
        with pytest.raises(ValueError, match=r"cannot know the order.*Use shuffle="):
            call(DataLoader([1, 2], **options))


def test_auto_is_one_part_without_a_group_unless_a_launcher_says_otherwise(monkeypatch):
    assert len(NDArrayIter(np.arange(4), shuffle=True, num_parts="auto")) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    it = NDArrayIter(np.arange(4), num_parts="auto")
    assert "epoch=0" in repr(it) and (it.batch_size, it.num_data) == (1, 4)
    with pytest.raises(RuntimeError, match=r"WORLD_SIZE is 2.*init_process_group"):
        len(it)


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
@pytest.mark.filterwarnings("error")
def test_auto_is_refused_among_tasks_that_have_no_group(variable, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # As in a batch script, which is one process.
    monkeypatch.setenv(variable, "1")
    assert len(NDArrayIter(np.arange(4), num_parts="auto")) == 4
    monkeypatch.setenv(variable, "4")
    it = NDArrayIter(np.arange(4), num_parts="auto")  # The group may yet be started.
    with pytest.raises(RuntimeError, match=f"{variable} is 4.*num_parts.*part_index"):
        len(it)
    assert len(list(NDArrayIter(np.arange(4)))) == 4


def test_auto_notices_a_group_that_starts_after_a_look_at_the_iterator(monkeypatch):
    fresh, looked_at, loaded = (NDArrayIter(np.arange(8), num_parts="auto") for _ in range(3))
    assert len(fresh) == 8 and next(iter(looked_at)) and loaded.next() and loaded.next()
    monkeypatch.setattr("ndbatch.loader.group_parts", lambda: (2, 1))
    assert values(fresh) == values(looked_at) == [[1], [3], [5], [7]]
    assert values(loaded) == [[3], [5], [7]]
