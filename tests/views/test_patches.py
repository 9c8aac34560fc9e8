"""Patches against numpy's slicing, and what they cost."""

import gc
import itertools
import pickle

import h5py
import numpy as np
import pytest
import scipy.sparse

from ndbatch import DataLoader, NDArrayIter, Ragged, concat, open_array, view
from tests.remote.files import WRITERS
from tests.support import TAILS, Lazy, decodes, needs, same, seeded, through_json, traced_peak
from tests.views.oracle import patches_of, windows_of


def scans(folder, volumes, name="scan", **storage):
    """Write a file for each, and return the view of them all."""
    for number, volume in enumerate(volumes):
        with h5py.File(folder / f"{name}{number}.h5", "w") as file:
            own = {
                key: value(volume) if callable(value) else value for key, value in storage.items()
            }
            file.create_dataset("raw", data=volume, **own)
    return open_array(folder / f"{name}*.h5", "raw", axis=None)


def chunks_in(folder):
    return sum(h5py.File(path)["raw"].id.get_num_chunks() for path in folder.glob("*.h5"))


def check(batches, expected):
    seen = []
    for batch in batches:
        same(batch.data[0], expected[batch.index])
        seen += batch.index[batch.mask].tolist()
    return seen


KINDS = ["contiguous", "gzip", "unfiltered", "szip", "npy", "npy-fortran", "npz-compressed"]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "zarr2", "mixed"])
def test_patches_of_unlike_files_are_numpys_slices(kind, remote, server, tmp_path):
    rng = seeded("patches", kind, str(remote))
    for turn, tail in enumerate(TAILS):
        cut, whole = int(rng.integers(1, 4)), [(), (2,)][turn % 2]
        shapes = rng.integers(4, [150, 30, 9][cut - 1], (3, cut))
        rows = [rng.integers(1, 99, (*whole, *shape)).astype("i4") for shape in shapes]
        for number, row in enumerate(rows):
            own = ["gzip", "contiguous", "npz"][number] if kind == "mixed" else kind
            key = WRITERS[own](tmp_path / f"{turn}-{number}", row)
        options = {"pad_value": -1} if turn > 1 else {}
        shape = tuple(rng.integers(2, shapes.min(0) + 1 + 5 * bool(options)).tolist())
        options["stride"] = rng.integers(2, 6, cut).tolist()
        volumes = open_array(f"{server.url if remote else tmp_path}/{turn}-*", key, axis=None)
        found = volumes.patches(shape, **options)
        expected, mask, positions, counts = patches_of(rows, shape, **options)
        assert (found.shape, found.segments) == (expected.shape, counts)
        same(found.positions.read(), positions)
        same(found.mask.read(), mask)
        same(pickle.loads(pickle.dumps(found))[::-2].read(), expected[::-2])
        reading = {"buffer_bytes": [0, 3000, 2**29][rng.integers(3)], "seed": 0}
        reading["scratch"] = [None, False][rng.integers(2)]
        size = max(1, len(found) // 3)
        it, resumed = (NDArrayIter(found, None, size, turn > 0, tail, **reading) for _ in "ab")
        for batch in it.repeat(2):
            check([batch], expected)
            resumed.load_state_dict(through_json(it.state_dict()))
            check([resumed.next()], expected)


@pytest.mark.parametrize("storage", [{"chunks": True}, {"chunks": (7, 20, 33)}])
@pytest.mark.parametrize("buffer_bytes", [2**18, 2**29])
def test_each_chunk_is_decoded_once_in_a_run(storage, buffer_bytes, tmp_path):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 9, shape, "i4") for shape in [(60, 70, 80), (90, 40, 50), (33, 99, 64)]]
    volumes = scans(tmp_path, rows, compression="gzip", **storage)
    patches = volumes.patches((16, 16, 16), stride=1)
    data = {"x": patches[:, :8], "at": patches.positions}
    options = {"epoch_size": 300, "groups": "segments", "buffer_bytes": buffer_bytes}
    it = NDArrayIter(data, patches[:, 8:], 10, True, seed=0, **options)
    for x, positions, y in it.repeat(4):
        for patch, (row, *corner) in zip(np.concatenate([x, y], 1), positions, strict=True):
            same(patch, rows[row][tuple(slice(n, n + 16) for n in corner)])
    assert 0.9 * chunks_in(tmp_path) < decodes(it) <= chunks_in(tmp_path)
    assert it.stats()["scratch_bytes"] < 1.01 * sum(row.nbytes for row in rows)
    assert "decoded once" in it.explain()


def test_planned_patches_give_the_garbage_collector_no_work(tmp_path):
    volumes = scans(tmp_path, [np.ones((128, 128, 64), "f4")], chunks=(8, 8, 64), compression=1)
    patches = volumes.patches((64, 64, 64), stride=1)
    it = NDArrayIter(patches, None, 1, True, seed=0, epoch_size=600, num_workers=0)
    it.next()
    before = gc.get_stats()[0]["collections"]
    assert sum(1 for _ in it) == 599
    assert gc.get_stats()[0]["collections"] - before < 3


def test_a_covering_grid_decodes_each_chunk_once_and_stitches_the_volume(tmp_path):
    volume = np.random.default_rng(0).integers(0, 9, (70, 90, 110), "i4")
    volumes = scans(tmp_path, [volume], chunks=(16, 16, 16), compression="gzip")
    patches, stitched = volumes.patches((32, 32, 32), stride=24), np.zeros_like(volume)
    it = NDArrayIter(patches, patches.positions, 4, buffer_bytes=2**18)
    for values, positions in it:
        for patch, (_, z, y, x) in zip(values, positions, strict=True):
            stitched[z : z + 32, y : y + 32, x : x + 32] = patch
    same(stitched, volume)
    assert decodes(it) == chunks_in(tmp_path)


def test_listed_patches_decode_only_the_chunks_near_them(tmp_path, unbatched):
    image = np.arange(2000 * 2000, dtype="i4").reshape(2000, 2000) % 251
    images = scans(tmp_path, [image], chunks=(100, 100), compression="gzip")
    same(images.patches((20, 20), at=[[0, 990, 1290]])[0], image[990:1010, 1290:1310])
    assert unbatched.stats()["chunks_decoded"] == 4


@pytest.mark.parametrize("scratch", [None, False])
@pytest.mark.once
def test_a_row_may_be_far_larger_than_the_buffer(scratch, tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        dataset = file.create_dataset(
            "raw", (400, 512, 512), "u1", chunks=(50, 64, 64), compression=1
        )
        dataset[:50, :64, :64] = 3
        _, chunk = dataset.id.read_direct_chunk((0, 0, 0))
        for corner in itertools.product(range(0, 400, 50), *[range(0, 512, 64)] * 2):
            dataset.id.write_direct_chunk(corner, chunk)
    with traced_peak() as peak:
        patches = open_array(tmp_path / "scan.h5", axis=None).patches((32, 32, 32), stride=1)
        it = NDArrayIter(
            patches, None, 2, True, epoch_size=200, buffer_bytes=2**23, scratch=scratch
        )
        assert all((batch.data[0] == 3).all() for batch in it)
    assert len(patches) > 8e7 and peak[0] < 1.25 * 2**23 + 32e6 < 400 * 512 * 512 / 2


@pytest.mark.parametrize("episodes", ["files", "rows"])
def test_patches_of_windows_hold_each_value_once(episodes, tmp_path):
    x = np.random.default_rng(0).integers(0, 9, (2, 40, 3, 30, 50), "i4")
    files = scans(tmp_path, x, chunks=(4, 1, 16, 32), compression="gzip")
    steps = open_array(files.paths, "raw")
    how = {"pad": (2, 0), "pad_value": -1}
    windows = (
        files.windows(5, episodes="rows", **how)
        if episodes == "rows"
        else steps.windows(5, episodes=steps.segments, **how)
    )
    values, real, _ = windows_of(x, 5, **how)
    expected, _, positions, _ = patches_of(values, (16, 16))
    patches = windows.patches((16, 16))
    same(patches[:, 1:3].mask.read()[..., 0, 0, 0], real[positions[:, 0], 1:3])
    it = NDArrayIter(patches[:, :4], patches[:, 4], 16, True, buffer_bytes=2**16)
    for batch in it.repeat(2):
        same(batch.data[0], expected[batch.index, :4])
        same(batch.label[0], expected[batch.index, 4])
    assert decodes(it) == chunks_in(tmp_path) and it.stats()["scratch_bytes"] < 1.01 * x.nbytes


@pytest.mark.parametrize("listed", [False, True])
def test_patches_of_two_collections_are_joined_and_mixed(listed, tmp_path):
    rng = np.random.default_rng(0)
    unlike = [rng.integers(0, 99, shape, "i2") for shape in [(20, 30), (25, 9)]]
    alike, loose = rng.random((3, 12, 14), "f4"), rng.integers(0, 9, (2, 40, 8), "u1")
    inputs = [scans(tmp_path, unlike, compression=1), scans(tmp_path, alike, "a", compression=1)]
    options = {"at": [[0, 1, 0], [1, 3, 0]]} if listed else {"stride": 2}
    each = [v.patches((8, 8), **options) for v in (inputs[0], inputs[1][::-1], view(loose))]
    pieces = [patches_of(rows, (8, 8), **options)[0] for rows in (unlike, alike[::-1], loose)]
    joined = concat([concat(each[:2]), each[2]])
    assert joined.segments == tuple(n for own in each for n in own.segments)
    it = NDArrayIter(joined, None, 10, True, groups="pieces", weights=[3, 1], epoch_size=400)
    seen = np.array(check(it, np.concatenate(pieces)))
    assert (seen < len(pieces[0]) + len(pieces[1])).sum() == 300
    assert decodes(it) <= chunks_in(tmp_path)
    same(concat([each[0][1:], each[1]]).read(), np.concatenate([pieces[0][1:], pieces[1]]))


def test_each_file_is_unpacked_by_itself_and_a_gap_can_be_filled_afterwards(tmp_path):
    for number, scale in enumerate((0.5, 2.0)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for key in ("t", "n"):
                file.create_dataset(
                    key, data=np.int16([[1, -9, 3, 4][: 3 + number]]), compression=1
                )
                file[key].attrs["_FillValue"] = np.int16(-9)
            file["t"].attrs["scale_factor"] = scale
    t, n = (open_array(tmp_path / "*.h5", key, axis=None).patches((2,)) for key in "tn")
    same(t.read()[:, 0], [[0.5, np.nan], [np.nan, 1.5], [2, np.nan], [6, 8]])
    same(n.fillna(0).read()[:, 0], [[1, 0], [0, 3], [1, 0], [3, 4]])
    same(n[3], [[3, 4]])
    with pytest.raises(ValueError, match="has a gap"):
        n[0]


def test_a_masked_arrays_gaps_and_a_compounds_fields_follow_their_patches():
    masked = view(np.ma.masked_equal([[1, 2, 3, 0, 5]], 0)).patches(
        (2,), at=[[0, 0], [0, 2], [0, 4]], pad_value=8
    )
    same(masked.fillna(7).read(), [[1, 2], [3, 7], [5, 8]])
    same(masked[:, 0].read(), [1, 3, 5])
    with pytest.raises(ValueError, match="has missing values"):
        masked.read()
    records = np.rec.fromarrays([np.arange(6).reshape(2, 3), np.ones((2, 3), int)], names="a,b")
    stacked = view(records).patches((2,))[["b", "a"]]
    same(stacked[..., 1].read(), [[0, 1], [1, 2], [3, 4], [4, 5]])
    assert stacked.mask.read().shape == stacked.shape == (4, 2, 2)
    same(view(records)[["a", "b"]].patches((3, 1))[0], [[0], [1], [2]])


def test_the_padding_is_no_value_to_the_steps_before_it():
    codes = view(np.array([["b", "c"]])).encode(["b", "c"])
    same(codes.patches((3,), at=[[0, -1], [0, 9]], pad_value=-1).read(), [[-1, 0, 1], [-1] * 3])


def test_an_array_like_is_asked_for_each_row_once():
    images = Lazy(np.arange(3 * 64).reshape(3, 8, 8))
    it = NDArrayIter(view(images).patches((4, 4), stride=1), None, 5, True)
    images.keys.clear()
    check(it, patches_of(images.array, (4, 4), 1)[0])
    assert sum(np.arange(3)[key].size for key in images.keys) == 3


@needs("xarray")
@needs("dask")
def test_a_lazy_xarray_is_cut_by_its_chunks():
    import xarray

    x = np.arange(6 * 40 * 50).reshape(6, 40, 50)
    lazy = xarray.DataArray(x).chunk({"dim_0": 2, "dim_1": (7, 30, 3), "dim_2": 20})
    patches = view(lazy)[:, 3:].patches((9, 9))
    check(NDArrayIter(patches, None, 7, True, buffer_bytes=9000), patches_of(x[:, 3:], (9, 9))[0])


def test_a_data_loader_takes_patches(tmp_path, workers):
    rows = [np.arange(n * 30).reshape(n, 30) for n in (20, 33)]
    patches = scans(tmp_path, rows, chunks=(8, 8), compression=1).patches((10, 10))
    loader = DataLoader(patches, 4, batchify_fn=np.stack, **workers)
    same(np.concatenate(list(loader)), patches_of(rows, (10, 10))[0])
    assert loader.stats()["chunks_decoded"] == chunks_in(tmp_path)


X = np.zeros((2, 3, 4), "u1")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda v: v.patches(2), TypeError, r"shape=2 .* as in \(64, 64\)"),
        (lambda v: v.patches(()), TypeError, "shape=()"),
        (lambda v: v.patches((2, 0)), ValueError, r"shape\[1\]=0"),
        (lambda v: v.patches((2.0,)), TypeError, r"shape\[0\]=2.0"),
        (lambda v: v.patches((2**40,), pad_value=0), ValueError, "too large"),
        (lambda v: v.patches((2, 2), stride=(1,)), TypeError, "one number, or 2"),
        (lambda v: v.patches((2,), stride=0), ValueError, "stride=0"),
        (lambda v: v.patches((2,), stride=1, at=[[0, 0]]), ValueError, "stride and at"),
        (lambda v: v.patches((1, 1, 1)), ValueError, r"a row of the shape \(3, 4\)"),
        (lambda v: v[:, :0].patches((1,)), ValueError, "leave out empty rows"),
        (lambda v: v.patches((4, 4)), ValueError, r"Row 0 .* \(3, 4\).*pad_value"),
        (lambda v: v.patches((4, 4), pad_value=-1), ValueError, "pad_value"),
        (lambda v: v.patches((2,), at=[0, 1]), TypeError, r"shape \(n, 2\)"),
        (lambda v: v.patches((2,), at=[[0, 0.5]]), TypeError, "Pass integers"),
        (lambda v: v.patches((2,), at=[[0, 0], [2, 0]]), IndexError, r"at\[1\].*has 2 rows"),
        (lambda v: v.patches((2,), at=[[0, 3]]), ValueError, "leaves row 0.*pad_value"),
        (lambda v: v.patches((2,), at=[[0, -1]]), ValueError, "leaves row 0"),
        (lambda v: v.patches((2,)).cache("."), ValueError, r"v.cache\(folder\).patches"),
        (lambda v: v[:0].patches((2,)), ValueError, "has no rows"),
        (lambda v: v.windows(2, pad=(1, 0)).map(abs).patches((2,)).mask, ValueError, "before any"),
        (lambda v: v.positions, AttributeError, r"those of .patches\(\)"),
        (lambda v: view(Ragged([[1]])).patches((1,)), TypeError, "is ragged.*windows"),
        (lambda v: view(scipy.sparse.eye(2)).patches((1,)), TypeError, "is sparse"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        make(view(X))


def test_unlike_rows_must_agree_on_what_is_not_cut(tmp_path):
    volumes = scans(tmp_path, [np.zeros((2, 5)), np.zeros((3, 6))])
    with pytest.raises(ValueError, match=r"leaves whole: they have \(2,\) and \(3,\)"):
        volumes.patches((4,))
    for attempt in (lambda v: v.map(abs), lambda v: v.astype("f4")):
        with pytest.raises(ValueError, match=r"different shapes.*\.patches\(shape\) first"):
            attempt(volumes)
    for uncached in (volumes, volumes.patches((2, 2))):
        with pytest.raises(ValueError, match=r"Cache each by itself"):
            uncached.cache(tmp_path)
    each = [volumes[[n]].cache(tmp_path / "cache").patches((2, 2)) for n in range(2)]
    same(concat(each).read(), volumes.patches((2, 2)).read())


def padded(values, **options):
    return view(values).windows(2, pad=(1, 0), pad_value=0, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: concat([padded(a).patches((3, 3)), padded(b).patches((3, 3))]),
        lambda a, b: concat([padded(x[None], episodes="rows").patches((3, 3)) for x in (a, a)]),
        lambda a, b: padded(a).patches((3, 3, 5), pad_value=0),
        lambda a, b: view(a).patches((6, 6), pad_value=0).patches((4, 4))[::-1, 1:],
        lambda a, b: padded(b).patches((7, 7), pad_value=0).patches((3,)).patches((2, 2)),
    ],
)
def test_the_mask_is_false_on_the_padding_of_what_patches_are_cut_from(make):
    found = make(np.ones((4, 4, 4)), np.ones((3, 6, 6)))
    assert not found.read().all()
    same(found.mask.read(), found.read() != 0)


def test_a_scan_without_listed_patches_joins_the_others():
    none, one = (view(X).patches((2, 2), at=np.zeros((n, 3), int)) for n in (0, 1))
    assert none.read().shape == one[:0].shape == (0, 2, 2)
    same(concat([none, one]).read(), X[:1, :2, :2])


@needs("xarray")
def test_patches_of_two_regions_are_joined_whatever_their_coordinates():
    import xarray as xr

    regions = [xr.DataArray(X + n, {"y": np.arange(3) + n}, ("t", "y", "x")) for n in (0, 5)]
    found = concat([view(region).patches((2, 2)) for region in regions])
    same(found.read(), patches_of([*X, *X + 5], (2, 2))[0])


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 3, 5, 5), "compression": 1}])
def test_patches_of_other_channels_of_one_array_share_its_reads(storage, tmp_path):
    values = np.arange(6 * 3 * 100.0).reshape(6, 3, 10, 10)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("raw", data=values, **storage)
    steps, expected = open_array(tmp_path / "x.h5").windows(3), windows_of([values], 3)[0]
    keys = np.s_[:, :2, [2, 0], 1:], np.s_[:, 2, 1, 1:]
    data, label = (steps[key].patches((4, 4)) for key in keys)
    it = NDArrayIter(data, label, 5, True)
    for batch in it:
        for found, key in zip(batch.data + batch.label, keys, strict=True):
            same(found, patches_of(expected[key], (4, 4))[0][batch.index])
    assert decodes(it) == 24 * bool(storage)
