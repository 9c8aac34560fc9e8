"""The names of codes and of columns, where a format has ways of its own."""

import operator
from contextlib import ExitStack

import h5py
import numpy as np
import pandas as pd
import pytest

from ndbatch import DataLoader, NDArrayIter, concat, view
from tests.meaning.formats import AnnDataLazy, HuggingFace, TenX, enum
from tests.support import same


def coded(values, **codes):
    return np.array(values, h5py.enum_dtype(codes, "i4"))


def test_an_enum_keeps_its_codes_and_is_numbers_too(stored):
    dataset = stored(coded([3, 1], cat=1, dog=3))
    labels = view(dataset)
    assert (labels.categories, labels.dtype) == ([None, "cat", None, "dog"], "i4")
    assert concat([dataset, [1]]).read().tolist() == [3, 1, 1]
    assert labels.encode([1, 3]).read().tolist() == labels.encode().read().tolist() == [1, 0]
    assert view(["cat"]).encode(labels.categories).read().tolist() == [1]
    assert labels.fillna(0).windows(2, pad=(1, 0), pad_value=9)[0].tolist() == [9, 3]
    assert concat([dataset, np.array(["cow"], object)]).read().tolist() == ["dog", "cat", "cow"]
    assert view(stored(coded([1], false=0, true=1))).categories is None


def test_an_enum_that_no_list_can_hold_is_still_joined_by_name(stored):
    one, other = stored(coded([-1, 10**9], unknown=-1, cat=10**9)), stored(coded([0], cat=0))
    assert view(one).categories is None and NDArrayIter(one).categories == {}
    joined = concat([one, other])
    assert [joined.categories[code] for code in joined.read()] == ["unknown", "cat", "cat"]


def test_numbers_that_cannot_be_renumbered_are_refused(stored):
    one, other = stored(coded([0, 7], cat=0)), stored(coded([1], cat=1))
    it = NDArrayIter(concat([other, one]), None, 2)
    assert it.next().data[0].tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"input 1 .* has the code 7, which has no name"):
        it.next()
    with pytest.raises(ValueError, match="unclear what the numbers of input 2"):
        concat([one, other, [1]])


def test_an_enum_inside_joined_compounds_is_renumbered_however_it_is_read(stored):
    one = stored(np.array([(0.5, 0)], [("x", "f4"), ("y", enum(["cat", "dog"]))]))
    other = stored(np.array([(1, 1.5)], [("y", enum(["dog", "cat"])), ("x", "f4")]))
    for joined in (concat([one, other]), concat([view(one)[["x", "y"]], view(other)[["y", "x"]]])):
        assert [tuple(row) for row in joined.read().tolist()] == [(0.5, 0), (1.5, 0)]
        assert joined[["y", "x"]][:, 0].categories == joined["y"].categories == ["cat", "dog"]


def test_a_table_with_class_labels_is_numbers_and_is_renumbered_in_a_join(tmp_path):
    write = HuggingFace(tmp_path, None).labelled
    one, other = (
        write(["cat", "dog"], [0, -1]),
        write(["dog", "cat"], [1, 0]).shuffle(0).sort("kind"),
    )
    same(NDArrayIter(other, None, 2).next().data[0], [[0.5, 0], [0.5, 1]])
    joined = concat([one, other])
    same(joined.read(), [[0.5, 0], [0.5, -1], [0.5, 1], [0.5, 0]])
    for labels in (
        joined[:, 1],
        joined[:, ::-1][:, 0],
        concat([view(one)[:, 1], view(other)[:, 1]]),
    ):
        same(labels.read(), [0, -1, 1, 0])


def test_lists_of_class_labels_are_renumbered_too():
    datasets, columns = pytest.importorskip("datasets"), []
    for names in (["O", "PER"], ["PER", "O"]):
        features = datasets.Features(tags=datasets.Sequence(datasets.ClassLabel(names=names)))
        columns.append(datasets.Dataset.from_dict({"tags": [["O", "PER", "O"]]}, features)["tags"])
    joined = concat(columns)
    assert joined.categories == ["O", "PER"] and joined[0].tolist() == joined[1].tolist()


def test_a_column_that_hugging_face_would_decode_is_refused():
    datasets, image = pytest.importorskip("datasets"), {"bytes": b"png", "path": None}
    dataset = datasets.Dataset.from_dict({"image": [image], "inner": [{"all": [image]}], "n": [1]})
    dataset = dataset.cast_column("inner", {"all": datasets.Sequence(datasets.Image())})
    undecoded = dataset.cast_column("image", datasets.Image(decode=False))
    dataset = dataset.cast_column("image", datasets.Image())
    for given in (dataset, dataset["image"], dataset["inner"]):
        with pytest.raises(TypeError, match=r"Hugging Face Image.*DataLoader"):
            NDArrayIter(given)
    assert view(dataset)["n"].read().tolist() == [1] and view(undecoded)["image"][0] == image


def test_a_polars_categorical_needs_a_list_of_names():
    polars = pytest.importorskip("polars")
    labels = polars.Series("y", ["bird", "cat", None, "cat"], polars.Categorical)
    lazy = (view(labels), view(labels.to_frame())["y"], concat([labels[:1], view(labels)[1:]]))
    for use in (lambda: NDArrayIter(labels), *(v.read for v in lazy), lambda: lazy[0].categories):
        with pytest.raises(TypeError, match=r"Enum\(names\).*encode\(names\)"):
            use()
    assert all(v.encode(["cat", "bird"]).read().tolist() == [1, 0, -1, 0] for v in lazy)


def test_slices_of_a_lazy_anndata_column_keep_their_codes(tmp_path):
    with ExitStack() as stack:
        column = AnnDataLazy(tmp_path, stack).categories(["a", "b", "c"], [0, 1, 2]).value
        assert (view(column[1:]).read().tolist(), view(column[1:]).categories) == ([1, 2], [*"abc"])


def test_10x_features_are_matched_by_id(tmp_path):
    with ExitStack() as stack:
        write = TenX(tmp_path, stack).columns
        one = write(["CD4", "CD4", "old"], np.array([[1, 2, 3]]), ["gene", "antibody", "third"])
        other = write(["new", "CD4", "CD4"], np.array([[3, 2, 1]]), ["third", "antibody", "gene"])
        for joined in (
            concat([one.value, other.value]),
            concat([concat([one.value]), other.value]),
        ):
            assert joined.columns == ["CD4", "CD4", "old"]
            same(joined.read(), [[1, 2, 3]] * 2)


def test_default_names_are_no_names():
    values, named = np.array([[1, 2]]), pd.DataFrame({"a": [1], "b": [2]})
    for default in (pd.DataFrame(values), pd.DataFrame(values, columns=["0", "1"])):
        same(concat([default, values]).read(), [[1, 2]] * 2)
        same(concat([view(default)[:, 1:], values[:, 1:]]).read(), [[2]] * 2)
        same(concat([default, default.iloc[:, ::-1]]).read(), [[1, 2]] * 2)
        with pytest.raises(ValueError, match="has none"):
            concat([named, default])


def test_an_xarray_tables_numbers_are_names_to_float32s_precision():
    xarray = pytest.importorskip("xarray")
    table = xarray.DataArray([[1, 2]], {"level": [0.1, 0.7]}, ("time", "level"))
    rounded = table.assign_coords(level=np.float32([0.1, 0.7]))
    same(concat([table, rounded, rounded[:, ::-1]]).read(), [[1, 2]] * 3)
    assert view(table.assign_coords(level=[0, 1])).columns is None
    with pytest.raises(ValueError, match="the name of axis 1"):
        concat([table, table.rename(level="depth")])


@pytest.mark.parametrize("name", [None, "id"])
def test_an_index_that_pandas_stored_is_no_feature(name):
    pyarrow, polars = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    frame = pd.DataFrame({"a": [1.0, 2.0]}, pd.Index([7, 3], name=name))
    table = pyarrow.Table.from_pandas(frame)
    tables = [table, table.to_batches()[0]]
    if name is None:  # The others keep no more of it than its name.
        tables += [polars.from_arrow(table), table.to_pandas(ignore_metadata=True)]
        tables += [pytest.importorskip("datasets").Dataset.from_pandas(frame)]
    for given in tables:
        assert view(given).columns == ["a"]
        same(NDArrayIter(given, None, 2).next().data[0], [[1], [2]])
    same(view(table[name or "__index_level_0__"]).read(), [7, 3])


def test_a_series_is_read_by_position_unless_a_sampler_gives_the_keys():
    series = pd.Series(["c", "b", "a"], [2, 1, 0], "category")
    assert DataLoader(series, 3).next() == ["c", "b", "a"]
    assert DataLoader(series, 2, sampler=[0, 2]).next() == ["a", "c"]
    assert DataLoader(pytest.importorskip("torch").utils.data.Subset(series, [0]), 1).next() == [
        "c"
    ]


@pytest.mark.parametrize("other", [3, "a", np.float32(1), [1, 2], np.ones(2), pd.Series([1, 2])])
def test_a_view_takes_no_arithmetic_and_is_not_compared_with_values(other):
    lazy = view([1, 2])
    names = "add sub mul truediv floordiv pow and_ or_ xor eq ne lt ge"
    for operation in (*(getattr(operator, name) for name in names.split()), np.maximum):
        for operands in ((lazy, other), (other, lazy)):
            with pytest.raises(TypeError, match=r"\.read\(\).*map"):
                operation(*operands)
    assert lazy == lazy and lazy not in (None, view([1, 2])) and np.asarray(lazy).sum() == 3


def test_floats_that_name_a_tables_columns_are_not_rounded():
    seconds = [1.6e9, 1.6e9 + 60]
    frames = [pd.DataFrame([[1, 2]], columns=names) for names in (seconds, seconds[::-1])]
    same(concat(frames).read(), np.array([[1, 2], [2, 1]]))
    with pytest.raises(ValueError, match="different columns"):
        concat([pd.DataFrame([[1]], columns=[name]) for name in seconds])
    xarray = pytest.importorskip("xarray")
    same(concat(list(map(xarray.DataArray, frames))).read(), np.array([[1, 2], [2, 1]]))


@pytest.mark.parametrize("choose", [lambda table: table, lambda table: table["x"]])
@pytest.mark.parametrize("in_lists", [False, True])
def test_class_labels_inside_objects_must_agree(in_lists, choose):
    datasets = pytest.importorskip("datasets")

    def piece(*names):
        label, lists = datasets.ClassLabel(names=[*names]), datasets.Sequence
        feature, value = (lists(lists(label)), [[0]]) if in_lists else ({"k": label}, {"k": 0})
        features = datasets.Features({"x": feature})
        return choose(view(datasets.Dataset.from_dict({"x": [value]}, features)))

    assert len(concat([piece("a", "b"), piece("a", "b")])) == 2
    with pytest.raises(ValueError, match="class names inside"):
        concat([piece("a", "b"), piece("b", "a")])


def test_the_same_codes_with_other_names_have_a_copy_of_their_own(tmp_path):
    a, b = (pd.Series(pd.Categorical.from_codes([0, 0, 1], [*names])) for names in ("xy", "yx"))
    for whole in (view(a), view(b), concat([a, a]), concat([a, b])):
        codes = whole.encode(["x", "y"])
        same(codes.cache(tmp_path, key="k").read(), codes.read())


@pytest.mark.parametrize(("library", "make"), [("xarray", "DataArray"), ("zarr", "array")])
def test_a_copy_is_named_by_all_that_a_library_holds_in_memory(tmp_path, library, make):
    for second in (1.0, -7.0):
        values = np.r_[0, second, 2:100]
        array = getattr(pytest.importorskip(library), make)(values)
        same(view(array).cache(tmp_path, key="k").read(), values)
