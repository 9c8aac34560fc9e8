"""The workloads, each with its peers written as those peers' experts would write them."""

from functools import partial

from benchmarks import data
from benchmarks.workloads import hdf5, memory, plans

_GZIP = {"compression": "gzip"}
_TABLE = {"chunks": (256, 32), **_GZIP}

#: Each takes a `Setting`, and returns a `Race`.
WORKLOADS = {
    "table-32": partial(memory.dense, "table, batch 32", data.table, 32),
    "table-256": partial(memory.dense, "table", data.table, 256),
    "images": partial(memory.dense, "images", data.images, 128),
    "table-torch": partial(memory.dense, "table, torch", data.table, 256, backend="torch"),
    "images-torch": partial(memory.dense, "images, torch", data.images, 128, backend="torch"),
    "table-jax": partial(memory.dense, "table, JAX", data.table, 256, backend="jax"),
    "images-jax": partial(memory.dense, "images, JAX", data.images, 128, backend="jax"),
    "csr": memory.csr,
    "ragged": memory.ragged,
    "array-dataset": memory.array_dataset,
    "jpeg": partial(memory.jpeg, "JPEG, processes", False),
    "jpeg-threads": partial(memory.jpeg, "JPEG, threads", True),
    "hdf5-contiguous": partial(hdf5.dense, "HDF5 table", data.table, {}, 256, 50),
    "hdf5-gzip": partial(hdf5.dense, "gzip table", data.table, _TABLE, 256, 40),
    "hdf5-chunks": partial(
        hdf5.dense,
        'gzip table, `"chunks"`',
        data.table,
        {**_TABLE, "shuffle": True},
        128,
        1.2,
        reference=hdf5.scan,
    ),
    "hdf5-images": partial(
        hdf5.dense,
        "gzip images, a row a chunk",
        data.images,
        {"chunks": (1, 3, 64, 64), **_GZIP},
        128,
        2,
        reference=hdf5.row_by_row,
    ),
    "hdf5-images-auto": partial(
        hdf5.dense, "gzip images, `chunks=True`", data.images, {"chunks": True, **_GZIP}, 128, 10
    ),
    "h5ad": partial(hdf5.h5ad, ".h5ad", None, 20),
    "h5ad-gzip": partial(hdf5.h5ad, "gzip .h5ad", "gzip", 10),
    "resume": plans.resume,
    "parts-8": partial(plans.parts, 8),
    "parts-1024": partial(plans.parts, 1024),
}
