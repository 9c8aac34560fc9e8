"""Seeded chains of views over every kind of storage, against numpy."""

import os
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, View, concat, view
from tests.support import same, seeded, to_numpy
from tests.test_contract import SOURCES, SPARSE
from tests.views.oracle import patches_of, windows_of

ROUNDS = int(os.environ.get("NDBATCH_ROUNDS", 8))


@dataclass(frozen=True)
class Pair:
    """A view, and what it should be."""

    view: View
    values: np.ndarray
    sparse: bool
    segments: tuple | None
    mask: np.ndarray | None = None


def has_mask(found):
    """Return `None` for patches of rows whose padding is hidden, as it is by a map."""
    try:
        return hasattr(found, "mask")
    except ValueError as error:
        assert "cannot be followed" in str(error) and found._recipe.stored.padded


def draw_index(rng, length, later):
    kind = rng.integers(6 if later else 5)
    if kind < 2:
        start, stop = sorted(rng.integers(0, length + 1, 2).tolist())
        return slice(min(start, length - 1), max(stop, start + 1), int(rng.integers(1, 3)))
    if kind == 2:
        return slice(None, None, int(rng.choice([-2, -1, 1, 3])))
    if kind == 3:
        return rng.integers(-length, length, rng.integers(1, length + 3)).tolist()
    if kind == 4:
        return (rng.random(length) < 0.6) | (np.arange(length) == rng.integers(length))
    return int(rng.integers(-length, length))


def index(rng, pair, _):
    axis = int(rng.integers(pair.values.ndim))
    entry = draw_index(rng, pair.values.shape[axis], axis > 0)
    key = (*[slice(None)] * axis, entry)
    if axis and axis == pair.values.ndim - 1 and rng.integers(2):
        key = (..., entry)
    segments, mask = pair.segments, pair.mask
    rows = np.arange(len(pair.values))[key[0] if not axis else slice(None)]
    if segments is not None and rows.tolist() != list(range(len(pair.values))):
        owners = np.repeat(np.arange(len(segments)), segments)[rows]
        ascends = (np.diff(rows) >= 0).all()
        segments = tuple(np.unique(owners, return_counts=True)[1]) if ascends else None
    if mask is not None and axis < mask.ndim:
        mask = mask[(*[slice(None)] * axis, entry)]
    sparse = pair.sparse and not isinstance(entry, int)
    return Pair(pair.view[key], pair.values[key], sparse, segments, mask)


def cast(rng, pair, _):
    dtype = rng.choice(["float64", "float32", "int16", "int64"])
    return replace(pair, view=pair.view.astype(dtype), values=pair.values.astype(dtype))


def window(rng, pair, _):
    if pair.sparse or pair.values.size > 5000:
        return pair
    values, pad = pair.values, tuple(rng.integers(0, 4, 2).tolist()) if rng.integers(2) else (0, 0)
    if values.ndim > 1 and rng.integers(2):
        episodes, each = "rows", list(values)
    else:
        cuts = np.sort(rng.integers(0, len(values) + 1, rng.integers(4)))
        each = np.split(values, cuts)
        episodes = [len(episode) for episode in each]
    length = int(rng.integers(1, min(6, max(map(len, each)) + sum(pad)) + 1))
    options = {
        "stride": int(rng.integers(1, 4)),
        "pad": pad,
        "pad_value": [None, 7][rng.integers(2)],
    }
    values, mask, counts = windows_of(each, length, **options)
    return Pair(
        pair.view.windows(length, episodes=episodes, **options), values, False, counts, mask
    )


def patch(rng, pair, _):
    values = pair.values
    if pair.sparse or values.ndim < 2 or values.size > 2000:
        return pair
    sides = np.array(values.shape[-rng.integers(1, min(values.ndim, 3)) :])
    options = {"pad_value": 7} if rng.integers(2) else {}
    shape = tuple(rng.integers(1, sides + 1 + 2 * bool(options)).tolist())
    if listed := rng.integers(2):
        ends = (-3, sides + 3) if options else (0, sides - shape + 1)
        corners = rng.integers(*ends, (5, len(shape)))
        options["at"] = np.column_stack([rng.integers(len(values), size=5), corners])
    else:
        options["stride"] = rng.integers(1, 4, len(shape)).tolist()
    expected, mask, positions, counts = patches_of(values, shape, **options)
    found = pair.view.patches(shape, **options)
    same(found.positions.read(), positions)
    if pair.mask is not None:
        ones = [1] * (values.ndim - pair.mask.ndim)
        before = np.broadcast_to(pair.mask.reshape(*pair.mask.shape, *ones), values.shape)
        mask = mask & patches_of(before, shape, **options | {"pad_value": 0})[0]
    by_row = not listed or (np.diff(positions[:, 0]) >= 0).all()
    return Pair(found, expected, False, counts if by_row else None, mask)


def map_(rng, pair, _):
    if pair.sparse:
        return pair
    other = [pair.view[::-1], pair.values[::-1].copy()][rng.integers(2)]
    values = np.stack([pair.values, pair.values[::-1]], 1)
    return Pair(pair.view.map(lambda *both: np.stack(both, 1), other), values, False, pair.segments)


def join(rng, pair, _):
    other = pair.values.astype("f4")[::-1][: rng.integers(1, 9)] + (not pair.sparse)
    given = scipy.sparse.csr_matrix(other) if pair.sparse else other
    order = slice(None, None, int(rng.choice([1, -1])))
    segments = [pair.segments or (len(pair.values),), (len(other),)][order]
    join = "position" if pair.view.columns else None
    joined, values = (
        concat([pair.view, given][order], join=join),
        np.concatenate([pair.values, other][order]),
    )
    return Pair(joined, values, pair.sparse, (*segments[0], *segments[1]))


def join_to_itself(rng, pair, _):
    """Other rows of one view, or all its windows twice, are joined without a source each."""
    other = pair if pair.mask is not None or rng.integers(2) else None
    rows = rng.integers(0, len(pair.values), 3)
    other = other or Pair(pair.view[rows], pair.values[rows], pair.sparse, pair.view[rows].segments)
    joined, both = concat([pair.view, other.view]), (pair, other)
    segments = tuple(n for each in both for n in each.segments or (len(each.values),))
    mask = np.concatenate([pair.mask] * 2) if has_mask(joined) is not False else None
    return Pair(joined, np.concatenate([each.values for each in both]), pair.sparse, segments, mask)


def join_to_nothing(rng, pair, _):
    """A choice of no rows, which has a source of its own, adds none."""
    given = scipy.sparse.csr_matrix(pair.values + 1) if pair.sparse else pair.values + 1
    none = [view(given), pair.view][rng.integers(2)][np.zeros(len(pair.values), bool)]
    order = slice(None, None, int(rng.choice([1, -1])))
    joined = concat([none, pair.view][order], join="position" if pair.view.columns else None)
    mask = pair.mask if has_mask(joined) is not False else None
    # The piece of no rows may count as a segment of none.
    assert [*filter(None, joined.segments)] == [*filter(None, pair.segments or [len(pair.values)])]
    return Pair(joined, pair.values, pair.sparse, joined.segments, mask)


def cache(rng, pair, folder):
    if pair.mask is not None:
        return pair
    return replace(pair, view=pair.view.cache(folder, key=str(rng.random())))


def encode(rng, pair, _):
    if pair.sparse or pair.view.categories is not None:
        return pair
    names, codes = np.unique(pair.values, return_inverse=True)
    encoded = pair.view.encode()
    assert encoded.categories == names.tolist()
    same(encoded.read(), codes.reshape(pair.values.shape))
    return pair


def check(pair):
    found = pair.view
    assert (found.shape, len(found)) == (pair.values.shape, len(pair.values)), found
    assert (found.dtype.name, found.segments) == (pair.values.dtype.name, pair.segments), found
    whole = found.read()
    assert scipy.sparse.issparse(whole) == pair.sparse and whole.dtype == found.dtype
    same(whole, pair.values)
    same(to_numpy(found[-1]).reshape(pair.values.shape[1:]), pair.values[-1])
    if pair.mask is not None and has_mask(found):
        same(found.mask.read(), pair.mask)


def check_together(rng, pairs):
    """Iterate over views of one input, which share its reads."""
    count = min(len(pair.values) for pair in pairs)
    options = {
        "batch_size": int(rng.integers(1, 9)),
        "shuffle": [False, True, "chunks"][rng.integers(3)],
        "rows": [None, rng.integers(0, count, count)][rng.integers(2)],
        "num_workers": [None, 0, 2][rng.integers(3)],
        "buffer_bytes": [0, 600, 4000, 2**29][rng.integers(4)],
    }
    try:
        it = NDArrayIter([pair.view[:count] for pair in pairs], seed=0, **options)
    except ValueError as error:
        assert options["shuffle"] == "chunks" and "do not ascend" in str(error)
        return
    assert it.explain()
    seen = []
    for batch in it.repeat(2):
        seen += batch.index[batch.mask].tolist()
        for array, pair in zip(batch.data, pairs, strict=True):
            same(array, pair.values[batch.index])
            assert array.dtype == pair.view.dtype
            assert array.has_canonical_format if pair.sparse else array.flags.c_contiguous
            (array.data if pair.sparse else array)[...] = 0  # It would show in what shares it.
    rows = range(count) if options["rows"] is None else options["rows"].tolist()
    assert sorted(seen) == sorted([*rows, *rows])


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind != "jax"])
def test_any_chain_of_views_gives_what_numpy_does(kind, stored, tmp_path):
    rng, (ranks, make) = seeded("chains", kind), SOURCES[kind]
    operations = [index] * 5 + [window] * 3 + [patch, map_] * 2
    operations += [cast, join, join_to_itself, join_to_nothing, cache, encode]
    for _ in range(ROUNDS):
        shape = (rng.integers(1, 30), *rng.integers(1, 8, rng.choice(ranks) - 1))
        x = (rng.integers(0, 100, shape) * (rng.random(shape) < 0.7)).astype(
            rng.choice(["f4", "i2"])
        )
        movable = ranks == (1, 2, 3)
        axis = int(rng.integers(-x.ndim, x.ndim)) if movable and rng.integers(2) else 0
        base = view(
            make(np.ascontiguousarray(np.moveaxis(x, 0, axis)), stored, tmp_path), axis=axis
        )
        pairs = [Pair(base, x, kind in SPARSE, base.segments)]
        if hasattr(base, "mask"):
            pairs = [replace(pairs[0], mask=base.mask.read())]
        for _ in range(rng.integers(1, 6)):
            pairs.append(operations[rng.integers(len(operations))](rng, pairs[-1], tmp_path))
        check(pairs[-1])
        check_together(
            rng, [pairs[-1], pairs[rng.integers(len(pairs))], index(rng, pairs[-1], None)]
        )
        if kind in ("numpy", "files", "h5ad-files"):
            check(replace(pairs[-1], view=pickle.loads(pickle.dumps(pairs[-1].view))))


@pytest.mark.parametrize("storage", [None, {"chunks": (2, 4, 4), "compression": 1}])
@pytest.mark.parametrize(
    "make",
    [
        lambda v: v,
        lambda v: v[:, 1:].astype("f8"),
        lambda v: v.windows(2),
        lambda v: v.windows(2, episodes="rows", pad=(1, 0)),
        lambda v: v.patches((3, 3)),
        lambda v: v.windows(2).patches((3, 3)),
        lambda v: v.map(np.negative),
    ],
)
def test_a_view_of_no_rows_adds_none_to_a_join(make, storage, stored):
    x = np.arange(160, dtype="f4").reshape(10, 4, 4)
    first, second = (make(view(stored(v, **storage) if storage else v)) for v in (x, x + 1000))
    rows, none = second.read(), first[:0]
    assert none.read().shape == (0, *rows.shape[1:])
    for pieces, expected in [
        ([none, second], rows),
        ([second[1::2], none], rows[1::2]),
        ([second[:1], none, none, second[3:]], np.delete(rows, [1, 2], 0)),
        ([concat([none, none]), second], rows),
    ]:
        same((joined := concat(pieces)).read(), expected)
        batch = NDArrayIter(joined, None, len(expected), True).next()
        same(batch.data[0], expected[batch.index])


def test_an_index_is_taken_as_numpy_takes_it_or_refused():
    rng, x = seeded("indices"), np.arange(3 * 4 * 5 * 6).reshape(3, 4, 5, 6)
    whole, refused = view(x), 0
    for _ in range(400):
        key = [draw_index(rng, length, True) for length in x.shape]
        low, high = sorted(rng.integers(0, 5, 2))
        key = (*key[:low], ..., *key[high:]) if rng.integers(2) else tuple(key[:high])
        # Each axis by itself, which is what numpy does unless it pairs lists or moves an axis.
        spelled = [*key[:low], *[slice(None)] * (high - low), *key[low + 1 :]]
        apart = x
        for axis, entry in reversed([*enumerate(spelled if any(k is ... for k in key) else key)]):
            apart = apart[(*[slice(None)] * axis, entry)]
        try:
            found = np.asarray(whole[key])
        except IndexError as error:
            assert "one axis at a time" in str(error)
            refused += 1
            continue
        same(found, x[key])
        same(found, apart)
    assert 20 < refused < 200
