"""Files that are damaged, or changed under the iterator."""

import os
import re
import shutil
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

from ndbatch import NDArrayIter
from tests.support import same

X = np.arange(40_000 * 16, dtype=np.float32).reshape(-1, 16)
GZIP = {"chunks": (100, 16), "compression": "gzip"}
PATHS = {
    "map": {},
    "mapped-chunks": {"chunks": (100, 4)},
    "direct": GZIP,
    "h5py": {"chunks": (100, 16), "scaleoffset": 0},
}
every_path = pytest.mark.parametrize("storage", PATHS.values(), ids=PATHS)


def names(dataset):
    return re.escape(f"dataset '/x' of '{dataset.file.filename}'")


def check_rest(it):
    for batch in it:
        same(batch.data[0], X[batch.index])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer_bytes", [10**6, 2**29])
@pytest.mark.parametrize(
    "chunk",
    [
        b"not zlib",
        zlib.compress(bytes(6399)),
        zlib.compress(bytes(10**7)),
        zlib.compress(bytes(6400))[:-1] + b"?",
    ],
    ids=["corrupt", "short", "over-long", "checksum"],
)
def test_a_bad_chunk_is_an_error_at_its_batch(stored, chunk, buffer_bytes, workers):
    def write(file):
        file.create_dataset("x", data=X[:9000], **GZIP).id.write_direct_chunk((5000, 0), chunk)

    dataset = stored(write)
    it = NDArrayIter(dataset, batch_size=500, buffer_bytes=buffer_bytes, num_workers=workers)
    check_rest(it.next() for _ in range(10))
    with pytest.raises(OSError, match=names(dataset) + r".*chunk at \(5000, 0\)"):
        it.next()


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("damage", ["cut", "short", "long"])
@pytest.mark.parametrize(
    "codec",
    [
        {"compression": "gzip"},
        {"compression": "lzf"},
        hdf5plugin.Zstd(),
        hdf5plugin.Blosc(),
        {"fletcher32": True},
    ],
    ids=["gzip", "lzf", "zstd", "blosc", "fletcher32"],
)
def test_every_codec_refuses_a_chunk_of_the_wrong_length(stored, codec, damage, mode):
    def write(file):
        length = {"cut": 1000, "short": 999, "long": 1001}[damage]
        donor = file.create_dataset("donor", data=np.ones(length), chunks=(length,), **codec)
        chunk = donor.id.read_direct_chunk((0,))[1][: -5 if damage == "cut" else None]
        made = file.create_dataset("x", data=np.ones(3000), chunks=(1000,), **codec)
        made.id.write_direct_chunk((1000,), chunk)

    dataset = stored(write, reopen={"mode": mode})
    with pytest.raises(OSError, match=names(dataset) + r".*chunk at \(1000,\)"):
        list(NDArrayIter(dataset, batch_size=100))


@pytest.mark.parametrize("more", [{}, {"compression": "szip"}], ids=["direct", "h5py"])
def test_a_flipped_bit_fails_the_checksum(stored, more):
    dataset = stored(X[:300], chunks=(100, 16), fletcher32=True, **more)
    with open(dataset.file.filename, "r+b") as raw:
        place = dataset.id.get_chunk_info(1).byte_offset + 77
        os.pwrite(raw.fileno(), bytes([os.pread(raw.fileno(), 1, place)[0] ^ 4]), place)
    with pytest.raises(OSError, match=names(dataset)):
        list(NDArrayIter(dataset, batch_size=100))


@every_path
@pytest.mark.parametrize("buffer_bytes", [10**6, 2**29])
def test_a_file_emptied_mid_epoch_is_an_error(stored, storage, buffer_bytes):
    dataset = stored(X, **storage)
    it = NDArrayIter(dataset, None, 500, True, buffer_bytes=buffer_bytes)
    it.next()
    os.truncate(dataset.file.filename, 0)
    with pytest.raises(OSError, match=names(dataset) + ".*shrunk"):
        check_rest(it)


@every_path
@pytest.mark.parametrize("buffer_bytes", [10**6, 2**29])
def test_a_file_closed_mid_epoch_is_an_error(stored, storage, buffer_bytes):
    dataset = stored(X, **storage)
    it, named = NDArrayIter(dataset, None, 500, True, buffer_bytes=buffer_bytes), names(dataset)
    it.next()
    dataset.file.close()
    stored(-X, **storage)  # This takes the closed file's descriptor number.
    with pytest.raises(ValueError, match=named + ".*closed"):
        check_rest(it)
    with pytest.raises(ValueError, match=r"data 'data' is in an HDF5 file that has been closed"):
        NDArrayIter(dataset)


def test_a_file_closed_during_a_read_gives_no_rows_of_another(stored, monkeypatch):
    # Chunks that are only shuffled lie at the same places in both files, and always decode.
    dataset, other = (stored(x[:900], chunks=(100, 16), shuffle=True) for x in (X, -X))
    number, read = dataset.file.id.get_vfd_handle(), os.preadv
    it, named = NDArrayIter(dataset, None, 900, num_workers=0), names(dataset)

    def after_closing(*arguments):
        dataset.file.close()
        os.dup2(other.file.id.get_vfd_handle(), number)
        try:
            return read(*arguments)
        finally:
            os.close(number)

    monkeypatch.setattr(os, "preadv", after_closing)
    with pytest.raises(ValueError, match=named + ".*closed"):
        it.next()


def test_a_dataset_resized_under_the_iterator_is_an_error(stored):
    dataset = stored(X, None, {"mode": "r+"}, **GZIP)
    it = NDArrayIter(dataset, batch_size=500)
    dataset.resize(30_001, 0)
    with pytest.raises(OSError, match=names(dataset) + ".*shrunk"):
        check_rest(it)


@every_path
@pytest.mark.parametrize("early", [False, True])
def test_replacing_the_file_or_changing_directory_changes_nothing(
    stored, storage, early, tmp_path, monkeypatch
):
    paths = []
    for values in (X, -X):
        with stored(values, **storage).file as file:
            paths.append(os.path.basename(file.filename))
    monkeypatch.chdir(tmp_path)
    with h5py.File(paths[0]) as file:
        if early:
            os.replace(paths[1], paths[0])
        it = NDArrayIter(file["x"], None, 500, True, buffer_bytes=10**6)
        it.next()
        if not early:
            os.replace(paths[1], paths[0])
        os.unlink(paths[0])
        monkeypatch.chdir("/")
        check_rest(it.repeat(2))


@every_path
def test_the_file_is_left_open_unwritten_and_unlocked(stored, storage):
    dataset = stored(X, **storage)
    path = dataset.file.filename
    before = os.stat(path).st_mtime_ns
    with NDArrayIter(dataset, None, 500, True) as it:
        batch = it.next()
    same(dataset[:2], X[:2])
    assert os.stat(path).st_mtime_ns == before
    dataset.file.close()
    h5py.File(path, "w").close()
    same(batch.data[0], X[batch.index])


@pytest.mark.parametrize("length", [40, 10**6])
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("compression", ["gzip", None])
@pytest.mark.parametrize("dtype", ["S8", "(1,)i4", "i8", h5py.string_dtype()])
def test_a_chunk_of_the_wrong_length_never_reaches_libhdf5(
    stored, dtype, compression, mode, length
):
    def write(file):
        made = file.create_dataset("x", (3000,), dtype, chunks=(1000,), compression=compression)
        chunk = bytes(length)
        made.id.write_direct_chunk((1000,), zlib.compress(chunk) if compression else chunk)

    dataset = stored(write, reopen={"mode": mode})
    it = NDArrayIter(dataset, batch_size=1000)
    it.next()
    with pytest.raises(OSError, match=names(dataset) + r".*chunk at \(1000,\)"):
        it.next()


@every_path
def test_a_file_rewritten_in_place_is_an_error(stored, storage):
    dataset, larger = stored(X, **storage), stored(np.zeros((50_000, 16), np.float32))
    it = NDArrayIter(dataset, None, 500, buffer_bytes=0)
    it.next()
    shutil.copyfile(larger.file.filename, dataset.file.filename)
    with pytest.raises(OSError, match=names(dataset) + ".*written to"):
        check_rest(it)
