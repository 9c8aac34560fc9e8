"""Finding the files behind an object that reads by itself: an array-like, or a dataset of samples.

Such an object holds what it reads from, a few attributes deep.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from ndbatch.foreign import held_by, package_of, reachable
from ndbatch.sources import hdf5
from ndbatch.sources.protocol import File
from ndbatch.sources.watched import WatchedPath, files_mapped_by
from ndbatch.sources.zarr_files import watched_folders

# A dataset may hold millions of samples, so the search is bounded.
_MOST_OBJECTS, _MOST_MEMBERS = 2**12, 2**8
_HDF5, _ZARR = {"h5py.Dataset", "h5py.Group"}, {"zarr.Array", "zarr.Group"}
# The search ends at a file, and at those of our objects that watch their own.
_ENDS = {*_HDF5, *_ZARR, "netCDF4.Dataset", "ndbatch.View", "ndbatch.SourceRows", "ndbatch.Loader"}


def files_behind(title: str, value: Any) -> list[File]:
    """Return the HDF5, netCDF and zarr files and the maps that `value` holds."""
    files: list[File] = []
    # The cache is for this search only, so that it keeps no class alive.
    kinds_of: Callable[[Any], frozenset[str]] = cache(_kinds)
    for each in reachable(value, lambda each: _members(each, kinds_of(type(each))), _MOST_OBJECTS):
        kinds = kinds_of(type(each))
        if "numpy.ndarray" in kinds:
            files += files_mapped_by(title, each)
        elif kinds & _HDF5:
            files += hdf5.watched_files(title, each)
        elif kinds & _ZARR:
            files += watched_folders(title, each)
        elif "netCDF4.MFDataset" in kinds:
            files += [WatchedPath(title, path) for path in each._files if os.path.isfile(path)]
        elif "netCDF4.Dataset" in kinds:
            files += _netcdf_files(title, each)
    return list({file.identity: file for file in files}.values())


def _kinds(cls: Any) -> frozenset[str]:
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)


def _members(value: Any, kinds: frozenset[str]) -> Iterable[Any]:
    if "ndbatch.ArrayDataset" in kinds:
        return [member for name, member in vars(value).items() if name != "_given"]
    if kinds & _ENDS:
        return ()
    if "netCDF4.Variable" in kinds:
        return [value.group()]
    if "xarray.FileManager" in kinds:  # Its attributes lead to every file that xarray has open.
        with suppress(OSError, ValueError):
            return [value.acquire()]
        return ()
    return held_by(value, _MOST_MEMBERS)


def _netcdf_files(title: str, group: Any) -> list[File]:
    while group.parent is not None:
        group = group.parent
    if not group.isopen() or not os.path.isfile(path := group.filepath()):
        return []
    classic = group.data_model.startswith("NETCDF3")

    def needed() -> int:
        if not classic:
            return hdf5.stated_size(path)
        # netCDF opens such a file however short it is. Its header is not counted.
        # An `MFDataset` puts variables without a size among those of its first file.
        variables = group.variables.values()
        return sum(int(getattr(each, "size", 0)) * each.dtype.itemsize for each in variables)

    if os.path.getsize(path) < needed():  # Perhaps it is being written.
        with suppress(OSError, RuntimeError):
            group.sync()
    return [WatchedPath(title, path, max(needed(), os.path.getsize(path)))]


class Watch:
    """The files behind a dataset of samples, in whichever process reads it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._files = dataset, list[File]()
        self._pid, self._reads = os.getpid(), 0
        self._look()  # A relative path may lead elsewhere by the time that it is first read.

    def __reduce__(self) -> Any:
        return Watch, (self._dataset,)

    def before_reading(self) -> None:
        """Raise if one has been cut short, since to touch its map would kill the process."""
        if self._pid != os.getpid():
            self._look()
            self._pid, self._reads = os.getpid(), 0
        self._check()

    def after_reading(self) -> None:
        """Raise if one has been cut short, since what was read may be zeros."""
        self._check()
        self._reads += 1
        # A dataset often opens a file when it first needs it. To look takes up to milliseconds.
        if self._reads.bit_count() == 1:
            self._look()
            self._check()

    def _look(self) -> None:
        self._files = files_behind("the dataset", self._dataset)

    def _check(self) -> None:
        for file in self._files:
            file.check()
