"""accelerate, given our iterators as they are, and the manual's loop for it."""

import json

import pytest

from ndbatch import NDArrayIter
from tests.loops.jobs import finished, torchrun
from tests.support import needs, same

pytestmark = needs("accelerate")

SCRIPT = """
import json, numpy as np, torch
from accelerate import Accelerator
from ndbatch import NDArrayIter
from tests.support import recipes

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
options = {"seed": 0, "backend": "torch", "num_parts": "auto", "device": accelerator.device}
it = NDArrayIter(np.eye(28, dtype="f4"), np.arange(28) % 2, 2, True, **options)
model, steps = torch.nn.Linear(28, 2), []
optimizer = torch.optim.SGD(model.parameters(), 1.0)
# Each row has a column of its own, so a gradient shows which rows it is from.
optimizer.register_step_pre_hook(
    lambda *_: steps.append(
        [model.weight.grad[0].nonzero().ravel().tolist(), optimizer.param_groups[0]["lr"]]
    )
)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
train = recipes("frameworks.md", "def train(", torch=torch)["train"]
train(accelerator, model, optimizer, scheduler, it, 2)
if accelerator.is_main_process:
    print(json.dumps(steps))
accelerator.end_training()
"""


def test_the_manuals_loop_steps_on_every_row_and_ends_with_its_schedule(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    rows, rates = zip(*json.loads(finished(torchrun("script.py"), tmp_path)[-1]), strict=True)
    assert list(map(len, rows)) == [12, 12, 4] * 2
    for epoch in (rows[:3], rows[3:]):
        assert sorted(row for step in epoch for row in step) == list(range(28))
    assert rates == pytest.approx([1 - step / 6 for step in range(6)])


def test_accelerate_takes_the_iterator_moves_its_batches_and_checkpoints_it(tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import find_batch_size, send_to_device

    accelerator, it = Accelerator(cpu=True), NDArrayIter(range(50), None, 12, True, backend="torch")
    assert accelerator.prepare(it) is it
    accelerator.register_for_checkpointing(it)
    moved = send_to_device(it.next(), "meta")
    assert moved.data[0].is_meta and moved.mask.is_meta and find_batch_size(moved.data) == 12
    accelerator.save_state(tmp_path)
    following = it.next().index
    accelerator.load_state(tmp_path)
    same(it.next().index, following)
