"""How decoding scales with `num_workers`, and the share of it that holds the GIL.

The share needs a C compiler and Python 3.11 or before, and is left out without them.
"""

from __future__ import annotations

import ctypes
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest.mock import patch

import h5py

from benchmarks import data
from benchmarks.race import clocked
from ndbatch import NDArrayIter
from ndbatch.machine import usable_cores
from ndbatch.reading.store import Store

# The default buffer, which leaves room for many threads' scratch memory, holds each file whole.
# So a new iterator's first epoch decodes each chunk once.
_FILES = {
    "gzip table": (data.table, {"chunks": (256, 32)}, 256),
    "gzip table, with the shuffle filter": (
        data.table,
        {"chunks": (256, 32), "shuffle": True},
        256,
    ),
    "gzip images, a row a chunk": (data.images, {"chunks": (1, 3, 64, 64)}, 128),
    "gzip images, `chunks=True`": (data.images, {"chunks": True}, 128),
}


def main() -> None:
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= usable_cores()]
    print(
        f"| MB/s decoded, by threads | {' | '.join(map(str, counts))} | default | under the GIL |"
    )
    print(f"|---|{'--:|' * (len(counts) + 2)}")
    for name, (make, storage, size) in _FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = data.written(Path(folder) / "x.h5", make(), 2, compression="gzip", **storage)
            with h5py.File(path) as file:
                x = file["x"]
                cells = [f"{x.nbytes / 1e6 / _seconds(x, size, n):,.0f}" for n in (*counts, None)]
                cells.append(_gil_share(x, size, Path(folder) / "gil.so"))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _gil_share(dataset: h5py.Dataset, size: int, library: Path) -> str:
    """Return the share of the jobs' time for which they hold the GIL, with no other thread."""
    if sys.version_info >= (3, 12) or not shutil.which("cc"):
        return ""
    source = Path(__file__).with_name("gil.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    state, counts, fill = ctypes.c_int(), (ctypes.c_long * 2)(), Store.fill

    def watched(*arguments: object) -> object:
        state.value = 1
        groups = fill(*arguments)
        state.value = 0
        return groups

    watch = ctypes.CDLL(str(library)).watch
    watcher = threading.Thread(target=watch, args=(ctypes.byref(state), counts), daemon=True)
    watcher.start()
    with patch.object(Store, "fill", watched):
        _seconds(dataset, size, 0)
    state.value = 2
    watcher.join()
    return f"{counts[1] / sum(counts):.1%}"


def _seconds(dataset: h5py.Dataset, size: int, threads: int | None) -> float:
    def first_epoch() -> float:
        with NDArrayIter(dataset, None, size, True, "keep", num_workers=threads) as it:
            return clocked(lambda: sum(1 for _ in it))()

    return statistics.median(first_epoch() for _ in range(3))


if __name__ == "__main__":
    main()
