"""Wherever rows wait, the batches are numpy's, and with room each chunk is decoded once."""

import io
import itertools
import math

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, concat, open_hdf5, view
from ndbatch.columns import Dense, DenseSpec
from ndbatch.inputs import open_inputs
from ndbatch.sources import RowGroups, RowMap, Source, SourceView
from tests.support import (
    TAILS,
    decodes,
    needs,
    padded,
    same,
    seeded,
    through_json,
    to_numpy,
    traced_peak,
    write_csr,
    write_vlen,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*buffer_bytes")

COUNT = 240
X = np.random.default_rng(0).integers(0, 9, (COUNT, 6, 8)).astype(np.float32)
SPARSE = scipy.sparse.csr_matrix((X * (X > 3)).reshape(COUNT, -1))
RAGGED = [row.ravel()[: 5 * n % 48].astype("i4") for n, row in enumerate(X)]
GZIP = {"compression": 1}


@pytest.fixture
def page_cache(monkeypatch):
    """Sets the bytes of the machine's page cache. The piles are then an eighth of that."""
    return lambda size: monkeypatch.setattr(
        "ndbatch.reading.budget.physical_bytes", lambda: 2 * size
    )


def dense(stored, values=X, chunks=(7, 4, 8), **options):
    return stored(values, chunks=chunks, **GZIP, **options)


def matrix(stored):
    return stored(lambda file: write_csr(file, "x", SPARSE, chunks=(50,), **GZIP))


def sharded(stored, folder):
    zarr = pytest.importorskip("zarr", "3")
    zarr.create_array(folder / "z", data=X, chunks=(7, 3, 8), shards=(70, 6, 8), overwrite=True)
    return zarr.open_array(folder / "z", mode="r")


#: Each kind of input, and its rows as numpy has them.
KINDS = {
    "dense": (lambda s, _: dense(s), X),
    "sparse": (lambda s, _: matrix(s), SPARSE.toarray()),
    "genes": (lambda s, _: view(matrix(s))[:, 40:3:-1], SPARSE.toarray()[:, 40:3:-1]),
    "ragged": (
        lambda s, _: s(lambda f: write_vlen(f, "x", RAGGED, chunks=(7,), **GZIP)),
        np.array(padded(RAGGED, 48)),
    ),
    "crop": (lambda s, _: view(dense(s, X.repeat(2, 0)))[::2, 1:].astype("f8"), X[:, 1:]),
    "join": (lambda s, _: concat([dense(s, X[:99]), s(X[99:130]), dense(s, X[130:])]), X),
    "windows": (
        lambda s, _: view(dense(s)).windows(2, pad=(1, 0)),
        np.stack([X[np.maximum(np.arange(COUNT) - 1, 0)], X], 1),
    ),
    "sharded": (sharded, X),
}
#: The arguments and the page cache that force each way, and what `explain()` then says.
WAYS = {
    "keep": ({}, 2**30, "kept in memory"),
    "keep in scratch": ({"buffer_bytes": 3000}, 2**30, "kept in a scratch file"),
    "piles": ({"buffer_bytes": 3000}, 16_000, "piles"),
    "several scans": ({"buffer_bytes": 1500, "scratch_bytes": 11_000}, 16_000, "piles"),
    "hold": ({"buffer_bytes": 3000, "scratch": False}, 2**30, "a span at a time"),
}


def orders(rng):
    yield {"shuffle": True}
    yield {"shuffle": True, "rows": rng.integers(0, COUNT, 300), "num_parts": 2, "part_index": 1}
    yield {"weights": rng.random(COUNT) ** 4}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.once
def test_the_batches_are_numpys_under_every_way_and_from_every_step(
    kind, way, stored, tmp_path, page_cache
):
    rng, (make, expected), (forcing, cached, words) = seeded(kind, way), KINDS[kind], WAYS[way]
    data, labels = make(stored, tmp_path), dense(stored, -X[:, 0, 0], (11,))
    page_cache(cached)
    if kind == "windows" and "piles" in words:  # Those serve orders of single rows.
        words = "a span at a time" if "scratch_bytes" in forcing else "kept in a scratch file"
    ordered = [*orders(rng), *[{"shuffle": True, "buckets": [9, 48]}] * (kind == "ragged")]
    for order, tail in zip(ordered, rng.permutation(TAILS), strict=False):
        tail = "pad" if "buckets" in order else str(tail)
        options = {"batch_size": 31, "last_batch_handle": tail, "seed": 1, **order}
        plain = NDArrayIter(data, **options)
        states, indices = [], []
        for _ in range(2):
            plain.reset()
            for _ in range(len(plain)):
                states.append(through_json(plain.state_dict()))
                indices.append(plain.next().index)
        it = NDArrayIter(data, labels, num_workers=int(rng.integers(3)), **options, **forcing)
        assert words in it.explain().splitlines()[1]
        for step, state in enumerate(states):
            it.load_state_dict(state)
            for rows, batch in zip(indices[step : step + (3 if step else 99)], it.repeat()):  # noqa: B905
                values = to_numpy(batch.data[0])
                same(batch.index, rows)
                same(values, expected[rows][:, : values.shape[1]])
                same(batch.label[0], -X[rows, 0, 0])
                assert not expected[rows][:, values.shape[1] :].any()
        assert it.stats()["scratch_bytes"] <= forcing.get("scratch_bytes", 10**6)
        assert bool(it.stats()["scratch_bytes"]) == ("scratch" in it.explain())


TABLE = np.random.default_rng(0).integers(0, 9, (25_600, 32)).astype(np.float32)
SMALL = {"buffer_bytes": TABLE.nbytes // 32, "seed": 0}


@pytest.fixture
def table(stored):
    return stored(TABLE, chunks=(256, 32), **GZIP)


def drain(batches, values=TABLE):
    for batch in batches:
        same(batch.data[0], values[batch.index])


@pytest.mark.parametrize(("cached", "scans"), [(2**30, 1), (2**20, 3)])
@pytest.mark.parametrize("order", [{}, {"rows": TABLE[:, 0] > 2}, {"weights": TABLE[:, 0]}])
def test_a_file_far_larger_than_the_buffer_is_decoded_once(table, page_cache, cached, scans, order):
    page_cache(cached)
    it = NDArrayIter(table, None, 64, True, **SMALL, **order)
    drain(it.repeat(3))
    stats = it.stats()
    assert (stats.chunks_decoded, stats.bytes_read) == (
        100 * scans,
        table.id.get_storage_size() * scans,
    )
    assert 0 < stats["scratch_bytes"] < 1.1 * TABLE.nbytes and stats["seconds_waiting"] > 0


@pytest.mark.parametrize(("parts", "percent", "scans"), [(4, 40, 1), (1, 60, 2), (1, 30, 4)])
def test_less_scratch_takes_as_few_scans_as_it_allows(table, parts, percent, scans):
    room = TABLE.nbytes * percent // 100
    drain(it := NDArrayIter(table, None, 64, True, num_parts=parts, scratch_bytes=room, **SMALL))
    assert decodes(it) == 100 * scans and it.stats()["scratch_bytes"] <= room
    assert ("once an epoch" if scans == 1 else f"about {scans} times") in it.explain()


@pytest.mark.parametrize("cached", [2**30, 2**16])
def test_a_resume_and_a_look_decode_only_the_chunks_of_their_rows(stored, page_cache, cached):
    page_cache(cached)
    table = stored(TABLE, chunks=(4, 32), **GZIP)
    first, it = (NDArrayIter(t, None, 64, True, transform=dict, **SMALL) for t in (TABLE, table))
    assert it.provide_data and len(it.peek().index) == 64 and decodes(it) <= 2 * 64
    list(itertools.islice(first, 350))
    it = NDArrayIter(table, None, 64, True, **SMALL)
    it.load_state_dict(first.state_dict())
    drain(it)
    assert decodes(it) == len(set(first.idx[350 * 64 :] // 4))


@pytest.mark.parametrize("cached", [2**40, 2**23])
@pytest.mark.parametrize("crop", [np.s_[:, :], np.s_[:, 130:]])
@pytest.mark.once
def test_a_band_far_larger_than_the_buffer_is_decoded_once(stored, page_cache, cached, crop):
    page_cache(cached)
    values = np.arange(24_000, dtype=np.uint16)[:, None] + np.arange(1200, dtype=np.uint16)
    columns = stored(values, chunks=(24_000, 20), compression="lzf")
    with traced_peak() as peak:
        it = NDArrayIter(view(columns)[crop], None, 100, True, buffer_bytes=4 * 10**6)
        drain(it, values[crop])
    assert decodes(it) == 60 - (crop[1].start or 0) // 20 and peak[0] < 1.25 * 4e6 + 32e6


class Boxes(Source):
    """The chunks of one volume, each as a stored row."""

    def __init__(self, volume, side):
        self.volume, self.side, self.grid = volume, side, [n // side for n in volume.spec.shape[1:]]
        spec = DenseSpec((math.prod(self.grid), side, side, side), volume.spec.dtype)
        super().__init__(spec, volume.hints, reads=[volume], groups=RowGroups(1, spec.row_bytes))

    def take(self, rows):
        out = np.empty((len(rows), 1, *self.spec.shape[1:]), self.spec.dtype)
        for own, cell in zip(out, np.stack(np.unravel_index(rows, self.grid), 1), strict=True):
            crop = [range(n * self.side, (n + 1) * self.side) for n in cell.tolist()]
            self.volume.read_crop(np.array([0]), crop, own)
        return Dense(out[:, 0])


class Patches(RowMap):
    """A patch of a box's size lies in the eight boxes from that of its corner on."""

    length = run_count = 8

    def __init__(self, boxes, corners):
        self.boxes, self.corners = boxes, corners

    def stored(self, rows):
        cells = self.corners[rows, None] // self.boxes.side + np.argwhere(np.ones((2, 2, 2)))
        return np.ravel_multi_index(tuple(cells.reshape(-1, 3).T), self.boxes.grid)

    def extent(self, rows):
        return range(self.boxes.spec.shape[0])

    def finish(self, column, rows):
        side = self.boxes.side
        cubes = column.values.reshape(-1, 2, 2, 2, side, side, side).transpose(0, 1, 4, 2, 5, 3, 6)
        pairs = zip(cubes.reshape(-1, *[2 * side] * 3), self.corners[rows] % side, strict=True)
        return Dense(np.stack([cube[tuple(map(slice, at, at + side))] for cube, at in pairs]))


def test_a_source_whose_stored_rows_are_boxes_serves_a_volume_larger_than_the_buffer(stored):
    rng = np.random.default_rng(0)
    volume = rng.integers(0, 4, (1, 96, 96, 96), np.uint8)
    (whole,) = open_inputs([("x", stored(volume, chunks=(1, 16, 16, 16), **GZIP))], "N")
    patches = Patches(boxes := Boxes(whole.source, 16), corners := rng.integers(0, 80, (600, 3)))
    spec = DenseSpec((600, 16, 16, 16), volume.dtype)
    data = SourceView(boxes, spec, boxes.pieces, patches, patches.finish)
    for batch in (it := NDArrayIter(data, None, 2, True, buffer_bytes=volume.nbytes // 4)).repeat(
        2
    ):
        same(
            batch.data[0],
            [volume[0][tuple(map(slice, at, at + 16))] for at in corners[batch.index]],
        )
    assert decodes(it) == 6**3


@needs("xarray")
@pytest.mark.parametrize("buffer_bytes", [2**29, TABLE.nbytes // 8])
@pytest.mark.parametrize("how", ["dask", "lazy", "netcdf4"])
def test_an_array_like_with_chunks_is_read_once_an_epoch(tmp_path, how, buffer_bytes):
    import xarray

    data = xarray.Dataset({"t": (("time", "x"), TABLE)})
    data.to_netcdf(tmp_path / "t.nc", encoding={"t": {"chunksizes": (3200, 16), "zlib": True}})
    if how == "netcdf4":
        opened = pytest.importorskip("netCDF4").Dataset(tmp_path / "t.nc")
    else:
        opened = xarray.open_dataset(tmp_path / "t.nc", chunks={} if how == "dask" else None)
    with opened:
        it = NDArrayIter(opened["t"], None, 64, True, buffer_bytes=buffer_bytes)
        drain(it.repeat(2))
    assert (decodes(it), it.stats()["bytes_read"]) == (2 * 16, 2 * TABLE.nbytes)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_cache_that_the_page_cache_cannot_hold_is_dealt_into_piles(
    stored, tmp_path, page_cache, sparse
):
    cached = view(matrix(stored) if sparse else dense(stored)).cache(tmp_path)
    assert "piles" not in NDArrayIter(cached, None, 9, True, buffer_bytes=3000).explain()
    page_cache(16_000)
    assert "piles" not in NDArrayIter(cached, None, 9, buffer_bytes=3000).explain()
    drain(
        it := NDArrayIter(cached, None, 9, True, buffer_bytes=3000),
        SPARSE.toarray() if sparse else X,
    )
    assert "piles" in it.explain() and it.stats()["scratch_bytes"]


def negated(row, matrix_row, number):
    row *= -1
    return row, matrix_row.toarray()[0], number


@pytest.mark.parametrize("order", ["shuffle", "filter", "sampler", "batch_sampler"])
def test_a_loaders_transformed_samples_come_through_the_store(stored, workers, order, monkeypatch):
    monkeypatch.setattr("ndbatch.samples.loader.BUFFER_BYTES", 20_000)
    inputs = dense(stored, chunks=(8, 6, 8)), matrix(stored)
    dataset = ArrayDataset(*(open_hdf5(each.file.filename, "x") for each in inputs), range(COUNT))
    rows = np.random.default_rng(0).permutation(COUNT)
    options = {
        "sampler": {"batch_size": 9, "sampler": rows},
        "batch_sampler": {"batch_sampler": np.split(rows, [5, 6, 100, 120])},
    }.get(order, {"batch_size": 9, "shuffle": True})
    if order == "filter":
        dataset = dataset.filter(lambda x, matrix_row, number: number % 3)
    with DataLoader(dataset.transform(negated), **options, **workers) as loader:
        counts = []
        for _ in range(2):
            for x, matrix_rows, numbers in loader:
                same(x, -X[numbers])
                same(matrix_rows, SPARSE[numbers].toarray())
            counts.append(decodes(loader))
    chunks = 30 + 2 * inputs[1]["data"].id.get_num_chunks()
    assert chunks <= counts[0] == counts[1] <= 1.3 * chunks


def test_a_loader_counts_what_its_workers_decode(stored, workers):
    table = open_hdf5(dense(stored, chunks=(1, 6, 8)).file.filename, "x")
    with DataLoader(ArrayDataset(table).transform(np.negative), 9, **workers) as loader:
        same(np.concatenate(list(loader)), -X)
    assert decodes(loader) == COUNT


@pytest.mark.parametrize("cached", [2**30, 2**16])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_chunk_is_an_error_at_its_own_batch(stored, page_cache, cached, workers):
    def write(file):
        made = file.create_dataset("x", data=TABLE[:4000], chunks=(4, 32), **GZIP)
        made.id.write_direct_chunk((2000, 0), b"junk")

    page_cache(cached)
    it = NDArrayIter(stored(write), None, 16, True, num_workers=workers, **SMALL)
    good = int(np.argmax(it.idx // 4 == 500)) // 16
    drain(it.next() for _ in range(good))
    for _ in range(2):
        with pytest.raises(OSError, match="damaged"):
            it.next()
    assert good > 5 and it.state_dict()["batches"] == good


@pytest.mark.parametrize("buffer_bytes", [2**29, 3000])
@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("kind", ["writable", "file object", "zarr", "read-only zarr", "in memory"])
def test_a_source_that_changes_is_not_served_stale(stored, tmp_path, kind, windows, buffer_bytes):
    if "zarr" in kind:
        source = sharded(stored, tmp_path)
        writer = pytest.importorskip("zarr").open_array(tmp_path / "z", mode="r+")
        source = source if "read-only" in kind else writer
    elif kind == "in memory":
        zarr = pytest.importorskip("zarr", "3")
        writer = zarr.create_array(store := zarr.storage.MemoryStore(), data=X, chunks=(200, 6, 8))
        source = zarr.open_array(store, mode="r")
    elif kind == "writable":
        source = writer = dense(stored, reopen={"mode": "r+"})
    else:
        with open(dense(stored).file.filename, "rb") as file:
            source = writer = h5py.File(io.BytesIO(file.read()), "r+")["x"]
    data = view(source).windows(2, pad=(1, 0))[:, ::-1] if windows else source
    it = NDArrayIter(data, None, 16, True, buffer_bytes=buffer_bytes)
    for values in (X, X + 1, -X):
        if values is not X:
            writer[...] = values
        for batch in it:
            same(batch.data[0][:, 0] if windows else batch.data[0], values[batch.index])
