"""Which aims a workload's result meets."""

from __future__ import annotations

from typing import Any, NamedTuple

Result = dict[str, Any]

#: Threads may cost a workload 5%, and a loop with work of its own may wait for a tenth of its time.
LEAST_WITH_THREADS, MOST_WAITING = 0.95, 0.1


class Aim(NamedTuple):
    """An aim is `met` by the median round, and `missed` if three rounds in four fall short."""

    text: str
    met: bool
    missed: bool


def strongest(result: Result) -> Result:
    """Return the rival against which we do worst, or the first peer if there is no rival."""
    rivals = [peer for peer in result["peers"] if peer["rival"]] or result["peers"][:1]
    return min(rivals, key=lambda peer: peer["ratio"][1])


def of(result: Result) -> list[Aim]:
    """Return all of a workload's aims. A peer that could not run is a miss."""
    work = result["work"]
    races = [(peer["name"], peer["ratio"], peer["aim"]) for peer in result["peers"] if peer["aim"]]
    if "threads" in result:
        races.append(("itself without threads", result["threads"], LEAST_WITH_THREADS))
    found = [
        Aim(f"{work}, against {name}: {median:.3g} for {aim:g}", median >= aim, upper < aim)
        for name, (_, median, upper), aim in races
    ]
    found += [_either(f"{work}: {name} did not run", False) for name in result["absent"]]
    if "waits" in result:
        found.append(
            _either(f"{work}: waits {result['waits']:.0%}", result["waits"] < MOST_WAITING)
        )
    return found + of_memory(result)


def of_memory(result: Result, size: str = "") -> list[Aim]:
    """Return the bound on a workload's memory, if it has a buffer."""
    peak, allowed = result["peak"], result["allowed"]
    text = f"{result['work']}{size}: a peak of {peak / 1e6:.0f} MB"
    return [_either(text, peak <= allowed)] if allowed else []


def _either(text: str, met: bool) -> Aim:
    return Aim(text, met, not met)
