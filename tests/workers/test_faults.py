"""Workers that are interrupted as they start, or that lack what Linux offers."""

import gc
import itertools
import os
import pickle
import sys
import time

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ndbatch import DataLoader
from ndbatch.sources import hdf5
from ndbatch.workers import pickling
from tests.support import our_threads, python, same
from tests.workers.scripts import alive

# New interpreters, without the time that JAX takes to import.
SPAWN = "sys.modules['tensorflow'] = sys\n"
NO_PROC = """
import builtins
def hidden(call):
    return lambda path, *a, **k: call("/nowhere" if "/proc/self" in str(path) else path, *a, **k)
builtins.open, os.stat, os.lstat, os.readlink = map(hidden, (open, os.stat, os.lstat, os.readlink))
"""


@pytest.mark.parametrize("where", ["before", "in a hook", "after"])
@pytest.mark.once
def test_ctrl_c_while_workers_are_forked_ends_them_and_reaches_the_program(run, where):
    code = f"""
        fork, forks, where = os.fork, [], {where!r}
        def interrupt(now):
            if now == where and len(forks) == 3:
                signal.raise_signal(signal.SIGINT)
        def forking():
            forks.append(0), interrupt("before")
            if child := fork():
                interrupt("after")
            return child
        os.fork = forking
        os.register_at_fork(after_in_parent=lambda: interrupt("in a hook"))
        loader = DataLoader(list(range(90)), 10, num_workers=8, persistent_workers=True)
        try:
            list(loader)
        except KeyboardInterrupt:
            print(len(workers()), len(list(loader)), len(workers()))
    """
    assert run(code, "fork") == ["0", "9", "8"]


def test_ctrl_c_at_any_call_leaves_no_thread_behind():
    def interrupt(frame, event, _):
        # Python drops an error that is raised in a finalizer.
        final = "weakref" in frame.f_code.co_filename or frame.f_code.co_name == "feed"
        if event in ("call", "c_return") and not final and next(counter) == moment:
            raise KeyboardInterrupt

    interrupted = 0
    for moment in range(0, 700, 3):  # noqa: B007
        counter = itertools.count()
        loader = DataLoader(list(range(4)), 2, num_workers=3, thread_pool=True)
        try:
            sys.setprofile(interrupt)
            loader.next()
            loader.close()
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.setprofile(None)
        loader.close()
    del loader
    gc.collect()
    deadline = time.monotonic() + 30
    while our_threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not our_threads() and 50 < interrupted < 234


@pytest.mark.parametrize("kind", ["", SPAWN], ids=["fork", "spawn"])
@pytest.mark.once
def test_running_out_of_descriptors_is_an_error_that_leaves_no_worker(run, kind):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        print(len(list(DataLoader(list(range(2000)), 10, num_workers=2, prefetch=200))))
        try:
            DataLoader(list(range(2000)), 10, num_workers=12).next()
        except OSError as error:
            print("open files" in str(error), len(workers()))
    """
    assert run(code, "fork", kind) == ["200", "True", "0"]


def test_without_memory_files_a_worker_that_is_killed_as_it_sends_is_an_error(run):
    code = """
        del os.memfd_create
        from multiprocessing.connection import Connection
        parent, send = os.getpid(), Connection._send
        def half(self, data):
            if os.getpid() != parent and len(data) > 10**6 and not os.path.exists("killed"):
                open("killed", "w").close()
                send(self, data[: 10**5])
                os.kill(os.getpid(), signal.SIGKILL)
            send(self, data)
        Connection._send = half
        dataset = ArrayDataset(range(6)).transform(lambda n: np.full(2**18, n))
        loader = DataLoader(dataset, 1, timeout=None, **options)
        seen = []
        while len(seen) < 6:
            try:
                seen.append(loader.next().mean())
            except RuntimeError as error:
                print("SIGKILL" in str(error))
        print(seen == list(range(6)))
    """
    assert run(code, "fork") == ["True", "True"]


@pytest.mark.parametrize("setup", ["signal.signal(signal.SIGPIPE, signal.SIG_DFL)", "forks = True"])
def test_a_worker_that_is_killed_between_epochs_is_an_error(run, setup):
    code = """
        def sample(n):
            if forks and not n and not os.fork():  # It keeps the worker's connection open.
                os.close(1), os.close(2), time.sleep(5), os._exit(0)
            return n
        dataset = ArrayDataset(range(4)).transform(sample)
        loader = DataLoader(dataset, 1, num_workers=1, timeout=3, persistent_workers=True)
        list(loader)
        (worker,) = psutil.Process().children()
        worker.kill(), time.sleep(0.2)
        try:
            list(loader)
        except RuntimeError as error:
            print("SIGKILL(-9)" in str(error))
    """
    assert run(code, "fork", f"forks = False\n{setup}\n") == ["True"]


def test_workers_end_with_a_killed_parent_though_getppid_never_changes(start):
    code = """
        import threading
        parent = os.getpid()
        os.getppid = lambda: parent
        dataset = ArrayDataset(range(9)).transform(lambda n: time.sleep(n and 1000) or n)
        loader = DataLoader(dataset, 1, **options)
        threading.Thread(target=lambda: print(loader.next())).start()  # So Linux does not help.
        time.sleep(1000)
    """
    process = start(code, "fork")
    process.stdout.readline()
    children = psutil.Process(process.pid).children()
    process.kill()
    deadline = time.monotonic() + 30
    while any(map(alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(children) == 2 and not any(map(alive, children))


@pytest.mark.parametrize("driver", ["sec2", "stdio"])
def test_without_proc_a_new_interpreter_never_reads_another_file(run, driver):
    code = f"""
        os.mkdir("other")
        for path, value in (("a.h5", 1), ("b.h5", 2), ("other/a.h5", 2)):
            with h5py.File(path, "w") as file:
                file["x"] = [value]
        x = h5py.File("a.h5", driver={driver!r})["x"]
        replace = lambda: os.chdir("..") or os.replace("b.h5", "a.h5")
        dataset = ArrayDataset([0]).transform(lambda n: x[n])
        for change in (int, lambda: os.chdir("other"), replace):
            change()
            try:
                print(DataLoader(dataset, 1, num_workers=1).next()[0])
            except TypeError as error:
                print("no longer leads" in str(error))
    """
    assert run(code, "fork", SPAWN + NO_PROC) == ["1", "True", "True"]


def test_without_proc_a_replaced_map_is_sent_by_value(run):
    code = """
        from ndbatch.storage.bytes import reduce_array
        for name, value in (("a.npy", 1), ("b.npy", 2)):
            np.save(name, [value])
        mapped = np.load("a.npy", mmap_mode="r")
        print(reduce_array(mapped) is NotImplemented)
        os.replace("b.npy", "a.npy")
        print(reduce_array(mapped) is NotImplemented)
    """
    assert run(code, "fork", NO_PROC) == ["False", "True"]


def test_a_new_interpreter_opens_a_file_as_the_parent_did(run):
    code = """
        import fcntl, hdf5plugin
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=np.ones((2, 999)), **hdf5plugin.Zstd())
        unlocked, held = h5py.File("a.h5", locking=False, rdcc_nbytes=12345)["x"], open("a.h5")
        fcntl.flock(held, fcntl.LOCK_EX)
        writer = h5py.File("b.h5", "w", libver="latest")
        growing = writer.create_dataset("x", data=[3, 4], maxshape=(None,))
        writer.swmr_mode = True
        def sample(n):
            return unlocked[n].sum(), growing[n], unlocked.file.id.get_access_plist().get_cache()[2]
        print(*np.ravel(DataLoader(ArrayDataset([1]).transform(sample), 1, num_workers=1).next()))
    """
    assert run(code, "fork", SPAWN) == ["999.0", "4.0", "12345.0"]


@pytest.mark.parametrize("mode", ["r", "c", None])
def test_overlapping_windows_of_an_array_are_not_spelled_out_for_a_new_interpreter(tmp_path, mode):
    np.save(tmp_path / "x.npy", np.arange(50_000))
    x = np.load(tmp_path / "x.npy", mmap_mode=mode)
    for windows in (sliding_window_view(x[7:], 256)[::-3], np.broadcast_to(x[:99], (9999, 99))):
        sent = pickling.dump_job(windows, hdf5.reduce)
        assert len(sent) < (2000 if mode == "r" else x.nbytes + 2000)
        same(pickle.loads(sent), windows)
    if mode == "r":
        np.save(tmp_path / "y.npy", -np.arange(50_000))
        os.replace(tmp_path / "y.npy", tmp_path / "x.npy")
        with pytest.raises(OSError, match="has been replaced"):
            pickle.loads(sent)


def test_loops_that_outlive_our_modules_end_quietly(stored):
    code = """
        import multiprocessing  # Then the script's names are cleared after those of later modules.
        import os, sys, ndbatch
        os.dup2(1, 2)
        rows = ndbatch.open_array(sys.argv[1])
        samples = ndbatch.ArrayDataset(rows).transform(abs)
        loops = [
            iter(ndbatch.NDArrayIter(rows, None, 4, True, buffer_bytes=2**20)),
            iter(ndbatch.PrefetchingIter([ndbatch.NDArrayIter(rows, None, 4)])),
            iter(ndbatch.DataLoader(samples, 4, num_workers=2)),
            iter(ndbatch.DataLoader(samples, 4, num_workers=2, thread_pool=True)),
            iter(ndbatch.ArrayDataset(rows)),
        ]
        print(len(list(map(next, loops))))
        sys.kept = list(sys.modules.values())  # As gc.freeze() can keep them.
    """
    table = stored(np.ones((20_000, 32)), chunks=(256, 32), compression=1)
    assert python(code, table.file.filename) == "5\n"


def test_an_exit_handler_can_finish_a_loop(stored):
    code = """
        import atexit, sys
        atexit.register(lambda: print(sum(len(b.index) for b in loop)))
        import ndbatch
        it = ndbatch.NDArrayIter(ndbatch.open_array(sys.argv[1]), None, 100, buffer_bytes=2**18)
        next(loop := iter(it))
    """
    table = stored(np.ones((20_000, 32)), chunks=(256, 32), compression=1)
    assert python(code, table.file.filename) == "19900\n"
