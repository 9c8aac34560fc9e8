"""`transform`."""

import threading

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import BACKENDS, same, values

X = np.arange(60, dtype=np.float32).reshape(20, 3)


def noisy(arrays, rng):
    return {"data": arrays["data"] + rng.random()}


def test_the_generator_is_fixed_by_seed_epoch_and_batch(stored):
    def run(source=X, seed=0, **options):
        return values(NDArrayIter(source, None, 2, seed=seed, transform=noisy, **options).repeat(2))

    plain = run()
    assert len({round(batch[0][0] % 1, 4) for batch in plain}) == 20
    assert plain == run(num_workers=3) != run(seed=1)
    assert plain == run(stored(X, chunks=(3, 3), compression="gzip"), buffer_bytes=300)


def test_it_runs_after_dense_and_dtype_and_descriptors_describe_its_output():
    seen = []

    def widen(arrays, rng):
        seen.append({name: (type(array), array.dtype) for name, array in arrays.items()})
        return {"y": arrays["y"] > 0, "x": np.tile(arrays["x"], 2)}

    x, y = {"x": scipy.sparse.csr_matrix(X)}, {"y": np.arange(20)}
    it = NDArrayIter(x, y, 4, dense=True, dtype="f2", label_dtype="u1", transform=widen)
    assert seen == []
    assert (it.provide_data, it.provide_label) == ([("x", (4, 6))], [("y", (4,))])
    assert it.provide_label[0].dtype == bool
    assert seen == [{"x": (np.ndarray, np.float16), "y": (np.ndarray, np.uint8)}]
    same(it.next()["x"], np.tile(X[:4], 2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, ::-1],
        lambda x: x[:, :1][:, ::-1],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.ulonglong),
        lambda x: x.sum(1).tolist(),
        scipy.sparse.coo_matrix,
    ],
)
def test_any_output_reaches_any_backend(change, size, backend):
    it = NDArrayIter(
        X, None, size, backend=backend, transform=lambda a, _: {"data": change(a["data"])}
    )
    expected = change(X[:size])
    same(it.next().data[0], expected.toarray() if scipy.sparse.issparse(expected) else expected)


def test_it_sees_and_keeps_the_layout():
    it = NDArrayIter(X.T, None, 4, layout="TN", transform=lambda a, _: {"data": a["data"][1:]})
    same(it.next().data[0], X.T[1:, :4])
    assert it.provide_data[0].layout == "TN"


def test_a_sparse_output_is_made_canonical():
    def flip(arrays, rng):
        matrix = arrays["data"]
        assert matrix.has_sorted_indices
        matrix.indices[:] = 2 - matrix.indices
        return arrays

    batch = NDArrayIter(scipy.sparse.csr_matrix(X + 1), transform=flip).next().data[0]
    assert (batch.indices.tolist(), batch.data.tolist()) == ([0, 1, 2], [3, 2, 1])


def test_it_runs_on_several_threads_at_once():
    together = threading.Barrier(3, timeout=30)

    def meet(arrays, rng):
        if 1 <= arrays["data"][0] <= 3:  # The first batch goes alone, to learn its size.
            together.wait()
        return arrays

    assert values(NDArrayIter(range(9), transform=meet, num_workers=3)) == [[n] for n in range(9)]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda a, _: None, "returned a NoneType. Return a dict"),
        (lambda a, _: {"data": a["data"][1:]}, "has 3 rows, not the 4"),
        (lambda a, _: {"data": 1.0}, "output for data 'data' is a scalar"),
    ],
)
def test_output_that_loses_rows_is_an_error(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NDArrayIter(X, batch_size=4, transform=transform).next()
