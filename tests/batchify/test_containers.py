from functools import partial

import numpy as np
import pytest

from ndbatch import DataContainer, DataLoader, collate
from tests.support import needs, same

SIZES = [(2, 3), (4, 1), (1, 1), (3, 5), (2, 2)]
KINDS = ["numpy", pytest.param("torch", marks=needs("torch"))]


def samples(kind):
    wrap = np.asarray if kind == "numpy" else pytest.importorskip("torch").from_numpy
    return [
        {
            "image": DataContainer(wrap(np.full((3, *size), n, "f4")), pad_value=-1, pad_dims=2),
            "meta": DataContainer({"n": n, "scale": np.ones(n)}, cpu_only=True),
            "label": n,
        }
        for n, size in enumerate(SIZES)
    ]


def check(batch, kind):
    groups = batch["image"].data
    assert [tuple(group.shape) for group in groups] == [(2, 3, 4, 3), (2, 3, 3, 5), (1, 3, 2, 2)]
    for n, (height, width) in enumerate(SIZES):
        expected = np.full(groups[n // 2].shape[1:], -1)
        expected[:, :height, :width] = n
        same(groups[n // 2][n % 2], expected)
    assert {type(a).__module__ for a in (*groups, batch["label"])} == {kind}
    assert [[meta["n"] for meta in group] for group in batch["meta"].data] == [[0, 1], [2, 3], [4]]
    assert batch["meta"].cpu_only and type(batch["meta"].data[0][1]["scale"]) is np.ndarray


@pytest.mark.parametrize("kind", KINDS)
def test_containers_are_padded_by_group_under_our_loader(kind, workers):
    in_pairs = partial(collate, samples_per_gpu=2)
    with DataLoader(samples(kind), 5, batchify_fn=in_pairs, **workers) as loader:
        check(loader.next(), kind)


@needs("torch")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.filterwarnings("ignore:os.fork")
def test_containers_are_padded_by_group_under_torchs_loader(kind, count):
    from torch.utils import data

    in_pairs = partial(collate, samples_per_gpu=2)
    (batch,) = data.DataLoader(samples(kind), 5, collate_fn=in_pairs, num_workers=count)
    check(batch, kind)


@needs("torch")
def test_cpu_only_data_stays_off_the_device():
    import torch

    sample = [DataContainer(np.ones(2)), DataContainer(torch.ones(1), cpu_only=True)]
    options = {"batchify_fn": collate, "backend": "torch"}
    for image, meta in (
        DataLoader([tuple(sample)], 1, device="meta", **options).next(),
        [part.to("meta") for part in DataLoader([tuple(sample)], 1, **options).next()],
    ):
        assert image.data[0].is_meta and meta.data[0][0].is_cpu


def test_lists_are_joined_tuples_are_columns_and_the_rest_is_stacked():
    joined, pair, names = collate([([1, 2], (np.ones(2), 0.5), "a"), ([3], (np.ones(2), 1), "b")])
    same(joined, [1, 2, 3])
    assert type(pair) is list and pair[0].shape == (2, 2) and names == ["a", "b"]
    assert collate([[DataContainer(n, stack=False)] * 2 for n in (0, 1)], 3).data == [
        [0, 0, 1],
        [1],
    ]


@pytest.mark.parametrize(
    ("batch", "size", "message"),
    [
        ([DataContainer(np.ones(n), pad_dims=None) for n in (1, 2)], -1, "pad_dims=None"),
        ([DataContainer(np.ones((n, 2)), pad_dims=1) for n in (1, 2)], -1, r"\(1, 2\), \(2, 2\)"),
        ([DataContainer(np.ones(2), pad_dims=2)], -1, "fewer than pad_dims=2"),
        ([DataContainer(1), DataContainer(1, stack=False)], -1, "has stack=True"),
        ([DataContainer({})], -1, "cpu_only=True"),
        ([{"a": DataContainer(1)}, {"a": 1}], -1, r"sample\['a'\] is of type DataContainer"),
        ([np.ones(1), np.ones(2)], -1, "Wrap it in a DataContainer"),
        ([1], 0, "samples_per_gpu=0"),
    ],
)
def test_what_cannot_be_collated_is_an_error(batch, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate(batch, size)
