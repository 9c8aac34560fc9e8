"""`open_array` over local files: each format by its content, against numpy."""

import io
import os
import pickle
import re
import struct
import zipfile

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, concat, open_array, open_hdf5
from ndbatch.cli import main
from ndbatch.sources import npy
from tests.remote.files import DENSE, WRITERS, table
from tests.support import decodes, descriptors, python, same, traced_peak


def written(folder, kind, arrays):
    """Write each array under a name that says nothing of its format, and return their key."""
    return [WRITERS[kind](folder / f"part{n}.txt", x) for n, x in enumerate(arrays, 8)][-1]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_glob_joins_files_of_any_format_in_natural_order(kind, tmp_path):
    x = table(90)
    key = written(tmp_path, kind, np.split(x, [10, 50, 70]))
    for opener in (open_array, open_hdf5):
        joined = opener(tmp_path / "part*", key)
        assert list(joined.segments) == [10, 40, 20, 20] and joined.dtype == x.dtype
        same(pickle.loads(pickle.dumps(joined)).read(), x)


@pytest.mark.parametrize("kind", WRITERS)
def test_inspect_takes_the_same_paths(kind, tmp_path, server, capsys):
    written(tmp_path, kind, [table(100)] * 4)
    for path in (f"{tmp_path}/part*", f"{server.url}/part*"):
        assert main(["inspect", path, "--time"]) == 0
        text = capsys.readouterr().out
        assert "and 3 files like it" in text and "(100, 24) float32" in text
        assert "over 100 of 100 rows" in text


@pytest.mark.parametrize("kind", DENSE)
def test_axis_none_makes_each_array_a_row(kind, tmp_path):
    x = table(120).reshape(3, 40, 4, 6)
    volumes = open_array(tmp_path / "part*", written(tmp_path, kind, x), axis=None)
    assert volumes.shape == x.shape
    same(volumes[::-1, 5:30, 1].read(), x[::-1, 5:30, 1])
    same(volumes.windows(4, stride=4, episodes="rows").read(), x.reshape(30, 4, 4, 6))
    for batch in NDArrayIter(volumes, None, 2, True, buffer_bytes=0):
        same(batch.data[0], x[batch.index])


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "npy", "npz-compressed", "zarr2"])
def test_rows_of_unlike_shapes_are_chosen_but_not_batched(kind, tmp_path):
    rows = [table(5), table(7, seed=1), table(5, seed=2)]
    volumes = open_array(tmp_path / "part*", written(tmp_path, kind, rows), axis=None)
    assert len(volumes) == 3
    for got, expected in zip(volumes, rows, strict=True):
        same(got, expected)
    same(volumes[-2], rows[1])
    same(volumes[1, 2:4], rows[1][2:4])
    same(volumes[1:][[0]][0], rows[1])
    same(volumes[[2, 0]].read(), [rows[2], rows[0]])
    for attempt in (NDArrayIter, lambda v: v.read(), lambda v: NDArrayIter(v[:2])):
        with pytest.raises(ValueError, match=r"different shapes.*patches"):
            attempt(volumes)
    for attempt in (
        lambda v: v[:, :3],
        lambda v: v.windows(2, episodes=[3]).read(),
        lambda v: concat([v, v]).read(),
    ):
        with pytest.raises((IndexError, ValueError), match="different shapes"):
            attempt(volumes)


def test_scalars_are_rows_under_axis_none(tmp_path, server):
    zarr = pytest.importorskip("zarr")
    with h5py.File(tmp_path / "0", "w") as file:
        file["age"], file["name"] = 31, "Ada"
    np.savez(tmp_path / "1.npz", age=32)
    np.savez_compressed(tmp_path / "2.npz", age=33)
    zarr.open_array(str(tmp_path / "3"), path="age", shape=(), dtype=int, mode="w")[()] = 34
    for top in (tmp_path, server.url):
        same(open_array(f"{top}/*", "age", axis=None).read(), [31, 32, 33, 34])
        assert open_array(f"{top}/0", "name", axis=None).read().tolist() == ["Ada"]
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"is a scalar.*axis=None"):
            open_array(path, "age")


def test_a_sparse_matrix_is_not_one_row(tmp_path):
    with pytest.raises(ValueError, match=r"which is sparse. Leave axis out"):
        open_array(tmp_path / "part*", written(tmp_path, "h5ad", [table(9)]), axis=None)


def test_without_a_key_the_only_array_is_opened_or_all_are_listed(tmp_path):
    zarr = pytest.importorskip("zarr")

    def write(arrays):
        with h5py.File(tmp_path / "a", "w") as file:
            file.update(arrays)
        np.savez(tmp_path / "b.npz", **arrays)
        group = zarr.open_group(str(tmp_path / "c"), mode="w")
        for name, values in arrays.items():
            group[name] = values
        return sorted(tmp_path.iterdir())

    same(open_array(write({"g/x": np.arange(2)})).read(), [0, 1] * 3)
    for path in write({"g/x10": np.arange(2), "g/x9": np.arange(3)}):
        with pytest.raises(ValueError, match=r"holds 2 arrays.*key=: \['g/x9', 'g/x10'\]"):
            open_array(path)
        with pytest.raises(KeyError, match=r"has no 'g/y'.*x9"):
            open_array(path, "g/y")
        same(open_array(path, "g/x*").read(), [0, 1, 2, 0, 1])
        same(open_array(path, ["g/x10", "g/x9"]).read(), [0, 1, 0, 1, 2])
    for path in write({}):
        with pytest.raises(ValueError, match="holds no array"):
            open_array(path)


@pytest.mark.parametrize("fault", ["cut", "codec"])
def test_a_zarr_array_that_cannot_be_opened_is_not_left_out(fault, tmp_path, server, capsys):
    group = pytest.importorskip("zarr").open_group(str(tmp_path / "s"), mode="w")
    for name in "abc":
        group[f"{name}/x"] = np.arange(3)
    (path,) = [*tmp_path.glob("s/b/x/zarr.json"), *tmp_path.glob("s/b/x/.zarray")]
    text = path.read_text()
    path.write_text(text[:40] if fault == "cut" else re.sub('"(zstd|blosc)"', '"nosuch"', text))
    for place in (tmp_path / "s", f"{server.url}/s"):
        for key in ("*/x", "b/*", "b/x"):
            with pytest.raises(
                OSError, match="'b/x' of.*metadata" + ".*nosuch" * (fault == "codec")
            ):
                open_array(place, key)
        assert len(open_array(place, "[ac]/x")) == 6
        assert main(["inspect", str(place)]) == 0
        assert capsys.readouterr().out.count("exact shuffle") == 2


def test_another_formats_error_names_the_way_in(tmp_path):
    with pytest.importorskip("scipy.io").netcdf_file(tmp_path / "a", "w") as file:
        file.createDimension("time", 1)
    (tmp_path / "b").write_bytes(pickle.dumps([1]))
    scipy.sparse.save_npz(tmp_path / "c.npz", scipy.sparse.eye(3, format="csr"))
    with zipfile.ZipFile(tmp_path / "d", "w") as archive:
        archive.writestr("zarr.json", "{}")
    os.mkfifo(tmp_path / "e")
    (tmp_path / "f").mkdir()
    ways = {"a": "netCDF 3.*xarray", "b": "a pickle", "c.npz": "load_npz", "d": "For zarr, unzip"}
    for name, words in (ways | {"e": "device", "f": "directory"}).items():
        with pytest.raises((OSError, ValueError), match=words):
            open_array(tmp_path / name)
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    parquet.write_table(pyarrow.table({"x": [1]}), tmp_path / "g")
    with pytest.raises(OSError, match=r"Parquet.*pyarrow\.parquet\.read_table"):
        open_array(tmp_path / "g")


def test_a_path_or_an_open_file_in_the_wrong_place_is_refused(tmp_path):
    np.save(path := tmp_path / "x.npy", [1])
    for name in (path, str(path), "s3://bucket/x.npy"):
        with pytest.raises((TypeError, ValueError), match=r"open_array\(path, key\)"):
            NDArrayIter(name)
    with open(path, "rb") as stream, pytest.raises(TypeError, match="Pass a path"):
        open_array(stream)


def test_a_zarr_store_without_zarr_says_what_to_install(tmp_path):
    (tmp_path / "zarr.json").write_text("{}")
    code = """
        import sys, ndbatch
        sys.modules["zarr"] = None
        try:
            ndbatch.open_array(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    assert "`pip install zarr`" in python(code, tmp_path)


@pytest.mark.parametrize("kind", ["npy", "npz", "npz-compressed", "zarr2"])
def test_a_file_that_is_saved_again_is_an_error(kind, tmp_path):
    x = table(500)
    rows = open_array(tmp_path / "part8.txt", written(tmp_path, kind, [x]))
    it = NDArrayIter(rows, None, 100, buffer_bytes=0)
    if kind == "zarr2":
        os.rename(tmp_path / "part8.txt", tmp_path / "moved")
    written(tmp_path, kind, [x[:20]])
    for attempt in (lambda: list(it), rows.read):
        with pytest.raises(OSError, match=r"changed|replaced"):
            attempt()


# numpy's own files.

ARRAYS = [
    np.arange(12, dtype=">i4").reshape(4, 3),
    np.array(["a", "bcé"]),
    np.array([b"a", b"bc"]),
    np.array([True, False]),
    np.array(["2020-01-01"], "M8[D]"),
    np.array([(1, (2, 3))], [("漢", "i2"), ("b", "f4", 2)]),
    np.ones(2, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    np.ones((2, 0)),
    np.ones((0, 3)),
]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("x", ARRAYS, ids=lambda x: f"{x.shape} {x.dtype.str}")
def test_whatever_numpy_saves_is_read(x, tmp_path, server):
    np.save(tmp_path / "a.npy", x)
    np.savez(tmp_path / "b.npz", x)
    np.savez_compressed(tmp_path / "c.npz", x)
    for path in tmp_path.iterdir():
        for place in (path, server.url_of(path)):
            same(found := open_array(place).read(), x)
            assert found.dtype.names == x.dtype.names and found.dtype.kind == x.dtype.kind


def with_header(text, values=b"", version=b"\1\0"):
    length = struct.pack("<H" if version == b"\1\0" else "<I", len(text))
    return b"\x93NUMPY" + version + length + text.encode() + values


def header(shape="(2,)", descr="'<i2'"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n"


BAD = {
    "magic alone": b"\x93NUMPY",
    "cut header": with_header(header())[:30],
    "cut values": with_header(header(), b"\0" * 3),
    "two arrays": with_header(header(), b"\0" * 4) * 2,
    "a petabyte": with_header(header("(1000000000000000,)"), b"\0" * 4),
    "overflow": with_header(header(f"({2**62}, {2**62}, 0)")),
    "negative": with_header(header("(-1, -2)"), b"\0" * 4),
    "many axes": with_header(header(str((1,) * 200)), b"\0" * 2),
    "long header": b"\x93NUMPY\2\0\xff\xff\xff\xff" + b" " * 100,
    "deep header": with_header("(" * 9000),
    "code": with_header(header("__import__('os').abort()")),
    "huge dtype": with_header(header("(1,)", "'<U999999999999'")),
    "version": with_header(header(), b"\0" * 4, b"\x09\0"),
}


@pytest.mark.parametrize("packing", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_header_is_refused_in_little_memory(name, packing, tmp_path):
    (path := tmp_path / "bad").write_bytes(BAD[name])
    if packing is not None:
        with zipfile.ZipFile(path, "w", packing) as archive:
            archive.writestr("x.npy", BAD[name])
    with traced_peak() as peak, pytest.raises(OSError, match=r"bad'.*header.*Save"):
        open_array(path)
    assert peak[0] < 2**22


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_right_or_refused(save, tmp_path):
    save(stream := io.BytesIO(), x=(x := np.arange(50)))
    whole, refused = stream.getvalue(), 0
    ends = [*range(70), *range(len(whole) - 80, len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 0xFF]) + whole[n + 1 :] for n in ends]
    for number, data in enumerate([whole[:n] for n in range(0, len(whole), 7)] + flipped):
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            same(open_array(path, "x").read(), x)
        except (KeyError, OSError) as error:
            refused += 1
            assert str(path) in str(error)
    assert refused > len(whole) // 7


def test_a_compressed_member_is_held_to_its_checksum(tmp_path):
    np.savez_compressed(
        path := tmp_path / "x.npz", x=np.frombuffer(np.random.default_rng(0).bytes(10**5), "u1")
    )
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match=r"damaged.*CRC"):
        open_array(path).read()


class Aborts:
    def __reduce__(self):
        return os.abort, ()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_no_pickle_is_loaded(save, tmp_path, capsys):
    for x in (np.array([Aborts()]), np.array([(Aborts(),)], [("a", object)])):
        with open(path := tmp_path / "x", "wb") as file:
            save(file, x)
        with pytest.raises(TypeError, match=r"Python objects.*no pickle is loaded"):
            open_array(path)
        assert main(["inspect", str(path)]) == 0 and "no pickle" in capsys.readouterr().out


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_a_compressed_member_is_decoded_once_as_a_stream(shuffle, tmp_path):
    x = np.arange(80_000, dtype="f4").repeat(250).reshape(-1, 250)
    archive = zipfile.ZipFile(tmp_path / "x", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("x.npy", "w") as member:
        np.save(member, x)
    with traced_peak() as peak:
        it = NDArrayIter(open_array(tmp_path / "x"), None, 500, shuffle, buffer_bytes=2**21)
        assert all((batch.data[0][:, -1] == batch.index).all() for batch in it)
    assert decodes(it) == 1 and peak[0] < 1.25 * 2**21 + 32e6 < x.nbytes / 2


def test_many_files_take_no_descriptors_and_only_so_many_maps(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "MOST_MAPS", len(npy._MAPPED) + 20)
    x, before = table(120), descriptors()
    written(tmp_path, "npy", np.split(x, 40))
    it = NDArrayIter(open_array(tmp_path / "*"), None, 16, True)
    assert descriptors() <= before
    for batch in it:
        same(batch.data[0], x[batch.index])
