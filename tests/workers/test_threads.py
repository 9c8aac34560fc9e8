import threading
import time
from functools import partial

import pytest

from ndbatch.workers import Stuck, ThreadPool
from tests.support import our_threads, python


@pytest.fixture(params=[0, 1, 4])
def pool(request):
    pool = ThreadPool(request.param)
    yield pool
    pool.close()
    assert not our_threads()


def test_each_call_runs_once(pool):
    done = []
    for number, call in enumerate(pool.submit_all(partial(done.append, n) for n in range(500))):
        pool.result(call)
        assert number in done
    assert sorted(done) == list(range(500))


def test_a_failure_reaches_only_those_who_wait_for_it(pool):
    first, failing, last = pool.submit_all(partial(divmod, 6, n) for n in (1, 0, 2))
    assert (pool.result(first), pool.result(last)) == ((6, 0), (3, 0))
    with pytest.raises(ZeroDivisionError):
        pool.result(failing)


def test_urgent_calls_go_first():
    pool, release, done = ThreadPool(1), threading.Event(), []
    pool.submit(partial(release.wait, 30), urgent=True)
    last = pool.submit(partial(done.append, "ordinary"))
    pool.submit(partial(done.append, "urgent"), urgent=True)
    release.set()
    pool.result(last)
    pool.close()
    assert done == ["urgent", "ordinary"]


def test_a_call_is_run_here_only_if_no_thread_has_begun_it():
    pool, begun, release = ThreadPool(1), threading.Event(), threading.Event()
    first = pool.submit(lambda: begun.set() or release.wait(10))
    second, third = pool.submit(threading.current_thread), pool.submit(lambda: 1 / 0)
    assert begun.wait(10)
    for call in (first, second, third):
        pool.run_here(call)
    assert (first.done, second.done) == (False, True)
    release.set()
    assert pool.result(first) and pool.result(second) is threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        pool.result(third)
    pool.close()


def test_closing_drops_the_calls_not_yet_started():
    pool, started, done = ThreadPool(1), threading.Event(), []

    def run(job):
        started.set()
        deadline = time.monotonic() + 30
        while not pool.closed and time.monotonic() < deadline:
            time.sleep(0.001)
        done.append(job)

    pool.submit_all(partial(run, job) for job in range(1000))
    assert started.wait(30)
    pool.close()
    assert (done, our_threads()) == ([0], [])


def test_a_wait_for_daemons_times_out_and_dropping_the_pool_ends_them():
    pool, release = ThreadPool(2, daemon=True), threading.Event()
    pool.start(2)
    with pytest.raises(Stuck):
        pool.result(pool.submit(partial(release.wait, 30)), 0.01)
    release.set()
    threads = our_threads()
    del pool
    for thread in threads:
        thread.join(30)
    assert len(threads) == 2 and not our_threads()


def test_ctrl_c_at_any_point_leaves_no_thread_behind():
    # Python runs a signal's handler on entering a function and after a call into C.
    code = """
    import itertools, os, sys, threading, time
    from ndbatch.workers import ThreadPool

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == chosen:
            raise KeyboardInterrupt

    def work():
        calls = pool.submit_all([int] * 4)
        pool.run_here(calls[-1])
        for call in calls:
            pool.result(call)

    sys.setswitchinterval(1)
    sys.unraisablehook = lambda _: None  # In a weak reference's callback, it is only printed.
    for chosen in itertools.count():
        pool, points = ThreadPool(2), itertools.count()
        try:
            sys.setprofile(interrupt)
            work()
            work()
            pool.close()
        except KeyboardInterrupt:
            pool.closed or work()
            pool.close()
        sys.setprofile(None)
        deadline = time.monotonic() + 30
        while threading.active_count() > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        if threading.active_count() > 1 or next(points) <= chosen:
            print(chosen > 30, threading.active_count(), flush=True)
            os._exit(0)
    """
    assert python(code).split() == ["True", "1"]


def test_the_waiter_does_the_work_if_no_thread_can_start():
    pool, usual = ThreadPool(2), threading.stack_size(2**60)
    try:
        assert pool.result(pool.submit(threading.current_thread)) is threading.current_thread()
    finally:
        threading.stack_size(usual)
        pool.close()
