"""The examples run, and print what the pages say that they print."""

import importlib.util
import os
import re

import pytest

import ndbatch
from tests.loops.jobs import finished, torchrun
from tests.support import ROOT, needs, python, tutorial

BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EVERY_PAGE = [*MANUAL, *sorted(ROOT.glob("docs/internals/*.md"))]
# The first runs with the tests of S3, and the second as whole programs.
_APART = ("remote.md", "tutorial.md")
PAGES = [p for p in EVERY_PAGE if BLOCK.search(p.read_text()) and p.name not in _APART]


def marked(page):
    starts_jax = re.search(r'import (jax|keras)|backend="jax"', page.read_text())
    return pytest.param(page, marks=[pytest.mark.jax] if starts_jax else [], id=page.name)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES])
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, output in BLOCK.findall(page.read_text()):
        for framework in ("torch", "jax", "mxnet", "lightning", "accelerate", "keras"):
            if re.search(rf"import {framework}|backend=\"{framework}\"", code):
                pytest.importorskip(framework, exc_type=ImportError)
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out == output


def test_the_readme_has_examples():
    assert ROOT / "README.md" in PAGES


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 16_000


def test_the_tutorials_programs_print_what_it_says(tmp_path):
    outputs = tutorial(tmp_path)
    assert finished([["first.py"]], tmp_path) == outputs[0]
    assert finished([["write.py"]], tmp_path) + finished([["large.py"]], tmp_path) == outputs[1]
    if importlib.util.find_spec("torch"):
        runs = [finished(torchrun("parallel.py"), tmp_path) for _ in range(2)]
        assert runs[0] + runs[1] == outputs[2]


@needs("matplotlib")
def test_the_pictures_can_be_drawn(tmp_path):
    finished([[ROOT / "docs/pictures/draw.py", tmp_path]], tmp_path)
    drawn = {path.name for path in tmp_path.glob("*.svg")}
    assert drawn == {path.name for path in ROOT.glob("docs/pictures/*.svg")} - {"speed.svg"}


def example(name, *arguments):
    return python(
        "import runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')",
        name,
        *arguments,
        PYTHONPATH=os.pathsep.join([str(ROOT / "examples"), os.environ["PYTHONPATH"]]),
    )


@pytest.mark.once
def test_the_demo_trains_on_the_fast_path():
    output = example("digits")
    assert output.count("HDF5 fast path") == 2
    right, seen = map(int, re.search(r"\((\d+) of (\d+) rows\)", output).groups())
    assert seen == 360 and right / seen > 0.9


@needs("nilearn")
@pytest.mark.once
def test_the_segmentation_learns_and_saves_its_picture(tmp_path):
    output = example("segment_volume", "--epochs", 1, "--picture", tmp_path / "found.png")
    scores = list(map(float, re.findall(r"matter: (.*)", output)))
    assert len(scores) == 2 and max(scores) > 0.6
    assert (tmp_path / "found.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.once
def test_the_cost_of_the_chunk_shuffle_is_as_documented():
    def accuracies(text):
        return [float(mean) for mean in re.findall(r"\| (0\.\d{3}) \(", text)]

    documented = accuracies((ROOT / "docs/large-files.md").read_text())
    assert len(documented) == 4
    assert accuracies(example("sorted_by_class")) == pytest.approx(documented, abs=0.005)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_gives_the_text_and_the_plots_that_it_has_saved(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def outputs(notebook):
        found = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        text = "".join(output.text for output in found if output.get("name") == "stdout")
        return text, sum("image/png" in output.get("data", {}) for output in found)

    notebook = nbformat.read(path, 4)
    if any("import jax" in cell.source for cell in notebook.cells):
        pytest.importorskip("jax")
    saved = outputs(notebook)
    nbclient.execute(notebook, cwd=tmp_path)
    assert outputs(notebook) == saved and all(saved)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [*EVERY_PAGE, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]


def test_every_public_name_has_an_example_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for module in (ndbatch, ndbatch.batchify):
        for name in set(module.__all__) - {"batchify"}:
            assert ">>>" in getattr(module, name).__doc__ and f"`{name}" in manual, name
