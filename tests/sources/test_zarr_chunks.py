"""zarr arrays in a folder, whose chunk files we decode ourselves. The oracle is zarr."""

import numpy as np
import pytest

from ndbatch import NDArrayIter, view
from tests.support import decodes, same, traced_peak

zarr = pytest.importorskip("zarr", "3")
codecs, numcodecs = zarr.codecs, pytest.importorskip("numcodecs")
X = np.random.default_rng(0).random((103, 7, 5), np.float32)
OURS = "zarr's chunk files"


def written(path, values=X, **options):
    options.setdefault("chunks", (10, 3, 2)[: values.ndim])
    zarr.create_array(path, name="in/group", data=values, **options)
    return zarr.open_array(path, path="in/group", mode="r+")


def check(array, key=..., **options):
    it = NDArrayIter(view(array)[key], None, 8, True, buffer_bytes=4000, **options)
    expected = array[...][key]
    for batch in it:
        np.testing.assert_array_equal(batch.data[0], expected[batch.index])
    return it.explain()


@pytest.fixture(autouse=True)
def rereading_is_meant(recwarn):
    """The buffer is tiny, so that each chunk is read in many ways."""


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": codecs.GzipCodec()},
        {"compressors": codecs.ZstdCodec(checksum=True), "chunks": (200, 7, 5)},
        {"compressors": codecs.BloscCodec(shuffle="bitshuffle"), "chunks": (1, 7, 5)},
        {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
        {"shards": (20, 6, 4)},
        {"shards": {"shape": (110, 9, 6), "index_location": "start"}, "compressors": None},
        {"zarr_format": 2},
        {"zarr_format": 2, "compressors": numcodecs.Blosc(), "values": X.astype(">f4")},
        {"values": X[:, 0, 0] > 0.5, "fill_value": True},
    ],
)
def test_plain_arrays_are_read_without_zarr(tmp_path, monkeypatch, options, workers):
    array = written(tmp_path, config={"write_empty_chunks": True}, **options)
    it, expected = (
        NDArrayIter(array, None, 8, True, buffer_bytes=4000, num_workers=workers),
        array[:],
    )
    for name in ("__getitem__", "get_orthogonal_selection"):
        monkeypatch.setattr(zarr.Array, name, None)
    for batch in it:
        np.testing.assert_array_equal(batch.data[0], expected[batch.index])
    assert OURS in it.explain()


@pytest.mark.parametrize("key", [np.s_[5:90:3, 2:6], np.s_[:, [0, 6], 1:], np.s_[::-1, 4, 3]])
def test_crops_are_what_zarr_gives(tmp_path, key):
    assert OURS in check(written(tmp_path), key)


@pytest.mark.parametrize(
    "options",
    [
        {"shards": (20, 6, 4), "filters": [codecs.TransposeCodec(order=(2, 1, 0))]},
        {"filters": [codecs.TransposeCodec(order=(2, 1, 0))]},
        {"serializer": codecs.BytesCodec(endian="big")},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "filters": [numcodecs.Shuffle(4)]},
    ],
)
def test_other_layouts_are_left_to_zarr(tmp_path, options):
    assert OURS not in check(written(tmp_path, **options))


@pytest.mark.parametrize("shards", [None, (20, 6, 4), (30, 9, 6)])
def test_a_chunk_that_was_never_written_reads_as_the_fill_value(tmp_path, shards):
    values = X.copy()
    values[20:40] = 9
    array = written(tmp_path, values, fill_value=9, shards=shards)
    assert shards or not (tmp_path / "in/group/c/2").exists()
    assert OURS in check(array)


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-4], lambda data: data * 2, lambda _: b""])
def test_a_damaged_chunk_is_an_error_that_names_the_input(tmp_path, compressors, spoil):
    array, chunk = written(tmp_path, compressors=compressors), tmp_path / "in/group/c/5/1/1"
    chunk.write_bytes(spoil(chunk.read_bytes()))
    it = NDArrayIter(array, None, 10)
    same(np.concatenate([it.next().data[0] for _ in range(5)]), X[:50])
    with pytest.raises(OSError, match="Cannot read data 'data'"):
        it.next()


def test_an_edit_between_epochs_is_seen_and_a_shrunk_array_is_an_error(tmp_path):
    it = NDArrayIter(array := written(tmp_path), None, 103)
    same(next(iter(it)).data[0], X)
    array[...] = -X
    same(next(iter(it)).data[0], -X)
    array.resize((101, 7, 5))
    with pytest.raises((IndexError, ValueError)):
        next(iter(it))


def test_chunks_of_different_sizes_are_left_to_zarr(tmp_path):
    pytest.importorskip("zarr", "3.2")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        assert OURS not in check(written(tmp_path, chunks=[[3, 60, 40], [7], [5]]))


@pytest.mark.parametrize("spoil", [lambda data: data[:-4], lambda data: data[9:], lambda _: b""])
def test_a_damaged_shard_is_an_error_at_its_own_batch(tmp_path, spoil):
    array, shard = written(tmp_path, shards=(20, 6, 4)), tmp_path / "in/group/c/3/1/1"
    shard.write_bytes(spoil(shard.read_bytes()))
    it = NDArrayIter(array, None, 10)
    same(np.concatenate([it.next().data[0] for _ in range(6)]), X[:60])
    with pytest.raises(OSError, match="Cannot read data 'data'"):
        it.next()


@pytest.mark.parametrize("shards", [None, (20, 6, 4)])
def test_rows_on_a_later_axis_are_decoded_once_too(tmp_path, shards):
    it = NDArrayIter(written(tmp_path, shards=shards), None, 2, True, layout="CNT")
    for batch in it:
        same(batch.data[0], X[:, batch.index])
    assert OURS in it.explain() and decodes(it) == 11 * 3 * 3


@pytest.mark.parametrize("shards", [None, (1, 40_000, 64)])
def test_a_short_crop_of_long_rows_costs_only_its_own_chunks(tmp_path, shards):
    array = written(tmp_path, np.ones((3, 200_000, 64), "u1"), chunks=(1, 4000, 64), shards=shards)
    with traced_peak() as peak:
        it = NDArrayIter(view(array)[:, :100], None, 3)
        assert it.next().data[0].all()
    assert peak[0] < 20e6 and decodes(it) == 3
