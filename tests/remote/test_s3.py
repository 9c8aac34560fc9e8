"""A real S3 server: MinIO, on 127.0.0.1."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import suppress

import h5py
import numpy as np
import pytest

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, open_array
from tests.remote.files import MAIN, WRITERS, table
from tests.remote.test_faults import told
from tests.remote.test_reading import check
from tests.support import ROOT, python, same
from tests.test_docs import BLOCK

pytestmark = pytest.mark.once
KEY, SECRET = "dummy-user", "dummy-secret"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The URL of a server that has no bucket yet."""
    places = os.pathsep.join([str(ROOT / ".venvs/minio/bin"), os.environ["PATH"]])
    if (program := shutil.which("minio", path=places)) is None:
        pytest.skip("the program minio is absent: `make minio` installs it")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    folder = tmp_path_factory.mktemp("minio")
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [program, "server", folder / "data", "--address", address, "--quiet"]
    with subprocess.Popen(command, env=settings) as process:
        try:
            while not is_ready(address):
                assert process.poll() is None
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            process.kill()


def is_ready(address):
    with suppress(OSError):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{address}/minio/health/cluster", timeout=5).status == 200
    return False


class Bucket:
    def __init__(self, endpoint, folder):
        self.folder, self.url = folder, f"s3://{uuid.uuid4().hex}"
        self.options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
        self.files = pytest.importorskip("s3fs").S3FileSystem(**self.options)
        self.files.mkdir(self.url)

    def put(self, name, kind, x):
        key = WRITERS[kind](path := self.folder / uuid.uuid4().hex, x)
        for each in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
            below = each.relative_to(path).parts
            self.files.pipe_file("/".join([self.url, name, *below]), each.read_bytes())
        return key

    def open(self, name, key=None, **options):
        return open_array(f"{self.url}/{name}", key, storage_options=self.options | options)


@pytest.fixture
def bucket(minio, tmp_path, no_aws):
    return Bucket(minio, tmp_path)


@pytest.mark.parametrize("kind", [*MAIN, "npz", "anndata-zarr"])
def test_a_glob_of_objects_is_shuffled_exactly(kind, bucket):
    x = table(900)
    for number, own in zip((2, 10, 11), np.split(x, 3), strict=True):
        key = bucket.put(f"train/part {number}+é.data", kind, own)
    bucket.put("train/other", "npy", x)
    it = NDArrayIter(bucket.open("train/*.data", key), None, 128, True, buffer_bytes=20_000)
    assert sorted(check(it.repeat(2), x)) == sorted(2 * list(range(900)))


@pytest.mark.parametrize("kind", ["gzip", "zarr2"])
def test_workers_and_pickles_make_clients_of_their_own(kind, bucket, workers):
    x = table(200)
    remote = bucket.open("x", bucket.put("x", kind, x))
    same(pickle.loads(pickle.dumps(remote)).read(), x)
    for rows, numbers in DataLoader(ArrayDataset(remote, np.arange(200)), 50, True, **workers):
        same(rows, x[numbers])
    same(remote[:3].read(), x[:3])


@pytest.mark.parametrize("rows", [5000, 10, 0])
@pytest.mark.parametrize("kind", ["gzip", "npy"])
def test_an_object_that_is_replaced_is_an_error(kind, rows, bucket):
    remote = bucket.open("x", bucket.put("x", kind, table(5000)))
    bucket.put("x", kind, table(rows, seed=1)) if rows else bucket.files.rm_file(f"{bucket.url}/x")
    with pytest.raises(OSError, match=f"{bucket.url}/x.*changed, replaced or removed"):
        remote[4000:].read()


def test_the_manuals_program_and_inspect_find_the_usual_credentials(bucket, minio, monkeypatch):
    monkeypatch.chdir(bucket.folder)
    usual = {"AWS_ENDPOINT_URL": minio, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    ((code, output),) = BLOCK.findall((ROOT / "docs/remote.md").read_text())
    code += "from ndbatch.cli import main; main(['inspect', f'{bucket}/train/*', 'x'])"
    printed = python(code, BUCKET=bucket.url, **usual)
    assert printed.startswith(output) and "(1000, 64) float32, chunks (100, 64), gzip" in printed


def test_a_name_that_exists_is_no_glob(bucket):
    for number, name in enumerate(["scan1.npy", "scan[1].npy"]):
        bucket.put(name, "npy", np.array([number]))
    same(bucket.open("scan[1].npy").read(), [1])


def test_a_signed_url_is_read_and_its_signature_is_not_shown(bucket):
    bucket.put("x.h5", "gzip", table())
    remote = open_array(bucket.files.url(f"{bucket.url}/x.h5"), "x")
    same(remote.read(), table())
    assert KEY not in repr(remote) and "ignature" not in repr(remote)


def test_what_the_user_opened_through_s3fs_is_read_by_ranges(bucket):
    bucket.put("x.h5", "gzip", x := table())
    with bucket.files.open(f"{bucket.url}/x.h5") as stream, h5py.File(stream) as file:
        it = NDArrayIter(file["x"], None, 100, True)
    assert len(check(it, x)) == len(x)  # Its file is closed by now.


def test_errors_name_the_remedy_and_no_secret(bucket, tmp_path):
    bucket.put("x.npy", "npy", table())
    bucket.files.pipe_file(f"{bucket.url}/empty", b"")
    texts = {
        "Check your credentials": told(lambda: bucket.open("x.npy", secret=f"{SECRET}s")),
        "refused": told(lambda: bucket.open("*.npy", secret=f"{SECRET}s")),
        "not found. Check the URL": told(lambda: bucket.open("y.npy")),
        "There is no file": told(lambda: bucket.open("y*.npy")),
        "not an HDF5 file": told(lambda: bucket.open("empty")),
        "argument 'password'": told(lambda: bucket.open("x.npy", password=SECRET)),
    }
    assert [words for words, text in texts.items() if words not in text] == []
    it = NDArrayIter(remote := bucket.open("x.npy"), None, 10, True)
    found = [*texts.values(), repr(remote), it.explain(), json.dumps(it.state_dict())]
    remote.cache(tmp_path / "cache")
    found += [path.read_text("latin-1") for path in tmp_path.glob("cache/**/*") if path.is_file()]
    assert [text for text in found if SECRET in text or KEY in text] == []


@pytest.mark.usefixtures("impatient", "no_aws")
@pytest.mark.parametrize("fault", [503, 429, "cut", "stall", "drop", "whole", "shifted"])
def test_s3s_client_meets_faults_as_https_does(fault, server):
    (server.folder / "bucket").mkdir()
    np.save(server.folder / "bucket/x.npy", x := table(2000))
    options = {"endpoint_url": server.url, "key": KEY, "secret": SECRET}
    remote, twice = open_array("s3://bucket/x.npy", storage_options=options), iter([fault] * 2)
    server.fault = lambda request: next(twice, None)
    same(remote.read(), x)
    if fault != "stall":
        server.fault = lambda request: fault
        with pytest.raises(OSError, match=r"tried 9 times|ignores ranges"):
            remote.read()
