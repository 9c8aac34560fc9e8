"""Whatever a server does, a batch is right or an `OSError`, and no secret gets out."""

import asyncio
import gc
import itertools
import json
import os
import re
import shutil
import signal
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from ndbatch import NDArrayIter, cli, open_array
from ndbatch.storage import transport
from tests.remote.files import MAIN, WRITERS, table
from tests.remote.server import Server
from tests.remote.test_reading import check, served
from tests.support import Lazy, our_threads, python, same

pytestmark = pytest.mark.usefixtures("impatient")
FAULTS = [503, 500, 429, "cut", "drop", "shifted", "whole"]


@pytest.mark.parametrize("kind", MAIN)
def test_faults_that_pass_change_no_batch(kind, server):
    x, tries, faults = table(3000), Counter(), itertools.cycle(FAULTS)

    def fault(request):
        tries[request] += 1
        return next(faults) if tries[request] % 4 and request.size > 1 else None

    server.fault = fault
    it = NDArrayIter(served(server, kind, x), None, 500, True, buffer_bytes=100_000)
    assert sorted(check(it, x)) == list(range(3000))


@pytest.mark.parametrize("kind", ["gzip", "zarr2"])
def test_a_stalled_answer_is_asked_for_again(kind, server):
    x, once = table(600), iter(["stall"])
    it = NDArrayIter(served(server, kind, x), None, 100, True)
    server.fault = lambda request: next(once, None)
    assert len(check(it, x)) == 600 and next(once, None) is None


@pytest.mark.parametrize("fault", [503, 429, "cut", "drop", 403])
@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.once
def test_a_fault_that_lasts_is_an_error_and_the_epoch_then_goes_on(kind, fault, server):
    x = table(3000)
    it = NDArrayIter(served(server, kind, x), None, 500, True, buffer_bytes=100_000)
    server.sent()
    server.fault = lambda request: fault
    with pytest.raises(OSError, match=f"Cannot read '{server.url}/data.*Check"):
        it.next()
    tries = max(Counter(server.log).values())
    assert 8 <= tries <= 60 if fault != 403 else tries <= 8
    server.fault = lambda request: None
    assert sorted(check(it, x)) == list(range(3000))


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "npy", "npz", "sharded"])
def test_a_server_that_ignores_ranges_says_to_download(kind, server):
    key = WRITERS[kind](server.folder / "data", table(3000))
    server.fault = lambda request: "whole"
    with pytest.raises(OSError, match=r"ignores ranges\. Download it first"):
        open_array(f"{server.url}/data", key).read()


def test_whole_chunk_files_need_no_ranges(server):
    server.fault = lambda request: "whole"
    same(served(server, "zarr2", table()).read(), table())


def test_a_server_that_gives_no_version_is_refused(server):
    server.tags = []
    with pytest.raises(OSError, match=r"neither an ETag nor a time.*Download"):
        served(server, "npy", table())


@pytest.mark.parametrize("change", ["replace", "shorten", "remove"])
@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.once
def test_an_object_that_changes_in_mid_run_never_gives_its_new_values(kind, change, server):
    x, path = table(20_000 if kind != "npz-compressed" else 200_000), server.folder / "data"
    x = x[:3000] if kind == "zarr2" else x
    it = NDArrayIter(served(server, kind, x), None, 200, buffer_bytes=0, scratch=False)
    check([it.next()], x)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if change != "remove":
        WRITERS[kind](path, -x[: len(x) // (1 + 9 * (change == "shorten"))])
        for each in [path, *path.rglob("*")]:  # A server gives times in whole seconds.
            os.utime(each, (time.time() + 2,) * 2)
    with pytest.raises(OSError, match="changed, replaced or removed"):
        check(it, x)


@pytest.mark.parametrize("status", [403, 500])
def test_only_not_found_means_that_a_zarr_chunk_was_never_written(status, server):
    remote = served(server, "zarr2", table())
    server.fault = lambda request: status if request.path.endswith("/3.0") else None
    with pytest.raises(OSError, match=f"3.0.*{status}"):
        remote.read()


def test_the_pauses_between_tries_double(server, monkeypatch):
    sleep, pauses = asyncio.sleep, []
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (pauses.append(seconds), sleep(0))[1])
    server.fault = lambda request: 503
    with pytest.raises(OSError, match="answered 503"):
        open_array(f"{server.url}/x.npy")
    assert pauses == pytest.approx([transport.FIRST_PAUSE * 2**n for n in range(8)], rel=0.2)


def test_requests_that_are_queued_in_an_outage_fail_with_the_first(server):
    WRITERS["zarr2"](server.folder / "data", table(64 * 400, 2))
    it = NDArrayIter(open_array(f"{server.url}/data"), None, 2000, True)
    server.sent()
    server.fault = lambda request: 503
    with pytest.raises(OSError, match="503"):
        it.next()
    assert len(server.log) < 200 * transport.TRIES


@pytest.mark.parametrize("kind", ["zarr2", "sharded", "anndata-zarr"])
def test_a_store_opens_on_a_server_that_refuses_what_it_lacks(kind, server):
    server.fault = lambda request: None if (server.folder / request.path).is_file() else 403
    key = WRITERS[kind](server.folder / "data", table())
    same(open_array(f"{server.url}/data", key).read(), table())


@pytest.mark.parametrize("kind", ["gzip", "zarr2"])
def test_what_the_user_has_opened_is_not_swapped_for_a_newer_object(kind, server):
    fsspec, zarr = map(pytest.importorskip, ["fsspec", "zarr"])
    WRITERS[kind](path := server.folder / "data", table())
    if kind == "gzip":
        opened = h5py.File(fsspec.open(server.url_of(path)).open())["x"]
    else:
        opened = zarr.open(server.url_of(path), mode="r")
        shutil.rmtree(path)
    WRITERS[kind](path, table(7))
    with pytest.raises(OSError, match="changed, replaced or removed"):
        NDArrayIter(opened)


def test_connections_end_with_the_last_view_that_needs_them(server):
    np.save(server.folder / "x.npy", table())
    for token in range(5):
        open_array(
            f"{server.url}/x.npy", storage_options={"headers": {"X-Token": str(token)}}
        ).read()
    gc.collect()
    while server.connections:  # The test's timeout ends this.
        time.sleep(0.01)
    assert not transport._CLIENTS


def test_a_listing_that_fails_loses_no_file(server):
    for name in "ab":
        (server.folder / name).mkdir()
        np.save(server.folder / name / "x.npy", [1])
    server.fault = lambda request: 503 if request.path == "b/" else None
    with pytest.raises(OSError, match="503"):
        open_array(f"{server.url}/*/*.npy")


def test_what_is_not_there_is_an_error_at_once(server):
    with pytest.raises(FileNotFoundError, match=f"{server.url}/x.h5.*Check the URL"):
        open_array(f"{server.url}/x.h5", "x")
    assert max(Counter(server.log).values()) == 1
    with Server(server.folder) as gone:
        pass
    with pytest.raises(ConnectionError, match="Connection refused"):
        open_array(f"{gone.url}/x.h5", "x")


@pytest.mark.parametrize("num_workers", [0, None])
@pytest.mark.parametrize("kind", ["gzip", "szip", "npz-compressed", "zarr2"])
def test_ctrl_c_ends_a_wait_and_leaves_no_thread(kind, num_workers, server, monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 3600)
    x, before, once = table(3000), set(our_threads()), iter([True])
    it = NDArrayIter(served(server, kind, x), None, 500, True, num_workers=num_workers)

    def stall(request):
        if next(once, False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "stall"

    server.fault = stall
    with pytest.raises(KeyboardInterrupt):
        it.next()
    it.close()
    gc.collect()
    assert set(our_threads()) <= before


def for_zarr_to_decode(server, x):
    """Return the URL of an array in Fortran's order, whose chunks only zarr itself decodes."""
    zarr = pytest.importorskip("zarr")
    version = {} if zarr.__version__.startswith("2.") else {"zarr_format": 2}
    zarr.array(x, store=str(server.folder / "data"), chunks=(10, 24), order="F", **version)
    return f"{server.url}/data"


def test_a_chunk_that_zarr_waits_for_holds_up_no_other_read(server, monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 60)
    rows = open_array(for_zarr_to_decode(server, x := table(40)))
    asked, others_read = threading.Event(), threading.Event()
    waits = []

    def fault(request):
        if request.path == "data/3.0":
            asked.set()
            waits.append(others_read.wait(10))

    server.fault = fault
    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(rows[30:].read)
        assert asked.wait(60)
        same(rows[10:20].read(), x[10:20])
        same(NDArrayIter(Lazy(x), None, 40).next().data[0], x)
        others_read.set()
        same(last.result(), x[30:])
    assert waits == [True]


@pytest.mark.parametrize(("status", "words"), [(403, "refused"), (503, "503"), (404, "removed")])
def test_a_chunk_that_fails_zarr_is_an_error_in_our_words_and_never_a_gap(status, words, server):
    rows = open_array(for_zarr_to_decode(server, x := table(400)))
    same(rows.read(), x)
    server.fault = lambda request: status if request.path == "data/17.0" else None
    with pytest.raises(OSError, match=words) as raised:
        rows.read()
    assert str(raised.value).count("Cannot read") == 1
    server.fault = lambda request: None
    same(rows.read(), x)


@pytest.mark.parametrize("fault", ["stall", 403])
def test_a_program_ends_quietly_in_a_read_of_zarrs(fault, server):
    url = for_zarr_to_decode(server, table(1000))
    faults = {"data/30.0": fault} | {f"data/{number}.0": "stall" for number in range(31, 100)}
    server.fault = lambda request: faults.get(request.path)
    code = """
        import os, sys, time, ndbatch
        os.dup2(1, 2)
        rows = ndbatch.open_array(sys.argv[1])
        print((it := ndbatch.NDArrayIter(rows, None, 10)).next().data[0][0, 0])
        time.sleep(0.3)
    """
    assert python(code, url) == "1.0\n"


@pytest.mark.parametrize("kind", ["gzip", "szip"])
def test_a_program_ends_quietly_though_a_thread_keeps_its_files_open(kind, server):
    WRITERS[kind](server.folder / "data", table())
    code = """
        import os, sys, threading, time, ndbatch
        os.dup2(1, 2)
        it = ndbatch.NDArrayIter(ndbatch.open_array(sys.argv[1], "x"), None, 10)
        threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
        print(it.next().data[0][0, 0])
    """
    assert python(code, f"{server.url}/data") == "1.0\n"


@pytest.mark.parametrize("kind", ["gzip", "szip", "zarr2"])
def test_a_program_ends_quietly_while_its_requests_stall(kind, server):
    x = table(20_000 if kind != "zarr2" else 3000)
    key = WRITERS[kind](server.folder / "data", x)

    def fault(request):
        late = request.start > 10**6 and request.size > 2**15
        return "stall" if late or re.fullmatch(r"data/[34]\d\.0", request.path) else None

    server.fault = fault
    code = f"""
        import sys, ndbatch
        from ndbatch.storage import transport
        sys.stderr, transport.STALL_SECONDS = sys.stdout, 3600
        rows = ndbatch.open_array(sys.argv[1], {key!r})
        it = ndbatch.NDArrayIter(rows, None, 10, buffer_bytes=2**19)
        print(it.next().data[0][0, 0])
    """
    assert python(code, f"{server.url}/data") == "1.0\n"


def test_an_exit_handler_can_still_read(server):
    WRITERS["szip"](server.folder / "data", table())
    code = """
        import atexit, os, sys, ndbatch
        os.dup2(1, 2)
        atexit.register(lambda: print(rows[1400][0]))
        rows = ndbatch.open_array(sys.argv[1], "x")
    """
    assert python(code, f"{server.url}/data") == "1401.0\n"


@pytest.mark.usefixtures("no_aws")
@pytest.mark.once
def test_a_program_ends_quietly_with_its_connections_open(server):
    (server.folder / "bucket").mkdir()
    np.save(server.folder / "bucket/x.npy", [1])
    code = """
        import os, sys, ndbatch
        os.dup2(1, 2)
        options = {"endpoint_url": sys.argv[1], "key": "dummy", "secret": "dummy"}
        s3 = ndbatch.open_array("s3://bucket/x.npy", storage_options=options)
        http = ndbatch.open_array(f"{sys.argv[1]}/bucket/x.npy")
        print(s3[0], http[0])
    """
    assert python(code, server.url) == "1 1\n"


# Secrets.

SECRET = "Sesame0pen"
WAYS = {
    "query": lambda url: (f"{url}?X-Signature={SECRET}", None),
    "user": lambda url: (url.replace("//", f"//{SECRET}:{SECRET}@"), None),
    "header": lambda url: (url, {"headers": {"Authorization": f"Bearer {SECRET}"}}),
}


def told(attempt):
    """Return all that is printed of an error, with what is chained to it."""
    with pytest.raises((KeyError, OSError, TypeError, ValueError)) as caught:
        attempt()
    error = caught.value
    return "".join(traceback.format_exception(error)) + repr(error) + repr(error.__context__)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["gzip", "szip", "h5ad", "npz", "zarr2"])
@pytest.mark.once
def test_no_secret_gets_out(kind, way, server, tmp_path_factory, capsys, recwarn):
    key, folder = WRITERS[kind](server.folder / "data", table()), tmp_path_factory.mktemp("cache")
    server.password = "Basic" if way == "user" else SECRET

    def opened(name="data", key=key, **more):
        url, options = WAYS[way](f"{server.url}/{name}")
        return open_array(url, key, storage_options=options, **more)

    it = NDArrayIter(remote := opened(), None, 100, True, buffer_bytes=0, scratch=False)
    it.next()
    texts = [repr(remote), repr(remote[:5]), str(remote.paths), repr(it), it.explain()]
    texts += [json.dumps(it.state_dict()), repr(remote.cache(folder, key="v1"))]
    texts += [told(lambda: opened("absent")), told(lambda: opened(key="absent"))]
    texts += [told(lambda: opened("absent*")), told(lambda: opened(axis=7))]
    texts += [told(lambda: NDArrayIter(WAYS[way](f"{server.url}/data")[0]))]
    cli.main(["inspect", WAYS[way](f"{server.url}/data")[0]])
    for fault in (503, 403, "cut", "drop", 404):
        server.fault = lambda request, fault=fault: fault
        texts += [told(it.next), told(opened)]
    texts += [*capsys.readouterr(), *(str(each.message) for each in recwarn)]
    for path in folder.rglob("*"):
        texts += [str(path), path.read_bytes().decode("latin-1") if path.is_file() else ""]
    assert [text for text in texts if SECRET in text] == []
    assert sum(f"{server.url}/data" in text for text in texts) > 10


@pytest.mark.parametrize(
    ("paths", "options"),
    [
        (lambda host: f"nosuch://me:{SECRET}@{host}/x", None),
        (lambda host: f"http://127.0.0.1:{SECRET}/x@{host}/x", None),
        (lambda host: f"http://{host}/x", {"password": SECRET}),
        (lambda host: f"http://{host}/x", {"headers": SECRET}),
        (lambda host: f"http://{host}/x", SECRET),
        (lambda host: f"zip://x.npy::http://{host}/x.zip?key={SECRET}", None),
        (lambda host: Path(f"http://me:{SECRET}@{host}/x?key={SECRET}"), None),
        (lambda host: f"http://{host}?to=a@b&key={SECRET}", None),
        (lambda host: "local.h5", {"secret": SECRET}),
        (lambda host: {f"http://{host}/x?key={SECRET}"}, None),
        (lambda host: [f"http://{host}/x?key={SECRET}", 3], None),
    ],
)
def test_bad_arguments_are_refused_without_their_secrets(paths, options, server):
    paths = paths(server.url.removeprefix("http://"))
    assert SECRET not in told(lambda: open_array(paths, storage_options=options))


@pytest.mark.parametrize(
    ("scheme", "package"), [("http", "fsspec"), ("http", "aiohttp"), ("s3", "s3fs")]
)
@pytest.mark.once
def test_a_missing_package_is_named(scheme, package, server):
    code = """
        import sys, ndbatch
        sys.modules[sys.argv[2]] = None
        try:
            ndbatch.open_array(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    assert f"`pip install {package}`" in python(code, server.url.replace("http", scheme), package)
