"""Rows in, arrays out."""

from ndbatch.sources.base import DirectSource, SlowSource, Source, batch_axis
from ndbatch.sources.csr import stored_bound
from ndbatch.sources.recognise import is_scalar, open_source
from ndbatch.sources.staging import Fetcher, Kept, fetch_directly, fetch_staged, rows_that_fit

__all__ = [
    "DirectSource",
    "Fetcher",
    "Kept",
    "SlowSource",
    "Source",
    "batch_axis",
    "fetch_directly",
    "fetch_staged",
    "is_scalar",
    "open_source",
    "rows_that_fit",
    "stored_bound",
]
