"""What views cost in decodes and memory, what `explain()` says, and their "chunks" orders."""

import hashlib
import pickle
import re
import warnings

import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter, concat, open_hdf5, view
from tests.support import Lazy, RowByRow, decodes, descriptors, same, traced_peak, write_csr

X = np.random.default_rng(0).integers(0, 9, (25_600, 32)).astype(np.float32)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("rows", "length", "stride"), [(256, 16, 1), (256, 17, 16), (16, 16, 1), (1, 25, 1)]
)
@pytest.mark.parametrize(
    ("shuffle", "share", "most"),
    [(False, 4, 1.15), (True, 1, 1), (True, 8, 1), ("chunks", 4, 1.999)],
)
@pytest.mark.once
def test_windows_decode_each_chunk_about_once(
    stored, rows, length, stride, shuffle, share, most, workers
):
    x = X[: 4000 if rows == 1 else None]
    windows = view(stored(x, chunks=(rows, 32), compression=1)).windows(length, stride=stride)
    options = {"buffer_bytes": x.nbytes // share, "num_workers": workers, "seed": 0}
    it = NDArrayIter(windows[:, :-1], windows[:, -1], 32, shuffle, "keep", **options)
    for batch in it:
        same(batch.label[0], x[batch.index * stride + length - 1])
    assert 0.99 <= decodes(it) / (len(x) / rows) <= most
    assert f"view.windows({length}" in it.explain() and "[:, -1]" in it.explain()


@pytest.mark.parametrize(
    ("shape", "chunk", "make"),
    [
        ((40_000, 64), 100, lambda x: x.windows(100)),
        ((40_000, 64), 100, lambda x: x.windows(64)),
        ((40_000, 64), 100, lambda x: x[::4].windows(100)),
        ((40_000, 64), 100, lambda x: concat([x[:20_000].windows(16), x[20_000:].windows(16)])),
        ((4_000_000,), 4096, lambda x: x.windows(257, stride=256)),
    ],
)
def test_windows_by_chunks_stay_under_two_decodes(stored, shape, chunk, make):
    table = view(stored(np.zeros(shape, np.float32), chunks=(chunk, *shape[1:]), compression=1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* decodes each chunk")
        it = NDArrayIter(
            make(table), None, 32, "chunks", "keep", buffer_bytes=2**21, num_workers=2, seed=0
        )
    assert sum(1 for _ in it) and decodes(it) < 2 * shape[0] / chunk


def test_a_narrow_view_gathers_only_its_own_part_of_a_shared_read(stored):
    windows = view(stored(np.ones((3000, 862), np.float32), compression=1)).windows(744)
    with traced_peak() as peak:
        x, y = NDArrayIter(windows[:, :24], windows[:, 24:, 0], 64, buffer_bytes=2**24).next()
    assert (x.shape, y.shape) == ((64, 24, 862), (64, 720)) and peak[0] < 1.25 * 2**24 + 32e6


def test_an_exact_shuffle_of_windows_without_scratch_states_its_cost(stored):
    windows = view(stored(X, chunks=(256, 32), compression=1)).windows(16)[::4]
    with pytest.warns(UserWarning, match=r"decodes each chunk.*scratch="):
        it = NDArrayIter(windows, None, 32, True, buffer_bytes=X.nbytes // 8, scratch=False)
    list(it)
    stated = int(re.search(r"about (\d+) times", it.explain())[1])
    assert stated / 2 < decodes(it) / 100 <= stated


def test_the_warning_about_text_says_that_scratch_cannot_hold_it(stored):
    text = stored(X[:, 0].astype("S3"), chunks=True, compression=1)
    with pytest.warns(UserWarning, match="decodes each chunk.*holds no text"):
        NDArrayIter(text, None, 8, True, buffer_bytes=20_000)


@pytest.mark.parametrize(
    ("key", "chunks"),
    [
        (np.s_[:, 9:15], 100),
        (np.s_[:, [31, 0]], 200),
        (np.s_[300:1000, ::16], 3 * 2),
        (np.s_[[9000, 5, 9001], 8], 2),
        (np.s_[:, :0], 0),
    ],
)
def test_a_chunk_that_holds_nothing_selected_is_not_decoded(stored, unbatched, key, chunks):
    same(view(stored(X, chunks=(256, 8), compression=1))[key].read(), X[key])
    assert unbatched.chunks_decoded == chunks


def test_two_steps_of_a_window_read_two_steps(stored):
    windows = view(stored(X[:1600], chunks=(1, 32), compression=1)).windows(16, stride=16)
    list(it := NDArrayIter(windows[:, :2], windows[:, ::15], 10, True))
    assert decodes(it) == 300


@pytest.mark.parametrize("key", [np.s_[:, 4:8], np.s_[::8], np.s_[np.arange(25_600) % 9 == 0]])
def test_a_selection_that_fits_is_kept_though_the_file_does_not(stored, key):
    chosen = view(stored(X, chunks=(256, 32), compression=1))[key]
    it = NDArrayIter(chosen, None, 512, True, buffer_bytes=X.nbytes // 6, scratch=False)
    for batch in it.repeat(2):
        same(batch.data[0], X[key][batch.index])
    assert decodes(it) == 100


def test_making_views_reads_nothing(stored, unbatched):
    table = view(stored(X, chunks=(256, 32), compression=1))
    windows = concat([table[:9], table]).astype("f8").fillna(0).windows(4, episodes=[25_609])
    assert (
        repr(windows.mask)
        and windows[:, 1:, 3].shape == (25_606, 3)
        and not unbatched.chunks_decoded
    )


def test_views_of_a_users_object_ask_it_for_each_row_once():
    for kind in (Lazy, RowByRow):
        windows = view(source := kind(X[:200])).windows(8)
        it = NDArrayIter(windows[:, :-1], windows[:, -1], 16, True, "keep")
        asked, kind_get = [], kind.__getitem__
        source.__class__ = type(
            "Counting",
            (kind,),
            {"__getitem__": lambda s, k, a=asked, g=kind_get: a.extend(np.ravel(k)) or g(s, k)},
        )
        list(it)
        assert sorted(asked) == list(range(200))


@pytest.mark.parametrize("shuffle", [False, True])
def test_windows_of_narrow_rows_stay_within_the_memory_bound(stored, shuffle):
    tokens = stored(np.zeros(24_000_000, np.uint16), chunks=(2**18,), compression=1)
    windows = view(tokens).windows(65, stride=64 if shuffle else 32)
    with traced_peak() as peak:
        it = NDArrayIter(windows[:, :-1], windows[:, 1:], 512, shuffle, buffer_bytes=40 * 10**6)
        assert sum(len(x) for x, _ in it) >= len(windows)
    assert peak[0] < 1.25 * 40e6 + 32e6


def test_windows_of_trajectories_that_were_cast_and_joined_read_only_their_steps(stored):
    values = np.random.default_rng(0).integers(0, 4, (2, 100_000, 64), np.uint8)
    pieces = [view(stored(v, chunks=(1, 4000, 64), compression="lzf")) for v in (values, values)]
    windows = concat([piece.astype("f4") for piece in pieces]).windows(4, episodes="rows")
    with traced_peak() as peak:
        it = NDArrayIter(windows, None, 8, buffer_bytes=2**22, num_workers=0)
        same(it.next().data[0][5], values[0, 5:9])
    assert peak[0] < 16e6 and decodes(it) == 1


def test_windows_of_each_episode_of_one_dataset_share_its_decodes(stored):
    steps = view(stored(X, chunks=(256, 32), compression=1))
    windows = concat([steps[low : low + 100].windows(4) for low in range(0, len(X), 100)])
    for batch in (it := NDArrayIter(windows, None, 500, True)):
        same(batch.data[0][:, 0], X[batch.index // 97 * 100 + batch.index % 97])
    assert decodes(it) == 100


def test_explain_says_that_crops_of_one_dataset_do_not_share_their_decodes(stored):
    table = view(stored(X, chunks=(256, 32), compression=1))
    list(it := NDArrayIter(concat([table[:, n : n + 8] for n in (0, 8, 16, 24)]), None, 500))
    assert decodes(it) == 400 and "up to 4 pieces that share a chunk" in it.explain()


def test_a_join_that_grows_in_a_loop_stays_shallow():
    joined = view(np.zeros((1, 2)))
    for number in range(1, 300):
        joined = concat([joined, np.full((1, 2), number)])
    same(pickle.loads(pickle.dumps(joined))[:, 0].read(), np.arange(300))
    assert joined.segments == (1,) * 300 and joined.dtype == float


def test_a_join_of_globs_holds_no_more_files_open_than_one_glob(stored):
    paths = [stored(X[:4], compression=1).file.filename for _ in range(5)]
    joined, before = concat([open_hdf5(paths * 4, "x") for _ in range(5)]), descriptors()
    with NDArrayIter(joined, None, 400) as it:
        same(it.next().data[0], np.tile(X[:4], (100, 1)))
        assert len(descriptors() - before) <= 16


def order(*inputs, **options):
    return NDArrayIter(*inputs, 16, "chunks", seed=3, buffer_bytes=300_000, **options).idx


def test_a_view_that_changes_no_row_keeps_the_order_of_its_input(stored):
    table = stored(X, chunks=(64, 32), compression=1)
    plain = order(table, None)
    same(order(view(table).astype("f8"), None), plain)
    windows = view(table).windows(16, pad=(0, 15))
    same(order(windows, None), plain)
    same(order(view(table)[5000:], None) + 5000, order(table, None, rows=slice(5000, None)))
    narrow = stored(X[:, :8], chunks=(64, 8), compression=1)
    same(order(view(table)[:, :8], view(table)[:, 8:16]), order(narrow, X[:, :8]))


def test_a_window_belongs_to_the_chunk_of_its_first_real_row(stored):
    windows = view(stored(X, chunks=(64, 32), compression=1)).windows(16, stride=3, pad=(5, 0))
    it = NDArrayIter(windows, None, 1, "chunks", seed=0, buffer_bytes=X.nbytes // 4, num_parts=1)
    chunks = (it.idx * 3 - 5).clip(0) // 64
    first, last = (np.unique(c, return_index=True)[1] for c in (chunks, chunks[::-1]))
    decks = int(re.search(r"in (\d+) decks", it.explain())[1])
    assert decks > 8 and (len(chunks) - last - first).max() < 1.1 * len(chunks) / decks


def matrix(stored):
    storage = {"chunks": (500,), "compression": 1}
    return stored(
        lambda f: write_csr(f, "x", scipy.sparse.csr_matrix(X[:9000] * (X[:9000] > 4)), **storage)
    )


ORDERS = {
    "crop": (lambda t, _: (t[::2, 3:20], t[::2, 0]), "2ed94c4b2ef4"),
    "windows": (
        lambda t, _: (w := t.windows(9, stride=2, episodes=[600, 25_000], pad=(2, 1)), w.mask),
        "69e6944ed164",
    ),
    "long windows": (lambda t, _: (t.windows(100)[:, -1], None), "04d6129dc37a"),
    "concat": (
        lambda t, _: (concat([t[1000:9000], X[:3000], t[:, ::-1].astype("f8")]), None),
        "ce1a8d4c6687",
    ),
    "fields": (
        lambda _, s: (
            view(s(X.view([(f"f{n}", "f4") for n in range(32)])[:, 0], chunks=(50,)))[
                ["f1", "f9", "f4"]
            ],
            None,
        ),
        "956d5716ad45",
    ),
    "genes": (lambda _, s: (view(matrix(s))[:, :20], None), "4c3122d71da9"),
    "steps": (
        lambda _, s: (
            view(s(X.reshape(32, 800, 32), chunks=(1, 30, 32))).windows(5, episodes="rows"),
            None,
        ),
        "d086cbd45000",
    ),
    "trajectories": (
        lambda _, s: (
            view(s(X.reshape(800, 32, 32), chunks=(3, 8, 32))).windows(5, episodes="rows"),
            None,
        ),
        "301717e3d2ad",
    ),
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_of_chunks_beneath_a_view_is_as_pinned(stored, name):
    make, pinned = ORDERS[name]
    inputs = make(view(stored(X, chunks=(64, 32), compression=1)), stored)
    found = order(*inputs)
    assert sorted(found) == list(range(len(inputs[0])))
    assert found.tolist() != NDArrayIter(*inputs, 16, True, seed=3).idx.tolist()
    assert hashlib.sha256(found.astype("<i8").tobytes()).hexdigest()[:12] == pinned
