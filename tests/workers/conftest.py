import subprocess
import sys
import textwrap

import pytest

from tests.workers.scripts import PRELUDE


@pytest.fixture
def start(tmp_path):
    """Start a script that has no `__main__` guard, in a process group of its own."""
    started = []

    def start(code, kind, setup=""):
        (tmp_path / "script.py").write_text(PRELUDE + setup + textwrap.dedent(code))
        started.append(
            subprocess.Popen(
                [sys.executable, "-u", "script.py", kind],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def run(start):
    def run(code, kind, setup=""):
        process = start(code, kind, setup)
        output, errors = process.communicate(timeout=200)
        assert (process.returncode, errors) == (0, "")
        return output.split()

    return run
