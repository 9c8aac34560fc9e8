"""Chunks that only libhdf5 can decode are tried before their values are believed."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from ndbatch import DataLoader, NDArrayIter
from ndbatch.storage import codecs
from tests.support import same

X = np.random.default_rng(0).integers(1, 200, (60, 501)).astype(np.int32)
FILTERS = {
    "lzf": {"compression": "lzf", "shuffle": True},
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 0},
    "scaleoffset with a fill value": {"scaleoffset": 0, "fillvalue": 5},
    "scaleoffset and gzip": {"scaleoffset": 0, "compression": 1},
    "blosc": dict(hdf5plugin.Blosc()),
    "blosc2": dict(hdf5plugin.Blosc2()),
    "bitshuffle": dict(hdf5plugin.Bitshuffle(nelems=512)),
    "bitshuffle alone": dict(hdf5plugin.Bitshuffle(cname="none")),
    "bzip2": dict(hdf5plugin.BZip2()),
    "lz4": dict(hdf5plugin.LZ4(nbytes=4096)),
    "zstd": dict(hdf5plugin.Zstd()),
}


@pytest.fixture(autouse=True)
def without_imagecodecs(monkeypatch):
    def missing(name):
        raise ImportError(name)

    monkeypatch.setattr(codecs, "from_imagecodecs", missing)


def fails_at_row_20(dataset, expected=X):
    it = NDArrayIter(dataset, None, 10)
    same(np.concatenate([it.next().data[0] for _ in range(2)]), expected[:20])
    with pytest.raises(OSError, match=r"'/x'.* the chunk at \(20,.* is damaged"):
        it.next()
    same(NDArrayIter(dataset, None, 30, rows=range(30, 60)).next().data[0], expected[30:])


@pytest.mark.parametrize("damage", ["cut", "header only", "a smaller chunk"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_short_chunk_is_an_error_under_any_filter(stored, name, damage):
    def write(file):
        dataset = file.create_dataset("x", data=X, chunks=(10, 501), **FILTERS[name])
        small = file.create_dataset("small", data=X, chunks=(5, 501), **FILTERS[name])
        mask, chunk = (small if damage == "a smaller chunk" else dataset).id.read_direct_chunk(
            (20, 0)
        )
        kept = {"cut": len(chunk) // 2, "header only": 24}.get(damage)
        dataset.id.write_direct_chunk((20, 0), chunk[:kept], mask)

    fails_at_row_20(dataset := stored(write))
    with pytest.raises(OSError, match="is damaged"):
        list(DataLoader(dataset, 10, collate_fn=list))


@pytest.mark.parametrize("name", FILTERS)
def test_chunks_that_skipped_their_filter_are_whole(stored, name):
    def write(file):
        dataset = file.create_dataset("x", data=X, chunks=(7, 501), **FILTERS[name])
        dataset.id.write_direct_chunk((14, 0), X[14:21].tobytes(), 2**32 - 1)

    same(NDArrayIter(stored(write), None, 60).next().data[0], X)


def test_a_short_chunk_of_a_compound_with_text_is_an_error(stored):
    dtype = [("a", "i2"), ("text", h5py.string_dtype()), ("more", h5py.string_dtype(), (2,))]
    values = np.array([(n, b"t", [b"a", b"b"]) for n in range(60)], dtype)

    def write(file):
        dataset = file.create_dataset("x", data=values, chunks=(10,), compression=1)
        small = file.create_dataset("small", data=values, chunks=(5,), compression=1)
        dataset.id.write_direct_chunk((20,), small.id.read_direct_chunk((20,))[1])

    fails_at_row_20(stored(write), values)


def test_a_short_chunk_is_found_where_libhdf5_lists_the_chunks_wrongly(stored):
    expected = np.pad(X[:, :8], [(0, 0), (0, 8)])

    def write(file):
        storage = {"maxshape": (60, None), "compression": 1}
        dataset = file.create_dataset("x", (60, 16), "i4", chunks=(10, 4), **storage)
        dataset[:, :8] = X[:, :8]
        small = file.create_dataset("small", data=X, chunks=(5, 4), **storage)
        dataset.id.write_direct_chunk((20, 4), small.id.read_direct_chunk((0, 0))[1])

    fails_at_row_20(stored(write, {"libver": "latest"}), expected)
