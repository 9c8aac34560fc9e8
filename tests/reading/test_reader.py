"""Reading ahead: errors arrive in their place, and nothing is left behind."""

import gc
import itertools
import os
import signal
import threading
import time

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter
from ndbatch.plan import epoch
from tests.support import Lazy, descriptors, our_threads, python, same, settled_descriptors, values

X = np.arange(100)


class Trouble(Exception):
    pass


def failing_transform(error):
    def transform(arrays, rng):
        if 57 in arrays["data"]:
            raise error
        return arrays

    return {"data": X, "transform": transform}


def failing_read(error):
    return {"data": Lazy(X, bad=57, error=error, chunks=(10,))}


@pytest.mark.parametrize("failing", [failing_transform, failing_read])
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("buffer_bytes", [2000, 2**29])
@pytest.mark.parametrize(
    ("raised", "arrives"),
    [(Trouble, Trouble), (IndexError, IndexError), (StopIteration, RuntimeError)],
)
def test_an_error_arrives_at_its_batch_and_stays(failing, workers, buffer_bytes, raised, arrives):
    options = {"num_workers": workers, "buffer_bytes": buffer_bytes, "shuffle": True, "seed": 3}
    it = NDArrayIter(**failing(raised), batch_size=4, **options)
    good = it.idx.tolist().index(57) // 4
    assert good > 2
    cursor = iter(it)
    assert values(itertools.islice(cursor, good)) == it.idx.reshape(-1, 4)[:good].tolist()
    for ask in (cursor.__next__, cursor.__next__, it.next, it.peek, it.iter_next):
        with pytest.raises(arrives):
            ask()
        assert not our_threads()


def test_an_error_that_passes_is_still_raised_and_loses_no_row():
    class Once(Lazy):
        def __getitem__(self, key):
            if self.bad in key:
                self.bad = None
                raise Trouble
            return self.array[key]

    it, seen, errors = NDArrayIter(Once(X, bad=57), batch_size=4), [], 0
    while len(seen) < 100:
        try:
            seen += it.next().data[0].tolist()
        except Trouble:
            errors += 1
            assert len(seen) <= 56
    assert (seen, errors) == (X.tolist(), 1)


@pytest.fixture
def on_disk(stored):
    x = np.random.default_rng(0).random((20_000, 16))
    return {"a": stored(x, chunks=(64, 16), compression="gzip"), "b": stored(x)}


def break_out(it):
    for _ in it:
        break


def raise_out(it):
    with pytest.raises(Trouble):
        for _ in it:
            raise Trouble


def run_to_the_last_batch(it):
    for _ in range(len(it)):
        it.next()


@pytest.mark.parametrize(
    "leave",
    [
        break_out,
        raise_out,
        list,
        run_to_the_last_batch,
        lambda it: (it.next(), it.reset()),
        lambda it: (it.next(), it.close()),
        NDArrayIter.peek,
    ],
)
@pytest.mark.parametrize("transform", [None, lambda arrays, rng: arrays])
def test_no_thread_or_descriptor_outlives_a_loop(leave, transform, on_disk):
    before = settled_descriptors()
    options = {"transform": transform, "num_workers": 2, "buffer_bytes": 500_000}
    it = NDArrayIter(on_disk, None, 64, True, scratch=False, **options)
    leave(it)
    assert (our_threads(), descriptors()) == ([], before)


def test_dropping_the_iterator_frees_everything_without_the_collector(on_disk):
    gc.disable()
    try:
        paths = [dataset.file.filename for dataset in on_disk.values()]
        for dataset in on_disk.values():
            dataset.file.close()
        it = NDArrayIter([h5py.File(path)["x"] for path in paths], None, 64, True, num_workers=2)
        batch = it.next()
        assert our_threads()
        del it
        assert not our_threads()
        for path in paths:
            with h5py.File(path, "r+") as file:
                same(batch.data[0], file["x"][:][batch.index])
    finally:
        gc.enable()


def test_idle_threads_end_and_the_epoch_goes_on(on_disk):
    it = NDArrayIter(on_disk, None, 64, True, num_workers=2, buffer_bytes=500_000)
    it.next()
    deadline = time.monotonic() + 60
    while our_threads() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not our_threads()
    assert sum(np.array_equal(*batch) for batch in it) == len(it) - 1


def test_plain_arrays_start_no_thread():
    assert not any(our_threads() for _ in NDArrayIter(np.arange(200_000), None, 50, True))


OPEN = """
    import os, signal, sys, threading
    import h5py, numpy as np
    from ndbatch import NDArrayIter
    inputs = [h5py.File(path)["x"] for path in sys.argv[1:]]
    it = NDArrayIter(inputs, None, 64, True, num_workers=2, buffer_bytes=500_000)
"""


def run(code, on_disk):
    return python(OPEN + code, *(dataset.file.filename for dataset in on_disk.values())).split()


def test_ctrl_c_leaves_no_thread_or_descriptor(on_disk):
    code = """
    next(iter(it))  # It makes the scratch file.
    before = len(os.listdir("/dev/fd"))
    running = lambda: [thread for thread in threading.enumerate()[1:] if thread.is_alive()]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(2, 42):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay / 1000, 5)
            for batch in it.repeat():
                pass
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
        # An interrupt that lands in the clean-up itself leaves threads that are already ending.
        for thread in running():
            thread.join(2)
        print(not running() and len(os.listdir("/dev/fd")) == before)
    print(sum(np.array_equal(*batch) for batch in it) > 0)
    """
    assert run(code, on_disk) == ["True"] * 41


def test_a_script_that_ends_mid_epoch_exits(on_disk):
    assert run("    print(len(it.next().index))", on_disk) == ["64"]


def test_a_forked_child_finishes_the_epoch(on_disk):
    code = """
    it.next()
    child = os.fork()
    count = sum(np.array_equal(*batch) for batch in it)
    if not child:
        os._exit(count != len(it) - 1)
    print(count == len(it) - 1, os.waitpid(child, 0)[1])
    """
    assert run(code, on_disk) == ["True", "0"]


def test_a_fork_while_a_thread_is_inside_h5py_does_not_hang_the_child(on_disk):
    code = """
    inside = threading.Event()

    def linger(name):
        inside.set()
        threading.Event().wait(0.5)

    threading.Thread(target=inputs[0].file.visit, args=(linger,)).start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(len(it.next().index) != 64)
    print(os.waitpid(child, 0)[1])
    """
    assert run(code, on_disk) == ["0"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_a_thread_draws_an_order_can_draw_its_own(monkeypatch):
    inside, forked, shuffled = threading.Event(), threading.Event(), epoch.shuffled

    def held(*arguments):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            forked.wait()
        return shuffled(*arguments)

    def rows():
        return sum(len(batch.index) for batch in NDArrayIter(X, None, 10, True, "keep"))

    monkeypatch.setattr(epoch, "shuffled", held)
    (thread := threading.Thread(target=rows)).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(rows() != len(X))
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
