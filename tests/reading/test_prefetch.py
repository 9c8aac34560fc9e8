"""Rows are requested from the disk ahead, as judged by the system's own count of what it reads."""

import itertools
import mmap
import os
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_hdf5
from ndbatch.arrays import ranges
from ndbatch.inputs import open_inputs
from ndbatch.reading import prefetch
from ndbatch.reading.store import take_now
from ndbatch.sources.open import open_source
from ndbatch.storage.bytes import map_of, request_rows
from tests.support import same, write_csr, write_vlen

resource = pytest.importorskip("resource")
X = np.random.default_rng(0).integers(1, 2**15, (2000, 1024), np.int32)
GZIP = {"compression": "gzip", "compression_opts": 1}


def fetched():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def drop_pages(folder):
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def disk(tmp_path):
    """A folder whose files' pages can be dropped."""
    if not hasattr(os, "posix_fadvise"):
        pytest.skip("this system cannot drop a file's pages")
    (tmp_path / "trial").write_bytes(bytes(range(256)) * 64)
    drop_pages(tmp_path)
    before = fetched()
    (tmp_path / "trial").read_bytes()
    if fetched() == before:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    return tmp_path


@pytest.fixture
def sent(monkeypatch):
    """Makes every source look cold, and lists the bytes of each request."""
    faults, sent, send = itertools.count(), [], prefetch.Prefetcher.send
    monkeypatch.setattr(prefetch, "_usage", lambda **_: prefetch._Usage(0, next(faults)))
    monkeypatch.setattr(prefetch.Prefetcher, "send", lambda *a: sent.append(send(*a)) or sent[-1])
    return sent


def hdf5(mode="r", **storage):
    return lambda stored, _: stored(X, reopen={"mode": mode, "rdcc_nbytes": 0}, **storage)


def written(write, values, **storage):
    return lambda stored, _: stored(lambda file: write(file, "x", values(), **storage))


def npy(view=lambda array: array, values=X):
    def make(_, folder):
        np.save(path := folder / f"{len(os.listdir(folder))}.npy", values)
        return view(np.load(path, mmap_mode="r"))

    return make


def mapped_matrix(stored, folder):
    matrix = scipy.sparse.csr_matrix(X)
    matrix.data, matrix.indices = (
        npy(values=array)(stored, folder) for array in (matrix.data, matrix.indices)
    )
    return matrix


def joined(_, folder):
    for number, rows in enumerate(np.split(X, 20)):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=rows, **[{}, {"chunks": (1, 1024), **GZIP}][number % 2])
    return open_hdf5([folder / f"{number}.h5" for number in range(20)], "x")


def sparse():
    return scipy.sparse.csr_matrix(X)


KINDS = {
    "contiguous": hdf5(),
    "user block": hdf5(file={"userblock_size": 2**15}),
    "chunks": hdf5(chunks=(8, 512)),
    "gzip": hdf5(chunks=(2, 512), **GZIP),
    "writable": hdf5("r+"),
    "writable gzip": hdf5("r+", chunks=(2, 1024), **GZIP),
    "scaleoffset": hdf5(chunks=(2, 1024), scaleoffset=0, file={"userblock_size": 2**15}),
    "sparse": written(write_csr, sparse),
    "sparse chunks": written(write_csr, sparse, chunks=(1500,)),
    "sparse gzip": written(write_csr, sparse, chunks=(1000,), **GZIP),
    "variable-length": written(write_vlen, lambda: list(X)),
    "variable-length chunks": written(write_vlen, lambda: list(X), chunks=(100,)),
    "variable-length user block": lambda stored, _: stored(
        lambda file: write_vlen(file, "x", list(X)), {"userblock_size": 2**15}
    ),
    "joined": joined,
    "npy": npy(),
    "npy view": npy(
        lambda array: np.asarray(array)[:-3][::-1, 5:], np.pad(X[::-1], [(0, 3), (5, 0)])
    ),
    "npy matrix": mapped_matrix,
}


def plain(array):
    return array.toarray() if scipy.sparse.issparse(array) else array


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_were_requested_need_no_more_of_the_disk(kind, stored, disk):
    source, found = open_inputs([("data", KINDS[kind](stored, disk))], "NC")[0].source, []
    # The first round also lists the chunks, and may fetch pages of the libraries' own code.
    for shift in (400, 200, 0):
        starts, lengths = np.array([1999, 499, 1000, 1500]) - shift, np.array([1, 3, 2, 1])
        # Pages that are mapped cannot be dropped.
        for array, *_ in source.column.places(starts, starts) if kind == "npy matrix" else ():
            map_of(array).madvise(mmap.MADV_DONTNEED)
        drop_pages(disk)
        before = fetched()
        asked, requested = source.request(starts, starts + lengths), fetched()
        take_now(source, np.sort(ranges(starts, starts + lengths)))
        found.append((asked, requested - before, fetched() - requested))
    # libhdf5 reads a little more than it needs.
    assert any(0 < got <= asked < X.nbytes / 8 and more <= asked / 4 for asked, got, more in found)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.once
def test_a_cold_source_gives_the_same_rows(kind, workers, stored, tmp_path, sent):
    options = {"num_workers": workers, "buffer_bytes": X.nbytes // 2, "rows": slice(0, None, 3)}
    it = NDArrayIter(KINDS[kind](stored, tmp_path), None, 50, True, "roll_over", **options)
    for batch in it.repeat(2):
        same(plain(batch.data[0]), X[batch.index])
    assert sum(sent) >= X.nbytes // 4


@pytest.mark.parametrize("kind", ["contiguous", "npy"])
@pytest.mark.parametrize("size", [4, 150])  # Small batches come in blocks, and large ones singly.
def test_the_opening_of_a_shuffle_fetches_its_rows_and_a_buffer_more(kind, size, stored, disk):
    def opening():
        it = NDArrayIter(KINDS[kind](stored, disk), None, size, True, buffer_bytes=2**17)
        drop_pages(disk)
        before = fetched()
        for batch in itertools.islice(it, 300 // size):
            same(batch.data[0], X[batch.index])
        return fetched() - before

    # A row lies on two pages. The first run may also fetch pages of the libraries' own code.
    least = min(opening(), opening())
    assert 300 * X[0].nbytes / 2 < least <= 300 * 2 * mmap.PAGESIZE + 2 * 2**17


@pytest.mark.parametrize("kind", ["contiguous", "npy", "gzip", "sparse", "joined"])
def test_a_loader_of_samples_requests_each_batch(kind, stored, tmp_path, sent):
    dataset = ArrayDataset(KINDS[kind](stored, tmp_path), range(len(X)))
    loader = DataLoader(dataset.transform_first(lambda row: plain(row).ravel()), 50, shuffle=True)
    for values, rows in itertools.islice(loader, 10):
        same(values, X[rows])
    assert sum(sent) >= 9 * 50 * X[0].nbytes / 2  # The first trial only starts the counts.


@pytest.mark.parametrize(
    ("shape", "layout", "storage"),
    [
        ((16384, 1024), "NC", {"chunks": (8192, 1)}),
        ((1024, 16384), "CN", {"chunks": (1024, 8192)}),
        ((1024, 16384), "CN", {}),
        ((1024, 16384), "CN", {"reopen": {"mode": "r+"}}),
    ],
)
def test_requests_for_rows_of_many_stretches_take_little_memory(shape, layout, storage, stored):
    source = open_source("data", stored(np.ones(shape, np.uint8), **storage), layout)
    rows = np.arange(0, 16384, 8)
    tracemalloc.start()
    try:
        asked, peak = source.request(rows, rows + 1), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert asked >= 2**24 * hasattr(os, "posix_fadvise")
    assert peak < 2**22  # Listing all two million stretches would take 16 MB for their starts.


def short_rows_then_long(stored, folder):
    lengths = np.repeat([1, 4000], [20_000, 400])
    pointers = np.append(0, lengths.cumsum())
    columns = ranges(np.zeros_like(lengths), lengths)
    matrix = scipy.sparse.csr_matrix((np.ones(len(columns), "f4"), columns, pointers))
    matrix.data, matrix.indices = (
        npy(values=array)(stored, folder) for array in (matrix.data, matrix.indices)
    )
    return matrix, {"num_parts": 2}


def neighbours_then_scattered(stored, folder):
    rows = np.append(np.arange(20_000), np.arange(20_000, X.size, 1024))
    return npy(values=X.ravel())(stored, folder), {"rows": rows}


def zeros_then_noise(stored, _):
    values = np.concatenate([0 * X, X])
    return stored(values, chunks=(100, 1024), **GZIP), {"shuffle": True, "rows": slice(0, None, 10)}


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no requests")
@pytest.mark.parametrize(
    "make", [short_rows_then_long, neighbours_then_scattered, zeros_then_noise]
)
def test_requests_stay_near_the_buffer_when_rows_grow_dearer(make, stored, tmp_path, sent):
    data, options = make(stored, tmp_path)
    list(NDArrayIter(data, None, 8, num_workers=0, buffer_bytes=2**20, **options))
    assert 2**17 < max(sent) <= 2 * 2**20


def test_a_warm_file_is_asked_for_only_a_few_rows(stored, monkeypatch):
    it, calls = NDArrayIter(stored(X), None, 4, True), []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: calls.append(arguments), False)
    monkeypatch.setattr(os, "POSIX_FADV_WILLNEED", 3, False)
    monkeypatch.setattr(prefetch, "_usage", lambda **_: prefetch._Usage(0, 0))
    list(it.repeat(2))
    assert 0 < len(calls) < len(X) / 4


@pytest.mark.parametrize("kind", ["contiguous", "npy"])
def test_a_file_that_leaves_the_page_cache_is_requested_again(kind, stored, disk, monkeypatch):
    it, sent = NDArrayIter(KINDS[kind](stored, disk), None, 4, True, buffer_bytes=2**16), []
    send = prefetch.Prefetcher.send
    monkeypatch.setattr(prefetch.Prefetcher, "send", lambda *a: sent.append(len(a[1])) or send(*a))
    list(it)
    warm, faults = sum(sent), itertools.count(10**9)
    monkeypatch.setattr(prefetch, "_usage", lambda **_: prefetch._Usage(0, next(faults)))
    list(it)
    assert warm < len(X) / 4 and sum(sent) - warm > len(X) / 2


def test_wide_rows_in_a_scratch_file_are_requested_too(stored, sent):
    it = NDArrayIter(stored(X, chunks=(8, 1024), **GZIP), None, 50, True, buffer_bytes=2**20)
    list(it)
    sent.clear()
    for batch in it:
        same(batch.data[0], X[batch.index])
    assert "kept in a scratch file" in it.explain() and sum(sent) >= X.nbytes / 2


def test_faults_fetch_the_second_half_of_a_file_that_memory_holds(stored, disk, monkeypatch):
    it, advise, sizes = NDArrayIter(stored(X), None, 4, True), os.posix_fadvise, []
    drop_pages(disk)
    monkeypatch.setattr(os, "posix_fadvise", lambda *a: sizes.append(a[2]) or advise(*a))
    list(it)
    assert X.nbytes / 2 <= sum(sizes) < 1.6 * X.nbytes  # All the rows would be twice the file.


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "npy"])
def test_a_system_without_the_calls_reads_all_the_same(kind, stored, disk, monkeypatch):
    it = NDArrayIter(KINDS[kind](stored, disk), None, 100, True)
    drop_pages(disk)
    monkeypatch.delattr(os, "posix_fadvise")
    monkeypatch.delattr(mmap, "MADV_WILLNEED")
    same(np.concatenate([batch.data[0] for batch in it]), X[it.idx])


@pytest.mark.parametrize("chunks", [None, (32, 20_000), (32, 50)])
def test_rows_on_a_later_axis_are_requested_by_their_own_pages(chunks, stored, disk):
    dataset, found = stored(X.reshape(32, -1), chunks=chunks), []
    source = open_source("data", dataset, "CN")
    for row in (100, 30_000, 63_000):
        drop_pages(disk)
        asked, requested = source.request(np.array([row]), np.array([row + 1])), fetched()
        take_now(source, np.array([row]))
        found.append(0 < asked <= 32 * 2 * mmap.PAGESIZE and fetched() == requested)
    assert any(found)


@pytest.mark.parametrize("rows", [[[], []], [[], [1], []], [[1], [], [], [2, 3]]])
def test_empty_variable_length_rows_can_be_requested(rows, stored):
    source = open_source("data", stored(lambda file: write_vlen(file, "x", rows)), "NC")
    for row in np.arange(len(rows))[:, None]:
        assert source.request(row, row + 1) <= 5 * mmap.PAGESIZE


@pytest.mark.parametrize("seed", range(40))
def test_rows_of_any_strides_are_requested_by_their_own_pages(seed):
    rng, asked = np.random.default_rng(seed), set()
    shape = rng.permutation([rng.integers(2, 6), rng.integers(5, 40), rng.integers(50, 3000)])
    offsets = 4 * np.arange(shape.prod(), dtype=np.int32).reshape(shape) + 100
    view = offsets.transpose(rng.permutation(3))
    view = view[tuple(slice(None, None, step) for step in rng.choice([1, 1, -1, 3, -30], 3))]
    starts = rng.integers(len(view), size=3)
    stops = np.minimum(starts + rng.integers(1, 4, 3), len(view))

    def request(lows, highs):
        for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
            asked.update(range(low // mmap.PAGESIZE, (high - 1) // mmap.PAGESIZE + 1))
        return 0

    axes = [*zip(view.strides, view.shape, strict=True), (1, 4)]
    request_rows(request, int(view[0, 0, 0]), axes, starts, stops)
    wanted = np.concatenate([view[low:high] for low, high in zip(starts, stops, strict=True)])
    assert asked == set(np.unique(wanted // mmap.PAGESIZE).tolist())
