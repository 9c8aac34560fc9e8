"""Pinned memory and devices, on a GPU if there is one, and otherwise on a stand-in for it."""

import dataclasses
import warnings

import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataContainer, DataLoader, NDArrayIter
from tests.support import same, with_jax

torch = pytest.importorskip("torch")
X = np.arange(30.0).reshape(10, 3)
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def pretend(monkeypatch, kind):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: kind is not None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=gpu)])
def is_pinned(request, monkeypatch):
    """Return the test of whether a dense tensor is pinned."""
    if request.param == "cuda":
        return torch.Tensor.is_pinned
    pinned = []

    def pin(tensor):  # It copies as torch's does.
        pinned.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype))
        return pinned[-1].copy_(tensor)

    pretend(monkeypatch, "xpu")
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return lambda tensor: tensor.data_ptr() in [each.data_ptr() for each in pinned]


def first(dataset, **options):
    return DataLoader(dataset, 4, **{"backend": "torch", "pin_memory": True, **options}).next()


@pytest.mark.parametrize("each", [lambda rows: rows, lambda rows: rows.transform(lambda *r: r)])
def test_dense_and_sparse_batches_are_pinned(each, is_pinned):
    dense, sparse = first(each(ArrayDataset(X, scipy.sparse.csr_matrix(X))))
    parts = dense, sparse.values(), sparse.col_indices(), sparse.crow_indices()
    assert all(map(is_pinned, parts)) and not is_pinned(first(X, pin_memory=False))
    same(sparse, X[:4])


def test_an_expanded_tensor_is_pinned(is_pinned):
    batch = first(X, collate_fn=lambda _: torch.arange(3).expand(4, 3))
    assert is_pinned(batch) and batch.tolist() == [[0, 1, 2]] * 4


class Own:
    def __init__(self, samples):
        self.x = torch.tensor(np.array(samples))

    def pin_memory(self):
        self.x, self.called = self.x.pin_memory(), True
        return self


@dataclasses.dataclass(init=False)
class OwnFields(Own):
    x: object


@pytest.mark.parametrize("kind", [Own, OwnFields])
def test_an_object_pins_itself_if_it_can(kind, is_pinned):
    nested = first(X, collate_fn=lambda samples: {"a": [kind(samples)]})["a"][0]
    for batch in (first(X, collate_fn=kind), nested):
        assert batch.called and is_pinned(batch.x)
    assert not hasattr(first(X, collate_fn=kind, pin_memory=False), "called")


def test_the_accelerator_is_not_asked_before_a_batch_so_the_program_can_still_fork(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", pytest.fail)
    assert len(DataLoader(ArrayDataset(X), 4, pin_memory=True, backend="torch")) == 3


@pytest.mark.filterwarnings("error")
def test_pinning_does_nothing_without_an_accelerator_and_warns_on_mps(monkeypatch):
    pretend(monkeypatch, None)
    same(first(X, collate_fn=Own).x, X[:4])
    pretend(monkeypatch, "mps")
    with pytest.warns(UserWarning, match="nothing on MPS"):
        same(first(X), X[:4])


@pytest.mark.parametrize("backend", ["numpy", with_jax("jax")])
def test_pinning_warns_under_another_backend(backend):
    with pytest.warns(UserWarning, match=f"does nothing with backend='{backend}'"):
        DataLoader(X, 4, pin_memory=True, backend=backend)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(device):
    def pack(samples):
        return torch.nn.utils.rnn.pack_sequence(samples, enforce_sorted=False)

    samples = [torch.ones(length, 2) for length in (1, 3, 2)]
    delivered = first(samples, collate_fn=pack, device=device, pin_memory=False)
    for packed in (delivered, DataContainer(pack(samples)).to(device).data):
        assert [t.device.type for t in packed] == [device, "cpu", device, device]
        assert packed.batch_sizes.tolist() == [3, 2, 1]


class Elsewhere(torch.Tensor):
    """A tensor that claims to be on a GPU."""

    is_cpu, device = False, "cuda:0"


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=gpu)])
def test_tensors_that_leave_their_device_are_warned_of_once(real):
    rows = torch.tensor(X, device="cuda") if real else torch.tensor(X).as_subclass(Elsewhere)

    def said(dataset, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(list(DataLoader(dataset, 4, **options).repeat(2))) == 6
        return ["device='cuda:0'" in str(each.message) for each in caught]

    assert said(rows) == said(rows, backend="torch") == [True]
    assert said(ArrayDataset(rows), backend="torch") == [True]
    assert said(rows, backend="torch", device="cpu") == said(torch.tensor(X)) == []


def test_each_batch_is_copied_to_the_device_when_it_is_taken(monkeypatch):
    copies, real = [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: copies.append(1) or real(*a, **k))
    options = {"batch_size": 1, "backend": "torch", "device": "meta"}
    for it in (NDArrayIter(X, **options), DataLoader(ArrayDataset(X), **options)):
        copies.clear()
        assert [len(copies) for _ in it] == list(range(1, 11))


@gpu
def test_a_batch_is_copied_on_the_stream_that_is_current_when_it_is_taken():
    it, busy = NDArrayIter(X, None, 1, backend="torch", device="cuda"), torch.cuda.Stream()
    list(it), it.reset()  # Allocating pinned memory can block, so fill torch's pool first.
    with torch.cuda.stream(busy):
        torch.cuda._sleep(2 * 10**9)
        it.next()
    same(it.next().data[0].cpu(), X[1:2])


def test_sparse_inputs_are_refused_for_mps_at_construction(monkeypatch):
    monkeypatch.setattr("ndbatch.backends.torch._usable", torch.device)
    matrix, options = scipy.sparse.csr_matrix(X, dtype="f4"), {"backend": "torch", "device": "mps"}
    for door, given in [(NDArrayIter, matrix), (DataLoader, ArrayDataset(matrix))]:
        with pytest.raises(TypeError, match=r"is sparse.*device=mps"):
            door(given, batch_size=2, **options)
    assert NDArrayIter(matrix, dense=True, **options).provide_data[0].shape == (1, 3)
