"""What an iterator says of its decodes and its memory, against what happens."""

import itertools
import math
import re
import warnings
import zlib

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_hdf5
from tests.support import Lazy, decodes, same, traced_peak, write_csr, write_vlen

X = np.random.default_rng(0).integers(0, 9, (25_600, 32)).astype(np.float32)
CHUNKS = 100
GZIP = {"compression": 1}


def ones(lengths, columns=6000):
    indices = np.concatenate([np.arange(n, dtype=np.int32) for n in lengths])
    pointers = np.append(0, np.cumsum(lengths)).astype(np.int32)
    arrays = np.ones(len(indices), np.float32), indices, pointers
    return scipy.sparse.csr_matrix(arrays, (len(lengths), columns))


class Layout:
    """Files of about 36 MB in all, and the number of chunks that hold any set of their rows."""

    def __init__(self, folder, files, write, chunks_of, lengths=None):
        paths = [folder / f"{number}.h5" for number in range(files)]
        for path in paths:
            with h5py.File(path, "w") as file:
                write(file)
        self.input, self.chunks_of, self.lengths = open_hdf5(paths, "x"), chunks_of, lengths


def dense(shape, chunks, files=1):
    def write(file):
        file.create_dataset("x", data=np.ones(shape, np.float32), chunks=chunks, **GZIP)

    def chunks_of(rows):
        band = math.prod(-(-n // c) for n, c in zip(shape[1:], chunks[1:], strict=True))
        file, within = np.divmod(rows, shape[0])
        return band * len(np.unique(file * shape[0] + within // chunks[0]))

    return lambda folder: Layout(folder, files, write, chunks_of)


def sparse(lengths, chunk):
    def make(folder):
        matrix = ones(lengths)

        def chunks_of(rows):
            rows = rows[lengths[rows] > 0]
            first, last = matrix.indptr[rows] // chunk, (matrix.indptr[rows + 1] - 1) // chunk
            return 2 * len({c for a, b in zip(first, last, strict=True) for c in range(a, b + 1)})

        def write(file):
            write_csr(file, "x", matrix, chunks=(chunk,), maxshape=(None,), **GZIP)

        return Layout(folder, 1, write, chunks_of, lengths)

    return make


LAYOUTS = {
    "row-wise": dense((36_000, 250), (64, 250)),
    "a row a chunk": dense((3000, 3000), (1, 3000)),
    "tiled": dense((9000, 1000), (500, 100)),
    "column-wise": dense((9000, 1000), (9000, 10)),
    "joined": dense((3001, 1000), (100, 1000), files=3),
    "sparse": sparse(np.random.default_rng(0).integers(0, 900, 10_000), 20_000),
    "sparse, with a few long rows": sparse(np.where(np.arange(20_000) % 20, 10, 4000), 2**15),
    "sparse, long rows last": sparse(np.repeat([3, 5000], [20_000, 900]), 30_000),
}


def draw(rng, layout):
    count = len(layout.input)
    chosen = [
        None,
        None,
        slice(count // 3, None),
        slice(None, None, -2),
        rng.random(count) < 0.6,
        rng.permutation(count)[: count * 3 // 4],
        np.r_[: count // 4, count * 3 // 4 : count],
        None if layout.lengths is None else layout.lengths > layout.lengths.mean(),
    ]
    options = {
        "rows": chosen[rng.integers(len(chosen))],
        "batch_size": int(rng.choice([24, 100])),
        "shuffle": [False, True, "chunks"][rng.integers(3)],
        "last_batch_handle": ["pad", "keep"][rng.integers(2)],
        "buffer_bytes": int(rng.choice([5, 9, 16]) * 10**6),
        "num_workers": int(rng.choice([0, 2])),
        "num_parts": int(rng.choice([1, 1, 1, 2])),
        "seed": int(rng.integers(100)),
    }
    if options["shuffle"] is True and not rng.integers(3):
        size = len(np.arange(count)[slice(None) if options["rows"] is None else options["rows"]])
        options["weights"] = 1 + 9 * (np.arange(size) < size // 10)
    return options


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.once
def test_the_stated_decodes_and_the_bound_on_memory_hold(name, tmp_path):
    layout, rng = LAYOUTS[name](tmp_path), np.random.default_rng(list(name.encode()))
    for scratch_bytes in (None, None, 20 * 10**6, 0):
        options = draw(rng, layout) | {"scratch_bytes": scratch_bytes}
        with traced_peak() as peak, NDArrayIter(layout.input, **options) as it:
            rows, text = np.concatenate([batch.index for batch in it]), it.explain()
        stated = int(found[1]) if (found := re.search(r"about (\d+) times", text)) else 1
        # A sparse row can lie across two chunks, and filler and weights repeat some rows.
        slack = 1.1 if layout.lengths is None and "weights" not in options else 1.6
        assert decodes(it) / layout.chunks_of(rows) <= slack * stated, (options, text)
        assert stated == 1 or scratch_bytes is not None, (options, text)
        assert peak[0] < 1.25 * options["buffer_bytes"] + 16e6, options


@pytest.mark.once
def test_weights_that_favour_long_rows_are_dealt_as_stated(tmp_path):
    layout = LAYOUTS["sparse, long rows last"](tmp_path)
    options = {"weights": layout.lengths > 3, "buffer_bytes": 10**6, "scratch_bytes": 30 * 10**6}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        it = NDArrayIter(layout.input, None, 24, seed=0, **options)
    text = it.explain()
    rows = np.concatenate([batch.index for batch in it])
    assert it.explain() == text and "piles" in text
    assert decodes(it) / layout.chunks_of(rows) <= 1.6 * int(re.search(r"(\d+) times", text)[1])


@pytest.fixture
def table(stored):
    return stored(X, chunks=(256, 32), **GZIP)


def drain(it):
    for batch in it:
        same(batch.data[0], X[batch.index])


def test_the_cost_of_a_huge_shuffle_takes_no_memory_to_tell():
    source = Lazy(np.broadcast_to(np.float32(0), (10**11, 4)), chunks=(100_000, 4))
    with traced_peak() as peak, pytest.warns(UserWarning, match=r"up to \d{4} times"):
        assert "times an epoch" in NDArrayIter(source, None, 256, True, scratch=False).explain()
    assert peak[0] < 8e6


@pytest.mark.parametrize(
    ("chunks", "options"),
    [
        ((25_600, 1), {}),
        ((25_600, 1), {"shuffle": "chunks"}),
        ((256, 32), {"rows": X[:, 0].argsort(kind="stable")}),
    ],
)
def test_an_order_that_would_decode_again_uses_scratch_or_warns(stored, chunks, options):
    dataset, options = stored(X, chunks=chunks, **GZIP), options | {"buffer_bytes": X.nbytes // 8}
    drain(it := NDArrayIter(dataset, None, 64, **options))
    assert decodes(it) == dataset.id.get_num_chunks()
    with pytest.warns(UserWarning) as caught:
        drain(NDArrayIter(dataset, None, 64, scratch=False, **options))
    assert re.search("data 'data' up to 8 times.*scratch=", str(caught[-1].message))
    assert caught[-1].filename == __file__


@pytest.mark.parametrize(("rows", "way"), [(5000, "piles"), (128, "a span at a time")])
def test_labels_whose_chunks_are_not_the_shuffled_ones_are_decoded_once(table, stored, rows, way):
    labels = stored(-X, reopen={"mode": "r+"}, chunks=(rows, 32), **GZIP)
    for batch in (it := NDArrayIter(table, labels, 64, "chunks", buffer_bytes=X.nbytes)):
        same(batch.label[0], -X[batch.index])
    assert way in it.explain().splitlines()[-1]
    assert decodes(it) == CHUNKS + labels.id.get_num_chunks()


def test_a_sampler_that_shuffles_from_its_second_epoch_decodes_once(table, monkeypatch):
    monkeypatch.setattr("ndbatch.samples.loader.BUFFER_BYTES", X.nbytes // 40)
    dataset, order = ArrayDataset(table).transform(abs), list(range(len(X)))
    loader = DataLoader(dataset, 640, sampler=order)
    for _ in range(3):
        same(np.concatenate(list(loader)), abs(X[order]))
        np.random.default_rng(0).shuffle(order)
    assert decodes(loader) == 2 * CHUNKS
    with pytest.warns(UserWarning, match="times an epoch.*scratch="):
        DataLoader(dataset, 640, True, scratch=False).next()


def test_a_data_loader_over_plain_arrays_warns_too(table, monkeypatch):
    monkeypatch.setattr("ndbatch.samples.loader.BUFFER_BYTES", X.nbytes // 40)
    with pytest.warns(UserWarning, match="An exact shuffle decodes.*use NDArrayIter") as caught:
        DataLoader(ArrayDataset(table), 64, True, scratch=False)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", [None, slice(None, None, -1), np.arange(len(X)) % 3 > 0])
def test_spans_in_storage_order_end_with_a_chunk(stored, rows, workers):
    dataset = stored(X, chunks=(1601, 32), **GZIP)
    drain(
        it := NDArrayIter(
            dataset,
            None,
            64,
            False,
            "keep",
            rows=rows,
            num_workers=workers,
            buffer_bytes=X.nbytes // 5,
        )
    )
    assert decodes(it) == 16


@pytest.mark.parametrize("rows", [None, np.arange(len(X)) % 2 > 0])
def test_what_just_fits_is_cached_even_beside_a_transform(table, rows):
    options = {"rows": rows, "buffer_bytes": X[() if rows is None else rows].nbytes}
    it = NDArrayIter(table, None, 64, "chunks", transform=lambda a, _: a, num_workers=2, **options)
    drain(it.repeat(2))
    assert decodes(it) == CHUNKS


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_pass_over_a_dataset_decodes_each_chunk_once(stored, unbatched, mode):
    dataset = ArrayDataset(stored(X, reopen={"mode": mode}, chunks=(256, 32), **GZIP), X[:, 0])
    high = dataset.transform_first(np.negative).filter(lambda row, first: row[0] < -4)
    assert unbatched.chunks_decoded == CHUNKS
    middling = high.filter(lambda row, first: first < 7)
    assert unbatched.chunks_decoded == 2 * CHUNKS
    samples = list(itertools.islice(middling, None if mode == "r" else 9))
    assert unbatched.chunks_decoded == 2 * CHUNKS + (CHUNKS if mode == "r" else 9)
    same([row for row, _ in samples], -X[(X[:, 0] > 4) & (X[:, 0] < 7)][: len(samples)])


def test_each_source_of_a_pass_is_read_in_runs_of_its_own(stored, unbatched):
    wide = stored(np.ones((400, 100_000), np.uint8), chunks=(10, 100_000), **GZIP)
    labels = stored(np.arange(400), chunks=(400,), **GZIP)
    assert [int(label) for _, label in ArrayDataset(wide, labels)] == list(range(400))
    assert unbatched.chunks_decoded == 40 + 1


@pytest.mark.parametrize("chunks", [None, (5,)])
def test_a_loop_over_a_dataset_sees_its_own_edits(chunks):
    source, seen = Lazy(np.zeros(5, int), chunks=chunks), []
    for row, value in enumerate(ArrayDataset(source)):
        seen.append(value)
        source.array[row + 1 :] += 1
    assert seen == list(range(5))


def test_a_pass_over_long_text_holds_little_of_it(stored):
    dataset = ArrayDataset(stored(["a" * 50_000] * 1500, chunks=(1500,)))
    with traced_peak() as peak:
        assert len(dataset.filter(len)) == 1500
    assert peak[0] < 40e6


def test_a_pass_holds_a_run_of_samples_and_a_sample_holds_only_itself(stored, unbatched):
    dataset = ArrayDataset(stored(np.ones((900, 100_000), np.uint8), chunks=(7, 100_000), **GZIP))
    with traced_peak() as peak:
        kept = list(itertools.islice(dataset, 0, None, 50))
    assert (len(kept), unbatched.chunks_decoded) == (18, 129) and peak[0] < 45e6


def test_a_pass_reaches_a_damaged_chunk_before_it_fails(stored):
    def write(file):
        made = file.create_dataset("x", data=X[:100], chunks=(10, 32), **GZIP)
        made.id.write_direct_chunk((50, 0), b"junk")

    samples = iter(ArrayDataset(stored(write)))
    same(list(itertools.islice(samples, 50)), X[:50])
    with pytest.raises(OSError, match="damaged"):
        next(samples)


@pytest.mark.parametrize("storage", [None, {}, {"chunks": (2**15,), **GZIP}])
@pytest.mark.parametrize("choice", ["rows", "weights", "order"])
@pytest.mark.once
def test_long_sparse_rows_make_no_long_block_or_span(stored, storage, choice):
    lengths = np.repeat([5000, 0], [1200, 100_000])
    source = matrix = ones(lengths)
    if storage is not None:
        source = stored(lambda file: write_csr(file, "x", matrix, **storage))
    options = {choice: lengths > 0} if choice != "order" else {}
    with traced_peak() as peak:
        it = NDArrayIter(source, None, 8, buffer_bytes=8 * 10**6, **options)
        assert {batch.data[0].nnz for batch in itertools.islice(it, 150)} == {40_000}
    assert peak[0] < 1.25 * 8e6 + 24e6


@pytest.mark.parametrize("chunks", [None, (4000,)])
@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_long_variable_length_rows_are_counted_as_they_are(stored, kind, chunks):
    lengths = np.where(np.arange(4000) % 10 == 0, 120_000, 1)

    def write(file):
        if kind == "numbers":
            return write_vlen(file, "x", [np.ones(n) for n in lengths], "u1", chunks=chunks)
        file.create_dataset("x", data=["a" * n for n in lengths], chunks=chunks)

    dataset = stored(write)
    with traced_peak() as peak:
        it = NDArrayIter(dataset, None, 4, True, rows=lengths > 1, buffer_bytes=12 * 10**6)
        assert sum(len(row) for batch in it for row in batch.data[0]) == 400 * 120_000
    assert peak[0] < 1.25 * 12e6 + 16e6


@pytest.mark.parametrize(("shape", "chunks"), [((2500, 2), (1, 2)), ((2, 2500), (2, 1))])
def test_zarr_is_asked_for_few_enough_tiny_chunks_to_keep_the_bound(monkeypatch, shape, chunks):
    zarr, sizes = pytest.importorskip("zarr", "3"), []
    array, read = zarr.ones(shape, chunks=chunks, dtype="u1"), zarr.Array.get_orthogonal_selection

    def counted(self, key, **options):
        sizes.append((values := read(self, key, **options)).size)
        return values

    monkeypatch.setattr(zarr.Array, "get_orthogonal_selection", counted)
    monkeypatch.setattr(zarr.Array, "__getitem__", counted)
    it = NDArrayIter(array, None, shape[0])
    sizes.clear()
    assert it.next().data[0].all()
    assert max(sizes) <= 2 * 1024


def test_a_band_of_a_zarr_array_is_not_held_twice():
    array = pytest.importorskip("zarr").ones((1500, 20_000), chunks=(1500, 500), dtype="u2")
    with traced_peak() as peak:
        assert all(b.data[0].all() for b in NDArrayIter(array, None, 10, buffer_bytes=4 * 10**7))
    assert peak[0] < 1.25 * 4e7 + 16e6


@pytest.mark.parametrize(
    "options", [{"transform": lambda arrays, rng: arrays}, {"buffer_bytes": 0}]
)
def test_a_span_of_many_batches_takes_no_memory_for_each(stored, options):
    source = np.ones(10**6, np.uint8)
    if "transform" in options:
        source = stored(source, reopen={"mode": "r+"}, chunks=(2**16,), **GZIP)

    def peak_at(batch_size):
        with traced_peak() as peak:
            NDArrayIter(source, None, batch_size, num_workers=0, **options).next()
        return peak[0]

    assert peak_at(1) < peak_at(64) + 10**6


@pytest.fixture(scope="module")
def many_chunks(tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "x.h5"
    with h5py.File(path, "w", libver="latest") as file:
        for key, storage in {"plain": {}, "gzip": GZIP}.items():
            dataset = file.create_dataset(key, (150_000, 2), "u1", chunks=(1, 2), **storage)
            chunk = zlib.compress(b"11") if storage else b"11"
            for row in range(len(dataset)):
                dataset.id.write_direct_chunk((row, 0), chunk)
    return path


@pytest.mark.parametrize(
    ("key", "mode", "shuffle", "chunk_bytes"),
    [("plain", "r", True, 16), ("gzip", "r", "chunks", 16 + 32), ("plain", "r+", True, 16)],
)
@pytest.mark.once
def test_indexing_chunks_takes_the_documented_memory(many_chunks, key, mode, shuffle, chunk_bytes):
    with h5py.File(many_chunks, mode) as file, traced_peak() as peak:
        assert NDArrayIter(file[key], None, 8, shuffle, buffer_bytes=10**5).next().data[0].all()
    assert peak[0] < chunk_bytes * 150_000 + 5.5e6
