"""Exact, fast mini-batches from numpy, CSR and HDF5, for numpy, torch and JAX."""

from ndbatch import batchify
from ndbatch.batch import DataBatch, DataDesc
from ndbatch.batchify.containers import DataContainer, collate
from ndbatch.data_loader import DataLoader
from ndbatch.ndarray_iter import NDArrayIter
from ndbatch.samples.datasets import ArrayDataset, Dataset
from ndbatch.sources import Ragged
from ndbatch.sources.hdf5 import open_hdf5

__all__ = [
    "ArrayDataset",
    "DataBatch",
    "DataContainer",
    "DataDesc",
    "DataLoader",
    "Dataset",
    "NDArrayIter",
    "Ragged",
    "batchify",
    "collate",
    "open_hdf5",
]
__version__ = "0.1.0"
