"""The examples run, and print what the pages say that they print."""

import os
import re

import pytest

import ndbatch
from tests.support import ROOT, needs, python

BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
PAGES.remove(ROOT / "docs/remote.md")  # It runs with the tests of S3.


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


def example(name, *arguments):
    return python(
        "import runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')",
        name,
        *arguments,
        PYTHONPATH=os.pathsep.join([str(ROOT / "examples"), str(ROOT)]),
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

    documented = accuracies((ROOT / "docs/hdf5.md").read_text())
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
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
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
