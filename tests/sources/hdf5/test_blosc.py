"""Decoding many blosc chunks as one frame gives the bytes of decoding each, or declines."""

import numpy as np
import pytest

from ndbatch.storage import codecs
from tests.support import same

imagecodecs = pytest.importorskip("imagecodecs")


def together(chunks, size):
    out = np.zeros((len(chunks), size), np.uint8)
    return out if codecs.blosc_as_one_frame(chunks, out) else None


@pytest.mark.parametrize("seed", range(12))
def test_damage_is_never_let_through_where_a_single_chunk_would_fail(seed):
    rng, one_by_one = np.random.default_rng(seed), codecs.from_imagecodecs("blosc")
    options = {
        "compressor": str(rng.choice(["lz4", "blosclz", "zstd"])),
        "shuffle": int(rng.integers(3)),
        "typesize": int(rng.choice([1, 4, 8, 32])),
        "blocksize": int(rng.choice([0, 4096])),
    }
    plain = rng.integers(0, 4, (5, 2048), np.uint8).repeat(8, 1)
    chunks = [imagecodecs.blosc_encode(line.tobytes(), 5, **options) for line in plain]
    same(together(chunks, size := plain.shape[1]), plain)
    for _ in range(100):
        damaged = list(map(bytearray, chunks))
        victim = damaged[rng.integers(5)]
        if rng.random() < 0.2:
            del victim[rng.integers(1, len(victim)) :]
            victim[12:16] = len(victim).to_bytes(4, "little")  # As blosc's header would have it.
        else:
            victim[rng.integers(min(len(victim), rng.choice([40, 9999])))] ^= 1 << rng.integers(8)
        if (found := together(damaged, size)) is not None:
            assert found.tobytes() == b"".join(one_by_one(size, damaged))
