"""`open_hdf5`."""

import gc
import os
import pickle
from contextlib import suppress

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, open_hdf5
from ndbatch.sources.hdf5 import memory_map
from tests.support import descriptors, python, same, settled_descriptors

STORAGE = [{}, {"compression": "gzip"}, {"chunks": (2, 2)}, {"scaleoffset": 0}]
X = np.arange(2000 * 3 * 4).reshape(-1, 4)


def shards(folder, count):
    """Write three rows of X to each file, each stored in another way than the one before."""
    paths = [folder / f"part{number}.h5" for number in range(count)]
    for number, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file.create_dataset("g/x", data=X[3 * number :][:3], **STORAGE[number % 4])
    return paths


def check(batches):
    count = 0
    for batch in batches:
        same(batch.data[0], X[batch.index])
        count += int(batch.mask.sum())
    return count


def test_a_glob_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    paths = shards(tmp_path, 12)
    source = open_hdf5(str(tmp_path / "part*.h5"), "g/x")
    assert (len(source), source.shape, source.dtype) == (36, (36, 4), X.dtype)
    assert check(NDArrayIter(source, batch_size=5)) == 36
    same(
        NDArrayIter(open_hdf5(paths[1::-1], "/g/x"), None, 6).next().data[0], X[[3, 4, 5, 0, 1, 2]]
    )


def test_a_name_that_looks_like_a_glob_is_a_name(tmp_path):
    path = shards(tmp_path, 1)[0].rename(tmp_path / "run[1].h5")
    assert check(NDArrayIter(open_hdf5(path, "g/x"))) == 3


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_rows_are_shuffled_across_files(tmp_path, shuffle):
    source = open_hdf5(shards(tmp_path, 80), "g/x")
    it = NDArrayIter(source, None, 8, shuffle, seed=0, buffer_bytes=7000)
    assert len(set(it.idx[:8] // 3)) > 3 and sorted(it.idx) == list(range(240))
    assert check(it.repeat(2)) == 480


@pytest.mark.once
def test_two_thousand_files_are_read_under_a_low_descriptor_limit(tmp_path):
    shards(tmp_path, 2000)
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        from ndbatch import NDArrayIter, open_hdf5
        source = open_hdf5(sys.argv[1], "g/x")
        it = NDArrayIter(source, source, 500, True, num_workers=4)
        print(sum((b.data[0][:, 0] == b.index * 4).sum() for b in it))
    """
    assert python(code, tmp_path / "*.h5").strip() == "6000"


@pytest.mark.parametrize(("most_maps", "again"), [(2**14, False), (0, True)])
def test_files_that_are_not_held_open_are_mapped_once_within_a_limit(
    tmp_path, monkeypatch, most_maps, again
):
    maps, map_bytes = [], memory_map.map_bytes
    monkeypatch.setattr(memory_map, "MOST_MAPS", most_maps)
    monkeypatch.setattr(memory_map, "map_bytes", lambda *a: maps.append(a) or map_bytes(*a))
    it = NDArrayIter(open_hdf5(shards(tmp_path, 40), "g/x"), None, 8, True, buffer_bytes=1000)
    assert len(maps) == 20 and check(it) == 120
    assert (len(maps) > 20) == again


def test_it_can_be_pickled_and_used_from_another_directory(tmp_path, monkeypatch):
    shards(tmp_path, 20)
    monkeypatch.chdir(tmp_path)
    source = open_hdf5("*.h5", "g/x")
    it = NDArrayIter(source, None, 4, True, buffer_bytes=0)
    monkeypatch.chdir("/")
    assert check(it) == check(NDArrayIter(pickle.loads(pickle.dumps(source)))) == 60


def test_it_works_on_both_sides_of_a_fork(tmp_path):
    shards(tmp_path, 40)
    code = """
        import os, sys
        from ndbatch import NDArrayIter, open_hdf5
        source = open_hdf5(sys.argv[1], "g/x")
        it = NDArrayIter(source, None, 4, True, buffer_bytes=2000, num_workers=2)
        it.next()
        child = os.fork()
        batches = [*it, *NDArrayIter(source, None, 4)]
        good = sum((b.data[0][:, 0] == b.index * 4).sum() for b in batches)
        if not child:
            os._exit(int(good != 236))
        print(good, os.waitpid(child, 0)[1])
    """
    assert python(code, tmp_path / "*.h5").split() == ["236", "0"]


def test_files_that_are_held_open_may_be_removed(tmp_path):
    paths = shards(tmp_path, 8)
    it = NDArrayIter(open_hdf5(paths, "g/x"), None, 2, True, buffer_bytes=0)
    for path in paths:
        path.unlink()
    assert check(it) == 24


@pytest.mark.parametrize("number", range(20, 24))
@pytest.mark.parametrize("change", ["replace", "unlink", "empty", "rewrite"])
def test_a_file_found_changed_on_reopening_is_an_error(tmp_path, number, change):
    paths = shards(tmp_path, 30)
    os.utime(paths[number], (0, 0))
    source, path = open_hdf5(paths[:26], "g/x"), paths[number]
    it = NDArrayIter(source, None, 3, buffer_bytes=0)
    if change == "rewrite":
        with h5py.File(path, "r+") as file:
            file["g/x"][0] += 1
    elif change == "replace":
        os.replace(paths[number + 4], path)
    else:
        path.unlink() if change == "unlink" else os.truncate(path, 0)
    assert check(it.next() for _ in range(number)) == 3 * number
    for attempt in (it.next, lambda: NDArrayIter(source)):
        with pytest.raises(OSError, match=f"'{path}'.*changed"):
            attempt()


@pytest.mark.parametrize("end", ["close", "drop"])
def test_the_files_are_free_once_the_iterator_ends(tmp_path, end):
    paths, before = shards(tmp_path, 20), settled_descriptors()
    source = open_hdf5(paths, "g/x")
    it = NDArrayIter(source, None, 4, True)
    it.next()
    if end == "close":
        it.close()
    else:
        del it
    assert descriptors() == before
    for path in paths:
        h5py.File(path, "r+").close()


def test_the_users_own_handles_on_the_same_files_stay_open(tmp_path):
    paths = shards(tmp_path, 20)
    with h5py.File(paths[0]) as first, h5py.File(paths[19]) as last:
        datasets = first["g/x"], last["g/x"]
        with NDArrayIter(open_hdf5(paths, "g/x")) as it:
            check(it)
        same([dataset[0] for dataset in datasets], X[[0, 57]])


def test_mistakes_are_named(tmp_path):
    good, wide, words, text = shards(tmp_path, 4)
    for path, values in [(wide, np.zeros((3, 5), X.dtype)), (words, np.zeros((3, 4), "S1"))]:
        with h5py.File(path, "w") as file:
            file["g/x"] = values
    text.write_text("no")
    for paths, key, error, message in [
        (good, "x", KeyError, r"has no 'x'. The keys in '/' are \['g'\]"),
        (good, "g/y", KeyError, r"The keys in '/g' are \['x'\]"),
        (good, "g/x/z", KeyError, r"The keys in '/g' are \['x'\]"),
        (good, "g", TypeError, r"members: \['x'\]"),
        (good, 0, TypeError, "key=0"),
        (
            [good, wide],
            "g/x",
            ValueError,
            rf"\(3, 5\) int64 in '{wide}'.*\(3, 4\) int64 in '{good}'",
        ),
        ([good, words], "g/x", ValueError, f"object in '{words}'.*int64 in '{good}'"),
        (good, "g/y*", KeyError, r"no key that matches 'g/y\*'. The keys in 'g/' are \['x'\]"),
        (good, ["g/x", "g/y"], KeyError, "has no 'g/y'"),
        (good, [], TypeError, r"key=\[\]"),
        (text, "g/x", OSError, f"'{text}'. It is not an HDF5 file"),
        (tmp_path / "none.h5", "g/x", FileNotFoundError, "none.h5"),
        (tmp_path / "*.hdf", "g/x", FileNotFoundError, r"no file in .*\*.hdf"),
        ([], "g/x", FileNotFoundError, "no file"),
        (None, "g/x", TypeError, "Pass a path"),
    ]:
        with pytest.raises(error, match=message):
            open_hdf5(paths, key)
    with pytest.raises(ValueError, match="joins files along axis 0"):
        NDArrayIter(open_hdf5([good, good], "g/x"), layout="TN")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_file_can_be_repaired_after_a_read_error(tmp_path, workers):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        made = file.create_dataset("x", data=X, chunks=(10, 4), compression="gzip")
        made.id.write_direct_chunk((50, 0), b"junk")
    with (
        pytest.raises(OSError, match="damaged") as kept,
        NDArrayIter(open_hdf5(path, "x"), batch_size=10, num_workers=workers) as it,
    ):
        list(it)
    h5py.File(path, "r+").close()  # With the error still in hand.
    assert str(path) in str(kept.value)
    gc.disable()
    try:
        with suppress(OSError):
            list(NDArrayIter(open_hdf5(path, "x"), batch_size=10, num_workers=workers))
        h5py.File(path, "r+").close()
    finally:
        gc.enable()


def test_a_path_through_a_symbolic_link_means_what_it_does_to_the_system(tmp_path, monkeypatch):
    (tmp_path / "real/sub").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/sub")
    shards(tmp_path / "real", 1)
    monkeypatch.chdir(tmp_path)
    assert check(NDArrayIter(open_hdf5("link/../part0.h5", "g/x"))) == 3


def test_old_codes_keep_their_dtype_and_are_merged_by_their_names(tmp_path):
    for number, names in enumerate([[b"a", b"b"], [b"b", b"c"]]):
        with h5py.File(tmp_path / f"{number}.h5ad", "w") as file:
            file.update(codes=np.int8([0, 1, -1]), names=names, type=np.dtype("f4"))
            file["codes"].attrs["categories"] = file["names"].ref
    with h5py.File(tmp_path / "1.h5ad") as file:
        it = NDArrayIter(file["codes"])
        assert (it.categories, it.next().data[0].dtype) == ({"data": ["b", "c"]}, np.int8)
    both = open_hdf5(tmp_path / "*.h5ad", "codes")
    assert (both.categories, both.read().tolist()) == ([*"abc"], [0, 1, -1, 1, 2, -1])
    with pytest.raises(ValueError, match="scalar or a type"):
        open_hdf5(tmp_path / "*.h5ad", "type")


def test_keys_are_joined_by_file_and_then_in_natural_order(tmp_path):
    for path, first in (("a.h5", 0), ("b.h5", 100)):
        with h5py.File(tmp_path / path, "w") as file:
            file.update({f"demo_{n}/x": [first + n] * n for n in (10, 2, 1)})
            file.update({"demo_3/other": [7], "demo_4": [7], "x[1]": [5], "x1": [6]})
    both = open_hdf5(tmp_path / "*.h5", "demo_*/x")
    assert both.segments == (1, 2, 10) * 2
    same(both.read(), np.repeat([1, 2, 10, 101, 102, 110], both.segments))
    same(open_hdf5(tmp_path / "a.h5", ["demo_2/x", "demo_1/x"]).read(), [2, 2, 1])
    same(open_hdf5(tmp_path / "a.h5", "x[1]").read(), [5])


def test_a_plain_result_has_paths_a_key_equality_and_a_hash(tmp_path):
    paths = shards(tmp_path, 3)
    one, twin = open_hdf5(paths, "g/x"), pickle.loads(pickle.dumps(open_hdf5(paths, "g/x")))
    assert (one.paths, one.key) == (tuple(map(str, paths)), "g/x")
    assert one == twin and hash(one) == hash(twin)
    assert len({one, twin, open_hdf5(paths[:2], "g/x"), one[1:], one[:, ::-1]}) == 4
    assert repr(one) == f"<HDF5 'g/x' in 3 files: (9, 4) {X.dtype}>"
