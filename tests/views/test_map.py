"""`View.map` against the same function of numpy's arrays."""

import pickle

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged, concat, open_array, view
from tests.support import decodes, python, same, write_vlen
from tests.views.oracle import patches_of, windows_of
from tests.views.test_patches import check, chunks_in, scans

U, V, T = np.random.default_rng(0).random((3, 60, 20, 30), "f4")


def state(u, v, t):
    return (np.stack([u, v, t], 1) - 0.5) / 2


@pytest.fixture
def variables(tmp_path):
    with h5py.File(tmp_path / "era.h5", "w") as file:
        for name, values, rows in (("u", U, 2), ("v", V, 6), ("t", T, 3)):
            file.create_dataset(name, data=values, chunks=(rows, 20, 15), compression=1)
    return [open_array(tmp_path / "era.h5", name) for name in "uvt"]


@pytest.mark.parametrize("buffer_bytes", [2**16, 2**29])
@pytest.mark.parametrize("then", ["nothing", "windows", "patches", "both"])
def test_each_chunk_of_each_input_is_decoded_once(then, buffer_bytes, variables):
    (u, v, t), expected, mapped = variables, state(U, V, T), []
    found = u.map(lambda *rows: mapped.append(len(rows[0])) or state(*rows), v, t)
    if then in ("windows", "both"):
        found, expected = found.windows(3), windows_of([expected], 3)[0]
    if then in ("patches", "both"):
        found, expected = found.patches((8, 8)), patches_of(expected, (8, 8))[0]
    it = NDArrayIter(found, None, 2 if then == "nothing" else 16, True, buffer_bytes=buffer_bytes)
    check(it.repeat(2), expected)
    assert decodes(it) == 2 * (30 + 10 + 20)
    assert sum(mapped) == 1 + 60 * (1 + (then == "nothing"))  # The store keeps what is made.


def test_what_is_made_of_rows_in_memory_is_kept_beneath_windows():
    mapped = []
    windows = view(U).map(lambda u: mapped.append(len(u)) or -u).windows(10)
    check(NDArrayIter(windows, None, 17, True), windows_of([-U], 10)[0])
    assert sum(mapped) == 1 + len(U)


def test_patches_of_unlike_rows_are_mapped_together_after_the_store(tmp_path):
    rows = [np.arange(n * 90, dtype="i4").reshape(n, 90) for n in (70, 85)]
    raw, other = (
        scans(tmp_path, own, name, chunks=(16, 16), compression=1).patches((8, 8), stride=3)
        for name, own in (("raw", rows), ("other", [-2 * row for row in rows]))
    )
    found, expected = raw.map(np.add, other), -patches_of(rows, (8, 8), 3)[0]
    assert found.segments == raw.segments
    it = NDArrayIter(found[:, 1], raw, 50, True, groups="segments", buffer_bytes=2**12)
    check(it.repeat(2), expected[:, 1])
    assert decodes(it) == chunks_in(tmp_path) and "mapped from" in it.explain()


def test_inputs_from_one_array_share_its_reads(variables):
    u = variables[0]
    found = u[:, 0].map(np.subtract, u[:, 5])
    for each, expected in ((found, U[:, 0] - U[:, 5]), (found.windows(1)[:, 0], U[:, 0] - U[:, 5])):
        check(it := NDArrayIter(each, None, 7, True), expected)
        assert decodes(it) == 60


def test_rows_segments_and_chunks_are_the_first_inputs(variables):
    u, v, _ = variables
    assert concat([u, u[:9]]).map(np.add, np.ones((69, 1, 1))).segments == (60, 9)
    options = {"seed": 0, "num_parts": 2, "buffer_bytes": 2**16}
    plain, found = (
        NDArrayIter(each, None, 4, "chunks", **options) for each in (u, u.map(np.add, v))
    )
    assert check(found, U + V) == plain.idx.tolist()


def test_a_lambda_pickles_for_a_new_interpreter_and_for_workers(variables, tmp_path, workers):
    scale = 3
    found = variables[0].map(lambda u: u[:, None] * scale).patches((20, 30))
    (tmp_path / "view").write_bytes(pickle.dumps(found))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[7][0, 1, 2])"
    assert np.float32(python(code, tmp_path / "view")) == (U * 3)[7, 1, 2]
    loader = DataLoader(ArrayDataset(found).transform(np.negative), 16, **workers)
    same(np.concatenate(list(loader)), U[:, None] * -3)


def test_its_cache_needs_a_key_and_still_follows_the_files(variables, tmp_path):
    u, folder = variables[0], tmp_path / "cache"
    for found in (u.map(np.negative), concat([u, u.map(np.negative)[:5]])):
        with pytest.raises(ValueError, match=r"Pass key='v1'.*map\(\)"):
            found.cache(folder)
    same(u.map(np.negative).cache(folder, key="v1").read(), -U)
    same(u.map(np.square).cache(folder, key="v1").read(), U * U)
    with h5py.File(tmp_path / "era.h5", "r+") as file:
        file["u"][-1] = 9
    assert (
        open_array(tmp_path / "era.h5", "u").map(np.negative).cache(folder, key="v1")[-1].max()
        == -9
    )


def test_a_batch_never_shares_memory_with_the_source_or_the_function():
    x, kept = np.arange(4), np.zeros((4, 2))

    def edits(rows):
        rows += 1
        return kept[: len(rows)]

    for batch in NDArrayIter(view(x).map(edits), None, 2):
        batch.data[0][:] = 5
    assert x.tolist() == [0, 1, 2, 3] and not kept.any()


def test_ragged_rows_of_one_length_count_as_dense(stored):
    rows = np.arange(24).reshape(8, 3)
    in_file = stored(lambda file: write_vlen(file, "x", [*rows, [1]], "i8"))
    for even in (view(Ragged(list(rows))), view(in_file)[:8]):
        same(even.map(lambda x: x.sum(1)).read(), rows.sum(1))
        same(view(rows).map(np.add, even)[::-1].read(), 2 * rows[::-1])
        same(even.windows(2)[:, :, 1:].read(), windows_of([rows], 2)[0][:, :, 1:])
    with pytest.raises(TypeError, match=r"is ragged.*transform="):
        view(in_file).map(abs)
    with pytest.raises(TypeError, match=r"different lengths.*episodes='rows'"):
        view(in_file).windows(2)


@pytest.mark.parametrize(
    ("later", "error", "words"),
    [
        (
            lambda x: x[:, :1],
            ValueError,
            r"rows of \(1,\) int64, and for the first row \(2,\) int64",
        ),
        (lambda x: x / 2, ValueError, r"rows of \(2,\) float64"),
        (lambda x: x[:1], ValueError, r"shape \(1, 2\) for \d rows"),
        (lambda x: next(iter(())), RuntimeError, "raised StopIteration"),
        (lambda x: {}["mine"], KeyError, "mine"),
    ],
)
def test_another_answer_later_is_an_error_at_its_batch(later, error, words):
    x = np.arange(12).reshape(6, 2)
    it = NDArrayIter(view(x).map(lambda rows: later(rows) if rows.max() > 8 else rows), None, 2)
    assert check([it.next(), it.next()], x) == [0, 1, 2, 3]
    with pytest.raises(error, match=words):
        it.next()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda v: v.map(3), TypeError, "fn=3 is not callable"),
        (lambda v: v.map(lambda x: x, v), TypeError, r"called as fn\(rows, rows\)"),
        (lambda v: v.map(np.add, v[:5]), ValueError, "has 5 rows.*has 60"),
        (lambda v: v[:0].map(abs), ValueError, "has no rows"),
        (lambda v: v.map(np.add, 1), ValueError, r"others\[0\] is the scalar 1"),
        (lambda v: v.map(lambda x: (x, x)), TypeError, "gave a tuple"),
        (lambda v: v.map(lambda x: None), TypeError, "gave a NoneType"),
        (lambda v: v.map(lambda x: np.stack([x, x])), ValueError, "axis=1"),
        (lambda v: v.map(np.sum), ValueError, r"gave the shape \(\)"),
        (lambda v: v.map(lambda x: np.ma.masked_less(x, 2)), ValueError, "masked values"),
        (lambda v: view(scipy.sparse.eye(2)).map(abs), TypeError, "is sparse.*transform="),
        (lambda v: v + 1, TypeError, r"\.map\(fn\)"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        make(view(U))


@pytest.mark.parametrize("order", [np.random.default_rng(0).permutation(60)[:50], np.s_[::-1]])
def test_a_random_split_is_mapped_a_chunk_at_a_time(order, variables):
    found = variables[1][order].map(np.subtract, U[order])
    same(found.read(), (V - U)[order])
    it = NDArrayIter(found.patches((8, 8)), None, 16, True)
    check(it, patches_of((V - U)[order], (8, 8))[0])
    assert decodes(it) == 20


def test_chunks_too_long_to_be_mapped_at_once_are_refused_with_the_remedy(tmp_path):
    with h5py.File(tmp_path / "series.h5", "w") as file:
        ones = np.ones((64, 512, 512), "f4")
        file.create_dataset("u", data=ones, chunks=(64, 32, 32), compression=1)
    u = open_array(tmp_path / "series.h5")
    with pytest.raises(ValueError, match=r"all the rows of a chunk.*Call map\(\) after"):
        NDArrayIter(u.map(abs).patches((32, 32)), None, 4, True, buffer_bytes=2**24)
    it = NDArrayIter(u.patches((32, 32)).map(abs), None, 4, True, buffer_bytes=2**24)
    same(next(it).data[0], np.ones((4, 32, 32), "f4"))


def test_a_function_that_mixes_rows_is_an_error_and_an_edited_input_is_none():
    x = np.arange(40.0).reshape(20, 2)
    mixed = view(x).map(lambda a: a / a.max())
    for attempt in (mixed.read, lambda: list(NDArrayIter(mixed.windows(2), None, 4, True))):
        with pytest.raises(ValueError, match="work out any mean or maximum beforehand"):
            attempt()
    doubled = view(x).map(lambda a: np.multiply(a, 2, out=a))
    x[0] = 99
    same(doubled.read(), 2 * x)
