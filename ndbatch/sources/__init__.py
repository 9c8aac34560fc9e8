"""Rows in, arrays out."""

from ndbatch.sources.base import DirectSource, SlowSource, Source, batch_axis
from ndbatch.sources.csr import row_lengths, stored_bound
from ndbatch.sources.ragged import Ragged, RaggedRows
from ndbatch.sources.recognise import is_scalar, open_source
from ndbatch.sources.staging import (
    Fetcher,
    Kept,
    fetch_directly,
    fetch_staged,
    read_now,
    rows_that_fit,
)

__all__ = [
    "DirectSource",
    "Fetcher",
    "Kept",
    "Ragged",
    "RaggedRows",
    "SlowSource",
    "Source",
    "batch_axis",
    "fetch_directly",
    "fetch_staged",
    "is_scalar",
    "open_source",
    "read_now",
    "row_lengths",
    "rows_that_fit",
    "stored_bound",
]
