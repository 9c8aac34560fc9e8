"""Random patches of compressed volumes that are four times the buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import h5py
import numpy as np

import ndbatch
from benchmarks.race import Peer, Race, Runner, Setting, whole

_SIDE, _BATCH, _EPOCH, _CHUNK = 64, 4, 1000, (32, 64, 64)
_SHAPES = [(192, 256, 224), (256, 200, 256), (160, 288, 240), (224, 224, 224)] * 2
#: Those of the values and of the labels, in all the files.
CHUNKS = sum(2 * int(np.prod(-(-np.array(shape) // _CHUNK))) for shape in _SHAPES)


class _Scans:
    """A torch dataset of random patches. Each worker keeps its files open, with a chunk cache."""

    def __init__(self, paths: tuple[str, ...], count: int, cache_bytes: int) -> None:
        self._paths, self._count, self._cache_bytes = paths, count, cache_bytes
        self._open: list[Any] = []

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._open:
            self._rng, cache = np.random.default_rng(), {"rdcc_nbytes": self._cache_bytes}
            files = [h5py.File(path, rdcc_nslots=10_007, **cache) for path in self._paths]
            self._open = [(file["raw"], file["label"]) for file in files]
        raw, label = self._open[index % len(self._open)]
        corner = self._rng.integers(np.subtract(raw.shape, _SIDE - 1)).tolist()
        box = tuple(slice(low, low + _SIDE) for low in corner)
        return raw[box], label[box]


def _sliced(volumes: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[Any]:
    """Each patch is copied once, straight into its batch."""
    rng = np.random.default_rng()
    scans = rng.integers(len(volumes), size=_EPOCH)
    corners = rng.integers(np.array([raw.shape for raw, _ in volumes])[scans] - _SIDE + 1)
    drawn = zip(scans.tolist(), corners.tolist(), strict=True)
    for _ in range(_EPOCH // _BATCH):
        batch = [np.empty((_BATCH, *[_SIDE] * 3), each.dtype) for each in volumes[0]]
        for place, (scan, (z, y, x)) in enumerate(itertools.islice(drawn, _BATCH)):
            for out, volume in zip(batch, volumes[scan], strict=True):
                out[place] = volume[z : z + _SIDE, y : y + _SIDE, x : x + _SIDE]
        yield batch


def patches(at: Setting) -> Race:
    rng, loaded = np.random.default_rng(0), []
    for number, shape in enumerate(_SHAPES):
        label = np.kron(rng.integers(4, size=np.divide(shape, 8).astype(int)), np.ones((8, 8, 8)))
        values = label * 50 + rng.integers(16, size=shape)
        loaded.append((values.astype("f4"), label.astype("u1")))
        with h5py.File(at.folder / f"{number}.h5", "w") as file:
            for key, values in zip(("raw", "label"), loaded[-1], strict=True):
                file.create_dataset(key, data=values, chunks=_CHUNK, compression=1)
    room = sum(each.nbytes for pair in loaded for each in pair) // 4
    views = [ndbatch.open_array(at.folder / "*.h5", key, axis=None) for key in ("raw", "label")]
    cut = [each.patches((_SIDE,) * 3, stride=1) for each in views]

    def by_h5py() -> Runner:
        import torch

        # A tenth of an epoch. The workers' caches together have our buffer.
        scans = _Scans(views[0].paths, _EPOCH // 10, room // (2 * 2 * len(_SHAPES)))
        loader = torch.utils.data.DataLoader(scans, _BATCH, num_workers=2, persistent_workers=True)
        (run := whole(lambda: loader))()
        return lambda: 10 * run()

    others = [
        Peer("torch's loader over h5py", by_h5py),
        Peer("numpy, with all volumes in memory", lambda: whole(partial(_sliced, loaded))),
    ]
    options = {"epoch_size": _EPOCH, "groups": "segments", "buffer_bytes": room}
    build = partial(ndbatch.NDArrayIter, *cut, _BATCH, True, **options)
    return Race("64³ patches of gzip volumes, later epochs", _EPOCH, build, others, None, room)
