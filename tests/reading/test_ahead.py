"""Batches that are gathered or transformed ahead, on threads, are those of the loop's thread."""

import itertools

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, view
from ndbatch.arrays import Recycler
from ndbatch.sources.memory import ArraySource
from tests.support import BACKENDS, same

X = np.arange(4 * 1003, dtype=np.float32).reshape(-1, 4)
Y = np.arange(len(X))
TAILS = ["pad", "discard", "roll_over", "keep"]


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr("ndbatch.reading.budget.usable_cores", lambda: 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("tail", TAILS)
def test_every_batch_is_transformed_once_and_keeps_its_account(backend, workers, tail):
    calls = []

    def change(arrays):
        calls.append(1)
        arrays["x"] *= 2
        return {"y": arrays["y"], "flipped": arrays["x"][:, ::-1], "x": arrays["x"]}

    def build(**options):
        parts = {"num_parts": 2, "part_index": 1, "seed": 1}
        return NDArrayIter({"x": X}, {"y": Y}, 7, True, tail, **parts, **options).repeat(3)

    batches = list(build(transform=change, backend=backend, num_workers=workers))
    assert len(calls) == len(batches)
    for batch, plain in zip(batches, build(), strict=True):
        assert (batch.keys(), len(batch.label), batch.pad) == (["x", "flipped", "y"], 1, plain.pad)
        for got, expected in [
            (batch["x"], 2 * plain["x"]),
            (batch["flipped"], 2 * plain["x"][:, ::-1]),
            (batch["y"], plain["y"]),
            (batch.index, plain.index),
            (batch.mask, plain.mask),
        ]:
            np.testing.assert_array_equal(np.asarray(got), expected)


def test_without_threads_a_batch_is_transformed_only_when_it_is_asked_for():
    calls = []
    it = NDArrayIter(X, None, 2, transform=lambda arrays: calls.append(1) or arrays)
    assert all(len(calls) == taken for taken, _ in enumerate(it.repeat(2), 1))


@pytest.mark.parametrize("at", [300, 501])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: {"data": np.zeros((1 if len(x) == 2 else 2, 4), x.dtype)}, "rows, not the"),
        (lambda x: {"other": x}, "the same keys"),
        (lambda x: {"data": x, "other": x}, "the same keys"),
        (lambda x: {"data": np.ma.masked_all_like(x)}, "mask"),
        (lambda x: [x], "Return a dict"),
    ],
)
def test_a_late_bad_output_is_refused_at_its_own_batch(at, spoil, message):
    def late(arrays):
        return spoil(arrays["data"]) if arrays["data"][0, 0] == X[2 * at, 0] else arrays

    it = NDArrayIter(X, None, 2, last_batch_handle="keep", transform=late)
    same(np.concatenate([it.next().data[0] for _ in range(at)]), X[: 2 * at])
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            it.next()


def test_a_late_output_of_another_form_is_delivered_as_it_is():
    forms = [lambda x: x] * 300 + [lambda x: x.astype("i2"), lambda x: x[:, 0], lambda x: x] * 70

    def change(arrays):
        return {"data": forms[int(arrays["data"][0, 0]) // 8](arrays["data"])}

    for form, batch in zip(forms, NDArrayIter(X, None, 2, transform=change), strict=False):
        same(batch.data[0], expected := form(X[batch.index]))
        assert (batch.provide_data[0].shape, batch.data[0].dtype) == (
            expected.shape,
            expected.dtype,
        )


def test_a_late_slice_of_a_large_array_is_still_copied():
    def widen(arrays):
        return {"data": np.tile(arrays["data"], 10**5 if arrays["data"][0, 0] > 3900 else 1)[:, :4]}

    *_, batch, _ = NDArrayIter(X, None, 2, transform=widen)
    assert batch.data[0].base is None


def test_a_cast_that_fails_beneath_a_transform_fails_at_its_own_batch():
    it = NDArrayIter(Y, None, 4, dtype="u1", transform=lambda arrays: arrays)
    same(np.concatenate([it.next().data[0] for _ in range(64)]), Y[:256])
    with pytest.raises(OverflowError):
        it.next()


@pytest.mark.parametrize("fails", ["cast", "transform"])
def test_a_failure_among_many_batches_of_one_call_arrives_at_its_own(fails):
    def check(arrays):
        return arrays if fails == "cast" or arrays["row"][0] != 500 else Y[10**6]

    inputs = {"x": 1000 * (Y == 500) * (fails == "cast"), "row": Y}
    it = NDArrayIter(inputs, dtype={"x": "i1"}, transform=check, num_workers=2)
    assert [it.next()["row"][0] for _ in range(500)] == list(range(500))
    with pytest.raises(OverflowError if fails == "cast" else IndexError):
        it.next()


def test_outputs_that_suddenly_grow_are_not_made_far_ahead():
    def grow(arrays):
        calls.append(1)
        return {"data": np.ones((1, 2**20 if arrays["data"][0] >= 500 else 1), np.uint8)}

    calls = []
    it = NDArrayIter(Y, transform=grow, num_workers=2, buffer_bytes=2**22)
    assert all(len(calls) <= max(taken, 500) + 8 for taken, _ in enumerate(it))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [2**12, 2**17], ids=["blocks", "large-batches"])
@pytest.mark.parametrize("tail", TAILS)
def test_threads_gather_what_numpy_does(backend, width, tail, four_cores):
    x = np.random.default_rng(0).integers(0, 256, (2**23 // width + 3, width), np.uint8)
    y = np.arange(len(x), dtype=np.int32)

    def build(**options):
        return NDArrayIter([x, y], -y, 5, True, tail, seed=0, **options)

    it = build(backend=backend, num_workers=8)
    assert "3 worker threads" in it.explain()
    for batch, plain in zip(list(it.repeat(2)), build().repeat(2), strict=True):
        same(batch.index, plain.index)
        assert batch.pad == plain.pad and len(batch.label) == 1
        for got, source in zip(batch, (x, y, -y), strict=True):
            same(got, source[plain.index])


@pytest.mark.parametrize("width", [2**18, 2**20], ids=["blocks", "large-batches"])
@pytest.mark.parametrize("at", [0, 6, 7, 8, 13, 19])
def test_a_gather_that_fails_on_a_thread_fails_in_its_turn(at, width, four_cores, monkeypatch):
    x, take = np.arange(20, dtype=np.uint8).repeat(width).reshape(20, -1), ArraySource.take
    monkeypatch.setattr(ArraySource, "take", lambda s, rows: 1 / 0 if at in rows else take(s, rows))
    it = NDArrayIter(view(x), num_workers=2)
    assert [batch.data[0][0, 0] for batch in itertools.islice(it, at)] == list(range(at))
    with pytest.raises(ZeroDivisionError):
        it.next()


@pytest.mark.parametrize("dtype", ["u1", ">f4", "float8_e5m2"])
def test_large_windows_are_numpy_s_and_are_the_user_s_to_write_to(dtype):
    dtype = pytest.importorskip("ml_dtypes").float8_e5m2 if dtype == "float8_e5m2" else dtype
    x = np.random.default_rng(0).integers(0, 256, (40, 1, 2**11)).astype(dtype)
    expected = np.stack([x[start : start + 3] for start in range(38)])
    for batch in NDArrayIter(view(x).windows(3), None, 5, True):
        values, wanted = batch.data[0], expected[batch.index]
        assert values.shape == wanted.shape and (values == wanted).all()
        assert values.flags.carray and not np.shares_memory(values, x)


def test_an_epoch_of_one_block_starts_no_thread():
    assert "0 worker threads" in NDArrayIter(X, None, 32, num_workers=4).explain()


@pytest.mark.parametrize("backend", BACKENDS)
def test_densified_batches_that_are_kept_are_never_overwritten(backend):
    matrix = scipy.sparse.random(83, 2**18, 1e-4, "csr", np.float32, np.random.default_rng(0))
    options = {"dense": True, "num_workers": 2, "backend": backend}
    kept = []
    for number, batch in enumerate(NDArrayIter(matrix, None, 4, True, "keep", **options)):
        same(batch.data[0], matrix[np.asarray(batch.index)].toarray())
        if number % 3 == 0:
            kept.append((batch.data[0][1:], np.asarray(batch.index)[1:]))
        elif backend != "jax":
            batch.data[0][...] = 7
    for rows, index in kept:
        same(rows, matrix[index].toarray())


def test_memory_is_recycled_only_when_its_last_view_is_gone():
    def address():
        return recycler.empty((2, 2**20), np.dtype("f4")).ctypes.data

    recycler = Recycler(2)
    corner = recycler.empty((2, 2**20), np.dtype("f4")).T[:1]
    first, second = corner.ctypes.data, address()
    assert first != second == address()
    del corner
    assert address() == first
