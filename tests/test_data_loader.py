import collections
import copy
import dataclasses
import io
import itertools
import json
import pickle
import random
import traceback
from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, Dataset, NDArrayIter, Ragged
from ndbatch.batchify import AsList, Pad, Stack, Tuple
from tests.support import (
    BACKENDS,
    WORKERS,
    decodes,
    needs,
    padded,
    same,
    to_numpy,
    write_csr,
    write_vlen,
)
from tests.test_contract import SOURCES, cases

ROWS = [[1, 2, 3, 1, 2, 6], [3, 2, 1, 1, 5], [3, 1, 2, 6], [1, 2, 2, 6], [1, 4]]


def lists(loader):
    return [to_numpy(batch).tolist() for batch in loader]


def test_rows_of_different_lengths_raise_at_once_and_name_pad(workers):
    with (
        DataLoader(ArrayDataset(ROWS, ROWS), 3, **workers) as loader,
        pytest.raises(ValueError, match=r"\(6,\), \(5,\), \(4,\).*Pad"),
    ):
        list(loader)


def test_rows_of_different_lengths_are_padded_by_batchify_or_by_a_transform(workers):
    dataset, function = ArrayDataset(ROWS, Ragged(ROWS)), Tuple(Pad(pad_val=-1), Pad(pad_val=9))
    with DataLoader(dataset, 3, batchify_fn=function, **workers) as loader:
        assert [(a.tolist(), b.tolist()) for a, b in loader] == [
            (padded(rows, width, -1), padded(rows, width, 9))
            for rows, width in ((ROWS[:3], 6), (ROWS[3:], 4))
        ]
    dataset = dataset.transform(lambda x1, x2: tuple(padded([x1, x2], 6)))
    with DataLoader(dataset, 3, **workers) as loader:
        assert [(a.shape, b.shape) for a, b in loader] == [((3, 6), (3, 6)), ((2, 6), (2, 6))]


@pytest.mark.parametrize("count", [1, 1025])
@pytest.mark.parametrize("transformed", [False, True])
def test_a_last_batch_of_one_keeps_its_axis(count, transformed, workers):
    x = np.random.default_rng(0).random((count, 11, 12))
    dataset = ArrayDataset(x).transform(lambda row: row) if transformed else ArrayDataset(x)
    with DataLoader(dataset, 1024, last_batch="keep", **workers) as loader:
        same(list(loader)[-1], x[-1:])


@pytest.mark.parametrize("thread_pool", [False, True])
@pytest.mark.once
def test_fifty_thousand_samples_arrive_in_order_from_twelve_workers(thread_pool):
    from fastprogress.fastprogress import ConsoleProgressBar
    from tqdm import tqdm

    dataset = ArrayDataset(range(50_000)).transform(lambda n: {"n": n, "twice": 2.0 * n})
    alone = [batch["n"].tolist() for batch in DataLoader(dataset, 256, True, seed=1)]
    with DataLoader(dataset, 256, True, num_workers=12, thread_pool=thread_pool, seed=1) as loader:
        assert len(loader) == 196 and list(map(len, alone)) == [256] * 195 + [80]
        bar = tqdm(loader, file=io.StringIO())
        assert [batch["n"].tolist() for batch in bar] == alone
        assert (bar.n, bar.total) == (196, 196)
        bar = ConsoleProgressBar(loader, display=False)
        bar.update = (updates := []).append
        assert sum(len(batch["n"]) for batch in bar) == 50_000
        assert (updates[-1], bar.total) == (196, 196)


@pytest.mark.parametrize("tail", ["keep", "discard", "rollover", "roll_over"])
def test_the_batches_are_ndarray_iters(tail, workers):
    it = NDArrayIter(np.arange(10), None, 3, True, tail.replace("lo", "l_o"), seed=4)
    with DataLoader(list(range(10)), 3, True, last_batch=tail, seed=4, **workers) as loader:
        for _ in range(4):
            assert len(loader) == len(it)
            assert lists(loader) == [batch.data[0].tolist() for batch in it]
            assert loader.idx.tolist() == it.idx.tolist() and loader.epoch == it.epoch


@pytest.mark.parametrize(("kind", "backend"), cases(lambda ranks: 2 in ranks))
def test_whole_arrays_give_the_bytes_that_single_samples_do(kind, backend, stored, tmp_path):
    x = np.random.default_rng(0).integers(0, 3, (23, 4)).astype("f4")
    dataset = ArrayDataset(SOURCES[kind][1](x, stored, tmp_path), list(range(23)))
    options = {"shuffle": True, "seed": 0, "backend": backend}
    fast, slow = (DataLoader(d, 5, **options) for d in (dataset, dataset.transform(lambda *s: s)))
    for ours, theirs in zip(fast, slow, strict=True):
        same(ours[0], x[to_numpy(ours[1])])
        assert type(ours) is type(theirs) is tuple
        for a, b in zip(ours, theirs, strict=True):
            assert type(a) is type(b) and a.dtype == b.dtype
            assert to_numpy(a).tobytes() == to_numpy(b).tobytes()


def test_an_untransformed_array_dataset_is_not_read_sample_by_sample(stored):
    dataset = ArrayDataset(stored(np.arange(1000), chunks=(100,), compression=1), [0.5] * 1000)
    loader = DataLoader(dataset, 10, True)
    assert sum(len(x) for x, _ in loader) == 1000 and decodes(loader) == 10


def test_a_subclass_of_array_dataset_is_asked_for_its_samples():
    class Negated(ArrayDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert lists(DataLoader(Negated(np.arange(3)), 3)) == [[0, -1, -2]]
    assert lists(DataLoader(Negated(np.arange(3)).transform(lambda n: 2 * n), 3)) == [[0, -2, -4]]


def test_hdf5_strings_sparse_rows_and_ragged_rows_are_samples(stored, workers):
    matrix = scipy.sparse.random(5, 4, 0.5, "csr", random_state=0)
    dataset = ArrayDataset(
        stored(np.array(list("abcde"), "S1")),
        stored(lambda file: write_csr(file, "x", matrix)),
        stored(lambda file: write_vlen(file, "x", ROWS)),
    )
    with DataLoader(dataset, 5, batchify_fn=Tuple(Stack(), Stack(), Pad()), **workers) as loader:
        names, sparse, rows = loader.next()
    assert names == list("abcde") and rows.tolist() == padded(ROWS, 6)
    same(sparse, matrix.toarray())


def test_a_transform_that_writes_in_place_leaves_the_source_alone():
    x = np.zeros((4, 2))
    dataset = ArrayDataset(x).transform(lambda row: np.add(row, 1, out=row))
    assert dataset[0].tolist() == [1, 1] and DataLoader(dataset, 4).next().all() and not x.any()


def test_transforms_and_filters_compose():
    Pair = namedtuple("Pair", "x y")
    dataset = ArrayDataset([Pair(n, -n) for n in range(6)]).transform_first(lambda x: 10 * x)
    assert dataset[-1] == Pair(50, -5) and type(dataset[0]) is Pair
    assert list(dataset.filter(lambda x, y: y % 2).transform(lambda x, y: x + y)) == [9, 27, 45]
    assert list(dataset.filter(lambda pair: pair.x > 40)) == [(50, -5)]
    with pytest.raises(IndexError, match="Index 6 is out of range"):
        dataset[6]


def test_seeded_transforms_give_the_same_batches_from_any_workers_and_batch_size():
    dataset = ArrayDataset(range(12)).transform(lambda n, rng: (rng.random(), n), rng=True)
    dataset = dataset.transform(lambda a, n, rng: [a, rng.random(), n], rng=True)
    runs = []
    for size, workers in zip((4, 3, 5), WORKERS.values(), strict=True):
        with DataLoader(dataset, size, True, seed=2, **workers) as loader:
            runs.append(np.concatenate(list(loader.repeat(2))))
    same(runs[1], runs[0])
    same(runs[2], runs[0])
    assert len(set(runs[0][:, :2].ravel())) == 48 and dataset[0] != dataset[0]


def test_global_generators_do_not_repeat_across_workers_or_epochs(workers):
    dataset = ArrayDataset(range(16)).transform(lambda _: [np.random.rand(), random.random()])
    with DataLoader(dataset, 2, **workers) as loader:
        assert len(set(np.concatenate(list(loader.repeat(3))).ravel())) == 96


class Failing(Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7:
            raise self.error()
        return index


class Missing(OSError):
    def __init__(self, path):
        super().__init__(2, "gone", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def local_error():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.first = first

    return Odd, lambda: Odd(1, 2)


def unpicklable_error():
    return ValueError, lambda: ValueError("held", (item for item in ()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (KeyError, lambda: KeyError("k")),
        lambda: (IndexError, IndexError),
        lambda: (RuntimeError, StopIteration),
        lambda: (IndexError, lambda: np.zeros(2).sum(3)),
        lambda: (json.JSONDecodeError, lambda: json.loads("{")),
        lambda: (Missing, lambda: Missing("a.jpg")),
        lambda: (Frozen, lambda: Frozen(1)),
        local_error,
        unpicklable_error,
    ],
)
def test_an_error_arrives_at_its_batch_with_its_type_traceback_and_index(make, workers):
    kind, error = make()
    with DataLoader(Failing(error), 3, **workers) as loader:
        assert lists(itertools.islice(loader, 2)) == [[0, 1, 2], [3, 4, 5]]
        for _ in range(2):  # It is not skipped.
            with pytest.raises(kind) as caught:
                loader.next()
            text = "".join(traceback.format_exception(caught.value))
            assert "sample at index 7" in text and "raise self.error()" in text
    if kind is not RuntimeError and kind is not ValueError:
        with pytest.raises(kind) as direct:
            Failing(error)[7]
        assert str(caught.value) == str(direct.value)


def test_a_failed_read_of_an_array_names_its_sample():
    from tests.support import Lazy

    dataset = ArrayDataset(Lazy(np.arange(9), 7, OSError("gone"))).transform(abs)
    with pytest.raises(OSError) as caught:
        list(DataLoader(dataset, 3))
    assert "sample at index 7." in "".join(traceback.format_exception(caught.value))


def test_samples_that_differ_name_the_path_and_their_indices(workers):
    samples = [{"a": {"b": 1}}] * 3 + [{"a": {}}]
    with DataLoader(samples, 2, **workers) as loader, pytest.raises(ValueError) as caught:
        list(loader)
    text = "".join(traceback.format_exception(caught.value))
    assert "sample['a']['b']" in text and "indices [2, 3]" in text


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_array_of_a_batch_is_the_backends(backend, workers):
    Pair = namedtuple("Pair", "x name")
    samples = [{"p": Pair(np.full(2, n, "f4"), "s"), "n": n} for n in range(2)]
    with DataLoader(
        samples, 2, backend=backend, pin_memory=backend == "torch", **workers
    ) as loader:
        batch = loader.next()
    assert type(batch["p"]) is Pair and batch["p"].name == ["s", "s"]
    assert type(batch["n"]).__module__.startswith(backend)
    same(batch["p"].x, [[0, 0], [1, 1]])


@needs("torch")
@pytest.mark.parametrize("backend", BACKENDS)
def test_torchs_datasets_and_samplers_work(backend, workers):
    import torch
    from torch.utils import data

    dataset = data.TensorDataset(torch.arange(10.0), torch.arange(10))
    batches = data.BatchSampler(data.SequentialSampler(dataset), 4, False)
    with DataLoader(dataset, batch_sampler=batches, backend=backend, **workers) as loader:
        assert lists(y for _, y in loader) == list(batches)
        assert type(loader.repeat().__next__()[0]).__module__.startswith(backend)


@needs("jax")
@pytest.mark.jax
def test_an_integer_that_jax_would_wrap_is_an_error():
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        DataLoader([2**40], 1, backend="jax").next()


class Rotating:
    """A sampler whose order and length change with its epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5 + self.epoch

    def __iter__(self):
        return iter(np.roll(np.arange(len(self)), self.epoch))


@pytest.mark.parametrize("dataset", [list(range(9)), ArrayDataset(np.arange(9))])
def test_a_sampler_is_asked_each_epoch_and_its_tail_rolls_over(dataset, workers):
    sampler = Rotating()
    with DataLoader(dataset, 2, sampler=sampler, last_batch="rollover", **workers) as loader:
        assert loader.sampler is sampler and lists(loader) == [[0, 1], [2, 3]]
        loader.set_epoch(1)
        assert len(loader) == 3 and lists(loader) == [[4, 5], [0, 1], [2, 3]]


def test_a_batch_sampler_gives_each_batch():
    dataset = ArrayDataset(np.arange(5)).transform(lambda n, rng: (n, rng.random()), rng=True)
    loader = DataLoader(dataset, batch_sampler=[[4], [0, 0, 2]])
    numbers, draws = zip(*loader, strict=True)
    assert lists(numbers) == [[4], [0, 0, 2]] and len(set(np.concatenate(draws))) == 4
    assert (loader.batch_size, loader.num_data, loader.idx.tolist()) == (None, 4, [4, 0, 0, 2])


class Endless:
    def __len__(self):
        return 2

    def __iter__(self):
        return itertools.repeat(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "batch_size is missing"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": "train.h5"}, "open_array"),
        ({"dataset": {"x": [1]}}, r"ArrayDataset\(x, y\)"),
        ({"batch_size": np.ones(3), "shuffle": 4}, "For labels"),
        ({"dataset": ArrayDataset([1], [2]).transform(lambda s: s)}, "2 items of a tuple"),
        ({"dataset": iter([1])}, "__len__ and __getitem__"),
        ({"shuffle": "chunks"}, "shuffle='chunks' is unknown"),
        ({"last_batch": "pad"}, "last_batch='pad' is unknown"),
        ({"last_batch": "discard", "batch_size": 4}, "last_batch='discard' with 3 rows"),
        ({"sampler": [0], "shuffle": True}, "sampler and shuffle=True cannot"),
        ({"sampler": [0], "weights": [1, 1, 1]}, "sampler and weights cannot"),
        ({"batch_sampler": [[0]]}, "batch_sampler and batch_size cannot"),
        ({"sampler": iter([0])}, "length of an epoch is unknown"),
        ({"sampler": []}, "sampler is empty"),
        ({"sampler": [3]}, "index 3, but the dataset has 3"),
        ({"sampler": [-1]}, "index -1"),
        ({"sampler": [True]}, "flatnonzero"),
        ({"dataset": ArrayDataset([1]), "sampler": [0.0]}, "integer indices"),
        ({"sampler": [0.0]}, "must be integers"),
        ({"sampler": Endless()}, r"len\(\) of 2.*gave more"),
        ({"batch_sampler": [0], "batch_size": None}, "for single indices use sampler"),
        ({"batch_sampler": [[]], "batch_size": None}, "at least one index"),
        ({"batchify_fn": AsList}, r"Call it: AsList\(\)"),
        ({"num_workers": -1}, "num_workers=-1"),
        ({"prefetch": -1}, "prefetch=-1"),
        ({"timeout": 0}, "timeout=0"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        DataLoader(**{"dataset": [1, 2, 3], "batch_size": 2, **options}).next()


@pytest.mark.parametrize(
    ("sources", "message"),
    [((), "no sources"), (([1], [1, 2]), "source 1 has 2 samples"), (({"a": 1},), "is a dict")],
)
def test_bad_sources_are_refused(sources, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ArrayDataset(*sources)


@pytest.mark.parametrize("dataset", [list(range(6)), ArrayDataset(np.arange(6))])
def test_a_copy_goes_on_from_the_same_place_and_a_closed_loader_says_so(dataset, workers):
    with DataLoader(dataset, 2, **workers) as loader:
        loader.next()
        for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            with twin:
                assert lists(twin) == [[2, 3], [4, 5]]
        assert loader.peek().tolist() == [2, 3] and loader.dataset is dataset
    assert "closed" in repr(loader)
    with pytest.raises(ValueError, match="closed"):
        loader.next()


def test_a_batch_sampler_may_reuse_its_buffer():
    class Reusing(Endless):
        def __iter__(self):
            buffer = np.arange(2)
            yield buffer
            yield np.add(buffer, 2, out=buffer)

    assert lists(DataLoader(list(range(4)), batch_sampler=Reusing())) == [[0, 1], [2, 3]]


def test_a_jump_carries_none_of_a_samplers_rows():
    loader = DataLoader(list(range(9)), 2, sampler=Rotating(), last_batch="rollover")
    loader.set_epoch(2)
    assert lists(loader) == [[5, 6], [0, 1], [2, 3]]


def test_a_list_of_integers_and_floats_gives_floats_in_every_batch():
    dataset = ArrayDataset([1, 2, 2.5, 3])
    for each in (dataset, dataset.transform(abs)):
        assert [batch.dtype for batch in DataLoader(each, 2)] == [np.float64] * 2


@needs("torch")
def test_arrays_in_a_dataclass_or_a_user_dict_reach_the_device():
    Inner = dataclasses.make_dataclass("Inner", ["code"], frozen=True)

    def made(samples):
        return collections.UserDict(inner=Inner(np.array(samples)))

    loader = DataLoader([1], 1, batchify_fn=made, backend="torch", device="meta")
    assert loader.next()["inner"].code.is_meta


def test_a_tuple_of_inputs_is_refused_and_a_list_or_a_tuple_of_samples_is_not():
    x, y = np.ones((6, 2)), np.arange(6)
    with pytest.raises(TypeError, match=r"pass ArrayDataset\(\*arrays\)"):
        DataLoader((x, y), 2)
    assert DataLoader([x, x], 2).next().shape == (2, 6, 2) and len(DataLoader(tuple(x), 2)) == 3


def test_a_sample_may_be_a_dict_that_has_a_shape():
    class Sample(dict):
        shape = (3,)

    same(DataLoader([Sample(x=1), Sample(x=2)], 2).next()["x"], [1, 2])


def test_a_batch_does_not_take_the_first_tensors_own_attributes():
    torch = pytest.importorskip("torch")

    class Scan(torch.Tensor): ...

    scans = [torch.ones(2).as_subclass(Scan) for _ in range(2)]
    scans[0].affine, scans[1].affine = 1, 2
    assert type(DataLoader(scans, 2, backend="torch").next()) is torch.Tensor
