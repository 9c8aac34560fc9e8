"""HDF5 datasets and groups. This package is the only importer of h5py.

h5py decodes under one global lock and pays microseconds for a scattered row, so speed comes from
reading the file's bytes directly. `allow_list` says when that is safe.
"""

from ndbatch.sources.hdf5.contents import FOLDED, Entry, contents, stand_in, storage_of
from ndbatch.sources.hdf5.files import (
    HELD_FILES,
    SeenFile,
    items_in,
    open_file,
    ready_for_fork,
    reduce,
    seen_files,
    sources_in,
    unpicklable,
)
from ndbatch.sources.hdf5.handle import stated_size, watched_files
from ndbatch.sources.hdf5.meanings import (
    cast_in,
    files_of,
    meaning_in_wrapper,
    meaning_of,
    origin_of,
    outline_of,
)
from ndbatch.sources.hdf5.open import open_item, recognises

__all__ = [
    "FOLDED",
    "HELD_FILES",
    "Entry",
    "SeenFile",
    "cast_in",
    "contents",
    "files_of",
    "items_in",
    "meaning_in_wrapper",
    "meaning_of",
    "open_file",
    "open_item",
    "origin_of",
    "outline_of",
    "ready_for_fork",
    "recognises",
    "reduce",
    "seen_files",
    "sources_in",
    "stand_in",
    "stated_size",
    "storage_of",
    "unpicklable",
    "watched_files",
]
