"""From the paths and URLs that the user names to containers, each told by its content."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ndbatch.foreign import is_from, package_of
from ndbatch.sources import hdf5
from ndbatch.sources.named import HEAD_BYTES, Container, SeenFile, SeenRemoteFile, natural
from ndbatch.sources.npy import NpyFile, NpzFile
from ndbatch.sources.zarr_files import is_zarr_array
from ndbatch.sources.zarr_groups import is_zarr_group, unwrapped
from ndbatch.sources.zarr_remote import RemoteFolder
from ndbatch.sources.zarr_store import ZarrStore, is_marked
from ndbatch.storage.bytes import Unreachable, absolute, changed
from ndbatch.storage.remote import Location, RemoteFile, is_url, left_to_the_read, without_secrets
from ndbatch.text import a_type

_IN_TABLE = "Pass the table that pyarrow.{} gives"
# How other files start, what they are, and the way in.
_OTHERS: list[tuple[tuple[bytes, ...], str, str]] = [
    (
        (b"CDF\1", b"CDF\2", b"CDF\5"),
        "netCDF 3",
        "Pass xarray.open_dataset(path)[name], or convert it to netCDF 4",
    ),
    ((b"PAR1",), "Parquet", _IN_TABLE.format("parquet.read_table(path)")),
    ((b"ARROW1", b"FEA1"), "Arrow", _IN_TABLE.format("feather.read_table(path, memory_map=True)")),
    ((b"GRIB",), "GRIB", "Pass xarray.open_dataset(path, engine='cfgrib')[name]"),
    ((b"\x0e\3\x13\1",), "HDF4", "Convert it with h4toh5"),
    ((b"MATLAB 5",), "an old MATLAB file", "Pass an array that scipy.io.loadmat(path) gives"),
    ((b"II*\0", b"MM\0*", b"II+\0"), "TIFF", "Pass what tifffile.memmap(path) gives"),
    ((b"\x89PNG", b"\xff\xd8\xff"), "a picture", "Decode each in a dataset, and use DataLoader"),
    (
        (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
        "compressed whole",
        "Unpack it first",
    ),
    ((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), "a pickle", "Save its arrays with np.savez"),
    ((b"version https://git-lfs",), "only a pointer of Git LFS", "Run `git lfs pull`"),
    ((b"<!DOCTYPE", b"<!doctype", b"<html"), "a web page", "Use the link to the file itself"),
]
# An object of the user's over any other file system is read through that object.
_BUCKETS = {"http", "s3", "gs", "abfs", "hf"}
_is_fsspec_file = is_from({"fsspec"}, {"AbstractBufferedFile"})


class _Unversioned(OSError):
    """A server does not say which version of a file it sends."""


def places_of(given: Any, options: Mapping[str, Any] | None) -> list[str | Location]:
    """Return the files and folders that a path, a URL, a list of those or a glob names."""
    if not isinstance(options, Mapping | None):
        raise TypeError(
            f"storage_options is {a_type(options)}. Pass a dict, such as {{'anon': True}}."
        )
    one = isinstance(given, str | bytes | os.PathLike)
    # A file object is iterable too, and so are the members of an HDF5 group.
    unlisted = isinstance(given, Mapping | set | frozenset) or hasattr(given, "read")
    named = [given] if one else [*given] if isinstance(given, Iterable) and not unlisted else None
    if named is None or not all(isinstance(each, str | bytes | os.PathLike) for each in named):
        raise TypeError(
            f"paths is {a_type(given)}{' of other things' * bool(named)}. Pass a path, a "
            "URL, a list of those, or a glob. For a file that is open, pass its dataset to view()."
        )
    places = [_place(os.fsdecode(each), options or {}) for each in named]
    if options and not any(isinstance(place, Location) for place in places):
        raise ValueError("storage_options is for URLs, and paths has none. Leave it out.")
    places = sorted(_matches(places[0]), key=_order) if one else places
    if not places:
        shown = without_secrets(os.fsdecode(given)) if one else given
        lists = " Its server must list its folders." * str(shown).startswith("http")
        raise FileNotFoundError(f"There is no file in {shown!r}. Check the path or glob.{lists}")
    return [absolute(place) if isinstance(place, str) else place for place in places]


def container_at(place: str | Location) -> Container:
    """Return the file or the zarr store that is there."""
    if isinstance(place, Location):
        return _remote(place)
    if is_marked(place):
        return ZarrStore(place)
    try:
        if os.path.exists(place) and not os.path.isfile(place):  # To read a pipe would wait.
            what = "It is a directory without zarr's metadata, or a device"
            raise IsADirectoryError(0, f"{what}. For the files in one, use a glob such as '*.h5'")
        return _by_content(SeenFile(place))
    except OSError as error:
        if error.strerror is None:
            raise
        hint = " A glob is passed by itself, and not in a list." * ("*" in place)
        raise type(error)(f"Cannot open {place!r}. {error.strerror}.{hint}") from None


def in_bucket(value: Any) -> tuple[Container, str] | None:
    """Return where an h5py or zarr object is, if the user has opened it through fsspec.

    It is then read by our own requests. Its file object would read megabytes around each chunk.
    """
    with suppress(_Unversioned):
        if (found := hdf5.in_file_object(value)) and _is_fsspec_file(file := found[0]):
            options = getattr(file, "kwargs", None) if "http" in file.fs.protocol else None
            if _is_bucket(location := Location.within(file.fs, file.path, options)):
                return _remote(location, file), found[1]
        if is_zarr_array(item := unwrapped(value)) or is_zarr_group(item):
            files, path = getattr(item.store, "fs", None), getattr(item.store, "path", "")
            if package_of(type(item.store)) == "zarr" and hasattr(files, "storage_options"):
                location = Location.within(files, path)
                # What can be written may rightly change.
                if _is_bucket(location) and (item.read_only or location.system.is_http):
                    (folder := RemoteFolder(location)).exists()
                    (store := ZarrStore(folder)).require_like(item)
                    return store, item.path
    return None


def _is_bucket(location: Location) -> bool:
    return not _BUCKETS.isdisjoint(location.system.protocols)


def _place(text: str, options: Mapping[str, Any]) -> str | Location:
    if re.match(r"\w{2,}:/[^/]", text) and not os.path.exists(text.partition("/")[0]):
        raise TypeError("paths has a URL in a Path, which drops one of its slashes. Pass a string.")
    if not is_url(text):
        return os.path.expanduser(text)
    location = Location.of(text, options)
    return location.path if "local" in location.system.protocols else location


def _order(place: str | Location) -> Any:
    """Files come in the same order on a server as on a disk."""
    http = isinstance(place, Location) and place.system.is_http
    return natural(unquote(str(place)) if http else str(place))


def _matches(place: str | Location) -> Iterable[str | Location]:
    if isinstance(place, Location):
        return dict.fromkeys(place.matches())
    literal = os.path.exists(place) or glob.escape(place) == place
    found = [place] if literal else glob.glob(place, recursive=True)
    # That pattern matches every folder on its way too.
    return [p for p in found if not (place.endswith("**") and os.path.isdir(p))]


def _remote(location: Location, users: Any = None) -> Container:
    """`users` is a file of fsspec's that the user has opened there."""
    file, folder = RemoteFile(location), RemoteFolder(location)
    try:
        seen = SeenRemoteFile(file, bytes(file.read(0, HEAD_BYTES).data))
        container = _by_content(seen)
    except Unreachable:
        raise
    except OSError:  # A folder is not found, or is refused, or is a page.
        with left_to_the_read():
            if folder.exists():
                return ZarrStore(folder)
        raise
    if users is not None:
        tag = users.details.get("ETag") if '"' in seen.tag else None
        if users.size != seen.size or (tag or seen.tag).strip('"') != seen.tag.strip('"'):
            raise changed(repr(seen.path))
    if not seen.tag:
        raise _Unversioned(
            f"Cannot open {seen.path!r}. Its server gives neither an ETag nor a time for it, so a "
            "change during the run could not be noticed. Download it first."
        )
    return container


def _by_content(file: SeenFile) -> Container:
    head = file.head
    if head.startswith(b"\x93NUMPY"):
        return NpyFile(file)
    if not hdf5.is_signed(head):
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            return NpzFile(file)
        for starts, name, remedy in _OTHERS:
            if head.lstrip().startswith(starts):
                raise OSError(
                    f"Cannot open {file.path!r}. It is {name}, not an HDF5 file. {remedy}."
                )
    return hdf5.Hdf5File(file)
