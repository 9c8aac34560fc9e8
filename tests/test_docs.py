"""The examples run, and print what the pages say that they print."""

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


def test_the_demo_trains_on_the_fast_path():
    output = python(
        f"import runpy; runpy.run_path({str(ROOT / 'examples/digits.py')!r}, None, '__main__')"
    )
    assert output.count("HDF5 fast path") == 2
    right, seen = map(int, re.search(r"\((\d+) of (\d+) rows\)", output).groups())
    assert seen == 360 and right / seen > 0.9
