"""Train and evaluate on several processes with torch, and resume after being killed.

    torchrun --nproc-per-node=2 examples/torch_ddp.py FOLDER

Run it again with the same folder, on any number of processes, and it goes on from its last step.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

from ndbatch import NDArrayIter

EPOCHS = 3


def train(model, optimizer, x, y, path):
    it = NDArrayIter(x, y, 32, True, seed=0, backend="torch", dtype="float32", num_parts="auto")
    parts = {"model": model, "optimizer": optimizer, "data": it}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
    shared = torch.nn.parallel.DistributedDataParallel(model)
    for batch in it.repeat(EPOCHS - it.epoch):
        features, labels = batch
        losses = torch.nn.functional.cross_entropy(shared(features), labels, reduction="none")
        # A part's batch can be all filler, so divide by the count of all parts and not by its own.
        count = batch.mask.sum()
        dist.all_reduce(count)
        optimizer.zero_grad()
        (losses[batch.mask].sum() * dist.get_world_size() / count).backward()
        optimizer.step()
        if dist.get_rank() == 0:  # Every rank has the same state.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
            os.replace(f"{path}.new", path)
            print(f"epoch {it.epoch}, row {it.state_dict()['position']}", flush=True)


@torch.no_grad()
def evaluate(model, x, y):
    totals = torch.zeros(2, dtype=torch.int64)
    for batch in NDArrayIter(x, y, 32, backend="torch", dtype="float32", num_parts="auto"):
        features, labels = batch
        right = model(features).argmax(1) == labels
        totals += torch.stack([right[batch.mask].sum(), batch.mask.sum()])
    dist.all_reduce(totals)
    return totals.tolist()


def main():
    x, y = load_digits(return_X_y=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    # If the first optimizer is made after the group, gloo's threads outlive it, and can abort.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dist.init_process_group("gloo")
    train(model, optimizer, x[:321], y[:321], Path(sys.argv[1], "checkpoint.pt"))
    right, seen = evaluate(model, x[-65:], y[-65:])
    if dist.get_rank() == 0:
        print(f"{right} of {seen} right")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
