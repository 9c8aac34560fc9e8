"""Every file that rows come from is watched, however it was opened."""

import gzip
import io
import os
import shutil
import warnings

import h5py
import numpy as np
import pytest

from ndbatch import DataLoader, NDArrayIter, open_hdf5
from ndbatch.cli import main
from ndbatch.sources import hdf5
from tests.support import python, same

X = np.arange(1, 1 + 4000 * 64, dtype=np.float32).reshape(4000, 64)
STORAGE = [{}, {"chunks": (100, 64)}, {"chunks": (100, 64), "compression": 1}]


def rest_is_right(it):
    for batch in it:
        same(batch.data[0], X[batch.index])


def started(dataset):
    it = NDArrayIter(dataset, batch_size=50, buffer_bytes=50_000, num_workers=0)
    it.next()
    return it


def halve(path):
    os.truncate(path, os.path.getsize(path) // 2)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(
    "how", ["r+", "swmr", "stdio r+", "file object", "file object r+", "bytes"]
)
def test_a_file_cut_short_is_an_error_however_it_is_open(tmp_path, storage, how):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, **storage)
    mode = "r+" if how.endswith("r+") else "r"
    with io.BytesIO(path.read_bytes()) if how == "bytes" else open(path, f"{mode}b") as stream:
        options = {"swmr": {"swmr": True}, "stdio r+": {"driver": "stdio"}}.get(how, {})
        with h5py.File(
            stream if how.startswith(("file", "bytes")) else path, mode, **options
        ) as file:
            it = started(file["x"])
            stream.truncate(len(path.read_bytes()) // 2) if how == "bytes" else halve(path)
            with pytest.raises(OSError, match=r"'/x'.* has shrunk"):
                rest_is_right(it)


@pytest.mark.parametrize("how", ["path", "swmr", "file object"])
def test_a_read_only_file_that_was_cut_before_the_iterator_is_refused(tmp_path, how):
    with h5py.File(path := tmp_path / "a.h5", "w", libver="latest") as file:
        file["x"] = X.astype("S9")
    with (
        open(path, "rb") as stream,
        h5py.File(stream if how == "file object" else path, swmr=how == "swmr") as file,
    ):
        dataset = file["x"]
        halve(path)
        with pytest.raises(OSError, match="has shrunk"):
            NDArrayIter(dataset)


def test_text_in_a_writable_file_outlasts_a_deletion_and_new_metadata(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(x=["a", "bc"], old=X)
        file.flush()
        it = NDArrayIter(file["x"], None, 2)
        del file["old"]
        file.flush()
        file.create_group("g")
        assert it.next().data[0].tolist() == ["a", "bc"]


def test_a_compressed_stream_is_not_decoded_again_to_be_measured(stored, monkeypatch):
    with open(stored(X).file.filename, "rb") as plain:
        stream = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(plain.read(), 1)))
    with h5py.File(stream) as file:
        dataset, seeks, seek = file["x"], [], gzip.GzipFile.seek
        it = started(dataset)
        monkeypatch.setattr(gzip.GzipFile, "seek", lambda *a: seeks.append(a[2:]) or seek(*a))
        rest_is_right(it)
    assert seeks and (os.SEEK_END,) not in seeks


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("grows_again", [False, True])
def test_a_writable_file_may_rightly_shrink(tmp_path, storage, grows_again):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, **storage)
        file["old"] = X
    with h5py.File(path, "r+") as file:
        it, before = started(file["x"]), os.path.getsize(path)
        del file["old"]
        file.flush()
        assert os.path.getsize(path) < before
        if grows_again:
            kept = file.create_dataset("new", (2000,), "f4")
            kept[0] = 1  # libhdf5 counts this before it writes it.
            assert os.path.getsize(path) < file.id.get_filesize()
        rest_is_right(it)


def write_virtual(folder, names=("s0.h5", "s1.h5"), **storage):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for number, name in enumerate(names):
        rows = slice(2000 * number, 2000 * number + 2000)
        layout[rows] = h5py.VirtualSource(name, "x", (2000, 64))
        with h5py.File(folder / os.path.basename(name), "w") as file:
            file.create_dataset("x", data=X[rows], **storage)
    with h5py.File(folder / "v.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    return folder / "v.h5"


@pytest.mark.parametrize("change", [halve, os.remove, lambda path: h5py.File(path, "w").close()])
@pytest.mark.parametrize("nested", [False, True])
def test_a_virtual_datasets_source_is_watched(tmp_path, change, nested):
    path = write_virtual(tmp_path)
    if nested:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("v.h5", "x", X.shape)
        with h5py.File(path := tmp_path / "outer.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
    it = started(open_hdf5(path, "x"))
    change(tmp_path / "s1.h5")
    with pytest.raises(
        OSError, match=r"'/x'.*s1\.h5', which holds its values, (has shrunk|is gone)"
    ):
        rest_is_right(it)


def test_sources_are_found_after_a_chdir_and_may_move_once_they_are_open(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    write_virtual(folder)
    monkeypatch.chdir(folder)
    with h5py.File("v.h5") as file, warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.chdir("/")
        rest_is_right(it := started(file["x"]))
        folder.rename(tmp_path / "there")
        rest_is_right(it)
        halve(tmp_path / "there/s1.h5")
        with pytest.raises(OSError, match="has shrunk"):
            rest_is_right(it)


def test_a_source_that_many_mappings_share_is_followed_once(stored):
    def write(file):
        file["0"] = np.arange(4)
        for layer in range(1, 15):
            layout = h5py.VirtualLayout((4,), int)
            for row in range(4):
                layout[row] = h5py.VirtualSource(".", str(layer - 1), (4,))[row]
            file.create_virtual_dataset("x" if layer == 14 else str(layer), layout)

    # libhdf5 itself takes seconds to read it. To follow every mapping would take hours.
    assert "rows are lost" not in NDArrayIter(stored(write), None, 4).explain()


@pytest.mark.parametrize("name", ["s1.h5", "/moved/away/s1.h5"])
def test_sources_that_libhdf5_finds_give_no_warning(tmp_path, monkeypatch, name):
    path = write_virtual(tmp_path, ("s0.h5", name))
    monkeypatch.chdir("/")
    with warnings.catch_warnings(), h5py.File(tmp_path / "s0.h5", "r+"):
        warnings.simplefilter("error")
        rest_is_right(started(open_hdf5(path, "x")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (os.remove, "its source file 's1.h5' is missing"),
        (halve, "s1.h5' cannot be opened"),
        (lambda path: h5py.File(path, "w").close(), "s1.h5' has no 'x'"),
    ],
)
def test_rows_that_would_read_as_fill_values_are_an_error(tmp_path, capsys, change, message):
    path = write_virtual(tmp_path)
    change(tmp_path / "s1.h5")
    with h5py.File(path) as file:
        for it in (NDArrayIter(open_hdf5(path, "x"), None, 1000), DataLoader(file["x"], 1000)):
            batches = [it.next(), it.next()]
            same(np.concatenate([np.reshape([*b], (1000, 64)) for b in batches]), X[:2000])
            with pytest.raises(OSError, match=f"Cannot read .*'/x'.*{message}.*rows="):
                it.next()
    assert main(["inspect", str(path)]) == 0 and message in capsys.readouterr().out


def test_the_rows_between_those_of_a_missing_source_can_be_read(stored):
    def write(file):
        file["there"], layout = [1, 2, 3], h5py.VirtualLayout((6,), int)
        layout[::2] = h5py.VirtualSource(".", "there", (3,))
        layout[1::2] = h5py.VirtualSource("gone.h5", "x", (3,))
        file.create_virtual_dataset("x", layout)

    same(NDArrayIter(dataset := stored(write), None, 3, rows=[0, 2, 4]).next().data[0], [1, 2, 3])
    with pytest.raises(OSError, match=r"'gone\.h5' is missing"):
        NDArrayIter(dataset, rows=[3]).next()


def test_a_new_interpreter_is_not_sent_to_a_source_that_has_been_replaced(tmp_path):
    with h5py.File(write_virtual(tmp_path)) as file:
        (dataset := file["x"])[...]
        assert hdf5.reduce(dataset)
        os.replace(shutil.copy(tmp_path / "s0.h5", tmp_path / "new.h5"), tmp_path / "s1.h5")
        with pytest.raises(TypeError, match=r"s1\.h5', a source of .* has been replaced"):
            hdf5.reduce(dataset)


def test_the_plugins_that_a_source_needs_are_loaded(tmp_path):
    path = write_virtual(tmp_path, **pytest.importorskip("hdf5plugin").Zstd())
    code = "import sys, ndbatch; print(ndbatch.open_hdf5(sys.argv[1], 'x').read().sum(dtype=int))"
    assert int(python(code, path)) == X.sum(dtype=int)


def test_a_virtual_dataset_that_draws_on_itself_is_refused(stored):
    def write(file):
        layout = h5py.VirtualLayout((4,), "i4")
        layout[:] = h5py.VirtualSource(".", "x", (4,))
        file.create_virtual_dataset("x", layout)

    with pytest.raises(ValueError, match="draws on itself"):
        NDArrayIter(stored(write))


def test_external_storage_is_watched(stored, tmp_path):
    raw = str(tmp_path / "values.bin")
    dataset = stored(X, external=[(raw, 0, X.nbytes)])
    it = started(dataset)
    halve(raw)
    with pytest.raises(OSError, match=r"values\.bin', which holds its values, has shrunk"):
        rest_is_right(it)
    rest_is_right(NDArrayIter(dataset, None, 500, rows=range(2000)))
    with pytest.raises(OSError, match=r"values\.bin' is too short"):
        NDArrayIter(dataset, rows=[2000]).next()


def test_a_dangling_external_link_names_the_missing_file(tmp_path, capsys):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"demo_0/x": [1], "m/data": [1], "m/indices": [0]})
        for key in ("demo_1", "m/indptr"):
            file[key] = h5py.ExternalLink("gone.h5", "/there")
    for key in ("demo_1", "demo_1/x", "demo_*/x", "m"):
        with pytest.raises((KeyError, ValueError), match=r"'/there' in the file 'gone\.h5'"):
            open_hdf5(path, key)
    assert main(["inspect", str(path)]) == 0 and "'gone.h5'" in capsys.readouterr().out
