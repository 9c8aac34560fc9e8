"""The workloads, each with its peers written as those peers' experts would write them."""

from functools import partial

from benchmarks import data
from benchmarks.workloads import distant, files, memory, plans, samples, scans, views

_TABLE = partial(memory.dense, data.table)
_IMAGES = partial(memory.dense, data.images)

#: Those in the manual's table of speed. Each takes a `Setting`, and returns a `Race`.
MAIN = {
    "small": memory.small,
    "table": partial(_TABLE, "table in memory", 256),
    "images": partial(_IMAGES, "images in memory", 128),
    "csr": memory.csr,
    "jpeg": partial(samples.jpeg, "JPEG files, in worker processes", False),
    "contiguous": files.contiguous,
    "gzip-first": partial(files.gzip_table, True),
    "gzip": partial(files.gzip_table, False),
    "gzip-images": files.gzip_images,
    "zarr": files.zarr_table,
    "h5ad-gzip-first": partial(files.h5ad, "gzip", True),
    "h5ad-gzip": partial(files.h5ad, "gzip", False),
    "patches": scans.patches,
    "larger": distant.larger,
    "remote": distant.remote,
}
#: Those that the README repeats. The first is the worst loss.
HEADLINES = ("small", "table", "contiguous", "gzip-first", "gzip", "larger", "remote")
#: Those that cover the rest of the package, so that a change which slows one is seen.
OTHERS = {
    "table-torch": partial(_TABLE, "table in memory, to torch", 256, backend="torch"),
    "table-jax": partial(_TABLE, "table in memory, to JAX", 256, backend="jax"),
    "transform": partial(memory.transformed, "table in memory, with a `transform`", 256),
    "windows": views.table_windows,
    "images-torch": partial(_IMAGES, "images in memory, to torch", 128, backend="torch"),
    "images-threads": memory.images_on_threads,
    "csr-dense": memory.densified,
    "ragged": memory.ragged,
    "array-dataset": samples.array_dataset,
    "hugging-face": samples.hugging_face,
    "jpeg-threads": partial(samples.jpeg, "JPEG files, in threads", True),
    "files": files.many_files,
    "chunks": files.gzip_by_chunks,
    "gzip-images-auto": files.gzip_images_auto,
    "h5ad": partial(files.h5ad, None, False),
    "variable-length": files.variable_length,
    "robot": views.robot,
    "resume": plans.resume,
    "parts": partial(plans.parts, 1024),
}
WORKLOADS = MAIN | OTHERS
