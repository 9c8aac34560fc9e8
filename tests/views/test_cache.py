"""A cache never gives a wrong value, piles up leftovers or hangs."""

import errno
import os
import pickle
import pty
import shutil
import signal
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, Ragged, concat, open_hdf5, view
from tests.support import (
    Lazy,
    descriptors,
    python,
    same,
    settled_descriptors,
    to_numpy,
    traced_peak,
    write_csr,
)

X = np.random.default_rng(0).integers(0, 9, (30_000, 32)).astype(np.float32)


def write(path, values=X):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(300, 32), compression=1)
        write_csr(file, "m", scipy.sparse.csr_matrix(values[:500]), compression=1)


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "x.h5")
    return tmp_path / "x.h5"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "scratch" / "copies"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "lock")


def start(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_a_copy_is_decoded_once_and_found_again(source, folder, unbatched):
    rows, before = np.random.default_rng(0).integers(0, len(X), 20_000), settled_descriptors()
    for _ in range(2):
        chosen = open_hdf5(source, "x")[rows][:, 4:].astype("i1")
        copy = pickle.loads(pickle.dumps(chosen.cache(folder)))
        assert (copy.shape, copy.dtype, copy.segments) == (chosen.shape, "i1", None)
        same(copy[7], X[rows[7], 4:])
        assert descriptors() == before
        for shuffle in (True, "chunks"):
            with NDArrayIter(copy, None, 999, shuffle, seed=0, buffer_bytes=1000) as it:
                same(it.idx, NDArrayIter(rows, None, 999, True, seed=0).idx)
                for batch in it:
                    same(batch.data[0], X[rows[batch.index], 4:])
    assert unbatched.chunks_decoded == 100


def test_a_copy_keeps_names_codes_and_segments(folder):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2], "b": [0.5, 1], "c": pandas.Categorical(["x", None])})
    table = concat([frame, frame[::-1]])
    numbers, codes = (table[key].cache(folder, key="v1") for key in (["b", "a"], "c"))
    assert (numbers.columns, numbers.segments, codes.categories) == (["b", "a"], (2, 2), ["x"])
    assert (numbers["a"].read().tolist(), codes.read().tolist()) == ([1, 2, 2, 1], [0, -1, -1, 0])


def test_a_copy_keeps_scipys_class(folder):
    copy = view(scipy.sparse.csr_array(X[:9])).cache(folder, key="v1")
    assert type(NDArrayIter(copy).next().data[0]) is type(copy[:0].read()) is scipy.sparse.csr_array


def test_other_views_of_one_source_get_other_copies(source, folder):
    x, long = open_hdf5(source, "x")[:2000], np.arange(2000) ** 2 % 2000
    other = np.where(np.arange(2000) == 1000, 1, long)
    for key in (np.s_[:5], np.s_[5:10], np.s_[:5, ::-1], long, other, long > 9, long > 10):
        same(x[key].cache(folder).read(), X[:2000][key])
    same(open_hdf5(source, "x", axis=1)[:5].cache(folder).read(), X.T[:5])
    same(open_hdf5(source, "m")[:5].cache(folder).read(), X[:5])
    with h5py.File(source) as file:
        same(view(file["m"])[:, 3].cache(folder).read(), X[:500, 3])


@pytest.mark.parametrize("rows", [len(X), 900])
def test_a_changed_source_replaces_its_copy(source, folder, rows):
    old = open_hdf5(source, "x")
    running, stale = NDArrayIter(old.cache(folder), None, 100), old.cache(folder)
    count = len(files(folder))
    write(source, -X[:rows])
    with pytest.raises(OSError, match=r"open_array\(\) again"):
        old.cache(folder)
    same(open_hdf5(source, "x").cache(folder).read(), -X[:rows])
    assert len(files(folder)) == count
    with pytest.raises(OSError, match=r"replaced. Call .cache\(\) again"):
        stale.read()
    same(np.concatenate([batch.data[0] for batch in running]), X)


def test_the_sources_of_a_virtual_dataset_count_as_its_files(source, folder, tmp_path):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("x.h5", "x", X.shape)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("inner", layout)
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(".", "inner", X.shape)
        file.create_virtual_dataset("x", layout)
    for values in (X, -X):
        write(source, values)
        same(open_hdf5(tmp_path / "all.h5", "x").cache(folder).read(), values)


def test_what_cannot_be_watched_needs_a_key(source, folder):
    with h5py.File(source, "r+") as file:
        for value in (X, file["x"], concat([X, X])):
            with pytest.raises(ValueError, match="Pass key="):
                view(value).cache(folder)


def test_a_copy_is_named_by_all_values_in_memory_and_by_16_rows_of_any_other(folder):
    edited = X.copy()
    edited[1, 1] += 1  # It is in none of the 16 rows.
    labels = [np.array([name, "b"], object) for name in ("a", "c")]
    for one, other in [
        (X, edited),
        (scipy.sparse.csr_matrix(X[:50]), scipy.sparse.csr_matrix(edited[:50])),
        (concat([Lazy(X), X[:50]]), concat([Lazy(X), edited[:50]])),
        (np.ma.masked_equal([1.0, 2.0], 1), np.ma.masked_equal([1.0, 2.0], 2)),
        (Lazy(X), Lazy(-X)),
        (range(5), range(1, 6)),
        tuple(view(each).encode(["a", "b", "c"]) for each in labels),
    ]:
        for value in (one, other):
            same(view(value).cache(folder, key="a").read(), to_numpy(view(value).read()))
    copies = len(list(folder.iterdir()))
    same(view(X.copy()).cache(folder, key="a").read(), X)
    same(view(Lazy(edited)).cache(folder, key="a").read(), X)  # The key is the user's promise.
    assert len(list(folder.iterdir())) == copies
    same(view(Lazy(edited)).cache(folder, key="b").read(), edited)


def test_a_writable_dataset_and_a_table_are_named_by_their_values(stored, folder):
    dataset, pandas = stored(X[:9], None, {"mode": "r+"}), pytest.importorskip("pandas")
    for number in (1, 2):
        dataset[0], frame = number, pandas.DataFrame({"a": [number], "b": [0.5], "c": ["text"]})
        for each in (view(dataset), view(frame)["a"], view(frame)[["a", "b"]]):
            same(each.cache(folder, key="v1").read(), each.read())


@pytest.mark.parametrize("key", ["x", "m"])
def test_a_copy_that_was_written_to_is_never_served(source, folder, key):
    expected = open_hdf5(source, key).read()
    for name in ["values.bin"] + ["indices.bin", "lengths.bin"] * (key == "m"):
        it = NDArrayIter(open_hdf5(source, key).cache(folder), None, 10)
        with next(folder.glob(f"*/{name}")).open("r+b") as file:
            file.write(bytes(64))
        if name != "lengths.bin":  # Those are in memory by now.
            with pytest.raises(OSError, match=r"written to. Call .cache\(\) again"):
                it.next()
        assert (open_hdf5(source, key).cache(folder).read() != expected).sum() == 0


def test_joined_windows_of_other_episodes_are_another_view(folder):
    series = view(np.arange(100))
    one, other = (
        concat([series[:50].windows(4, pad=(3, 0)), series[50:].windows(4, pad=(3, 0), episodes=e)])
        for e in ([20, 30], [30, 20])
    )
    assert one != other
    for each in (one, other):
        same(each.mask.cache(folder, key="v1").read(), each.mask.read())


def test_one_key_keeps_apart_what_can_be_told_apart(folder, tmp_path):
    zarr, pandas = pytest.importorskip("zarr"), pytest.importorskip("pandas")
    np.save(tmp_path / "x.npy", X[:8])
    mapped, frame = np.load(tmp_path / "x.npy", mmap_mode="r"), pandas.DataFrame(X[:4, :2])
    for name, rows in (("a", X[:4]), ("b", X[4:8])):
        zarr.save(str(tmp_path / name), rows)
    stores = [zarr.open(str(tmp_path / name), mode="r") for name in "ab"]
    for value in (mapped[:4], mapped[4:], *stores, frame, frame[[1, 0]], frame[0], frame[1]):
        same(view(value).cache(folder, key="v1").read(), np.asarray(value))


@pytest.mark.parametrize("key", ["x", "m"])
@pytest.mark.parametrize("damage", ["cut", "empty", "remove", "garble"])
def test_a_damaged_copy_is_built_again(source, folder, key, damage):
    expected = open_hdf5(source, key).read()
    for place in range(len(files(folder)) if open_hdf5(source, key).cache(folder) else 0):
        copy, path = open_hdf5(source, key).cache(folder), files(folder)[place]
        if damage == "remove":
            path.unlink()
        elif damage == "garble":
            path.write_bytes(path.read_bytes().replace(b'"format": 1', b'"format": 2') + b"  ")
        else:
            os.truncate(path, (path.stat().st_size - 4) * (damage == "cut"))
        with pytest.raises(OSError, match=r"Call .cache\(\) again"):
            copy.read()
        assert (open_hdf5(source, key).cache(folder).read() != expected).sum() == 0
    assert place > 0


def test_a_copy_that_is_cut_under_an_iterator_is_an_error_and_no_crash(source, folder):
    ragged = view(Ragged([range(n) for n in range(200)]))
    for each in (open_hdf5(source, "x"), open_hdf5(source, "m"), ragged):
        it = NDArrayIter(each.cache(folder, key="v1"), None, 10, True)
        for path in folder.glob("*/values.bin"):
            os.truncate(path, 0)
        with pytest.raises(OSError, match="cut short"):
            it.next()


def test_threads_gather_from_a_copy_in_order_and_fail_at_the_batch_at_fault(folder, monkeypatch):
    monkeypatch.setattr("ndbatch.reading.budget.usable_cores", lambda: 3)  # One is the loop's.
    x = np.arange(20_000 * 200).reshape(-1, 200) % 100
    x[17_000, 0] = 1000
    it = NDArrayIter(view(x).cache(folder, key="v1").astype("i1"), None, 100)
    assert "2 worker threads" in it.explain()
    same(np.concatenate([it.next().data[0] for _ in range(170)]), x[:17_000])
    with pytest.raises(OverflowError, match="1000"):
        it.next()


def test_nothing_else_in_the_folder_is_touched(source, folder):
    open_hdf5(source, "x").cache(folder)
    others = [folder / "values.bin", folder / "ndbatch-notes", files(folder)[0].with_name("mine")]
    for path in others:
        path.write_text("mine")
    write(source, -X)
    open_hdf5(source, "x").cache(folder)
    assert [path.read_text() for path in others] == ["mine"] * 3


BUILD = """
    import os, signal, sys, ndbatch
    path, key, folder, left = *sys.argv[1:4], [int(sys.argv[4])]
    def die(frame, event, function):
        names = ("write", "fsync", "replace", "unlink", "flock")
        if event == "c_call" and function.__name__ in names:
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
    ndbatch.open_hdf5(path, key)[:9].cache(folder + "-warm")
    while True:
        if not (child := os.fork()):
            sys.setprofile(die)
            ndbatch.open_hdf5(path, key).cache(folder)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
        left[0] = int(input())
"""


@pytest.mark.parametrize("key", ["x", "m"])
@pytest.mark.once
def test_a_build_can_be_killed_at_any_call_of_the_file_system(source, folder, key):
    open_hdf5(source, key).cache(folder)
    count, calls = len(files(folder)), 1
    os.utime(source, (0, 0))
    with start(
        BUILD, source, key, folder, calls, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as builder:
        while (status := int(builder.stdout.readline())) != 0:
            assert status == signal.SIGKILL and len(files(folder)) <= count
            expected = X * calls
            same(
                open_hdf5(source, key).cache(folder).read(),
                (X * (calls - 1 or 1))[: None if key == "x" else 500],
            )
            assert len(files(folder)) == count
            write(source, expected)
            print(calls := calls + 1, file=builder.stdin, flush=True)
    assert calls > 10


@pytest.mark.once
def test_of_three_processes_one_builds_and_two_wait(source, folder, tmp_path):
    code = """
        import sys, time, numpy as np, ndbatch
        class Slow:
            shape, dtype, rows = (3000, 4), np.dtype(int), 0
            def __getitem__(self, rows):
                time.sleep(0.3 * (len(rows) > 9))
                self.rows += len(rows) * (len(rows) > 9)
                return np.add.outer(rows, np.arange(4))
        slow = ndbatch.view(source := Slow())
        print(flush=True), input()
        print(slow.cache(sys.argv[1], key="v1").read().sum(), source.rows)
    """
    ranks = [start(code, folder, stdin=subprocess.PIPE) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    found = sorted(rank.communicate(timeout=100)[0].split() for rank in ranks)
    total = str(np.add.outer(np.arange(3000), np.arange(4)).sum())
    assert found == [[total, "0"], [total, "0"], [total, "3000"]]


def test_a_disk_that_fills_leaves_nothing_behind(source, folder):
    code = """
        import resource, sys, ndbatch
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        try:
            ndbatch.open_hdf5(sys.argv[1], "x").cache(sys.argv[2])
        except OSError as error:
            print(error)
    """
    assert f"in '{folder}': File too large. Pass a folder" in python(code, source, folder)
    assert files(folder) == []
    same(open_hdf5(source, "x").cache(folder).read(), X)


def test_the_free_space_is_checked_first(folder, tmp_path):
    rows = shutil.disk_usage(tmp_path).total
    with pytest.raises(OSError, match=r"it takes .* MB, and the free space is") as caught:
        view(np.broadcast_to(1.0, (rows,))).cache(folder, key="v1")
    assert caught.value.errno == errno.ENOSPC and files(folder) == []


def test_a_read_only_folder_serves_its_copies_and_refuses_new_ones(source, folder):
    open_hdf5(source, "x").cache(folder)
    code = """
        import os, sys, ndbatch, filelock
        os.chdir(sys.argv[1])
        x = ndbatch.open_hdf5("x.h5", "x")
        x.read()
        if not os.getuid():  # Nothing is read-only for root, unless it gives up that right.
            import ctypes
            libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
            assert libc.capset(header, (ctypes.c_uint32 * 6)()) == 0
        print(x.cache("scratch/copies").read().sum())
        try:
            x[1:].cache("scratch/copies")
        except PermissionError as error:
            print(error)
    """
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    try:
        total, error = python(code, source.parent).splitlines()
    finally:
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
    assert float(total) == X.sum() and "Pass a folder that can be written" in error


def test_a_damaged_source_leaves_no_copy(source, folder):
    with h5py.File(source, "r+") as file:
        file["x"].id.write_direct_chunk((27_000, 0), b"junk")
    with pytest.raises(OSError, match="damaged"):
        open_hdf5(source, "x").cache(folder)
    assert files(folder) == []


@pytest.mark.once
def test_a_large_copy_is_built_in_bounded_memory(stored, folder, monkeypatch):
    monkeypatch.setattr("ndbatch.reading.budget.usable_cores", lambda: 2)
    dataset = stored(np.ones((50_000, 1000), np.float32), chunks=(100, 1000), compression=1)
    with traced_peak() as peak:
        copy = view(dataset).cache(folder)
    assert peak[0] < 75e6 and copy[-1].sum() == 1000
    shutil.rmtree(folder)


@pytest.mark.once
def test_progress_is_shown_on_a_terminal_only(source, folder):
    code = "import sys, ndbatch; ndbatch.open_hdf5(sys.argv[1], 'x').cache(sys.argv[2])"
    assert start(code, source, folder / "a", stderr=subprocess.PIPE).communicate() == ("", "")
    screen, terminal = pty.openpty()
    pytest.importorskip("fcntl").ioctl(
        terminal, pytest.importorskip("termios").TIOCSWINSZ, bytes([24, 0, 80, 0, 0, 0, 0, 0])
    )
    start(code, source, folder / "b", stderr=terminal).communicate()
    os.close(terminal)
    with os.fdopen(screen, "rb", 0) as shown:
        assert b"caching" in shown.read(4096)
