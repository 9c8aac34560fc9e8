"""Features, a mask and a label from one compound dataset."""

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, concat, open_hdf5, view
from tests.support import BACKENDS, decodes, same, to_numpy

FEATURES = ["pt", "eta", "hits"]
TYPES = {"pt": "f4", "eta": "f2", "hits": "u1", "valid": "?", "origin": "i4"}
TYPES |= {f"other{n}": "f4" for n in range(29)}


def tracks(shape=(2000, 5), types=TYPES):
    rng, records = np.random.default_rng(0), np.zeros(shape, list(types.items()))
    for name in types:
        records[name] = rng.integers(0, 3, records[name].shape)
    return records


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("shuffle", "share"), [(True, 6), (False, 40), ("chunks", 20)])
def test_three_sets_of_34_fields_cost_one_decode(stored, backend, shuffle, share):
    records = tracks()
    jets = open_hdf5(stored(records, chunks=(20, 5), compression=1).file.filename, "x")
    inputs = {"x": jets[FEATURES], "mask": jets["valid"]}, jets["origin"][:, 0]
    options = {"backend": backend, "buffer_bytes": records.nbytes // share}
    expected = np.stack([records[name] for name in FEATURES], -1)
    assert len(jets.columns) == 34 and inputs[0]["x"].columns == FEATURES
    for batch in (it := NDArrayIter(*inputs, 50, shuffle, **options)):
        rows = to_numpy(batch.index)
        same(batch["x"], expected[rows])
        same(batch["mask"], records["valid"][rows])
        same(batch.label[0], records["origin"][rows, 0])
        assert [to_numpy(array).dtype for array in batch] == ["f4", "?", "i4"]
    assert decodes(it) == 100


def test_fields_may_be_arrays_and_compounds():
    records = tracks((9,), {"p": ("f4", 3), "q": ("i2", 3), "top": [("a", "i1"), ("b", "f4")]})
    jets = view(records)
    same(jets["p"][:, 1:].read(), records["p"][:, 1:])
    same(jets[:, ["q", "p"]][:, -1]["p"].read(), records["p"][:, -1])
    same(jets["top"][["b", "a"]][2], [records["top"][name][2] for name in "ba"])
    same(jets.windows(2)["top"]["a"][:, 1].read(), records["top"]["a"][1:])
    same(jets["q"].windows(2, episodes="rows").read()[::2], records["q"][:, :2])


def test_compounds_are_joined_by_the_names_of_their_fields(tmp_path):
    first, second = (
        tracks((4,), {"a": "i2", "b": "f4"}),
        tracks((3,), {"b": "f8", "c": "?", "a": "u2"}),
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(x1=first, x2=second)
    for both in (
        open_hdf5(tmp_path / "a.h5", "x?", join="inner"),
        concat([first, second], join="inner"),
    ):
        assert both.dtype == np.dtype([("a", "i4"), ("b", "f8")])
        for name in "ab":
            same(both[name].read(), np.append(first[name], second[name]))
            same(both.read()[name], np.append(first[name], second[name]))


def test_an_integer_that_a_list_of_fields_would_round_is_an_error():
    records = np.array([(1, 0.5), (2**53 + 1, 0.5)], [("id", "i8"), ("x", "f4")])
    both = view(records)[["id", "x"]]
    same(both[0], [1, 0.5])
    with pytest.raises(ValueError, match=f"Field 'id' .* {2**53 + 1}, which float64 would round"):
        both.read()
