"""The choice of where rows wait, from sizes alone."""

from dataclasses import replace

import numpy as np
import pytest

from ndbatch.reading.policy import Room, Sizes, Way, choose

GB, ROWS = 10**9, 10**8
TABLE = Sizes(all_bytes=10 * GB, row_bytes=100, span_rows=ROWS)
ROOM = Room(ROWS, memory=GB, scratch=50 * GB, page_cache=20 * GB)


@pytest.mark.parametrize(
    ("source", "room", "way"),
    [
        ({}, {"memory": 10 * GB}, Way.KEEP),
        ({"stable": False}, {"memory": 12 * GB}, Way.HOLD),
        ({}, {}, Way.KEEP_IN_SCRATCH),
        ({"wide": True}, {"page_cache": GB}, Way.KEEP_IN_SCRATCH),
        ({"single": False, "stable": False}, {"page_cache": GB}, Way.KEEP_IN_SCRATCH),
        ({}, {"page_cache": GB}, Way.PILES),
        ({"stable": False}, {}, Way.PILES),
        ({"watched": False}, {}, Way.PILES),
        ({}, {"scratch": 4 * GB}, Way.PILES),
        ({"span_rows": 1}, {}, Way.HOLD),
        ({"span_rows": 10**6}, {}, Way.HOLD),
        ({}, {"scratch": 0}, Way.HOLD),
        ({}, {"scratch": GB // 2}, Way.HOLD),
        ({"single": False}, {"scratch": 4 * GB}, Way.HOLD),
        ({"storable": False}, {}, Way.HOLD),
        ({"direct": True}, {}, Way.DIRECT),
        ({"direct": True, "wide": True}, {"page_cache": GB}, Way.DIRECT),
        ({"direct": True}, {"page_cache": GB}, Way.PILES),
    ],
)
def test_one_source_gets_the_way_that_the_manual_gives(source, room, way):
    assert choose([replace(TABLE, **source)], replace(ROOM, **room)).ways == (way,)


def test_small_labels_stay_in_memory_beside_data_that_cannot():
    labels = replace(TABLE, all_bytes=GB // 10, row_bytes=1)
    assert choose([TABLE, labels], ROOM).ways == (Way.KEEP_IN_SCRATCH, Way.KEEP)


@pytest.mark.parametrize("seed", range(20))
def test_what_is_kept_never_outgrows_the_room(seed):
    rng = np.random.default_rng(seed)
    sources = [
        Sizes(ROWS * int(n), int(n), int(rng.choice([1, ROWS])), stable=rng.random() < 0.8)
        for n in 2 ** rng.integers(0, 9, 6)
    ]
    room = Room(ROWS, *(GB * 2 ** rng.integers(0, 6, 3)).tolist())
    choice = choose(sources, room)
    for way, most, left in [
        (Way.KEEP, room.memory, choice.memory),
        (Way.KEEP_IN_SCRATCH, room.scratch, choice.scratch),
    ]:
        kept = [each for each, own in zip(sources, choice.ways, strict=True) if own is way]
        assert 0 <= left == most - sum(each.all_bytes for each in kept)
        assert all(each.stable for each in kept)
