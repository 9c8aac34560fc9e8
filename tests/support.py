"""What several test modules need: oracles, probes and fresh interpreters."""

import gc
import importlib.util
import json
import mmap
import os
import re
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

ROOT = Path(__file__).parent.parent
TAILS = ["pad", "discard", "roll_over", "keep"]


def needs(module):
    missing = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(missing, reason=f"{module} is not installed")


def with_jax(*values, **options):
    """Return a parameter for a test that starts JAX in the tests' own process."""
    return pytest.param(*values, marks=[needs("jax"), pytest.mark.jax], **options)


BACKENDS = ["numpy", pytest.param("torch", marks=needs("torch")), with_jax("jax")]


def to_numpy(array):
    """Return any backend's dense or sparse array as a dense numpy one."""
    if scipy.sparse.issparse(array):
        return array.toarray()
    if hasattr(array, "to_dense"):
        return array.to_dense().cpu().numpy()
    return np.asarray(array.todense() if hasattr(array, "todense") else array)


def same(actual, expected):
    """Assert equal shapes and values. numpy's own check would broadcast a scalar."""
    actual, expected = to_numpy(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.names:
        for name in expected.dtype.names:
            same(actual[name], expected[name])
    elif not np.array_equal(actual, expected):  # The next is slow, but matches NaNs and explains.
        np.testing.assert_array_equal(actual, expected)


def values(batches):
    return [to_numpy(batch.data[0]).tolist() for batch in batches]


def expected_batches(orders, size, tail):
    """The tail rules, restated with lists: each epoch's (rows, pad) pairs, given its order."""
    carried = []
    for order in orders:
        line = carried + list(order)
        full = len(line) // size
        batches = [(line[i * size : (i + 1) * size], 0) for i in range(full)]
        rest = line[full * size :]
        carried = rest if tail == "roll_over" else []
        if rest and tail == "keep":
            batches.append((rest, 0))
        if rest and tail == "pad":
            batches.append(((rest + line * -(-size // len(line)))[:size], size - len(rest)))
        yield batches


def write_csr(file, key, matrix, **storage):
    """Write a matrix as AnnData does."""
    group = file.create_group(key)
    group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    for name in ("data", "indices", "indptr"):
        group.create_dataset(name, data=getattr(matrix, name), **storage)
    return group


WORKERS = {
    "none": {},
    "threads": {"num_workers": 2, "thread_pool": True},
    "processes": {"num_workers": 2},
}


def through_json(state):
    return json.loads(json.dumps(state))


def write_vlen(file, key, rows, dtype="int32", **storage):
    """Write rows of different lengths, leaving the empty ones unwritten."""
    dataset = file.create_dataset(key, (len(rows),), h5py.vlen_dtype(np.dtype(dtype)), **storage)
    for number, row in enumerate(rows):
        if len(row):
            dataset[number] = np.asarray(row, dtype)


def padded(rows, width, value=0):
    return [[*row, *[value] * (width - len(row))] for row in rows]


def decodes(it):
    return it.stats()["chunks_decoded"]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ndbatch"]


@contextmanager
def traced_peak():
    """Yield a list that ends up holding the most memory allocated at once, in bytes."""
    peak = []
    # tracemalloc does not see anonymous maps, so have the stores come from numpy.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
        tracemalloc.start()
        try:
            yield peak
            peak.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()


def descriptors():
    """Return the set of what is open, so that no close can make up for a leak."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The listing's own is closed by now.
            found.add((number, *os.fstat(number)[1:3]))
    return found


def settled_descriptors():
    """Return those to compare with later, once the garbage of earlier tests has closed its own."""
    gc.collect()
    return descriptors()


def python(code, *arguments, **environment):
    """Run `code` in a fresh interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def recipes(page, containing="def ", **names):
    """Run those of a page's examples that contain some text, and return what they define."""
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        if containing in code:
            exec(code, names)
    return names


def tutorial(folder):
    """Save the tutorial's programs under their names, and return the lines of each output."""
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S):
        (folder / name).write_text(code)
    return [text.splitlines() for text in re.findall(r"```text\n(.*?)```", page, re.S)]


class Lazy:
    """An array-like that records what it is asked for, and fails on the row `bad`."""

    def __init__(self, array, bad=None, error=None, chunks=None):
        self.array, self.bad, self.error, self.chunks = array, bad, error, chunks
        self.shape, self.dtype = array.shape, array.dtype
        self.keys = []

    def __getitem__(self, key):
        self.keys.append(key)
        if self.bad is not None and self.bad in np.atleast_1d(key):
            raise self.error
        return self.array[key]


class RowByRow(Lazy):
    """An array-like that takes one row number at a time."""

    def __getitem__(self, key):
        row = key[-1] if isinstance(key, tuple) else key
        if not isinstance(row, int):
            raise TypeError("one row at a time")
        return self.array[key]


def seeded(*words):
    return np.random.default_rng(zlib.crc32(" ".join(words).encode()))
