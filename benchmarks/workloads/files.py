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
from benchmarks.peers import Indexed
from benchmarks.race import Peer, Race, Setting, first_epoch, sampled, whole

_WORKERS = len(os.sched_getaffinity(0))
_SORTED, _ROW_BY_ROW, _SCANS = "h5py, a batch at a time", "h5py, a row at a time", "four scans"
_EPOCHS = {True: "first epoch", False: "later epochs"}
_GZIP_TABLE = {"chunks": (256, 32), "compression": "gzip"}


class _Stored:
    """Rows that take `nbytes`, with their labels, and the ways to race over them."""

    def __init__(self, source: Any, nbytes: int, size: int, at: Setting) -> None:
        self.source, self.nbytes, self.size, self.at = source, nbytes, size, at
        self.y = data.labels(source.shape[0])

    def race(self, work: str, others: list[Peer], shuffle: Any = True, first: bool = False) -> Race:
        """Race a `first` epoch, with the building of the iterator, or else a later one."""
        given, room = (self.source, self.y, self.size, shuffle, "keep"), self.nbytes // 4
        build = partial(ndbatch.NDArrayIter, *given, buffer_bytes=room)
        return Race(work, len(self.y), build, others, first_epoch(build) if first else None, room)

    def by_batch(self, name: str, read: Any) -> Peer:
        """The usual loop, which reads each batch by itself."""
        count, read = len(self.y), self._labelled(read).read
        batches = -(-count // self.size)
        run = sampled(lambda: map(read, peers.shuffled(count, self.size)), batches, on_disk=True)
        return Peer(name, lambda: run)

    def scans(self, read: Any, name: str = _SCANS) -> Peer:
        return Peer(name, lambda: whole(partial(loops.four_scans, read, self.y, self.size)))

    def decoded_copy(self, first: bool = False) -> Peer:
        """What our scratch file is, written by hand. Making it is timed only in a `first` epoch."""

        def mapped() -> np.ndarray:
            with open(path := self.at.folder / "decoded", "wb") as file:
                for rows in loops.slices([self.source], self.nbytes, self.source.chunks[0]):
                    file.write(rows)
            return np.asarray(np.memmap(path, self.source.dtype, "r", shape=self.source.shape))

        def epoch(x: np.ndarray) -> Any:
            return ((x.take(rows, 0), self.y[rows]) for rows in peers.shuffled(len(x), self.size))

        if first:
            return Peer(
                "decoding to a file, then `np.memmap`", lambda: whole(lambda: epoch(mapped()))
            )
        return Peer("`np.memmap` of a decoded copy", lambda: whole(partial(epoch, mapped())))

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
        self.path, nbytes = data.written(at.folder / "x.h5", x, 1, **storage), x.nbytes
        file = at.stack.enter_context(peers.tuned_h5py(self.path, nbytes // 4))
        super().__init__(file["x"], nbytes, size, at)

    def usual(self, name: str, read: Any) -> list[Peer]:
        mxnet = peers.mxnet(self.at.stack, lambda: self.path, self.size, self.nbytes // 4)
        return [self.by_batch(name, read), *self.libraries(read), mxnet]

    def four_scans(self) -> Peer:
        plain = _uncached(self.path, self.at)["x"]
        return self.scans(partial(loops.slices, [plain], self.nbytes, plain.chunks[0]))

    def in_order(self) -> list[Peer]:
        plain = _uncached(self.path, self.at)["x"]
        by_batch = whole(partial(loops.sliced, self.source, self.y, self.size))
        scan = whole(partial(loops.scan, plain, self.y, self.size))
        return [
            Peer("a slice a batch (no shuffle)", lambda: by_batch),
            Peer("one scan (no shuffle)", lambda: scan),
        ]


def _uncached(path: Path, at: Setting) -> h5py.File:
    """Open a copy with no chunk cache, which belongs to the file and only slows a scan."""
    return at.stack.enter_context(peers.tuned_h5py(shutil.copy(path, at.folder / "copy.h5"), 0))


def contiguous(at: Setting) -> Race:
    table = _Dense(data.table(), 256, at)
    x, y = loops.mapped(table.source), table.y
    run = whole(lambda: ((x.take(rows, 0), y[rows]) for rows in peers.shuffled(len(y), 256)))
    others = [*table.usual(_SORTED, loops.sorted_rows), Peer("`np.memmap`", lambda: run)]
    return table.race("uncompressed HDF5 table", others)


def gzip_table(first: bool, at: Setting) -> Race:
    table = _Dense(data.table(), 256, at, **_GZIP_TABLE)
    others = [
        *table.usual(_SORTED, loops.sorted_rows),
        table.four_scans(),
        table.decoded_copy(first),
    ]
    return table.race(f"gzip HDF5 table, {_EPOCHS[first]}", others, first=first)


def gzip_by_chunks(at: Setting) -> Race:
    table = _Dense(data.table(), 128, at, **_GZIP_TABLE, shuffle=True)
    return table.race('gzip HDF5 table, `"chunks"`', table.in_order(), "chunks")


def gzip_images(at: Setting) -> Race:
    images = _Dense(data.images(), 128, at, chunks=(1, 3, 64, 64), compression="gzip")
    inflating = whole(loops.inflating(images.source, images.y, 128))
    others = images.usual(_ROW_BY_ROW, loops.row_by_row)
    others.append(Peer("`pread` and libdeflate", lambda: inflating))
    return images.race("gzip HDF5 images, one to a chunk", others)


def gzip_images_auto(at: Setting) -> Race:
    images = _Dense(data.images(), 128, at, chunks=True, compression="gzip")
    others = [
        images.by_batch(_SORTED, loops.sorted_rows),
        images.four_scans(),
        images.decoded_copy(),
    ]
    return images.race("gzip HDF5 images, `chunks=True`, later epochs", others)


def backed_h5ad(compression: str | None, size: int, at: Setting) -> tuple[Path, Any]:
    """Write an .h5ad file, and return it with what races over its backed matrix."""
    import anndata

    matrix, path = data.sparse(50_000, 500), at.folder / "x.h5ad"
    anndata.AnnData(matrix).write_h5ad(path, compression=compression)
    nbytes = matrix.data.nbytes + matrix.indices.nbytes
    # Each of the two arrays gets such a cache.
    file = at.stack.enter_context(peers.tuned_h5py(path, nbytes // 8))
    return path, _Stored(anndata.io.sparse_dataset(file["X"]), nbytes, size, at)


def h5ad(compression: str | None, first: bool, at: Setting) -> Race:
    import anndata

    path, cells = backed_h5ad(compression, 128, at)
    plain = anndata.io.sparse_dataset(_uncached(path, at)["X"])
    others = [
        cells.by_batch("anndata, a batch at a time", loops.sorted_rows),
        *cells.libraries(loops.sorted_rows, collate_fn=peers.stacked_sparse),
        cells.scans(partial(loops.slices, [plain], cells.nbytes)),
        peers.annbatch(at.stack, path, 128),
    ]
    work = f"gzip .h5ad, {_EPOCHS[first]}" if compression else "uncompressed .h5ad"
    return cells.race(work, others, first=first)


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
        table.by_batch("zarr, a batch at a time", lambda source, rows: source.oindex[rows]),
        table.scans(partial(loops.slices, [array], x.nbytes, 256)),
        table.scans(scan, name="tensorstore, four scans"),
        Peer("tensorstore, a quarter at a time", lambda: whole(by_quarter)),
        table.decoded_copy(),
    ]
    return table.race("zarr table, later epochs", others)


def variable_length(at: Setting) -> Race:
    rows = data.sequences(200_000)
    with h5py.File(path := at.folder / "x.h5", "w") as file:
        file.create_dataset("x", data=np.array(rows, object), dtype=h5py.vlen_dtype("i4"))
    dataset = at.stack.enter_context(h5py.File(path))["x"]
    stored = _Stored(dataset, sum(row.nbytes for row in rows), 64, at)
    read = partial(loops.slices, [dataset], stored.nbytes)
    scans = whole(lambda: ((loops.padded(x), y) for x, y in loops.four_scans(read, stored.y, 64)))
    usual = stored.by_batch(f"{_SORTED}, padded", lambda d, own: loops.padded(d[own]))
    return stored.race(
        "variable-length HDF5 rows, later epochs", [usual, Peer(_SCANS, lambda: scans)]
    )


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
    others = [table.by_batch(_ROW_BY_ROW, read), table.scans(maps, f"{_SCANS} of memory maps")]
    return table.race("the table in 500 files", others)
