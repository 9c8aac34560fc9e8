"""Sources that read less of another source, or give its rows in another form."""

from ndbatch.sources.wrappers.convert import converted, with_fields
from ndbatch.sources.wrappers.crop import cropped
from ndbatch.sources.wrappers.lengthen import lengthened
from ndbatch.sources.wrappers.recode import Recoding, as_names, recoded, with_recoded
from ndbatch.sources.wrappers.sparse_columns import with_columns
from ndbatch.sources.wrappers.steps import has_flat_steps, time_steps

__all__ = [
    "Recoding",
    "as_names",
    "converted",
    "cropped",
    "has_flat_steps",
    "lengthened",
    "recoded",
    "time_steps",
    "with_columns",
    "with_fields",
    "with_recoded",
]
