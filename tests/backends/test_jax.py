import numpy as np
import pytest
import scipy.sparse

from ndbatch import DataBatch, NDArrayIter
from tests.support import TAILS, python, same

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.jax
P = jax.sharding.PartitionSpec
X, Y = np.arange(120, dtype=np.float32).reshape(30, 4), np.arange(30)


def sharded(*spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("rows", "model"))
    return jax.sharding.NamedSharding(mesh, P(*spec))


def traced(function):
    """Return the jitted function, and a list that grows with each trace."""
    traces = []
    return jax.jit(lambda batch: traces.append(1) or function(batch)), traces


@pytest.mark.parametrize("tail", TAILS)
def test_a_batch_enters_jit_with_one_trace_for_each_shape(tail):
    step, traces = traced(lambda b: ((b["data"].sum(1) * b.mask).sum(), b.pad))
    for shuffle in (False, True):
        for batch in NDArrayIter(X, Y, 8, shuffle, tail, backend="jax").repeat(2):
            total, pad = step(batch)
            assert (total, pad) == (X[np.asarray(batch.index)[: 8 - batch.pad]].sum(), batch.pad)
    assert len(traces) == 1 + (tail == "keep")


def test_an_epoch_stacks_for_scan():
    stacked = jax.tree.map(lambda *a: jax.numpy.stack(a), *NDArrayIter(X, Y, 8, backend="jax"))
    same(stacked.pad, [0, 0, 0, 2])
    total, pads = jax.lax.scan(lambda t, b: (t + (b.label[0] * b.mask).sum(), b.pad), 0, stacked)
    assert total == Y.sum() and pads.tolist() == [0, 0, 0, 2]


def test_a_batch_survives_jit_and_donation():
    *_, last = NDArrayIter(X, Y, 8, backend="jax")
    for batch in (last, DataBatch(last.data, last.label, pad=2)):
        twin = jax.jit(lambda b: b)(batch)
        assert twin.pad == 2 and type(twin.pad) is int
    consume = jax.jit(lambda b: jax.tree.map(jax.numpy.zeros_like, b), donate_argnums=0)
    for batch in NDArrayIter(X, None, 5, backend="jax").repeat(2):
        same(batch.data[0], X[np.asarray(batch.index)]), same(batch.mask, [True] * 5)
        consume(batch)


@pytest.mark.parametrize("width", [4, 100_000])
def test_small_and_large_batches_go_to_the_device_asked_for(width):
    x = np.random.default_rng(0).random((8, width), np.float32)
    for device in (None, jax.devices()[0], jax.devices("cpu")[2]):
        batches = list(NDArrayIter(x, None, 4, backend="jax", device=device))
        for leaf in jax.tree.leaves(batches):
            assert leaf.devices() == {device or jax.devices()[0]}
            assert leaf.committed == (device is not None)
        same(np.concatenate([batch.data[0] for batch in batches]), x)


def test_64_bit_values_narrow_but_never_wrap():
    it = NDArrayIter(np.ones(3), np.array([0, 2**31 - 1, 2**31]), backend="jax")
    assert (it.provide_data[0].dtype, it.provide_label[0].dtype) == (np.float32, np.int32)
    assert [it.next().label[0].item() for _ in range(2)] == [0, 2**31 - 1]
    with pytest.raises(OverflowError, match=r"label 'softmax_label'.*2147483648.*jax_enable_x64"):
        it.next()
    with pytest.raises(OverflowError, match=r"row number 2147483648.*jax_enable_x64"):
        NDArrayIter(np.broadcast_to(0.0, (2**31 + 1,)), backend="jax")


def test_64_bit_values_are_kept_when_jax_has_them():
    code = """
        import numpy as np, ndbatch
        x = np.broadcast_to(0.1, (10**10,))
        batch = ndbatch.NDArrayIter(x, rows=[2**33], backend="jax").next()
        print(batch.data[0].item(), batch.index.item())
    """
    assert python(code, JAX_ENABLE_X64="1").split() == ["0.1", str(2**33)]


def test_turning_64_bit_types_off_later_is_an_error_not_a_wrap():
    jax.config.update("jax_enable_x64", True)
    try:
        it = NDArrayIter(np.array([2**40]), backend="jax")
    finally:
        jax.config.update("jax_enable_x64", False)
    with pytest.raises(RuntimeError, match="jax_enable_x64"):
        it.next()


def test_the_narrowest_types_do_not_wrap():
    with pytest.raises(TypeError, match="only numbers"):
        NDArrayIter([9], dtype=jax.numpy.int4)
    with pytest.raises(OverflowError, match="255"):
        NDArrayIter(np.array([255], "u1"), dtype="float8_e4m3b11fnuz").next()


@pytest.mark.parametrize("dtype", ["U2", "O", "M8[s]", np.longdouble])
def test_a_dtype_that_jax_lacks_is_refused(dtype):
    with pytest.raises(TypeError, match=r"data 'data' has dtype.*'jax' cannot hold"):
        NDArrayIter(Y.astype(dtype), backend="jax")


@pytest.mark.parametrize(("sorted_by_length", "most"), [(False, 1), (True, 3)])
def test_sparse_batches_rarely_change_shape(sorted_by_length, most):
    rng = np.random.default_rng(0)
    x = (rng.random((2000, 60)) < rng.random((2000, 1)) ** 3).astype(np.float32)
    x = x[x.sum(1).argsort()] if sorted_by_length else x
    step, traces = traced(lambda b: b.data[0] @ np.arange(60, dtype=np.float32))
    source = scipy.sparse.csr_matrix(x)
    for batch in NDArrayIter(source, None, 64, not sorted_by_length, seed=0, backend="jax").repeat(
        2
    ):
        same(step(batch), x[np.asarray(batch.index)] @ np.arange(60))
    assert 1 <= len(traces) <= most


@pytest.mark.parametrize("width", [4, 50_000])
def test_a_shardings_first_entry_follows_each_batch_axis(width):
    x = np.random.default_rng(0).random((width, 30), np.float32)
    step, traces = traced(lambda b: b.data[0].sum(0))
    for batch in NDArrayIter(x, Y, 8, layout="TN", backend="jax", device=sharded("rows", "model")):
        assert batch.data[0].sharding.is_equivalent_to(sharded("model", "rows"), 2)
        for array in (batch.label[0], batch.index, batch.mask):
            assert array.sharding.is_equivalent_to(sharded("rows"), 1)
        same(batch.data[0], x[:, np.asarray(batch.index)])
        step(batch)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 6}, "batch of 6 rows.*batch_size"),
        ({"last_batch_handle": "keep"}, "batch of 2 rows.*'keep'"),
        ({"data": scipy.sparse.csr_matrix(X)}, "data 'data' is sparse.*dense=True"),
        ({"data": X[:, :3], "device": ("rows", "model")}, r"data 'data'.*\(4, 3\).*spec"),
    ],
)
def test_what_a_sharding_cannot_divide_is_refused(arguments, message):
    arguments = {"data": X, "batch_size": 4, "device": (("rows", "model"),), **arguments}
    with pytest.raises(ValueError, match=message):
        NDArrayIter(**{**arguments, "device": sharded(*arguments["device"])}, backend="jax")


def test_a_device_name_is_refused():
    with pytest.raises(TypeError, match=r"device='cpu'.*jax.devices"):
        NDArrayIter(X, backend="jax", device="cpu")


@pytest.mark.parametrize(("setting", "value"), [("debug_nans", np.nan), ("debug_infs", np.inf)])
def test_data_that_a_debug_setting_looks_for_is_loaded_in_silence(setting, value, capfd):
    x = np.array([[1, value]] * 4, "f4")
    with getattr(jax, setting)(True):
        batches = list(NDArrayIter(x, scipy.sparse.csr_matrix(x), 2, backend="jax"))
    for batch in batches:
        same(batch.data[0], x[:2]), same(batch.label[0], x[:2])
    assert len(batches) == 2 and not capfd.readouterr().out
