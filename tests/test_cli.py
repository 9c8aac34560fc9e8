import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, open_hdf5
from ndbatch.cli import main
from tests.sources.hdf5.test_values import REAL
from tests.support import python, write_csr, write_vlen


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((25_600, 32), "f4"), chunks=(256, 32), compression=1)
        file.create_dataset("g/odd", data=np.arange(9), scaleoffset=0)
        file["g/scalar"], file["g/loop"], file["gone"] = 1, file["g"], h5py.SoftLink("/nowhere")
        write_csr(file, "m", scipy.sparse.eye(5, format="csr"))
    return str(tmp_path / "a.h5")


def entries(capsys):
    blocks = re.split(r"\n(?! )", capsys.readouterr().out.strip())
    return dict(block.split("\n", 1) for block in blocks)


def test_inspect_describes_every_dataset(path, capsys):
    assert main(["inspect", path, "--buffer-bytes", "819200", "--batch-size", "64"]) == 0
    found = entries(capsys)
    assert list(found) == ["/g/odd", "/g/scalar", "/m", "/x"]
    assert "(25600, 32) float32, chunks (256, 32), gzip" in found["/x"]
    assert re.search(r"fast path.*in a scratch file, so each chunk is decoded once", found["/x"])
    assert "through h5py, because its chunks are scaleoffset" in found["/g/odd"]
    assert "cannot be batched" in found["/g/scalar"]
    assert "indptr: (6,) int32" in found["/m"] and "(5, 5) float64" in found["/m"]


def test_a_key_and_time_measure_one_dataset(path, capsys):
    assert main(["inspect", path, "x", "--time"]) == 0
    ((key, text),) = entries(capsys).items()
    assert key == "/x" and re.search(r"[\d,]+ rows a second over 25,600 of 25,600 rows", text)


@pytest.mark.once
def test_a_bad_path_or_key_gets_one_line_and_a_failure(path, tmp_path):
    commands = [sys.executable, "-m", "ndbatch"], [Path(sys.executable).with_name("ndbatch")]
    cut = tmp_path / "cut.h5"
    cut.write_bytes(Path(path).read_bytes()[:3000])
    for arguments, says in [
        (["none.h5"], "No such file"),
        ([tmp_path], "directory"),
        ([__file__], "not an HDF5 file"),
        ([cut], "truncated"),
        ([path, "y"], "['g', 'gone', 'm', 'x']"),
    ]:
        command, _ = commands = commands[::-1]
        done = subprocess.run([*command, "inspect", *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert str(arguments[0]) in done.stderr and says in done.stderr


@pytest.mark.skipif(not REAL, reason="the real files in ../shared/hdf5 are absent")
def test_every_real_file_can_be_inspected(capsys):
    for real in REAL:
        assert main(["inspect", str(real), "--time"]) == 0
        assert "measured:" in capsys.readouterr().out


def test_odd_members_do_not_hide_the_rest(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[b"caf\xe9"], file["loop"], file["half/codes"], file["z"] = (
            [1],
            h5py.SoftLink("/loop"),
            [1],
            [1],
        )
        file["half"].attrs["encoding-type"] = "categorical"
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0
    assert sum("fast path" in text for text in entries(capsys).values()) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.once
def test_a_files_names_stay_text(tmp_path, encoding):
    names = ["esc\x1b[2J", "new\n  exact shuffle: fake", "漢", "\u202eback", "\x9b2J"]
    with h5py.File(tmp_path / "a\x1b.h5", "w") as file:
        for name in names:
            file[name] = np.zeros(2, [(name, "f4")])
            file[f"g/{name}/codes"], file[f"g/{name}/categories"] = [0], [name]
            file[f"g/{name}"].attrs["encoding-type"] = "categorical"
    code = "import sys; from ndbatch.cli import main; sys.stderr = sys.stdout; main(sys.argv[1:])"
    for key, shuffles in (("/", 10), ("no\x1bne", 0)):
        lines = python(
            code, "inspect", tmp_path / "a\x1b.h5", key, PYTHONIOENCODING=encoding
        ).split("\n")
        assert all(line.isprintable() for line in lines) and "\\x1b[2J" in "".join(lines)
        assert sum(line.startswith("  exact shuffle") for line in lines) == shuffles


def test_like_groups_and_like_files_are_folded(tmp_path, capsys):
    for number in range(5):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for demo in range(20):
                file[f"data/demo_{demo}/actions"] = np.zeros((demo + 1, 7), "f4" if demo else "f8")
                file[f"data/demo_{demo}/obs/state"] = np.zeros(demo + 1)
            file.update({f"obs/{name}": [1] for name in ("age", "sex", "site", "batch")})
    assert main(["inspect", str(tmp_path / "*.h5")]) == 0
    header, _, rest = capsys.readouterr().out.partition("\n")
    assert header == f"'{tmp_path}/0.h5' and 4 files like it"
    keys = [line for line in rest.splitlines() if line.startswith("/")]
    assert keys == [
        *(f"/data/demo_{n}/{key}" for n in "0*" for key in ("actions", "obs/state")),
        *(f"/obs/{name}" for name in ("age", "batch", "sex", "site")),
    ]
    assert f"95 alike, of 2 to 20 rows, and {5 * sum(range(2, 21)):,} in all" in rest


def test_what_is_packed_otherwise_or_of_another_width_is_not_folded(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(1, 6):
            file.create_dataset(f"t{n}", data=[1]).attrs["scale_factor"] = n
            write_csr(file, f"m{n}", scipy.sparse.csr_matrix((2, n)))
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0 and len(entries(capsys)) == 10


def test_category_names_and_packing_are_shown_and_no_index_is_built(tmp_path, capsys, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"kind/codes": [0], "kind/categories": [f"k{n}" for n in range(20)]})
        file["kind"].attrs["encoding-type"] = "categorical"
        file.create_dataset("t", data=[1], compression=1).attrs["scale_factor"] = 0.5
        file.create_dataset("u", data=[1], chunks=(1,))
        write_csr(file, "m", scipy.sparse.eye(5, format="csr"), compression=1)
        write_vlen(file, "v", [[1], [2, 3]])
    routes = {key: NDArrayIter(open_hdf5(tmp_path / "a.h5", key)).explain() for key in "tumv"}
    for name in ("locate_chunks", "RaggedDataset", "MatrixSource", "CategoricalSource"):
        monkeypatch.setattr(f"ndbatch.sources.hdf5.open.{name}", None)
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0
    found = entries(capsys)
    assert "categories: ['k0', 'k1'," in found["/kind"] and "and 8 more" in found["/kind"]
    assert "packing: scale_factor=0.5" in found["/t"]
    for key, explained in routes.items():
        assert explained.partition(": HDF5")[2].split(";")[0] in found[f"/{key}"]
