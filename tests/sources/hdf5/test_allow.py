"""Each way that direct reading could give wrong values, on a file that shows it."""

import ctypes
import re
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

from ndbatch import NDArrayIter
from tests.sources.hdf5.oracle import agrees_with_h5py
from tests.support import decodes, python, same

X = np.arange(1, 241, dtype=np.int32).reshape(30, 8)
GZIP = {"chunks": (4, 3), "compression": "gzip"}
FAST = "fast path"


def low_level(kind, chunks=None, prepare=lambda properties: None, values=X):
    """Return a writer of a dataset that h5py's own interface cannot make."""

    def write(file):
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if chunks:
            properties.set_chunk(chunks)
        prepare(properties)
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, properties))[...] = values

    return write


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (4, 3)},
        GZIP,
        {**GZIP, "shuffle": True, "fletcher32": True},
        {"chunks": (40, 9), "maxshape": (None, None), "compression": "lzf"},
        {"chunks": (4, 3), "shuffle": True},
        {"chunks": (16, 8), **hdf5plugin.Zstd()},
        {"chunks": (30, 8), **hdf5plugin.Blosc()},
    ],
)
@pytest.mark.parametrize("file", [{}, {"userblock_size": 512}, {"libver": "latest"}])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">f8", "c8", "i1,>f4"])
def test_ordinary_datasets_take_the_fast_path(stored, storage, file, dtype):
    assert FAST in agrees_with_h5py(stored(X.astype(dtype), file, **storage))


@pytest.mark.parametrize("storage", [{}, GZIP])
@pytest.mark.parametrize(
    ("reopen", "reason"),
    [
        ({"driver": "core"}, "core driver"),
        ({"driver": "stdio"}, "stdio driver"),
        ({"mode": "r+"}, "open for writing"),
        ({"swmr": True}, "SWMR"),
    ],
)
def test_other_drivers_and_modes_go_through_h5py(stored, storage, reopen, reason):
    assert reason in agrees_with_h5py(stored(X, {"libver": "latest"}, reopen, **storage))


def test_a_file_object_goes_through_h5py(stored):
    with open(stored(X).file.filename, "rb") as raw, h5py.File(raw) as file:
        assert "fileobj driver" in agrees_with_h5py(file["x"])


def test_unflushed_writes_are_seen(stored):
    dataset = stored(X, reopen={"mode": "r+"}, **GZIP)
    dataset[3] = -1
    same(NDArrayIter(dataset, rows=[3]).next().data[0], np.full((1, 8), -1))


@pytest.mark.parametrize("storage", [{}, GZIP])
def test_an_external_link_is_read_from_its_own_file(stored, storage):
    link = h5py.ExternalLink(stored(X, **storage).file.filename, "x")
    assert FAST in agrees_with_h5py(stored(lambda file: file.update(x=link)))


@pytest.mark.parametrize("offset", [0, 4])
def test_twelve_bit_integers_go_through_h5py(stored, offset):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(offset)
    assert "needs converting" in agrees_with_h5py(stored(low_level(kind, values=-X)))


def test_bfloat16_goes_through_h5py(stored):
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    assert "needs converting" in agrees_with_h5py(stored(low_level(kind, values=X.astype("f4"))))


def test_space_padded_strings_lose_their_padding(stored):
    kind = h5py.h5t.FORTRAN_S1.copy()
    kind.set_size(5)
    dataset = stored(low_level(kind, values=np.array([b"ab", b"c"], "S5")))
    assert NDArrayIter(dataset, batch_size=2).next().data[0].tolist() == ["ab", "c"]


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), h5py.string_dtype("ascii"), "S6"])
def test_strings_come_as_str(stored, dtype):
    dataset = stored(np.array([[b"a", "é".encode()], [b"", b"four"]], dtype))
    assert NDArrayIter(dataset, batch_size=2).next().data[0].tolist() == [["a", "é"], ["", "four"]]


def test_external_compact_and_virtual_storage_go_through_h5py(stored, tmp_path):
    external = stored(X, external=[(str(tmp_path / "raw"), 0, X.nbytes)])
    assert "external files" in agrees_with_h5py(external)
    compact = low_level(h5py.h5t.STD_I32LE, prepare=lambda p: p.set_layout(h5py.h5d.COMPACT))
    assert "compact" in agrees_with_h5py(stored(compact))
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(stored(X))
    assert "virtual" in agrees_with_h5py(stored(lambda f: f.create_virtual_dataset("x", layout)))


@pytest.mark.parametrize("storage", [{}, GZIP])
def test_a_dataset_never_written_reads_as_its_fill_value(stored, storage):
    dataset = stored(
        None, {"userblock_size": 512}, shape=X.shape, dtype="i4", fillvalue=7, **storage
    )
    assert "never been written" in agrees_with_h5py(dataset)


def test_hidden_and_reordered_filters_go_through_h5py(stored):
    assert "scaleoffset" in agrees_with_h5py(stored(X, scaleoffset=0, **GZIP))
    backwards = low_level(h5py.h5t.STD_I32LE, (4, 3), lambda p: (p.set_deflate(4), p.set_shuffle()))
    assert "h5py, because its chunks are gzip + shuffle" in agrees_with_h5py(stored(backwards))


@pytest.mark.parametrize("maxshape", [(30, None), (None, 8), (None, None), (99, 20)])
def test_unlimited_axes_are_read_rightly(stored, maxshape):
    route = agrees_with_h5py(stored(X, {"libver": "latest"}, maxshape=maxshape, **GZIP))
    assert (FAST in route) == (maxshape != (30, None))


@pytest.mark.parametrize("fill_time", [h5py.h5d.FILL_TIME_IFSET, h5py.h5d.FILL_TIME_NEVER])
@pytest.mark.parametrize("shuffle", [False, True])
def test_missing_chunks_read_as_h5py_reads_them(stored, fill_time, shuffle):
    def write(file):
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk((4, 3))
        if shuffle:
            properties.set_shuffle()
        properties.set_deflate(4)
        properties.set_fill_value(np.array(70_000, "i4"))
        properties.set_fill_time(fill_time)
        space = h5py.h5s.create_simple(X.shape)
        made = h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, properties)
        h5py.Dataset(made)[8:16, :3] = X[8:16, :3]

    assert FAST in agrees_with_h5py(stored(write))


@pytest.mark.parametrize("mask", [1, 2, 3])
def test_a_chunks_filter_mask_is_honoured(stored, mask):
    def write(file):
        file.create_dataset("x", data=X, shuffle=True, **GZIP)

    dataset = stored(write, reopen={"mode": "r+"})
    path, raw = dataset.file.filename, X[:4, :3].copy().view("u1").reshape(-1, 4)
    raw = (raw if mask & 1 else raw.T).tobytes()
    dataset.id.write_direct_chunk((4, 3), raw if mask & 2 else zlib.compress(raw), mask)
    dataset.file.close()
    with h5py.File(path) as file:
        same(file["x"][4:8, 3:6], X[:4, :3])
        assert FAST in agrees_with_h5py(file["x"])


def test_edge_chunks_stored_raw_are_read_rightly(stored):
    def prepare(properties):
        properties.set_deflate(4)
        # h5py does not wrap this call. Its extension module leads to the library that it uses.
        set_options = ctypes.CDLL(h5py.defs.__file__).H5Pset_chunk_opts
        assert set_options(ctypes.c_int64(properties.id), ctypes.c_uint(2)) >= 0

    dataset = stored(low_level(h5py.h5t.STD_I32LE, (4, 3), prepare), {"libver": "latest"})
    assert dataset.id.read_direct_chunk((28, 0))[1][:12] == X[28, :3].tobytes()
    assert FAST in agrees_with_h5py(dataset)


@pytest.mark.parametrize("dtype", ["i2", "i4", "f8"])
def test_a_checksum_before_the_other_filters_is_decoded_as_netcdf_writes_it(stored, dtype):
    def prepare(properties):
        properties.set_fletcher32(), properties.set_shuffle(), properties.set_deflate(4)

    kind = h5py.h5t.py_create(np.dtype(dtype))
    assert FAST in agrees_with_h5py(stored(low_level(kind, (4, 3), prepare)))


@pytest.mark.parametrize("size", [1, 2, 719, 2048, 2049, 300_001])
@pytest.mark.parametrize("fill", [0, 255, None])
def test_checksums_agree_with_libhdf5s(stored, size, fill):
    x = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    x = x if fill is None else np.full_like(x, fill)
    assert FAST in agrees_with_h5py(stored(x, chunks=(1, size), fletcher32=True))


def test_chunks_that_lzf_could_not_shrink_stay_on_the_fast_path(stored):
    noise = np.random.default_rng(0).integers(0, 256, (20, 100), np.uint8)
    dataset = stored(noise, chunks=(5, 100), compression="lzf")
    assert dataset.id.get_chunk_info(0).filter_mask == 1
    same((it := NDArrayIter(dataset, batch_size=20)).next().data[0], noise)
    assert decodes(it) == 4 and FAST in it.explain()


def test_a_type_that_numpy_lacks_is_refused_by_name(stored):
    kind = h5py.h5t.IEEE_F64LE.copy()
    kind.set_size(32), kind.set_precision(256), kind.set_fields(255, 236, 19, 0, 236)
    dataset = stored(
        lambda file: h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((3,)))
    )
    with pytest.raises(TypeError, match=r"dataset '/x' of .* a type that numpy lacks"):
        NDArrayIter(dataset)


def test_the_family_driver_goes_through_h5py(tmp_path):
    options = {"name": str(tmp_path / "%d.h5"), "driver": "family", "memb_size": 1024}
    with h5py.File(mode="w", **options) as file:
        file["x"] = X
    with h5py.File(**options) as file:
        assert "family driver" in agrees_with_h5py(file["x"])


@pytest.mark.parametrize(
    ("blocked", "says"),
    [
        ([], "fast path"),
        (["imagecodecs"], "pip install imagecodecs"),
        (
            ["imagecodecs", "hdf5plugin"],
            "OSError Cannot read dataset '/x' of .*pip install hdf5plugin",
        ),
    ],
)
def test_optional_codecs_are_used_if_they_are_there(stored, blocked, says):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(sys.argv[2:]))
        import ndbatch
        try:
            it = ndbatch.NDArrayIter(ndbatch.open_hdf5(sys.argv[1], "x"), batch_size=30)
            print(it.explain(), it.next().data[0].sum())
        except OSError as error:
            print("OSError", error)
    """
    path = stored(X, **hdf5plugin.Zstd()).file.filename
    output = python(code, path, *blocked, HDF5_PLUGIN_PATH=path)  # netCDF4 puts its own there.
    assert re.search(says, output) and (len(blocked) == 2 or output.split()[-1] == str(X.sum()))


def test_many_threads_can_fetch_chunks_through_h5py(stored):
    x = np.random.default_rng(0).integers(0, 9, (3000, 4096), np.uint8)
    dataset = stored(x, None, {"mode": "r+"}, chunks=(2, 4096), compression=1)
    it = NDArrayIter(dataset, None, 500, True, num_workers=8)
    for batch in it.repeat(10):
        assert np.array_equal(batch.data[0], x[batch.index])
