"""Workloads whose data is in memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import data, loops, peers
from benchmarks.peers import Indexed
from benchmarks.race import Peer, Race, Runner, Setting, clocked, whole
from ndbatch import NDArrayIter, Ragged

_rng = np.random.default_rng(0)
_TAKE, _BLOCKS = "`take` for each batch", "gather 1 MB, then slice"
_SMALL_EPOCHS = 500


def _ours(x: Any, y: np.ndarray, size: int, **options: Any) -> Callable[..., NDArrayIter]:
    return partial(NDArrayIter, x, y, size, True, "keep", **options)


def _take(x: np.ndarray, y: np.ndarray, size: int, step: Any = None) -> Any:
    """Take each batch, and pass it to `step` if there is one. Return the last step's result."""
    order, last = _rng.permutation(len(x)), None
    for start in range(0, len(x), size):
        rows = order[start : start + size]
        a, b = x.take(rows, 0), y.take(rows)
        if step:
            last = step(a, b)
    return last


def _in_blocks(x: np.ndarray, y: np.ndarray, size: int, step: Any = None) -> Any:
    """As `_take`, but gather 1 MB at a time, and slice that."""
    order, last = _rng.permutation(len(x)), None
    length = max(1, 10**6 // (size * x[0].nbytes)) * size
    for low in range(0, len(x), length):
        rows = order[low : low + length]
        xs, ys = x.take(rows, 0), y.take(rows)
        for start in range(0, len(rows), size):
            a, b = xs[start : start + size], ys[start : start + size]
            if step:
                last = step(a, b)
    return last


def _index_select(x: np.ndarray, y: np.ndarray, size: int) -> Peer:
    def runner() -> Runner:
        import torch

        xs, ys = torch.from_numpy(x), torch.from_numpy(y)

        def loop() -> None:
            for rows in torch.randperm(len(x)).split(size):
                _a, _b = xs.index_select(0, rows), ys.index_select(0, rows)

        return clocked(loop)

    return Peer("`index_select` on 2 threads", runner, spins=True)


def tensor_peers(x: np.ndarray, y: np.ndarray, size: int) -> list[Peer]:
    """torch's loader as most write it and as its expert would, and torch with no loader."""
    import torch

    xs, ys = torch.from_numpy(x), torch.from_numpy(y)
    by_batch = Indexed(len(x), lambda rows: (xs.index_select(0, rows), ys.index_select(0, rows)))
    usual = peers.torch_usual(torch.utils.data.TensorDataset(xs, ys), size)
    return [usual, peers.torch_expert(by_batch, size), _index_select(x, y, size)]


def _converted(convert: Any, x: np.ndarray, y: np.ndarray) -> Any:
    return convert(x), convert(y)


def dense(
    make: Callable[[], np.ndarray],
    work: str,
    size: int,
    at: Setting,
    backend: str = "numpy",
) -> Race:
    x = make()
    y, step, ours = data.labels(len(x)), None, None

    def finished(batch: Any) -> None:
        for array in batch if backend == "jax" else ():
            array.block_until_ready()

    def by_hand(loop: Any) -> Callable[[], Runner]:
        return lambda: clocked(lambda: finished(loop(x, y, size, step)))

    def read(rows: np.ndarray) -> Any:
        return step(x.take(rows, 0), y.take(rows)) if step else (x.take(rows, 0), y.take(rows))

    def saved() -> Path:
        np.save(at.folder / "x.npy", x)
        return at.folder / "x.npy"

    if backend == "jax":
        from jax.numpy import asarray

        def ours(it: NDArrayIter) -> Runner:
            def loop() -> None:
                for a, b in it:  # noqa: B007
                    pass
                finished((a, b))

            return clocked(loop)

        step = partial(_converted, asarray)
        libraries = [peers.grain(Indexed(len(x), read), size)]
    elif backend == "torch":
        from torch import from_numpy

        step = partial(_converted, from_numpy)
        libraries = tensor_peers(x, y, size)
    else:
        libraries = [*tensor_peers(x, y, size), peers.grain(Indexed(len(x), read), size)]
        libraries.append(peers.mxnet(at.stack, saved, size))
    by_hands = [Peer(_TAKE, by_hand(_take)), Peer(_BLOCKS, by_hand(_in_blocks))]
    return Race(work, len(x), _ours(x, y, size, backend=backend), by_hands + libraries, ours)


def images_on_threads(at: Setting) -> Race:
    y = data.labels(len(x := data.images()))
    others = [
        Peer(_TAKE, lambda: clocked(partial(_take, x, y, 128))),
        _index_select(x, y, 128),
    ]
    return Race(
        "images in memory, `num_workers=2`", len(x), _ours(x, y, 128, num_workers=2), others
    )


def transformed(work: str, size: int, at: Setting) -> Race:
    y = data.labels(len(x := data.table()))

    def doubled(arrays: dict[str, Any]) -> dict[str, Any]:
        return {**arrays, "data": arrays["data"] * 2}

    def by_hand() -> None:
        order = _rng.permutation(len(x))
        for start in range(0, len(x), size):
            rows = order[start : start + size]
            _a, _b = x.take(rows, 0) * 2, y.take(rows)

    in_blocks = clocked(partial(_in_blocks, x, y, size, lambda a, b: (a * 2, b)))
    others = [Peer(_TAKE, lambda: clocked(by_hand)), Peer(_BLOCKS, lambda: in_blocks)]
    return Race(work, len(x), _ours(x, y, size, transform=doubled), others)


def small(at: Setting) -> Race:
    """An epoch is five batches, so what counts is the cost of starting one."""
    x, y = data.table()[:150, :4].copy(), data.labels(150)

    def repeated(run: Runner) -> Runner:
        return lambda: sum(run() for _ in range(_SMALL_EPOCHS)) / _SMALL_EPOCHS

    others = [
        Peer(_TAKE, lambda: clocked(partial(_take, x, y, 32))),
        Peer(_BLOCKS, lambda: clocked(partial(_in_blocks, x, y, 32))),
        *tensor_peers(x, y, 32),
    ]
    others = [Peer(peer.name, lambda peer=peer: repeated(peer.runner())) for peer in others]
    return Race(
        "150 rows in memory", 150, _ours(x, y, 32), others, lambda it: repeated(whole(lambda: it))
    )


def _by_batch(name: str, dataset: Indexed, size: int) -> Peer:
    run = whole(lambda: map(dataset.read, peers.shuffled(len(dataset), size)))
    return Peer(name, lambda: run)


def csr(at: Setting) -> Race:
    matrix, size = data.sparse(100_000, 100), 256
    y = data.labels(matrix.shape[0])
    dataset = Indexed(len(y), lambda rows: (matrix[rows := np.asarray(rows)], y[rows]))
    by_row = Indexed(len(y), lambda row: (matrix[row], y[row]))
    # MXNet cannot hold a matrix of over 2 ** 31 cells, however sparse.
    others = [
        _by_batch("scipy's `A[rows]`", dataset, size),
        peers.torch_usual(by_row, size, collate_fn=peers.stacked_sparse),
        peers.torch_expert(dataset, size),
        peers.grain(dataset, size),
    ]
    return Race("CSR matrix in memory", len(y), _ours(matrix, y, size), others)


def densified(at: Setting) -> Race:
    matrix, y, size = data.sparse(20_000, 500), data.labels(20_000), 128
    dataset = Indexed(len(y), lambda rows: (matrix[rows].toarray(), y[rows]))
    build = _ours(matrix, y, size, dense=True, num_workers=2)
    others = [
        _by_batch("`A[rows].toarray()`", dataset, size),
        peers.grain(dataset, size, threads=2),
    ]
    return Race("CSR, `dense=True`, `num_workers=2`", len(y), build, others)


def ragged(at: Setting) -> Race:
    import torch

    rows, size = data.sequences(100_000), 64
    y = data.labels(len(rows))
    dataset = Indexed(len(y), lambda own: (loops.padded([rows[n] for n in own.tolist()]), y[own]))

    def collate(samples: list[Any]) -> Any:
        sequences, labels = zip(*samples, strict=True)
        return torch.nn.utils.rnn.pad_sequence(sequences, True), torch.tensor(labels)

    samples = list(zip(map(torch.from_numpy, rows), y.tolist(), strict=True))
    others = [
        _by_batch("filling a padded array", dataset, size),
        peers.torch_usual(samples, size, collate_fn=collate),
        peers.torch_expert(dataset, size),
        peers.grain(dataset, size),
    ]
    return Race("`Ragged` in memory", len(y), _ours(Ragged(rows), y, size), others)
