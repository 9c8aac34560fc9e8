"""States and orders of `shuffle="chunks"`, as version 0.1.0 recorded them."""

import json

import pytest

from ndbatch import NDArrayIter
from tests.released.inputs import INPUTS
from tests.released.record import ARGUMENTS, LATER_PYTHON, ORDERS, decks, following

RECORDS = json.loads(ORDERS.read_text())


@pytest.mark.parametrize("name", INPUTS)
def test_a_released_state_gives_the_batches_saved_with_it(name, tmp_path):
    record, inputs = RECORDS[name], INPUTS[name](tmp_path)
    with NDArrayIter(*inputs, **ARGUMENTS, **record["options"]) as it:
        it.load_state_dict(record["state"])
        saved = it.state_dict() | {"format": 1}  # Format 2 adds a key for joined files.
        assert {key: saved[key] for key in record["state"]} == record["state"]
        assert following(it) == record["next"]


@pytest.mark.parametrize("name", INPUTS)
def test_the_decks_change_at_the_released_buffer_sizes(name, tmp_path):
    counts, inputs = RECORDS[name]["decks"], INPUTS[name](tmp_path)
    assert [[size, decks(inputs, size)] for size, _ in counts] == counts


@pytest.mark.parametrize("name", [name for name in INPUTS if name.startswith("text")])
def test_a_state_of_text_saved_under_a_later_python_finishes_its_epoch(name, tmp_path):
    record, inputs = RECORDS[name + LATER_PYTHON], INPUTS[name](tmp_path)
    with NDArrayIter(*inputs, **ARGUMENTS, **record["options"]) as it:
        own = it.state_dict()
        for _ in range(2):  # A state that is saved again names the same chunks.
            it.load_state_dict(record["state"])
            it.load_state_dict(it.state_dict())
            assert following(it)[:3] == record["next"][:3]
            it.load_state_dict(own)
