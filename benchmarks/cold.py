"""The opening of a shuffled epoch over files of 2 GB or more that are not in the page cache.

The peer tells the kernel the next batch's rows, and then reads this batch's. Linux only.
"""

from __future__ import annotations

import argparse
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np
import scipy.sparse

from benchmarks import data, limits, peers
from benchmarks.loops import row_by_row, sorted_rows
from ndbatch import NDArrayIter, open_hdf5

_SECONDS, _BATCHES = 3.0, 300
_LEAST_SPEED, _MOST_BYTES = 0.9, 2.0
#: Given a batch's rows, returns the offsets and the sizes of its stretches of the file.
Places = Callable[[np.ndarray], tuple[list[int], list[int]]]
#: Opens the file, and returns the batches of an epoch, of which none has been read yet.
Opening = Callable[[], Iterable[Any]]


class Work(NamedTuple):
    path: Path
    ours: Opening
    usual: Opening
    advising: Opening


def advising(
    path: Path, count: int, size: int, places: Places, read: Callable[[int, Any, Any], Any]
) -> Iterator[Any]:
    batches = peers.shuffled(count, size)

    def advised(descriptor: int, rows: np.ndarray) -> tuple[list[int], list[int]]:
        found = places(rows)
        for offset, length in zip(*found, strict=True):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
        return found

    def epoch() -> Iterator[Any]:
        with open(path, "rb") as file:
            for now, _ in itertools.pairwise(map(partial(advised, file.fileno()), batches)):
                yield read(file.fileno(), *now)

    return epoch()


def _into_one(descriptor: int, offsets: list[int], sizes: list[int]) -> np.ndarray:
    batch, done = np.empty(sum(sizes), np.uint8), 0
    memory = batch.data
    for offset, size in zip(offsets, sizes, strict=True):
        os.preadv(descriptor, [memory[done : (done := done + size)]], offset)
    return batch


def _even(offset: int, row_bytes: int) -> Places:
    return lambda rows: ((offset + rows * row_bytes).tolist(), [row_bytes] * len(rows))


def _ours(open_input: Callable[[], Any], size: int) -> Opening:
    return lambda: NDArrayIter(open_input(), None, size, True, "keep")


def _usual(open_input: Callable[[], Any], read: Any, count: int, size: int) -> Opening:
    return lambda: map(partial(read, open_input()), peers.shuffled(count, size))


def _h5py(path: Path) -> h5py.Dataset:
    return peers.tuned_h5py(path, 0)["x"]


def contiguous(make: Any, scale: int, size: int, folder: Path) -> Work:
    x = make()
    path, count = data.written(folder / "x.h5", x, scale), len(x) * scale
    places = _even(_h5py(path).id.get_offset(), x[0].nbytes)
    return Work(
        path,
        _ours(partial(open_hdf5, path, "x"), size),
        _usual(partial(_h5py, path), sorted_rows, count, size),
        partial(advising, path, count, size, places, _into_one),
    )


def npy(folder: Path) -> Work:
    x, path = data.images(), folder / "x.npy"
    stored = np.lib.format.open_memmap(path, "w+", x.dtype, (10 * len(x), *x.shape[1:]))
    stored.reshape(10, *x.shape)[...] = x
    mapped = partial(np.load, path, mmap_mode="r")
    return Work(
        path,
        _ours(mapped, 128),
        _usual(mapped, sorted_rows, len(stored), 128),
        partial(advising, path, len(stored), 128, _even(stored.offset, x[0].nbytes), _into_one),
    )


def gzip_images(folder: Path) -> Work:
    x = data.images()
    path = data.written(folder / "x.h5", x, 14, chunks=(1, *x.shape[1:]), compression="gzip")
    chunks: list[tuple[int, int]] = []
    _h5py(path).id.chunk_iter(lambda chunk: chunks.append((chunk.byte_offset, chunk.size)))
    table, row_bytes = np.array(chunks), x[0].nbytes

    def read(descriptor: int, offsets: list[int], sizes: list[int]) -> np.ndarray:
        stored = map(partial(os.pread, descriptor), sizes, offsets)
        plain = bytearray().join(deflate.zlib_decompress(chunk, row_bytes) for chunk in stored)
        return np.frombuffer(plain, np.uint8)

    return Work(
        path,
        _ours(partial(open_hdf5, path, "x"), 128),
        _usual(partial(_h5py, path), row_by_row, len(table), 128),
        partial(advising, path, len(table), 128, lambda rows: table[rows].T.tolist(), read),
    )


def h5ad(folder: Path) -> Work:
    import anndata

    matrix, path = data.sparse(550_000, 500), folder / "x.h5ad"
    anndata.AnnData(matrix).write_h5ad(path)
    pointers, (count, columns) = matrix.indptr.astype(np.int64), matrix.shape
    arrays = []
    with h5py.File(path) as file:
        for dataset in (file["X/data"], file["X/indices"]):
            offsets: list[int] = []
            dataset.id.chunk_iter(lambda chunk, offsets=offsets: offsets.append(chunk.byte_offset))
            arrays.append((offsets, dataset.chunks[0]))

    def places(rows: np.ndarray) -> tuple[list[int], list[int]]:
        found, runs = (
            [],
            list(zip(pointers[rows].tolist(), pointers[rows + 1].tolist(), strict=True)),
        )
        for offsets, length in arrays:
            for start, stop in runs:
                while start < stop:  # A row may lie across two chunks.
                    chunk, within = divmod(start, length)
                    taken = min(stop - start, length - within)
                    found.append((offsets[chunk] + 4 * within, 4 * taken))
                    start += taken
        return tuple(map(list, zip(*found, strict=True)))

    def read(descriptor: int, offsets: list[int], sizes: list[int]) -> Any:
        values, indices = np.split(_into_one(descriptor, offsets, sizes), 2)
        starts = np.arange(0, len(values) // 4 + 1, 500)
        parts = values.view(np.float32), indices.view(np.int32), starts
        return scipy.sparse.csr_matrix(parts, (len(starts) - 1, columns))

    def backed() -> Any:
        return anndata.io.sparse_dataset(peers.tuned_h5py(path, 0)["X"])

    return Work(
        path,
        _ours(partial(open_hdf5, path, "X"), 128),
        _usual(backed, sorted_rows, count, 128),
        partial(advising, path, count, 128, places, read),
    )


WORKLOADS = {
    "images": ("HDF5 images", partial(contiguous, data.images, 10, 128)),
    "table": ("HDF5 table", partial(contiguous, data.table, 17, 256)),
    "npy": (".npy images", npy),
    "h5ad": (".h5ad", h5ad),
    "gzip-images": ("gzip images, a row a chunk", gzip_images),
}


def opening(path: Path, start: Opening) -> tuple[float, float]:
    """Return the batches a second, and the bytes fetched for each, from a cold start."""
    batches = start()
    limits.drop_pages(path)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if (seconds := time.perf_counter() - began) > _SECONDS or count == _BATCHES:
            break
    fetched = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    time.sleep(0.2)  # Pages that are still on their way cannot be dropped.
    return count / seconds, fetched / count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default="build", help="a folder on the disk to be measured")
    options = parser.parse_args()
    os.makedirs(options.folder, exist_ok=True)
    print("| work | GB | usual loop | advising loop (range) | bytes, over the advising loop's |")
    print("|---|--:|--:|--:|--:|")
    missed = False
    for title, build in (WORKLOADS[name] for name in options.names or WORKLOADS):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path, ours, usual, peer = build(Path(folder))
            os.sync()
            rounds = [(opening(path, ours), opening(path, peer)) for _ in range(options.rounds)]
            over_usual = statistics.median(own[0] for own, _ in rounds) / opening(path, usual)[0]
            size = path.stat().st_size / 1e9
        speeds, fetched = ([own[i] / theirs[i] for own, theirs in rounds] for i in (0, 1))
        speed, more = statistics.median(speeds), statistics.median(fetched)
        slow, greedy = "**" * (speed < _LEAST_SPEED), "**" * (more > _MOST_BYTES)
        missed |= bool(slow or greedy)
        ratio = f"{slow}{speed:.2f}{slow} ({min(speeds):.2f}-{max(speeds):.2f})"
        cells = f"{title} | {size:.1f} | {over_usual:.3g} | {ratio} | {greedy}{more:.2f}{greedy}"
        print(f"| {cells} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
