import threading

import numpy as np
import pytest

from ndbatch import NDArrayIter
from tests.support import Lazy, same

X = np.arange(3000.0).reshape(1000, 3)


def test_an_array_like_is_asked_for_many_ascending_rows_at_once():
    source = Lazy(X)
    assert len(list(NDArrayIter(source, None, 8, True, rows=np.arange(1500) % 1000))) == 188
    assert len(source.keys) <= 3
    assert all((np.diff(key) > 0).all() for key in source.keys)


@pytest.mark.parametrize("error", [None, FileNotFoundError])
def test_an_object_that_takes_one_row_is_asked_for_one_batch_at_a_time(error):
    class Pairs(Lazy):
        def __getitem__(self, key):
            self.keys.append(key)
            if error and not isinstance(key, int):
                raise error
            return np.array([X[key, 0], X[key, 1]])  # For many rows, this is their transpose.

    source = Pairs(X[:, :2])
    for count, batch in enumerate(NDArrayIter(source, None, 2, True), 1):
        same(batch.data[0], X[batch.index, :2])
        assert len(source.keys) == 1 + 2 * count


def test_masked_values_are_not_delivered_as_data():
    with pytest.raises(ValueError, match="data 'data' has masked values"):
        list(NDArrayIter(Lazy(np.ma.masked_equal(X, 700)), batch_size=100))
    with pytest.raises(ValueError, match="output for data 'data' has masked values"):
        list(NDArrayIter(X, transform=lambda a, _: {"data": np.ma.masked_equal(a["data"], 7)}))


def test_an_unknown_object_is_read_on_the_loops_own_thread(stored):
    class Tied(Lazy):
        def __getitem__(self, key):
            assert threading.current_thread() is threading.main_thread()
            return self.array[key]

    for batch in NDArrayIter(Tied(X), stored(X, compression="gzip"), 8, True, buffer_bytes=4000):
        same(batch.data[0], X[batch.index])


@pytest.mark.parametrize("claim", [{"shape": (1000, 4)}, {"dtype": np.dtype("i1")}])
def test_an_object_that_is_not_what_it_declares_is_an_error(claim):
    source = Lazy(X)
    vars(source).update(claim)
    with pytest.raises(ValueError, match=r"data 'data' gave shape .* but declares"):
        list(NDArrayIter(source, batch_size=100))
