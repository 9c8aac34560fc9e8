"""The workloads, each with its peers written as those peers' experts would write them."""

from functools import partial

from benchmarks import data
from benchmarks.workloads import files, memory, plans, samples, views

_TABLE = partial(memory.dense, data.table)
_IMAGES = partial(memory.dense, data.images)

#: By the heading that they stand under. Each takes a `Setting`, and returns a `Race`.
GROUPS = {
    "In memory": {
        "table-32": partial(_TABLE, "table, batches of 32", 32, block_aim=0.9),
        "table": partial(_TABLE, "table", 256),
        "table-torch": partial(_TABLE, "table, to torch", 256, backend="torch"),
        "table-jax": partial(_TABLE, "table, to JAX", 256, backend="jax"),
        "transform-32": partial(memory.transformed, "table, `transform`, batches of 32", 32, 0.4),
        "transform": partial(memory.transformed, "table, `transform`", 256, 0.75),
        "windows": views.table_windows,
        "small": memory.small,
        "images": partial(_IMAGES, "images", 128),
        "images-threads": memory.images_on_threads,
        "images-torch": partial(_IMAGES, "images, to torch", 128, backend="torch"),
        "images-jax": partial(_IMAGES, "images, to JAX", 128, backend="jax"),
        "csr": memory.csr,
        "csr-dense": memory.densified,
        "ragged": memory.ragged,
    },
    "Through DataLoader": {
        "array-dataset": samples.array_dataset,
        "hugging-face": samples.hugging_face,
        "jpeg": partial(samples.jpeg, "JPEG, processes", False),
        "jpeg-threads": partial(samples.jpeg, "JPEG, threads", True),
    },
    "In files": {
        "contiguous": files.contiguous,
        "files": files.many_files,
        "gzip": files.gzip_table,
        "chunks": files.gzip_by_chunks,
        "blosc": files.blosc_table,
        "blosc-in-order": files.blosc_in_order,
        "zarr": files.zarr_table,
        "gzip-images": files.gzip_images,
        "gzip-images-auto": files.gzip_images_auto,
        "h5ad": partial(files.h5ad, ".h5ad", None, 20),
        "h5ad-gzip": partial(files.h5ad, "gzip .h5ad", "gzip", 10),
        "h5ad-cached": partial(views.cached_h5ad, "gzip .h5ad, cached", 128),
        "variable-length": files.variable_length,
        "robot": views.robot,
    },
}
WORKLOADS = {name: race for group in GROUPS.values() for name, race in group.items()} | {
    "h5ad-cached-4096": partial(views.cached_h5ad, "gzip .h5ad, cached, batches of 4,096", 4096),
    "cache-first": partial(views.cached_table, "first epoch, with the build", True),
    "cache-later": partial(views.cached_table, "later epochs", False),
    "resume": plans.resume,
    "parts-8": partial(plans.parts, 8),
    "parts-1024": partial(plans.parts, 1024),
}
#: Those that also run at ten times the size, and those that the README shows beside the worst.
TENFOLD = (
    "table",
    "images",
    "csr",
    "ragged",
    "contiguous",
    "gzip",
    "chunks",
    "gzip-images",
    "h5ad",
)
HEADLINES = ("table", "images", "csr", "contiguous", "gzip", "h5ad-gzip", "h5ad-cached")
