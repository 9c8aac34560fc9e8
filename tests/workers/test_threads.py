import threading
import time

import pytest

from ndbatch.workers import Crew
from tests.support import our_threads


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
