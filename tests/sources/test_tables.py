"""polars, Arrow and Hugging Face tables and columns, and inputs that could swell."""

import datetime

import numpy as np
import pandas as pd
import pytest

from ndbatch import DataLoader, NDArrayIter, concat, view
from tests.support import padded, same, traced_peak

COLUMNS = {
    "id": [3, 2**60 + 1, 5],
    "x": [0.5, None, 2.0],
    "small": [1, 2, 3],
    "gap": [1, None, 3],
    "flag": [True, False, True],
    "text": ["a", "é", "c"],
}


def arrow(columns):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table(columns)
    return pyarrow.concat_tables([table[:1], table[1:]])


def hugging_face(columns):
    backwards = {name: column[::-1] for name, column in columns.items()}
    dataset = pytest.importorskip("datasets").Dataset.from_dict(backwards)
    return dataset.select(list(range(len(dataset)))[::-1])


TABLES = {
    "pandas": lambda columns: pd.DataFrame({n: pd.array(c) for n, c in columns.items()}),
    "polars": lambda columns: pytest.importorskip("polars").DataFrame(columns),
    "arrow": arrow,
    "hugging face": hugging_face,
}
NESTING = [name for name in TABLES if name != "pandas"]


def whole(value):
    return NDArrayIter(value, batch_size=len(value)).next().data[0]


@pytest.mark.parametrize("library", TABLES)
def test_a_column_keeps_its_own_dtype_alone_and_by_name(library):
    table = TABLES[library](COLUMNS)
    assert view(table).columns == list(COLUMNS)
    for name, dtype in {"id": "i8", "x": "f8", "flag": "?", "text": "O"}.items():
        for column in (table[name], view(table)[name], concat([table, table])[3:][name]):
            assert whole(column).dtype == dtype
            same(whole(column), np.array(COLUMNS[name], dtype))


@pytest.mark.parametrize("library", TABLES)
def test_a_table_is_read_by_row_in_its_common_dtype(library):
    table = TABLES[library]({name: COLUMNS[name] for name in ("x", "small", "flag")})
    expected = np.array([[0.5, 1, 1], [np.nan, 2, 0], [2, 3, 1]])
    same(whole(table), expected)
    same(NDArrayIter(table, None, 2, layout="TN").next().data[0], expected[:, :2])
    same(view(table)[::-1, [2, 0]].read(), expected[::-1, [2, 0]])
    same(view(TABLES[library](COLUMNS)).windows(2)[["small", "x"]][1], expected[1:, [1, 0]])
    reordered = TABLES[library]({name: COLUMNS[name] for name in ("flag", "x", "small")})
    same(concat([table, reordered]).read(), [*expected, *expected])
    same(concat([table, TABLES[library](COLUMNS)], join="inner").read(), [*expected, *expected])


@pytest.mark.parametrize("library", TABLES)
def test_the_advice_for_a_table_that_is_refused_works(library):
    gaps = TABLES[library]({name: COLUMNS[name] for name in ("gap", "small")})
    for value in (gaps, gaps["gap"]):
        with pytest.raises(ValueError, match=r"view\(it\).fillna\(value\).*astype\('float64'\)"):
            whole(value)
        same(whole(view(value).fillna(9)).reshape(3, -1)[:, 0], [1, 9, 3])
        same(whole(view(value).astype("float64")).reshape(3, -1)[:, 0], [1, np.nan, 3])
    rounded = TABLES[library]({name: COLUMNS[name] for name in ("id", "x")})
    with pytest.raises(ValueError, match=r"round the integers.*view\(table\)\['id'\]"):
        whole(rounded)
    assert whole(view(rounded)["id"]).tolist() == COLUMNS["id"]


def test_a_frame_of_one_dtype_is_joined_to_one_with_more_columns():
    frames = pd.DataFrame({"a": [1]}), pd.DataFrame({"t": ["x"], "a": [2]})
    both = concat(frames, join="inner")
    assert (both.read().tolist(), both.dtype, both["a"].dtype) == ([[1], [2]], "i8", "i8")


@pytest.mark.parametrize("library", NESTING)
def test_lists_of_numbers_are_ragged_rows(library):
    rows = [[1, 2], [], [3, 4, 5]]
    table = TABLES[library](
        {"ids": rows, "n": [1, 2, 3], "holes": [[1], None, [2]], "s": ["a", None, ""]}
    )
    batch = NDArrayIter(view(table)["ids"], table["ids"], 3).next()
    assert batch.data[0].tolist() == batch.label[0].tolist() == padded(rows, 3)
    assert batch.lengths["data"].tolist() == [2, 0, 3]
    assert view(table)["s"].fillna("?").read().tolist() == ["a", "?", ""]
    with pytest.raises(TypeError, match="nested column 'ids'"):
        view(table)[["n", "ids"]]
    with pytest.raises(ValueError, match=r"'holes'.* a list that is missing"):
        view(table)["holes"]


def test_categories_arrays_and_times_come_as_numpy_has_them():
    pyarrow, polars = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    names, x = ["b", None, "a", "b"], np.arange(24, dtype="f4").reshape(4, 2, 3)
    for column in (
        pyarrow.chunked_array(
            [pyarrow.array(part).dictionary_encode() for part in (names[:2], names[2:])]
        ),
        pyarrow.array(names).dictionary_encode(null_encoding="encode"),
        pd.Series(pd.arrays.ArrowExtensionArray(pyarrow.array(names).dictionary_encode())),
        polars.Series(names, dtype=polars.Enum(["c", "b", "a"])),
    ):
        assert whole(column)[1] == -1
        assert [[*view(column).categories, None][code] for code in whole(column)] == names
    fixed = pyarrow.FixedSizeListArray.from_arrays
    tensor = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(x)
    for column in (fixed(fixed(x.ravel(), 3), 2), tensor, polars.Series(x)):
        same(whole(column[1:]), x[1:])
    day = datetime.date(2020, 1, 2)
    for column in (pyarrow.array([day, None]), polars.Series([day, None])):
        assert whole(column).tolist() == [day, None]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1), (1, 2, 0)])
def test_arrow_tensors_come_as_their_permutation_says(order):
    pyarrow = pytest.importorskip("pyarrow")
    kind = pyarrow.fixed_shape_tensor(pyarrow.int64(), [2, 3, 4], permutation=order)
    lists = pyarrow.FixedSizeListArray.from_arrays(np.arange(72), 24)
    tensors = pyarrow.ExtensionArray.from_storage(kind, lists)
    column = pyarrow.chunked_array([tensors[:0], tensors[:1], tensors[1:]])
    same(whole(column), np.arange(72).reshape(3, 2, 3, 4).transpose(0, *np.add(order, 1)))


def test_arrow_tensors_have_booleans_and_gaps_as_lists_do():
    pyarrow = pytest.importorskip("pyarrow")

    def tensors(rows, kind):
        lists = pyarrow.array(rows, pyarrow.list_(kind, 2))
        return pyarrow.ExtensionArray.from_storage(pyarrow.fixed_shape_tensor(kind, [2]), lists)

    same(whole(tensors([[True, False]], pyarrow.bool_())), [[True, False]])
    same(whole(tensors([[1, None]], pyarrow.float32())), [[1, np.nan]])
    with pytest.raises(ValueError, match="a missing value in one"):
        whole(tensors([[1, None]], pyarrow.int32()))


def test_a_gap_in_a_pandas_column_of_arrow_lists_rounds_no_integer():
    pyarrow, large = pytest.importorskip("pyarrow"), 2**53 + 1
    for rows in ([[large], [7, None]], [{"a": [large]}, {"a": [None]}]):
        column = pd.Series(pd.arrays.ArrowExtensionArray(pyarrow.array(rows)))
        assert whole(column).tolist() == rows


def test_rows_that_hugging_face_has_dropped_have_no_gaps():
    dataset = hugging_face({"n": [1, None, 3], "ids": [[1], None, [2]]}).select([0, 2])
    assert [whole(dataset[name]).tolist() for name in ("n", "ids")] == [[1, 3], [[1], [2]]]


def test_arrow_chunks_that_share_a_dictionary_do_not_swell():
    pyarrow = pytest.importorskip("pyarrow")
    names = pyarrow.array([f"n{number}" for number in range(20_000)]).dictionary_encode()
    chunks = pyarrow.chunked_array([names[low : low + 100] for low in range(0, 20_000, 100)])
    with traced_peak() as peak:
        same(whole(chunks), np.arange(20_000))
    assert peak[0] < 10e6


def test_a_hugging_face_dataset_is_read_where_it_lies(tmp_path):
    datasets = pytest.importorskip("datasets")
    x = np.arange(4_000_000).reshape(-1, 100)
    made = datasets.Dataset.from_dict({"ids": x, "meta": [{"n": n} for n in range(len(x))]})
    made.save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).shuffle(seed=0)
    with traced_peak() as peak:
        batch = NDArrayIter(dataset["ids"], dataset["meta"]["n"], 8, True).next()
    assert batch.data[0].tolist() == dataset[batch.index]["ids"] and peak[0] < x.nbytes / 4
    same(batch.label[0], batch.data[0][:, 0] // 100)
    with pytest.raises(TypeError, match=r"transform.*DataLoader"):
        NDArrayIter(dataset.with_transform(dict))
    assert set(next(iter(DataLoader(dataset, 2)))) == {"ids", "meta"}


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_a_data_loader_reads_a_table_by_row(library, workers):
    table = TABLES[library]({"0": [0, 3, 6], "1": [1, 4, 7], "2": [2, 5, 8]})
    table = table.set_axis(range(3), axis=1).set_axis([9, 8, 7]) if library == "pandas" else table
    for options in ({}, {"batchify_fn": np.stack}):
        with DataLoader(table, 2, **options, **workers) as loader:
            assert [b.tolist() for b in loader] == [[[0, 1, 2], [3, 4, 5]], [[6, 7, 8]]]
            assert loader.dataset is table


def test_a_data_loader_indexes_a_subclass_as_it_does_itself():
    class Pairs(pd.DataFrame):
        def __getitem__(self, row):
            return row * 10

    assert next(iter(DataLoader(Pairs({"a": [1, 2]}), 2))).tolist() == [0, 10]


def sparse_frame():
    values = pd.arrays.SparseArray(np.float32(np.arange(200_000) == 1), fill_value=0)
    return pd.DataFrame(dict.fromkeys(range(100), values))


def narrow_frame():
    return pd.DataFrame(np.ones((100_000, 100), np.uint8)).assign(weight=0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["word " * 20] * 5000 + ["w" * 20_000],
        lambda: [b"word"] * 5000 + [b"w" * 20_000],
        lambda: range(5, 10**10, 3),
        sparse_frame,
        narrow_frame,
    ],
    ids=["texts", "bytes", "range", "sparse frame", "narrow frame"],
)
def test_no_input_swells_at_construction(make):
    value = make()
    with traced_peak() as peak:
        batch = NDArrayIter(value, batch_size=2).next().data[0]
    if isinstance(value, pd.DataFrame):
        expected = np.stack([np.asarray(column[:2]) for _, column in value.items()], 1)
    else:
        expected = np.asarray([*value[:2], value[-1]])[:2]
    assert peak[0] < 10e6 and batch.dtype == expected.dtype
    same(batch, expected)
