"""`ndbatch.torch.DataLoader`: under each trainer, and by itself."""

import doctest
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import ndbatch
from ndbatch import NDArrayIter, Ragged
from tests.loops.jobs import finished, torchrun
from tests.support import Lazy, same

lightning = pytest.importorskip("lightning")

import torch  # noqa: E402

from ndbatch.torch import DataLoader  # noqa: E402
from tests.loops.trainers import (  # noqa: E402
    Lightning,
    X,
    in_memory,
    joined,
    of_samples,
    require_each_row_once,
    true_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("processes", [1, 2])
def test_each_row_is_counted_once_before_and_after_a_resume(processes, tmp_path):
    command = ["-m", "tests.loops.trainers", "Lightning", "Fabric", "Accelerate", "Transformers"]
    finished(torchrun(*command) if processes > 1 else [command], tmp_path, HF_HUB_OFFLINE="1")
    assert len([*tmp_path.glob("* is exact on rank *")]) == 4 * processes


def fitted(it, path=None, **options):
    door = Lightning()
    door.trainer(**options).fit(model := door.Model(), DataLoader(it), ckpt_path=path)
    return model


def steps_of(it, limit=None):
    return [(epoch, true_rows(batch)) for epoch in range(3) for batch in list(it)[:limit]]


def plain(size):
    return in_memory(size, seed=0, backend="torch", last_batch_handle="keep")


def saving(folder):
    saver = lightning.pytorch.callbacks.ModelCheckpoint
    each_step = saver(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    callbacks = [each_step, saver(folder, "end-{step}", save_top_k=-1)]
    return {"callbacks": callbacks, "enable_checkpointing": True}


@pytest.mark.parametrize("limit", [None, 2])
def test_the_epochs_are_the_plain_iterators(limit):
    assert fitted(in_memory(6, seed=0), limit_train_batches=limit).steps == steps_of(
        plain(6), limit
    )


def test_epochs_of_a_chosen_size_and_balance_resume_and_predict_every_row(tmp_path):
    def make(**options):
        return in_memory(4, seed=0, epoch_size=10, groups=np.arange(len(X)) < 3, **options)

    unbroken = fitted(make(), **saving(tmp_path))
    assert unbroken.steps == steps_of(make(backend="torch", last_batch_handle="keep"))
    assert fitted(make(), tmp_path / "step=4.ckpt").steps == unbroken.steps[4:]
    unbroken.predict_step = lambda batch, *_: batch.index
    found = Lightning().trainer().predict(unbroken, DataLoader(make()))
    same(torch.cat(found), np.arange(len(X)))


@pytest.mark.parametrize("make", [in_memory, of_samples])
def test_resuming_from_any_checkpoint_matches_an_unbroken_run(make, tmp_path):
    unbroken = fitted(make(6), **saving(tmp_path))
    # Mid-epoch, at an epoch's last batch, and at its end.
    for name in ("step=2", "step=4", "step=5", "step=8", "end-step=4", "end-step=8"):
        resumed = fitted(make(6), tmp_path / f"{name}.ckpt")
        assert resumed.steps == unbroken.steps[int(name[-1]) :], name
        assert torch.equal(resumed.layer.weight, unbroken.layer.weight)


@pytest.mark.parametrize("hindrance", ["frozen objects", "another thread"])
def test_a_model_with_a_schedule_resumes_wherever_its_trainer_is(hindrance, tmp_path):
    door = Lightning()

    class Scheduled(door.Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            if hindrance == "frozen objects":
                gc.freeze()
            return super().configure_optimizers()

    unbroken, model = fitted(plain(6), **saving(tmp_path)), Scheduled()
    path = tmp_path / "step=2.ckpt"
    fit = partial(door.trainer().fit, model, DataLoader(plain(6)), ckpt_path=path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit).result() if hindrance == "another thread" else fit()
    assert model.steps == unbroken.steps[2:]


@pytest.mark.parametrize("size", [2, 20])
def test_another_batch_size_is_exact_from_an_epochs_end_and_refused_mid_epoch(size, tmp_path):
    fitted(plain(6), **saving(tmp_path))
    later = [step for step in steps_of(plain(size)) if step[0]]
    assert fitted(plain(size), tmp_path / "end-step=4.ckpt").steps == later
    with pytest.raises(ValueError, match=r"would skip rows\. Keep batch_size"):
        fitted(plain(size), tmp_path / "step=2.ckpt")


def test_an_epoch_that_max_steps_has_cut_short_is_followed_by_whole_ones(tmp_path):
    fitted(plain(6), max_steps=2, **saving(tmp_path))
    path = tmp_path / "end-step=2.ckpt"
    assert fitted(plain(6), path).steps == steps_of(plain(6))[4:]
    with pytest.raises(ValueError, match=r"would skip rows\. Keep batch_size"):
        fitted(plain(2), path)


def test_an_epoch_that_a_limit_has_ended_may_be_followed_by_another_size(tmp_path):
    fitted(plain(6), limit_train_batches=2, **saving(tmp_path))
    later = [step for step in steps_of(plain(2)) if step[0]]
    assert fitted(plain(2), tmp_path / "end-step=2.ckpt").steps == later


def test_one_loader_for_two_loops_at_once_is_refused():
    door, loader = Lightning(), DataLoader(in_memory(4))
    door.trainer().fit(model := door.Model(), loader, loader)
    require_each_row_once([model.steps])
    with pytest.raises(RuntimeError, match="DataLoader of its own"):
        door.trainer(val_check_interval=2).fit(door.Model(), loader, loader)


def test_first_batches_that_are_taken_again_and_again_differ():
    loader = DataLoader(in_memory(8))
    assert len({tuple(true_rows(next(iter(loader)))) for _ in range(6)}) == 5  # One is a look.


def test_more_steps_go_on_from_where_max_steps_stopped(tmp_path):
    (trainer := (door := Lightning()).trainer(max_steps=2)).fit(door.Model(), DataLoader(plain(6)))
    trainer.save_checkpoint(path := tmp_path / "stopped.ckpt")
    resumed = [rows for _, rows in fitted(plain(6), path, max_steps=8).steps]
    assert resumed[:2] == [rows for _, rows in steps_of(plain(6))[2:4]]
    assert sorted(joined(resumed[2:])) == list(range(len(X)))
    with pytest.raises(ValueError, match=r"would skip rows\. Keep batch_size"):
        fitted(plain(2), path, max_steps=8)


def test_batches_are_moved_and_cast():
    (batch,) = DataLoader(NDArrayIter(X, Ragged([[1]] * len(X)), len(X)))
    moved = lightning.fabric.utilities.move_data_to_device(batch, torch.device("meta"))
    assert all(t.is_meta for t in (*moved, moved.index, moved.mask, *moved.lengths.values()))
    assert fitted(in_memory(6), precision="64-true").layer.weight.dtype == torch.float64


def test_the_docstrings_example_runs():
    assert doctest.testmod(ndbatch.torch) == (0, 2)


def test_each_loader_has_its_own_position_which_a_pickle_keeps():
    first, second = DataLoader(it := in_memory(6, seed=0)), DataLoader(it)
    next(iter(first))
    assert steps_of(second) == steps_of(plain(6)) and it.state_dict()["position"] == 0
    assert pickle.loads(pickle.dumps(first)).state_dict() == first.state_dict()
    second.load_state_dict(first.state_dict())
    assert list(map(true_rows, second)) == list(map(true_rows, plain(6)))[1:]


def test_a_plain_iterators_state_loads_as_lightning_saved_it_before_there_was_this_loader():
    (it := in_memory(6, seed=0, backend="torch")).set_epoch(2), it.next()
    (loader := DataLoader(in_memory(6))).load_state_dict(it.state_dict())
    loop = iter(loader)
    loader.sampler.set_epoch(2)
    assert list(map(true_rows, loop)) == list(map(true_rows, it))


@pytest.mark.parametrize("change", [{"trainer_epoch": 3}, {"epoch": None}, {"position": 99}])
def test_a_malformed_state_is_refused_and_changes_nothing(change):
    state = (loader := DataLoader(in_memory(6))).state_dict()
    with pytest.raises(ValueError, match="Pass what state_dict"):
        loader.load_state_dict(state | {"epoch": 4} | change)
    assert loader.state_dict() == state


def test_set_epoch_never_goes_back():
    loader, orders = DataLoader(in_memory(len(X))), set()
    for epoch in (0, 0, 5, 1, 5, 6, 7):
        loader.sampler.set_epoch(epoch)
        orders |= {tuple(true_rows(batch)) for _ in range(2) for batch in loader}
    assert len(orders) == 14


def test_with_no_seed_the_order_follows_lightnings(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert steps_of(DataLoader(in_memory(21))) == steps_of(in_memory(21, seed=7, backend="torch"))


def test_a_read_that_fails_does_not_end_the_epoch():
    loop = iter(DataLoader(NDArrayIter(rows := Lazy(X, 20, OSError("bad")), None, 21)))
    with pytest.raises(OSError, match="bad"):
        next(loop)
    rows.bad = None
    same(next(loop).data[0], X)


@pytest.mark.parametrize(
    ("it", "options", "message"),
    [
        (X, {}, "Pass an ndbatch.NDArrayIter"),
        (in_memory(4, last_batch_handle="roll_over"), {}, "counts the batches once"),
        (in_memory(4), {"batch_size": 4}, "Give the iterator its batch_size"),
        (in_memory(4), {"sampler": range(3)}, "Give the iterator its batch_size"),
        (in_memory(4), {"collate_fn": "dict"}, "collate_fn"),
    ],
)
def test_what_cannot_be_exact_is_refused(it, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DataLoader(it, **options)


def test_a_hand_written_loop_sets_the_epoch_of_a_plain_iterator_beside_lightning():
    for it in (plain(6), of_samples(6)):
        it.sampler.set_epoch(2)
        assert it.epoch == 2


def test_torch_does_not_seed_us():
    def order():
        torch.manual_seed(0)
        return ndbatch.DataLoader(range(50), 50, True).next().tolist()

    assert order() != order()


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("parts", [None, "auto"])
def test_an_iterator_that_torchs_workers_inherit_is_refused_and_their_own_is_not(parts):
    class Wrapped(torch.utils.data.IterableDataset):
        it = NDArrayIter([0, 1], num_parts=parts)

        def __iter__(self):
            own = NDArrayIter([torch.utils.data.get_worker_info().id])
            return (batch.data[0] for batch in (own if self.it is None else self.it))

    with pytest.raises(RuntimeError, match=r"each would give every row.*torch\.DataLoader\(it\)"):
        list(torch.utils.data.DataLoader(Wrapped(), None, num_workers=2))
    Wrapped.it = None
    same(np.concatenate([*torch.utils.data.DataLoader(Wrapped(), None, num_workers=2)]), [0, 1])
