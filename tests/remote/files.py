"""Every way in which an array is stored in a file that can be opened by name."""

import warnings

import h5py
import numpy as np
import pytest
import scipy.sparse

from tests.support import write_csr


def chunks_of(x, rows=64):
    return (min(rows, len(x)), *x.shape[1:])


def hdf5(file=None, chunked=False, **storage):
    def write(path, x):
        with h5py.File(path, "w", **file or {}) as opened:
            opened.create_dataset("x", data=x, chunks=chunks_of(x) if chunked else None, **storage)
            opened["other"] = np.arange(3)
        return "x"

    return write


def h5ad(path, x):
    with h5py.File(path, "w") as file:
        matrix = scipy.sparse.csr_matrix(x)
        write_csr(file, "X", matrix, chunks=(500,), maxshape=(None,), compression=1)
    return "X"


def npy(order):
    def write(path, x):
        with open(path, "wb") as file:
            np.save(file, np.asarray(x, order=order))

    return write


def npz(save, order="C"):
    def write(path, x):
        with open(path, "wb") as file:
            save(file, other=np.arange(3), x=np.asarray(x, order=order))
        return "x"

    return write


def zarr_array(version, sharded=False):
    def write(path, x):
        zarr = pytest.importorskip("zarr", minversion=str(version))
        if zarr.__version__.startswith("2."):
            zarr.save_array(str(path), x, chunks=chunks_of(x))
            return
        shards = (4 * chunks_of(x)[0], *x.shape[1:]) if sharded else None
        zarr.create_array(
            str(path), data=x, chunks=chunks_of(x), shards=shards, zarr_format=version
        )

    return write


def anndata_zarr(path, x):
    anndata = pytest.importorskip("anndata")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        anndata.AnnData(scipy.sparse.csr_matrix(x)).write_zarr(path)
    return "X"


#: Each writes an array, and returns its key. None depends on the file's name.
WRITERS = {
    "contiguous": hdf5(),
    "gzip": hdf5(chunked=True, compression=1, shuffle=True),
    "unfiltered": hdf5(chunked=True),
    "latest": hdf5({"libver": "latest"}, True, compression=1, fletcher32=True),
    "user-block": hdf5({"userblock_size": 2**15}, True, compression=1),
    "lzf": hdf5(chunked=True, compression="lzf"),
    "szip": hdf5(chunked=True, compression="szip", compression_opts=("nn", 2)),
    "h5ad": h5ad,
    "npy": npy("C"),
    "npy-fortran": npy("F"),
    "npz": npz(np.savez),
    "npz-compressed": npz(np.savez_compressed),
    "npz-compressed-fortran": npz(np.savez_compressed, "F"),
    "zarr2": zarr_array(2),
    "zarr3": zarr_array(3),
    "sharded": zarr_array(3, sharded=True),
    "anndata-zarr": anndata_zarr,
}
SPARSE = ["h5ad", "anndata-zarr"]
DENSE = [kind for kind in WRITERS if kind not in SPARSE]
#: One for each way of fetching.
MAIN = ["contiguous", "gzip", "szip", "h5ad", "npy", "npz-compressed", "zarr2", "sharded"]


def table(rows=1500, width=24, seed=0):
    """Return rows that differ from each other, and hardly compress."""
    x = np.random.default_rng(seed).random((rows, width), np.float32)
    x[:, 0] = np.arange(rows) + 1
    return x


def stored_bytes(path):
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())
