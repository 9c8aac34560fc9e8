"""States and orders of `shuffle="chunks"`, as version 0.1.0 recorded them."""

import json

import pytest

from ndbatch import NDArrayIter
from tests.released.inputs import INPUTS
from tests.released.record import ARGUMENTS, ORDERS, decks, following, key_of

RECORDS = json.loads(ORDERS.read_text())


@pytest.mark.parametrize("name", INPUTS)
def test_a_released_state_gives_the_batches_saved_with_it(name, tmp_path):
    record, inputs = RECORDS[key_of(name)], INPUTS[name](tmp_path)
    with NDArrayIter(*inputs, **ARGUMENTS, **record["options"]) as it:
        it.load_state_dict(record["state"])
        saved = it.state_dict() | {"format": 1}  # Format 2 adds a key for joined files.
        assert {key: saved[key] for key in record["state"]} == record["state"]
        assert following(it) == record["next"]


@pytest.mark.parametrize("name", INPUTS)
def test_the_decks_change_at_the_released_buffer_sizes(name, tmp_path):
    counts, inputs = RECORDS[key_of(name)]["decks"], INPUTS[name](tmp_path)
    assert [[size, decks(inputs, size)] for size, _ in counts] == counts
