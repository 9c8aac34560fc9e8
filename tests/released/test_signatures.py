"""Every public name of version 0.1.0 is still there, and takes the same arguments."""

import json
import os
import pickle

import numpy as np
import pytest

from ndbatch import NDArrayIter, Ragged
from tests.released.record import SIGNATURES, public_names, signature

RECORDS = json.loads(SIGNATURES.read_text())
DOORS = ("ndbatch.keras", "ndbatch.mxnet")
ADDED = {"View", "concat", "view", "__copy__", "keys", "__init_subclass__"}
ADDED |= {"DataIter", "ResizeIter", "PrefetchingIter"}
WIDENED = {
    "(path_or_paths_or_glob, key)": (
        "(path_or_paths_or_glob, key, *, axis=0, join=None, unpack=False)"
    )
}
_LOADER = RECORDS["ndbatch.DataLoader"]
WIDENED[_LOADER] = f"{_LOADER[:-1]}, drop_last=None, collate_fn=None, **unknown)"


@pytest.mark.parametrize(
    "name", ["ndbatch", pytest.param("ndbatch.keras", marks=pytest.mark.jax), "ndbatch.mxnet"]
)
def test_the_public_names_and_their_signatures_are_as_recorded(name):
    module = pytest.importorskip(name, exc_type=ImportError)
    recorded = {
        key: value
        for key, value in RECORDS.items()
        if (key.startswith(name) if name in DOORS else not key.startswith(DOORS))
    }
    found = {key: signature(item) for key, item in public_names(module)}
    assert {key: text for key, text in found.items() if not set(key.split(".")) & ADDED} == {
        key: WIDENED.get(text, text) for key, text in recorded.items()
    }


def test_pickles_of_released_inputs_still_load(stored):
    path, ragged = stored([1, 2]).file.filename, Ragged([[1], [2]])
    assert type(ragged).__module__ == "ndbatch.sources.ragged"
    assert set(vars(ragged)) == {"_pad_value", "_pointers", "_values"}
    # A pickle holds the name of the class, and these attributes.
    files, stat = pickle.loads(b"cndbatch.sources.hdf5.files\nFiles\n)R."), os.stat(path)
    vars(files).update(paths=(path,), key="x", shape=(2,), dtype=np.dtype(int))
    vars(files).update(_stamps=((stat.st_size, stat.st_mtime_ns),))
    for value in pickle.loads(pickle.dumps([ragged, files])):
        assert NDArrayIter(value, batch_size=len(value)).next().data[0].ravel().tolist() == [1, 2]
