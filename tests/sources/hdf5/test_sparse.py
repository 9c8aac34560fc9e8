"""AnnData and 10x files: matrices and categoricals."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, open_hdf5
from tests.support import ROOT, same, traced_peak, write_csr

MATRIX = scipy.sparse.random(300, 400, 0.2, "csr", np.float32, 0)
KINDS = pd.Categorical(np.resize(["T", "B", None, "NK"], 300))
REAL = ROOT.parent / "shared/hdf5"
real = pytest.mark.skipif(not REAL.exists(), reason="the real files in ../shared/hdf5 are absent")


def agrees(source, expected):
    for buffer_bytes in (3000, 2**29):
        it = NDArrayIter(source, None, 16, True, "keep", buffer_bytes=buffer_bytes)
        batches = [batch.data[0] for batch in it]
        assert all(batch.has_canonical_format for batch in batches)
        assert batches[0].dtype == expected.dtype
        same(scipy.sparse.vstack(batches), expected.toarray()[it.idx])
    return it.explain()


def written(path, matrix=MATRIX, kinds=KINDS, **options):
    cells = pd.DataFrame({"kind": kinds}, index=pd.Index(map(str, range(len(kinds))), dtype=object))
    anndata.AnnData(matrix, cells).write_h5ad(path, **options)
    return path


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_a_backed_matrix_gives_its_rows(tmp_path, compression, mode):
    backed = anndata.read_h5ad(written(tmp_path / "a.h5ad", compression=compression), backed=mode)
    assert ("fast path" in agrees(backed.X, MATRIX)) == (mode == "r")
    backed.file.close()


def test_a_categorical_group_gives_codes_and_names(tmp_path):
    with h5py.File(written(tmp_path / "a.h5ad")) as file:
        it = NDArrayIter(file["X"], {"kind": file["obs/kind"]}, 300, True)
        batch = it.next()
    assert it.categories == {"kind": ["B", "NK", "T"]} and batch["kind"].dtype == np.int64
    same(batch["kind"], KINDS.codes[batch.index])


def test_files_with_different_categories_share_one_numbering(tmp_path):
    written(tmp_path / "1.h5ad", MATRIX[:3], pd.Categorical(["b", None, "c"]))
    written(tmp_path / "2.h5ad", MATRIX[3:5], pd.Categorical(["c", "a"]), compression="gzip")
    x, y = (open_hdf5(tmp_path / "*.h5ad", key) for key in ("X", "obs/kind"))
    it = NDArrayIter(x, {"y": y}, 5)
    batch = it.next()
    assert (it.categories["y"], batch["y"].tolist()) == (["b", "c", "a"], [0, -1, 1, 1, 2])
    same(batch["data"], MATRIX[:5].toarray())


def test_the_oldest_anndata_encoding_is_read(stored):
    def write(file):
        group = write_csr(file, "x", MATRIX)
        group.attrs.clear()
        group.attrs.update(h5sparse_format=np.bytes_("csr"), h5sparse_shape=MATRIX.shape)

    agrees(stored(write), MATRIX)


@real
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("anndata_v0.7.0.h5ad", "X"),
        ("anndata_v0.7.0.h5ad", "raw/X"),
        ("tenx_v3_matrix.h5", "matrix"),
    ],
)
def test_real_matrices_give_their_rows(name, key):
    with h5py.File(REAL / name) as file:
        group = file[key]
        arrays = tuple(group[part][:] for part in ("data", "indices", "indptr"))
        if "shape" in group:
            expected = scipy.sparse.csc_matrix(arrays, group["shape"][:]).T
        else:
            expected = scipy.sparse.csr_matrix(arrays, group.attrs["shape"])
        assert "fast path" in agrees(group, expected)


@real
def test_a_real_categorical_gives_its_labels():
    with h5py.File(REAL / "anndata_v0.8_krumsiek11.h5ad") as file:
        group = file["obs/cell_type"]
        it = NDArrayIter(file["X"], {"y": group}, 640)
        assert it.categories["y"] == group["categories"].asstr()[:].tolist()
        same(it.next()["y"], group["codes"][:])


STORAGE = [{}, {"chunks": (64,)}, {"chunks": (64,), "compression": "gzip"}]


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(
    ("part", "place", "value", "message"),
    [
        ("indices", 5000, 400, "column 400 of 400"),
        ("indices", 5000, -1, "column -1 of 400"),
        ("indptr", 7, 0, "indptr decreases"),
        ("indptr", 300, 10**6, "indptr does not run"),
    ],
)
def test_pointers_or_indices_out_of_range_are_an_error(
    stored, storage, part, place, value, message
):
    group = stored(
        lambda file: write_csr(file, "x", MATRIX, **storage)[part].__setitem__(place, value)
    )
    with pytest.raises(ValueError, match=f"group '/x' of '{group.file.filename}'.*{message}"):
        list(NDArrayIter(group, batch_size=10))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dtype", [">f4", "f2"])
def test_values_in_a_type_that_scipy_lacks_can_be_had_dense(stored, storage, dtype):
    def write(file):
        group = write_csr(file, "x", MATRIX, **storage)
        del group["data"], group["indices"]
        group.create_dataset("data", data=MATRIX.data.astype(dtype), **storage)
        group.create_dataset("indices", data=MATRIX.indices.astype(">u2"), **storage)

    batch = NDArrayIter(stored(write), batch_size=300, dense=True).next().data[0]
    assert batch.dtype == np.dtype(dtype).newbyteorder("=")
    same(batch, MATRIX.toarray().astype(dtype))


def test_a_matrix_with_nothing_stored_gives_empty_rows(stored):
    empty = scipy.sparse.csr_matrix((20, 3), dtype=np.float32)
    agrees(stored(lambda file: write_csr(file, "x", empty, compression="gzip")), empty)


def test_csc_is_refused_with_the_remedy(tmp_path):
    path = written(tmp_path / "a.h5ad", MATRIX.tocsc())
    backed = anndata.read_h5ad(path, backed="r")
    for attempt in (lambda: NDArrayIter(backed.X), lambda: open_hdf5(path, "X")):
        with pytest.raises(ValueError, match=r"group '/X' of .* is CSC.*tocsr"):
            attempt()
    backed.file.close()


def test_codes_outside_their_categories_are_refused(tmp_path):
    with h5py.File(written(tmp_path / "a.h5ad"), "r+") as file:
        file["obs/kind/codes"][4] = 3
        with pytest.raises(ValueError, match=r"/obs/kind/codes.*from -1 to 2"):
            NDArrayIter(file["obs/kind"])


@pytest.mark.parametrize("storage", [{}, {"chunks": (10_000,), "compression": 1}])
def test_a_matrix_larger_than_the_buffer_is_never_loaded_whole(stored, storage):
    matrix = scipy.sparse.csr_matrix(np.ones((20_000, 300), np.float32))
    group = stored(lambda file: write_csr(file, "x", matrix, **storage))
    with traced_peak() as peak:
        total = sum(
            b.data[0].nnz for b in NDArrayIter(group, None, 50, True, buffer_bytes=8 * 10**6)
        )
    assert total == matrix.nnz and peak[0] < matrix.nnz * 8 / 2


def test_a_tall_matrix_costs_four_bytes_a_row_to_open(stored):
    rows = 3_000_000
    matrix = scipy.sparse.csr_matrix(np.ones((rows, 1), np.float32))
    matrix.indptr = matrix.indptr.astype(np.int64)
    group = stored(lambda file: write_csr(file, "x", matrix, compression=1))
    with traced_peak() as peak:
        assert NDArrayIter(group, buffer_bytes=10**6).num_data == rows
    assert peak[0] < 6 * rows
