"""Remote files give what local ones do, and each byte is fetched once."""

import gc
import itertools
import pickle
import shutil
import threading
from collections import Counter

import h5py
import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, concat, open_array, open_hdf5, view
from ndbatch.sources.hdf5.handle import H5PY_LOCK
from ndbatch.storage.remote import Location
from ndbatch.storage.transport import Client
from tests.remote.files import DENSE, MAIN, WRITERS, stored_bytes, table
from tests.support import padded, python, same, through_json, traced_peak, write_vlen


def served(server, kind, x, name="data"):
    key = WRITERS[kind](path := server.folder / name, x)
    return open_array(server.url_of(path), key)


def check(batches, x):
    rows = []
    for batch in batches:
        same(batch.data[0], x[batch.index])
        rows += batch.index[batch.mask].tolist()
    return rows


@pytest.mark.parametrize("buffer_bytes", [0, 40_000, 2**29])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_url_gives_the_batches_of_its_file(kind, buffer_bytes, server):
    x = table(400)
    remote = served(server, kind, x)
    local = open_array(server.folder / "data", remote.key)
    assert (remote.shape, remote.dtype) == (x.shape, x.dtype)
    for shuffle in (False, True, "chunks"):
        here, there = (
            NDArrayIter(each, None, 100, shuffle, seed=1, buffer_bytes=buffer_bytes)
            for each in (local, remote)
        )
        assert check(there, x) == check(here, x)


@pytest.mark.parametrize("kind", DENSE)
def test_windows_by_chunks_come_in_the_order_of_the_local_file(kind, server):
    x = table(12_000).reshape(2000, 6, 24)
    remote = served(server, kind, x)
    for windows in (lambda v: v.windows(2), lambda v: v.windows(3, episodes="rows")):
        here, there = (
            NDArrayIter(windows(each), None, 500, "chunks", seed=1, buffer_bytes=500_000)
            for each in (open_array(server.folder / "data", remote.key), remote)
        )
        for ours, theirs in zip(here, there, strict=True):
            same(ours.data[0], theirs.data[0])


@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
@pytest.mark.parametrize("buffer_bytes", [400_000, 2**29])
@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.once
def test_each_byte_is_fetched_once_in_a_run(kind, buffer_bytes, shuffle, server):
    x = table(20_000) if kind != "zarr2" else table(2000, 240)
    it = NDArrayIter(served(server, kind, x), None, 500, shuffle, buffer_bytes=buffer_bytes)
    assert sorted(check(it, x)) == list(range(len(x)))
    # A chunk between two runs of sparse rows is in both. What h5py decodes is fetched in pages.
    limit = 1.3 if kind in ("h5ad", "szip") and shuffle == "chunks" else 1.2
    assert server.sent() <= limit * stored_bytes(server.folder / "data")
    assert sorted(check(it, x)) == list(range(len(x)))
    assert server.log == []


@pytest.mark.parametrize("kind", ["gzip", "contiguous", "npy", "sharded"])
def test_only_the_rows_that_are_needed_are_fetched(kind, server):
    x = table(40_000)
    remote, size = served(server, kind, x), stored_bytes(server.folder / "data")
    check(NDArrayIter(remote, None, 100, True, rows=slice(1000, 3000)), x)
    assert server.sent() < 0.1 * size
    same(remote[30_000], x[30_000])
    assert server.sent() < 0.03 * size


@pytest.mark.parametrize("kind", ["gzip", "h5ad", "npy", "npz", "sharded"])
@pytest.mark.once
def test_a_part_of_a_chunk_shuffle_fetches_its_share(kind, server):
    x = table(40_000)
    remote, size = served(server, kind, x), stored_bytes(server.folder / "data")
    check(NDArrayIter(remote, None, 100, "chunks", num_parts=4, seed=0, buffer_bytes=2**20), x)
    assert server.sent() < 0.4 * size


@pytest.fixture
def waits(monkeypatch):
    """Has an entry for each time that a thread has sent requests, and then waited for one."""
    found, sent, get, result = [], set(), Client.get, Location.result

    def noted(client, *arguments):
        sent.add(threading.get_ident())
        return get(client, *arguments)

    def counted(location, request):
        if (thread := threading.get_ident()) in sent:
            sent.remove(thread)
            found.append(thread)
        return result(location, request)

    monkeypatch.setattr(Client, "get", noted)
    monkeypatch.setattr(Location, "result", counted)
    return found


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_long_index_of_chunks_takes_few_waits(libver, server, waits):
    x = table(10_000, 256)
    with h5py.File(server.folder / "x.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=x, chunks=(1, 256), maxshape=(None, 256))
    it = NDArrayIter(open_array(f"{server.url}/x.h5", "x"), None, 10)
    assert len(waits) <= (8 if libver == "earliest" else 60)
    assert server.sent() < 0.15 * x.nbytes
    check([it.next()], x)


@pytest.mark.parametrize("kind", ["hdf5", "npz", "zarr"])
def test_many_arrays_of_one_file_take_few_waits(kind, server, waits):
    arrays, path = {f"demo{n}/x": table(300, seed=n) for n in range(64)}, server.folder / "data"
    if kind == "npz":
        with open(path, "wb") as file:
            np.savez_compressed(file, **arrays)
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        pytest.importorskip("zarr").open_group(str(path), mode="w")["demo0/x"] = table(300)
        for number in range(1, 64):
            shutil.copytree(path / "demo0", path / f"demo{number}")
    server.delay = 0.005  # Or the first threads might do all the work.
    if kind != "zarr":  # Each of its folders has to be listed.
        with pytest.raises(ValueError, match="holds 64 arrays"):
            open_array(server.url_of(path))
    assert open_array(server.url_of(path), "*/x").shape == (64 * 300, 24)
    assert max(Counter(waits).values()) < 30


def test_scattered_rows_and_a_crop_of_wide_ones_fetch_little_else(server):
    remote = served(server, "npy", x := table(60, 2**16))
    check(NDArrayIter(remote[::10], None, 4, True), x[::10])
    assert server.sent() < 0.12 * x.nbytes
    check(NDArrayIter(remote[:, : 2**13], None, 4, True), x[:, : 2**13])
    assert server.sent() < 0.15 * x.nbytes


def test_a_query_that_may_choose_the_file_needs_a_key_for_its_cache(server, tmp_path):
    np.save(server.folder / "x.npy", [1])
    server.tags = ["Last-Modified"]
    open_array(f"{server.url}/x.npy").cache(tmp_path / "cache")
    with pytest.raises(ValueError, match="Pass key="):
        open_array(f"{server.url}/x.npy?id=1").cache(tmp_path / "cache")


@pytest.mark.parametrize("kind", DENSE)
def test_views_of_a_remote_array_are_numpys(kind, server):
    x = table(200).reshape(200, 4, 6)
    remote = served(server, kind, x)
    same(remote[[5, 190, 5], 1:3, ::2].read(), x[[5, 190, 5], 1:3, ::2])
    same(remote.windows(3, stride=50).read(), [x[n : n + 3] for n in range(0, 198, 50)])
    same(concat([remote[:3], x[:2], remote[-1:]]).read(), x[[0, 1, 2, 0, 1, -1]])
    for axis in (1, -1):
        moved = open_array(f"{server.url}/data", remote.key, axis=axis)
        same(moved.read(), np.moveaxis(x, axis, 0))
    whole = open_array([f"{server.url}/data"] * 2, remote.key, axis=None)
    same(whole[:, 70:130, 2].read(), [x[70:130, 2]] * 2)


@pytest.mark.parametrize("storage", [{}, {"chunks": (16,), "compression": "gzip"}])
def test_ragged_rows_and_text(storage, server):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 99, rng.integers(0, 200)).tolist() for _ in range(300)]
    words = [f"word {n} " * (n % 40) for n in range(300)]
    with h5py.File(server.folder / "r.h5", "w") as file:
        write_vlen(file, "tokens", rows, **storage)
        file.create_dataset("words", data=words, dtype=h5py.string_dtype(), **storage)
    inputs = {key: open_array(f"{server.url}/r.h5", key) for key in ("tokens", "words")}
    for batch in NDArrayIter(inputs, None, 64, True, buffer_bytes=20_000).repeat(2):
        own = [rows[row] for row in batch.index]
        same(batch["tokens"], padded(own, batch["tokens"].shape[1]))
        assert batch["words"].tolist() == [words[row] for row in batch.index]


@pytest.mark.parametrize("kind", MAIN)
def test_parts_resume_over_the_downloaded_file(kind, server):
    x = table(300)
    remote, seen = served(server, kind, x), []
    for part in range(2):
        options = {"seed": 3, "num_parts": 2, "part_index": part, "buffer_bytes": 8000}
        it = NDArrayIter(remote, None, 32, True, **options)
        seen += check(itertools.islice(it, 2), x)
        state = through_json(it.state_dict())
        rests = []
        for source in (remote, open_array(server.folder / "data", remote.key)):
            (resumed := NDArrayIter(source, None, 32, True, **options)).load_state_dict(state)
            rests.append(check(resumed, x))
        assert rests[0] == rests[1]
        seen += rests[0]
    assert sorted(seen) == list(range(300))


@pytest.mark.parametrize("kind", MAIN)
def test_a_cache_is_read_without_the_server(kind, server, tmp_path_factory):
    x, folder = table(300), tmp_path_factory.mktemp("cache")
    key = {"key": "v1"} if kind in ("zarr2", "sharded") else {}
    (first := served(server, kind, x)).cache(folder, **key)
    copy = open_array(f"{server.url}/data", first.key).cache(folder, **key)
    server.sent()
    check(NDArrayIter(copy, None, 50, True), x)
    assert server.log == [] and len([each for each in folder.iterdir() if each.is_dir()]) == 1


def test_a_cache_follows_the_object_and_not_the_query(server, tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("cache"), server.folder / "x.npy"
    np.save(path, table(5000))
    open_array(f"{server.url}/x.npy?signature=1").cache(folder)
    server.sent()
    same(open_array(f"{server.url}/x.npy?signature=2*").cache(folder).read(), table(5000))
    assert server.sent() < 20_000
    np.save(path, other := table(5000, seed=1))
    same(open_array(f"{server.url}/x.npy").cache(folder).read(), other)


def test_a_remote_zarr_store_is_cached_only_under_a_key(server, tmp_path):
    with pytest.raises(ValueError, match="Pass key="):
        served(server, "zarr2", table(100)).cache(tmp_path / "cache")


def test_a_pickled_view_or_iterator_reads_in_a_new_interpreter(server):
    x = table(200)
    views = [served(server, kind, x, kind) for kind in MAIN if kind != "sharded"]
    it = NDArrayIter({str(n): each for n, each in enumerate(views)}, None, 50, True, dense=True)
    it.next()
    (server.folder / "pickle").write_bytes(pickle.dumps((x, views, it)))
    code = """
        import pickle, sys
        x, views, it = pickle.load(open(sys.argv[1], "rb"))
        print([abs(each.read() - x).max() == 0 for each in views].count(True), end=" ")
        print(sum((each == x[batch.index]).all() for batch in it for each in batch.data))
    """
    assert python(code, server.folder / "pickle").split() == ["7", "21"]


@pytest.mark.parametrize("kind", MAIN)
def test_workers_read_a_view_that_their_parent_has_used(kind, server, workers):
    x = table(200)
    remote = served(server, kind, x)
    same(remote[:2].read(), x[:2])
    dataset = ArrayDataset(remote, np.arange(200)).transform(lambda row, n: (row * 2, n))
    for rows, numbers in DataLoader(dataset, 50, shuffle=True, **workers):
        same(rows, 2 * x[numbers])
    same(remote[-2:].read(), x[-2:])


@pytest.mark.parametrize("kind", ["unfiltered", "npy", "zarr2"])
@pytest.mark.once
def test_what_is_in_flight_stays_in_the_memory_bound_without_the_collector(kind, server):
    x, buffer_bytes = table(2500, 8000), 2**20
    remote = served(server, kind, x)
    gc.disable()
    try:
        with traced_peak() as peak:
            rows = sum(
                len(batch.index)
                for batch in NDArrayIter(remote, None, 10, True, buffer_bytes=buffer_bytes)
            )
    finally:
        gc.enable()
    assert rows == len(x) and peak[0] < 1.25 * buffer_bytes + 32e6 < x.nbytes / 2


@pytest.mark.parametrize("kind", ["gzip", "h5ad", "npy", "sharded"])
def test_one_thread_has_many_requests_in_flight(kind, server):
    x = table(50_000)
    it = NDArrayIter(served(server, kind, x), None, 500, True, num_workers=0)
    meeting, turns = threading.Barrier(3), iter(range(3))

    def fault(request):
        if request.size > 2**14 and next(turns, None) is not None:
            meeting.wait(10)

    server.fault = fault
    check(it, x)
    assert not meeting.broken and next(turns, None) is None


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "szip", "user-block", "h5ad"])
def test_nothing_is_fetched_under_h5pys_lock(kind, server, monkeypatch):
    x, result, held = table(3000), Location.result, []

    def watched(location, request):
        held.append(H5PY_LOCK._is_owned())
        return result(location, request)

    monkeypatch.setattr(Location, "result", watched)
    remote = served(server, kind, x)
    check(NDArrayIter(remote, None, 500, True, buffer_bytes=50_000), x)
    same(remote[5:9].read(), x[5:9])
    assert held and not any(held)


@pytest.mark.parametrize("kind", ["gzip", "npy", "npz", "zarr2"])
def test_many_files_are_opened_at_once(kind, server):
    keys = [WRITERS[kind](server.folder / f"part{n}", table(10, seed=n)) for n in range(12)]
    meeting, met = threading.Barrier(12), set()

    def fault(request):  # Each file's first request waits for those of the others.
        if (name := request.path.partition("/")[0]) and name not in met:
            met.add(name)
            meeting.wait(20)

    server.fault = fault
    joined = open_array(f"{server.url}/part*", keys[0])
    assert not meeting.broken
    same(joined.read(), np.concatenate([table(10, seed=n) for n in range(12)]))


def test_a_glob_follows_the_servers_listing(server):
    for number, name in enumerate(["a/2 #.npy", "a/10 é.npy", "b/c/1%41.npy", "b/.hidden.npy"]):
        (server.folder / name).parent.mkdir(exist_ok=True, parents=True)
        np.save(server.folder / name, [number])
    for pattern, expected in {
        "a/*.npy": [0, 1],
        "*/*.npy": [0, 1],
        "**/*.npy": [0, 1, 2],
        "b/**": [2],
    }.items():
        same(open_array(f"{server.url}/{pattern}").read(), expected)
        same(open_array(server.folder / pattern).read(), expected)
    for number, name in enumerate(["x y", "xé", "x1", "x-", "x30"]):
        np.save(server.folder / name, [number])
    same(open_array(f"{server.url}/x*").read(), open_array(server.folder / "x*").read())
    server.lists = False
    with pytest.raises(FileNotFoundError, match=r"no file in 'http.*a/\*.npy'"):
        open_array(f"{server.url}/a/*.npy")


def test_local_and_remote_files_of_any_format_join(server):
    x = table(30)
    for kind in ("gzip", "npz"):
        WRITERS[kind](server.folder / kind, x)
    joined = open_hdf5(
        [f"{server.url}/gzip", server.folder / "npz", f"file://{server.folder}/gzip"], "x"
    )
    check(NDArrayIter(joined, None, 7, True), np.tile(x, (3, 1)))


def test_any_file_system_of_fsspecs_is_read(tmp_path):
    fsspec, x = pytest.importorskip("fsspec"), table(300)
    files, top = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for kind in ("gzip", "npz", "zarr2"):
        key = WRITERS[kind](tmp_path / kind, x)
        files.put(str(tmp_path / kind), f"{top}/{kind}", recursive=True)
        check(NDArrayIter(open_array(f"memory:/{top}/{kind}*", key), None, 64, True), x)
    files.rm(top, recursive=True)


@pytest.mark.parametrize("wrap", [lambda each: each, view])
@pytest.mark.parametrize("kind", ["gzip", "contiguous", "h5ad"])
def test_a_dataset_that_the_user_opened_through_fsspec_is_fetched_once(kind, wrap, server):
    fsspec, x = pytest.importorskip("fsspec"), table(20_000)
    key, server.password = WRITERS[kind](server.folder / "data", x), "sesame"
    opened = fsspec.open(f"{server.url}/data", headers={"X-Key": "sesame"}, block_size=2**14)
    with opened as stream, h5py.File(stream) as file:
        dataset = file[key]
        server.sent()
        check(NDArrayIter(wrap(dataset), None, 500, True, buffer_bytes=400_000).repeat(2), x)
    assert server.sent() <= 1.2 * stored_bytes(server.folder / "data")


@pytest.mark.parametrize("kind", ["zarr2", "sharded"])
def test_a_zarr_array_that_the_user_opened_at_a_url_is_fetched_once(kind, server):
    x = table(2000, 240)
    WRITERS[kind](server.folder / "data", x)
    array = pytest.importorskip("zarr").open(f"{server.url}/data", mode="r")
    check(NDArrayIter(array, None, 100, True, buffer_bytes=400_000).repeat(2), x)
    assert server.sent() <= 1.2 * stored_bytes(server.folder / "data")


@pytest.mark.parametrize("kind", ["zarr2", "sharded"])
def test_a_chunk_that_is_not_found_was_never_written(kind, server):
    x = table(1024)
    x[64:128] = x[512:768] = 0
    WRITERS[kind](server.folder / "data", x)
    for name in ("1.0", "8.0", "9.0", "10.0", "11.0"):  # zarr 2 writes them all the same.
        (server.folder / "data" / name).unlink(missing_ok=True)
    check(NDArrayIter(open_array(f"{server.url}/data"), None, 100, True), x)


@pytest.mark.parametrize("lists", [True, False])
def test_the_arrays_of_a_store_are_found_by_listing_or_by_its_metadata(lists, server):
    zarr, server.lists = pytest.importorskip("zarr"), lists
    group = zarr.open_group(str(path := server.folder / "s.zarr"), mode="w")
    for number in (10, 2):
        group[f"runs/{number}/x"] = np.full(3, number)
    if not lists:
        with pytest.raises(ValueError, match=r"does not list its folders.*Name an array"):
            open_array(server.url_of(path), "runs/*/x")
        same(open_array(server.url_of(path), "runs/2/x").read(), [2] * 3)
        zarr.consolidate_metadata(str(path))
    same(open_array(server.url_of(path), "runs/*/x").read(), [2] * 3 + [10] * 3)
    with pytest.raises(ValueError, match=r"\['runs/2/x', 'runs/10/x'\]"):
        open_array(server.url_of(path))


def test_what_an_hdf5_file_keeps_in_others_is_refused(server, monkeypatch):
    monkeypatch.chdir(server.folder)  # libhdf5 would find these very files here.
    WRITERS["contiguous"]("other.h5", np.arange(4.0))
    with h5py.File("x.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), float)
        layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", data=np.arange(4.0), external="values.bin")
        file["link"] = h5py.ExternalLink("other.h5", "x")
        file["soft"] = h5py.SoftLink("/link")
    for key in ("virtual", "external", "link", "soft"):
        with pytest.raises((KeyError, ValueError), match=r"not followed from a URL|has no 'soft'"):
            NDArrayIter(open_array(f"{server.url}/x.h5", key))
