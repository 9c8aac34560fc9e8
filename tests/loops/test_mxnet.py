"""`ndbatch.mxnet`, under real MXNet and against `mx.io.NDArrayIter`."""

import doctest

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

from ndbatch import Ragged
from tests.support import TAILS, same

try:
    import mxnet as mx
except (ImportError, OSError) as error:
    reason = f"MXNet 1.9.1, which needs numpy 1.23 and x86-64, cannot be imported: {error}"
    pytest.skip(reason, allow_module_level=True)

import ndbatch.mxnet
from ndbatch.mxnet import NDArrayIter

X, Y = load_digits(return_X_y=True)
X, Y = X[:503] / 16, Y[:503]


def dense(array):
    return array.asnumpy()


def network(stype=None):
    data = mx.sym.Variable("data", stype=stype)
    weight = mx.sym.Variable("weight", shape=(64, 10))
    return mx.sym.SoftmaxOutput(mx.sym.dot(data, weight), name="softmax")


def fitted(train, symbol=None, **options):
    mx.random.seed(0)
    module = mx.mod.Module(network() if symbol is None else symbol)
    module.fit(train, num_epoch=5, optimizer_params={"learning_rate": 0.5}, **options)
    return module


WRAPPERS = {
    "bare": lambda it: it,
    "resized": lambda it: mx.io.ResizeIter(it, 25),
    "prefetched": mx.io.PrefetchingIter,
}


def test_the_docstrings_example_runs():
    assert doctest.testmod(ndbatch.mxnet) == (0, 2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("tail", ["pad", "discard"])
@pytest.mark.filterwarnings("ignore:setDaemon")
def test_fit_score_and_predict_are_bit_identical_to_mxnets(wrapper, tail):
    results = []
    for door in (NDArrayIter, mx.io.NDArrayIter):
        train, test = (WRAPPERS[wrapper](door(X, Y, 32, False, tail)) for _ in range(2))
        module = fitted(train, eval_data=test)
        steps = [dense(outputs[0]) for outputs, _, _ in module.iter_predict(test)]
        same(np.concatenate(steps), predictions := dense(module.predict(test)))
        results.append((predictions.tobytes(), module.score(test, "acc")[0][1]))
    assert results[0] == results[1] and results[0][1] > 0.9


def test_a_sparse_linear_model_is_bit_identical_too():
    matrix = scipy.sparse.csr_matrix(X.astype("f4"))
    theirs = mx.io.NDArrayIter(mx.nd.sparse.csr_matrix(matrix), Y, 32, False, "discard")
    ours = NDArrayIter(matrix, Y, 32, False, "discard")
    predictions = [dense(fitted(it, network("csr")).predict(it)) for it in (ours, theirs)]
    assert predictions[0].tobytes() == predictions[1].tobytes()
    assert (predictions[0].argmax(1) == Y[:480]).mean() > 0.9


def test_a_bucketing_module_learns_from_buckets():
    tokens, keys = Ragged([np.flatnonzero(row > 0.5) + 1 for row in X]), set()

    def symbol(key):
        keys.add(key)
        vectors = mx.sym.Embedding(mx.sym.Variable("data"), input_dim=65, output_dim=10, name="e")
        output = mx.sym.SoftmaxOutput(mx.sym.sum(vectors, axis=1), name="softmax")
        return output, ("data",), ("softmax_label",)

    it = NDArrayIter(tokens, Y, 16, True, seed=0, buckets=[17, 20, 32])
    module = mx.mod.BucketingModule(symbol, it.default_bucket_key)
    module.fit(it, num_epoch=8, optimizer_params={"learning_rate": 0.1})
    predictions = dense(module.predict(it)).argmax(1)
    assert keys == {17, 20, 32} and (predictions == Y[it.idx]).mean() > 0.85


def inputs(rng, count, form, stored):
    def one():
        x = rng.integers(0, 99, (count, *rng.integers(1, 4, rng.integers(3))))
        x = x.astype(rng.choice(["f8", "i4", "u1"]))
        return [x, mx.nd.array(x, dtype=x.dtype), stored(x.astype("f4"))][rng.integers(3)]

    if form == "dict":
        return {f"{letter}{rng.integers(10**9)}": one() for letter in "zam"}
    return {"none": None, "one": one(), "list of one": [one()], "list": [one() for _ in range(11)]}[
        form
    ]


def contents(arrays):
    return [(type(a), a.dtype, a.shape, dense(a).tolist()) for a in arrays]


def epoch(it, by_getters):
    if not by_getters:
        return [(contents(b.data), contents(b.label), b.pad) for b in it]
    batches = []
    while it.iter_next():
        data = it.getdata()
        if len(data[0]) < it.batch_size:  # MXNet's iter_next() takes no notice of "discard".
            assert isinstance(it, mx.io.NDArrayIter)
            break
        batches.append((contents(data), contents(it.getlabel()), it.getpad()))
    return batches


@pytest.mark.parametrize("seed", range(90))
def test_batches_and_descriptors_are_mxnets(seed, stored):
    rng, tail = np.random.default_rng(seed), TAILS[seed % 3]
    count = int(rng.integers(1, 14))
    size = int(rng.integers(1, count + 1 + 20 * (tail == "pad")))
    data = inputs(rng, count, rng.choice(["one", "list of one", "list", "dict"]), stored)
    label = inputs(rng, count, rng.choice(["none", "one", "list", "dict"]), stored)
    ours = NDArrayIter(data, label, size, False, tail)
    theirs = mx.io.NDArrayIter(data, label, size, False, tail)  # It rewrites a dict, so it is last.
    assert isinstance(ours, mx.io.DataIter) and iter(ours) is ours and ours.num_data == count
    descs = [
        [(type(d), *d, d.dtype, d.layout) for d in it.provide_data + it.provide_label]
        for it in (ours, theirs)
    ]
    assert descs[0] == descs[1] and type(ours.peek()) is mx.io.DataBatch
    by_getters = seed % 2 and tail != "roll_over"  # MXNet carries rows only from next().
    for number in range(4):
        expected = epoch(theirs, by_getters)
        if tail == "roll_over":
            expected = [(*batch[:2], 0) for batch in expected]
        assert epoch(ours, seed % 2) == expected and not list(ours)
        for it in (ours, theirs):
            it.hard_reset() if number == 2 else it.reset()


# Where MXNet is wrong. Each test shows its fault too, so that the docs stay true.


def test_shuffled_hdf5_data_keeps_its_labels(stored):
    def paired(door):
        np.random.seed(0)
        it = door(stored(np.arange(50.0)), np.arange(50), 10, True)
        it.reset()
        return all((dense(b.data[0]) == dense(b.label[0])).all() for b in it)

    assert paired(NDArrayIter) and not paired(mx.io.NDArrayIter)


@pytest.mark.parametrize("arguments", [(X, Y[:9]), (X, Y, 1, False, "drop")])
def test_unequal_lengths_and_unknown_tails_are_refused(arguments):
    assert mx.io.NDArrayIter(*arguments).next()
    with pytest.raises(ValueError, match=r"same length|is unknown"):
        NDArrayIter(*arguments)


def test_rolled_over_rows_are_not_pad_and_survive_a_double_reset():
    def second_epoch(door, resets):
        it = door(np.arange(10), None, 3, False, "roll_over")
        list(it)
        for _ in range(resets):
            it.reset()
        return dense((batch := it.next()).data[0]).tolist(), batch.pad

    assert second_epoch(NDArrayIter, 1) == second_epoch(NDArrayIter, 2) == ([9, 0, 1], 0)
    assert second_epoch(mx.io.NDArrayIter, 1) == ([9, 0, 1], 1)
    assert second_epoch(mx.io.NDArrayIter, 2) == ([0, 1, 2], 0)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"x": mx.nd.sparse.csr_matrix(m)}])
def test_csr_works_under_every_tail(tail, wrap):
    x = X[:10].astype("f4") * (np.arange(10) > 3)[:, None]
    source = wrap(scipy.sparse.csr_matrix(x))
    for batch in NDArrayIter(source, None, 3, True, tail).repeat(2):
        assert isinstance(batch.data[0], mx.nd.sparse.CSRNDArray)
        same(dense(batch.data[0]), x[batch.index])
    if tail == "pad":
        with pytest.raises((NotImplementedError, TypeError)):
            mx.io.NDArrayIter(source, None, 3, True, tail)


def test_a_time_major_layout_counts_rows_on_axis_1():
    x = np.arange(12).reshape(2, 6)
    same(np.hstack([dense(b.data[0]) for b in NDArrayIter(x, None, 2, layout="TN")]), x)
    assert mx.io.NDArrayIter(x, None, 2, layout="TN").num_data == 2


def test_idx_is_true_in_every_epoch():
    def true(door):
        np.random.seed(0)
        it = door(np.arange(50), None, 50, True)
        it.reset()
        return (dense(it.next().data[0]) == it.idx).all()

    assert true(NDArrayIter) and not true(mx.io.NDArrayIter)


def test_our_own_arguments_work_and_backend_is_refused():
    options = {"dtype": {"b": "int32"}, "device": mx.cpu(1), "transform": lambda a, rng: a}
    it = NDArrayIter({"b": Y, "a": Y}, None, 4, **options)
    assert [(d.name, d.dtype) for d in it.provide_data] == [("a", np.float32), ("b", np.int32)]
    assert it.next().data[0].context == mx.cpu(1)
    for options in ({"backend": "numpy"}, {"device": "cpu"}, {"dtype": "int16"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            NDArrayIter(X, **options)


def test_a_subclass_can_override_the_getters():
    class Negated(NDArrayIter):
        def getdata(self):
            return [-array for array in super().getdata()]

    assert [dense(batch.data[0]).tolist() for batch in Negated([1, 2])] == [[-1], [-2]]


def test_the_plain_iterator_takes_mxnet_arrays():
    matrix = scipy.sparse.csr_matrix(X.astype("f4"))
    batch = ndbatch.NDArrayIter(mx.nd.sparse.csr_matrix(matrix), mx.nd.array(Y), 9, True).next()
    same(batch.data[0], X[batch.index])
    same(batch.label[0], Y[batch.index])


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_matrix, lambda x: np.array(x, object)])
def test_the_default_cast_refuses_an_integer_that_it_would_change(form):
    values = form([[2**24], [2**40], [-(2**24) - 1]])
    it = NDArrayIter(values, None, 1)
    assert [it.next().data[0].asnumpy().item() for _ in range(2)] == [2**24, 2**40]
    with pytest.raises(OverflowError, match=r"data 'data' has the integer -16777217.*dtype="):
        it.next()
    assert len(list(NDArrayIter(values, None, 1, dtype="float32"))) == 3
