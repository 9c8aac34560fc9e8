"""Train and evaluate on several processes with JAX, and resume after being killed.

    python examples/jax_distributed.py FOLDER 127.0.0.1:9911 2 0 &
    python examples/jax_distributed.py FOLDER 127.0.0.1:9911 2 1

The arguments are the checkpoint's folder, the first process's address, the number of processes,
and this one's.
"""

import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

from ndbatch import NDArrayIter

EPOCHS = 3


@jax.jit
def step(weights, batch):
    def loss(weights):
        x, y = batch
        losses = -(jax.nn.log_softmax(x @ weights) * jax.nn.one_hot(y, 10)).sum(1)
        # The arrays are global, so this count is never 0, even if one part is all filler.
        return (losses * batch.mask).sum() / batch.mask.sum()

    return weights - 0.02 * jax.grad(loss)(weights)


@jax.jit
def count(weights, batch):
    x, y = batch
    return jnp.stack([(((x @ weights).argmax(1) == y) & batch.mask).sum(), batch.mask.sum()])


def main():
    folder, address, processes, process = sys.argv[1:]
    jax.distributed.initialize(
        address,
        int(processes),
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    by_row = NamedSharding(mesh, PartitionSpec("rows"))
    options = {"backend": "jax", "device": by_row, "num_parts": "auto"}
    x, y = load_digits(return_X_y=True)

    it = NDArrayIter(x[:321], y[:321], 32, True, seed=0, **options)
    path, weights = Path(folder, "checkpoint.json"), np.zeros((64, 10), np.float32)
    if path.exists():
        saved = json.loads(path.read_text())
        weights = np.array(saved["weights"], np.float32)
        it.load_state_dict(saved["data"])
    for batch in it.repeat(EPOCHS - it.epoch):
        weights = np.asarray(step(weights, batch))
        if jax.process_index() == 0:  # Every process has the same state.
            state = it.state_dict()
            Path(f"{path}.new").write_text(json.dumps({"weights": weights.tolist(), "data": state}))
            os.replace(f"{path}.new", path)
            print(f"epoch {it.epoch}, row {state['position']}", flush=True)

    batches = NDArrayIter(x[-65:], y[-65:], 32, **options)
    right, seen = sum(np.asarray(count(weights, batch)) for batch in batches)
    if jax.process_index() == 0:
        print(f"{right} of {seen} right")


if __name__ == "__main__":
    main()
