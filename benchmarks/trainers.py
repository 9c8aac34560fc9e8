"""What `ndbatch.torch.DataLoader` costs under a trainer, and what new workers cost an epoch."""

from __future__ import annotations

import argparse
import copy
import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import accelerate
import lightning
import torch

from benchmarks.race import Runner, Setting, whole
from benchmarks.workloads import WORKLOADS, samples
from ndbatch.torch import DataLoader

_DOOR_AIM, _WORKERS_AIM = 0.9, 0.95
#: Runs everyone once, and returns our speed over each peer's.
Round = Callable[[], list[float]]


class _Fed(torch.utils.data.Dataset):
    """Hands a trainer the next of some batches, with no regard to ranks or checkpoints."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __getitems__(self, _: object) -> Any:
        return next(self._batches)

    def loader(self, count: int) -> Any:
        return torch.utils.data.DataLoader(self, batch_sampler=[[0]] * count, collate_fn=_same)


def _same(batch: Any) -> Any:
    return batch


class _Idle(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: Any, _: int) -> None:
        _x, _y = batch

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        self.seconds = -time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.seconds += time.perf_counter()


def under_lightning(loader: Any) -> Runner:
    def run() -> float:
        lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=1).fit(model, loader)
        return model.seconds

    model = _Idle()
    return run


def under_accelerate(loader: Any) -> Runner:
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    return whole(lambda: prepared)


def door(under: Callable[[Any], Runner], at: Setting) -> Round:
    """Return what times the door beside the plain iterator, in the trainer's loop and by itself."""
    it = at.stack.enter_context(WORKLOADS["gzip"](at).build(backend="torch"))
    idle = under(_Fed(itertools.repeat(it.peek())).loader(len(it)))
    fed, through = under(_Fed(copy.copy(it).repeat()).loader(len(it))), under(DataLoader(it))
    bare = whole(lambda: it)

    def ratios() -> list[float]:
        own = idle()
        ours = through() - own
        return [(fed() - own) / ours, bare() / ours]

    return ratios


def new_workers(at: Setting) -> Round:
    """The same for JPEG files, where both loaders start their workers in each epoch."""
    race = samples.jpeg("", False, at, persistent=False)
    ours, theirs = race.timed(at.stack.enter_context(race.build())), race.peers[0].runner()
    return lambda: [theirs() / ours()]


def races(at: Setting) -> Iterator[tuple[str, list[str], Round, float]]:
    yield "JPEG, new workers in each epoch", ["torch's loader"], new_workers(at), _WORKERS_AIM
    peers = ["the plain iterator in that trainer's loop", "the plain iterator in a bare loop"]
    for name, under in {"Lightning": under_lightning, "accelerate": under_accelerate}.items():
        (folder := at.folder / name).mkdir()
        yield f"gzip table, {name}", peers, door(under, Setting(folder, at.stack)), _DOOR_AIM


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainers", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds, missed = parser.parse_args().rounds, False
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| work | against | ratio (quartiles) | aim |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for work, peers, timed, aim in races(Setting(Path(folder), stack)):
            timed()
            columns = zip(*(timed() for _ in range(rounds)), strict=True)
            for peer, ratios in zip(peers, columns, strict=True):
                low, ratio, high = statistics.quantiles(ratios)
                bold = "**" * (ratio < aim)
                missed |= bool(bold)
                found = f"{bold}{ratio:.2f}{bold} ({low:.2f}-{high:.2f})"
                print(f"| {work} | {peer} | {found} | {aim} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
