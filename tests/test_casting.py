import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import same


@pytest.mark.parametrize("dtype", ["?", "f2", ">i4", "c16", "U3", "M8[s]", "O", "i2,f4"])
def test_dtypes_are_kept(dtype):
    x = np.arange(5).astype(dtype)
    it = NDArrayIter(x, batch_size=2, shuffle=True)
    for batch in it:
        assert batch.data[0].dtype == it.provide_data[0].dtype == x.dtype
        same(batch.data[0], x[batch.index])


def test_dtypes_apply_to_all_inputs_or_by_name():
    x = np.arange(4)
    it = NDArrayIter({"a": x, "b": x}, [x, x], dtype={"b": "f4"}, label_dtype=np.uint8)
    expected = [x.dtype, np.float32, np.uint8, np.uint8]
    assert [array.dtype for array in it.next()] == expected
    assert [desc.dtype for desc in it.provide_data + it.provide_label] == expected


@pytest.mark.parametrize(
    ("source", "target", "edge", "bad"),
    [
        ("i8", "u1", 255, 256),
        ("i1", "u8", 0, -1),
        ("u8", "i8", 2**63 - 1, 2**63),
        ("f8", "i8", -(2.0**63), 2.0**63),
        ("f4", "i1", -128.5, -129),
        ("f2", "i4", 1, np.nan),
        ("f4", "i4", 1, -np.inf),
        ("f8", "f4", np.inf, 1e300),
        ("i4", "f2", 65504, 70000),
        ("O", "i2", 2**15 - 1, 2**70),
    ],
)
def test_a_value_out_of_range_is_an_error_at_its_batch(source, target, edge, bad):
    x = np.array([edge] * 7 + [bad, edge], source)
    it = NDArrayIter(x, batch_size=2, dtype=target)
    for _ in range(3):
        same(it.next().data[0], x[:2].astype(target))
    with pytest.raises(OverflowError, match=r"data 'data' has the value .* wider type"):
        it.next()


def test_sparse_inputs_are_cast_and_checked_too():
    x = scipy.sparse.csr_array([[0, 5], [300, 0]])
    it = NDArrayIter(x, dtype="u1")
    first = it.next().data[0]
    assert (type(first), first.dtype, first.toarray().tolist()) == (type(x), np.uint8, [[0, 5]])
    with pytest.raises(OverflowError, match="300"):
        it.next()
    half = NDArrayIter(x, batch_size=2, dense=True, dtype="f2").next().data[0]
    assert (half.dtype, half.tolist()) == (np.float16, [[0, 5], [300, 0]])


@pytest.mark.parametrize("value", ["300", None])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_objects_that_are_not_numbers_are_not_cast(value, dtype):
    with pytest.raises(TypeError, match=f"data 'data' has the value {value!r}"):
        NDArrayIter(np.array([value], object), dtype=dtype).next()


def test_strings_in_a_list_keep_their_trailing_nuls():
    assert NDArrayIter([b"a\0", b"b"], batch_size=2).next().data[0].tolist() == [b"a\0", b"b"]
