import numpy as np
import pytest

from ndbatch import NDArrayIter
from tests.support import same, traced_peak


@pytest.mark.parametrize("kind", ["transposed", "unaligned", "memmap", "hdf5-unaligned"])
def test_a_large_source_is_never_copied_whole(kind, tmp_path, stored):
    x = source = np.random.default_rng(0).random((64, 50_000)).T
    if kind == "unaligned":
        source = np.frombuffer(b"\0" + x.tobytes(), offset=1).reshape(x.shape)
    elif kind == "memmap":
        np.save(tmp_path / "x.npy", x)
        source = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif kind == "hdf5-unaligned":
        source = stored(lambda file: file.update(odd=np.ones(3, "u1"), x=x))
        assert source.id.get_offset() % 8
    with traced_peak() as peak:  # A thread would gather much of so small a source ahead.
        batch = NDArrayIter(source, batch_size=8, shuffle=True, num_workers=0).next()
    assert peak[0] < x.nbytes / 4
    assert type(batch.data[0]) is np.ndarray and batch.data[0].flags.carray
    same(batch.data[0], x[batch.index])
