"""The tables and the chart of `docs/performance.md`, and the README's rows of them."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.aims import LEAST_WITH_THREADS, MOST_WAITING, Result, strongest
from benchmarks.peers import LIBRARIES
from benchmarks.workloads import GROUPS, HEADLINES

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
    lines = [
        f"{_rounded(result['rate'])} rows/s, first batch in {result['first'] * 1000:,.0f} ms, "
        f"peak {result['peak'] / 1e6:.0f} MB"
        + (f", waits {result['waits']:.0%}" if "waits" in result else ""),
        *result["said"].values(),
    ]
    races = [(peer["name"], peer["ratio"]) for peer in result["peers"]]
    races += [("(2 threads over none)", result["threads"])] if "threads" in result else []
    for name, (low, median, high) in races:
        lines.append(f"{_times(median):>6} ({_times(low)} to {_times(high)})  {name}")
    return "\n".join(f"  {line}" for line in lines)


def write(results: dict[str, Result], tenfold: list[Result]) -> None:
    """Replace the pages' tables, and draw the chart."""
    every, lead = list(results.values()), []
    raced = [results[name] for names in GROUPS.values() for name in names]
    for group, names in GROUPS.items():
        lead += [[f"*{group}*", "", "", "", ""], *(_lead_row(results[name]) for name in names)]
    worst = min(raced, key=lambda result: strongest(result)["ratio"][1])
    chosen = [r for name, r in results.items() if name in HEADLINES or r is worst]
    said = [(r["work"], r["said"].get("annbatch")) for r in every]
    tables = {
        "lead": _table(_LEAD, lead),
        "libraries": _libraries(raced),
        "others": _others(every, raced),
        "conversion": "\n".join(f"- {work}: {text}." for work, text in said if text),
        "memory": _memory(every),
        "first": _table(
            ("work", ">first batch, ms", ">rows a second after it"),
            ([r["work"], f"{r['first'] * 1000:,.0f}", _rounded(r["rate"])] for r in raced),
        ),
        "threads": _threads(every),
        "tenfold": _tenfold(tenfold),
        "machine": machine(),
    }
    _replace(Path("docs/performance.md"), tables)
    _replace(Path("README.md"), {"lead": _table(_LEAD, (_lead_row(r, False) for r in chosen))})
    _draw(raced, Path("docs/performance.svg"))


def _lead_row(result: Result, aims: bool = True) -> list[str]:
    usual, best = result["peers"][0], strongest(result)
    other = ["the same", ""] if best is usual else [best["name"], _ratio(best, aims)]
    return [result["work"], usual["name"], _ratio(usual, aims), *other]


def _unlisted(result: Result) -> list[Result]:
    """Return the peers that the first table does not show."""
    return [peer for peer in result["peers"][1:] if peer is not strongest(result)]


def _libraries(results: list[Result]) -> str:
    rows = []
    for result in results:
        found = {peer["name"]: _ratio(peer, False) for peer in result["peers"]}
        if any(peer["name"] in LIBRARIES for peer in _unlisted(result)):
            rows.append([result["work"], *(found.get(name, "") for name in LIBRARIES)])
    return _table(("work", *(f">{name}" for name in LIBRARIES)), rows)


def _others(results: list[Result], raced: list[Result]) -> str:
    rows = [
        [result["work"], peer["name"], _ratio(peer)]
        for result in results
        for peer in (_unlisted(result) if result in raced else result["peers"])
        if peer["name"] not in LIBRARIES and peer["aim"]
    ]
    return _table(("work", "against", ">ratio"), rows)


def _memory(results: list[Result]) -> str:
    rows = [[result["work"], *_peak(result)] for result in results if result["allowed"]]
    return _table(("work", ">peak, MB", ">allowed"), rows)


def _threads(results: list[Result]) -> str:
    rows = []
    for result in results:
        ratio, waits = result.get("threads", [None] * 3)[1], result.get("waits")
        cells = [
            "" if ratio is None else _bold(_times(ratio), ratio < LEAST_WITH_THREADS),
            "" if waits is None else _bold(f"{waits:.0%}", waits >= MOST_WAITING),
        ]
        rows += [[result["work"], *cells]] * any(cells)
    return _table(("work", ">two threads over none", ">a busy loop waits"), rows)


def _tenfold(results: list[Result]) -> str:
    rows = []
    for result in results:
        best, (peak, allowed) = strongest(result), _peak(result)
        first, memory = f"{result['first'] * 1000:,.0f}", peak + f" ({allowed})" * bool(allowed)
        rows.append([result["work"], best["name"], _ratio(best, False), first, memory])
    return _table(("work", "against", ">ratio", ">first batch, ms", ">peak MB (allowed)"), rows)


def _peak(result: Result) -> list[str]:
    peak, allowed = result["peak"], result["allowed"]
    text = _bold(f"{peak / 1e6:.0f}", bool(allowed) and peak > allowed)
    return [text, f"{allowed / 1e6:.0f}" if allowed else ""]


def _ratio(peer: Result, with_aim: bool = True) -> str:
    """A ratio is bold if it is under its aim or, where none is shown, if it is a loss."""
    ratio, aim = peer["ratio"][1], peer["aim"] if with_aim else None
    return _bold(_times(ratio), ratio < (aim or 1)) + (f" (aim {aim:g})" if aim else "")


def _bold(text: str, bold: bool) -> str:
    return f"**{text}**" if bold else text


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 3 else f"{ratio:.2f}"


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

    figure, places = Figure(figsize=(8, 9), layout="constrained"), range(len(results))
    axes = figure.subplots()
    usual = [result["peers"][0]["ratio"][1] for result in results]
    best = [strongest(result)["ratio"][1] for result in results]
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
