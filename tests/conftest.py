import gc
import itertools
import os
import signal
import sys
from contextlib import ExitStack, suppress

import h5py
import pytest

from ndbatch.stats import COUNTERS, Counters
from tests.remote.server import Server
from tests.support import ROOT, WORKERS

# Before JAX starts: four host devices to shard over, and no claim on a whole GPU.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# The tests compile many tiny programs, and run each a few times.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["KERAS_BACKEND"] = "jax"
# For the interpreters that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests/startup")])
# A shell's `&` has SIGINT ignored, and the tests of Ctrl-C would wait for good.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()  # It would find nothing while the frameworks are imported.


def pytest_ignore_collect(collection_path, config):
    """Collecting a module imports its frameworks, and importing Keras even starts JAX."""
    unused = {"not jax": ("test_jax", "test_keras"), "jax": ("test_trainers",)}
    return collection_path.stem in unused.get(config.option.markexpr, ()) or None


def pytest_collection_modifyitems(items):
    """Run the JAX tests last. Once JAX has started, every worker process is a new interpreter."""
    items.sort(key=lambda item: item.get_closest_marker("jax") is not None)
    gc.freeze()  # Or every full collection walks through all of the imported frameworks.
    gc.enable()


# It must come before netCDF4, whose own plugins cannot write through h5py.
with suppress(ImportError):
    import hdf5plugin  # noqa: F401


@pytest.fixture(autouse=True)
def only_marked_tests_start_jax(request):
    def started():
        bridge = sys.modules.get("jax._src.xla_bridge")
        return bridge is not None and bridge.backends_are_initialized()

    before = started()
    yield
    assert request.node.get_closest_marker("jax") or started() == before, "Mark it with `jax`."


@pytest.fixture
def stored(tmp_path, request):
    """Write an array to a new HDF5 file, and return its dataset, open for reading."""
    numbers = itertools.count()

    def store(array, file=None, reopen=None, **storage):
        path = tmp_path / f"{next(numbers)}.h5"
        with h5py.File(path, "w", **file or {}) as writing:
            if callable(array):
                array(writing)
            else:
                writing.create_dataset("x", data=array, **storage)
        return files.enter_context(h5py.File(path, **reopen or {}))["x"]

    store.url_of = lambda path: request.getfixturevalue("server").url_of(path)
    with ExitStack() as files:
        yield store


@pytest.fixture(params=WORKERS)
def workers(request):
    """A `DataLoader`'s arguments for each kind of worker."""
    return WORKERS[request.param]


@pytest.fixture
def unbatched():
    """Counts the reads that no iterator makes, such as those of `read()` or of a dataset."""
    token = COUNTERS.set(counters := Counters())
    yield counters
    COUNTERS.reset(token)


@pytest.fixture
def server(tmp_path):
    """An HTTP server for `tmp_path`."""
    with Server(tmp_path) as running:
        yield running
