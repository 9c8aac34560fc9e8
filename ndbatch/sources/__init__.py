"""Row numbers in, rows out."""

from ndbatch.sources.array_like import inside_array_like
from ndbatch.sources.memory import Ragged
from ndbatch.sources.open import is_scalar, meaning_of, open_source, path_of
from ndbatch.sources.outline import batch_axis
from ndbatch.sources.protocol import (
    JOB_BYTES,
    Crop,
    Gatherer,
    Hints,
    RowGroups,
    RowMap,
    Source,
    SourceView,
)

__all__ = [
    "JOB_BYTES",
    "Crop",
    "Gatherer",
    "Hints",
    "Ragged",
    "RowGroups",
    "RowMap",
    "Source",
    "SourceView",
    "batch_axis",
    "inside_array_like",
    "is_scalar",
    "meaning_of",
    "open_source",
    "path_of",
]
