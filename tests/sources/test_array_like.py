import threading
import time

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import Lazy, RowByRow, needs, python, same

X = np.arange(3000.0).reshape(1000, 3)


def test_an_array_like_is_asked_for_many_ascending_rows_at_once():
    source = Lazy(X)
    assert len(list(NDArrayIter(source, None, 8, True, rows=np.arange(1500) % 1000))) == 188
    assert len(source.keys) <= 3
    assert all((np.diff(key) > 0).all() for key in source.keys)


@pytest.mark.parametrize("error", [None, FileNotFoundError])
def test_an_object_that_takes_one_row_is_asked_for_one_batch_at_a_time(error):
    class Pairs(Lazy):
        def __getitem__(self, key):
            self.keys.append(key)
            if error and not isinstance(key, int):
                raise error
            return np.array([X[key, 0], X[key, 1]])  # For many rows, this is their transpose.

    source = Pairs(X[:, :2])
    for count, batch in enumerate(NDArrayIter(source, None, 2, True), 1):
        same(batch.data[0], X[batch.index, :2])
        assert len(source.keys) == 2 + 2 * count  # Two at construction.


def test_masked_values_are_not_delivered_as_data():
    with pytest.raises(ValueError, match="data 'data' has masked values"):
        list(NDArrayIter(Lazy(np.ma.masked_equal(X, 700)), batch_size=100))
    with pytest.raises(ValueError, match="output for data 'data' has masked values"):
        list(NDArrayIter(X, transform=lambda a, _: {"data": np.ma.masked_equal(a["data"], 7)}))


def test_an_unknown_object_is_read_on_the_loops_own_thread(stored):
    class Tied(Lazy):
        def __getitem__(self, key):
            assert threading.current_thread() is threading.main_thread()
            return self.array[key]

    for batch in NDArrayIter(Tied(X), stored(X, compression="gzip"), 8, True, buffer_bytes=4000):
        same(batch.data[0], X[batch.index])


def test_python_numbers_that_only_at_first_fit_the_declared_dtype_are_an_error():
    class Lists(Lazy):
        def __getitem__(self, key):
            return self.array[key].tolist()

    source = Lists(X)
    source.dtype = np.dtype("i1")
    assert NDArrayIter(source, rows=[0]).next().data[0].dtype == "i1"
    with pytest.raises(ValueError, match=r"data 'data' gave shape .* but declares"):
        list(NDArrayIter(source, batch_size=100))


@pytest.mark.parametrize("kind", [Lazy, RowByRow])
@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize(
    ("values", "claim", "dtype"),
    [
        (X, {"shape": (1000, 4)}, "f8"),
        (X + 0.5, {"dtype": np.dtype("i2")}, "f8"),
        (X, {"dtype": np.dtype("i2")}, "f8"),
        (X.astype("f4"), {"dtype": np.dtype("f8")}, "f8"),
        (X * 0, {"shape": (1000,), "dtype": np.dtype(("f8", 3))}, "f8"),
        (X.astype(str)[:, 0], {"dtype": str}, "O"),
    ],
)
def test_an_array_like_is_believed_over_what_it_declares(kind, rows, values, claim, dtype):
    source = kind(values[:rows])
    vars(source).update(claim)
    source.shape = (rows, *source.shape[1:])
    it = NDArrayIter(source, batch_size=rows)
    assert it.provide_data[0].dtype == it.peek().data[0].dtype == dtype
    same(it.next().data[0], values[:rows])


def test_h5pys_own_views_give_their_values(stored):
    records = np.rec.fromarrays([X[:, 0], X[:, 1:].sum(1)], names=["a", "b"])
    nested = np.array([(0, row) for row in X - X[0]], [("a", "i1"), ("b", "f8", 3)])
    texts = np.array([b"a", b"bcd"] * 500)
    for wrapped, expected in [
        (stored(X).astype("f4"), X.astype("f4")),
        (stored(records).fields("b"), records["b"]),
        (stored(records).fields(["b"]), records[["b"]]),
        (stored(nested).fields("b"), nested["b"]),
        (stored(texts).asstr(), texts.astype(str)),
    ]:
        batch = NDArrayIter(wrapped, None, 100, True).next()
        same(batch.data[0], expected[batch.index])


@pytest.fixture
def netcdf(tmp_path):
    netcdf4 = pytest.importorskip("netCDF4")
    with netcdf4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 3)
        for name, values in [("late", [101, 100.5, 99]), ("packed", [100.5, 101, 99]), ("gap", 0)]:
            variable = file.createVariable(name, "i2", ("t",), fill_value=-9)
            variable.scale_factor, variable.add_offset = 0.5, 100.0
            variable[: 3 if values else 2] = values
        file.createVariable("text", str, ("t",))[:] = np.array(["a", "bcd", ""], object)
    with netcdf4.Dataset(tmp_path / "a.nc") as file:
        yield file


def test_netcdf_variables_give_what_they_give_netcdf4(netcdf):
    batch = NDArrayIter(netcdf["packed"], netcdf["text"], 3).next()
    assert [array.tolist() for array in batch] == [[100.5, 101, 99], ["a", "bcd", ""]]


@pytest.mark.parametrize(("name", "values"), [("late", [101, 100.5, 99]), ("gap", [0, 0, np.nan])])
def test_a_packed_netcdf_variable_is_floats_whatever_it_starts_with(netcdf, name, values):
    same(NDArrayIter(netcdf[name], None, 3).next().data[0], values)


@pytest.mark.parametrize("chunks", [None, (70, 3)])
def test_an_array_like_whose_rows_are_sparse_stays_sparse(chunks):
    matrix = scipy.sparse.csr_matrix(X % 3)
    for batch in NDArrayIter(Lazy(matrix, chunks=chunks), None, 64, True, buffer_bytes=9000):
        assert scipy.sparse.issparse(batch.data[0])
        same(batch.data[0], X[batch.index] % 3)


class Flaky(Lazy):
    """An array-like whose first read fails."""

    def __getitem__(self, key):
        error, self.error = self.error, None
        if error:
            raise error
        return self.array[key]


@pytest.mark.parametrize(
    ("error", "chunks"),
    [(TimeoutError, (20, 3)), (FileNotFoundError, (20, 3)), (ConnectionError, None)],
)
def test_a_failed_read_at_construction_reaches_the_user(error, chunks):
    with pytest.raises(error):
        NDArrayIter(Flaky(X, error=error, chunks=chunks), shuffle="chunks")


@pytest.mark.parametrize("others", [False, True])
def test_chunks_that_another_failure_hides_are_warned_of(stored, others):
    inputs = [Flaky(X, error=RuntimeError, chunks=(20, 3))] + [stored(X, chunks=(9, 3))] * others
    with pytest.warns(UserWarning, match=r"means shuffle=True for data '.*data' \(indexing, a row"):
        batch = NDArrayIter(inputs, None, 8, "chunks").next()
    same(batch.data[0], X[batch.index])


def test_chunks_that_xarray_hides_are_warned_of(tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    storage = {"x": {"zlib": True, "chunksizes": (20, 3)}}
    xarray.Dataset({"x": (("t", "c"), X)}).to_netcdf(tmp_path / "a.nc", encoding=storage)
    with xarray.open_dataset(tmp_path / "a.nc") as file:
        with pytest.warns(UserWarning, match="means shuffle=True for data 'data'"):
            it = NDArrayIter(file["x"], None, 8, "chunks", seed=0)
        same(it.next().data[0], NDArrayIter(X, None, 8, True, seed=0).next().data[0])


@pytest.mark.parametrize("kind", [Lazy, RowByRow])
def test_no_two_array_likes_are_read_at_once_even_by_two_iterators(kind):
    library = threading.Lock()

    class Unsafe(kind):
        def __getitem__(self, key):
            assert library.acquire(blocking=False)
            try:
                time.sleep(0.0002)
                return super().__getitem__(key)
            finally:
                library.release()

    options = {"num_workers": 3, "buffer_bytes": 3000, "transform": lambda arrays, rng: arrays}
    its = [NDArrayIter(Unsafe(X[:200]), Unsafe(-X[:200]), 8, True, **options) for _ in range(2)]
    for batches in zip(*its, strict=True):
        for batch in batches:
            same(batch.data[0], -batch.label[0])


@needs("netCDF4")
def test_two_netcdf_variables_can_be_read_with_threads(tmp_path):
    code = """
        import sys, netCDF4, numpy as np, ndbatch
        x = np.random.default_rng(0).random((2000, 64), "f4")
        with netCDF4.Dataset(sys.argv[1], "w") as file:
            file.createDimension("t", 2000), file.createDimension("c", 64)
            for name in "xy":
                file.createVariable(name, "f4", ("t", "c"), zlib=True, chunksizes=(20, 64))[:] = x
        with netCDF4.Dataset(sys.argv[1]) as file:
            options = {"num_workers": 2, "buffer_bytes": 2**19}
            it = ndbatch.NDArrayIter(file["x"], file["y"], 32, True, **options)
            print(all((array == x[batch.index]).all() for batch in it.repeat(3) for array in batch))
    """
    assert python(code, tmp_path / "a.nc").split() == ["True"]


def test_an_array_like_may_itself_iterate_over_another():
    class Outer(Lazy):
        def __getitem__(self, rows):
            inner = NDArrayIter(Lazy(X, chunks=(9, 3)), None, len(rows), rows=rows, num_workers=2)
            return inner.next().data[0]

    for batch in NDArrayIter(Outer(X), None, 100, True, num_workers=2):
        same(batch.data[0], X[batch.index])


def test_an_oindex_that_takes_only_rows_gets_only_rows():
    class RowsOnly(Lazy):
        oindex = property(lambda self: self)

        def __getitem__(self, rows):
            return self.array[rows.tolist()]

    x = np.arange(8 * 400_000, dtype=np.float32).reshape(8, -1)
    same(NDArrayIter(RowsOnly(x, chunks=(4, 100_000)), None, 8).next().data[0], x)


@pytest.fixture
def counted_zarr(monkeypatch):
    """Return a maker of zarr arrays, and lists of the chunks that are read and of the slices."""
    zarr, chunks, slices = pytest.importorskip("zarr", "3"), [], []
    index = zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda a, k: slices.append(k) or index(a, k))

    class Store(zarr.storage.MemoryStore):
        async def get(self, key, *args, **kwargs):
            if key.startswith("c/"):
                chunks.append(key)
            return await super().get(key, *args, **kwargs)

    return lambda x, shape: zarr.create_array(Store(), data=x, chunks=shape), chunks, slices


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("layout", ["NC", "TN"])
def test_neighbouring_zarr_chunks_are_read_as_slices(counted_zarr, layout, shuffle):
    make, _, slices = counted_zarr
    axis = layout.index("N")
    array = make(X.T, (2, 30)) if axis else make(X, (30, 2))
    it = NDArrayIter(array, None, 8, shuffle, layout=layout, buffer_bytes=12_000, seed=0)
    for batch in it:
        same(batch.data[0], np.moveaxis(X[batch.index], 0, axis))
    assert slices


def test_zarr_chunks_that_hold_no_chosen_row_are_not_read(counted_zarr):
    make, chunks, _ = counted_zarr
    rows = np.array([5, 12, 31, 38, 990])
    it = NDArrayIter(make(X, (10, 3)), None, 5, rows=rows)
    chunks.clear()
    same(it.next().data[0], X[rows])
    assert sorted(chunks) == ["c/0/0", "c/1/0", "c/3/0", "c/99/0"]
