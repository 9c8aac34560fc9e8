"""Real values from stored ones. The oracles are netCDF4's `variable[:]`, and xarray for zarr."""

import warnings

import h5py
import numpy as np
import pytest

from ndbatch import DataLoader, NDArrayIter, concat, open_hdf5, view
from tests.support import same, seeded, write_vlen

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"]
GAP = r"has a gap.*fillna.*unpack=False"


def drawn(rng, default_fills):
    """Return stored values and their attributes."""

    def maybe(chance=0.5):
        return rng.random() < chance

    dtype = np.dtype(rng.choice(DTYPES))
    pool = [0, 1, 2, 50, 99, 100, 101, 120] + [-1, -2, -100] * (dtype.kind != "u")
    pool = np.array([*pool, default_fills[dtype.str[1:]]], dtype)
    attributes = {}
    for name, values in (("scale_factor", [0.01, 2.5, 1]), ("add_offset", [273.15, -5, 0])):
        if maybe(0.4):
            attributes[name] = rng.choice([np.float32, np.float64])(rng.choice(values))
    if maybe():
        attributes["_FillValue"] = (
            dtype.type(np.nan) if dtype.kind == "f" and maybe(0.3) else pool[5]
        )
    if maybe(0.3):
        attributes["missing_value"] = rng.choice(pool, rng.integers(1, 3))
    if maybe(0.2):
        attributes["valid_range"] = pool[[1, 4]] if maybe(0.8) else np.array([0.5, 60.25])
    attributes |= {n: pool[at] for n, at in (("valid_min", 2), ("valid_max", 6)) if maybe(0.2)}
    if dtype.kind == "i" and maybe(0.3):
        attributes["_Unsigned"] = "true"
    return rng.choice(pool, (6, 5)), attributes


def write_netcdf(path, stored, attributes, **options):
    with pytest.importorskip("netCDF4").Dataset(path, "w", **options) as file:
        for name, length in zip("abc", stored.shape, strict=False):
            file.createDimension(name, length)
        fill = attributes.get("_FillValue")
        variable = file.createVariable("x", stored.dtype, tuple(file.dimensions), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts({n: value for n, value in attributes.items() if n != "_FillValue"})
        variable[:] = stored
    return path


@pytest.mark.parametrize("seed", range(6))
def test_any_netcdf_variable_gives_what_netcdf4_does(tmp_path, seed):
    netcdf4, rng = pytest.importorskip("netCDF4"), seeded("netcdf", str(seed))
    for number in range(50):
        stored, attributes = drawn(rng, netcdf4.default_fillvals)
        path = write_netcdf(tmp_path / f"{number}.nc", stored, attributes)
        with netcdf4.Dataset(path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a range that it cannot use.
            theirs = file["x"][:]
            through = view(file["x"], unpack=True).read()
        found = open_hdf5(path, "x", unpack=True).read()
        real = theirs.astype(found.dtype).filled(np.nan)
        assert found.dtype.kind == "f"
        np.testing.assert_array_equal(found, real, str(attributes))
        np.testing.assert_array_equal(through.astype(found.dtype), real, str(attributes))
        kept = open_hdf5(path, "x", unpack=False).read()
        assert (kept.dtype, kept.tobytes()) == (stored.dtype, stored.tobytes())

        default = open_hdf5(path, "x")
        if stored.dtype.kind == "f" or {"scale_factor", "add_offset"} & set(attributes):
            np.testing.assert_array_equal(default.read(), real, str(attributes))
            continue
        markers = [
            m for n in ("_FillValue", "missing_value") for m in np.ravel(attributes.get(n, []))
        ]
        gaps = np.isin(stored, markers)
        assert default.dtype == theirs.dtype
        same(default.fillna(7).read(), np.where(gaps, 7, theirs.data))
        if gaps.any():
            with pytest.raises(ValueError, match=GAP):
                default.read()


@pytest.mark.filterwarnings("ignore:variable 'x' has multiple fill values")
@pytest.mark.parametrize("version", [2, 3])
def test_any_zarr_array_of_xarrays_gives_what_xarray_does(tmp_path, version):
    xarray, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr", "3")
    rng, fills = seeded("zarr", str(version)), dict.fromkeys(DTYPES, 77)
    for number in range(60):
        stored, attributes = drawn(rng, fills)
        if "_Unsigned" in attributes:  # xarray looks for that one with the wrong sign.
            attributes.pop("missing_value", None)
        default = np.nan if stored.dtype.kind == "f" else None
        encoding = {"x": {"_FillValue": attributes.pop("_FillValue", default)}}
        data = xarray.Dataset({"x": (("a", "b"), stored)})
        data.to_zarr(path := tmp_path / str(number), zarr_format=version, encoding=encoding)
        array = zarr.open_array(path / "x")
        array.attrs.update({name: np.asarray(each).tolist() for name, each in attributes.items()})
        theirs = xarray.open_zarr(path, consolidated=False, chunks=None)["x"]
        found = view(array)
        found = found if found.dtype.kind == "f" else found.astype("f8")
        np.testing.assert_allclose(found.read(), theirs.values, 1e-6, err_msg=str(attributes))
        same(view(theirs).read(), theirs.values)
        same(view(array, unpack=False).read(), stored)


@pytest.fixture
def labelled(stored):
    def store(values, **attributes):
        return stored(lambda file: file.create_dataset("x", data=values).attrs.update(attributes))

    return store


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (np.float32([9.969209968386869e36, 1]), {}),
        (np.uint16([65535, 1]), {"units": "K"}),
        (np.array([5, 1], ">f2"), {"valid_range": [0, 2]}),
        (np.int8([5, 1]), {"valid_max": "two"}),
        (np.float32([5, 1]), {"scale_factor": 1.0, "add_offset": 0.0}),
        (np.array([5, 1], ">f4"), {"_FillValue": np.nan}),
        (np.array([True, False]), {"_FillValue": 1}),
    ],
)
def test_an_ordinary_dataset_keeps_its_bytes_and_its_dtype(labelled, values, attributes):
    dataset = labelled(values, **attributes)
    for given in (dataset, open_hdf5(dataset.file.filename, "x"), concat([dataset])):
        (found,) = NDArrayIter(given, None, 2).next()
        assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize(
    "attributes",
    [
        {"scale_factor": 0.5},
        {"add_offset": 1.0},
        {"_FillValue": "none"},
        {"scale_factor": [1.0, 2.0]},
        {"scale_factor": np.nan},
        {"missing_value": -1.0, "valid_range": [0, 1, 2]},
    ],
)
def test_what_may_mean_something_else_is_refused_and_can_be_had_as_stored(labelled, attributes):
    dataset = labelled(np.float32([2, 4]), **attributes)
    for make in (NDArrayIter, view, lambda x: DataLoader(x, 2), lambda x: concat([x, x])):
        with pytest.raises(ValueError, match=rf"{[*attributes][-1]}=.*unpack=False"):
            make(dataset)
    same(view(dataset, unpack=False).read(), [2, 4])


def test_unpack_true_applies_a_scale_to_floats_and_a_range_anywhere(labelled):
    same(view(labelled([2.0, 4.0], scale_factor=0.5), unpack=True).read(), [1, 2])
    same(view(labelled([1, 5], valid_range=[0, 2]), unpack=True).read(), [1, np.nan])
    same(view(labelled(np.uint16([65535])), unpack=True).read(), [65535])
    same(view(np.ma.masked_equal([1, 2], 2), unpack=True).read(), [1, np.nan])
    with pytest.raises(TypeError, match="for arrays of real numbers"):
        view(["a"], unpack=True)


def test_a_view_takes_another_unpack_until_it_has_been_changed(labelled):
    dataset = labelled(np.int16([[2, 4]]), scale_factor=0.5)
    for whole in (view(dataset), open_hdf5(dataset.file.filename, "x")):
        stored = view(whole, unpack=False)
        assert stored != whole and view(stored, axis=1).read().tolist() == [[2], [4]]
        assert view(whole, axis=1).read().tolist() == [[1], [2]]
        with pytest.raises(ValueError, match=r"unpack=False cannot be applied.*Pass unpack="):
            view(whole[:, :1], unpack=False)
    for given in (dataset, open_hdf5(dataset.file.filename, "x")):
        assert NDArrayIter(given, None, 2, layout="TN").next().data[0].tolist() == [[1, 2]]


def test_stored_and_real_values_have_copies_of_their_own(labelled, tmp_path):
    dataset = labelled(np.float32([2, -9]), _FillValue=-9.0)
    for unpack, expected in ((False, [2, -9]), (None, [2, np.nan])):
        same(view(dataset, unpack=unpack).cache(tmp_path / "cache").read(), expected)


@pytest.mark.parametrize("buffer_bytes", [0, 2**20])
@pytest.mark.parametrize("storage", [{}, {"compression": 1, "chunks": (4,)}])
def test_a_gap_in_integers_is_an_error_at_its_batch(stored, storage, buffer_bytes):
    def write(file):
        file.create_dataset("x", data=[*range(5), -9, 6], **storage).attrs["_FillValue"] = -9

    dataset = stored(write)
    for given in (dataset, view(dataset)[:6], concat([dataset, [7]]), concat([view(dataset)[:]])):
        it = NDArrayIter(given, None, 2, buffer_bytes=buffer_bytes)
        assert [it.next().data[0].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
        with pytest.raises(ValueError, match=f"data 'data' {GAP}"):
            it.next()
    assert len(list(NDArrayIter(dataset, rows=[0, 6]))) == 2


def test_each_piece_has_gaps_of_its_own_which_later_steps_see(labelled):
    one, other = labelled(np.int8([-1, 0, 5]), _FillValue=-1), labelled([-1, 0], missing_value=0)
    masked = np.ma.masked_equal([0, 3], 3)
    joined = concat([view(one)[::-1], concat([other, masked])])
    assert joined.fillna(9).read().tolist() == [5, 0, 9, -1, 9, 0, 9]
    same(joined.astype("f4").read(), [5, 0, np.nan, -1, np.nan, 0, np.nan])
    assert joined.encode([-1, 0, 5]).read().tolist() == [2, 1, -1, 0, -1, 1, -1]
    assert joined.windows(2, episodes=[7]).fillna(9)[1].tolist() == [0, 9]
    same(concat([one, [0.5]]).read(), [np.nan, 0, 5, 0.5])
    assert concat([other, masked[:1]])[[0, 2]].read().tolist() == [-1, 0]


def test_packed_rows_of_different_lengths_are_refused(stored):
    def write(file):
        write_vlen(file, "x", [[1], [2, 3]])
        file["x"].attrs["scale_factor"] = 0.5

    with pytest.raises(ValueError, match=r"ragged .* scale_factor=0.5.*unpack=False"):
        NDArrayIter(dataset := stored(write))
    assert view(dataset, unpack=False)[1].tolist() == [2, 3]


def test_zarr_2s_fill_value_marks_gaps_only_for_xarray_and_not_as_0(tmp_path):
    zarr = pytest.importorskip("zarr")
    version = {"zarr_format": 2} if zarr.__version__ >= "3" else {}
    for fill, named, expected in [(5, 0, [0, 5]), (0, 1, [0, 5]), (5, 1, [0, np.nan])]:
        array = zarr.array(np.float32([0, 5]), fill_value=fill, **version)
        array.attrs.update({"_ARRAY_DIMENSIONS": ["t"]} if named else {})
        same(view(array).read(), expected)


def test_a_library_that_was_told_not_to_decode_gives_its_stored_values(tmp_path):
    xarray, netcdf4 = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    scales = [{"scale_factor": scale, "valid_range": np.int16([0, 4])} for scale in (100.0, 2.0)]
    paths = [write_netcdf(tmp_path / f"{n}.nc", np.int16([2, 4]), a) for n, a in enumerate(scales)]
    same(view(xarray.load_dataarray(paths[0])).read(), [200, 400])
    raw = [xarray.load_dataarray(path, mask_and_scale=False) for path in paths]
    with netcdf4.Dataset(paths[0]) as file:
        file.set_auto_maskandscale(False)
        for given in (raw[0], file["x"]):
            same(NDArrayIter(given, None, 2).next().data[0], [2, 4])
            same(view(given, unpack=True).read(), [200, 400])
            with pytest.raises(ValueError, match="differ in packing"):
                concat([given, raw[1]])


def test_a_netcdf_file_is_told_by_its_content(tmp_path):
    path = write_netcdf(tmp_path / "a.h5", np.float32([2, 9.969209968386869e36]), {"add_offset": 1})
    with h5py.File(path, "r+") as file:
        del file.attrs["_NCProperties"]  # As before netCDF 4.4.
    same(open_hdf5(path, "x").read(), [3, np.nan])


@pytest.mark.parametrize(
    ("values", "attributes", "real"),
    [
        (np.int8([1, -1]), {"_Unsigned": "true"}, np.int32([1, 255])),
        (np.float32([1, 1e20]), {"_FillValue": 1e20}, np.float64([1, np.nan])),
        (np.int16([1, -9]), {"_FillValue": -9, "scale_factor": 0.5}, np.float32([0.5, np.nan])),
    ],
)
def test_h5pys_astype_casts_the_real_values(labelled, values, attributes, real):
    cast = labelled(values, **attributes).astype(real.dtype)
    same(view(cast).read(), real)
    same(NDArrayIter(cast, batch_size=2).next().data[0], real)
    same(DataLoader(cast, 2).next(), real)


def test_ranges_that_are_ignored_need_not_agree(labelled):
    pieces = [labelled(np.arange(3.0), valid_max=most) for most in (1, 2)]
    same(concat(pieces).read(), np.tile(np.arange(3.0), 2))


def test_a_zarr_array_is_not_xarrays_for_naming_its_dimensions_and_may_have_any_json():
    zarr = pytest.importorskip("zarr", "3")
    array = zarr.create_array({}, data=np.ones(2), dimension_names=["particle"])
    array.attrs.update(units=["m", ["s", "t"]], valid_range=[[0, 1], [2]], scale_factor=0.5)
    same(view(array, unpack=False).read(), np.ones(2))
    del array.attrs["valid_range"]
    with pytest.raises(ValueError, match="may mean something else"):
        view(array)
