"""The manual's tables and chart of speed."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.workloads import HEADLINES, MAIN, OTHERS

Result = dict[str, Any]

_VERSIONS = "numpy scipy h5py anndata zarr tensorstore datasets torch jax grain"
_LEAD = ("work", "usual loop", ">ratio", "strongest peer", ">ratio")


def machine() -> str:
    """Describe the hardware and the libraries."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in _VERSIONS.split())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"Linux, Python {platform.python_version()},\n{libraries}."
    )


def summary(result: Result) -> str:
    """Return all that was measured of one workload, for a terminal."""
    lines = [f"{_rounded(result['rate'])} rows/s, peak {result['peak'] / 1e6:.0f} MB"]
    lines += result["said"].values()
    for peer in result["peers"]:
        low, median, high = map(_times, peer["ratio"])
        lines.append(f"{median:>7} ({low} to {high})  {peer['name']}")
    return "\n".join(f"  {line}" for line in lines)


def write(results: dict[str, Result]) -> None:
    """Replace the pages' tables, and draw the chart."""

    def lead(names: Iterable[str]) -> str:
        return _table(_LEAD, (_lead_row(results[name]) for name in names))

    rows = (
        [r["work"], _rounded(r["rate"]), f"{r['peak'] / 1e6:.0f}", f"{r['allowed'] / 1e6:.0f}"]
        for r in map(results.get, MAIN)
        if r["allowed"]
    )
    memory = _table(("work", ">rows a second", ">peak, MB", ">the bound"), rows)
    _replace(Path("README.md"), {"speed": lead(HEADLINES)})
    _replace(Path("docs/performance.md"), {"speed": lead(MAIN)})
    others = {"others": lead(OTHERS), "memory": memory, "machine": machine()}
    _replace(Path("docs/internals/benchmarks.md"), others)
    _draw([results[name] for name in MAIN], Path("docs/pictures/speed.svg"))


def _strongest(result: Result) -> Result:
    return min(result["peers"], key=lambda peer: peer["ratio"][1])


def _lead_row(result: Result) -> list[str]:
    usual, best = result["peers"][0], _strongest(result)
    other = ["the same", ""] if best is usual else [best["name"], _times(best["ratio"][1])]
    return [result["work"], usual["name"], _times(usual["ratio"][1]), *other]


def _times(ratio: float) -> str:
    return _rounded(ratio) if ratio >= 10 else f"{ratio:.1f}" if ratio >= 3 else f"{ratio:.2f}"


def _rounded(rate: float) -> str:
    return f"{float(format(rate, '.2g')):,.0f}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table. A head that starts with ">" is that of a column of figures."""
    rule = "|".join("--:" if head.startswith(">") else "---" for head in heads)
    lines = [f"| {' | '.join(row)} |" for row in ([head.lstrip(">") for head in heads], *rows)]
    return "\n".join([lines[0], f"|{rule}|", *lines[1:]])


def _replace(page: Path, texts: dict[str, str]) -> None:
    text = page.read_text()
    for name, new in texts.items():
        before, rest = text.split(mark := f"<!-- {name} -->")
        text = f"{before}{mark}\n\n{new}\n\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text)


def _draw(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure, places = Figure(figsize=(8, 5), layout="constrained"), range(len(results))
    axes = figure.subplots()
    usual = [result["peers"][0]["ratio"][1] for result in results]
    best = [_strongest(result)["ratio"][1] for result in results]
    axes.hlines(places, best, usual, "lightgray", zorder=1)
    axes.scatter(usual, places, c="white", edgecolors="C0", label="the usual loop", zorder=2)
    axes.scatter(best, places, 18, "C3", label="the strongest peer", zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, [result["work"].replace("`", "") for result in results])
    axes.set(xscale="log", xlabel="ndbatch's speed over the other's (under 1 is a loss)")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.set_ylim(len(results), -1)
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ndbatch"}):
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
