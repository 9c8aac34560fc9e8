import numpy as np
import pytest
import scipy.sparse

from ndbatch import NDArrayIter
from tests.support import same

torch = pytest.importorskip("torch")
X, Y = np.arange(30.0).reshape(10, 3), np.arange(10)
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_cpu_tensors_share_the_gathered_memory():
    gathered = []

    def note(arrays, rng):
        gathered.append(arrays["data"].ctypes.data)
        return arrays

    batch = NDArrayIter(X, batch_size=4, backend="torch", transform=note).next()
    assert [batch.data[0].data_ptr()] == gathered


def test_editing_one_batch_does_not_upset_autograd_on_another():
    first, second, _ = (b.data[0] for b in NDArrayIter(X, batch_size=4, backend="torch"))
    weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    loss = (first * weight).sum()
    second += 1
    loss.backward()
    same(weight.grad, X[:4].sum(0))


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "u8", ">i4", "f2", ">f8", "c8"])
def test_dtypes_are_kept_and_described(dtype):
    it = NDArrayIter(X.astype(dtype), batch_size=10, backend="torch")
    delivered = it.next().data[0].numpy()
    assert delivered.dtype == it.provide_data[0].dtype == np.dtype(dtype).newbyteorder("=")
    same(delivered, X.astype(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_torch_dtypes_can_be_asked_for(dtype):
    tensor = NDArrayIter(X, batch_size=5, backend="torch", dtype=dtype).next().data[0]
    assert tensor.dtype == dtype and torch.equal(tensor, torch.tensor(X[:5]).to(dtype))


@pytest.mark.parametrize("dtype", ["U2", "O", "M8[s]", "i2,i2", np.longdouble])
def test_a_dtype_that_torch_lacks_is_refused(dtype):
    with pytest.raises(TypeError, match=r"label 'softmax_label' has dtype.*'torch' cannot hold"):
        NDArrayIter(X, Y.astype(dtype), backend="torch")


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 1.5])
def test_a_device_that_does_not_exist_is_refused(device):
    with pytest.raises(ValueError, match=f"device={device!r} is not a usable"):
        NDArrayIter(X, backend="torch", device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_sparse_batches_meet_torchs_invariants(device):
    source = scipy.sparse.csr_matrix(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    for batch in NDArrayIter(source, backend="torch", device=device):
        tensor = batch.data[0]
        assert (tensor.layout, tensor.device.type) == (torch.sparse_csr, device)
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        torch.sparse_csr_tensor(*parts, tensor.shape, check_invariants=True)
        product = tensor @ torch.eye(3, dtype=torch.float64, device=device)
        same(product, source.toarray()[batch.index.cpu().numpy()])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_everything_in_a_batch_goes_to_the_device(device):
    *_, on_cpu = NDArrayIter(X, Y, 4, backend="torch")
    *_, placed = NDArrayIter(X, Y, 4, backend="torch", device=device)
    for batch in (placed, on_cpu.to(device, non_blocking=True)):
        assert {t.device.type for t in (*batch, batch.index, batch.mask)} == {device}
        assert batch.pad == 2 and batch["data"].shape == (4, 3)
    assert on_cpu.data[0].device.type == "cpu"


@gpu
def test_copies_to_a_busy_gpu_do_not_block_and_arrive_whole():
    x = np.random.default_rng(0).random((4096, 2048), np.float32)
    it = NDArrayIter(x, None, 256, True, backend="torch", device="cuda")
    for _ in range(2):  # Allocating pinned memory can block, so fill torch's pool first.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        busy = torch.cuda.Event()
        busy.record()
        batches = None
        batches = list(it)
    assert not busy.query()
    same(torch.cat([batch.data[0] for batch in batches]), x[it.idx])
