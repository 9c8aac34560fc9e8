"""The rules for epochs, in the order of docs/details.md."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from ndbatch import DataLoader, NDArrayIter, open_hdf5, view
from tests.support import same, values


def make(tail="roll_over", shuffle=True):
    return NDArrayIter(np.arange(10), None, 3, shuffle, tail, seed=1)


@pytest.fixture
def unbroken():
    it = make()
    return [values(it) for _ in range(7)]


def test_reset_moves_on_only_after_a_batch_was_taken():
    it = make()
    it.reset()
    it.peek()
    it.reset()
    assert it.epoch == 0
    it.next()
    it.reset()
    it.reset()
    assert it.epoch == 1


def test_a_cursor_starts_at_its_first_next(unbroken):
    it = make()
    list(it)
    unused, cursor = iter(it), iter(it)
    assert it.epoch == 0 and unused is not cursor
    it.set_epoch(4)
    assert values(cursor) == unbroken[4]


def test_a_loop_after_a_peeking_loop_is_a_whole_epoch():
    it = make("pad")
    next(iter(it))
    assert len(list(it)) == 4 and it.epoch == 1


def test_a_loop_continues_from_batches_taken_with_next(unbroken):
    it = make()
    assert values([it.next(), next(it), *it]) == unbroken[0]


def test_next_stays_at_the_end_until_an_epoch_is_started(unbroken):
    it = make()
    assert values(it.next() for _ in range(3)) == unbroken[0]
    for ask in (it.next, it.next, it.peek):
        with pytest.raises(StopIteration):
            ask()
    assert values(it) == unbroken[1]


def test_a_finished_cursor_stays_finished():
    it = make()
    cursor = iter(it)
    list(cursor)
    it.reset()
    assert list(cursor) == [] and it.epoch == 1


@pytest.mark.parametrize("taken", [1, 3])
@pytest.mark.parametrize(
    "overtake", [list, NDArrayIter.reset, NDArrayIter.hard_reset, lambda it: it.set_epoch(0)]
)
def test_an_overtaken_cursor_raises(overtake, taken):
    it = make()
    cursor = iter(it)
    list(itertools.islice(cursor, taken))
    overtake(it)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="overtaken"):
            next(cursor)


def test_len_is_the_running_epoch_and_otherwise_the_coming_one(unbroken):
    it = make()
    for expected in unbroken:
        assert len(it) == len(expected)
        assert [len(it) for _ in it] == [len(expected)] * len(expected)


def test_an_abandoned_epoch_carries_nothing():
    it = make(shuffle=False)
    list(it)
    for _ in it:
        break
    assert len(it) == 3
    assert values(it)[0] == [0, 1, 2]


def test_rows_are_carried_even_if_the_loop_never_asks_for_the_end(unbroken):
    it = make()
    assert [values(itertools.islice(it, len(it))) for _ in unbroken] == unbroken


@pytest.mark.parametrize("reset_first", [False, True])
def test_hard_reset_carries_nothing(reset_first):
    it = make(shuffle=False)
    list(it)
    if reset_first:
        it.reset()
    it.hard_reset()
    assert it.epoch == 1 and values(it)[0] == [0, 1, 2]


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_set_epoch_gives_the_epoch_of_an_unbroken_run(unbroken, taken):
    for epoch, expected in enumerate(unbroken):
        it = make()
        for _ in range(taken):
            it.next()
        it.set_epoch(epoch)
        assert (len(it), values(it), it.epoch) == (len(expected), expected, epoch)


def test_set_epoch_keeps_what_a_broken_run_has_carried():
    it = make(shuffle=False)
    it.next()
    it.reset()
    it.set_epoch(1)
    assert values(it)[0] == [0, 1, 2]
    it.set_epoch(2)
    assert values(it)[0] == [9, 0, 1]


def test_peek_shows_each_next_batch(unbroken):
    it = make()
    for expected in unbroken[0]:
        assert values([it.peek(), it.peek(), it.next()]) == [expected] * 3


def test_repeat_joins_epochs(unbroken):
    flat = list(itertools.chain(*unbroken))
    assert values(make().repeat(7)) == flat
    assert values(itertools.islice(make().repeat(), len(flat))) == flat
    assert values(make().repeat(0)) == []


def test_the_mxnet_style_getters_follow_the_batch_last_taken():
    it = NDArrayIter(np.arange(10), -np.arange(10), 3)
    with pytest.raises(RuntimeError, match="iter_next"):
        it.getdata()
    seen = []
    while it.iter_next():
        same(it.getlabel()[0], -it.getdata()[0])
        seen.append((it.getindex().tolist(), it.getpad()))
    assert seen == [([0, 1, 2], 0), ([3, 4, 5], 0), ([6, 7, 8], 0), ([9, 0, 1], 2)]
    assert all(it.getdata() is batch.data for batch in it)


DUPLICATES = [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
ROWS = np.arange(300)
ITERATORS = {
    "array": lambda _: NDArrayIter(ROWS, None, 3, True),
    "open_hdf5": lambda path: NDArrayIter(
        open_hdf5(path, "x"), None, 3, "chunks", buffer_bytes=2000
    ),
    "zarr": lambda _: NDArrayIter(
        pytest.importorskip("zarr").array(ROWS, chunks=(99,)), None, 3, True
    ),
    "samples": lambda _: DataLoader(ROWS.tolist(), 3, True, num_workers=2, thread_pool=True),
    "dataset": lambda path: DataLoader(open_hdf5(path, "x"), 3, True),
}


def rows_of(batches):
    return [np.ravel(list(batch)).tolist() for batch in batches]


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("kind", ITERATORS)
def test_a_copy_goes_on_from_the_same_batch_by_itself(duplicate, kind, stored):
    it = ITERATORS[kind](stored(ROWS, chunks=(9,), compression=1).file.filename)
    it.next()
    twin = duplicate(it)
    expected = rows_of(it.repeat(2))
    it.close()
    with twin:
        assert rows_of(twin.repeat(2)) == expected and len(expected) == 199


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("taken", [0, 1, 7, 100])
def test_a_copy_of_a_cursor_gives_the_rest_of_its_loop(duplicate, epochs, taken):
    cursor = ITERATORS["array"](None).repeat(epochs)
    for _ in range(taken):
        next(cursor)
    rest = rows_of(duplicate(cursor))
    assert rest == rows_of(cursor) and len(rest) == 100 * epochs - taken


def test_an_iterator_over_an_open_file_refuses_by_name_to_be_pickled(stored):
    for value in (stored(ROWS), view(stored(ROWS))[1:]):
        it = NDArrayIter({"x": value})
        for duplicate in DUPLICATES[1:]:
            with pytest.raises(TypeError, match=r"data 'x' is in an open h5py file.*open_array"):
                duplicate(iter(it))
        assert rows_of(copy.copy(it)) == rows_of(it)


@pytest.mark.parametrize("through", [np.asarray, lambda x: pytest.importorskip("torch").tensor(x)])
def test_a_slice_that_a_transform_returns_pins_little(through):
    def crop(arrays, rng):
        return {"data": through(arrays["data"])[:, :10]}

    it = NDArrayIter(np.ones((16, 10**5)), None, 8, transform=crop)
    assert all(batch.data[0].base is None and batch.data[0].shape == (8, 10) for batch in it)


def test_a_closed_iterator_says_so():
    with make() as it:
        cursor = iter(it)
        next(cursor)
    it.close()
    for ask in (it.next, it.peek, it.explain, cursor.__next__, iter(it).__next__):
        with pytest.raises(ValueError, match="closed"):
            ask()
    assert "closed" in repr(it)
