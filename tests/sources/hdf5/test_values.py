"""Real files, and random ones, give h5py's values."""

from contextlib import suppress
from functools import partial

import h5py
import hdf5plugin
import numpy as np
import pytest

from ndbatch import NDArrayIter, open_hdf5, view
from tests.sources.hdf5.oracle import agrees_with_h5py
from tests.support import ROOT, same

REAL = sorted(path for path in (ROOT.parent / "shared/hdf5").glob("*") if path.suffix != ".md")


def readable_datasets(file):
    found = []
    file.visititems(lambda _, item: found.append(item))
    for item in found:
        if isinstance(item, h5py.Dataset) and item.shape and item.shape[0]:
            with suppress(OSError, TypeError, ValueError):
                if item[...].dtype != object or h5py.check_string_dtype(item.dtype):
                    yield item


@pytest.mark.skipif(not REAL, reason="the real files in ../shared/hdf5 are absent")
@pytest.mark.parametrize("path", REAL or [None], ids=lambda path: path and path.name)
def test_real_files_give_h5pys_values(path):
    with h5py.File(path) as file:
        datasets = list(readable_datasets(file))
        assert datasets
        for dataset in datasets:
            if b"not a netCDF variable" not in dataset.attrs.get("NAME", b""):
                stored = partial(view, unpack=False) if path.suffix == ".nc" else lambda x: x
                agrees_with_h5py(dataset, size=max(2, len(dataset) // 10), given=stored)


@pytest.mark.skipif(not REAL, reason="the real files in ../shared/hdf5 are absent")
def test_a_real_netcdf_file_gives_netcdf4s_values():
    (path,) = (path for path in REAL if path.suffix == ".nc")
    with pytest.importorskip("netCDF4").Dataset(path) as file:
        same(open_hdf5(path, "soil_moisture").read(), file["soil_moisture"][:].filled(np.nan))


def draw(rng):
    """Return a writer of a random dataset, and the options of its file."""

    def pick(*options):
        return options[rng.integers(len(options))]

    shape = (int(rng.integers(1, 60)), *map(int, rng.integers(1, 7, rng.integers(4))))
    dtype = pick("?", "u1", "<i2", ">i4", "f2", "<f4", ">f8", "c8", "i2,>f4")
    storage = {"shape": shape, "dtype": dtype}
    if rng.random() < 0.85:
        maxshape = tuple(pick(n, n, n + 5, None) for n in shape)
        chunks = tuple(
            int(rng.integers(1, (m or n + 3) + 1)) for n, m in zip(shape, maxshape, strict=True)
        )
        storage.update(chunks=pick(chunks, chunks, True), maxshape=maxshape)
        plugins = [dict(hdf5plugin.Zstd()), dict(hdf5plugin.LZ4())]
        storage.update(pick(*[{"compression": c} for c in ("gzip", "gzip", "lzf", None)], *plugins))
        storage.update(shuffle=pick(False, True), fletcher32=pick(False, False, True))
    if "," not in dtype and dtype != "c8":
        storage["fillvalue"] = pick(None, 1)
    values = rng.integers(0, pick(2, 2**15), shape).astype(dtype)
    part = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in shape) if pick(0, 0, 1) else ...

    def write(file):
        file.create_dataset("x", **storage)[part] = values[part]

    return write, {"libver": pick("earliest", "latest"), "userblock_size": pick(0, 512, 4096)}


@pytest.mark.parametrize("seed", range(6))
def test_random_datasets_give_h5pys_values(seed, stored):
    rng = np.random.default_rng(seed)
    routes = [agrees_with_h5py(stored(*draw(rng))) for _ in range(40)]
    assert 5 < sum("fast path" in route for route in routes) < 40


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("chunks", [(40, 7, 900), (33, 50, 1000), (1, 50, 1000)])
def test_bands_larger_than_a_job_are_read_in_tiles(stored, chunks, mode):
    x = np.random.default_rng(0).integers(0, 2**15, (40, 50, 1000), np.int16)
    dataset = stored(x, None, {"mode": mode}, chunks=chunks, compression=1, shuffle=True)
    agrees_with_h5py(dataset, tiny=2 * 10**6)


def test_what_has_no_rows_of_one_shape_is_refused(stored):
    file = stored(lambda f: f.update({"x": 1.0, "g/a": [1], "e": h5py.Empty("f4")})).file
    ragged = stored(None, shape=(2, 2), dtype=h5py.vlen_dtype("i4"))
    for value, message in [
        (file["x"], "scalar"),
        (file["e"], "scalar"),
        (file["g"], r"group '/g' of .*\['a'\]"),
        (file, r"group '/'.*\['e', 'g', 'x'\]"),
        (ragged, "Only one axis of rows of numbers"),
        (stored(np.zeros((0, 3))), "has no rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            NDArrayIter(value)
