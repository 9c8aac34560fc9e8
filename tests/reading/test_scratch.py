"""Scratch files: where they go, and that no accident leaves a file, a thread or a wrong row."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_hdf5, view
from tests.support import ROOT, Lazy, decodes, descriptors, python, same, settled_descriptors

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc"),
    pytest.mark.filterwarnings("ignore:.*buffer_bytes"),
]

X = np.arange(25_600 * 32, dtype=np.int32).reshape(-1, 32)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def path(stored):
    dataset = stored(X, chunks=(256, 32), compression=1)
    name = dataset.file.filename
    dataset.file.close()
    return name


def build(path, **options):
    return NDArrayIter(open_hdf5(path, "x"), None, 64, True, buffer_bytes=X.nbytes // 8, **options)


def drain(it):
    for batch in it:
        same(batch.data[0], X[batch.index])
    return it


def files_in(folder):
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


def test_the_file_is_private_has_no_name_and_ends_with_the_iterator(path, folder):
    before = settled_descriptors()
    with drain(build(path, scratch=folder)) as it:
        (file,) = files_in(folder)
        assert not os.stat(file).st_mode & 0o077 and not os.listdir(folder)
        assert repr(str(folder)) in it.explain()
    with open("/proc/self/maps") as maps:
        assert str(folder) not in maps.read()
    assert descriptors() == before and it.stats()["scratch_bytes"] == X.nbytes


def test_piles_end_with_their_loop(path, folder):
    it = build(path, scratch=folder, scratch_bytes=X.nbytes // 2)
    for _ in it:
        assert files_in(folder)
        break
    assert not files_in(folder) and not files_in(drain(it) and folder)


def test_the_variable_names_the_folder_or_turns_it_off(path, folder, monkeypatch):
    monkeypatch.setenv("NDBATCH_SCRATCH", str(folder))
    it = drain(build(path))
    assert decodes(it) == 100 and files_in(folder)
    it.close()
    monkeypatch.setenv("NDBATCH_SCRATCH", "off")
    assert drain(build(path)).stats()["scratch_bytes"] == 0
    assert drain(build(path, scratch=folder)).stats()["scratch_bytes"] > 0


@pytest.mark.parametrize("make", [NDArrayIter, lambda x, **o: DataLoader(ArrayDataset(x), 2, **o)])
def test_a_named_folder_that_cannot_be_written_is_an_error_at_once(make, path, monkeypatch):
    for bad in (path, f"{path}.missing", "/proc"):
        with pytest.raises(OSError, match=f"scratch='{bad}'.*scratch=False"):
            make(X, scratch=bad)
    for options in ({"scratch": True}, {"scratch": ""}, {"scratch_bytes": -1}):
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}="):
            make(X, **options)
    monkeypatch.setenv("NDBATCH_SCRATCH", "/proc")
    with pytest.raises(OSError, match=r"NDBATCH_SCRATCH='/proc'.*NDBATCH_SCRATCH=off"):
        make(X)


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [(("ext4", "ext4"), 0), (("tmpfs", "xfs"), 1), (("nfs4", "xfs"), 1), (("lustre", "tmpfs"), 2)],
)
def test_we_choose_no_folder_in_memory_or_on_a_network(path, folder, monkeypatch, kinds, chosen):
    points = [str(folder), os.path.realpath("/var/tmp")]
    mounts = zip(["/", *points, points[0][:-1]], ["ext4", *kinds, "nfs"], strict=True)
    table = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: table)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert build(path).explain().partition("\n")[0].endswith([*map(repr, points), "MB"][chosen])


def test_a_folder_of_ours_that_cannot_be_written_costs_only_speed(path, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    it = build(path)
    assert "scratch" in it.explain()
    folder.rmdir()
    assert repr(str(folder)) not in drain(it).explain()
    monkeypatch.setattr(tempfile, "tempdir", "/proc")
    drain(build(path))


def test_iterators_and_ranks_share_half_of_the_free_space(path, folder, monkeypatch):
    def free(_):
        return SimpleNamespace(free=3 * X.nbytes - sum(map(os.path.getsize, files_in(folder))))

    monkeypatch.setattr("shutil.disk_usage", free)
    first, second = build(path, scratch=folder), build(path, scratch=folder)
    sizes = [drain(it).stats()["scratch_bytes"] for it in (first, second)]
    assert sizes[0] == X.nbytes and 0 < sizes[1] <= X.nbytes / 2
    first.close()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (
        X.nbytes / 2
        < drain(build(path, scratch=folder)).stats()["scratch_bytes"]
        <= 0.75 * X.nbytes
    )


def test_room_that_was_taken_for_a_while_is_used_once_it_is_free(path, folder, monkeypatch):
    free = SimpleNamespace(free=3 * X.nbytes)
    monkeypatch.setattr("shutil.disk_usage", lambda _: free)
    it, free.free = build(path, scratch=folder), 0
    assert (before := decodes(drain(it))) >= 800
    free.free = 3 * X.nbytes
    assert decodes(drain(drain(it))) == before + 100


@pytest.mark.parametrize("most", [10_000, 139_300, 139_400, 140_000])
@pytest.mark.once
def test_room_for_about_one_batch_gives_the_right_rows(path, most):
    it = NDArrayIter(open_hdf5(path, "x"), None, 1024, True, buffer_bytes=9000, scratch_bytes=most)
    assert drain(it).stats()["scratch_bytes"] <= most


def test_room_for_just_all_the_rows_keeps_them(stored):
    dataset = stored(values := X[:-1, :-1], chunks=(256, 31), compression=1)
    it = NDArrayIter(dataset, None, 64, True, buffer_bytes=10**5, scratch_bytes=values.nbytes)
    assert len(list(it.repeat(2))) == 800 and decodes(it) == 100


def test_windows_of_rows_without_values_need_no_scratch(stored):
    empty = view(stored(X, reopen={"mode": "r+"}, chunks=(256, 32), compression=1))[:, :0]
    assert len(list(NDArrayIter(empty.windows(3), None, 2560, scratch=False))) == 10


def test_a_look_at_one_batch_makes_no_file(path, folder):
    it = build(path, scratch=folder)
    same(it.peek().data[0], X[it.idx[:64]])
    assert not files_in(folder)


@pytest.mark.parametrize("most", [None, X.nbytes // 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_traceback_that_is_kept_holds_no_file(path, folder, most, error, workers):
    def fail(arrays):
        raise error

    it = build(path, scratch=folder, scratch_bytes=most, transform=fail, num_workers=workers)
    with pytest.raises(error) as kept:
        it.next()
    it.close()
    assert kept.value.__traceback__ and not files_in(folder)


def test_a_copy_has_a_file_and_counts_of_its_own(path, folder):
    it = drain(build(path, scratch=folder))
    twin = pickle.loads(pickle.dumps(it))
    assert decodes(twin) == 0 and decodes(drain(twin)) == decodes(it) == 100
    assert len(files_in(folder)) == 2


def test_a_long_wait_shows_a_bar_on_a_terminal_only(path, monkeypatch, capsys):
    monkeypatch.setattr("ndbatch.text._PATIENCE_SECONDS", 0)
    build(path, scratch_bytes=X.nbytes // 2).next()
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    build(path, scratch_bytes=X.nbytes // 2).next()
    assert "decoding" in capsys.readouterr().err


def test_rows_that_need_no_decoding_again_write_nothing(stored, path):
    for data, shuffle in [
        (open_hdf5(path, "x"), False),
        (open_hdf5(path, "x"), "chunks"),
        (stored(X[:9000], chunks=(1, 32), compression=1), True),
        (stored(X), True),
        (Lazy(X), True),
    ]:
        it = NDArrayIter(data, None, 64, shuffle, buffer_bytes=X.nbytes // 8)
        assert drain(it).stats()["scratch_bytes"] == 0


OPEN = """
    import os, resource, signal, sys, threading, time
    import h5py, numpy as np
    from ndbatch import NDArrayIter

    path, folder, mode = sys.argv[1:]
    dataset = h5py.File(path, mode)["x"]

    def build(**options):
        return NDArrayIter(
            dataset, None, 64, True, scratch=folder, buffer_bytes=400_000, num_workers=2, **options
        )

    def right(batches):
        rows = [batch.index for batch in batches if (batch.data[0][:, 0] == 32 * batch.index).all()]
        return len(set(np.concatenate(rows)))

    def at_write(number, act):
        def write(*arguments):
            if next(writes) == number:
                act()
            return pwrite(*arguments)

        writes, os.pwrite = iter(range(10**9)), write

    pwrite = os.pwrite
"""
# A file that is read-only is kept in scratch, and a writable one is dealt into piles.
both_ways = pytest.mark.parametrize("mode", ["r", "r+"])


@both_ways
@pytest.mark.once
def test_a_disk_that_fills_costs_only_speed(path, folder, mode):
    code = """
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
    for size in (0, 10**6):
        limit(size)
        print(right(it := build()), it.stats()["scratch_bytes"] <= size)
        limit(-1)
        it = build()
        limit(size)
        print(right(it), right(it))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for number in (0, 3, 20):
        limit(-1)
        at_write(number, lambda: limit(1000))
        print(right(it := build()), "scratch" not in it.explain())
    print(threading.active_count())
    """
    expected = ["25600", "True", "25600", "25600"] * 2 + ["25600", "True"] * 3 + ["1"]
    assert python(OPEN + code, path, folder, mode).split() == expected


@both_ways
def test_a_kill_in_the_middle_of_a_scan_leaves_no_file(path, folder, mode):
    code = OPEN + "    at_write(20, lambda: os.kill(os.getpid(), 9))\n    right(build())"
    command = [sys.executable, "-c", textwrap.dedent(code), path, folder, mode]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert not os.listdir(folder)


@both_ways
def test_ctrl_c_in_the_middle_of_a_scan_leaves_no_thread_and_loses_no_row(path, folder, mode):
    code = """
    before = len(os.listdir("/dev/fd"))
    for number in (0, 5, 20):
        it, seen = build(), []
        at_write(number, lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.05)))
        try:
            while True:
                seen.append(it.next())
        except KeyboardInterrupt:
            print(threading.active_count())
        print(right(seen + [it.next() for _ in range(400 - len(seen))]))
        it.close()
    print(len(os.listdir("/dev/fd")) == before)
    """
    assert python(OPEN + code, path, folder, mode).split() == ["1", "25600"] * 3 + ["True"]


@both_ways
def test_a_fork_in_the_middle_of_a_scan_reads_for_itself(path, folder, mode):
    code = """
    it, writing, forked = build(), threading.Event(), threading.Event()
    at_write(20, lambda: (writing.set(), forked.wait()))
    (loop := threading.Thread(target=lambda: print(right(it), flush=True))).start()
    writing.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(right(it) != 25600 or right(it) != 25600)
    forked.set()
    loop.join()
    print(os.waitpid(child, 0)[1], right(it))
    """
    assert python(OPEN + code, path, folder, mode).split() == ["25600", "0", "25600"]


def test_a_fork_has_the_whole_allowance_and_keeps_none_of_its_parents_space(path, folder):
    code = """
    import glob
    it, (closed, say) = build(scratch_bytes=dataset.nbytes * 5 // 4), os.pipe()
    right(it)
    if not (child := os.fork()):
        signal.alarm(60)
        os.read(closed, 1)
        files = [n for n in glob.glob("/proc/self/fd/*") if os.path.realpath(n).startswith(folder)]
        print([os.stat(name).st_size for name in files], right(it), right(it))
        print(it.stats()["chunks_decoded"], flush=True)
        os._exit(0)
    it.close()
    os.write(say, b"x")
    print(os.waitpid(child, 0)[1])
    """
    assert python(OPEN + code, path, folder, "r").split() == ["[0]", "25600", "25600", "200", "0"]
