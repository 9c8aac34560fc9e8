"""What every source owes to the engine and to wrappers, and that any of one kind can be joined."""

import os

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, Ragged, concat, open_hdf5
from ndbatch.arrays import ranges
from ndbatch.columns import Cut, Dense
from ndbatch.inputs import open_inputs
from ndbatch.sources import Hints, Source, SourceView
from tests.sources.test_ragged import KINDS, sequences
from tests.support import descriptors, padded, same, seeded, settled_descriptors
from tests.test_contract import SOURCES, SPARSE

X = np.arange(1, 361, dtype=np.int32).reshape(90, 4) % 7
STORED = [kind for kind in SOURCES if not kind.startswith(("jax", "view"))]
DENSE = [k for k in STORED if 2 in SOURCES[k][0] and k not in {*SPARSE, "big-endian"}]


def opened(value):
    return open_inputs([("x", value)], "N")[0].source


def batch_of(column):
    (batch,) = column.cut(Cut(10**6))
    return batch


@pytest.mark.parametrize("kind", STORED)
def test_every_way_to_read_a_source_gives_the_same_rows(kind, stored, tmp_path):
    rng, (ranks, make) = seeded(kind), SOURCES[kind]
    for x in [X[:, 0]] * (1 in ranks) + [X] * (2 in ranks):
        source = opened(make(x, stored, tmp_path))
        cuts = np.sort(rng.permutation(len(x) + 1)[:12])
        for starts, stops in [(cuts[::2], cuts[1::2]), (np.array([7]), np.array([35]))]:
            rows = ranges(starts, stops)
            same(batch_of(source.take(rows)), x[rows])
            same(batch_of(source.take_runs(starts, stops)), x[rows])
        if kind not in SPARSE:
            for wanted in (range(7, 35), range(len(x)), np.arange(1, len(x), 3, np.uint32)):
                source.read_into(wanted, out := np.empty(x[wanted].shape, source.spec.dtype))
                same(out, x[wanted])


def joined_batches(values):
    for buffer_bytes in (0, 900, 2**20):
        yield from NDArrayIter(
            concat(values, join="position"), None, 7, True, buffer_bytes=buffer_bytes
        ).repeat(2)


@pytest.mark.parametrize("kinds", [DENSE, sorted(SPARSE)], ids=["dense", "sparse"])
def test_any_sources_of_one_kind_can_be_joined(kinds, stored, tmp_path):
    kinds = [kind for kind in kinds if not kind.startswith("torch")]
    pieces = np.array_split(X, len(kinds))
    values = [SOURCES[k][1](x, stored, tmp_path) for k, x in zip(kinds, pieces, strict=True)]
    for batch in joined_batches(values):
        same(batch.data[0], X[batch.index])


def test_ragged_sources_can_be_joined(stored, tmp_path):
    pieces = [sequences(9, 4 + number, number) for number in range(len(KINDS))]
    rows = [row for piece in pieces for row in piece]
    values = [make(p, stored, tmp_path) for make, p in zip(KINDS.values(), pieces, strict=True)]
    for batch in joined_batches(values):
        expected = [rows[row] for row in batch.index]
        assert batch.data[0].tolist() == padded(expected, max(map(len, expected)))


def test_categoricals_from_anywhere_share_one_numbering(stored):
    def write(file):
        file.update({"x/codes": [1, -1, 0], "x/categories": [b"c", b"a"]})
        file["x"].attrs["encoding-type"] = "categorical"

    labels = pytest.importorskip("pandas").Categorical(["b", "a"])
    it = NDArrayIter(concat([labels, stored(write)]), None, 5)
    assert (it.categories, it.next()["data"].tolist()) == ({"data": [*"abc"]}, [1, 0, 0, -1, 2])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (X, X[:, :2]),
        (X, X.astype("U1")),
        (X, scipy.sparse.csr_matrix(X)),
        (Ragged([[1]]), Ragged([[1]], pad_value=-1)),
    ],
)
def test_unlike_sources_are_not_joined(first, second):
    with pytest.raises(ValueError, match=r"Cannot join .* in input 1 .* in input 0"):
        concat([first, second])


class Negated(Source):
    """A wrapper with no more in it than it must have."""

    def __init__(self, inner):
        super().__init__(inner.spec, Hints.over([inner], "-"), reads=[inner], groups=inner.groups)
        self.inner = inner

    def take(self, rows):
        return Dense(-self.inner.take(rows).values)


def shards(folder, count):
    for number, rows in enumerate(np.split(X, count)):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=rows, compression="gzip")
    return open_hdf5(folder / "*.h5", "x")


def test_a_wrapper_checks_and_closes_the_files_beneath_it(tmp_path):
    before = settled_descriptors()
    source = Negated(opened(shards(tmp_path, 3)))
    with NDArrayIter(SourceView.plain(source), None, 8, True) as it:
        for batch in it:
            same(batch.data[0], -X[batch.index])
        os.truncate(tmp_path / "1.h5", 0)
        with pytest.raises(OSError, match=r"1\.h5.*shrunk"):
            list(it)
    assert descriptors() == before  # `source` is still alive.


@pytest.mark.parametrize("number", [1, 17])
def test_joined_files_are_checked_though_their_rows_are_cached(tmp_path, number):
    it = NDArrayIter(shards(tmp_path, 18), None, 8, True)
    assert len(list(it)) == 12
    os.truncate(tmp_path / f"{number}.h5", 0)
    with pytest.raises(OSError, match=rf"/{number}\.h5"):
        list(it)
