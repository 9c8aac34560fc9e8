"""Workloads whose data is in a file four times the size of the buffer. The labels are in memory."""

from __future__ import annotations

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import ndbatch
from benchmarks import data, loops, peers
from benchmarks.limits import inflate_seconds
from benchmarks.peers import Indexed
from benchmarks.race import Peer, Race, Runner, Setting, sampled, whole

_WORKERS = len(os.sched_getaffinity(0))
_SORTED, _ROW_BY_ROW, _SCANS = "`d[np.sort(rows)]`", "h5py, row by row", "four scans"
_GZIP_TABLE = {"chunks": (256, 32), "compression": "gzip"}


class _Stored:
    """Rows that take `nbytes`, with their labels, and the ways to race over them."""

    def __init__(self, source: Any, nbytes: int, size: int, at: Setting) -> None:
        self.source, self.nbytes, self.size, self.at = source, nbytes, size, at
        self.y = data.labels(source.shape[0])

    def race(self, work: str, others: list[Peer], shuffle: Any = True, waits: bool = False) -> Race:
        given, room = (self.source, self.y, self.size, shuffle, "keep"), self.nbytes // 4
        build = partial(ndbatch.NDArrayIter, *given, buffer_bytes=room)
        return Race(work, len(self.y), build, others, buffer_bytes=room, waits=waits)

    def by_batch(self, name: str, read: Any, aim: float | None = None) -> Peer:
        """The usual loop, which reads each batch by itself."""
        count, read = len(self.y), self._labelled(read).read
        batches = -(-count // self.size)
        run = sampled(lambda: map(read, peers.shuffled(count, self.size)), batches, on_disk=True)
        return Peer(name, lambda: run, aim)

    def scans(self, read: Any, aim: float | None = None, name: str = _SCANS) -> Peer:
        return Peer(name, lambda: whole(partial(loops.four_scans, read, self.y, self.size)), aim)

    def decoded_copy(self) -> Peer:
        """What our scratch file is, written by hand. Making the copy is not timed."""

        def runner() -> Runner:
            np.save(path := self.at.folder / "decoded.npy", self.source[...])
            x, y = np.asarray(np.load(path, mmap_mode="r")), self.y
            return whole(lambda: ((x.take(r, 0), y[r]) for r in peers.shuffled(len(y), self.size)))

        return Peer("`np.memmap` of a decoded copy", runner)

    def libraries(self, read: Any, **usual: Any) -> list[Peer]:
        """torch has a worker for each core, and Grain none, since its threads share h5py's lock."""
        by_row = Indexed(len(self.y), lambda row: (self.source[row], self.y[row]), on_disk=True)
        return [
            peers.torch_usual(by_row, self.size, num_workers=_WORKERS, **usual),
            peers.torch_expert(self._labelled(read), self.size, _WORKERS),
            peers.grain(self._labelled(read), self.size),
        ]

    def _labelled(self, read: Any) -> Indexed:
        def pair(rows: Any) -> Any:
            return read(self.source, rows := np.sort(rows)), self.y[rows]

        return Indexed(len(self.y), pair, on_disk=True)


class _Dense(_Stored):
    """An HDF5 dataset, opened with a chunk cache as large as our buffer."""

    def __init__(self, x: np.ndarray, size: int, at: Setting, **storage: Any) -> None:
        self.path, nbytes = data.written(at.folder / "x.h5", x, at.scale, **storage), x.nbytes
        file = at.stack.enter_context(peers.tuned_h5py(self.path, nbytes * at.scale // 4))
        super().__init__(file["x"], nbytes * at.scale, size, at)

    def usual(self, name: str, read: Any, aim: float) -> list[Peer]:
        mxnet = peers.mxnet(self.at.stack, lambda: self.path, self.size, self.nbytes // 4)
        return [self.by_batch(name, read, aim), *self.libraries(read), mxnet]

    def four_scans(self, aim: float | None = None) -> Peer:
        plain = _uncached(self.path, self.at)["x"]
        return self.scans(partial(loops.slices, [plain], self.nbytes, plain.chunks[0]), aim)

    def in_order(self, aim: float) -> list[Peer]:
        plain = _uncached(self.path, self.at)["x"]
        by_batch = whole(partial(loops.sliced, self.source, self.y, self.size))
        scan = whole(partial(loops.scan, plain, self.y, self.size))
        return [Peer("a slice a batch", lambda: by_batch), Peer("one scan", lambda: scan, aim)]


def _uncached(path: Path, at: Setting) -> h5py.File:
    """Open a copy with no chunk cache, which belongs to the file and only slows a scan."""
    return at.stack.enter_context(peers.tuned_h5py(shutil.copy(path, at.folder / "copy.h5"), 0))


def _blosc(at: Setting) -> _Dense:
    import hdf5plugin

    return _Dense(data.table(), 256, at, chunks=(256, 32), **hdf5plugin.Blosc())


def contiguous(at: Setting) -> Race:
    table = _Dense(data.table(), 256, at)
    x, y = loops.mapped(table.source), table.y
    run = whole(lambda: ((x.take(rows, 0), y[rows]) for rows in peers.shuffled(len(y), 256)))
    others = [*table.usual(_SORTED, loops.sorted_rows, 50), Peer("`np.memmap`", lambda: run)]
    return table.race("HDF5 table", others)


def gzip_table(at: Setting) -> Race:
    table = _Dense(data.table(), 256, at, **_GZIP_TABLE)
    others = [
        *table.usual(_SORTED, loops.sorted_rows, 40),
        table.four_scans(2.2),
        table.decoded_copy(),
    ]
    return table.race("gzip table", others, waits=True)


def gzip_by_chunks(at: Setting) -> Race:
    table = _Dense(data.table(), 128, at, **_GZIP_TABLE, shuffle=True)

    def inflating() -> Runner:
        seconds = inflate_seconds(table.path, "x")
        return lambda: seconds

    limit = Peer("only inflating each chunk once, on all cores", inflating, 0.6, rival=False)
    return table.race('gzip table, `"chunks"`', [*table.in_order(1.2), limit], "chunks", True)


def blosc_table(at: Setting) -> Race:
    table = _blosc(at)
    others = [
        table.by_batch(_SORTED, loops.sorted_rows),
        table.four_scans(1.2),
        table.decoded_copy(),
    ]
    return table.race("blosc table", others)


def blosc_in_order(at: Setting) -> Race:
    return (table := _blosc(at)).race("blosc table, unshuffled", table.in_order(0.9), False)


def gzip_images(at: Setting) -> Race:
    images = _Dense(data.images(), 128, at, chunks=(1, 3, 64, 64), compression="gzip")
    inflating = whole(loops.inflating(images.source, images.y, 128))
    others = images.usual(_ROW_BY_ROW, loops.row_by_row, 2)
    others.append(Peer("`pread` and libdeflate", lambda: inflating, 1))
    return images.race("gzip images, a row a chunk", others, waits=True)


def gzip_images_auto(at: Setting) -> Race:
    images = _Dense(data.images(), 128, at, chunks=True, compression="gzip")
    others = [
        images.by_batch(_SORTED, loops.sorted_rows, 10),
        images.four_scans(),
        images.decoded_copy(),
    ]
    return images.race("gzip images, `chunks=True`", others, waits=True)


def backed_h5ad(compression: str | None, size: int, at: Setting) -> tuple[Path, Any]:
    """Write an .h5ad file, and return it with what races over its backed matrix."""
    import anndata

    matrix, path = data.sparse(50_000 * at.scale, 500), at.folder / "x.h5ad"
    anndata.AnnData(matrix).write_h5ad(path, compression=compression)
    nbytes = matrix.data.nbytes + matrix.indices.nbytes
    # Each of the two arrays gets such a cache.
    file = at.stack.enter_context(peers.tuned_h5py(path, nbytes // 8))
    return path, _Stored(anndata.io.sparse_dataset(file["X"]), nbytes, size, at)


def h5ad(work: str, compression: str | None, aim: float, at: Setting) -> Race:
    import anndata

    path, cells = backed_h5ad(compression, 128, at)
    plain = anndata.io.sparse_dataset(_uncached(path, at)["X"])
    others = [
        cells.by_batch("anndata, backed", loops.sorted_rows, aim),
        *cells.libraries(loops.sorted_rows, collate_fn=peers.stacked_sparse),
        cells.scans(partial(loops.slices, [plain], cells.nbytes)),
        peers.annbatch(at.stack, path, 128),
    ]
    return cells.race(work, others, waits=bool(compression))


def zarr_table(at: Setting) -> Race:
    import tensorstore
    import zarr

    zarr.create_array(path := at.folder / "x.zarr", data=(x := data.table()), chunks=(256, 32))
    table = _Stored(array := zarr.open_array(path, mode="r"), x.nbytes, 256, at)
    store = tensorstore.open({"driver": "zarr3", "kvstore": path.as_uri()}, read=True).result()

    def scan() -> Any:
        return loops.ahead((each.read() for each in loops.slices([store], x.nbytes, 256)), 2)

    def by_quarter() -> Any:
        for rows in peers.shuffled(len(x), len(x) // 4):
            yield from loops.sliced(store[rows].read().result(), table.y[rows], 256)

    others = [
        table.by_batch("`oindex[np.sort(rows)]`", lambda source, rows: source.oindex[rows]),
        table.scans(partial(loops.slices, [array], x.nbytes, 256), 1),
        table.scans(scan, name="tensorstore, four scans"),
        Peer("tensorstore, a quarter at a time", lambda: whole(by_quarter)),
        table.decoded_copy(),
    ]
    return table.race("zarr table", others)


def variable_length(at: Setting) -> Race:
    rows = data.sequences(200_000)
    with h5py.File(path := at.folder / "x.h5", "w") as file:
        file.create_dataset("x", data=np.array(rows, object), dtype=h5py.vlen_dtype("i4"))
    dataset = at.stack.enter_context(h5py.File(path))["x"]
    stored = _Stored(dataset, sum(row.nbytes for row in rows), 64, at)
    read = partial(loops.slices, [dataset], stored.nbytes)
    scans = whole(lambda: ((loops.padded(x), y) for x, y in loops.four_scans(read, stored.y, 64)))
    usual = stored.by_batch(f"{_SORTED}, padded", lambda d, own: loops.padded(d[own]), 1.5)
    return stored.race("variable-length rows", [usual, Peer(_SCANS, lambda: scans)])


def many_files(at: Setting) -> Race:
    x, datasets = data.table(), []
    for number, rows in enumerate(np.split(x, 500)):
        path = data.written(at.folder / f"{number}.h5", rows, 1)
        datasets.append(at.stack.enter_context(h5py.File(path))["x"])

    def read(_: Any, rows: np.ndarray) -> np.ndarray:
        files, within = np.divmod(rows, len(datasets[0]))
        return np.stack(
            [datasets[f][r] for f, r in zip(files.tolist(), within.tolist(), strict=True)]
        )

    table = _Stored(ndbatch.open_hdf5(at.folder / "*.h5", "x"), x.nbytes, 256, at)
    maps = partial(loops.slices, list(map(loops.mapped, datasets)), x.nbytes)
    others = [table.by_batch(_ROW_BY_ROW, read), table.scans(maps, 0.8, f"{_SCANS} of memory maps")]
    return table.race("the table in 500 files", others)
