"""`shuffle="chunks"`."""

import itertools

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import TAILS, decodes, expected_batches, same, values, write_csr

X = np.arange(20_003 * 32, dtype=np.float32).reshape(-1, 32)
CHUNKS, BUFFER = 401, X.nbytes // 4


@pytest.fixture
def table(stored):
    return stored(X, chunks=(50, 32), compression=1, shuffle=True)


def make(source, label=None, size=64, tail="keep", **options):
    options = {"seed": 3, "buffer_bytes": BUFFER, **options}
    return NDArrayIter(source, label, size, "chunks", tail, **options)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("size", [7, 64, 5000])
@pytest.mark.parametrize(
    "rows", [None, slice(19_000, 30, -3), np.random.default_rng(0).integers(0, 20_003, 9000)]
)
def test_every_row_comes_once_under_every_tail(table, tail, size, rows):
    blind = make(table, np.arange(len(X)), 1, rows=rows)
    orders = [blind.set_epoch(epoch) or blind.idx.tolist() for epoch in range(3)]
    chosen = np.arange(len(X))[slice(None) if rows is None else rows]
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(chosen) and orders[0] != orders[1]
    it = make(table, np.arange(len(X)), size, tail, rows=rows)
    for expected in expected_batches(orders, size, tail):
        batches = list(it)
        assert [(b.label[0].tolist(), b.pad) for b in batches] == expected
        same(
            np.concatenate([b.data[0] for b in batches]),
            X[np.concatenate([b.index for b in batches])],
        )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, lambda arrays, rng: arrays])
def test_each_chunk_is_decoded_once_an_epoch(table, workers, transform):
    it = make(table, num_workers=workers, transform=transform)
    assert sum(1 for _ in it.repeat(2)) == 626
    assert decodes(it) == 2 * CHUNKS


def test_the_order_is_blind_to_workers_and_to_where_the_labels_are(table, stored):
    y = np.arange(len(X))
    plain = make(table, y, num_workers=0).idx
    same(make(table, stored(y, compression="gzip"), num_workers=3).idx, plain)
    same(make(stored(X, chunks=(50, 8)), y).idx, plain)


def test_a_batch_mixes_many_chunks_from_all_over_the_file(table):
    batches = [batch.index for batch in make(table)][:-1]
    assert min(len(set(rows // 50)) for rows in batches) > 15
    assert min(np.ptp(rows) for rows in batches) > len(X) / 2


def test_without_chunks_or_within_the_buffer_it_is_the_exact_shuffle(table, stored):
    exact = NDArrayIter(X, shuffle=True, seed=3).idx
    for it in (make(X), make(stored(X)), make(table, buffer_bytes=X.nbytes)):
        same(it.idx, exact)


def test_a_deck_of_few_chunks_warns(stored):
    dataset = stored(X, chunks=(4000, 4), compression=1)
    with pytest.warns(UserWarning, match="only about 1 chunks.*buffer_bytes"):
        it = make(dataset)
    same(np.concatenate(values(it)), X[it.idx])


def test_sparse_rows_come_whole_and_their_chunks_are_decoded_about_once(stored):
    matrix = scipy.sparse.random(3000, 200, 0.1, "csr", np.float32, 0)
    group = stored(lambda file: write_csr(file, "x", matrix, chunks=(100,), compression=1))
    it = make(group, buffer_bytes=200_000)
    same(scipy.sparse.vstack([batch.data[0] for batch in it]), matrix.toarray()[it.idx])
    assert sorted(it.idx) == list(range(3000)) and 1200 <= decodes(it) <= 1.3 * 1200


def test_the_order_is_the_same_on_every_numpy_version(table):
    it = make(table)
    it.set_epoch(2)
    assert it.idx[[0, 1, 2, 10_000, -1]].tolist() == [16933, 17076, 8243, 8319, 14407]


@pytest.mark.filterwarnings("error")
def test_it_warns_where_it_is_the_exact_shuffle_of_something_on_disk(table, stored, tmp_path):
    np.save(tmp_path / "x.npy", X)
    for inputs in [(stored(X),), (np.load(tmp_path / "x.npy", mmap_mode="r"),), (X, table)]:
        with pytest.warns(UserWarning, match="means shuffle=True for .*not in memory") as caught:
            make(*inputs)
        assert caught[0].filename == __file__
    for inputs in [(X, X), (table, stored(X[:, 0]))]:
        assert make(*inputs).next().pad == 0


def test_a_failed_read_of_text_labels_never_changes_the_order(table, stored, monkeypatch):
    labels = stored(np.arange(len(X)).astype("S40"))
    expected, read = make(table, labels).idx, h5py.Dataset.__getitem__
    outcomes = set()
    for failing in range(0, 48, 5):
        calls = itertools.count()

        def flaky(dataset, key, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError("Input/output error")
            return read(dataset, key)

        monkeypatch.setattr(h5py.Dataset, "__getitem__", flaky)
        try:
            same(make(table, labels).idx, expected)
            outcomes.add("the same order")
        except OSError:
            outcomes.add("an error")
    assert len(outcomes) == 2


def test_a_damaged_chunk_of_text_labels_can_still_be_left_out(table, stored):
    def write(file):
        made = file.create_dataset("x", data=np.full(len(X), b"a"), chunks=(50,), compression=1)
        made.id.write_direct_chunk((0,), b"junk")

    assert {*make(table, stored(write), rows=slice(50, None)).next().label[0]} == {"a"}
