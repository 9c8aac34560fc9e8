"""`astype`, `fillna` and `encode`, a view as a dataset, and what is refused."""

import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged, View, concat, open_hdf5, view
from tests.support import same

X = np.arange(60, dtype=np.int16).reshape(5, 3, 4)
RECORDS = np.zeros(5, [("pt", "f4"), ("eta", "f4"), ("name", "S3")])
V, R, SPARSE = view(X), view(RECORDS), view(scipy.sparse.eye(5, format="csr"))
RAGGED, TEXT = view(Ragged([[1], [2, 3]], pad_value=-1)), view(["b", "a"])


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: V[5], IndexError, "Index 5 is out of range for axis 0.*from -5 to 4"),
        (lambda: V[:, [0, -4]], IndexError, "Index -4 is out of range for axis 1"),
        (lambda: V[np.uint64([2**63])], IndexError, "out of range"),
        (lambda: V[range(9)], IndexError, "Index 8 is out of range"),
        (lambda: V[[True, False]], IndexError, "mask has 2 entries but axis 0 has 5"),
        (lambda: V[[0, 1], [0, 1]], IndexError, "two lists.*one axis at a time"),
        (lambda: view(X[None])[:, 0, :, [1]], IndexError, "move the list's axis"),
        (lambda: V[:, :, :, 0], IndexError, "4 axes is too many"),
        (lambda: V[..., ...], IndexError, "only one"),
        (lambda: V[None], IndexError, "indexed with None. For a new axis"),
        (lambda: V[True], IndexError, "indexed with True"),
        (lambda: V[1.0], IndexError, "indexed with 1.0"),
        (lambda: V[X > 3], IndexError, r"shape \(5, 3, 4\)"),
        (lambda: V[::0], ValueError, "a step other than 0"),
        (lambda: RAGGED[:, :1], IndexError, "only be chosen whole"),
        (lambda: V["pt"], KeyError, "no names for its columns"),
        (lambda: R[["pt", "Etaa"]], KeyError, r"no column 'Etaa'. The nearest are \['eta'"),
        (lambda: R[["pt", "pt"]], KeyError, "named 2 times"),
        (lambda: R["pt", :], IndexError, "come last"),
        (lambda: R[["pt", "name"]], TypeError, "no common dtype.*'name'"),
        (lambda: view(X, axis=3), ValueError, "axis=3 is out of range.*from -3 to 2"),
        (lambda: view(X, axis="N"), TypeError, "axis='N' is not an integer"),
        (lambda: view(V[1:], axis=1), ValueError, "Pass axis= to the view"),
        (lambda: view(3), ValueError, "scalar 3"),
        (View, TypeError, "made by ndbatch.view"),
        (lambda: V.astype("U3"), TypeError, "only numbers are cast"),
        (lambda: V.astype("flaot"), TypeError, "names no dtype"),
        (lambda: TEXT.astype(int), TypeError, r"use .encode\(\)"),
        (lambda: view([1j]).astype(float), TypeError, "imaginary"),
        (lambda: RAGGED.astype("u1"), ValueError, "pad_value=-1"),
        (lambda: V.fillna(0.5), ValueError, "value=0.5 cannot be held"),
        (lambda: TEXT.encode().fillna("c"), ValueError, r"encode\(\[\*v.categories, 'c'\]\)"),
        (lambda: TEXT.encode("ab"), TypeError, "is not a list"),
        (lambda: TEXT.encode(["a", "a"]), ValueError, "'a' 2 times"),
        (SPARSE.encode, TypeError, "Choose a dense column"),
        (lambda: V.windows(0), ValueError, "length=0"),
        (lambda: V.windows(2, stride=1.5), TypeError, "stride=1.5"),
        (lambda: V.windows(2, pad=1), TypeError, "pad=1 is not a pair"),
        (lambda: V.windows(2, pad=(0, -1)), ValueError, r"pad\[1\]=-1"),
        (lambda: V.windows(2, pad=(1, 0), pad_value=np.nan), ValueError, "pad_value=nan"),
        (lambda: V.windows(6), ValueError, "no window.*has 5 steps.*raise pad"),
        (lambda: V[:0].windows(2, pad=(5, 5)), ValueError, "has 0 steps.*at least one step"),
        (lambda: V.windows(2, episodes=[2, 5]), ValueError, r"adds up to 7.*np.diff\(ends"),
        (lambda: V.windows(2, episodes=[6, -1]), ValueError, "not a list of lengths"),
        (lambda: V.windows(2, episodes="row"), ValueError, "or 'rows'"),
        (lambda: V.windows(2, episodes=5), (TypeError, ValueError), "not a list of lengths"),
        (lambda: V[:, 0, 0].windows(2, episodes="rows"), ValueError, "takes axis 1 as time"),
        (lambda: concat([X, X]).windows(2), ValueError, r"episodes=v.segments.*\[len\(v\)\]"),
        (lambda: V[::-1].windows(2), ValueError, "not in their stored order"),
        (lambda: SPARSE.windows(2), TypeError, "is sparse"),
        (lambda: RAGGED.windows(2), TypeError, "episodes='rows'"),
        (lambda: V.mask, AttributeError, r"Take that of .windows"),
        (lambda: V.windows(2).cache("a", key="b"), ValueError, "Cache first, as in"),
        (lambda: TEXT.cache("a", key="b"), TypeError, r"only numbers.*encode\(\)"),
        (lambda: V.cache(None), TypeError, "folder=None"),
        (lambda: concat([]), ValueError, "no inputs"),
        (lambda: concat(X), TypeError, "Pass a list of inputs"),
        (lambda: concat([X, X[:, :2]]), ValueError, r"\(5, 2, 4\) int16 in input 1"),
        (lambda: concat([[1, 2], TEXT.encode()]), ValueError, r"encode\(categories\)"),
        (lambda: concat([TEXT, [1, 2]]), ValueError, "no common dtype"),
        (lambda: np.asarray(SPARSE), TypeError, r"Use .read\(\)"),
        (lambda: NDArrayIter(V, layout="TN"), ValueError, "axis="),
        (lambda: NDArrayIter(V[:0]), ValueError, "has no rows"),
    ],
)
def test_a_mistake_is_refused_when_the_view_is_made_with_the_remedy(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_chunks_cannot_follow_rows_that_do_not_ascend(stored):
    backwards = view(stored(X, chunks=(2, 3, 4)))[::-1]
    for each in (backwards, concat([X, backwards]), backwards.windows(2, episodes=[5])):
        with pytest.raises(ValueError, match=r"do not ascend in storage.*rows="):
            NDArrayIter(each, shuffle="chunks")


def test_a_plain_open_hdf5_follows_the_layout_and_no_other_view_does(stored):
    plain = open_hdf5(stored(X).file.filename, "x")
    same(NDArrayIter(plain, None, 2, layout="TNC").next().data[0], X[:, :2])
    same(view(plain, axis=1).read(), np.moveaxis(X, 1, 0))
    with pytest.raises(ValueError, match="axis="):
        NDArrayIter(plain[1:], layout="TNC")


def test_a_cast_or_a_promotion_that_loses_a_value_is_an_error_at_its_batch(stored):
    integers = np.array([1, 2, 3, 4, 2**53 + 1, 6])
    for each, error in [
        (view(stored(integers, compression=1)).astype("i4"), OverflowError),
        (concat([stored(integers, compression=1), [0.5]]), ValueError),
        (concat([integers, [0.5]]), ValueError),
        (view(stored(integers, compression=1)).encode([1, 2, 3, 4, 6]), ValueError),
    ]:
        it = NDArrayIter(each, None, 2)
        assert [it.next().index.tolist() for _ in range(2)] == [[0, 1], [2, 3]]
        with pytest.raises(error, match=str(2**53 + 1)):
            it.next()
        assert len(list(NDArrayIter(each, rows=[0, 3, 5]))) == 3


def test_fillna_fills_nan_none_and_masked_values_and_writes_to_no_input():
    floats, masked = np.array([[1, np.nan], [np.nan, 4]]), np.ma.masked_equal([[1, 9], [9, 4]], 9)
    matrix = scipy.sparse.csr_matrix(floats)
    for each in (floats, masked, matrix, np.array([[1, None], [np.nan, 4]], object)):
        same(view(each).fillna(0)[::-1, [1, 0]].read(), [[4, 0], [0, 1]])
    assert view(Ragged([[np.nan], [1, np.nan]])).fillna(7)[1].tolist() == [1, 7]
    same(view(masked.astype("f4")).read(), floats)
    same(view(masked)[:, 0].windows(2, pad=(0, 1), pad_value=5).fillna(0).read(), [[1, 0], [0, 5]])
    assert np.isnan(floats).sum() == np.isnan(matrix.data).sum() == 2 and masked.data.sum() == 23


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (np.array(["b", None, "a", "b"], object), ["a", "b"]),
        (np.array([7.5, np.nan, -1, 7.5], "f4"), [-1, 7.5]),
        (np.ma.masked_equal([7, 0, 3, 7], 0), [3, 7]),
    ],
)
def test_encode_gives_codes_into_the_sorted_values_or_a_list(values, names):
    codes = view(values).encode()
    assert (codes.categories, codes.read().tolist(), codes.dtype) == (names, [1, -1, 0, 1], "i8")
    again = codes.encode(["other", *names[::-1]])
    assert again.read().tolist() == [1, -1, 2, 1] and again.fillna("other")[1] == 0
    assert NDArrayIter(again).categories == {"data": ["other", *names[::-1]]}


def test_dates_are_filled_and_narrow_floats_are_found_in_a_list():
    days = view(np.array(["2020-01-02", "NaT"], "M8[D]"))
    assert days.fillna(np.datetime64("1970-01-01"))[1] == np.datetime64("1970-01-01")
    assert view(np.float32([0.1, 0.2])).encode([0.2, 0.1]).read().tolist() == [1, 0]


def test_astype_bytes_gives_stored_text_of_any_kind_as_it_is(stored):
    texts = [b"\xff\0a", "é".encode(), b""]
    for each in (np.array(texts), stored(np.array(texts)), view(stored(np.array(texts))).read()):
        assert view(each).astype(bytes).read().tolist() == texts
    both = view(stored(np.array(texts)))
    assert [a[1] for a in NDArrayIter(both, both.astype(bytes), 3).next()] == ["é", texts[1]]


def test_a_view_is_a_dataset(stored, workers):
    windows = open_hdf5(stored(X, compression=1).file.filename, "x")[:, 0].windows(2)
    expected = np.stack([X[:-1, 0], X[1:, 0]], 1)
    same(list(windows), expected)
    same(windows[-1, 0, [3, 1]], expected[-1, 0, [3, 1]])
    for dataset in (windows, ArrayDataset(windows).transform(np.copy)):
        with DataLoader(dataset, 3, **workers) as loader:
            same(np.concatenate(list(loader)), expected)


def test_torchs_own_loader_takes_a_view(stored):
    torch = pytest.importorskip("torch")
    rows = open_hdf5(stored(X, compression=1).file.filename, "x")[:, 1]
    same(torch.cat(list(torch.utils.data.DataLoader(rows, 2))), X[:, 1])
