"""Whole training loops in JAX, on the digits."""

import itertools
import textwrap

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

from ndbatch import ArrayDataset, DataLoader, NDArrayIter
from tests.support import python

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.jax
jnp = jax.numpy

X, Y = load_digits(return_X_y=True)
X = (X / 16).astype("f4")
START = np.zeros((64, 10), "f4")


def descend(weights, batch):
    x, y = batch

    def loss(weights):
        losses = -(jax.nn.log_softmax(x @ weights) * jax.nn.one_hot(y, 10)).sum(1)
        return (losses * batch.mask).sum() / batch.mask.sum()

    return weights - jax.grad(loss)(weights)


def right(weights, batch):
    return (((batch.data[0] @ weights).argmax(1) == batch.label[0]) & batch.mask).sum()


def traced(function):
    traces = []
    return jax.jit(lambda *arguments: traces.append(1) or function(*arguments)), traces


def by_row():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))


def make(source=X, **options):
    return NDArrayIter(source, Y, 64, True, seed=0, backend="jax", **options)


@pytest.mark.parametrize("how", ["dense", "sparse", "sharded"])
def test_training_and_exact_evaluation_are_traced_once_each(how):
    source = scipy.sparse.csr_matrix(X) if how == "sparse" else X
    it, weights = make(source, device=by_row() if how == "sharded" else None), START
    if how == "sharded":
        everywhere = jax.sharding.NamedSharding(by_row().mesh, jax.sharding.PartitionSpec())
        weights = jax.device_put(START, everywhere)
        assert len(it.peek().data[0].sharding.device_set) == 4
    else:
        weights = jnp.asarray(START)
    (step, steps), (count, counts) = traced(descend), traced(right)
    for batch in itertools.islice(it.repeat(), 100):
        weights = jax.block_until_ready(step(weights, batch))
    total = sum(int(count(weights, batch)) for batch in it)
    assert total == ((X @ np.asarray(weights)).argmax(1) == Y).sum() > 0.9 * len(Y)
    assert (len(steps), len(counts), it.epoch) == (1, 1, 4)


def test_an_epoch_stacks_for_scan():
    batches, weights = list(make()), START
    for batch in batches:
        weights = jax.jit(descend)(weights, batch)
    epoch = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)
    scanned, pads = jax.lax.scan(lambda w, batch: (descend(w, batch), batch.pad), START, epoch)
    np.testing.assert_allclose(scanned, weights, atol=1e-5)
    assert pads.tolist() == [0] * 28 + [59]


@pytest.mark.parametrize("dataset", [X, ArrayDataset(X), list(X)])
def test_a_batch_size_that_the_devices_do_not_divide_is_refused_by_name(dataset):
    door, tail = (NDArrayIter, "last_batch_handle") if dataset is X else (DataLoader, "last_batch")
    options = {"backend": "jax", "device": by_row(), tail: "discard"}
    with pytest.raises(ValueError, match=r"batch of 6 rows.*batch_size a multiple"):
        door(dataset, batch_size=6, **options)
    (array, *_) = jax.tree.leaves(door(dataset, batch_size=8, **options).next())
    assert array.addressable_shards[0].data.shape == (2, 64)


def test_a_loaded_remainder_that_the_devices_do_not_divide_is_refused():
    old = NDArrayIter(X[:16], None, 3, False, "keep")
    old.next()
    new = NDArrayIter(X[:16], None, 8, False, "keep", backend="jax", device=by_row())
    with pytest.raises(ValueError, match="batch of 5 rows"):
        new.load_state_dict(old.state_dict())


def test_batches_are_real_arrays_without_jit_under_a_guard_and_inside_a_trace():
    for context in (jax.disable_jit(), jax.transfer_guard("disallow")):
        with context:
            assert isinstance(make().next().data[0], jax.Array)
    it = make()
    jax.eval_shape(lambda: it.next().data[0])
    assert it.next().index.tolist() == it.idx[64:128].tolist()


def test_a_numpy_batch_enters_jit_whatever_was_built_before():
    code = """
        import ndbatch
        it = ndbatch.NDArrayIter([1, 2], None, 2)
        import jax
        print(jax.jit(lambda batch: batch.data[0].sum())(it.next()))
    """
    assert python(textwrap.dedent(code)).split() == ["3"]
