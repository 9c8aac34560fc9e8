import h5py
import numpy as np

from ndbatch import NDArrayIter
from tests.support import same


def agrees_with_h5py(dataset, size=7, tiny=600, given=lambda dataset: dataset):
    """Assert h5py's values, with the default buffer and a tiny one. Return the explanation."""
    strings = h5py.check_string_dtype(dataset.dtype)
    expected = dataset.asstr("utf-8", "surrogateescape")[...] if strings else dataset[...]
    for options in ({"buffer_bytes": tiny}, {}):
        it = NDArrayIter(given(dataset), None, size, True, "keep", seed=0, **options)
        batches = [batch.data[0] for batch in it]
        assert batches[0].dtype == it.provide_data[0].dtype == expected.dtype
        same(np.concatenate(batches), expected[it.idx])
    return it.explain()
