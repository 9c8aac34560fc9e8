"""Loops that people write by hand over files. Each gives pairs of data and labels."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import deflate
import h5py
import numpy as np
import scipy.sparse

from benchmarks import peers

_rng = np.random.default_rng(0)
_SLICE_BYTES = 2**22


def sorted_rows(source: Any, rows: Any) -> Any:
    return source[np.sort(rows)]


def row_by_row(dataset: Any, rows: Any) -> np.ndarray:
    batch = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    for place, row in enumerate(np.asarray(rows).tolist()):
        batch[place] = dataset[row]
    return batch


def padded(rows: Any) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for place, row in enumerate(rows):
        batch[place, : len(row)] = row
    return batch


def mapped(dataset: h5py.Dataset) -> np.ndarray:
    place = dataset.id.get_offset(), dataset.shape
    return np.asarray(np.memmap(dataset.file.filename, dataset.dtype, "r", *place))


def sliced(x: Any, y: np.ndarray, size: int) -> Iterator[Any]:
    return ((x[low : low + size], y[low : low + size]) for low in range(0, len(y), size))


def scan(dataset: Any, y: np.ndarray, size: int) -> Iterator[Any]:
    for rows, labels in sliced(dataset, y, 2**15):
        yield from sliced(rows, labels, size)


def slices(pieces: list[Any], nbytes: int, chunk: int = 1) -> Iterator[Any]:
    """Read pieces that hold `nbytes` from end to end, in whole chunks of about 4 MB together."""
    step = _SLICE_BYTES * sum(piece.shape[0] for piece in pieces) // nbytes
    step = -(-step // chunk) * chunk
    for piece in pieces:
        for start in range(0, count := piece.shape[0], step):
            yield piece[start : min(start + step, count)]


def four_scans(read: Callable[[], Iterable[Any]], y: np.ndarray, size: int) -> Iterator[Any]:
    """Draw the order. For each quarter of it, `read` all the rows in order, and keep its own."""
    for quarter in np.array_split(_rng.permutation(len(y)), 4):
        places = quarter.argsort()
        wanted, first, found, kept = quarter[places], 0, [], None
        for rows in read():
            low, high = wanted.searchsorted([first, first + rows.shape[0]])
            if scipy.sparse.issparse(rows):
                found.append(rows[wanted[low:high] - first])
            else:
                kept = kept if first else np.empty((len(quarter), *rows.shape[1:]), rows.dtype)
                kept[places[low:high]] = rows.take(wanted[low:high] - first, 0)
            first += rows.shape[0]
        if found:
            kept = scipy.sparse.vstack(found, "csr")[places.argsort()]
        yield from sliced(kept, y[quarter], size)


def ahead(futures: Iterable[Any], depth: int) -> Iterator[Any]:
    """Yield the results of `futures`, while `depth` more are under way."""
    started: deque[Any] = deque()
    for future in futures:
        started.append(future)
        if len(started) > depth:
            yield started.popleft().result()
    yield from (future.result() for future in started)


def inflating(dataset: h5py.Dataset, y: np.ndarray, size: int) -> Callable[[], Iterator[Any]]:
    """`pread` and libdeflate on 2 threads, 4 batches ahead, for a row a chunk."""
    chunks: list[Any] = [None] * len(dataset)
    dataset.id.chunk_iter(lambda c: chunks.__setitem__(c.chunk_offset[0], (c.size, c.byte_offset)))
    descriptor, row_bytes = dataset.file.id.get_vfd_handle(), dataset.nbytes // len(dataset)

    def read(rows: np.ndarray) -> Any:
        stored = (os.pread(descriptor, *chunks[row]) for row in rows.tolist())
        plain = bytearray().join(deflate.zlib_decompress(chunk, row_bytes) for chunk in stored)
        return np.frombuffer(plain, dataset.dtype).reshape(-1, *dataset.shape[1:]), y[rows]

    def epoch() -> Iterator[Any]:
        with ThreadPoolExecutor(2) as pool:
            yield from ahead((pool.submit(read, rows) for rows in peers.shuffled(len(y), size)), 4)

    return epoch
