"""The package works when installed away from the checkout."""

import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support import ROOT, python, tutorial

pytestmark = pytest.mark.once

WHERE = """
import pathlib, ndbatch
home = pathlib.Path(ndbatch.__file__).parent
print(home.parent.name, (home / "py.typed").exists())
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the checkout that is a git repository, with its wheel and its sdist built."""
    project = tmp_path_factory.mktemp("install") / "project"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, project, ignore=ignored)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command, cwd=project)
    run(sys.executable, "-m", "build", cwd=project)  # The wheel is built from the sdist.
    return project


@pytest.mark.parametrize("route", ["whl", "tar.gz", "git"])
def test_an_installed_copy_runs_the_tutorials_first_program(route, project, tmp_path, monkeypatch):
    (package,) = [f"git+{project.as_uri()}"] if route == "git" else project.glob(f"dist/*.{route}")
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package, cwd=".")
    output = tutorial(tmp_path)[0]
    printed = python(WHERE + (tmp_path / "first.py").read_text(), PYTHONPATH=str(tmp_path / "site"))
    assert printed.splitlines() == ["site True", *output]


def test_the_sdist_has_all_that_its_tests_need(project):
    with tarfile.open(*project.glob("dist/*.tar.gz")) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    tracked = subprocess.check_output(["git", "ls-files"], cwd=project, text=True).splitlines()
    assert "tests/support.py" in tracked and set(tracked) - packed == set()
