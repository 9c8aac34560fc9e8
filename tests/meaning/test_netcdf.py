"""A key of a netCDF4 file means the variable that netCDF4 gives, at its length."""

import os

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, concat, open_hdf5, view
from ndbatch.cli import main
from tests.support import same

netcdf4 = pytest.importorskip("netCDF4")


@pytest.fixture
def path(tmp_path):
    with netcdf4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, length in {"time": None, "lat": 2, "label": 3, "run": None}.items():
            file.createDimension(name, length)
        file.createVariable("label", "i4", ("lat",))[:] = [7, 8]
        file.createGroup("inner").createVariable("longest", "f4", ("time",))[:6] = 1
        file.createVariable("time", "f8", ("time",))[:2] = [1, 2]
        file.createVariable("maps", "f4", ("time", "lat"), zlib=True)[:4] = 3
        file.createVariable("marked", "f4", ("time",), fill_value=-9)[:3] = 4
        file.createVariable("never", "f8", ("time", "lat"))
        file.createVariable("run", "f4", ("run", "lat"))[:1] = 5
        file.createVariable("runs", "f4", ("run",))[:3] = 6
        file.createVariable("text", str, ("time",))[0] = "a"
        file.createVariable("ragged", file.createVLType("i4", "row"), ("time",))[1] = np.int32([1])
        file.createVariable("across", "f4", ("lat", "time"))[:, :5] = 2
    return tmp_path / "a.nc"


@pytest.mark.parametrize("key", ["label", "time", "maps", "marked", "never", "run", "text"])
def test_a_variable_is_what_netcdf4_gives(path, key):
    with netcdf4.Dataset(path) as file:
        expected = file[key][:]
    expected = expected.filled(np.nan) if expected.dtype.kind == "f" else expected
    with h5py.File(path) as file:
        for given in (open_hdf5(path, key), file[key], view(file[key])):
            for shuffle in (False, True):
                it = NDArrayIter(given, None, 2, shuffle, "keep", buffer_bytes=16)
                same(np.concatenate([batch.data[0] for batch in it]), expected[it.idx])


def test_any_axis_and_ragged_rows_have_the_length_of_their_dimension(path):
    expected = [[2] * 5 + [np.nan]] * 2
    same(open_hdf5(path, "across").read(), expected)
    same(open_hdf5(path, "across", axis=1)[:, 1].read(), expected[1])
    assert open_hdf5(path, "ragged").read().lengths.tolist() == [0, 1, 0, 0, 0, 0]
    assert open_hdf5(path, "marked", unpack=False).read().tolist() == [4, 4, 4, -9, -9, -9]


def test_a_dimension_without_values_is_refused_and_a_renamed_variable_is_found_once(path, capsys):
    with h5py.File(path) as file:
        for make in (lambda: open_hdf5(path, "lat"), lambda: NDArrayIter(file["lat"])):
            with pytest.raises(ValueError, match="is a netCDF dimension, and has no values"):
                make()
    assert open_hdf5(path, "*label").read().tolist() == [7, 8]
    assert main(["inspect", str(path)]) == 0
    shown = capsys.readouterr().out
    assert "/label\n  (2,) int32" in shown and "non_coord" not in shown
    assert "as one input: (6, 2) float32" in shown


@pytest.mark.parametrize("fill", [None, False])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
def test_integers_have_a_gap_only_in_steps_that_were_never_written(tmp_path, dtype, fill):
    default = netcdf4.default_fillvals[dtype]
    with netcdf4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("x", 2)
        file.createVariable("time", "f4", ("time",))[:4] = 0
        variable = file.createVariable(
            "n", dtype, ("time", "x"), fill_value=fill, chunksizes=(1, 2)
        )
        variable[0], variable[2] = [default, 0], [0, default]
    counts = open_hdf5(path, "n")
    assert counts.dtype == dtype and counts[::2].read().tolist() == [[default, 0], [0, default]]
    for row in (1, 3):
        with pytest.raises(ValueError, match=r"never written.*fillna.*unpack=False"):
            counts[row]
    filled = [[default, 0], [9, 9], [0, default], [9, 9]]
    assert concat([counts, counts[1:]]).fillna(9).read().tolist() == filled + filled[1:]
    assert np.isnan(open_hdf5(path, "n", unpack=True)[1::2].read()).all()


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_variable_of_netcdf4s_own_has_its_gaps(tmp_path, version):
    with netcdf4.Dataset(tmp_path / "a.nc", "w", format=version) as file:
        file.createDimension("time", 3)
        for dtype in ("f4", "i2"):
            file.createVariable(dtype, dtype, ("time",))[1:] = [1, 2]
    with netcdf4.Dataset(tmp_path / "a.nc") as file:
        same(NDArrayIter(file["f4"], None, 3).next().data[0], np.float32([np.nan, 1, 2]))
        assert view(file["i2"]).fillna(0).read().tolist() == [0, 1, 2]
        with pytest.raises(ValueError, match=r"has a gap.*fillna"):
            NDArrayIter(file["i2"]).next()


def test_coordinates_that_count_from_other_dates_differ(tmp_path):
    for year in (2020, 2021):
        with netcdf4.Dataset(tmp_path / f"{year}.nc", "w") as file:
            file.createDimension("station", 1), file.createDimension("time", 2)
            file.createVariable("x", "f4", ("station", "time"))[:] = year
            file.createVariable("time", "i4", ("time",))[:] = [0, 1]
            file["time"].units = f"days since {year}-01-01"
    with pytest.raises(ValueError, match="units of the coordinates of axis 'time'"):
        open_hdf5(tmp_path / "*.nc", "x")
    same(open_hdf5(tmp_path / "*.nc", "x", axis=1).read(), [[2020], [2020], [2021], [2021]])


def written(path, values, rows=None, dtype="f4", version="NETCDF4", enum=None, **attributes):
    """Write `x`, with unwritten steps up to `rows`."""
    with netcdf4.Dataset(path, "w", format=version) as file:
        file.createDimension("t", None)
        file.createVariable("t", "i4", "t")[:] = np.arange(rows or len(values))
        dtype = file.createEnumType("u1", "kinds", enum) if enum else dtype
        x = file.createVariable("x", dtype, "t", fill_value=attributes.pop("fill", None))
        x[: len(values)] = values
        x.setncatts(attributes)
    return path


def test_enums_are_renumbered_through_xarray_and_with_gaps(tmp_path):
    enums = [{"a": 0, "b": 1}, {"b": 0, "a": 1}]
    paths = [written(tmp_path / f"{n}.nc", [0, 1], 3, enum=enums[n], fill=255) for n in (0, 1)]
    same(open_hdf5(paths, "x").read(), np.int64([0, 1, -1, 1, 0, -1]))
    same(open_hdf5(paths, "x").fillna(0).read(), np.int64([0, 1, 0, 1, 0, 0]))
    xarray = pytest.importorskip("xarray", "2024.2")
    paths = [written(tmp_path / f"full {n}.nc", [0, 1], enum=enums[n]) for n in (0, 1)]
    same(concat([xarray.load_dataset(path)["x"] for path in paths]).read(), np.int64([0, 1, 1, 0]))


@pytest.mark.parametrize("told", ["set_auto_mask", "set_auto_maskandscale", "xarray"])
def test_unpack_true_finds_the_gaps_that_a_library_has_left_or_says_that_it_cannot(tmp_path, told):
    def read(path):
        if told == "xarray":
            return view(pytest.importorskip("xarray").load_dataset(path)["x"], unpack=True).read()
        with netcdf4.Dataset(path) as file:
            getattr(file, told)(False)
            return view(file["x"], unpack=True).read()

    same(
        read(written(tmp_path / "a.nc", [3, 99], valid_max=np.float32(10))), np.float32([3, np.nan])
    )
    same(read(written(tmp_path / "b.nc", [3], 2)), np.float32([3, np.nan]))
    stated = {"scale_factor": np.float32(0.5), "valid_max": np.int16(10)}
    packed = written(tmp_path / "c.nc", [6, 99], dtype="i2", **stated)
    if told == "set_auto_maskandscale":
        same(read(packed), np.float32([3, np.nan]))
    else:
        with pytest.raises(ValueError, match=r"without regard to .* mask_and_scale=False"):
            read(packed)


def test_the_files_of_an_mfdataset_are_read_and_watched(tmp_path):
    paths = [written(tmp_path / f"{n}.nc", [n] * 900, version="NETCDF3_CLASSIC") for n in (1, 2)]
    with netcdf4.MFDataset(paths) as files:
        it = NDArrayIter(files["x"], batch_size=1800)
        same(it.next().data[0], np.float32([1, 2]).repeat(900))
        os.truncate(paths[1], 2000)
        with pytest.raises(OSError, match=r"2\.nc' has been cut"):
            it.reset(), it.next()


def test_coordinates_in_other_units_or_calendars_differ(tmp_path):
    xarray = pytest.importorskip("xarray")
    for unit in ("hours", "days"):
        lead = xarray.Variable("lead", [1, 2], {"units": unit})
        xarray.Dataset({"x": (("t", "lead"), [[1, 2]])}, {"lead": lead}).to_netcdf(tmp_path / unit)
    with pytest.raises(ValueError, match="the units of the coordinates of axis 'lead'"):
        open_hdf5([tmp_path / "hours", tmp_path / "days"], "x")
    dates = [xarray.date_range("2000", periods=2, calendar=c) for c in ("noleap", "360_day")]
    with pytest.raises(ValueError, match="'360_day' and 'noleap'"):
        concat([xarray.DataArray([[1, 2]], {"day": each}, ("t", "day")) for each in dates])
