"""Workloads whose data is in memory."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks import data, peers
from benchmarks.limits import memcpy_seconds
from benchmarks.peers import EXPERT, GRAIN, TORCH, Indexed
from benchmarks.race import Race, Runner, Setting, whole
from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged

_rng = np.random.default_rng(0)


def _ours(source: Any, size: int, **options: Any) -> Callable[..., NDArrayIter]:
    return partial(NDArrayIter, source, None, size, True, "keep", **options)


def _tensor_peers(x: np.ndarray, size: int) -> dict[str, Runner]:
    import torch

    tensor = torch.from_numpy(x)
    by_batch = Indexed(
        len(x), lambda rows: tensor.index_select(0, torch.from_numpy(np.array(rows)))
    )
    return {
        TORCH: peers.torch_usual(torch.utils.data.TensorDataset(tensor), size),
        EXPERT: peers.torch_expert(by_batch, size),
    }


def dense(
    work: str, make: Callable[[], np.ndarray], size: int, at: Setting, backend: str = "numpy"
) -> Race:
    x = np.concatenate([make()] * at.scale)
    starts, libraries, ours = range(0, len(x), size), {}, None

    # Each runs its loop itself, since a generator would slow it down.
    def bare() -> tuple[()]:
        order = _rng.permutation(len(x))
        for start in starts:
            batch = x.take(order[start : start + size], 0)  # noqa: F841
        return ()

    def converted() -> tuple[()]:
        order = _rng.permutation(len(x))
        for start in starts:
            batch = convert(x.take(order[start : start + size], 0))
        return batch.block_until_ready()[:0] if backend == "jax" else ()

    name, target = "`take` loop", 1.0
    if backend == "jax":
        import jax

        convert, name, target = jax.numpy.asarray, "`take`, `jnp.asarray`", 1.5
        libraries[GRAIN] = peers.grain(Indexed(len(x), lambda rows: convert(x.take(rows, 0))), size)

        def ours(it: NDArrayIter) -> Runner:
            def epoch() -> Any:
                for batch in it:  # noqa: B007
                    pass
                return batch.data[0].block_until_ready()[:0]

            return whole(epoch)

    elif backend == "torch":
        import torch

        convert, name, target = torch.from_numpy, "`take`, `from_numpy`", 0.9
        libraries = _tensor_peers(x, size)
    else:
        libraries = _tensor_peers(x, size)
        libraries[GRAIN] = peers.grain(Indexed(len(x), partial(x.take, axis=0)), size)
        if x.size * 4 < 2**31:  # MXNet holds several float32 copies.
            np.save(at.folder / "x.npy", x)
            libraries |= peers.mxnet(at.stack, at.folder / "x.npy", size)
    reference = whole(bare if backend == "numpy" else converted)
    build, limit = _ours(x, size, backend=backend), ("memcpy", partial(memcpy_seconds, x.nbytes))
    return Race(work, len(x), build, name, reference, target, libraries, ours=ours, limit=limit)


def csr(at: Setting) -> Race:
    matrix, size = data.sparse(100_000 * at.scale, 100), 256
    rows = matrix.shape[0]
    dataset = Indexed(rows, matrix.__getitem__)
    # MXNet cannot hold a matrix of over 2 ** 31 cells, however sparse.
    libraries = {
        TORCH: peers.torch_usual(dataset, size, collate_fn=scipy.sparse.vstack),
        EXPERT: peers.torch_expert(dataset, size),
        GRAIN: peers.grain(dataset, size),
    }
    reference = whole(lambda: map(matrix.__getitem__, peers.shuffled(rows, size)))
    limit = ("memcpy", partial(memcpy_seconds, 8 * matrix.nnz))
    build = _ours(matrix, size)
    return Race("CSR", rows, build, "scipy `A[rows]`", reference, 1.7, libraries, 21, limit=limit)


def ragged(at: Setting) -> Race:
    import torch

    rows, size = data.sequences(100_000 * at.scale), 64

    def filled(numbers: Any) -> np.ndarray:
        chosen = [rows[number] for number in numbers]
        batch = np.zeros((len(chosen), max(map(len, chosen))), np.int32)
        for place, row in enumerate(chosen):
            batch[place, : len(row)] = row
        return batch

    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    libraries = {
        TORCH: peers.torch_usual(list(map(torch.from_numpy, rows)), size, collate_fn=pad),
        EXPERT: peers.torch_expert(Indexed(len(rows), filled), size),
        GRAIN: peers.grain(Indexed(len(rows), lambda numbers: filled(numbers.tolist())), size),
    }
    reference = whole(lambda: (filled(b.tolist()) for b in peers.shuffled(len(rows), size)))
    limit = ("memcpy", partial(memcpy_seconds, len(rows) * 200 * 4))
    build = _ours(Ragged(rows), size)
    return Race(
        "`Ragged`", len(rows), build, "fill loop", reference, 2.5, libraries, 21, limit=limit
    )


def array_dataset(at: Setting) -> Race:
    x = np.concatenate([data.table()] * at.scale)
    libraries = _tensor_peers(x, 256)
    build = partial(DataLoader, ArrayDataset(x), 256, True, backend="torch")
    reference, limit = libraries.pop(TORCH), ("memcpy", partial(memcpy_seconds, x.nbytes))
    return Race("`ArrayDataset`", len(x), build, "torch", reference, 20, libraries, 9, limit=limit)


def jpeg(work: str, threads: bool, at: Setting) -> Race:
    from PIL import Image

    files, size = data.jpegs(2048) * at.scale, 64

    def decoded(file: bytes) -> np.ndarray:
        return np.array(Image.open(io.BytesIO(file)))

    def build(num_workers: int = 2) -> DataLoader:
        dataset = ArrayDataset(files).transform(decoded)
        return DataLoader(
            dataset, size, True, num_workers=num_workers, thread_pool=threads, backend="torch"
        )

    import torch

    samples = Indexed(len(files), lambda number: decoded(files[number]))
    loader = torch.utils.data.DataLoader(
        samples, size, True, num_workers=2, persistent_workers=True
    )
    reference = whole(lambda: loader)  # Whole, or its workers would run on into our turn.
    reference()
    batches = Indexed(len(files), lambda numbers: np.stack([samples[n] for n in numbers]))
    libraries = {GRAIN: peers.grain(batches, size, threads=2)}
    return Race(work, len(files), build, "torch", reference, 1, libraries, 11, waits=True)
