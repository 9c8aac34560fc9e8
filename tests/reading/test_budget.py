"""`buffer_bytes`, counted in chunks decoded and bytes allocated."""

import mmap
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import Lazy, decodes, same, traced_peak, write_csr

X = np.random.default_rng(0).integers(0, 9, (25_600, 32)).astype(np.float32)
CHUNKS = 100


@pytest.fixture
def table(stored):
    return stored(X, chunks=(256, 32), compression="gzip")


def drain(it):
    for batch in it:
        same(batch.data[0], X[batch.index])


@pytest.mark.parametrize("workers", [0, 2])
def test_what_fits_is_decoded_once_for_all_epochs(table, workers):
    it = NDArrayIter(table, None, 64, True, num_workers=workers, buffer_bytes=X.nbytes)
    drain(it.repeat(3))
    assert decodes(it) == CHUNKS


@pytest.mark.parametrize(("rows", "chunks"), [(slice(3000, 5000), 9), (range(7, 25_600, 10), 100)])
def test_chosen_rows_that_fit_are_kept_though_the_file_does_not(table, rows, chunks):
    it = NDArrayIter(table, None, 64, True, rows=rows, buffer_bytes=X.nbytes // 4, scratch=False)
    drain(it.repeat(3))
    assert decodes(it) == chunks


@pytest.mark.parametrize("workers", [0, 2])
def test_without_scratch_a_file_four_times_the_buffer_is_decoded_four_times(table, workers):
    options = {"num_workers": workers, "buffer_bytes": X.nbytes // 4, "scratch": False}
    drain(it := NDArrayIter(table, None, 64, True, **options))
    assert decodes(it) == 4 * CHUNKS and "up to about 4 times" in it.explain()


def test_reading_in_order_decodes_each_chunk_once(table):
    drain(it := NDArrayIter(table, None, 64, buffer_bytes=X.nbytes // 4))
    assert decodes(it) == CHUNKS


@pytest.mark.parametrize("buffer_bytes", [X.nbytes // 4, X.nbytes])
def test_the_first_batch_waits_only_for_its_own_chunks(table, buffer_bytes):
    it = NDArrayIter(table, None, 16, True, num_workers=0, buffer_bytes=buffer_bytes)
    batch = it.next()
    assert decodes(it) == len(set(batch.index // 256))


def test_small_labels_are_kept_beside_data_that_is_not(table, stored):
    labels = stored(np.arange(len(X)), chunks=(1000,), compression="gzip")
    _, data, label = NDArrayIter(table, labels, 64, buffer_bytes=10**6).explain().splitlines()
    assert "a span at a time" in data and "kept in memory" in label


def test_a_writable_file_is_read_anew_each_epoch(stored):
    dataset = stored(np.zeros(10), chunks=(4,), compression="gzip", reopen={"mode": "r+"})
    it = NDArrayIter(dataset, batch_size=10)
    same(it.next().data[0], np.zeros(10))
    dataset[:] = 1
    it.reset()
    same(it.next().data[0], np.ones(10))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("shape", "chunks", "buffer_bytes"),
    [
        ((3_000_000,), (2**16,), 2 * 10**6),
        ((12_000_000,), (12_000_000,), 10**8),
        ((400_000, 128), (2048, 128), 4 * 10**7),
        ((2000, 40_000), (2000, 100), 2 * 10**7),
    ],
)
@pytest.mark.once
def test_allocations_stay_near_the_buffer(stored, workers, shape, chunks, buffer_bytes):
    dataset = stored(np.ones(shape, np.uint8), chunks=chunks, compression="gzip")
    size = 2**16 // int(np.prod(shape[1:]))
    with traced_peak() as peak:
        it = NDArrayIter(dataset, None, size, True, num_workers=workers, buffer_bytes=buffer_bytes)
        rows = sum(int(batch.data[0].all()) * (size - batch.pad) for batch in it)
    assert rows == shape[0]
    assert peak[0] < 1.25 * buffer_bytes + 16e6


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="long arrays come from malloc here")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.once
def test_planning_a_span_leaves_no_long_array_to_malloc(stored, sparse, shuffle, monkeypatch):
    monkeypatch.setattr("ndbatch.reading.budget._MOST_JOB_GROWTH", 1)
    rows, storage = 6_000_000, {"chunks": (2**13,), "compression": 1}
    if sparse:
        matrix = scipy.sparse.csr_matrix(np.ones((rows, 1), np.uint8))
        source = stored(lambda file: write_csr(file, "x", matrix, **storage))
    else:
        source = stored(np.ones(rows, "c16"), **storage)
    it = NDArrayIter(
        source, None, 1000, shuffle, num_workers=0, buffer_bytes=5 * 10**7, scratch=False
    )
    tracemalloc.start()  # It sees what numpy takes from malloc, and no maps.
    try:
        it.next()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6e6  # The span's row numbers alone take over 10 MB.


@pytest.mark.filterwarnings("ignore:.*buffer_bytes")
def test_a_span_that_meets_a_chunk_for_each_row_stays_near_the_buffer():
    source = Lazy(np.broadcast_to(np.uint8(1), 2**30), chunks=(128,))
    with traced_peak() as peak:
        it = NDArrayIter(
            source, None, 8, True, num_workers=0, buffer_bytes=4 * 10**7, scratch=False
        )
        assert it.next().data[0].all()
    assert peak[0] < 1.25 * 4e7 + 16e6


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("chunk", [50, 2**15 + 1])
def test_spans_longer_than_a_stretch_give_the_right_rows(stored, chunk, repeats):
    values = np.arange(1, 200_001)
    matrix = scipy.sparse.csr_matrix((values % 3 * values)[:, None])
    storage = {"chunks": (chunk,), "compression": 1}
    dense, sparse = (
        stored(values, **storage),
        stored(lambda f: write_csr(f, "x", matrix, **storage)),
    )
    order = {"weights": values % 7} if repeats else {"shuffle": True}
    it = NDArrayIter([dense, sparse], None, 5000, buffer_bytes=2_600_000, scratch=False, **order)
    for batch in it:
        same(batch.data[0], values[batch.index])
        same(batch.data[1], matrix[batch.index].toarray())
    assert it.explain().count("times") == 2


def test_a_transform_that_enlarges_its_batch_is_not_run_far_ahead():
    calls = []

    def enlarge(arrays, rng):
        calls.append(1)
        return {"data": np.ones((1, 2**20), np.uint8)}

    it = NDArrayIter(range(50), transform=enlarge, num_workers=8, buffer_bytes=3 * 2**20)
    assert all(len(calls) <= taken + 3 for taken, _ in enumerate(it))


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.once
def test_long_sparse_rows_shorten_their_span(stored, shuffle):
    lengths = np.repeat([5000, 1], [1500, 50_000])  # Nearly all of its 60 MB is in 3% of its rows.
    pointers = np.append(0, lengths.cumsum()).astype(np.int32)
    indices = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
    matrix = scipy.sparse.csr_matrix((np.ones(len(indices), np.float32), indices, pointers))
    group = stored(lambda file: write_csr(file, "x", matrix, chunks=(20_000,), compression=1))
    with traced_peak() as peak:
        it = NDArrayIter(group, None, 16, shuffle, "keep", buffer_bytes=15 * 10**6)
        stored_values = sum(batch.data[0].nnz for batch in it)
    assert stored_values == matrix.nnz
    assert peak[0] < 1.25 * 15e6 + 16e6


def test_a_costly_exact_shuffle_warns_once_and_explain_gives_its_cost(table):
    with pytest.warns(UserWarning, match='scratch=.*buffer_bytes.*"chunks"') as caught:
        it = NDArrayIter(table, None, 64, True, buffer_bytes=X.nbytes // 20, scratch=False)
        drain(it.repeat(2))
    assert [warning.filename for warning in caught] == [__file__]
    assert "up to about 20 times" in it.explain() and 19 <= decodes(it) / 2 / CHUNKS <= 20


@pytest.mark.filterwarnings("error")
def test_cheap_reading_does_not_warn(table, stored):
    one_row_chunks = stored(X[:3000], chunks=(1, 32), compression="gzip")
    for source, shuffle, share in [
        (table, True, 50),
        (table, False, 50),
        (one_row_chunks, True, 200),
    ]:
        assert NDArrayIter(source, None, 8, shuffle, buffer_bytes=X.nbytes // share).next().pad == 0
