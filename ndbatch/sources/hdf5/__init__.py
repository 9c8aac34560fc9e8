"""HDF5 datasets and groups. This package is the only importer of h5py.

h5py decodes under one global lock and pays microseconds for a scattered row, so speed comes from
reading the file's bytes directly. `allow` says when that is safe.
"""

from ndbatch.sources.hdf5.choose import open_source, recognises
from ndbatch.sources.hdf5.files import Files, open_hdf5
from ndbatch.sources.hdf5.sharing import ready_for_fork, reduce
from ndbatch.sources.hdf5.survey import Entry, survey

__all__ = [
    "Entry",
    "Files",
    "open_hdf5",
    "open_source",
    "ready_for_fork",
    "recognises",
    "reduce",
    "survey",
]
