"""What a file holds, for `ndbatch inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py

from ndbatch.sources.hdf5 import encodings
from ndbatch.sources.hdf5.files import find, open_file
from ndbatch.sources.hdf5.filters import filters_of
from ndbatch.sources.hdf5.variable_length import values_dtype


@dataclass(frozen=True, slots=True)
class Entry:
    """A dataset, or a group that is one input."""

    key: str
    #: What to pass to an iterator. It is open until the next entry is asked for.
    value: Any
    #: A line for each dataset in it: shape, type, chunks and filters.
    storage: list[str]


def contents(path: str, key: str = "/") -> Iterator[Entry]:
    """Yield every input at or under `key`."""
    with open_file(path) as file:
        seen: set[Any] = set()
        waiting = [("/" + key.strip("/"), find(file, key))]
        while waiting:
            key, item = waiting.pop()
            if isinstance(item, h5py.Dataset):
                yield Entry(key, item, [_storage(item)])
            elif isinstance(item, h5py.Group) and item not in seen:  # Links can make a cycle.
                seen.add(item)
                members = [(name, encodings.member(item, name)) for name in sorted(item, key=str)]
                if (
                    encodings.is_matrix(item)
                    or encodings.categorical(item)
                    or encodings.nullable(item)
                ):
                    own = [(name, each) for name, each in members if name in encodings.MEMBERS]
                    lines = [f"{n}: {_storage(p)}" for n, p in own if isinstance(p, h5py.Dataset)]
                    yield Entry(key, item, lines)
                    members = [member for member in members if member[0] not in encodings.MEMBERS]
                waiting += [(f"{key.rstrip('/')}/{name}", each) for name, each in members[::-1]]


def _storage(dataset: Any) -> str:
    try:
        kind = "string" if h5py.check_string_dtype(dataset.dtype) else str(dataset.dtype)
        if (values := values_dtype(dataset)) is not None:
            kind = f"variable-length {values}"
    except (TypeError, ValueError):
        kind = "of a type that numpy lacks"
    chunks = f"chunks {dataset.chunks}" if dataset.chunks else "no chunks"
    filters = " + ".join(entry.name for entry in filters_of(dataset)) or "no filters"
    return f"{dataset.shape} {kind}, {chunks}, {filters}"
