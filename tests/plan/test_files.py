"""A state knows the order of joined files, from format 2 on."""

import json
import shutil

import h5py
import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, concat, open_hdf5
from tests.support import same

WAYS = {
    "open_hdf5": lambda paths: NDArrayIter(open_hdf5(paths, "x"), None, 4),
    "concat": lambda paths: NDArrayIter(concat([open_hdf5(p, "x") for p in paths])[::1], None, 4),
    "h5py": lambda paths: NDArrayIter(concat([h5py.File(p)["x"] for p in paths]), None, 4),
    "samples": lambda paths: DataLoader(ArrayDataset(open_hdf5(paths, "x")).transform(int), 4),
}
# As the first release with format 2 saves it, after one batch of a.h5 and b.h5.
FORMAT_2 = json.loads(
    """{"format": 2, "num_data": 8, "shuffle": false, "tail": "pad", "rows": null, "weights":
    null, "buckets": null, "seed": 0, "epoch": 0, "carried": 0, "position": 4, "batches":
    1, "global_batch_size": 4, "windows": null, "carried_windows": null, "chunks": null,
    "files": [["9313e91a7e07d246", "9313e91a7e07d246"]]}"""
)


def written(folder, names=("a.h5", "b.h5")):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / name, "w") as file:
            file["x"] = np.arange(4) + 4 * number
    return [folder / name for name in names]


def rest(it, state):
    it.load_state_dict(json.loads(json.dumps(state)))
    return np.ravel([list(batch) for batch in it])


@pytest.mark.parametrize("names", [("a.h5", "b.h5"), ("1/x.h5", "2/x.h5")])
@pytest.mark.parametrize("way", WAYS)
def test_another_order_is_refused_mid_epoch_and_moved_files_are_not(tmp_path, way, names):
    (it := WAYS[way](paths := written(tmp_path / "here", names))).next()
    with pytest.raises(ValueError, match="same files in another order"):
        rest(WAYS[way](paths[::-1]), it.state_dict())
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    same(rest(WAYS[way]([moved / name for name in names]), it.state_dict()), [4, 5, 6, 7])
    it.next()
    same(rest(WAYS[way](paths[::-1]), it.state_dict()), [4, 5, 6, 7, 0, 1, 2, 3])


def test_a_state_loads_over_a_cached_copy_but_not_over_one_in_another_order(tmp_path):
    paths = written(tmp_path)
    for whole in (open_hdf5(paths, "x"), open_hdf5(paths, "x").cache(tmp_path), np.arange(8)):
        same(rest(NDArrayIter(whole, None, 4), FORMAT_2), [4, 5, 6, 7])
    with pytest.raises(ValueError, match="same files in another order"):
        rest(NDArrayIter(open_hdf5(paths[::-1], "x").cache(tmp_path), None, 4), FORMAT_2)


@pytest.mark.parametrize("files", [None, "ab", [["a"]], [[1, 2]]])
def test_a_malformed_list_of_files_is_refused(files):
    with pytest.raises(ValueError, match="malformed: files="):
        NDArrayIter(np.arange(8), None, 4).load_state_dict(FORMAT_2 | {"files": files})
