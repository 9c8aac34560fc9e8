import numpy as np
import pandas as pd
import pytest

from ndbatch import NDArrayIter
from tests.support import same


def whole(value, **options):
    return NDArrayIter(value, batch_size=len(value), **options).next().data[0]


@pytest.mark.parametrize("wrap", [pd.Categorical, pd.CategoricalIndex, pd.Series])
def test_categoricals_come_as_codes_with_their_names(wrap):
    it = NDArrayIter(np.zeros(4), {"y": wrap(pd.Categorical(["b", None, "a", "b"]))}, 4)
    codes = it.next()["y"]
    assert (codes.dtype, codes.tolist()) == (np.int64, [1, -1, 0, 1])
    assert it.categories == {"y": ["a", "b"]}


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (pd.Series([2**60 + 1, 2], dtype="Int64"), "i8", [2**60 + 1, 2]),
        (pd.Series([1.5, None], dtype="Float32"), "f4", [1.5, np.nan]),
        (pd.Series(["a", "b"]), "O", ["a", "b"]),
        (
            pd.DataFrame({"a": [1, 2], "b": [0.5, 1], "c": [True, False]}),
            "f8",
            [[1, 0.5, 1], [2, 1, 0]],
        ),
        (pd.DataFrame({"a": [1], "b": ["x"]}), "O", np.array([[1, "x"]], object)),
    ],
)
def test_columns_keep_their_values(value, dtype, expected):
    assert whole(value).dtype == dtype
    same(whole(value), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.Series([1, None], dtype="Int64"), "missing values.*fillna"),
        (pd.DataFrame({"id": [2**60 + 1], "b": [0.5]}), "round the integers in column 'id'"),
        (pd.DataFrame({"a": [1], "c": pd.Categorical(["x"])}), "categorical column 'c'"),
    ],
)
def test_columns_that_would_change_are_refused(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        whole(value)
