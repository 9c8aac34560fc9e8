"""What it costs to read files in place from a server that takes 30 ms a request.

The server is a process on this machine, and gives each connection 80 MB/s. The buffer is a sixth of
the decoded rows. `python -m benchmarks.remote NAME ...` measures only some of the files.
"""

from __future__ import annotations

import http.client
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from benchmarks import data, limits
from ndbatch import NDArrayIter, open_array
from tests.remote.server import Server

_DELAY, _RATE, _ROUNDS, _BATCH = 0.03, 80e6, 5, 256
# A download takes ranges of this size, on this many connections.
_RANGE_BYTES, _CONNECTIONS = 2**22, 32


class File(NamedTuple):
    key: str | None
    #: The bytes of its decoded rows, and the stored bytes that hold those.
    decoded: int
    needed: int


def hdf5(values: Callable[[], np.ndarray], path: Path, **storage: Any) -> File:
    with h5py.File(data.written(path, x := values(), 1, **storage)) as file:
        return File("x", x.nbytes, file["x"].id.get_storage_size())


def h5ad(path: Path) -> File:
    import anndata

    matrix = data.sparse(32_000, 500)
    anndata.AnnData(matrix, layers={"counts": matrix}).write_h5ad(path, compression="gzip")
    with h5py.File(path) as file:
        needed = sum(each.id.get_storage_size() for each in file["X"].values())
    return File("X", matrix.data.nbytes + matrix.indices.nbytes, needed)


def npy(path: Path) -> File:
    with open(path, "wb") as file:
        np.save(file, x := data.table())
    return File(None, x.nbytes, x.nbytes)


def zarr_table(path: Path, **storage: Any) -> File:
    import zarr

    zarr.create_array(path, data=(x := data.table()), **storage)
    return File(None, x.nbytes, sum(each.stat().st_size for each in _files(path)))


FILES: dict[str, Callable[[Path], File]] = {
    "gzip table": partial(hdf5, data.table, chunks=(256, 32), compression="gzip"),
    "gzip images": partial(hdf5, data.images, chunks=(1, 3, 64, 64), compression="gzip"),
    ".h5ad": h5ad,
    "contiguous": partial(hdf5, data.table),
    ".npy": npy,
    "sharded zarr": partial(zarr_table, chunks=(256, 32), shards=(65_536, 32)),
    "zarr": partial(zarr_table, chunks=(2048, 32)),
}


def _files(path: Path) -> list[Path]:
    return [each for each in [path, *path.rglob("*")] if each.is_file()]


def _serve(folder: Path, pipe: Any) -> None:
    with Server(folder, _DELAY, _RATE) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send((len(server.log), server.sent()))


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, Callable[[], tuple[int, int]]]]:
    """Yield a server's URL, and what counts its requests and their bytes since the last count."""
    ours, theirs = (context := multiprocessing.get_context("spawn")).Pipe()
    (process := context.Process(target=_serve, args=(folder, theirs))).start()
    theirs.close()  # Or a server that fails to start would be waited for without end.
    try:
        yield ours.recv(), lambda: ours.send(True) or ours.recv()
    finally:
        ours.send(False)
        process.join()


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(source: Any, file: File, shuffle: Any = True, **options: Any) -> NDArrayIter:
    rows = open_array(source, file.key)
    return NDArrayIter(rows, None, _BATCH, shuffle, buffer_bytes=file.decoded // 6, **options)


def spend(batches: Any) -> None:
    for _ in batches:
        pass


def downloaded(url: str, path: Path, file: File) -> None:
    """Download all of it, knowing the names and the sizes beforehand, and run a local epoch."""
    ranges = [
        (each.relative_to(path.parent), start)
        for each in _files(path)
        for start in range(0, each.stat().st_size, _RANGE_BYTES)
    ]

    def fetch(folder: Path, share: int) -> None:
        with closing(http.client.HTTPConnection(url.split("/")[2])) as connection:
            for name, start in ranges[share::_CONNECTIONS]:
                wanted = {"Range": f"bytes={start}-{start + _RANGE_BYTES - 1}"}
                connection.request("GET", f"/{name}", headers=wanted)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT)
                os.pwrite(descriptor, connection.getresponse().read(), start)
                os.close(descriptor)

    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(partial(fetch, Path(folder)), range(_CONNECTIONS)))
        with ours(Path(folder, path.name), file) as it:
            spend(it)


def scans(count: int, file: File, step: int, read: Callable[[slice], Any]) -> None:
    """An exact shuffle by hand: one scan in order for each bufferful of the epoch."""
    import scipy.sparse

    order = np.random.default_rng(0).permutation(count)
    for own in np.array_split(order, 6):
        rows, pieces = np.sort(own), []
        for start in range(0, count, step):
            low, high = rows.searchsorted([start, start + step])
            pieces.append(read(slice(start, min(count, start + step)))[rows[low:high] - start])
        join = scipy.sparse.vstack if scipy.sparse.issparse(pieces[0]) else np.concatenate
        held, places = join(pieces), rows.searchsorted(own)
        spend(held[places[n : n + _BATCH]] for n in range(0, len(own), _BATCH))


def by_h5py(url: str, file: File) -> None:
    import anndata
    import fsspec

    with fsspec.open(url, cache_type="mmap", block_size=2**23) as stream, h5py.File(stream) as h5:
        rows = anndata.io.sparse_dataset(h5["X"]) if file.key == "X" else h5["x"]
        scans(rows.shape[0], file, 2**13, rows.__getitem__)


def by_tensorstore(url: str, file: File, cached: int) -> None:
    """With a cache for all of the rows it fetches each once, and takes that much memory."""
    import tensorstore

    context = {"cache_pool": {"total_bytes_limit": cached}}
    context["http_request_concurrency"] = {"limit": 64}
    spec = {"driver": "zarr3", "kvstore": f"{url}/", "context": context}
    store = tensorstore.open({**spec, "recheck_cached_data": False}, read=True).result()
    count = store.shape[0]
    scans(count, file, count if cached else 2**18, lambda rows: store[rows].read().result())


def peers(name: str, url: str, file: File) -> dict[str, Callable[[], None]]:
    if "zarr" in name:
        cache = {"tensorstore": 0, "tensorstore, with all rows in memory": 2 * file.decoded}
        return {peer: partial(by_tensorstore, url, file, size) for peer, size in cache.items()}
    return {"h5py": partial(by_h5py, url, file)} if file.key else {}


def measured(name: str, folder: Path, top: str, count: Any) -> tuple[list[str], bool]:
    file, url = FILES[name](path := folder / "file"), f"{top}/file"
    rivals = {"download": partial(downloaded, url, path, file), **peers(name, url, file)}
    ratios: dict[str, list[float]] = {peer: [] for peer in rivals}
    times = []
    os.sync()
    spend(ours(url, file))  # The first request imports the client.
    with limits.peak_growth() as peak:
        spend(ours(url, file))
    for _ in range(_ROUNDS):
        count()
        start = time.perf_counter()
        with ours(url, file) as it:
            spend(it)
            times.append(time.perf_counter() - start)
            requests, first = count()
            spend(it)
            later = count()[0]
        for peer, run in rivals.items():
            ratios[peer].append(times[-1] / seconds(run))
    count()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A contiguous dataset has no chunks.
        spend(ours(url, file, "chunks", num_parts=4, seed=0))
    part = count()[1] / sum(each.stat().st_size for each in _files(path))
    download, *others = (statistics.median(each) for each in ratios.values())
    limited = [(first / file.needed, 1.2), (later, 0), (download, 2), (part, 0.4)]
    limited.append((peak[0] / (1.25 * file.decoded / 6 + 32e6), 1))
    cells = [_bold(value, limit) for value, limit in limited]
    beaten = ", ".join(_bold(each, 1) for each in others) or "none"
    line = [name, f"{statistics.median(times):.2f}", f"{requests:,}", *cells, beaten]
    return line, any(value > limit for value, limit in limited)


def opening(name: str, folder: Path, top: str) -> float:
    """Return the time to build an iterator over 32 files, over that for one."""
    import zarr

    x = data.table()[:40_000]
    for number in range(32):
        if name == "HDF5":
            data.written(folder / str(number), x, 1, chunks=(256, 32), compression="lzf")
        elif name == "zarr":
            zarr.create_array(folder / str(number), data=x, chunks=(10_000, 32))
        else:
            np.save(folder / f"{number}.npy", x)
    urls = [f"{top}/{path.name}" for path in folder.iterdir()]

    def build(count: int) -> float:
        return seconds(
            lambda: NDArrayIter(open_array(urls[:count], "x" * (name == "HDF5") or None))
        )

    build(32)
    return statistics.median(build(32) / build(1) for _ in range(_ROUNDS))


def _bold(value: float, limit: float) -> str:
    text = f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"**{text}**" if value > limit else text


def main() -> int:
    names, missed = sys.argv[1:] or [*FILES, "opening"], False
    heads = ["file", "seconds", "requests", "bytes, over those needed", "requests later"]
    heads += ["time, over a download's", "a part's share", "peak, over the bound"]
    heads += ["time, over the peer's"]
    print(f"| {' | '.join(heads)} |\n|---|{'--:|' * 8}")
    for name in filter(FILES.__contains__, names):
        with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as (url, count):
            line, over = measured(name, Path(folder), url, count)
        missed |= over
        print(f"| {' | '.join(line)} |", flush=True)
    for name in ("HDF5", ".npy", "zarr") if "opening" in names else ():
        with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as (url, _):
            ratio = opening(name, Path(folder), url)
        missed |= ratio > 4
        print(f"Opening 32 files of {name}, over opening one: {_bold(ratio, 4)}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
