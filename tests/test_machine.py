import os

import numpy as np
import pytest

from ndbatch import NDArrayIter, machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes these files of a tree of cgroups, in whose /job/step this process is."""

    def write(files):
        own = "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/other\n0::/job/step\n"
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr("ndbatch.machine._CGROUPS", str(tmp_path))
    monkeypatch.setattr("ndbatch.machine._MEMBERSHIP", str(tmp_path / "own"))
    return write


@pytest.mark.parametrize("level", ["", "job/", "job/step/"])
@pytest.mark.parametrize("name", ["{}memory.max", "memory/{}memory.limit_in_bytes"])
def test_the_memory_is_the_least_that_any_enclosing_cgroup_allows(cgroups, name, level):
    unlimited = {"job/step/memory.max": "max\n", "memory/other/memory.limit_in_bytes": "1\n"}
    loose = {name.format(each): f"{2**62}\n" for each in ("", "job/")}
    cgroups(unlimited | loose | {name.format(level): f"{2**28}\n"})
    with pytest.raises(ValueError, match=r"may have 0\.2 GiB"):
        NDArrayIter(np.broadcast_to(0.0, (2, 2**25)), None, 2)


@pytest.mark.parametrize(
    ("allowed", "files", "ranks", "expected"),
    [
        (64, {}, "", 64),
        (64, {"cpu.max": "max 100000\n"}, "8", 8),
        (64, {"job/cpu.max": "400000 100000\n", "job/step/cpu.max": "max 100000\n"}, "", 4),
        (8, {}, "8", 8),  # Each rank is pinned to its share already.
        (64, {"cpu.max": "1550000 100000\n"}, "4", 4),
        (64, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "0", 64),
        (64, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "8", 1),
    ],
)
def test_a_rank_counts_on_its_share(allowed, files, ranks, expected, cgroups, monkeypatch):
    cgroups(files)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert machine.usable_cores() == expected
