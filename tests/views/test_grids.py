"""Weather and PDEs: windows in time, and crops in space."""

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, open_hdf5, view
from tests.support import decodes, same, traced_peak
from tests.views.oracle import windows_of


@pytest.fixture
def years(tmp_path):
    """Return the glob of three netCDF4 files, each packed otherwise, and xarray's reading of it."""
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    rng, found = np.random.default_rng(0), []
    for year, kind in zip((2019, 2020, 2021), (np.float32, np.float32, np.float64), strict=True):
        values = rng.normal(280, 9, (60 + year % 4, 3, 10, 12))
        values[rng.random(values.shape) < 0.02] = np.nan
        packing = {"scale_factor": kind(year / 1e6), "add_offset": kind(2300 - year)}
        storage = {
            "dtype": "i2",
            "_FillValue": year - 34000,
            "zlib": True,
            "chunksizes": (8, 1, 5, 6),
        }
        data = xarray.Dataset({"t": (("time", "level", "lat", "lon"), values)})
        data.to_netcdf(path := tmp_path / f"{year}.nc", encoding={"t": packing | storage})
        found.append(xarray.load_dataset(path)["t"])
    return tmp_path / "*.nc", xarray.concat(found, "time").values


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_24_steps_in_and_one_out_of_a_crop_are_xarrays(years, shuffle):
    pattern, expected = years
    t = open_hdf5(pattern, "t")[:, 1, 2:9, :4]
    windows = t.windows(25, episodes=[len(t)])
    it = NDArrayIter(windows[:, :24], windows[:, 24], 16, shuffle, buffer_bytes=6000)
    assert t.dtype == expected.dtype == np.float64 and np.isnan(expected).any()
    expected = windows_of([expected[:, 1, 2:9, :4]], 25)[0]
    for batch in it:
        same(batch.data[0], expected[batch.index, :24])
        same(batch.label[0], expected[batch.index, 24])


def test_only_the_chunks_of_the_crop_are_decoded(years):
    t = open_hdf5(years[0], "t")[:, 1, 2:9, :4]
    list((it := NDArrayIter(t.windows(25, episodes=t.segments), None, 16, True)).repeat(2))
    assert decodes(it) == 3 * 8 * 2


@pytest.mark.parametrize(
    ("values", "attributes", "dtype", "expected"),
    [
        (np.int16([1, -9]), {"scale_factor": np.float32(2), "_FillValue": -9}, "f4", [2, np.nan]),
        (np.int16([1, 2]), {"add_offset": 0.5}, "f8", [1.5, 2.5]),
        (np.int32([1, 2]), {"scale_factor": np.float32(2)}, "f8", [2, 4]),
        (np.uint8([1, 2, 3]), {"missing_value": [1, 3, 258]}, "f4", [np.nan, 2, np.nan]),
        (np.float32([1e20, 2]), {"missing_value": 1e20}, "f4", [np.nan, 2]),
        (np.int8([-2, -1]), {"_Unsigned": "true", "_FillValue": -1}, "f4", [254, np.nan]),
        (np.int8([-2, 1]), {"_Unsigned": "true"}, "f4", [254, 1]),
        (np.int8([-1, 1]), {"_Unsigned": "true", "missing_value": 255}, "f4", [np.nan, 1]),
        (np.array([1, 2], ">i2"), {}, "f4", [1, 2]),
    ],
)
def test_unpacking_follows_the_cf_conventions(tmp_path, values, attributes, dtype, expected):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("v", data=values).attrs.update(attributes)
    found = open_hdf5(tmp_path / "a.nc", "v", unpack=True)
    assert found.dtype == found.read().dtype == dtype
    same(found.read(), expected)


FIELDS = np.random.default_rng(0).random((6, 40, 8, 8), np.float32)


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (1, 4, 8, 4)},
        {"chunks": (1, 4, 8, 4), "compression": "gzip"},
        {"chunks": (4, 7, 3, 8), "compression": "gzip"},
        {"reopen": {"mode": "r+"}},
    ],
)
@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_windows_stay_inside_each_trajectory(stored, storage, shuffle):
    windows = view(stored(FIELDS, **storage))[1:, 5:].windows(5, episodes="rows")[..., ::2]
    expected = windows_of(FIELDS[1:, 5:], 5)[0][..., ::2]
    it = NDArrayIter(windows[:, :4], windows[:, 4], 8, shuffle, buffer_bytes=20_000)
    for batch in it:
        same(batch.data[0], expected[batch.index, :4])
        same(batch.label[0], expected[batch.index, 4])
    assert windows.segments == (31,) * 5


def test_trajectories_in_several_files_are_unpacked_by_their_own_attributes(tmp_path):
    stored = (FIELDS * 100).astype("i2")
    for number, rows in enumerate(np.split(stored, 2)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("u", data=rows).attrs["scale_factor"] = number + 0.5
    found = open_hdf5(tmp_path / "*.h5", "u", unpack=True).windows(3, episodes="rows")
    same(found.read(), windows_of([*stored[:3] * 0.5, *stored[3:] * 1.5], 3)[0])


@pytest.mark.parametrize("reopen", [{}, {"mode": "r+"}])
def test_a_window_of_contiguous_storage_takes_only_its_own_steps(stored, reopen):
    dataset = stored(np.ones((2, 2000, 64, 64), np.float32), reopen=reopen)
    windows = view(dataset).windows(4, episodes="rows")
    with traced_peak() as peak:
        batch = NDArrayIter(windows, None, 2, rows=[5, 3000]).next()
    assert batch.data[0].sum() == 8 * 64 * 64 and peak[0] < dataset.nbytes / 2 / 4


def test_a_window_decodes_only_the_chunks_of_its_own_steps(stored, unbatched):
    windows = view(stored(FIELDS, chunks=(1, 4, 8, 8), compression=1)).windows(4, episodes="rows")
    same(windows[37 + 6], FIELDS[1, 6:10])
    assert unbatched.chunks_decoded == 2
