"""A beginner's mistake gets an error that says what to do instead."""

import traceback

import h5py
import numpy as np
import pytest

import ndbatch
from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_array, view
from ndbatch.cli import main
from tests.support import python

X, Y = np.zeros((8, 2)), np.arange(8)


@pytest.mark.parametrize(
    ("make", "keyword", "hint"),
    [
        (NDArrayIter, "drop_last", "last_batch_handle='discard'"),
        (NDArrayIter, "last_batch", "last_batch_handle="),
        (NDArrayIter, "collate_fn", "transform="),
        (NDArrayIter, "sampler", "rows="),
        (NDArrayIter, "batchsize", "mean batch_size="),
        (NDArrayIter, "labels", "mean label="),
        (NDArrayIter, "nothing_like_it", r"'nothing_like_it'\.$"),
        (DataLoader, "last_batch_handle", "last_batch="),
        (DataLoader, "transform", r"\.transform\("),
        (DataLoader, "buffer_bytes", "Only NDArrayIter"),
        (DataLoader, "shufle", "mean shuffle="),
    ],
)
def test_a_keyword_that_is_not_there_names_its_replacement(make, keyword, hint):
    with pytest.raises(TypeError, match=hint):
        make(X, **{keyword: 1})


@pytest.mark.parametrize(
    ("attempt", "error", "hint"),
    [
        (lambda: NDArrayIter([np.zeros((3, 3))] * 8, Y), ValueError, r"np\.stack"),
        (lambda: NDArrayIter(X.T, Y), ValueError, r"view\(it, axis=1\)"),
        (lambda: NDArrayIter(ArrayDataset(X, Y)), TypeError, "is an ArrayDataset.*DataLoader"),
        (lambda: DataLoader(NDArrayIter(X), 4), TypeError, r"ndbatch\.torch\.DataLoader"),
        (lambda: NDArrayIter(X).next().shape, AttributeError, r"x, y = batch"),
        (lambda: NDArrayIter(X).next().cuda(), AttributeError, r"\.to\("),
        (lambda: ArrayDataset(X)[:4], TypeError, r"ArrayDataset\(rows\)"),
        (lambda: NDArrayIter(X.astype(str).astype(object), dtype=int).next(), TypeError, "encode"),
        (lambda: view(X).mean(), AttributeError, r"\.read\(\)"),
        (lambda: view(X).reshape(-1), AttributeError, r"\.map\(fn\)"),
        (lambda: view(X)[:, None], IndexError, r"\.map\("),
        (lambda: view(X).nothing, AttributeError, "no attribute 'nothing'$"),
    ],
)
def test_other_mistakes(attempt, error, hint):
    with pytest.raises(error, match=hint):
        attempt()


def test_a_whole_hdf5_file_is_no_dataset_without_a_sampler_of_its_keys(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
        with pytest.raises(TypeError, match=r"open_array\(path, key\)"):
            DataLoader(file, 4)
        assert DataLoader(file, 1, sampler=["x"], batchify_fn=list).next() == [file["x"]]


def test_a_text_table_is_pointed_to_pandas(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n")
    with pytest.raises(OSError, match="read_csv"):
        open_array(tmp_path / "x.csv")


def test_a_transform_that_expects_an_array_is_told_what_it_gets():
    with pytest.raises(TypeError) as raised:
        NDArrayIter(X, Y, transform=lambda x: x / 255).next()
    assert "['data', 'softmax_label']" in "".join(traceback.format_exception(raised.value))


def test_files_of_other_kinds_name_the_way_in(tmp_path):
    (tmp_path / "x.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(99))
    for number in (1, 2):
        np.save(tmp_path / f"{number}.npy", np.zeros((number, number)))
    for name, hint in {"x.png": "DataLoader", "": "glob", "*.npy": "axis=None"}.items():
        with pytest.raises((OSError, ValueError), match=hint):
            open_array(tmp_path / name)


def test_the_command_gives_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ndbatch {ndbatch.__version__}\n"


def test_a_door_that_was_not_imported_says_so():
    code = "import ndbatch\ntry: ndbatch.torch\nexcept AttributeError as error: print(error)"
    assert "Add `import ndbatch.torch`" in python(code)
