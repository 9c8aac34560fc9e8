import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse

from ndbatch import DataBatch, DataDesc, NDArrayIter, Ragged
from tests.support import same


def test_a_descriptor_is_a_pair_with_a_dtype_and_a_layout():
    desc = DataDesc("x", [2, 3], "int8", "TN")
    for twin in (desc, pickle.loads(pickle.dumps(desc)), desc._replace(name="x")):
        assert (twin, twin.dtype, twin.layout) == (("x", (2, 3)), np.int8, "TN")
    assert (DataDesc("x", (1,)).dtype, DataDesc("x", (1,)).layout) == (np.float32, "NCHW")
    assert list(map(DataDesc.get_batch_axis, ["NCHW", "TN", "CHW", None])) == [0, 1, -1, 0]


def test_a_batch_unpacks_and_is_looked_up_by_name():
    batch = NDArrayIter({"b": [1, 2], "a": [3, 4]}, {"y": [5, 6]}, 2).next()
    b, a, y = batch
    assert batch["b"] is b and batch["a"] is a and batch["y"] is y
    assert "a" in batch and "z" not in batch
    assert (batch.lengths, batch.bucket_key) == ({}, None)
    assert "(2,)" in repr(batch)
    with pytest.raises(KeyError, match=r"'z'.*\['b', 'a', 'y'\]"):
        batch["z"]
    with pytest.raises(TypeError, match="backend='torch'"):
        batch.to("cpu")


def test_a_batch_can_be_built_by_hand():
    x = np.zeros((2, 3))
    plain = DataBatch([x])
    assert (plain.label, plain.pad, plain.index, plain.provide_data) == ([], 0, None, None)
    named = DataBatch([x], None, 1, [7, 8, 9], 4, [DataDesc("x", (2, 3), layout="TN")])
    assert named["x"] is x and (named.index, named.bucket_key) == ([7, 8, 9], 4)
    same(named.mask, [True, True, False])
    with pytest.raises(TypeError, match=r"Pass \[data\]"):
        DataBatch(x)


def test_a_pickled_batch_holds_only_itself():
    *_, batch = NDArrayIter(np.arange(1001), batch_size=10)
    stored = pickle.dumps(batch)
    twin = pickle.loads(stored)
    assert len(stored) < 1500 and twin.pad == 9
    same(twin["data"], batch.index), same(twin.index, batch.index), same(twin.mask, batch.mask)


def owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


@pytest.mark.parametrize("kind", ["memory", "narrow", "gzip", "skewed-csr"])
def test_a_kept_batch_pins_about_a_megabyte_at_most(kind, stored):
    x = np.ones((400_000, 8), np.float32)
    if kind == "narrow":
        x = np.ones(3_000_000, np.uint8)
    elif kind == "gzip":
        x = stored(x, chunks=(1000, 8), compression="gzip")
    elif kind == "skewed-csr":
        x = scipy.sparse.vstack([np.ones((4096, 200)), scipy.sparse.csr_matrix((400_000, 200))])
    for batch in NDArrayIter(x, batch_size=512, buffer_bytes=10**7):
        array = batch.data[0]
        parts = [array.data, array.indices] if kind == "skewed-csr" else [array]
        assert sum(owner(part).nbytes - part.nbytes for part in [*parts, batch.index]) < 1.3e6


def test_dataclasses_replace_keeps_the_account_of_the_rows():
    *_, batch = NDArrayIter({"x": Ragged([[1], [2, 3], [4]])}, None, 2, buckets=[2])
    twin = dataclasses.replace(batch, data=[-batch.data[0]])
    assert (twin.pad, twin.bucket_key, twin.provide_data) == (1, 2, batch.provide_data)
    assert (twin.index.tolist(), twin.mask.tolist()) == ([2, 0], [True, False])
    assert twin["x"].tolist() == [[-4, 0], [-1, 0]] and twin.lengths["x"].tolist() == [1, 1]
