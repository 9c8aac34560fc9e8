"""Text and series: token files, shards, MATLAB's layout and ragged rows."""

import pickle

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, Ragged, concat, open_hdf5, view
from tests.support import padded, same, traced_peak, write_vlen
from tests.views.oracle import windows_of


@pytest.mark.parametrize("stride", [1, 256])
@pytest.mark.parametrize("shuffle", [False, True])
def test_windows_over_ten_billion_tokens_start_at_once(tmp_path, stride, shuffle):
    tokens = np.memmap(tmp_path / "corpus.bin", np.uint16, "w+", shape=10**10)  # A sparse file.
    with traced_peak() as peak:
        corpus = view(np.memmap(tmp_path / "corpus.bin", np.uint16, "r"))
        windows = corpus.windows(257, stride=stride)
        it = NDArrayIter(windows[:, :-1], windows[:, 1:], 32, shuffle, dtype="int32")
        places = it.peek().index[:, None] * stride + np.arange(257)
        tokens[places] = places % 50_000
        x, y = it.next()
    assert it.num_data == (10**10 - 257) // stride + 1 and peak[0] < 20e6
    same(x, places[:, :-1] % 50_000)
    same(y, places[:, 1:] % 50_000)
    stored = pickle.dumps(windows)
    assert len(stored) < 3000
    same(pickle.loads(stored)[int(places[0, 0]) // stride], places[0] % 50_000)
    (tmp_path / "corpus.bin").unlink()


def test_a_pickled_map_is_not_read_from_a_later_file_of_that_name(tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(9))
    stored = pickle.dumps(view(np.load(path, mmap_mode="r")))
    np.save(path, np.arange(10))
    with pytest.raises(OSError, match="replaced or changed"):
        pickle.loads(stored)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("across", [False, True])
def test_npy_shards_are_joined_with_concat(tmp_path, count, across):
    shards = np.array_split(np.arange(5000, dtype=np.uint16), count)
    for number, shard in enumerate(shards):
        np.save(tmp_path / f"{number}.npy", shard)
    corpus = concat(np.load(tmp_path / f"{n}.npy", mmap_mode="r") for n in range(count))
    windows = corpus.windows(17, stride=16, episodes=[len(corpus)] if across else corpus.segments)
    expected = windows_of([np.concatenate(shards)] if across else shards, 17, 16)[0]
    for batch in NDArrayIter(windows[:, :-1], windows[:, 1:], 8, True, buffer_bytes=4000):
        same(batch.data[0], expected[batch.index, :-1])
        same(batch.label[0], expected[batch.index, 1:])


@pytest.mark.parametrize("storage", [{}, {"chunks": (2, 4, 9), "compression": "gzip"}])
def test_matlab_files_have_their_samples_last(tmp_path, storage):
    x, y = np.random.default_rng(0).random((3, 4, 100)), np.arange(100.0)[None] % 10
    for number, rows in enumerate((slice(60), slice(60, None))):
        with h5py.File(tmp_path / f"{number}.mat", "w", userblock_size=512) as file:
            file.create_dataset("X", data=x[..., rows], **storage)
            file["y"] = y[:, rows]
    samples, labels = (open_hdf5(tmp_path / "*.mat", key, axis=-1) for key in "Xy")
    for batch in NDArrayIter(samples, labels[:, 0].astype("int64"), 16, True):
        same(batch.data[0], np.moveaxis(x, -1, 0)[batch.index])
        assert batch.label[0].tolist() == (batch.index % 10).tolist()


ROWS = [list(range(10 * n, 10 * n + n % 7)) for n in range(30)]


@pytest.fixture(params=["memory", "hdf5", "hdf5 chunks", "joined", "cached", "arrow", "polars"])
def ragged(request, stored, tmp_path):
    def in_file(rows, **storage):
        return stored(lambda file: write_vlen(file, "x", rows, "int64", **storage))

    return view(
        {
            "memory": lambda: Ragged(ROWS),
            "hdf5": lambda: in_file(ROWS),
            "hdf5 chunks": lambda: in_file(ROWS, chunks=(4,), compression="gzip"),
            "joined": lambda: concat([view(Ragged(ROWS[:9])).astype("i2"), in_file(ROWS[9:])]),
            "cached": lambda: view(in_file(ROWS)).cache(tmp_path),
            "arrow": lambda: pytest.importorskip("pyarrow").chunked_array([ROWS[:9], ROWS[9:]]),
            "polars": lambda: pytest.importorskip("polars").Series(ROWS),
        }[request.param]()
    )


def test_ragged_rows_are_chosen_cast_and_read(ragged):
    chosen, rows = ragged[[8, 3, 3, 20, 7]].astype("f4"), [ROWS[n] for n in (8, 3, 3, 20, 7)]
    assert (ragged.shape, chosen.shape, chosen[1].tolist()) == ((30,), (5,), ROWS[3])
    assert [row.tolist() for row in chosen.read()] == rows and len(ragged[:0].read()) == 0
    batch = NDArrayIter(chosen, None, 5, buffer_bytes=0).next()
    assert batch.data[0].tolist() == padded(rows, 6) and batch.data[0].dtype == np.float32
    assert batch.lengths["data"].tolist() == [1, 3, 3, 6, 0]


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_each_ragged_row_can_be_an_episode(ragged, shuffle):
    windows = ragged[2:].windows(4, episodes="rows", pad=(0, 1), pad_value=-1)
    expected, real, counts = windows_of(ROWS[2:], 4, 1, (0, 1), -1)
    assert windows.segments == counts
    for batch in NDArrayIter(windows, windows.mask, 8, shuffle, buffer_bytes=900):
        same(batch.data[0], expected[batch.index])
        same(batch.label[0], real[batch.index])


def test_padding_that_adds_up_to_one_less_than_the_length_lines_up_with_the_rows():
    x = view(np.arange(20))
    windows = x.windows(5, episodes=[7, 1, 12], pad=(3, 1))
    same(windows[:, 3].read(), x.read())


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize(("rows", "steps"), [(2, 1), (1, 3), (2, 2)])
def test_long_windows_may_skip_steps(stored, shuffle, rows, steps):
    x = np.arange(9000)
    tokens = view(stored(x, chunks=(500,), compression=1))
    windows = tokens[::rows].windows(120, stride=7, pad=(9, 4))[:, ::steps]
    expected = windows_of([x[::rows]], 120, 7, (9, 4))[0][:, ::steps]
    for batch in NDArrayIter(windows, None, 32, shuffle, buffer_bytes=50_000):
        same(batch.data[0], expected[batch.index])


def test_times_that_a_finer_unit_cannot_hold_are_an_error():
    both = concat([np.array(["3000-01-01", "NaT"], "M8[D]"), np.array(["2000-01-01"], "M8[ns]")])
    assert np.isnat(both[1]) and both[2] == np.datetime64("2000-01-01")
    with pytest.raises(ValueError, match="3000-01-01"):
        both[0]
