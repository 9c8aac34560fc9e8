"""Rows in memory: dense, CSR or ragged. Other packages use them without telling them apart."""

from ndbatch.columns.csr import Csr, CsrSpec
from ndbatch.columns.dense import Dense, DenseSpec, dense_array, object_bytes
from ndbatch.columns.protocol import MEMORY, Column, Cut, RowSpec, Space, UnevenSpec
from ndbatch.columns.ragged import RaggedRows, RaggedSpec

__all__ = [
    "MEMORY",
    "Column",
    "Csr",
    "CsrSpec",
    "Cut",
    "Dense",
    "DenseSpec",
    "RaggedRows",
    "RaggedSpec",
    "RowSpec",
    "Space",
    "UnevenSpec",
    "dense_array",
    "object_bytes",
]
