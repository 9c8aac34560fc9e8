"""A transform's arguments, and the keys that it adds and drops."""

import functools
import threading
from collections.abc import Mapping

import numpy as np
import pytest

from ndbatch import DataBatch, DataDesc, NDArrayIter
from tests.support import same

X, Y = np.arange(30.0).reshape(10, 3), np.arange(10)


def test_a_transform_of_one_argument_makes_no_generator_and_draws_no_seed(monkeypatch):
    monkeypatch.delattr("ndbatch.reading.batches.transform_rng")
    before = np.random.get_state()[1:3]
    for batch in NDArrayIter(X, None, 4, transform=lambda arrays: {"data": -arrays["data"]}):
        same(batch["data"], -X[batch.index])
    assert np.random.get_state()[2] == before[1]


def test_a_second_parameter_gets_the_generator_if_it_is_required_or_named_rng():
    def noting(arrays, rng=None, other=None):
        seen.append(type(rng))
        return arrays

    for transform, kind in [
        (noting, np.random.Generator),
        (lambda arrays, draws: noting(arrays, draws), np.random.Generator),
        (functools.partial(noting, rng=None), type(None)),
        (lambda arrays, scale=0.5: noting(arrays, scale), float),
        (lambda *given: noting(*given), type(None)),
    ]:
        seen = []
        NDArrayIter(X, transform=transform).next()
        assert seen == [kind]


def test_other_keys_are_an_error_at_their_own_batch_whichever_thread_is_first():
    later_done = threading.Event()

    def fickle(arrays):
        first = arrays["data"][0]
        if first == 2:
            later_done.set()
        if first == 1:
            assert later_done.wait(10)
        return {**arrays, "extra": arrays["data"]} if first == 2 else arrays

    it = NDArrayIter(Y, transform=fickle, num_workers=2, buffer_bytes=2**20)
    assert [it.next().keys(), it.next().keys()] == [["data"], ["data"]]
    with pytest.raises(ValueError, match=r"\['data', 'extra'\], and for another batch \['data'\]"):
        it.next()


def test_the_same_keys_in_another_order_are_delivered_in_the_first():
    def swapping(arrays):
        pairs = [("p", arrays["data"]), ("q", -arrays["data"])]
        return dict(pairs[:: -1 if arrays["data"][0] % 2 else 1])

    assert [tuple(map(np.sum, b)) for b in NDArrayIter(Y, transform=swapping)] == [
        (n, -n) for n in Y
    ]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda arrays: {"softmax_label": arrays["softmax_label"]}, "leaves the batch no data"),
        (lambda arrays: {}, "leaves the batch no data"),
        (lambda arrays: {0: arrays["data"]}, "key 0. Name each"),
        (lambda arrays: {**arrays, "new": np.ones(3)}, "data 'new' has 3 rows, not the 4"),
        (lambda arrays: {**arrays, "new": 1.0}, "data 'new' is a scalar"),
        (lambda: None, r"called as fn\(arrays\) or fn\(arrays, rng\)"),
    ],
)
def test_bad_transforms_are_refused(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NDArrayIter(X, Y, 4, transform=transform).next()


def test_a_batch_spreads_by_name_and_is_no_mapping():
    batch = NDArrayIter({"x": X}, {"y": Y}, 4).next()
    same((lambda y, x: x[:, 0] + y)(**batch), X[:4, 0] + Y[:4])
    assert list(dict(batch)) == ["x", "y"] and not isinstance(batch, Mapping)
    batch.data.append(X)
    same(batch["y"], Y[:4])


@pytest.mark.parametrize(
    "descs",
    [
        {},
        {"provide_data": [DataDesc("x", X.shape)]},
        {"provide_data": [("x", X.shape)], "provide_label": [("x", Y.shape)]},
    ],
)
def test_keys_raises_unless_each_array_has_a_name_of_its_own(descs):
    with pytest.raises(ValueError, match="Give each a name of its own"):
        dict(DataBatch([X], [Y], **descs))
