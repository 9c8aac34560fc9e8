"""Several fields on one source, through maps of rows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ndbatch import ArrayDataset, NDArrayIter, view
from tests.support import Lazy, decodes, same, traced_peak

X = np.random.default_rng(0).integers(0, 9, (25_600, 32)).astype(np.float32)
CHUNKS, STEPS = 100, 16
COUNT = len(X) - STEPS
WINDOWS = np.moveaxis(sliding_window_view(X, STEPS, 0), -1, 1)


@pytest.fixture
def table(stored):
    return stored(X, chunks=(256, 32), compression=1)


def forecast(value, count=COUNT):
    """Return views of 16 steps, and of the step after them."""
    windows = view(value).windows(STEPS + 1)[:count]
    return windows[:, :-1], windows[:, -1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("shuffle", "share", "most"), [(False, 4, 1.2), (True, 1, 1), (True, 8, 1)]
)
def test_overlapping_rows_of_two_fields_are_decoded_together(table, shuffle, share, most, workers):
    options = {"buffer_bytes": X.nbytes // share, "num_workers": workers}
    it = NDArrayIter(*forecast(table), 64, shuffle, "keep", **options)
    for batch in it:
        same(batch.data[0], WINDOWS[batch.index])
        same(batch.label[0], X[batch.index + STEPS])
    assert 1 <= decodes(it) / CHUNKS <= most


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_buffer_holds_stored_rows_and_not_windows(stored, shuffle):
    dataset = stored(np.ones((4000, 2000), np.float32), chunks=(50, 2000), compression=1)
    with traced_peak() as peak:
        it = NDArrayIter(*forecast(dataset, 3984), 4, shuffle, buffer_bytes=2 * 10**7)
        assert sum(len(x) for x, _ in it) == 3984
    assert peak[0] < 1.25 * 2e7 + 16e6


def test_a_view_is_a_dataset(table):
    samples = ArrayDataset(*forecast(table, 300))
    same([x for x, _ in samples], WINDOWS[:300])
    same(samples[299][1], X[299 + STEPS])


@pytest.mark.parametrize("buffer_bytes", [X.nbytes // 4, X.nbytes])
def test_an_input_that_is_passed_twice_is_read_once(table, buffer_bytes):
    it = NDArrayIter(table, table, 64, buffer_bytes=buffer_bytes, label_dtype="i2")
    for batch in it:
        batch.data[0][:] = -1
        same(batch.label[0], X[batch.index])
    assert decodes(it) == CHUNKS and it.explain().endswith("read together with data 'data'")


def test_a_users_object_that_is_passed_twice_is_asked_twice():
    class Noisy(Lazy):
        def __getitem__(self, key):
            return self.array[key] + np.random.default_rng().random()

    x, y = NDArrayIter(*[Noisy(np.zeros(9))] * 2, 9).next()
    assert (x != y).all()
