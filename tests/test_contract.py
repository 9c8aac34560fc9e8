"""Every source, tail and backend against plain numpy indexing. A new source adds one maker."""

import itertools
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, Ragged, concat, open_array, open_hdf5, view
from tests.remote.files import WRITERS
from tests.support import (
    TAILS,
    Lazy,
    RowByRow,
    expected_batches,
    needs,
    same,
    seeded,
    through_json,
    to_numpy,
    with_jax,
    write_csr,
)


def memmap(x, stored, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, x)
    return np.load(path, mmap_mode="r")


def unaligned(x, *_):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def messy_csr(x, *_):
    """Each value as two halves, in descending column order."""
    clean = scipy.sparse.csr_matrix(x[:, ::-1])
    halves = np.stack([clean.data - clean.data // 2, clean.data // 2], 1).ravel()
    indices = x.shape[1] - 1 - clean.indices.repeat(2)
    return scipy.sparse.csr_matrix((halves, indices, clean.indptr * 2), x.shape)


def frame(x, *_):
    return pytest.importorskip("pandas").DataFrame(x, index=np.arange(len(x))[::-1])


def series(x, *_):
    return pytest.importorskip("pandas").Series(x, index=np.arange(len(x))[::-1])


def hdf5(**storage):
    def make(x, stored, _):
        chunks = tuple(map(min, x.shape, (7, 2, 3))) if "compression" in storage else None
        return stored(x, chunks=chunks, **storage)

    return make


def h5ad(**storage):
    return lambda x, stored, _: stored(lambda file: write_csr(file, "x", messy_csr(x), **storage))


def joined(write):
    def make(x, _, folder):
        folder = Path(tempfile.mkdtemp(dir=folder))
        for place, part in enumerate(np.array_split(x, 3)):
            with h5py.File(folder / f"{place}.h5", "w") as file:
                write(file, part, {"compression": "gzip"} if place % 2 and len(part) else {})
        return open_hdf5(folder / "*.h5", "x")

    return make


def by_name(kind, remote=False):
    def make(x, stored, folder):
        key = WRITERS[kind](path := Path(tempfile.mkdtemp(dir=folder), "data"), x)
        return open_array(stored.url_of(path) if remote else path, key)

    return make


def gzip(x, stored):
    return hdf5(compression="gzip")(x, stored, None)


def view_of_rows(x, stored, _):
    return view(gzip(x.repeat(3, 0), stored))[3 * np.arange(len(x)) + np.arange(len(x)) % 3]


def view_of_crop(x, stored, _):
    """The rows stored last, with each place of axis 1 twice."""
    stored_as = np.moveaxis(x.repeat(2, 1), 0, -1)
    return view(gzip(stored_as, stored), axis=-1)[:, np.arange(1, 2 * x.shape[1], 2)]


def view_of_windows(x, stored, _):
    """Each row made of several stored ones, which lie in memory and in a file."""
    head, rest = np.array_split(x.reshape(-1, *x.shape[2:]), 2)
    steps = concat([head, gzip(rest, stored) if len(rest) else rest])
    return steps.windows(x.shape[1], stride=x.shape[1], episodes=[len(steps)])


def view_of_trajectories(x, stored, _):
    twice = gzip(np.concatenate([x, x], 1), stored)
    return view(twice).windows(x.shape[1], stride=x.shape[1], episodes="rows")[1::2]


def view_of_fields(x, stored, _):
    names = [f"f{place}" for place in range(x.shape[1])]
    records = np.rec.fromarrays([np.ones(len(x)), *x.T], names=["other", *names])
    return view(gzip(records, stored))[names]


def view_of_genes(x, stored, folder):
    """Every other column of two matrices, backwards."""
    halves = np.array_split(x[:, ::-1].repeat(2, 1), 2)
    write = h5ad(chunks=(3,), maxshape=(None,), compression="gzip")
    return concat([write(halves[0], stored, folder), messy_csr(halves[1])])[:, ::-2]


def cached(make):
    return lambda x, stored, folder: view(make(x, stored, folder)).cache(folder)


def table(library, build):
    def make(x, *_):
        columns = {f"c{place}": column for place, column in enumerate(x.T)}
        return getattr(pytest.importorskip(library), build)(columns)

    return make


def arrow_chunks(x, *_):
    return pytest.importorskip("pyarrow").chunked_array(np.array_split(x, 3))


ANY = (1, 2, 3)
SOURCES = {
    "numpy": (ANY, lambda x, *_: x),
    "fortran": (ANY, lambda x, *_: np.asfortranarray(x)),
    "strided": (ANY, lambda x, *_: x[::-1].repeat(2, 0)[::-2]),
    "big-endian": (ANY, lambda x, *_: x.astype(x.dtype.newbyteorder(">"))),
    "unaligned": (ANY, unaligned),
    "memmap": (ANY, memmap),
    "list": ((1,), lambda x, *_: list(x)),
    "csr_matrix": ((2,), lambda x, *_: scipy.sparse.csr_matrix(x)),
    "csr_array": ((2,), lambda x, *_: scipy.sparse.csr_array(x)),
    "coo": ((2,), lambda x, *_: scipy.sparse.coo_array(x)),
    "csc": ((2,), lambda x, *_: scipy.sparse.csc_matrix(x)),
    "messy-csr": ((2,), messy_csr),
    "hdf5-contiguous": (ANY, hdf5()),
    "hdf5-gzip": (ANY, hdf5(compression="gzip")),
    "hdf5-shuffle-gzip": (ANY, hdf5(compression="gzip", shuffle=True)),
    "hdf5-lzf": (ANY, hdf5(compression="lzf")),
    "hdf5-writable": (ANY, hdf5(reopen={"mode": "r+"})),
    "hdf5-unfiltered-chunks": (ANY, hdf5(compression=None)),
    "hdf5-fletcher32": (ANY, hdf5(compression="gzip", fletcher32=True)),
    "hdf5-core-driver": (ANY, hdf5(compression="gzip", reopen={"driver": "core"})),
    "h5ad": ((2,), h5ad()),
    "h5ad-chunks": ((2,), h5ad(chunks=(5,), maxshape=(None,))),
    "h5ad-gzip": ((2,), h5ad(chunks=(3,), maxshape=(None,), compression="gzip", shuffle=True)),
    "files": ((1, 2), joined(lambda file, x, how: file.create_dataset("x", data=x, **how))),
    "h5ad-files": (
        (2,),
        joined(lambda f, x, how: write_csr(f, "x", scipy.sparse.csr_matrix(x), **how)),
    ),
    "npy": (ANY, by_name("npy")),
    "npz-compressed-fortran": (ANY, by_name("npz-compressed-fortran")),
    "url-npy-fortran": (ANY, by_name("npy-fortran", remote=True)),
    "url-gzip": (ANY, by_name("gzip", remote=True)),
    "h5ad-url": ((2,), by_name("h5ad", remote=True)),
    "dok": ((2,), lambda x, *_: scipy.sparse.dok_matrix(x)),
    "frame": ((2,), frame),
    "series": ((1,), series),
    "polars": ((2,), table("polars", "DataFrame")),
    "arrow": ((2,), table("pyarrow", "table")),
    "arrow-chunks": ((1,), arrow_chunks),
    "torch": (ANY, lambda x, *_: pytest.importorskip("torch").tensor(x)),
    "torch-sparse": ((2,), lambda x, *_: pytest.importorskip("torch").tensor(x).to_sparse()),
    "jax": (ANY, lambda x, *_: pytest.importorskip("jax.numpy").asarray(x)),
    "zarr": (ANY, lambda x, *_: pytest.importorskip("zarr").array(x, chunks=(16, *x.shape[1:]))),
    "array-like": (ANY, lambda x, *_: Lazy(x)),
    "row-by-row": (ANY, lambda x, *_: RowByRow(x)),
    "view-of-rows": ((1, 2), view_of_rows),
    "view-of-crop": ((2, 3), view_of_crop),
    "view-of-windows": ((2, 3), view_of_windows),
    "view-of-trajectories": ((2, 3), view_of_trajectories),
    "view-of-fields": ((2,), view_of_fields),
    "view-of-genes": ((2,), view_of_genes),
    "view-of-a-cache": ((1, 2), cached(hdf5(compression="gzip"))),
    "view-of-a-sparse-cache": ((2,), cached(h5ad())),
}
SPARSE = {"csr_matrix", "csr_array", "coo", "csc", "messy-csr", "torch-sparse", "dok"}
SPARSE |= {kind for kind in SOURCES if kind.startswith("h5ad")}
SPARSE |= {"view-of-genes", "view-of-a-sparse-cache"}
# A backend gets the same arrays from every source, so a few stand for all.
TYPICAL = {"numpy", "big-endian", "fortran", "messy-csr", "hdf5-gzip", "h5ad-gzip", "view-of-genes"}
TYPICAL |= {"view-of-windows", "jax", "torch", "torch-sparse"}
WRITABLE = ("numpy", "torch")


def cases(keep=lambda ranks: True, backends=("numpy", "torch", "jax"), with_all=("numpy",)):
    """Return the parameters for each kind of source under each backend."""
    found = []
    for kind, backend in itertools.product(SOURCES, backends):
        if keep(SOURCES[kind][0]) and (backend in with_all or kind in TYPICAL):
            marks = [needs(backend), *with_jax().marks * ("jax" in (kind, backend))]
            found.append(pytest.param(kind, backend, marks=marks))
    return found


def draw(rng, ranks, tail):
    """Return a random array, and options under which it gives at least one batch."""
    count = int(rng.integers(1, 40))
    shape = (count, *rng.integers(1, 5, rng.choice(ranks) - 1))
    x = rng.integers(0, 100, shape) * (rng.random(shape) < 0.6)
    x = x.astype(rng.choice(["float32", "int32", "uint8", "int16"]))
    rows = [None, rng.integers(0, count, rng.integers(1, 50)), slice(None, None, -2)][
        rng.integers(3)
    ]
    chosen = np.arange(count)[slice(None) if rows is None else rows]
    most = len(chosen) if tail in ("discard", "roll_over") else len(chosen) + 5
    options = {
        "batch_size": int(rng.integers(1, min(most, 12) + 1)),
        "shuffle": bool(rng.integers(2)),
        "seed": int(rng.integers(100)),
        "rows": rows,
        "last_batch_handle": tail,
        "num_workers": [None, 0, 3][rng.integers(3)],
        "buffer_bytes": [0, 2000, 2**29][rng.integers(3)],
    }
    return x, chosen, options


def orders(chosen, options, epochs):
    """Each epoch's order, which may depend on nothing but the row count and the seed."""
    blind = NDArrayIter(
        np.zeros(len(chosen)), shuffle=options["shuffle"], seed=options["seed"], batch_size=1
    )
    for epoch in range(epochs):
        blind.set_epoch(epoch)
        assert sorted(blind.idx) == list(range(len(chosen)))
        yield chosen[blind.idx].tolist()


def check(it, x, y, chosen, options, axis=0):
    size, tail = options["batch_size"], options["last_batch_handle"]
    for epoch, expected in enumerate(expected_batches(orders(chosen, options, 3), size, tail)):
        assert len(it) == len(expected)
        batches = list(it)  # All kept, so that a batch overwritten by a later one would show.
        assert (it.epoch, len(batches)) == (epoch, len(expected))
        assert it.idx.tolist() == [r for rows, pad in expected for r in rows[: len(rows) - pad]]
        for batch, (rows, pad) in zip(batches, expected, strict=True):
            same(batch.data[0], x.take(rows, axis))
            same(batch.index, rows)
            same(batch.mask, np.arange(len(rows)) < len(rows) - pad)
            assert batch.pad == pad and type(batch.pad) is int
            assert to_numpy(batch.data[0]).dtype.name == x.dtype.name
            assert len(batch.label) == (y is not None)
            if y is not None:
                same(batch.label[0], y[rows])
        assert batches[0].provide_data == it.provide_data
        assert batches[0].provide_data[0].dtype == it.provide_data[0].dtype


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("kind", "backend"), cases())
def test_batches_are_the_source_indexed_by_the_plan(kind, tail, backend, stored, tmp_path):
    rng, (ranks, make) = seeded(kind, tail, backend), SOURCES[kind]
    for _ in range(2 if backend == "jax" or kind == "zarr" else 6):
        x, chosen, options = draw(rng, ranks, tail)
        y = np.arange(len(x), dtype=np.int32) * 3 if rng.integers(2) else None
        dense = bool(rng.integers(2))
        it = NDArrayIter(make(x, stored, tmp_path), y, backend=backend, dense=dense, **options)
        first = it.peek().data[0]
        is_sparse = scipy.sparse.issparse(first) or hasattr(first, "nse")
        is_sparse |= "sparse" in str(getattr(first, "layout", ""))
        assert is_sparse == (kind in SPARSE and not dense)
        check(it, x, y, chosen, options)


@pytest.mark.parametrize(("kind", "backend"), cases(lambda ranks: ranks == ANY))
def test_layout_moves_the_batch_axis_of_every_source(kind, backend, stored, tmp_path):
    rng = seeded(kind, backend)
    for tail in TAILS:
        x, chosen, options = draw(rng, (2, 3), tail)
        y, axis = np.arange(len(x), dtype=np.int32), int(rng.integers(1, x.ndim))
        x = np.ascontiguousarray(np.moveaxis(x, 0, axis))
        source = SOURCES[kind][1](x, stored, tmp_path)
        it = NDArrayIter(source, y, layout="CTN"[2 - axis :], backend=backend, **options)
        assert it.provide_data[0].get_batch_axis(it.provide_data[0].layout) == axis
        assert it.provide_label[0].get_batch_axis(it.provide_label[0].layout) == 0
        check(it, x, y, chosen, options, axis)


@pytest.mark.parametrize("buffer_bytes", [0, 5000, 2**29])
def test_sources_mix_freely_in_one_iterator(buffer_bytes, stored, tmp_path):
    x = np.arange(300 * 4, dtype=np.float32).reshape(300, 4)
    kinds = ["numpy", "memmap", "csr_array", "hdf5-contiguous", "hdf5-gzip", "hdf5-lzf", "zarr"]
    inputs = {kind: SOURCES[kind][1](x, stored, tmp_path) for kind in kinds}
    it = NDArrayIter(inputs, np.arange(300), 32, True, buffer_bytes=buffer_bytes)
    for batch in it.repeat(2):
        for kind in kinds:
            same(batch[kind], x[batch["softmax_label"]])


@pytest.mark.parametrize(("kind", "backend"), cases(lambda ranks: 2 in ranks, WRITABLE, WRITABLE))
@pytest.mark.parametrize("shuffle", [False, True])
def test_writing_to_a_batch_changes_nothing_else(kind, backend, shuffle, stored, tmp_path):
    x = np.arange(1, 41, dtype=np.float32).reshape(10, 4)
    source = SOURCES[kind][1](x.copy(), stored, tmp_path)
    it = NDArrayIter(source, batch_size=3, shuffle=shuffle, backend=backend)
    seen = []
    for _ in range(2):
        it.reset()
        it.peek().index[:] = -1
        for batch in it:
            array = batch.data[0]
            same(array, x[to_numpy(batch.index)])
            seen += to_numpy(batch.index)[to_numpy(batch.mask)].tolist()
            if kind in SPARSE:
                array = array.data if backend == "numpy" else array.values()
            array[:], batch.index[:], batch.mask[:] = -1, -1, False
    assert sorted(seen) == sorted(2 * list(range(10)))


def noisy(arrays, rng):
    return {**arrays, "softmax_label": arrays["softmax_label"] + rng.random()}


def account(batch):
    arrays = (*batch, batch.index, batch.mask, *batch.lengths.values())
    return [to_numpy(array).tolist() for array in arrays], batch.pad, batch.bucket_key


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", [with_jax(kind) if kind == "jax" else kind for kind in SOURCES])
@pytest.mark.once
def test_a_state_from_any_step_gives_the_unbroken_runs_batches(kind, tail, stored, tmp_path):
    rng, (ranks, make) = seeded(kind, tail), SOURCES[kind]
    for ordering in ("plain", "weights", "chunks", "buckets")[: 3 if tail == "roll_over" else 4]:
        x, chosen, options = draw(rng, ranks, tail)
        data = {"x": make(x, stored, tmp_path)}
        options["batch_size"] = max(options["batch_size"], len(chosen) // 4)
        options["transform"] = noisy if rng.integers(2) else None
        if 2 <= options["batch_size"] <= len(chosen) // 2:
            options |= {"num_parts": 2, "part_index": int(rng.integers(2))}
        if ordering == "weights":
            options["weights"] = rng.random(len(chosen))
        elif ordering == "chunks":
            options["shuffle"] = "chunks"
        elif ordering == "buckets":
            data["r"] = Ragged([range(row % 7) for row in range(len(x))])
            options["buckets"] = [2, 4, 6]
        unbroken = NDArrayIter(data, np.arange(len(x)), **options)
        states, batches = [unbroken.state_dict()], []
        for batch in unbroken.repeat(3):
            states.append(through_json(unbroken.state_dict()))
            batches.append(account(batch))
        options |= {"seed": 1000, "num_workers": [0, 2][rng.integers(2)]}
        resumed = NDArrayIter(data, np.arange(len(x)), **options)
        for step, state in enumerate(states[:-1]):
            resumed.load_state_dict(state)
            assert resumed.state_dict() == state
            rest = itertools.islice(resumed.repeat(), min(len(batches) - step, 6))
            assert list(map(account, rest)) == batches[step : step + 6]
