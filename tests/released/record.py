"""Record what an installed release does: `python -m tests.released.record`, with that release first
on the path. Records that exist are kept, since they are what users hold.
"""

import bisect
import itertools
import json
import sys
import tempfile
import warnings
from pathlib import Path

from ndbatch import NDArrayIter
from tests.released.inputs import INPUTS

ORDERS = Path(__file__).with_name("chunk_orders.json")
ARGUMENTS = {"batch_size": 7, "shuffle": "chunks", "last_batch_handle": "roll_over", "seed": 11}
LATER_PYTHON = ", from Python 3.12"


def key_of(name):
    """Up to 0.2, text is counted by `sys.getsizeof`, which gives less from Python 3.12 on."""
    return name + LATER_PYTHON * (name.startswith("text") and sys.version_info >= (3, 12))


def decks(inputs, buffer_bytes, **options):
    """Return the number of decks that an epoch is shuffled in, or 0 if it is shuffled whole."""
    with NDArrayIter(*inputs, **ARGUMENTS, buffer_bytes=buffer_bytes, **options) as it:
        return (it.state_dict()["windows"] or [0])[0]


def following(it):
    """Return the next batches' rows, and the first and last rows of a later epoch."""
    batches = [batch.index.tolist() for batch in itertools.islice(it.repeat(), 3)]
    it.set_epoch(5)
    return [*batches, it.idx[:7].tolist(), it.idx[-7:].tolist()]


def order(inputs):
    """The buffers at which the decks change tell of a row size that is one byte off."""
    steps = [
        bisect.bisect(range(2**25), False, key=lambda size, most=most: decks(inputs, size) <= most)
        for most in (0, 6, 13)
    ]
    counts = [[size, decks(inputs, size)] for step in steps if step for size in (step - 1, step)]
    options = {"buffer_bytes": steps[0] // 4, "num_parts": 2, "part_index": 1}
    with NDArrayIter(*inputs, **ARGUMENTS, **options) as it:
        it.set_epoch(1)
        it.next(), it.next()
        state = it.state_dict()
        return {"decks": counts, "options": options, "state": state, "next": following(it)}


def add(path, records):
    records |= json.loads(path.read_text()) if path.exists() else {}
    lines = (f"{json.dumps(key)}: {json.dumps(records[key])}" for key in sorted(records))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    warnings.simplefilter("ignore")
    for name, make in INPUTS.items():
        if not ORDERS.exists() or key_of(name) not in json.loads(ORDERS.read_text()):
            with tempfile.TemporaryDirectory() as folder:
                add(ORDERS, {key_of(name): order(make(Path(folder)))})


if __name__ == "__main__":
    main()
