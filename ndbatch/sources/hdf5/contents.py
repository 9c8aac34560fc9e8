"""What a file holds, for `ndbatch inspect`. It reads metadata, and builds no index."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import h5py
import numpy as np

from ndbatch.arrays import Rows
from ndbatch.columns import DenseSpec
from ndbatch.sources.hdf5 import encodings, fallback, netcdf
from ndbatch.sources.hdf5.chunks import filters_of
from ndbatch.sources.hdf5.fallback import values_dtype
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.sources.hdf5.meanings import meaning_of
from ndbatch.sources.hdf5.open import CATEGORICAL_ROUTE, checked_matrix, open_unindexed
from ndbatch.sources.hdf5.remote import is_opening
from ndbatch.sources.matrix import matrix_route
from ndbatch.sources.named import Entry
from ndbatch.sources.protocol import Hints, RowGroups, Source
from ndbatch.storage.layout import Piece
from ndbatch.text import as_text


class Visit(NamedTuple):
    """What is at one place in a file: an input, if it is one, and a group's other members."""

    entry: Entry | None
    #: It is equal for two links to one group.
    group: Any = None
    members: Sequence[str | bytes] = ()


def visited(item: Any, names: Sequence[str | bytes]) -> Visit:
    """Return what some `names` lead to. `item` is where they start."""
    for name in names:
        if isinstance(encodings.link(item, name), h5py.ExternalLink):
            item = None if is_opening() else encodings.member(item, name)
        elif (item := encodings.member(item, name)) is None:
            return Visit(None)
    if item is None or isinstance(item, h5py.Dataset):
        return Visit(_entry(netcdf.variable(item) or item))
    if not isinstance(item, h5py.Group):
        return Visit(None)
    members = [name for name in item if not as_text(name).startswith(netcdf.RENAMED)]
    group = item.file.filename, h5py.h5o.get_info(item.id).addr
    if _is_input(item):
        return Visit(_entry(item), group, [n for n in members if n not in encodings.MEMBERS])
    return Visit(None, group, members)


def storage_of(item: Any) -> Iterator[str]:
    """Yield a line for each dataset of an input."""
    for name, dataset in _datasets(item):
        chunks = f"chunks {dataset.chunks}" if dataset.chunks else "no chunks"
        words = f"{dataset.shape} {_type(dataset)}, {chunks}, {_filters(dataset)}"
        yield f"{name}: {words}" if name else words


def _is_input(group: Any) -> bool:
    return bool(
        encodings.is_matrix(group) or encodings.categorical(group) or encodings.nullable(group)
    )


def _datasets(item: Any) -> list[tuple[str, Any]]:
    if isinstance(item, h5py.Dataset):
        return [("", item)]
    members = ((name, encodings.member(item, name)) for name in sorted(encodings.MEMBERS))
    return [(name, each) for name, each in members if isinstance(each, h5py.Dataset)]


def _entry(item: Any) -> Entry:
    datasets = dict([] if item is None else _datasets(item))
    likeness = [
        (
            name,
            _type(d),
            (d.shape or ())[1:],
            d.shape == (),
            bool(d.chunks),
            _filters(d),
            _meaning(d),
        )
        for name, d in datasets.items()
    ]
    # What is in other files may be missing, and that has to be said of each.
    alone = item is None or any(d.is_virtual or d.external for d in datasets.values())
    counted = next((datasets[n] for n in ("", "indptr", "codes", "values") if n in datasets), None)
    rows = counted.shape[0] - ("indptr" in datasets) if counted is not None and counted.shape else 0
    width = None
    if "indptr" in datasets:
        try:
            width = checked_matrix("", item)[1]
        except (OSError, TypeError, ValueError):
            alone = True
    return Entry((), object() if alone else (*likeness, width), rows)


def _type(dataset: Any) -> str:
    try:
        if (values := values_dtype(dataset)) is not None:
            return f"variable-length {values}"
        return "string" if h5py.check_string_dtype(dataset.dtype) else str(dataset.dtype)
    except (TypeError, ValueError):
        return "of a type that numpy lacks"


def _filters(dataset: Any) -> str:
    return " + ".join(entry.name for entry in filters_of(dataset)) or "no filters"


def _meaning(item: Any) -> tuple[str, ...]:
    """The files of an atlas are alike, whichever cell types each of them has."""
    try:
        return (*replace(meaning_of("", item, 0), categories=None, coded={}).lines(),)
    except (OSError, TypeError, ValueError):
        return ()


# --------------------------------------------------------------------------------------------------
# Sources that cost what an input's would, from its metadata alone, for `ndbatch inspect`.


def stand_in(title: str, item: Any) -> Source:
    """Return a source that has the route and about the cost of `item`. It may not be readable."""
    with H5PY_LOCK:
        if categorical := encodings.categorical(item):
            return _StandIn(categorical[0].shape[:1], Hints(CATEGORICAL_ROUTE))
        dataset = (encodings.nullable(item) or [item])[0]
        if hasattr(dataset, "keys"):
            return _matrix(title, item)
        source = open_unindexed(title, dataset)
        return source or _StandIn(dataset.shape, Hints(fallback.ROUTE))


def _matrix(title: str, group: Any) -> Source:
    """Take every row to be of average length."""
    rows = checked_matrix(title, group)[0]
    arrays = [a for name in ("data", "indices") if (a := open_unindexed(title, group[name]))]
    hints, values = Hints.over(arrays, matrix_route(arrays)), group["data"].size / max(1, rows)
    size = int(values * sum(array.spec.dtype.itemsize for array in arrays)) + 4
    chunk = max(array.pieces[0].chunk or 0 for array in arrays)
    if not any(array.groups for array in arrays):
        return _StandIn((rows, size), hints)
    return _StandIn((rows, size), hints, max(1, round(chunk / max(1, values))), bool(chunk))


class _StandIn(Source):
    def __init__(
        self, shape: tuple[int, ...], hints: Hints, rows: int = 0, chunked: bool = False
    ) -> None:
        spec = DenseSpec(shape, np.dtype(np.uint8))
        groups = RowGroups(rows, rows * spec.row_bytes * chunked) if rows else None
        piece = Piece(spec, rows if chunked else None)
        super().__init__(spec, hints, reads=(), groups=groups, pieces=[piece])

    @property
    def notices_writes(self) -> bool:
        return self.hints.stable

    def take(self, rows: Rows) -> NoReturn:
        raise TypeError("A stand-in has no rows to read.")
