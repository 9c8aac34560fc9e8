"""Single cells: genes by name, from files that disagree on them. The oracle is anndata."""

import pickle
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.model_selection import train_test_split

from ndbatch import NDArrayIter, concat, open_hdf5, view
from tests.support import decodes, descriptors, same, settled_descriptors

GENES = np.array([f"g{number}" for number in range(2600)], object)
pytestmark = pytest.mark.filterwarnings("ignore:(Writing zarr|Observation names|Variable names)")


def cells(seed, genes, dtype="f4", kinds="BT", rows=40, density=0.05):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, (rows, len(genes))) * (rng.random((rows, len(genes))) < density)
    obs = pd.DataFrame({"cell_type": pd.Categorical(rng.choice([*kinds], rows))})
    obs.index = [f"{seed}-{row}" for row in range(rows)]
    return anndata.AnnData(
        scipy.sparse.csr_matrix(counts.astype(dtype)), obs, pd.DataFrame(index=genes)
    )


def write_10x(path, data, version=3):
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group.update(
            data=data.X.data, indices=data.X.indices, indptr=data.X.indptr, shape=data.shape[::-1]
        )
        group["features/name" if version == 3 else "gene_names"] = data.var_names.to_numpy("S")
    return open_hdf5(path, "matrix")


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    """Three files with other genes, gene orders, dtypes and cell types."""
    folder, rng, found = tmp_path_factory.mktemp("atlas"), np.random.default_rng(0), []
    for number, (dtype, kinds) in enumerate([("f4", "BT"), ("i4", "TN"), ("u2", "NBM")]):
        genes = rng.permutation(np.append(GENES[:2100], GENES[2100 + 150 * number :][:200]))
        data = cells(number, genes, dtype, kinds)
        data.raw = cells(10 + number, rng.permutation(GENES), dtype)
        data.layers["counts"] = data.X * 2
        data.write_h5ad(folder / f"{number}.h5ad", compression="gzip" if number else None)
        found.append(data)
    return folder / "*.h5ad", found


@pytest.mark.parametrize("key", ["X", "raw/X", "layers/counts"])
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_2000_genes_by_name_are_those_of_anndatas_concat(atlas, key, join):
    pattern, files = atlas
    oracle = anndata.concat(
        [f.raw.to_adata() for f in files] if key == "raw/X" else files, join=join
    )
    genes = np.random.default_rng(1).permutation(oracle.var_names)[:2000]
    expected = (
        oracle[:, genes].layers["counts"] if "counts" in key else oracle[:, genes].X
    ).toarray()
    joined = open_hdf5(pattern, key, join=join)
    assert sorted(joined.columns) == sorted(oracle.var_names) and joined.dtype == np.float64
    chosen = joined[:, genes]
    assert chosen.columns == genes.tolist()
    for batch in NDArrayIter(chosen, joined[genes[0]], 16, True, buffer_bytes=30_000):
        assert scipy.sparse.issparse(batch.data[0])
        same(batch.data[0], expected[batch.index])
        same(batch.label[0], expected[batch.index, 0])


def test_joined_columns_are_in_the_order_of_first_appearance(atlas):
    pattern, files = atlas
    names = [name for data in files for name in data.var_names]
    assert open_hdf5(pattern, "X", join="outer").columns == list(dict.fromkeys(names))
    shared = [name for name in files[0].var_names if names.count(name) == 3]
    assert open_hdf5(pattern, "X", join="inner").columns == shared


def test_a_stratified_split_and_a_validation_file_share_their_codes(atlas, tmp_path):
    pattern, files = atlas
    oracle, x = anndata.concat(files), open_hdf5(pattern, "X", join="inner")
    kind = open_hdf5(pattern, "obs/cell_type")
    train, _ = train_test_split(np.arange(len(x)), stratify=kind.read(), random_state=0)
    it = NDArrayIter(x[train], kind[train], 16, True, dense=True)
    for batch in it:
        rows = oracle[train[batch.index]]
        same(batch.data[0], rows[:, x.columns].X.toarray())
        assert [it.categories["softmax_label"][c] for c in batch.label[0]] == [
            *rows.obs["cell_type"]
        ]
    (other := cells(9, GENES, kinds="MT")).write_h5ad(tmp_path / "other.h5ad")
    codes = open_hdf5(tmp_path / "other.h5ad", "obs/cell_type").encode(kind.categories)
    assert [kind.categories[code] for code in codes.read()] == [*other.obs["cell_type"]]


def test_h5ad_10x_and_zarr_are_joined_by_name(tmp_path):
    zarr, rng = pytest.importorskip("zarr"), np.random.default_rng(0)
    files = [cells(n, rng.permutation(GENES[:60])[:50], "i4", density=0.3) for n in range(5)]
    files[0].write_h5ad(tmp_path / "a.h5ad")
    for number in (3, 4):
        files[number].write_zarr(tmp_path / f"{number}.zarr")
    stores = [
        zarr.open(str(tmp_path / "3.zarr/X"), mode="r"),
        zarr.open(str(tmp_path / "4.zarr"))["X"],
    ]
    inputs = [
        open_hdf5(tmp_path / "a.h5ad", "X"),
        write_10x(tmp_path / "3.h5", files[1]),
        write_10x(tmp_path / "2.h5", files[2], version=2),
        stores[0],
        anndata.io.sparse_dataset(stores[1]),
    ]
    joined = concat(inputs, join="outer")
    expected = anndata.concat(files, join="outer")[:, joined.columns].X.toarray()
    for batch in NDArrayIter(joined, None, 32, True, buffer_bytes=9000):
        same(batch.data[0], expected[batch.index])


def test_a_lazy_anndata_gives_sparse_rows(tmp_path):
    pytest.importorskip("dask")
    (data := cells(0, GENES[:50])).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad") as file:
        lazy = anndata.experimental.read_elem_lazy(file["X"], chunks=(16, 50))
        for batch in NDArrayIter(lazy, None, 16, True):
            assert scipy.sparse.issparse(batch.data[0])
            same(batch.data[0], data.X[batch.index].toarray())


@pytest.mark.parametrize("lazy", [False, True])
def test_columns_in_a_zarr_store_are_labels(tmp_path, lazy):
    zarr, data = pytest.importorskip("zarr"), cells(0, GENES[:5], rows=3)
    data.obs = data.obs.assign(n=pd.array([4, None, 5], "Int64"), name=["p", "q", "r"])
    data.write_zarr(tmp_path / "a.zarr"), data.write_h5ad(tmp_path / "a.h5ad")
    obs = zarr.open(str(tmp_path / "a.zarr"), mode="r")["obs"]
    if lazy:
        pytest.importorskip("dask")
        obs = anndata.experimental.read_lazy(tmp_path / "a.zarr").obs
    kind = view(obs["cell_type"])
    assert [kind.categories[code] for code in kind.read()] == [*data.obs["cell_type"]]
    assert view(obs["n"]).fillna(0).read().tolist() == [4, 0, 5]
    names = concat([obs["name"], open_hdf5(tmp_path / "a.h5ad", "obs/name")])
    assert names.read().tolist() == [*"pqrpqr"]
    assert view(obs["name"]).fillna("?").encode().read().tolist() == [0, 1, 2]
    assert view(obs["name"]).astype(bytes)[0] == b"p"


def test_a_piece_without_names_does_not_hide_that_the_others_disagree(tmp_path):
    pattern, plain = two_files(tmp_path, "ab", "ba"), scipy.sparse.csr_matrix([[7, 8]])
    one, other = (open_hdf5(tmp_path / f"{number}.h5ad", "X") for number in (0, 1))
    with pytest.raises(ValueError, match=r"input 2 .* has none"):
        concat([one, other, plain])
    same(
        concat([open_hdf5(pattern, "X"), plain], join="position").read(), [[1, 2], [12, 11], [7, 8]]
    )


def two_files(folder, first, second, dense=False):
    """Write a cell to each, whose value for a gene is its place plus 1, or plus 11."""
    for number, genes in enumerate((first, second)):
        x = np.arange(len(genes), dtype="f4")[None] + 1 + 10 * number
        data = anndata.AnnData(
            x if dense else scipy.sparse.csr_matrix(x), var=pd.DataFrame(index=[*genes])
        )
        data.write_h5ad(folder / f"{number}.h5ad")
    return folder / "*.h5ad"


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "join", "columns", "expected"),
    [
        ("ab", "ba", None, "ab", [[1, 2], [12, 11]]),
        ("aab", "aab", None, "aab", [[1, 2, 3], [11, 12, 13]]),
        ("aab", "baa", None, "aab", [[1, 2, 3], [12, 13, 11]]),
        ("aba", "ca", "inner", "a", [[1], [12]]),
        ("ab", "ba", "position", "ab", [[1, 2], [11, 12]]),
        ("ab", "aca", "outer", "abca", [[1, 2, 0, 0], [11, 0, 12, 13]]),
    ],
)
def test_columns_are_matched_by_name_and_occurrence(
    tmp_path, first, second, join, columns, expected, dense
):
    pattern = two_files(tmp_path, first, second, dense)
    if dense and join == "outer":
        with pytest.raises(ValueError, match=r"for sparse matrices only.*join='inner'"):
            open_hdf5(pattern, "X", join=join)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        joined = open_hdf5(pattern, "X", join=join)
    assert joined.columns == [*columns]
    same(NDArrayIter(joined, None, 2).next().data[0], expected)
    same(joined[:, ::-1].read(), np.array(expected)[:, ::-1])


def test_some_cells_of_a_lazy_anndata_give_their_sparse_rows(tmp_path):
    pytest.importorskip("dask"), pytest.importorskip("xarray")
    counts = scipy.sparse.csr_matrix(np.arange(45.0).reshape(9, 5) % 4)
    anndata.AnnData(counts).write_zarr(tmp_path / "a.zarr")
    chosen = anndata.experimental.read_lazy(tmp_path / "a.zarr")[[1, 2, 7]]
    same(NDArrayIter(chosen.X, None, 3).next().data[0], counts[[1, 2, 7]].toarray())


@pytest.mark.parametrize(
    ("second", "join", "message"),
    [
        ("ca", None, "different columns.*join='inner'"),
        ("abc", None, "different columns.*join='inner'"),
        ("cd", "inner", "leaves none.*join='position'"),
        ("abc", "position", "Their rows need one shape"),
        ("ab", "left", "join='left' is unknown"),
    ],
)
def test_other_genes_are_refused_with_the_remedy(tmp_path, second, join, message):
    with pytest.raises(ValueError, match=message):
        open_hdf5(two_files(tmp_path, "ab", second), "X", join=join)


@pytest.fixture
def annotated(tmp_path):
    """Two files, of which the first has gaps. For those, anndata makes `donor` a categorical."""
    for number, gap in enumerate((None, 0)):
        obs = {
            "count": pd.array([4, gap, 2**60 + 1], "Int64"),
            "flag": pd.array([True, None if gap is None else False, False], "boolean"),
            "donor": pd.array(["p", None if gap is None else "é", "q"], "string"),
        }
        var = pd.DataFrame(index=pd.array(["g", "h"], "string"))
        data = anndata.AnnData(np.ones((3, 2), "f4"), pd.DataFrame(obs, index=[*"abc"]), var)
        with anndata.settings.override(allow_write_nullable_strings=True):
            data.write_h5ad(tmp_path / f"{number}.h5ad")
    return lambda files, key: open_hdf5(tmp_path / f"{files}.h5ad", key)


@pytest.mark.parametrize(
    ("key", "whole", "value"),
    [
        ("count", [4, 0, 2**60 + 1], -1),
        ("flag", [True, False, False], True),
        ("donor", [*"péq"], "?"),
    ],
)
def test_a_nullable_column_needs_fillna_only_for_its_gaps(annotated, key, whole, value):
    assert NDArrayIter(annotated(1, f"obs/{key}"), None, 3).next().data[0].tolist() == whole
    both = annotated("*", f"obs/{key}")
    for attempt in (
        both.read,
        lambda: NDArrayIter(both),
        lambda: both[1],
        lambda: NDArrayIter(concat([both[1:]])),
    ):
        with pytest.raises(ValueError, match=r"has missing values.*\.fillna\(value\)"):
            attempt()
    filled = [whole[0], value, whole[2], *whole]
    assert both.fillna(value).read().tolist() == filled
    assert (
        concat([both[:2], both[:1:-1]])[[0, 1, 5, 4, 3, 2]].fillna(value).read().tolist() == filled
    )
    assert both[2:].read().tolist() == filled[2:] and both[0] == whole[0]
    names = sorted(set(whole))
    assert both.encode().read().tolist() == [
        -1 if n == 1 else names.index(v) for n, v in enumerate(filled)
    ]


def test_gaps_become_nan_in_floats_and_a_group_is_an_input(annotated, tmp_path):
    same(annotated(0, "obs/count").astype("f8").read(), [4, np.nan, 2**60])
    assert annotated(0, "X").columns == ["g", "h"]
    with h5py.File(tmp_path / "0.h5ad") as file:
        with pytest.raises(ValueError, match=r"ndbatch.view\(it\).fillna"):
            NDArrayIter(file["obs/count"])
        assert view(file["obs/count"]).fillna(0)[1] == 0


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.once
def test_only_the_chosen_genes_are_buffered(tmp_path, shuffle):
    data = cells(0, GENES, rows=3000, density=0.2)
    data.write_h5ad(path := tmp_path / "a.h5ad", compression="gzip", compression_opts=1)
    with h5py.File(path) as file:
        chunks = sum(file["X"][name].id.get_num_chunks() for name in ("data", "indices"))
    chosen = open_hdf5(path, "X")[:, GENES[::20]]
    it = NDArrayIter(chosen, None, 100, shuffle, buffer_bytes=data.X.nnz * 8 // 10)
    expected = data.X[:, ::20]
    for batch in it.repeat(3):
        same(batch.data[0], expected[batch.index].toarray())
    assert chunks <= decodes(it) <= 1.3 * chunks


def test_a_view_of_files_holds_none_open_and_pickles_small(atlas):
    before, chosen = settled_descriptors(), open_hdf5(atlas[0], "X", join="outer")[:, 5:900]
    row = chosen[70]
    assert descriptors() == before and len(pickle.dumps(chosen)) < 3000
    with NDArrayIter(chosen, open_hdf5(atlas[0], "obs/cell_type"), 8, True) as it:
        it.next()
        with pickle.loads(stored := pickle.dumps(it)) as twin:
            assert len(stored) < 10_000
            same(twin.next().data[0], it.next().data[0].toarray())
    same(pickle.loads(pickle.dumps(chosen))[70], row.toarray())
    assert descriptors() == before
