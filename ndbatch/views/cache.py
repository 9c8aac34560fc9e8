"""`View.cache`: finding a view's copy, or building it."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndbatch.arrays import holds_numbers
from ndbatch.columns import Column, CsrSpec
from ndbatch.reading.rows import scan_view
from ndbatch.reading.store import sampled_share
from ndbatch.sources import SourceView
from ndbatch.sources.hdf5.handle import absolute
from ndbatch.storage.bytes import stamp
from ndbatch.text import progress_bar
from ndbatch.views.copies import Copy, CopyFolder
from ndbatch.views.open import open_recipes
from ndbatch.views.recipe import Recipe
from ndbatch.views.row_maps import SingleRows

# The errors that are the folder's fault.
_FOLDER_FAULTS = {"EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT", "EFBIG", "ENOTDIR", "EEXIST"}
# Below this size, the bound on chosen sparse columns will do for their size.
_UNSAMPLED_BYTES = 2**26


def cached(recipe: Recipe, folder: Any, key: Any) -> Recipe:
    """Return the recipe for an uncompressed copy of `recipe`."""
    _check(recipe, folder, key)
    name, files = recipe.stored.known_by()
    if files is None and key is None:
        raise ValueError(
            f"{recipe.name} is not from open_hdf5() or a read-only h5py file, so a cache cannot "
            "tell when it changes. Pass key='v1', say, and change the key with the data."
        )
    if not len(recipe.rows):
        return recipe
    ascending, places = recipe.ascending()
    identity = hashlib.sha256(json.dumps([name, recipe.digest.hex(), key]).encode()).hexdigest()
    root = Path(absolute(os.path.expanduser(os.fsdecode(folder))))
    state = _state(ascending, files)
    copy = CopyFolder(root / f"ndbatch-{identity[:24]}", state, ascending.outline)
    if not copy.is_whole():
        try:
            with copy.lock():
                if not copy.is_whole():  # Another process may have built it meanwhile.
                    _build(copy, ascending, files)
        except OSError as error:
            if errno.errorcode.get(error.errno or 0) not in _FOLDER_FAULTS:
                raise
            raise OSError(
                error.errno,
                f"Cannot cache {recipe.name} in {str(root)!r}: {error.strerror}. Pass a folder "
                "that can be written, and has room.",
            ) from None
    found = Recipe.of(Copy(f"{recipe.name}.cache()", copy, recipe))
    if places is not None:
        found = found.then("[<in its order>]", rows=SingleRows(places))
    return replace(found, segments=recipe.segments)


def _check(recipe: Recipe, folder: Any, key: Any) -> None:
    if not isinstance(folder, str | bytes | os.PathLike):
        raise TypeError(f"folder={folder!r} is not a path. Pass one such as '/scratch'.")
    if not isinstance(key, str | int | None):
        raise TypeError(f"key={key!r} is not a string. Pass one such as 'v1'.")
    if recipe.windows:
        raise ValueError(
            f"{recipe.name} is windows, and a copy would hold each row once for every window. "
            "Cache first, and then window: v.cache(folder).windows(...)."
        )
    if not holds_numbers(recipe.dtype):
        remedy = (
            "Choose its fields of numbers first."
            if recipe.dtype.names
            else "For labels, use .encode() first."
        )
        raise TypeError(
            f"{recipe.name} has the dtype {recipe.dtype}, and a cache holds only numbers. {remedy}"
        )


def _state(recipe: Recipe, files: list[str] | None) -> str:
    """Return what changes when a copy goes stale."""
    stamps = [(path, stamp(os.stat(path))) for path in files or ()]
    return hashlib.sha256(
        json.dumps([stamps, str(recipe.outline), repr(recipe.categories)]).encode()
    ).hexdigest()


def _build(copy: CopyFolder, recipe: Recipe, files: list[str] | None) -> None:
    copy.clear()
    (view,) = open_recipes([(recipe.name, recipe)])
    with closing(view.source):
        size, free = _expected_bytes(view), shutil.disk_usage(copy.path).free
        if size > free:
            lack = f"it takes {size / 1e6:,.1f} MB, and the free space is {free / 1e6:,.1f} MB"
            raise OSError(errno.ENOSPC, lack)

        def columns() -> Generator[Column, None, None]:
            bar = progress_bar("caching", len(recipe.rows), "row", delay=0)
            with closing(scan_view(view)) as blocks, bar as advance:
                for column in blocks:
                    yield column
                    advance(column.count())
            if _state(recipe, files) != copy.state:
                raise OSError(f"{recipe.name} changed while it was cached. Open it again.")

        with closing(columns()) as blocks:
            copy.write(blocks)


def _expected_bytes(view: SourceView) -> int:
    spec, stored = view.spec, view.source.spec
    size, rows = spec.bytes_of(range(spec.shape[0])), range(stored.shape[0])
    if size < _UNSAMPLED_BYTES or not (isinstance(stored, CsrSpec) and stored.bounded):
        return size
    whole = stored.bytes_of(rows) * spec.shape[0] / len(rows)
    return min(size, int(whole * sampled_share(view.source, rows)))
