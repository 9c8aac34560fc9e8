"""The examples run, and print what the pages say that they print."""

import json
import os
import re

import pytest

from tests.support import ROOT, python

BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, output in BLOCK.findall(page.read_text()):
        for framework in ("torch", "jax"):
            if re.search(rf"import {framework}|backend=\"{framework}\"", code):
                pytest.importorskip(framework)
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out == output


def test_the_readme_has_examples():
    assert ROOT / "README.md" in PAGES


def example(name):
    return python(
        "import runpy, sys; runpy.run_module(sys.argv[1], run_name='__main__')",
        name,
        PYTHONPATH=os.pathsep.join([str(ROOT / "examples"), str(ROOT)]),
    )


def test_the_demo_trains_on_the_fast_path():
    output = example("digits")
    assert output.count("HDF5 fast path") == 2
    right, seen = map(int, re.search(r"\((\d+) of (\d+) rows\)", output).groups())
    assert seen == 360 and right / seen > 0.9


def test_the_cost_of_the_chunk_shuffle_is_as_documented():
    def accuracies(text):
        return [float(mean) for mean in re.findall(r"\| (0\.\d{3}) \(", text)]

    documented = accuracies((ROOT / "docs/hdf5.md").read_text())
    assert len(documented) == 4
    assert accuracies(example("sorted_by_class")) == pytest.approx(documented, abs=0.005)


def test_the_notebook_prints_what_it_has_saved(capsys):
    cells = json.loads((ROOT / "notebooks/tour.ipynb").read_text())["cells"]
    code, names = [cell for cell in cells if cell["cell_type"] == "code"], {}
    assert code
    for cell in code:
        exec("".join(cell["source"]), names)
        assert capsys.readouterr().out == "".join(cell["outputs"][0]["text"])
