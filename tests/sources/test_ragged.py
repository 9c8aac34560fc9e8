"""`Ragged`, HDF5 variable-length rows, `lengths` and `buckets`, against lists padded by hand."""

import pickle

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, Ragged, open_hdf5
from tests.support import BACKENDS, TAILS, needs, padded, same, to_numpy, write_vlen


def sequences(count, longest=9, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 99, n).tolist() for n in rng.integers(0, longest + 1, count)]


def vlen(reopen=None, **storage):
    return lambda rows, stored, _: stored(
        lambda file: write_vlen(file, "x", rows, **storage), reopen=reopen
    )


def files(rows, _, folder):
    for number, part in enumerate((rows[:5], rows[5:])):
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            write_vlen(file, "x", part, chunks=(2,) if number else None)
    return open_hdf5(folder / "part*.h5", "x")


KINDS = {
    "memory": lambda rows, *_: Ragged([np.array(row, np.int32) for row in rows]),
    "contiguous": vlen(),
    "chunks": vlen(chunks=(1,)),
    "gzip": vlen(chunks=(7,), compression="gzip", shuffle=True),
    "writable": vlen(reopen={"mode": "r+"}),
    "files": files,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_the_rows_padded_to_their_longest(kind, backend, stored, tmp_path):
    rows = sequences(41)
    source = KINDS[kind](rows, stored, tmp_path)
    for number, tail in enumerate(TAILS):
        options = {"buffer_bytes": [0, 600, 2**20][number % 3], "num_workers": number % 2 * 2}
        shuffle = "chunks" if number == 1 else True
        it = NDArrayIter(source, np.arange(41), 4, shuffle, tail, backend=backend, **options)
        assert it.provide_data[0].shape == (4, 9) and it.default_bucket_key is None
        for batch in list(it.repeat(2)):
            expected = [rows[row] for row in to_numpy(batch.label[0])]
            width = max(map(len, expected))
            same(batch.data[0], np.reshape(padded(expected, width), (len(expected), width)))
            same(batch.lengths["data"], list(map(len, expected)))
            assert to_numpy(batch.data[0]).dtype == np.int32 and batch.bucket_key is None
            assert to_numpy(batch.lengths["data"]).dtype == to_numpy(batch.index).dtype
            assert type(batch.lengths["data"]) is type(batch.index)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [0, 1, 3])
def test_rows_of_equal_length_are_as_ragged_as_any(kind, length, stored, tmp_path):
    source = KINDS[kind]([[5] * length] * 8, stored, tmp_path)
    batch = NDArrayIter(source, batch_size=3).next()
    same(batch.data[0], np.full((3, length), 5))
    same(batch.lengths["data"], [length] * 3)
    batch = NDArrayIter(source, batch_size=3, buckets=[4]).next()
    same(batch.data[0], padded([[5] * length] * 3, 4))


@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i2", "float32", "complex128", "longdouble"])
@pytest.mark.parametrize("trailing", [(), (3,), (2, 0)])
def test_any_numbers_and_more_axes_are_padded_with_the_value(dtype, trailing):
    rows = [np.zeros((length, *trailing), dtype) for length in (2, 0, 5)]
    (batch,) = NDArrayIter(Ragged(rows, pad_value=1), batch_size=3)
    expected = np.ones((3, 5, *trailing))
    expected[0, :2] = expected[2] = 0
    same(batch.data[0], expected)
    assert batch.data[0].dtype == np.dtype(dtype).newbyteorder("=")


def test_a_batch_of_empty_rows_among_others_has_no_width():
    batches = NDArrayIter(Ragged([[], [], [1], [2, 3], []], 7), None, 2, False, "keep")
    assert [batch.data[0].tolist() for batch in batches] == [[[], []], [[1, 7], [2, 3]], [[]]]


def test_casts_and_the_transform_get_padded_batches():
    def doubled(arrays, rng):
        return {"data": 2 * arrays["data"]}

    source = Ragged([[1], [2, 3], [], [4, 5, 6]], pad_value=-1)
    it = NDArrayIter(source, None, 2, dtype="float32", transform=doubled, buckets=[1, 8])
    assert [(d.shape, d.dtype) for d in it.provide_data] == [((2, 8), np.float32)]
    assert [b.data[0].tolist() for b in it] == [[[2], [-2]], padded([[4, 6], [8, 10, 12]], 8, -2)]


def test_a_ragged_is_a_sequence_of_copies_that_can_be_pickled():
    source = pickle.loads(pickle.dumps(Ragged(iter([[1, 2], [], [3]]))))
    source[0][:] = 0
    assert [row.tolist() for row in source] == [[1, 2], [], [3]] and source[-1].dtype == np.int64
    assert source.lengths.tolist() == [2, 0, 1] and "3 rows of up to 2 int64" in repr(source)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("tail", ["pad", "discard", "keep"])
@pytest.mark.parametrize("parts", [1, 3])
def test_each_global_batch_gets_the_smallest_bucket_that_holds_it(shuffle, tail, parts):
    short, long = sequences(301, 12, 1), sequences(301, 30, 2)
    data, buckets = {"a": Ragged(short), "b": Ragged(long)}, [32, 8, 16]
    options = {"seed": 0, "buckets": buckets, "num_parts": parts}
    its = [NDArrayIter(data, None, 4, shuffle, tail, part_index=r, **options) for r in range(parts)]
    assert its[0].default_bucket_key == 32 and its[0].provide_data[0].shape == (4, 32)
    seen, mixed = [], 0
    for batches in zip(*its, strict=True):
        rows = np.concatenate([batch.index for batch in batches])
        fits = [min(b for b in buckets if b >= max(len(short[r]), len(long[r]))) for r in rows]
        mixed += len(set(fits)) > 1
        for batch in batches:
            assert batch.bucket_key == max(fits) == batch.provide_data[1].shape[1]
            same(batch["a"], padded([short[row] for row in batch.index], max(fits)))
            same(batch["b"], padded([long[row] for row in batch.index], max(fits)))
            seen += batch.index[batch.mask].tolist()
    assert len(set(seen)) == len(seen) == (300 if tail == "discard" else 301)
    assert mixed <= len(buckets)


def test_shuffled_buckets_come_in_a_new_order_and_discard_spares_no_length():
    source = Ragged([[1]] * 20 + [[1] * 5] * 2)
    it = NDArrayIter(source, None, 5, True, "discard", seed=0, buckets=[1, 5])
    epochs = [[batch.bucket_key for batch in it] for _ in range(20)]
    assert {keys.index(5) for keys in epochs if 5 in keys} == {0, 1, 2, 3}


@needs("jax")
@pytest.mark.jax
def test_a_jitted_function_is_traced_once_a_bucket():
    import jax

    traces = []

    @jax.jit
    def total(batch):
        traces.append(batch.bucket_key)
        return (batch.lengths["data"] * batch.mask).sum()

    rows = sequences(203, 64)
    it = NDArrayIter(Ragged(rows), None, 8, True, backend="jax", buckets=[16, 32, 64])
    assert sum(int(total(batch)) for batch in it.repeat(2)) == 2 * sum(map(len, rows))
    assert sorted(traces) == [16, 32, 64]


def test_a_row_longer_than_the_largest_bucket_is_refused_unless_it_is_left_out():
    source = Ragged([[1], [1] * 9, [1, 2]])
    with pytest.raises(ValueError, match=r"Row 1 of data 'data' has length 9.*largest.*is 4"):
        NDArrayIter(source, buckets=[2, 4], rows=[2, 1])
    assert len(NDArrayIter(source, buckets=[2, 4], rows=source.lengths <= 4)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": []}, "buckets is empty"),
        ({"buckets": 8}, "buckets=8 is not a list"),
        ({"buckets": [8, 0]}, r"buckets\[1\]=0"),
        ({"buckets": [8], "last_batch_handle": "roll_over"}, "cannot be combined"),
        ({"buckets": [8], "shuffle": "chunks"}, "cannot be combined"),
        ({"buckets": [8], "weights": [1, 1]}, "cannot be combined"),
        ({"buckets": [8], "data": np.ones((2, 3))}, "no input has them"),
        ({"layout": "TN"}, "ragged, which needs N first"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NDArrayIter(**{"data": Ragged([[1], [2, 3]]), **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), r"sequences\[0\] is an int"),
        (([["a"]],), "array of numbers"),
        (("ab",), "sequences is a str"),
        (([np.ones((1, 2)), np.ones((1, 3))],), "Only the first axis may differ"),
        (([[2**60 + 1], [0.5]],), "would round"),
        (([np.ones(1, "u1")], -1), "pad_value=-1 cannot be held"),
        (([[1]], np.nan), "pad_value=nan cannot be held"),
        (([[2**63 + 1, 1]],), "would round"),
        (([[1]], 0.5), "pad_value=0.5 cannot be held"),
        (([[1]], None), "pad_value=None is not a number"),
    ],
)
def test_bad_sequences_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        Ragged(*arguments)


@pytest.mark.parametrize("storage", [{}, {"chunks": (7,)}, {"chunks": (7,), "compression": 1}])
def test_hdf5_lengths_are_known_without_reading_the_rows(storage, stored, monkeypatch):
    dataset = stored(lambda file: write_vlen(file, "x", sequences(50), **storage))
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    assert NDArrayIter(dataset).provide_data[0].shape == (1, 9)


def test_hdf5_rows_that_h5py_misreads_or_that_change_are_errors(stored):
    with pytest.raises(TypeError, match="foreign byte order"):
        NDArrayIter(stored(lambda file: write_vlen(file, "x", [[1]], ">i4")))
    dataset = stored(lambda file: write_vlen(file, "x", [[1], [2]]), reopen={"mode": "r+"})
    it = NDArrayIter(dataset, batch_size=2)
    dataset[0] = np.arange(3, dtype="i4")
    with pytest.raises(OSError, match="changed in length"):
        it.next()


@pytest.mark.parametrize("chunks", [None, (100,)])
def test_scattered_hdf5_rows_are_read_in_few_calls(stored, chunks, monkeypatch):
    rows = sequences(3000)
    dataset = stored(lambda file: write_vlen(file, "x", rows, chunks=chunks))
    it = NDArrayIter(dataset, None, 20, True, rows=slice(None, None, 50), buffer_bytes=5000)
    calls, select = [], h5py.h5s.create_simple
    monkeypatch.setattr(h5py.h5s, "create_simple", lambda *a: calls.append(a) or select(*a))
    for batch in it:
        expected = [rows[row] for row in batch.index]
        assert batch.data[0].tolist() == padded(expected, max(map(len, expected)))
    assert 1 <= len(calls) <= len(it)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u8"])
def test_variable_length_rows_of_any_dtype_are_ragged(stored, dtype):
    dataset = stored(lambda file: write_vlen(file, "x", [[1, 2], [3]], dtype))
    (found,) = NDArrayIter(dataset, None, 2).next()
    assert (found.dtype, found.tolist()) == (dtype, [[1, 2], [3, 0]])
