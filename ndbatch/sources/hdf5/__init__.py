"""HDF5 datasets and groups. This package is the only importer of h5py.

h5py decodes under one global lock and pays microseconds for a scattered row, so speed comes from
reading the file's bytes directly. `allow_list` says when that is safe.
"""

from ndbatch.sources.hdf5.files import Hdf5File, is_signed, ready_for_fork, reduce, unpicklable
from ndbatch.sources.hdf5.handle import stated_size, watched_files
from ndbatch.sources.hdf5.meanings import (
    cast_in,
    meaning_in_wrapper,
    meaning_of,
    origin_of,
    outline_of,
)
from ndbatch.sources.hdf5.open import in_file_object, open_item, recognises

__all__ = [
    "Hdf5File",
    "cast_in",
    "in_file_object",
    "is_signed",
    "meaning_in_wrapper",
    "meaning_of",
    "open_item",
    "origin_of",
    "outline_of",
    "ready_for_fork",
    "recognises",
    "reduce",
    "stated_size",
    "unpicklable",
    "watched_files",
]
