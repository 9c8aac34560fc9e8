"""Arguments: what they mean, and what is refused at construction."""

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import python, same, values

X, Y = np.arange(12.0).reshape(4, 3), np.arange(4)
SPARSE = scipy.sparse.csr_matrix(X)


@pytest.mark.parametrize(
    ("data", "label", "names"),
    [
        (X, None, ["data"]),
        ([X], [], ["data"]),
        ((X, X), [Y, Y], ["_0_data", "_1_data", "_0_softmax_label", "_1_softmax_label"]),
        ({"z": X, "a": X}, {"y": Y}, ["z", "a", "y"]),
        ([1, 2.5, 3, 4], ["a", "bb", "c", "d"], ["data", "softmax_label"]),
        ([X, [1, 2, 3, 4]], range(4), ["_0_data", "_1_data", "softmax_label"]),
    ],
)
def test_inputs_are_named_in_the_order_given(data, label, names):
    it = NDArrayIter(data, label, 2)
    assert [name for name, _ in it.provide_data + it.provide_label] == names
    assert [name for name, _ in it.data + it.label] == names
    assert [array.shape for array in it.next()] == [
        s for _, s in it.provide_data + it.provide_label
    ]


def test_the_eight_mxnet_arguments_are_positional():
    it = NDArrayIter(X.T, Y, 3, 0, "discard", "x", "y", "TN")
    assert (it.provide_data, it.provide_label) == ([("x", (3, 3))], [("y", (3,))])
    assert (it.batch_size, it.num_data, len(it)) == (3, 4, 1)
    assert it.label[0][1] is Y
    assert "x=(3, 4) float64" in repr(it) and "'discard'" in repr(it)


def test_a_one_row_batch_keeps_its_axis_and_the_descriptor_says_so():
    it = NDArrayIter(X[:1], batch_size=10**15, last_batch_handle="keep")
    assert it.next().data[0].shape == it.provide_data[0].shape == (1, 3)


@pytest.mark.parametrize(
    "rows", [[3, 0, 3], np.array([2], np.uint8), Y % 2 == 1, slice(1, 99), range(3, 0, -1)]
)
def test_rows_chooses_rows_as_numpy_indexing_does(rows):
    it = NDArrayIter(X, rows=rows)
    assert it.num_data == len(Y[rows])
    same(np.concatenate([batch.data[0] for batch in it]), X[rows])
    same(it.idx, Y[rows])


def test_editing_rows_afterwards_changes_nothing():
    rows = np.array([1, 2])
    it = NDArrayIter(Y, rows=rows)
    rows[:] = 0
    assert values(it) == [[1], [2]]


def test_without_a_seed_the_global_generator_decides_and_is_used_only_if_needed():
    def run(seed):
        np.random.seed(seed)
        return values(NDArrayIter(np.arange(30), shuffle=True))

    assert run(1) == run(1) != run(2)
    np.random.seed(1)
    list(NDArrayIter(X)), list(NDArrayIter(X, shuffle=True, seed=0))
    assert np.random.random() == np.random.RandomState(1).random()


REFUSED = [
    ({"label": np.arange(6)}, "label 'softmax_label' has 6 rows but data 'data' has 4. Every"),
    ({"data": {"a": X, "b": X[:3]}}, "data 'b' has 3 rows but data 'a' has 4"),
    ({"data": X, "label": Y, "layout": "TN"}, "has 4 rows but data 'data' has 3"),
    *[({"data": empty, "label": Y}, "data is empty. Pass") for empty in (None, [], {})],
    ({"data": X[:0]}, "data 'data' has no rows. Pass"),
    ({"data": 3}, "data 'data' is the scalar 3.*Pass an array"),
    ({"data": "train.h5"}, "scalar 'train.h5'.*open_array"),
    ({"label": np.array(1.0)}, "label 'softmax_label' is a scalar.*Pass"),
    ({"data": [np.ones(2), np.ones(3)]}, "several inputs.*Ragged"),
    ({"data": [[1, 2], [3, 4]]}, "list of list.*np.asarray.*Ragged"),
    ({"data": {"a": [Y, Y]}}, "data 'a' is a list of ndarray"),
    ({"data": [1, "a"]}, "list of int and str"),
    ({"data": [2**63 + 1, -1]}, "values would change"),
    ({"data": {1, 2}}, "is a set.*Pass an array"),
    ({"data": {0: X}}, "data has the key 0.*string"),
    ({"data": np.ma.masked_equal(X, 1)}, "masked values.*filled"),
    ({"label": Y, "label_name": "data"}, "label 'data' has the same name.*label_name"),
    ({"data_name": None}, "data_name=None"),
    ({"last_batch_handle": "rollover"}, "last_batch_handle='rollover'.*'roll_over'"),
    *[
        ({"batch_size": 5, "last_batch_handle": tail}, "4 rows.*batch_size=5.*'pad' or 'keep'")
        for tail in ("discard", "roll_over")
    ],
    *[({"batch_size": n}, f"batch_size={n!r}.*positive integer") for n in (0, -1, 2.0, True, "2")],
    ({"batch_size": 10**14}, "batch_size=100000000000000 .*GiB.*Lower batch_size"),
    ({"data": np.broadcast_to(0.0, (2, 10**14))}, "batch_size=1 .*GiB"),
    ({"data": scipy.sparse.csr_matrix((2, 10**14)), "dense": True}, "batch_size=1 .*GiB"),
    ({"data": np.broadcast_to(0, (10**15,)), "shuffle": True}, "at most.*rows="),
    ({"shuffle": "yes"}, "shuffle='yes'.*True"),
    ({"backend": "tf"}, "backend='tf'.*'numpy', 'torch' or 'jax'"),
    ({"device": "cuda"}, "device='cuda'.*backend='torch'"),
    ({"layout": "CHW"}, "layout='CHW'.*one N"),
    ({"layout": "HWN"}, r"data 'data' has shape \(4, 3\).*axis 2"),
    ({"data": SPARSE, "layout": "TN"}, "data 'data' is sparse.*N first"),
    ({"rows": [0, 4]}, "rows has 4.*from 0 to 3"),
    ({"rows": [-1]}, "rows has -1.*from 0 to 3"),
    ({"rows": range(5)}, "rows has 4"),
    ({"rows": np.array([2**64 - 1], np.uint64)}, "rows has 18446744073709551615"),
    ({"rows": [True, False]}, "mask of 2 entries.*4 rows"),
    ({"rows": [0.0]}, "rows is.*float64.*integers"),
    ({"rows": slice(0, 1.5)}, "rows=slice.*integers"),
    *[({"rows": none}, "rows selects none") for none in ([], Y < 0, slice(9, 20))],
    ({"dtype": {"x": "f4"}}, r"dtype names 'x'.*\['data'\]"),
    ({"label": Y, "label_dtype": {"data": "f4"}}, "label_dtype names 'data'"),
    ({"dtype": "flat32"}, "dtype='flat32' is not a dtype"),
    ({"label_dtype": "flat32"}, "label_dtype='flat32' is not a dtype"),
    ({"dtype": "U3"}, "only numbers"),
    ({"data": X * 1j, "dtype": "f4"}, "imaginary"),
    ({"data": SPARSE, "dtype": "float16"}, "scipy cannot hold float16. Add dense=True"),
    ({"seed": -1}, "seed=-1"),
    ({"num_workers": -1}, "num_workers=-1"),
    ({"buffer_bytes": "1GB"}, "buffer_bytes='1GB'"),
    ({"transform": 3}, "transform=3 is not callable"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSED)
def test_bad_input_is_refused_by_name_with_a_remedy(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NDArrayIter(**{"data": X, **arguments})


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_missing_backend_says_what_to_install(backend):
    code = f"""
        import sys
        sys.modules["{backend}"] = None  # Python's own way to make a package unimportable.
        import ndbatch
        try:
            ndbatch.NDArrayIter([1, 2], backend="{backend}")
        except ImportError as error:
            print(error)
    """
    assert f"pip install {backend}" in python(code)
