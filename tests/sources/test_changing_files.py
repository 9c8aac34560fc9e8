"""A file that is cut, moved or removed gives the right values or an OSError, under any way in."""

import os
import pickle
import shutil
import time
from contextlib import ExitStack

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, concat, view
from tests.support import same, to_numpy

X = np.random.default_rng(0).integers(1, 2**20, (400, 64)).astype(np.float32)


def halve(path):
    os.truncate(path, os.path.getsize(path) // 2)


class Own:
    """A dataset of the user's, which reads by itself."""

    def __init__(self, array):
        self.arrays, self.rows = {"x": [array]}, array.shape[0]

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return to_numpy(self.arrays["x"][0][row]).reshape(-1)


def hdf5(path, stack):
    with h5py.File(path, "w") as file:
        file["x"] = X
    return stack.enter_context(h5py.File(path))["x"]


def netcdf(path, stack, version="NETCDF3_CLASSIC"):
    netcdf4 = pytest.importorskip("netCDF4")
    with netcdf4.Dataset(path, "w", format=version) as file:
        file.createDimension("a", 400), file.createDimension("b", 64)
        file.createVariable("x", "f4", ("a", "b"))[:] = X
    return stack.enter_context(netcdf4.Dataset(path))["x"]


def xarray_over_netcdf(path, stack):
    netcdf(path, stack, "NETCDF4").group().sync()
    return stack.enter_context(pytest.importorskip("xarray").open_dataarray(path))


def mapped(path, stack):
    X.tofile(path)
    return np.memmap(path, X.dtype, "r", shape=X.shape)


def mapped_matrix(path, stack):
    matrix = scipy.sparse.csr_matrix(X)
    matrix.data = mapped(path, stack).reshape(-1)
    return matrix


def mapped_arrow(path, stack):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"x": pyarrow.FixedSizeListArray.from_arrays(X.reshape(-1), 64)})
    with pyarrow.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, 150)
    return pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all()["x"]


def zarr_array(path, stack, **options):
    zarr = pytest.importorskip("zarr")
    zarr.open_array(str(path), mode="w", shape=X.shape, chunks=(20, 64), dtype="f4", **options)[
        :
    ] = X
    return zarr.open_array(str(path), mode="r")


def sharded(path, stack):
    zarr = pytest.importorskip("zarr", "3")
    zarr.create_array(path, data=X, chunks=(10, 64), shards=(20, 64))
    return zarr.open_array(path, mode="r")


def xarray_over_zarr(path, stack, chunks=None):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("zarr", "3")
    data = xarray.Dataset({"x": (("a", "b"), X)})
    data.to_zarr(path, zarr_format=2, encoding={"x": {"chunks": (20, 64)}})
    return xarray.open_zarr(path, chunks=chunks)["x"]


def dask_over(make):
    return lambda *at: pytest.importorskip("dask.array").from_array(make(*at), (200, 64))


FILES = {
    "h5py": hdf5,
    "h5py's astype": lambda *at: hdf5(*at).astype("f4"),
    "dask over h5py": dask_over(hdf5),
    "netCDF 3": netcdf,
    "netCDF 4": lambda *at: netcdf(*at, "NETCDF4"),
    "xarray over netCDF": xarray_over_netcdf,
    "memmap": mapped,
    "a view of a memmap": lambda *at: np.asarray(mapped(*at))[::-1][::-1],
    "a frame over a memmap": lambda *at: pd.DataFrame(mapped(*at), copy=False),
    "a matrix over a memmap": mapped_matrix,
    "Arrow's map": mapped_arrow,
}
FOLDERS = {
    "zarr": zarr_array,
    "sharded zarr": sharded,
    "xarray over zarr": xarray_over_zarr,
    "dask over zarr": dask_over(zarr_array),
}
SMALL = {"batch_size": 40, "buffer_bytes": 2**14, "num_workers": 0}
WAYS = {
    "bare": lambda value: NDArrayIter(value, **SMALL),
    "joined": lambda value: NDArrayIter(concat([view(value)[:100], view(value)[100:]]), **SMALL),
    "samples": lambda value: DataLoader(ArrayDataset(view(value)).transform(to_numpy), 40),
    "dataset": lambda value: DataLoader(value, 40, collate_fn=np.stack),
    "the user's own": lambda value: DataLoader(Own(value), 40),
}


DATASETS = {"h5py", "netCDF 3", "netCDF 4", "memmap", "a frame over a memmap", *[*FOLDERS][:2]}
CASES = [
    (kind, way)
    for kind in FILES | FOLDERS
    for way in WAYS
    if (way != "dataset" or kind in DATASETS)
    and (way != "the user's own" or not any(w in kind for w in ("frame", "Arrow", "astype")))
]


def rest_is_right(it, done=40):
    while done < len(X):
        batch = it.next()
        values = to_numpy(batch.data[0] if hasattr(batch, "pad") else batch)
        same(values.reshape(40, 64), X[done : (done := done + 40)])


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(("kind", "way"), CASES)
def test_a_file_that_is_cut_or_a_folder_that_is_removed_is_an_error(tmp_path, kind, way, started):
    with ExitStack() as stack:
        it = WAYS[way]((FILES | FOLDERS)[kind](path := tmp_path / "pressure", stack))
        if started:
            it.next()
        (halve if kind in FILES else shutil.rmtree)(path)
        with pytest.raises(OSError, match=r"Cannot read .*pressure"):
            rest_is_right(it, 40 * started)
            list(it)  # What had been gathered may have been all of the epoch.


@pytest.mark.parametrize("kind", FILES | FOLDERS)
def test_one_that_was_cut_or_removed_before_the_iterator_is_an_error(tmp_path, kind):
    with ExitStack() as stack:
        value = (FILES | FOLDERS)[kind](path := tmp_path / "pressure", stack)
        (halve if kind in FILES else shutil.rmtree)(path)
        with pytest.raises(OSError, match=r"Cannot read .*pressure"):
            list(NDArrayIter(value))


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_held_open_outlives_its_name(tmp_path, kind):
    with ExitStack() as stack:
        it = NDArrayIter(FILES[kind](path := tmp_path / "a", stack), **SMALL)
        path.unlink()
        path.write_bytes(b"another")
        rest_is_right(it, 0)


class Reopening(Own):
    def __init__(self, path):
        self.path, self.rows, self.file = path, len(X), None

    def __getitem__(self, row):
        self.file = self.file or h5py.File(self.path)
        return self.file["x"][row]


def test_a_file_that_a_dataset_opens_when_it_is_first_read_is_watched(tmp_path, workers):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = X
    with DataLoader(Reopening(path), 40, **workers, prefetch=2) as loader:
        for _ in range(4):
            loader.next()
        halve(path)
        with pytest.raises(OSError, match=r"shrunk|truncated"):
            rest_is_right(loader, 160)


def test_a_dataset_may_close_or_drop_its_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = X
    loader = DataLoader(dataset := Reopening(path), 40)
    loader.next()
    dataset.file = None
    h5py.File(path, "r+").close()  # Nothing holds it open for reading.
    rest_is_right(loader)


def test_an_h5py_dataset_takes_a_samplers_slices(stored):
    loader = DataLoader(stored(X), 1, sampler=[slice(3), [5, 7]], collate_fn=lambda rows: rows[0])
    assert [batch.tolist() for batch in loader] == [X[:3].tolist(), X[[5, 7]].tolist()]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["zarr", "sharded zarr"])
def test_a_zarr_array_outlasts_a_change_of_directory(tmp_path, monkeypatch, kind, way):
    monkeypatch.chdir(tmp_path)
    it = WAYS[way](array := FOLDERS[kind]("x", None))
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    relative = hasattr(array, "metadata")  # zarr 2 makes the path absolute by itself.
    if way == "the user's own" and relative:
        with pytest.raises(OSError, match="a path that outlasts a chdir"):
            it.next()
    else:
        rest_is_right(it, 0)


@pytest.mark.parametrize("kind", ["zarr", "sharded zarr"])
def test_a_chunk_that_is_removed_under_a_read_only_array_is_an_error(tmp_path, kind):
    it = NDArrayIter(FOLDERS[kind](tmp_path / "x", None), **SMALL)
    it.next()
    (chunk,) = (p for p in (tmp_path / "x/c/15/0", tmp_path / "x/15.0") if p.exists())
    chunk.unlink()
    os.utime(
        chunk.parent, ns=(time.time_ns(),) * 2
    )  # A file system's clock may lag by a few milliseconds.
    with pytest.raises(OSError, match="lacks the chunk"):
        rest_is_right(it)


@pytest.mark.parametrize("way", WAYS)
def test_no_other_zarr_array_is_read_from_the_new_directory(tmp_path, monkeypatch, way):
    pytest.importorskip("zarr", "3")
    zarr_array(tmp_path / "run/x", None), monkeypatch.chdir(tmp_path)
    pytest.importorskip("zarr").open_array("run/x")[:] = -X
    it = WAYS[way](zarr_array("x", None))
    monkeypatch.chdir("run")
    if way == "the user's own":
        with pytest.raises(OSError, match="a path that outlasts a chdir"):
            it.next()
    else:
        rest_is_right(pickle.loads(pickle.dumps(it)), 0)


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_zarr_array_that_has_lost_all_its_chunks_is_an_error(tmp_path, kind):
    it = NDArrayIter(FOLDERS[kind](tmp_path / "x", None), **SMALL)
    for path in [*(tmp_path / "x").rglob("[0-9]*")]:
        path.is_dir() or path.unlink()
    with pytest.raises(OSError, match="lacks the chunk"):
        rest_is_right(it, 0)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_empty_shard_is_an_error(tmp_path, mode):
    sharded(tmp_path, None), os.truncate(tmp_path / "c/15/0", 0)
    with pytest.raises(OSError, match="an empty file for the chunk 'c/15/0'"):
        view(pytest.importorskip("zarr").open_array(tmp_path, mode=mode)).read()


@pytest.mark.parametrize("version", [2, 3])
def test_a_chunk_of_fill_values_is_not_lost_when_its_array_is_written_to(tmp_path, version):
    zarr, values = pytest.importorskip("zarr", "3"), np.float32([1, 2, 0, 0, 5, 6])
    writer = zarr.create_array(tmp_path, data=values, chunks=(2,), zarr_format=version)
    whole = view(zarr.open_array(tmp_path, mode="r"))
    for edit in (lambda: writer.attrs.update(note="new"), lambda: writer.append(values[:2])):
        time.sleep(0.02), edit()
        same(whole.read(), values)


def test_a_zarr_array_may_grow_and_get_attributes_but_not_be_made_anew(tmp_path):
    it = NDArrayIter(zarr_array(tmp_path / "x", None), **SMALL)
    time.sleep(0.02), zarr_array(tmp_path / "x", None)
    with pytest.raises(OSError, match="has been replaced or has shrunk"):
        it.next()
    it = NDArrayIter(zarr_array(tmp_path / "x", None), **SMALL)
    writer = pytest.importorskip("zarr").open_array(str(tmp_path / "x"))
    writer.append(X[:5])
    writer.attrs["note"] = "longer"
    rest_is_right(it, 0)
    writer.resize((100, 64))
    with pytest.raises(OSError, match="has been replaced or has shrunk"):
        list(it)


@pytest.mark.parametrize("keep", [0, 10, 100, -1])
@pytest.mark.parametrize("kind", ["plain", "filtered", "xarray"])
def test_a_blosc_chunk_that_is_cut_short_is_not_decoded(tmp_path, kind, keep):
    zarr, numcodecs = pytest.importorskip("zarr"), pytest.importorskip("numcodecs")
    options = {"compressor": numcodecs.Blosc(clevel=0)}
    options |= {"zarr_format": 2} if zarr.__version__ >= "3" else {}
    options |= {"filters": [numcodecs.Shuffle(4)]} if kind == "filtered" else {}
    if kind == "xarray":
        value = xarray_over_zarr(tmp_path, None)
    else:
        value = zarr_array(tmp_path / "x", None, **options)
    chunk = tmp_path / "x/15.0"
    chunk.write_bytes(chunk.read_bytes()[:keep])
    it = NDArrayIter({"pressure": value}, **SMALL)
    with pytest.raises(OSError, match=r"Cannot read data 'pressure'.*(header|empty)"):
        rest_is_right(it, 0)


@pytest.mark.parametrize("storage", [{}, {"chunks": (20, 64)}])
def test_a_writable_file_that_was_cut_before_the_iterator_is_an_error(stored, storage):
    dataset = stored(X, None, {"mode": "r+"}, **storage)
    halve(dataset.file.filename)
    with pytest.raises(OSError, match="has shrunk"):
        NDArrayIter(dataset)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_file_that_is_being_written_is_not_taken_for_a_cut_one(tmp_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        for number, storage in enumerate([{}, {"chunks": (20, 64)}] * 2):
            file.create_dataset(str(number), (4000, 64), "f4", **storage)[:2] = X[:2]
            same(NDArrayIter(file[str(number)], None, 2).next().data[0], X[:2])
            if number == 1:
                file.flush()


@pytest.mark.parametrize(
    ("name", "options", "member"),
    [
        ("a%d.h5", {"driver": "family", "memb_size": 2**15}, "a2.h5"),
        ("a", {"driver": "split"}, "a-r.h5"),
    ],
)
def test_each_member_of_a_file_in_several_parts_is_watched(tmp_path, name, options, member):
    with h5py.File(tmp_path / name, "w", **options) as file:
        file["x"] = X
    with h5py.File(tmp_path / name, **options) as file:
        it = NDArrayIter(file["x"], **SMALL)
        halve(tmp_path / member)
        with pytest.raises(OSError, match=f"{member}' has been cut"):
            rest_is_right(it, 0)


def test_a_rewrite_is_seen_through_a_file_object(stored):
    with open(path := stored(X).file.filename, "rb") as stream, h5py.File(stream) as file:
        it = NDArrayIter(file["x"], **SMALL)
        os.utime(path, (0, 0))
        with pytest.raises(OSError, match="has been written to"):
            it.next()
