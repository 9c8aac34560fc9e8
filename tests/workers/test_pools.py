"""A `DataLoader`'s workers. Whether they are forked depends on JAX, so most get a new process."""

import os
import signal
import threading
import time

import psutil
import pytest

from ndbatch import ArrayDataset, DataLoader
from tests.support import needs, our_threads
from tests.workers.scripts import alive

PROCESSES = ["fork", pytest.param("after-jax", marks=needs("jax"))]
KINDS = [*PROCESSES, "threads"]


@pytest.mark.parametrize("kind", KINDS)
def test_closures_over_h5py_and_classes_of_the_script_work(run, kind):
    code = """
        from collections import namedtuple
        Pair = namedtuple("Pair", "x y")
        class Mine(Exception): ...
        x = np.arange(40.0).reshape(20, 2)
        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=x, compression="gzip")
        reading, writing = h5py.File("a.h5"), h5py.File("b.h5", "w")
        writing["y"] = y = np.arange(20)
        os.chdir("/")
        def pair(row, n):
            if n == 19:
                raise Mine
            return Pair(row + reading["x"][n], writing["y"][n])
        dataset = ArrayDataset(reading["x"], y).transform(lambda *sample: pair(*sample))
        loader = DataLoader(dataset, 6, **options)
        try:
            for batch in loader:
                print(type(batch) is Pair and (batch.x == 2 * x[batch.y]).all())
        except Mine:
            print("mine")
    """
    assert run(code, kind) == ["True"] * 3 + ["mine"]


@pytest.mark.parametrize("kind", PROCESSES)
@pytest.mark.once
def test_a_large_array_is_not_copied_for_each_worker(run, kind):
    code = """
        x = np.ones((2**15, 2**10))
        if sys.argv[1] != "fork":
            np.save("x.npy", x)
            x = np.load("x.npy", mmap_mode="r")[::-1, 1:]
        loader = DataLoader(ArrayDataset(x).transform(np.sum), 4, **options)
        print(loader.next()[0] == x.shape[1])
        print(max(worker.memory_full_info().uss for worker in workers()) < x.nbytes / 3)
    """
    assert run(code, kind) == ["True", "True"]


@needs("jax")
def test_what_cannot_reach_a_new_interpreter_is_an_error_with_a_remedy(run):
    code = """
        import threading
        lock = threading.Lock()
        try:
            DataLoader(ArrayDataset([1]).transform(lambda n: lock and n), 1, **options).next()
        except TypeError as error:
            print("thread_pool=True" in str(error), len(workers()))
    """
    assert run(code, "after-jax") == ["True", "0"]


def test_forked_workers_share_no_position_and_no_lock_of_an_hdf5_file(run):
    code = """
        log = h5py.File("log.h5", "w")
        log["x"] = np.arange(9)
        loader = DataLoader(list(range(80)), 1, **options)
        list(loader)
        log.close()
        h5py.File("log.h5", "a").close()
        with h5py.File(open("log.h5", "rb")) as file:
            try:
                DataLoader(file["x"], 1, collate_fn=list, **options).next()
            except TypeError as error:
                print("thread_pool=True" in str(error))
    """
    assert run(code, "fork") == ["True"]


@needs("jax")
def test_new_interpreters_have_the_parents_settings_and_its_mapped_file(run):
    code = """
        jax.config.update("jax_enable_x64", True)
        for name, value in (("a.npy", 2**40), ("b.npy", 0)):
            np.save(name, [value])
        mapped = np.load("a.npy", mmap_mode="r")
        os.replace("b.npy", "a.npy")
        dataset = ArrayDataset(mapped).transform(lambda n: jax.numpy.asarray(n))
        print(DataLoader(dataset, 1, **options).next()[0] == 2**40)
    """
    assert run(code, "after-jax") == ["True"]


@pytest.mark.parametrize("kind", ["fork", "threads"])
@pytest.mark.once
def test_abandoned_batches_are_not_made_and_a_signal_handler_can_close(run, kind):
    code = """
        def sample(n):
            open(f"made-{loader.epoch}-{n}", "w").close()
            time.sleep(0.3 if n < 9 else 1000)
            return n
        loader = DataLoader(ArrayDataset(range(10)).transform(sample), 1, prefetch=8, **options)
        next(iter(loader)), next(iter(loader))
        print(len([name for name in os.listdir() if name.endswith("-7")]))
        signal.signal(signal.SIGALRM, lambda *_: loader.close())
        signal.alarm(1)
        try:
            list(loader)
        except Exception as error:
            print("executing" in str(error), len(workers()))
    """
    assert run(code, kind) == ["0", "False", "0"]


def test_persistent_workers_are_kept_across_epochs(workers):
    dataset = ArrayDataset(range(8)).transform(lambda _: threading.get_native_id())
    with DataLoader(dataset, 1, persistent_workers=True, **workers) as loader:
        assert len({int(batch[0]) for batch in loader.repeat(5)}) <= 2


@pytest.mark.parametrize("kind", PROCESSES)
@pytest.mark.once
def test_a_killed_worker_is_an_error_and_asking_again_starts_new_ones(run, kind):
    code = """
        def sample(n):
            if n == 5 and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return np.full(2**17, n)
        dataset, seen = ArrayDataset(range(9)).transform(sample), []
        loader = DataLoader(dataset, 1, timeout=None, **options)
        try:
            for batch in loader:
                seen.append(batch[0, 0])
        except RuntimeError as error:
            print("died" in str(error), "SIGKILL(-9)" in str(error), len(workers()))
        while len(seen) < 9:
            seen.append(loader.next()[0, 0])
        print(seen == list(range(9)))
    """
    assert run(code, kind) == ["True", "True", "0", "True"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.once
def test_a_stuck_worker_times_out_and_does_not_hold_up_the_exit(run, kind, waits):
    code = f"""
        dataset = ArrayDataset(range(4)).transform(lambda n: time.sleep(n and 1000) or n)
        loader = DataLoader(dataset, 1, timeout=0.5, **options)
        print(loader.next()[0])
        try:
            {waits} and loader.next()
        except TimeoutError as error:
            print("timeout=0.5" in str(error), "[1]" in str(error), len(workers()))
    """
    assert run(code, kind) == ["0", "True", "True", "0"][: 4 if waits else 1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.once
def test_early_breaks_and_kept_batches_leave_nothing_behind(run, kind):
    code = """
        import gc, threading
        gc.disable()
        def held():
            descriptors = psutil.Process().num_fds()
            return len(workers()), descriptors, threading.active_count(), os.listdir("/dev/shm")
        dataset = ArrayDataset(range(1500)).transform(lambda n: np.full(1000, n))
        DataLoader(dataset, 1, **options).next()  # Libraries start what they keep for good.
        before = held()
        # A new interpreter takes too long to start 60 times.
        options["persistent_workers"] = sys.argv[1] == "after-jax"
        loader = DataLoader(dataset, 1, True, **options)
        for _ in range(60):
            for batch in loader:
                break
        kept = list(loader)
        print([batch[0, -1] for batch in kept] == loader.idx.tolist(), held()[1] - before[1] < 40)
        del loader
        DataLoader(range(10**6), 10**5, **options).next()  # Its tasks would fill a pipe.
        after = held()
        print(before[0], after[:3] == before[:3], not any(str(os.getpid()) in n for n in after[3]))
    """
    assert run(code, kind) == ["True", "True", "0", "True", "True"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
@pytest.mark.once
def test_an_interrupted_or_killed_parent_leaves_nothing_behind(start, kind, how):
    code = """
        dataset = ArrayDataset(range(9)).transform(lambda n: time.sleep(n and 1000) or [n] * 999)
        for batch in DataLoader(dataset, 1, **options):
            print("running")
    """
    process = start(code, kind)
    assert process.stdout.readline() == "running\n"
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2 or kind == "threads"
    os.killpg(process.pid, signal.SIGINT) if how == "ctrl-c" else process.kill()
    errors = process.communicate(timeout=60)[1]  # It returns when no child holds the pipes.
    assert how == "kill" or (errors.count("Traceback"), errors.split()[-1]) == (
        1,
        "KeyboardInterrupt",
    )
    deadline = time.monotonic() + 30
    while any(map(alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, children))
    assert not [name for name in os.listdir("/dev/shm") if f"-{process.pid}-" in name]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_no_more_than_prefetch_batches_are_made_ahead(prefetch):
    made = []
    dataset = ArrayDataset(range(50)).transform(lambda n: made.append(n) or n)
    with DataLoader(dataset, 1, num_workers=2, thread_pool=True, prefetch=prefetch) as loader:
        loader.next()
        deadline = time.monotonic() + 30
        while len(made) <= prefetch and time.monotonic() < deadline:
            time.sleep(0.01)
    assert sorted(made) == list(range(prefetch + 1)) and not our_threads()
