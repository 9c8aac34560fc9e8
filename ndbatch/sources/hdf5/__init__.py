"""HDF5 datasets. This package is the only importer of h5py.

h5py decodes under one global lock and pays about 20 µs for a scattered row, so speed comes from
reading the file's bytes directly. `allow` says when that is safe.
"""

from ndbatch.sources.hdf5.choose import open_source, recognises

__all__ = ["open_source", "recognises"]
