"""Every format, and how it states each part of the record of meaning.

A new format is a subclass of `Format`. For each part it has a writer, or `None` if the format has
no way to state that part. Each writer takes the same content, and returns it as `Written`.
"""

import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tests.support import write_csr

PARTS = ("categories", "columns", "axes", "units", "packing")
OFFSET, MARKER = 270.0, -9999


class Written(NamedTuple):
    value: Any
    #: How `open_array` reaches it, if it can.
    path: Any = None
    key: str = "x"
    axis: int = 0
    #: The column or the field that was asked for, if `value` has several.
    column: str | None = None


class Format(ABC):
    def __init__(self, folder, stack):
        self.stack, self._paths = stack, (folder / f"piece{n}" for n in itertools.count())

    def path(self):
        return str(next(self._paths))

    @abstractmethod
    def categories(self, names, codes):
        """Return `codes` into the list `names`."""

    @abstractmethod
    def columns(self, names, values):
        """Return a table whose columns have these names."""

    @abstractmethod
    def axes(self, coordinates, values):
        """Return a grid whose later axes have these names and coordinates, given as a dict."""

    @abstractmethod
    def units(self, attributes, values):
        """Return numbers with `units`, and perhaps a `calendar`."""

    @abstractmethod
    def packing(self, scale, stored):
        """Return int16 values with `scale`, `OFFSET` and `MARKER`."""


class Hdf5(Format):
    columns = axes = None

    def opened(self, path, key="x", **options):
        return Written(self.stack.enter_context(h5py.File(path))[key], path, key, **options)

    def dataset(self, values, attributes=(), **options):
        with h5py.File(path := self.path(), "w") as file:
            file.create_dataset("x", data=values).attrs.update(attributes)
        return self.opened(path, **options)

    def categories(self, names, codes):
        return self.dataset(np.array(codes, enum(names)))

    def units(self, attributes, values):
        return self.dataset(values, attributes)

    def packing(self, scale, stored):
        return self.dataset(stored, packed(scale))


def enum(names):
    return h5py.enum_dtype({name: code for code, name in enumerate(names)}, "i1")


def packed(scale):
    return {"scale_factor": scale, "add_offset": OFFSET, "_FillValue": np.int16(MARKER)}


class Hdf5Compound(Hdf5):
    units = packing = None

    def categories(self, names, codes):
        values = np.array([(0.5, code) for code in codes], [("x", "f4"), ("kind", enum(names))])
        return self.dataset(values, column="kind")


class H5pyWrapper(Hdf5):
    def opened(self, path, key="x"):
        return Written(super().opened(path).value.astype("i4" if self.whole else "f8"))

    whole = True

    def packing(self, *arguments):
        self.whole = False
        return super().packing(*arguments)


class ByXarray(Format):
    """Files that xarray has written, which a subclass opens."""

    categories = columns = None

    @abstractmethod
    def reopened(self, array, encoding): ...

    def array(self, values, dims=("time",), encoding=(), **options):
        xarray = pytest.importorskip("xarray")
        return self.reopened(
            xarray.DataArray(values, dims=dims, name="x", **options), dict(encoding)
        )

    def axes(self, coordinates, values):
        return self.array(values, ("time", *coordinates), coords=coordinates)

    def units(self, attributes, values):
        return self.array(values, attrs=attributes)

    def packing(self, scale, stored):
        real = np.where(stored == MARKER, np.nan, stored * scale + OFFSET)
        return self.array(real, encoding={"dtype": "i2", **packed(scale)})


class NetcdfFile(ByXarray):
    def saved(self, array, encoding, **options):
        pytest.importorskip("netCDF4")
        array.to_netcdf(path := self.path(), encoding={"x": encoding}, engine="netcdf4", **options)
        return path

    def reopened(self, array, encoding):
        path = self.saved(array, encoding)
        return Written(self.stack.enter_context(h5py.File(path))["x"], path)

    def categories(self, names, codes):
        with pytest.importorskip("netCDF4").Dataset(path := self.path(), "w") as file:
            file.createDimension("time", len(codes))
            kind = file.createEnumType("u1", "kind", {name: n for n, name in enumerate(names)})
            file.createVariable("x", kind, ("time",))[:] = codes
        return self.opened(path)

    def opened(self, path):
        return Written(self.stack.enter_context(h5py.File(path))["x"], path)


class NetcdfVariable(NetcdfFile):
    def reopened(self, array, encoding):
        return self.opened(self.saved(array, encoding))

    def opened(self, path):
        return Written(self.stack.enter_context(pytest.importorskip("netCDF4").Dataset(path))["x"])


class Netcdf3Variable(NetcdfVariable):
    categories = None

    def saved(self, array, encoding):
        return super().saved(array, encoding, format="NETCDF3_CLASSIC")


class Xarray(NetcdfFile):
    categories = None

    def reopened(self, array, encoding):
        opened = pytest.importorskip("xarray").open_dataarray
        path = self.saved(array, encoding)
        return Written(self.stack.enter_context(opened(path, decode_times=False)))

    def columns(self, names, values):
        return self.array(values, ("time", "name"), coords={"name": names})


class Zarr2(ByXarray):
    version = 2

    def reopened(self, array, encoding):
        zarr, path = pytest.importorskip("zarr", "3"), self.path()
        array.to_zarr(path, zarr_format=self.version, encoding={"x": encoding}, consolidated=False)
        return Written(zarr.open(f"{path}/x", mode="r"), path)


class Zarr3(Zarr2):
    version = 3


class AnnData(Format):
    axes = units = packing = None

    def reopened(self, data, key):
        data.write_h5ad(path := self.path())
        return Written(self.stack.enter_context(h5py.File(path))[key], path, key)

    def categories(self, names, codes):
        obs = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, names)}, cells(codes))
        return self.reopened(pytest.importorskip("anndata").AnnData(obs=obs), "obs/kind")

    def columns(self, names, values):
        matrix, var = scipy.sparse.csr_matrix(values), pd.DataFrame(index=names)
        return self.reopened(pytest.importorskip("anndata").AnnData(matrix, var=var), "X")


def cells(rows):
    return [f"cell {number}" for number in range(len(rows))]


class AnnDataZarr(AnnData):
    def reopened(self, data, key):
        data.write_zarr(path := self.path())
        return Written(pytest.importorskip("zarr").open(path, mode="r")[key], path, key)


class AnnDataLazy(AnnData):
    columns = None  # Its X is a plain dask array.

    def reopened(self, data, key):
        for library in ("dask", "xarray"):
            pytest.importorskip(library)
        file = super().reopened(data, key).value.file
        return Written(pytest.importorskip("anndata").experimental.read_lazy(file).obs["kind"])


class AnnData06(Format):
    axes = units = packing = None

    def tree(self, arrays, key, **options):
        with h5py.File(path := self.path(), "w") as file:
            file.update(arrays)
        return Written(self.stack.enter_context(h5py.File(path))[key], path, key, **options)

    def categories(self, names, codes):
        obs = np.array([*zip(cells(codes), codes, strict=True)], [("index", "S9"), ("kind", "i1")])
        arrays = {"obs": obs, "uns/kind_categories": np.array(names, "S")}
        return self.tree(arrays, "obs", column="kind")

    def columns(self, names, values):
        var = np.array([(name,) for name in names], [("index", "S9")])
        return self.tree({"X": values, "var": var}, "X")


class AnnData06Zarr(AnnData06):
    def tree(self, arrays, key, **options):
        zarr, path = pytest.importorskip("zarr"), self.path()
        for name, values in arrays.items():
            version = {"zarr_format": 2} if zarr.__version__ >= "3" else {}
            zarr.save_array(path, values, path=name, **version)
        return Written(zarr.open(f"{path}/{key}", mode="r"), **options)


class AnnData07(AnnData06):
    columns = None  # As in later versions.

    def categories(self, names, codes):
        with h5py.File(path := self.path(), "w") as file:
            file.update({"obs/kind": np.int8(codes), "obs/__categories/kind": np.array(names, "S")})
            file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        return Written(self.stack.enter_context(h5py.File(path))["obs/kind"], path, "obs/kind")


class AnnData07Zarr(AnnData06Zarr):
    columns = None

    def categories(self, names, codes):
        arrays = {"obs/kind": np.int8(codes), "obs/__categories/kind": np.array(names)}
        folder = self.tree(arrays, "obs/kind").value.store
        array = pytest.importorskip("zarr").open(str(getattr(folder, "root", 0) or folder.path))
        array.attrs["categories"] = "__categories/kind"
        return Written(array)


class Loom(AnnData06):
    categories = None

    def columns(self, names, values):
        arrays = {"matrix": values.T, "row_attrs/Gene": np.array(names, "S")}
        return self.tree(arrays, "matrix", axis=1)


class TenX(Format):
    categories = axes = units = packing = None

    def columns(self, names, values, ids=None):
        with h5py.File(path := self.path(), "w") as file:
            group = write_csr(file, "matrix", scipy.sparse.csr_matrix(values))
            group.attrs.clear()
            group["shape"], group["features/name"] = values.shape[::-1], np.array(names, "S")
            group["features/id"] = np.array(ids or [f"id of {name}" for name in names], "S")
        return Written(self.stack.enter_context(h5py.File(path))["matrix"], path, "matrix")


class Pandas(Format):
    axes = units = packing = None

    def categories(self, names, codes):
        return Written(pd.Series(pd.Categorical.from_codes(codes, names)))

    def columns(self, names, values):
        return Written(pd.DataFrame(values, columns=names))


class Arrow(Pandas):
    def categories(self, names, codes):
        return Written(pytest.importorskip("pyarrow").DictionaryArray.from_arrays(codes, names))

    def columns(self, names, values):
        return Written(pytest.importorskip("pyarrow").table([*values.T], names=names))


class PandasArrow(Arrow):
    def categories(self, names, codes):
        column = super().categories(names, codes).value
        return Written(pd.Series(pd.arrays.ArrowExtensionArray(column)))

    def columns(self, names, values):
        return Written(super().columns(names, values).value.to_pandas(types_mapper=pd.ArrowDtype))


class Polars(Pandas):
    def categories(self, names, codes):
        polars = pytest.importorskip("polars")
        return Written(polars.Series([names[code] for code in codes], dtype=polars.Enum(names)))

    def columns(self, names, values):
        return Written(pytest.importorskip("polars").DataFrame(values, names, orient="row"))


class HuggingFace(Pandas):
    def labelled(self, names, codes):
        datasets = pytest.importorskip("datasets")
        dataset = datasets.Dataset.from_dict({"x": [0.5] * len(codes), "kind": codes})
        return dataset.cast_column("kind", datasets.ClassLabel(names=names))

    def categories(self, names, codes):
        return Written(self.labelled(names, codes)["kind"])

    def columns(self, names, values):
        columns = dict(zip(names, values.T, strict=True))
        return Written(pytest.importorskip("datasets").Dataset.from_dict(columns))


class HuggingFaceTable(HuggingFace):
    columns = None

    def categories(self, names, codes):
        return Written(self.labelled(names, codes), column="kind")


def formats(base=Format):
    """Return every format, by name."""
    found = {}
    for each in base.__subclasses__():
        found |= {} if each is ByXarray else {each.__name__: each}
        found |= formats(each)
    return found
