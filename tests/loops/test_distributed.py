"""The examples that save checkpoints, run for real: whole, and killed and started again."""

import json
import textwrap

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.loops.jobs import finished, free_port, job, torchrun
from tests.support import ROOT, needs, same

TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
# Runs an example, which stops for good in its second epoch, so that the kill lands mid-epoch.
STALLING = """
import builtins, runpy, sys, time
def stalling(*line, say=print, **how):
    say(*line, **how)
    if str(line[0]).startswith(("epoch 1, row 128", "epoch 1, batch 4")):
        time.sleep(999)
builtins.print = stalling
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def torch_job(folder, *wrapper):
    return torchrun(*wrapper, ROOT / "examples/torch_ddp.py", folder)


def torch_weights(folder):
    import torch

    model = torch.load(folder / "checkpoint.pt")["model"]
    return np.vstack([model["weight"].T, model["bias"]])


def jax_job(folder, *wrapper):
    script, address = ROOT / "examples/jax_distributed.py", f"127.0.0.1:{free_port()}"
    return [[*wrapper, script, folder, address, 2, process] for process in range(2)]


def jax_weights(folder):
    weights = json.loads((folder / "checkpoint.json").read_text())["weights"]
    return np.vstack([weights, np.zeros(10)])


@pytest.mark.parametrize(
    ("commands", "weights"),
    [
        pytest.param(torch_job, torch_weights, marks=needs("torch")),
        pytest.param(jax_job, jax_weights, marks=needs("jax")),
    ],
)
def test_two_processes_count_each_row_once_and_survive_sigkill(commands, weights, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    whole.mkdir(), broken.mkdir()
    lines = finished(commands(whole), whole, **TWO_DEVICES)
    x, y = (array[-65:] for array in load_digits(return_X_y=True))
    right = ((np.c_[x, np.ones(65)] @ weights(whole)).argmax(1) == y).sum()
    assert len(lines) == 19 and lines[-1] == f"{right} of 65 right" and right > 20

    (stalling := tmp_path / "stalling.py").write_text(STALLING)
    with job(commands(broken, stalling), broken, **TWO_DEVICES) as started:
        assert "epoch 1, row 128\n" in iter(started[0].stdout.readline, "")
    assert finished(commands(broken), broken, **TWO_DEVICES) == lines[8:]
    same(weights(broken), weights(whole))


@needs("lightning")
def test_the_lightning_example_survives_sigkill(tmp_path):
    import torch

    script = ROOT / "examples/lightning_hdf5.py"
    lines = finished([[script, "whole"]], tmp_path)
    assert len(lines) == 3 * 12 + 1 and float(lines[-1].split()[1]) > 0.8
    (tmp_path / "stalling.py").write_text(STALLING)
    with job([["stalling.py", script, "broken"]], tmp_path) as started:
        assert f"{lines[16]}\n" in iter(started[0].stdout.readline, "")
    assert finished([[script, "broken"]], tmp_path) == lines[16:]
    whole, broken = (torch.load(tmp_path / name / "latest.ckpt") for name in ("whole", "broken"))
    same(broken["state_dict"]["layer.weight"], whole["state_dict"]["layer.weight"])


@needs("jax")
def test_a_sharding_over_processes_gives_one_array_or_is_refused(tmp_path):
    code = """
        import sys, jax, numpy as np, pytest
        from jax.experimental.multihost_utils import process_allgather
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from ndbatch import DataLoader, NDArrayIter, Ragged

        x = np.arange(40.0).reshape(10, 4)
        early = NDArrayIter(x, num_parts="auto")
        address, rank = sys.argv[1], int(sys.argv[2])
        local = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, rank, **local)
        assert early.idx.tolist() == list(range(rank, 10, 2))
        devices = np.array(jax.devices())
        line, grid = Mesh(devices, "d"), Mesh(devices.reshape(2, 2), ("d", "m"))
        rows = NamedSharding(line, P("d"))
        def make(data=x, door=NDArrayIter, **options):
            usual = {"batch_size": 4, "backend": "jax", "device": rows, "num_parts": "auto"}
            return door(data, **{**usual, **options})
        def whole(array):
            return process_allgather(array, tiled=True).tolist()

        order = [0, 2, 4, 6, 1, 3, 5, 7]
        for it in (make(), make(device=NamedSharding(grid, P("d", "m")))):
            first, last = it
            assert it.provide_data[0].shape == (8, 4) and whole(first.index) == order
            assert whole(first.data[0]) == x[order].tolist()
            assert (last.pad, whole(last.mask)) == (6, [True, False, False, False] * 2)
        assert whole(make(x.T, layout="TN").next().data[0]) == x[order].T.tolist()
        ragged = Ragged([[1] * n for n in range(10)])
        assert whole(make(ragged, buckets=[16]).next().lengths["data"]) == order
        assert whole(make(list(x), DataLoader, last_batch="discard").next()) == x[order].tolist()
        for options, message in [
            ({"last_batch_handle": "keep"}, "other than 'keep'"),
            ({"door": DataLoader}, "other than 'keep'"),
            ({"data": ragged}, "Add buckets="),
            ({"batch_size": 3}, "cannot divide batch_size=3"),
            ({"num_parts": 1}, "does not split the batch"),
            ({"device": NamedSharding(line, P())}, "does not split the batch"),
            ({"device": NamedSharding(grid, P("m"))}, "does not split the batch"),
            ({"device": NamedSharding(Mesh(devices[::-1], "d"), P("d"))}, "but part_index is"),
            ({"device": devices[2 - 2 * rank]}, "another process"),
        ]:
            with pytest.raises(ValueError, match=message):
                make(**options)
        print("checked")
    """
    address = f"127.0.0.1:{free_port()}"
    commands = [["-c", textwrap.dedent(code), address, rank] for rank in range(2)]
    assert finished(commands, tmp_path, **TWO_DEVICES) == ["checked"]
