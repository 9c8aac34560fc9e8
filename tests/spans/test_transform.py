"""A transform's arguments, and the keys that it adds and drops."""

import functools
import threading
from collections.abc import Mapping

import numpy as np
import pytest
import scipy.sparse

from ndbatch import DataBatch, DataDesc, NDArrayIter, Ragged
from tests.support import BACKENDS, same

X, Y = np.arange(30.0).reshape(10, 3), np.arange(10)


def test_a_transform_of_one_argument_makes_no_generator_and_draws_no_seed(monkeypatch):
    monkeypatch.delattr("ndbatch.spans.transform.transform_rng")
    before = np.random.get_state()[1:3]
    for batch in NDArrayIter(X, None, 4, transform=lambda arrays: {"data": -arrays["data"]}):
        same(batch["data"], -X[batch.index])
    assert np.random.get_state()[2] == before[1]


def test_whatever_can_take_two_arguments_gets_two():
    seen = []

    def noting(arrays, rng=None, other=None):
        seen.append(type(rng))
        return arrays

    one = functools.partial(noting, rng=None)
    for transform in (noting, lambda *given: noting(*given), one):
        NDArrayIter(X, transform=transform).next()
    assert seen == [np.random.Generator, np.random.Generator, type(None)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("workers", [0, 2])
def test_kept_keys_keep_their_order_and_role_and_new_ones_follow_the_data(backend, workers):
    def remake(arrays):
        return {"z": arrays["b"][:, 0], "y": arrays["y"], "c": arrays["c"], "m": arrays["a"] > 0}

    data = {"a": Ragged([[1] * n for n in Y]), "b": X, "c": -X}
    options = {"transform": remake, "backend": backend, "num_workers": workers}
    it = NDArrayIter(data, {"w": Y, "y": 2 * Y}, 4, True, **options)
    assert [desc[:2] for desc in it.provide_data] == [("c", (4, 3)), ("z", (4,)), ("m", (4, 9))]
    assert [desc.name for desc in it.provide_label] == ["y"]
    assert [name for name, _ in it.data + it.label] == list("abcwy")
    for batch in it:
        rows, (c, z, m, y) = np.asarray(batch.index), batch
        assert batch.keys() == list("czmy") and len(batch.label) == 1 and batch["y"] is y
        same(c, -X[rows]), same(z, X[rows, 0]), same(y, 2 * rows)
        same(m.sum(1), rows), same(batch.lengths["a"], rows)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_key_may_be_sparse_and_may_be_the_only_one(backend):
    def sparse(arrays):
        return {"s": scipy.sparse.csr_matrix(arrays["data"])}

    it = NDArrayIter(X, Y, 4, transform=sparse, backend=backend)
    assert it.provide_label == [] and len(it) == 3
    for batch in it:
        same(*batch, X[np.asarray(batch.index)])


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
