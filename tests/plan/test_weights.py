import numpy as np
import pytest
import scipy.stats

from ndbatch import DataLoader, NDArrayIter
from tests.support import same


def epochs(it, count):
    return np.stack([it.set_epoch(epoch) or it.idx for epoch in range(count)])


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
def test_frequencies_match_and_a_zero_weight_is_never_drawn(scale):
    weights = np.tile([0, 1, 2, 0, 7, 4, 0], 100)
    drawn = epochs(NDArrayIter(np.arange(700), weights=weights * scale, seed=0), 300)
    counts = np.bincount(drawn.ravel(), minlength=700)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] * drawn.size / weights.sum()
    assert 0.001 < scipy.stats.chisquare(counts[weights > 0], expected).pvalue < 0.999


def test_draws_are_independent_of_their_neighbours_and_of_other_epochs():
    drawn = epochs(NDArrayIter(np.arange(8000), weights=np.ones(8000), seed=1), 10) % 8
    for pairs in (drawn[:, ::2] * 8 + drawn[:, 1::2], drawn[::2] * 8 + drawn[1::2]):
        assert 0.001 < scipy.stats.chisquare(np.bincount(pairs.ravel())).pvalue < 0.999


def test_weights_follow_the_iterated_rows_whatever_shuffle_says():
    options = {"rows": [9, 3, 5], "weights": [0, 1, 1], "seed": 2}
    drawn = [epochs(NDArrayIter(np.arange(10), shuffle=s, **options), 9) for s in (False, True)]
    same(*drawn)
    assert set(drawn[0].ravel()) == {3, 5}
    assert [b.tolist() for b in DataLoader([7, 8, 9], 3, weights=[False, True, False])] == [[8] * 3]


@pytest.mark.parametrize("door", [NDArrayIter, DataLoader])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], r"weights\[1\] is -1"),
        ([1, 1, np.nan], r"weights\[2\] is nan"),
        ([np.inf, 1, 1], r"weights\[0\] is inf"),
        ([0, 0, 0], "all zero"),
        ([1, 1], r"shape \(2,\), but 3 rows"),
        ([[1], [1], [1]], r"shape \(3, 1\)"),
        (["1", "1", "1"], "dtype <U1"),
    ],
)
def test_bad_weights_are_refused(door, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        door([1, 2, 3], batch_size=1, weights=weights)


def test_weights_exclude_the_chunk_shuffle():
    with pytest.raises(ValueError, match="weights and shuffle='chunks' cannot be combined"):
        NDArrayIter([1], shuffle="chunks", weights=[1])
