"""Exact, fast mini-batches from numpy, CSR and HDF5, for numpy, torch and JAX."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ndbatch import batchify
from ndbatch.batch import DataBatch, DataDesc
from ndbatch.batchify.functions import DataContainer, collate
from ndbatch.iterator import NDArrayIter
from ndbatch.mx_io import DataIter, PrefetchingIter, ResizeIter
from ndbatch.samples.datasets import ArrayDataset, Dataset
from ndbatch.samples.loader import DataLoader
from ndbatch.sources import Ragged
from ndbatch.views import View, concat, open_array, open_hdf5, view

__all__ = [
    "ArrayDataset",
    "DataBatch",
    "DataContainer",
    "DataDesc",
    "DataIter",
    "DataLoader",
    "Dataset",
    "NDArrayIter",
    "PrefetchingIter",
    "Ragged",
    "ResizeIter",
    "View",
    "batchify",
    "collate",
    "concat",
    "open_array",
    "open_hdf5",
    "view",
]
__version__ = "0.3.0"

if not _TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        hint = f". Add `import ndbatch.{name}`." * (name in ("torch", "keras", "mxnet"))
        raise AttributeError(f"module 'ndbatch' has no attribute {name!r}{hint}")
