"""Exact, fast mini-batches from numpy, CSR and HDF5, for numpy, torch and JAX."""

from ndbatch.batch import DataBatch, DataDesc
from ndbatch.ndarray_iter import NDArrayIter
from ndbatch.sources.hdf5 import open_hdf5

__all__ = ["DataBatch", "DataDesc", "NDArrayIter", "open_hdf5"]
__version__ = "0.1.0"
