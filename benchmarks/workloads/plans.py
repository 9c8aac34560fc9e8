"""What resuming and parts cost, on 10^9 rows that take no memory."""

from __future__ import annotations

import itertools
import json
from functools import partial

import numpy as np

from benchmarks.race import Peer, Race, Runner, Setting, whole
from ndbatch import NDArrayIter

_SIZE, _BATCHES = 256, 2000


def _build(**options: int) -> partial[NDArrayIter]:
    x = np.broadcast_to(np.float32(0), (10**9, 8))
    return partial(NDArrayIter, x, x[:, 0], _SIZE, True, seed=0, **options)


def resume(at: Setting) -> Race:
    """Building an iterator and taking a batch: the last after a load, against the first."""
    build = _build()
    batches = len(build()) - 1
    text = json.dumps({**build().state_dict(), "position": batches * _SIZE, "batches": batches})
    assert len(text) < 1000

    def resumed() -> NDArrayIter:
        it = build()
        it.load_state_dict(json.loads(text))
        return it

    fresh = whole(lambda: [build().next()])
    work = f"resume at the last batch ({len(text)} bytes)"
    others = [Peer("a fresh start", lambda: fresh)]
    return Race(work, _SIZE, resumed, others, lambda _: whole(resumed))


def parts(count: int, at: Setting) -> Race:
    """One rank's first batches, against those of a run on one part."""

    def opening(it: NDArrayIter) -> Runner:
        return whole(lambda: itertools.islice(it, _BATCHES))

    build, alone = _build(num_parts=count, part_index=count - 1), opening(_build()())
    others = [Peer("one part", lambda: alone)]
    return Race(f"one of {count:,} parts", _SIZE * _BATCHES, build, others, opening)
