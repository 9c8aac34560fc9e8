import threading
import time
from queue import SimpleQueue

import pytest

from ndbatch.workers import Crew
from tests.support import our_threads, python


@pytest.fixture(params=[0, 1, 4])
def crew(request):
    crew = Crew(request.param)
    yield crew
    crew.close()
    assert not our_threads()


def test_each_job_runs_once(crew):
    done = []
    jobs = crew.start(done.append, 500)
    jobs.wait(100)
    assert set(range(100)) <= set(done)
    jobs.wait(500)
    assert sorted(done) == list(range(500))


def test_a_failure_reaches_only_those_who_wait_for_it(crew):
    jobs = crew.start(lambda job: 1 / (job - 5), 10)
    jobs.wait(5)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            jobs.wait(10)


def test_a_job_may_wait_for_jobs_queued_behind_it(crew):
    done = []
    jobs = crew.start(done.append, 50)
    calls = [crew.call(lambda: jobs.wait(50) or len(done), urgent=True) for _ in range(8)]
    assert [call.result() for call in calls] == [50] * 8


def test_a_call_is_run_here_only_if_no_thread_has_begun_it():
    crew, begun, release = Crew(1), threading.Event(), threading.Event()
    first = crew.call(lambda: begun.set() or release.wait(10))
    second, third = crew.call(threading.current_thread), crew.call(lambda: 1 / 0)
    assert begun.wait(10)
    for call in (first, second, third):
        call.run_here()
    assert (first.done, second.done) == (False, True)
    release.set()
    assert first.result() and second.result() is threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        third.result()
    crew.close()


def test_closing_drops_the_jobs_not_yet_started():
    crew, started, done = Crew(1), threading.Event(), []

    def run(job):
        started.set()
        deadline = time.monotonic() + 30
        while not crew.closed and time.monotonic() < deadline:
            time.sleep(0.001)
        done.append(job)

    crew.start(run, 1000)
    assert started.wait(30)
    crew.close()
    assert (done, our_threads()) == ([0], [])


def test_ctrl_c_at_any_point_leaves_no_thread_behind():
    # Python runs a signal's handler on entering a function and after a call into C.
    code = """
    import itertools, os, sys, threading, time
    from ndbatch.workers import Crew

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == chosen:
            raise KeyboardInterrupt

    sys.setswitchinterval(1)
    sys.unraisablehook = lambda _: None  # In a weak reference's callback, it is only printed.
    for chosen in itertools.count():
        crew, points = Crew(2), itertools.count()
        try:
            sys.setprofile(interrupt)
            for _ in range(2):
                crew.start(abs, 4).wait(4)
            crew.close()
        except KeyboardInterrupt:
            crew.start(abs, 4).wait(0 if crew.closed else 4)
            crew.close()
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
    done, crew, usual = [], Crew(2), threading.stack_size(2**60)
    try:
        crew.start(done.append, 5).wait(5)
    finally:
        threading.stack_size(usual)
        crew.close()
    assert done == list(range(5))


def test_a_waiting_thread_runs_later_jobs_and_keeps_their_errors_for_later():
    crew, begun, helped = Crew(2), threading.Event(), threading.Event()

    def run(job):
        if job:
            helped.set()
            raise ZeroDivisionError
        begun.set()
        assert helped.wait(30)

    queued = SimpleQueue()
    waiter = crew.call(lambda: begun.wait(30) and queued.get().wait(1))
    queued.put(jobs := crew.start(run, 2))
    waiter.result()
    with pytest.raises(ZeroDivisionError):
        jobs.wait(2)
    crew.close()
