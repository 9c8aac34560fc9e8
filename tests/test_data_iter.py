"""`DataIter` and its two wrappers, with no MXNet. `loops/test_mxnet_io.py` compares the two."""

import copy
import os
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ndbatch import (
    DataBatch,
    DataIter,
    DataLoader,
    NDArrayIter,
    PrefetchingIter,
    Ragged,
    ResizeIter,
)
from tests.support import BACKENDS, TAILS, our_threads, python, same, values

WRAPPERS = [lambda it: ResizeIter(it, len(it)), PrefetchingIter]


class Foreign:
    """No base class, no batch_size, plain tuples for descriptors, and batches with only data."""

    provide_data = (("x", (1,)),)

    def __init__(self, count=3, fails=None):
        self.count, self.fails, self.taken, self.threads = count, fails, 0, set()

    def reset(self):
        self.taken = 0

    def next(self):
        self.threads.add(threading.current_thread())
        if self.taken == self.fails:
            self.fails = None
            raise KeyError("once")
        if self.taken == self.count:
            raise StopIteration
        self.taken += 1
        return SimpleNamespace(data=[np.array([self.taken])])


def test_a_subclass_of_getters_is_its_own_iterator_and_only_reset_starts_an_epoch():
    class Two(DataIter):
        at = 0

        def reset(self):
            self.at = 0

        def iter_next(self):
            self.at += 1
            return self.at <= 2

        def getdata(self):
            return [np.full(2, self.at)]

        def getpad(self):
            return self.at - 1

    it = Two(2)
    assert [(b.data[0][b.mask].tolist(), b.label) for b in it] == [([1, 1], []), ([2], [])]
    assert iter(it) is it and it.batch_size == 2 and not list(it)
    it.reset()
    assert len(list(it)) == 2


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wrapper_keeps_everything_in_a_batch(wrap, backend):
    def make():
        tokens = Ragged([[n] * n for n in range(1, 8)])
        options = {"seed": 0, "buckets": [3, 7], "backend": backend}
        return NDArrayIter({"t": tokens}, {"y": np.arange(7)}, 3, True, **options)

    it, twin = wrap(make()), make()
    assert (it.batch_size, it.default_bucket_key) == (3, 7)
    assert (it.provide_data, it.provide_label) == (twin.provide_data, twin.provide_label)
    for _ in range(3):
        it.reset()  # Before the first epoch too, where it must not cost one.
        for got, expected in zip(it, twin, strict=True):
            assert got.keys() == ["t", "y"] and got.provide_data == expected.provide_data
            assert (got.pad, got.bucket_key) == (expected.pad, expected.bucket_key)
            same(got["t"], expected["t"]), same(got.lengths["t"], expected.lengths["t"])
            same(got.index, expected.index), same(got.mask, expected.mask)
            assert type(got.mask) is type(expected.mask) and it.getindex() is got.index


@pytest.mark.parametrize("tail", TAILS)
def test_prefetching_changes_no_epoch(tail):
    it, twin = (NDArrayIter(np.arange(7), None, 3, True, tail, seed=0) for _ in range(2))
    it = PrefetchingIter(it)
    for _ in range(4):
        assert values(it) == values(twin) and not list(it)
        it.reset(), it.reset()


def test_resizing_without_reset_internal_loses_no_batch():
    it, seen = ResizeIter(Foreign(), 2, reset_internal=False), []
    for _ in range(3):
        seen += values(it)
        it.reset()
    assert seen == [[1], [2], [3]] * 2 and (it.batch_size, it.provide_label) == (1, [])


def test_iterators_side_by_side_are_renamed_throughout():
    iters = [NDArrayIter(Ragged([[n] * n, [0]]), [n, 0], 2) for n in (1, 2)]
    renames = [[{"data": name} for name in "ab"], [{"softmax_label": name} for name in "yz"]]
    (batch,) = it = PrefetchingIter(iters, *renames)
    assert [desc.name for desc in it.provide_data + it.provide_label] == batch.keys() == [*"abyz"]
    assert batch["b"].shape == (2, 2) and batch["z"][0] == batch.lengths["b"][0] == 2


def test_a_time_major_iterator_keeps_its_layout_and_batch_size():
    it = PrefetchingIter(NDArrayIter(np.ones((5, 3)), None, 2, layout="TN"), [{"data": "x"}])
    assert (it.batch_size, it.provide_data[0].layout) == (2, "TN")
    assert [batch.mask.tolist() for batch in it] == [[True, True], [True, False]]


@pytest.mark.parametrize("wrapper", [ResizeIter, PrefetchingIter])
def test_a_wrappers_subclass_can_override_the_getters(wrapper):
    class Negated(wrapper):
        def getdata(self):
            return [-array for array in super().getdata()]

    it = Negated(NDArrayIter([1, 2]), *[2][: wrapper is ResizeIter])
    assert [(b["data"].item(), b.index.item()) for b in it] == [(-1, 0), (-2, 1)]


def test_iterators_are_read_one_batch_ahead_at_once():
    meeting, passed = threading.Barrier(2), threading.Semaphore(0)

    class Meeting(Foreign):
        def next(self):
            meeting.wait(10)
            batch = super().next()
            passed.release()
            return batch

    with PrefetchingIter(iters := [Meeting(), Meeting()]) as it:
        it.next()
        assert all(passed.acquire(timeout=10) for _ in range(4))
    assert [each.taken for each in iters] == [2, 2]
    assert threading.current_thread() not in iters[0].threads | iters[1].threads


def test_an_error_comes_at_its_batch_and_the_iterators_stay_in_step():
    it = PrefetchingIter([Foreign(), Foreign(fails=1)])
    assert [*it.next()] == [1, 1]
    with pytest.raises(KeyError, match="once"):
        it.next()
    assert not our_threads() and [[*batch] for batch in it] == [[2, 2], [3, 3]]


@pytest.mark.parametrize("end", ["epoch", "close", "reset", "drop"])
def test_the_threads_end(end, monkeypatch):
    monkeypatch.setattr("ndbatch.workers.threads._IDLE_SECONDS", 60)
    it = PrefetchingIter([Foreign(), Foreign()])
    assert it.next() and our_threads()
    if end == "drop":
        del it
    else:
        list(it) if end == "epoch" else getattr(it, end)()
    assert not our_threads()
    if end == "close":
        with pytest.raises(ValueError, match="closed"):
            it.next()


def test_a_program_ends_in_the_middle_of_an_epoch():
    code = """
        from ndbatch import NDArrayIter, PrefetchingIter
        it = PrefetchingIter(NDArrayIter(range(9)))
        print(it.next().data[0])
    """
    assert python(code).strip() == "[0]"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_told_that_it_has_no_threads():
    with PrefetchingIter(Foreign()) as it:
        it.next()
        if not (child := os.fork()):
            try:
                it.next()
            except RuntimeError as error:
                os._exit(7 * ("after the fork" in str(error)))
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_wrapper_is_copied_at_its_position_or_refuses(clone):
    (it := ResizeIter(NDArrayIter([1, 2, 3]), 4)).next()
    assert values(clone(it)) == values(it) == [[2], [3], [1]]
    with pytest.raises(TypeError, match="PrefetchingIter cannot be copied"):
        clone(PrefetchingIter(it))


class GivesNone(Foreign):
    def next(self):
        return None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ResizeIter([DataBatch([])], 1), "data_iter is a list"),
        (lambda: ResizeIter(Foreign(), -1), "size=-1"),
        (lambda: ResizeIter(Foreign(), 2.5), "size=2.5"),
        (lambda: ResizeIter(Foreign(0), 1), "no batch even after reset"),
        (lambda: ResizeIter(GivesNone(), 1), r"GivesNone.next\(\) returned None"),
        (lambda: ResizeIter(Foreign(), 1).getdata(), r"iter_next\(\) first"),
        (lambda: PrefetchingIter([]), "iters is empty"),
        (lambda: PrefetchingIter([Foreign()] * 2), "one iterator twice"),
        (lambda: PrefetchingIter(DataLoader([1], 1)), r"iters\[0\] is a DataLoader"),
        (lambda: PrefetchingIter(Foreign(), {"x": "y"}), "list with a dict"),
        (lambda: PrefetchingIter(Foreign(), [{"X": "y"}]), r"rename_data\[0\].*\['x'\]"),
        (lambda: PrefetchingIter([Foreign(3), Foreign(2)]), r"iters\[1\] has ended"),
        (lambda: PrefetchingIter([Foreign(2), Foreign(3)]), r"iters\[0\] has ended"),
        (lambda: PrefetchingIter([NDArrayIter([1] * n, None, 2) for n in (3, 4)]), r"pad=\[1, 0\]"),
    ],
)
def test_misuse_is_an_error_with_a_remedy(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        list(make())
    assert not our_threads()
