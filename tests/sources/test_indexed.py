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


def test_an_unknown_object_is_read_on_the_loops_own_thread():
    class Tied(Lazy):
        def __getitem__(self, key):
            assert threading.current_thread() is threading.main_thread()
            return self.array[key]

    for batch in NDArrayIter(Tied(X), None, 8, True, buffer_bytes=4000):
        same(batch.data[0], X[batch.index])


@pytest.mark.parametrize("claim", [{"shape": (1000, 4)}, {"dtype": np.dtype("i1")}])
def test_an_object_that_is_not_what_it_declares_is_an_error(claim):
    source = Lazy(X)
    vars(source).update(claim)
    with pytest.raises(ValueError, match=r"data 'data' gave shape .* but declares"):
        list(NDArrayIter(source, batch_size=100))
