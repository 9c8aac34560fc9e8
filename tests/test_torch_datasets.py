"""What torch's loader takes: its keywords, `__getitems__`, and samplers of keys."""

import inspect

import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, Dataset
from tests.support import decodes, needs


def lists(loader):
    with loader:
        return [np.asarray(batch).tolist() for batch in loader]


class Batched:
    def __len__(self):
        return 5

    def __getitems__(self, indices):
        return [10 * index for index in indices]


class Both(Batched):
    def __getitem__(self, index):
        return -index

    __getitems__ = Batched.__getitems__


class OwnItem(Batched):
    def __getitem__(self, index):
        return -index


class Collating(Both):
    def __getitems__(self, indices):
        return np.array(indices), "finished"


def noisy(count=9):
    return ArrayDataset(range(count)).transform(lambda n, rng: n + rng.random(), rng=True)


def test_torchs_two_keywords_are_ours():
    assert lists(DataLoader(range(5), 2, drop_last=True, collate_fn=sum)) == [1, 5]
    assert lists(DataLoader(range(3), 2, drop_last=False)) == [[0, 1], [2]]
    assert lists(DataLoader(range(3), batch_sampler=[[2]], drop_last=False)) == [[2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_last": False, "last_batch": "keep"}, "last_batch and drop_last cannot"),
        ({"collate_fn": sum, "batchify_fn": sum}, "batchify_fn and collate_fn cannot"),
        ({"drop_last": True, "batch_size": 9}, "drop_last=True with 3 rows.*drop_last=False"),
        ({"drop_last": True, "batch_size": None, "batch_sampler": [[0]]}, "and drop_last cannot"),
        ({"drop_last": "yes"}, "drop_last='yes'"),
        ({"collate_fn": 3}, "collate_fn=3"),
        ({"generator": None}, "'generator'. Pass seed="),
    ],
)
def test_bad_keywords_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader([1, 2, 3], **{"batch_size": 2, **options})


def test_each_of_torchs_keywords_is_taken_or_has_a_remedy():
    theirs = inspect.signature(pytest.importorskip("torch").utils.data.DataLoader).parameters
    lacking = theirs.keys() - inspect.signature(DataLoader).parameters
    assert lacking
    for keyword in lacking:
        with pytest.raises(TypeError, match=rf"'{keyword}'\. \w"):
            DataLoader([1], 1, **{keyword: theirs[keyword].default})


@pytest.mark.parametrize(
    ("dataset", "factor"),
    [(Batched(), 10), (Both(), 10), (OwnItem(), -1), (ArrayDataset(Both()).transform(abs), 10)],
)
def test_getitems_is_called_unless_a_subclass_overrides_getitem_alone(dataset, factor, workers):
    assert lists(DataLoader(dataset, 3, **workers)) == [
        [factor * n for n in rows] for rows in ([0, 1, 2], [3, 4])
    ]


def test_getitems_that_is_only_forwarded_by_getattr_is_not_called():
    class Wrapper:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index + 100

        def __getattr__(self, name):
            return getattr(Batched(), name)

    assert lists(DataLoader(Wrapper(), 2)) == [[100, 101]]


def test_a_finished_batch_goes_to_collate_fn_and_otherwise_samples_are_read_singly():
    rows, word = DataLoader(Collating(), 2, collate_fn=lambda batch: batch).next()
    assert (rows.tolist(), word) == ([0, 1], "finished")
    assert lists(DataLoader(Collating(), 2)) == [[0, -1], [-2, -3], [-4]]
    assert lists(DataLoader(Collating(), 2, batchify_fn=sum)) == [-1, -5, -4]


def test_getitems_cannot_lose_a_sample():
    def short(self, indices):
        return indices[1:]

    with pytest.warns(UserWarning, match="gave a list of 4 for 5 indices"):
        assert lists(DataLoader(type("S", (Both,), {"__getitems__": short})(), 5)) == [
            [0, -1, -2, -3, -4]
        ]
    with pytest.raises(ValueError, match="gave a list of 4 for 5 indices"):
        DataLoader(type("S", (Batched,), {"__getitems__": short})(), 5).next()


def test_an_error_in_getitems_names_the_sample():
    class Failing(Batched):
        def __getitems__(self, indices):
            return [1 // (index - 3) for index in indices]

    with pytest.raises(ZeroDivisionError) as caught:
        DataLoader(Failing(), 5).next()
    assert "at index 3" in str(getattr(caught.value, "__notes__", caught.value.__cause__))


def test_each_sample_has_its_own_generator_beneath_getitems(workers):
    class Wrapper:
        def __init__(self):
            self.inner = noisy()

        def __len__(self):
            return 9

        def __getitems__(self, indices):
            try:
                return [self.inner[index] for index in indices]
            except Exception:
                return [0.0] * len(indices)

    expected = lists(DataLoader(noisy(), 4, True, seed=0))
    assert lists(DataLoader(Wrapper(), 4, True, seed=0, **workers)) == expected


@needs("torch")
def test_torchs_wrappers_keep_each_samples_random_numbers(workers):
    from torch import tensor
    from torch.utils.data import StackDataset, Subset

    expected = lists(DataLoader(noisy(), 2, sampler=[8, 1, 5], seed=0))
    nested = Subset(Subset(noisy(), tensor([5, -1, 1])), np.array([1, 2, 0]))
    assert lists(DataLoader(nested, 2, seed=0, **workers)) == expected
    stacked = Subset(StackDataset(noisy()), [8, 1, 5])
    assert lists(DataLoader(stacked, 2, seed=0, **workers)) == [[batch] for batch in expected]
    assert lists(DataLoader(Subset(Batched(), [4, 2]), 2)) == [[40, 20]]
    assert lists(DataLoader(Subset(OwnItem(), [4, 2]), 2)) == [[-4, -2]]
    with pytest.raises(IndexError, match="Index 9 is out of range"):
        DataLoader(Subset(noisy(), [0, 9]), 2).next()


@needs("torch")
def test_a_subset_of_a_file_decodes_each_chunk_once(stored):
    from torch.utils.data import Subset

    dataset = ArrayDataset(stored(np.arange(64), chunks=(16,), compression=1))
    loader = DataLoader(Subset(dataset, range(32)), 4, True)
    assert sorted(np.concatenate([*loader, *loader])) == sorted([*range(32)] * 2)
    assert decodes(loader) == 2


@needs("datasets")
def test_a_hugging_face_dataset_is_read_once_a_batch_and_gives_the_same_dicts(monkeypatch):
    from datasets import Dataset as Table

    table, keys, real = Table.from_dict({"n": range(5), "s": [*"abcde"]}), [], Table.__getitem__
    expected = list(DataLoader(list(table), 3, True, seed=0))
    monkeypatch.setattr(Table, "__getitem__", lambda t, key: keys.append(key) or real(t, key))
    np.testing.assert_equal(list(DataLoader(table, 3, True, seed=0)), expected)
    assert keys == [batch["n"].tolist() for batch in expected]


class Keyed(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, key):
        return f"{type(key).__name__} {key}"


def test_a_samplers_keys_are_passed_on_and_roll_over(workers):
    keys = ["a", (1, 2), np.int8(2), 0.5, np.datetime64(1, "ns")]
    names = [Keyed()[key] for key in [*keys[:2], 2, *keys[3:]]]
    with DataLoader(Keyed().transform(str), 2, False, keys, "rollover", **workers) as loader:
        assert [name for batch in loader.repeat(2) for name in batch] == 2 * names
        assert loader.idx.tolist()[1:] == keys
    samples = {"p": 1, "q": 2}
    assert lists(DataLoader(samples, batch_sampler=[["q", "p"], ["p"]], **workers)) == [[2, 1], [1]]


def test_many_keys_and_keys_in_a_reused_buffer_arrive_as_they_were():
    class Reusing:
        def __len__(self):
            return 2

        def __iter__(self):
            for buffer[0] in (2, 0):
                yield buffer

    buffer, many = np.zeros(1, int), [str(n) for n in range(100_000)]
    assert lists(DataLoader(np.arange(5, 8), 2, sampler=Reusing())) == [[[7], [5]]]
    assert DataLoader(Keyed(), 2, sampler=many).idx.tolist() == many


@pytest.mark.parametrize("key", ["1", 1.0, [1]])
def test_our_own_datasets_take_only_positions(key):
    rows = ArrayDataset(np.arange(3))
    for dataset in (rows, rows.transform(abs), rows.filter(bool)):
        with pytest.raises(TypeError, match="must give integer indices"):
            DataLoader(dataset, 1, sampler=[key]).next()
