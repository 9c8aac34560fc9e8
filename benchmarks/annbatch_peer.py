"""Run in annbatch's venv: time an epoch of its loader for each line of standard input.

It converts the .h5ad file first, and races with the fastest of four settings.
"""

import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import annbatch
import anndata
import zarr

from benchmarks.data import labels
from benchmarks.race import whole


def only_x(group):
    return anndata.AnnData(anndata.io.sparse_dataset(group["X"]))


def epoch(loader, y):
    # Labels that come through `obs` are a pandas frame for each batch, which is slower.
    return ((batch["X"], y[batch["index"]]) for batch in loader)


def main():
    path, size = Path(sys.argv[1]), int(sys.argv[2])
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    runners = {}
    for number, storage in enumerate([{}, {"zarr_compressor": ()}]):
        start = time.perf_counter()
        copy = annbatch.DatasetCollection(path.with_name(f"{number}.zarr"))
        copy.add_adatas([path], n_obs_per_chunk=512, **storage)
        seconds = time.perf_counter() - start
        for runs in (8, 32):
            options = {"chunk_size": 512, "preload_nchunks": runs, "return_index": True}
            loader = annbatch.Loader(batch_size=size, shuffle=True, **options)
            loader = loader.use_collection(copy, load_adata=only_x)
            runners[whole(partial(epoch, loader, labels(loader.n_obs)))] = seconds
    best = min(runners, key=lambda run: min(run() for _ in range(3)))
    print(f"annbatch {version('annbatch')} took {runners[best]:.1f} s to convert", flush=True)
    for _ in sys.stdin:
        print(best(), flush=True)


if __name__ == "__main__":
    main()
