"""Loops over a subclass of `NDArrayIter` go through its own methods."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from ndbatch import DataIter, NDArrayIter
from ndbatch.stream import Cursor
from tests.support import TAILS, values

X = np.arange(1, 8)


class ByNext(NDArrayIter):
    def next(self):
        batch = super().next()
        batch.data = [-array for array in batch.data]
        return batch


class ByDunder(NDArrayIter):
    def __next__(self):
        batch = super().__next__()
        batch.data[0] *= -1
        return batch


class Negating:
    def getdata(self):
        return [-array for array in super().getdata()]


class ByMixin(Negating, NDArrayIter):
    pass


class Logged(NDArrayIter):
    def __iter__(self):
        return super().__iter__()


class BelowIter(Negating, Logged):
    pass


def account(batches, sign=1):
    return [
        ((sign * b["data"]).tolist(), b.label[0].tolist(), b.index.tolist(), b.mask.tolist(), b.pad)
        for b in batches
    ]


def drive(it, seed):
    """Yield the batches and lengths of a seeded mix of loops, breaks, resets and loads."""
    rng = np.random.default_rng(seed)
    for action in rng.integers(7, size=25):
        yield len(it)
        if action == 0:
            yield from it
        elif action == 1:
            yield from itertools.islice(it, rng.integers(4))
        elif action == 2:
            yield from it.repeat(2)
        elif action == 3:
            yield from itertools.islice(it.repeat(), 5)
        elif action == 4:
            it.reset()
        elif action == 5:
            it.load_state_dict(it.state_dict())
        elif (batch := next(it, None)) is not None:
            yield batch


@pytest.mark.parametrize("subclass", [ByNext, ByDunder, ByMixin, BelowIter])
@pytest.mark.parametrize("tail", TAILS)
def test_a_subclass_changes_the_batches_and_keeps_the_epoch_rules(subclass, tail):
    for seed in range(5):
        ours, plain = (kind(X, X, 3, True, tail, seed=0) for kind in (subclass, NDArrayIter))
        for got, expected in zip(drive(ours, seed), drive(plain, seed), strict=True):
            if isinstance(expected, int):
                assert got == expected
            else:
                assert account([got]) == account([expected], -1)


def test_the_plain_class_and_an_empty_subclass_keep_the_fast_cursor():
    for kind in (NDArrayIter, type("Empty", (NDArrayIter,), {})):
        assert type(iter(it := kind(X))) is Cursor and isinstance(it, DataIter)


def test_getters_run_once_a_batch_and_peek_and_descriptors_ignore_them():
    class Counted(NDArrayIter):
        calls = 0

        def getlabel(self):
            self.calls += 1
            return [super().getlabel()[0][:, None]]

    it = Counted(X, X, 4)
    assert it.peek().label[0].shape == it.provide_label[0].shape == (4,)
    assert [batch.provide_label[0].shape for batch in it] == [(4, 1)] * 2 and it.calls == 2


def test_a_subclass_with_its_own_iter_is_not_applied_twice():
    class Both(NDArrayIter):
        def getdata(self):
            return [-array for array in super().getdata()]

        def __iter__(self):
            for batch in super().__iter__():
                batch.data = self.getdata()
                yield batch

    assert values(Both([1, 2])) == [[-1], [-2]] and values(Both([1, 2]).repeat(1)) == [[1], [2]]


def test_a_for_ends_after_len_batches_even_if_next_never_does():
    class Endless(NDArrayIter):
        def next(self):
            try:
                return super().next()
            except StopIteration:
                self.reset()
                return super().next()

    class Skipping(Endless):
        def next(self):
            super().next()
            return super().next()

    it = Endless([1, 2, 3])
    assert values(it) == values(it) == [[1], [2], [3]] and it.epoch == 1
    assert values(Skipping([1, 2, 3])) == [[2], [1], [3]]


def test_a_next_that_stops_early_ends_the_epoch_and_cannot_hang_repeat():
    class Short(NDArrayIter):
        left = 2

        def next(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return super().next()

    assert values(Short(X)) == [[1], [2]]
    with pytest.raises(RuntimeError, match=r"Short.next\(\) gave no batch"):
        list(Short(X).repeat())


def test_a_subclass_loop_is_overtaken_and_closed_as_any_other():
    next(loop := iter(it := ByNext(X)))
    it.reset()
    with pytest.raises(RuntimeError, match="overtaken"):
        next(loop)
    it.close()
    with pytest.raises(ValueError, match="closed"):
        next(iter(it))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_subclass_loop_is_copied_at_its_position(clone):
    next(loop := iter(ByMixin(X, None, 3)))
    assert values(clone(loop)) == values(loop) == [[-4, -5, -6], [-7, -1, -2]]


def test_a_getter_that_returns_no_list_is_named():
    class Bare(NDArrayIter):
        def getdata(self):
            return super().getdata()[0]

    with pytest.raises(TypeError, match=r"getdata\(\) is an ndarray"):
        list(Bare(X))
