"""Workloads for `DataLoader`."""

from __future__ import annotations

import io
from functools import partial
from typing import Any

import numpy as np

from benchmarks import data, peers
from benchmarks.peers import Indexed
from benchmarks.race import Peer, Race, Runner, Setting, whole
from benchmarks.workloads.memory import tensor_peers
from ndbatch import ArrayDataset, DataLoader, __version__


def array_dataset(at: Setting) -> Race:
    y = data.labels(len(x := data.table()))
    build = partial(DataLoader, ArrayDataset(x, y), 256, True, backend="torch")
    return Race("`ArrayDataset`", len(x), build, tensor_peers(x, y, 256))


def hugging_face(at: Setting) -> Race:
    import datasets

    y, size = data.labels(20_000), 256
    table = datasets.Dataset.from_dict({"x": data.table()[: len(y)], "y": y})
    tensors = table.with_format("torch")
    by_batch = Indexed(len(y), lambda rows: tensors[rows.tolist()].values())
    import torch

    # As dicts, unpacking a batch gives its two keys. Each side has made the arrays by then.
    usual = whole(lambda: torch.utils.data.DataLoader(table, size, shuffle=True))
    others = [Peer(peers.TORCH, lambda: usual), peers.torch_expert(by_batch, size)]
    build = partial(DataLoader, table, size, True, backend="torch")
    return Race("a Hugging Face dataset", len(y), build, others)


def jpeg(work: str, threads: bool, at: Setting, persistent: bool = True) -> Race:
    import torch
    from PIL import Image

    files, y, size = data.jpegs(2048), data.labels(2048), 64

    def decoded(file: bytes) -> np.ndarray:
        return np.array(Image.open(io.BytesIO(file)))

    def usual() -> Runner:
        samples = Indexed(len(y), lambda number: (decoded(files[number]), y[number]))
        options = {"num_workers": 2, "persistent_workers": persistent}
        loader = torch.utils.data.DataLoader(samples, size, True, **options)
        run = whole(lambda: loader)  # Whole, or its workers would run on into our turn.
        run()
        return run

    def batch(numbers: np.ndarray) -> Any:
        return np.stack([decoded(files[number]) for number in numbers]), y[numbers]

    dataset = ArrayDataset(files, y).transform_first(decoded)
    options = {"num_workers": 2, "thread_pool": threads, "backend": "torch"}
    others = [Peer(peers.TORCH, usual), peers.grain(Indexed(len(y), batch), size, threads=2)]
    if __version__ != "0.2.0":  # Its workers always last, and `make beside` runs this on it.
        options["persistent_workers"] = persistent
    build = partial(DataLoader, dataset, size, True, **options)
    return Race(work, len(y), build, others)
