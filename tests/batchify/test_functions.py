from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse

from ndbatch import DataContainer
from ndbatch.batchify import AsList, Dict, Group, Pad, Stack, Tuple
from tests.support import needs, same

Point = namedtuple("Point", "x y")


def test_stack_keeps_the_structure_and_the_dtypes():
    def sample(n):
        meta = {"raw": b"r", "words": ["w"] * n, "none": None}
        return Point(np.full(2, n, "u1"), ([np.float32(n), np.ones(3)], [[n, n]], True, meta))

    batch = Stack()([sample(0), sample(2)])
    (scalar, ones), nested, flags, meta = batch.y
    assert type(batch) is Point and type(batch.y) is tuple and type(batch.y[0]) is list
    assert [a.dtype.name for a in (batch.x, scalar, nested, flags)] == [
        *("uint8", "float32", "int64", "bool")
    ]
    same(batch.x, [[0, 0], [2, 2]])
    same(ones, np.ones((2, 3)))
    same(nested, [[[0, 0]], [[2, 2]]])
    assert meta == {"raw": [b"r", b"r"], "words": [[], ["w", "w"]], "none": [None, None]}


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2.5], np.array([1, 2.5])),
        ([np.float32(1), 0], np.array([1, 0], "f4")),
        ([np.array([1], "i2"), [2]], np.array([[1], [2]], "i2")),
        ([np.array([1], ">i4")], np.array([[1]], "=i4")),
        ([np.array(["a"]), np.array(["bc"])], np.array([["a"], ["bc"]])),
    ],
)
def test_python_numbers_follow_the_arrays_beside_them(samples, expected):
    batch = Stack()(samples)
    same(batch, expected)
    assert batch.dtype == expected.dtype


@pytest.mark.parametrize(
    "samples",
    [
        [[1, 2], [3, 4]],
        [[0.5], [2e300]],
        [[True], [False]],
        [[2**63], [2**63]],
        [[1, 0.5]],
        [[], []],
    ],
)
def test_lists_of_python_numbers_are_stacked_as_numpy_does(samples):
    stacked, expected = Stack()(samples), np.array(samples)
    assert (stacked.dtype, stacked.tolist()) == (expected.dtype, expected.tolist())


def test_sparse_rows_are_stacked_into_a_matrix():
    matrix = scipy.sparse.random(4, 6, 0.5, "csr", random_state=0)
    same(Stack()([matrix[[2]], matrix[[0]]]), matrix.toarray()[[2, 0]])


def nested(depth):
    return 1 if not depth else {"k": nested(depth - 1)}


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (
            [{"a": {"b": 1}}, {"a": {"c": 1}}],
            r"sample\['a'\]\['b'\] is present.*missing in its sample 1",
        ),
        ([{"a": 1}, {"a": 1, "b": 2}], r"sample\['b'\] is missing"),
        ([(1, (2, 3)), (1, (2,))], r"sample\[1\] has 2 items.*1 items"),
        ([Point(1, 2), (1, 2)], "has the fields"),
        (
            [{"a": [1]}, {"a": [1]}, {"a": "1"}],
            r"sample\['a'\] is of type list.*str in its sample 2",
        ),
        ([(1, None), (1, 2)], r"sample\[1\] is of type NoneType"),
        ([{"a": [1, 2]}, {"a": [1]}], r"sample\['a'\] has the shapes \(2,\), \(1,\).*Pad"),
        ([np.ones(2), np.ones((2, 1))], "one number of axes"),
        ([np.ones(1, "f4"), np.ones(1, "f8")], "dtypes float32 and float64"),
        ([np.int8(1), 0.5], "dtypes float64 and int8"),
        ([np.int8(1), 300], "300, which int8 cannot hold"),
        ([2**63, -1], "would round"),
        ([2**60 + 1, 0.5], "would round"),
        ([[2**63 + 1, 1]], "would round"),
        ([2**70], "64-bit"),
        ([[[1], [1, 2]]], "not one array"),
        ([nested(33)], "nested more than 32"),
        ([LOOP], "nested more than 32"),
        ([DataContainer(1)], "ndbatch.collate"),
        ([], "no samples"),
    ],
)
def test_samples_that_differ_are_an_error_that_names_the_path(samples, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        Stack()(samples)


def test_nesting_of_32_is_allowed():
    assert Stack()([nested(32)]).keys() == {"k"}


@pytest.mark.parametrize("seed", range(20))
def test_pad_is_np_pad_of_each_sample(seed):
    rng = np.random.default_rng(seed)
    ndim = int(rng.integers(1, 4))
    axes = tuple(np.flatnonzero(rng.random(ndim) < 0.6).tolist()) or (0,)
    shapes = np.full((5, ndim), 2)
    shapes[:, axes] = rng.integers(0, 6, (5, len(axes)))
    samples = [rng.integers(0, 9, shape).astype("i2") for shape in shapes]

    def expected(shape):
        return [np.pad(s, [(0, n) for n in shape - s.shape], constant_values=-1) for s in samples]

    same(Pad(pad_val=-1)(samples), expected(shapes.max(0)))
    rounded = shapes.max(0)
    rounded[list(axes)] = -(-rounded[list(axes)] // 4) * 4
    batch, lengths = Pad(axes, -1, ret_length=True, dtype="f4", round_to=4)(samples)
    same(batch, expected(rounded))
    same(lengths, shapes[:, axes])
    assert batch.dtype == np.float32


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [[], [1]], [[], []], [[7]]])
def test_equal_and_empty_rows_are_padded_like_any_other(rows):
    batch, lengths = Pad(pad_val=9, ret_length=True, round_to=4)(rows)
    width = 4 * any(rows)
    same(batch, np.reshape([[*row, 9, 9, 9, 9][:width] for row in rows], (len(rows), width)))
    assert lengths.tolist() == list(map(len, rows)) and batch.dtype == np.int64


def test_an_empty_list_takes_the_other_axes_of_its_neighbours():
    same(Pad(-2)([[], [[1, 2]]]), [[[0, 0]], [[1, 2]]])


@pytest.mark.parametrize(
    ("function", "samples", "message"),
    [
        (Pad(0), [np.ones((1, 2)), np.ones((1, 3))], r"\(1, 2\), \(1, 3\).*axis=None"),
        (Pad(2), [np.ones(2)], "no axis=2"),
        (Pad(round_to=8), [np.ones((3, 2)), np.ones((3, 4))], r"Pad\(axis=1\)"),
        (Pad(ret_length=True), [np.ones((1, 2)), np.ones((3, 4))], "Name the axes"),
        (Pad(pad_val=-1), [np.ones(2, "u1")], "pad_val=-1 cannot be held"),
        (Pad(dtype="u1"), [[300]], "uint8 cannot hold"),
        (Pad(), [(np.ones(2), np.ones(2))], r"a tuple.*Tuple\(...\)"),
        (Pad(), [{"a": 1}], "Pad cannot pad"),
        (Tuple(Pad(), Pad()), [(1, 2, 3)], "tuple of 3, but Tuple has 2"),
        (
            Tuple(Stack(), Dict({"a": Stack()})),
            [(1, {"a": [1]}), (1, {"a": []})],
            r"sample\[1\]\['a'\]",
        ),
        (Dict({"a": Stack()}), [{"a": 1, "b": 2}], r"keys \['a', 'b'\]"),
    ],
)
def test_what_cannot_be_padded_or_matched_is_an_error(function, samples, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        function(samples)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Pad(round_to=0),
        lambda: Pad(axis="x"),
        lambda: Pad(pad_val="0"),
        lambda: Pad(dtype="nonsense"),
        lambda: Tuple(),
        lambda: Tuple(Pad, Pad),
        lambda: Dict([Pad()]),
    ],
)
def test_bad_arguments_are_refused_at_construction(build):
    with pytest.raises((TypeError, ValueError), match=r"Pass|Use|Call"):
        build()


def test_tuple_takes_a_list_of_any_functions_and_keeps_a_named_tuple():
    assert Group([sum, AsList()])([Point(1, "a"), Point(2, "b")]) == Point(3, ["a", "b"])


@needs("torch")
def test_torch_tensors_give_torch_tensors():
    import torch

    rows = [torch.ones(2, dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)]
    batch, lengths = Pad(pad_val=2, ret_length=True)(rows)
    assert batch.tolist() == [[1, 1], [1, 2]] and batch.dtype == torch.bfloat16
    assert lengths.dtype == torch.int64 and Stack()(rows[:1]).dtype == torch.bfloat16
    assert Pad(dtype=torch.int32)([torch.ones(1)]).dtype == torch.int32
    assert Pad()([torch.arange(2), torch.tensor([]), []]).dtype == torch.int64
    with pytest.raises(ValueError, match="cannot be held"):
        Pad(pad_val=-1e9)([torch.ones(1).half()])
