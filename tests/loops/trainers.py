"""Each of torch's trainers, run for real: `python -m tests.loops.trainers NAME...`, on every rank.

A trainer's `fit` returns this rank's steps, each as its epoch and its true rows. It leaves a
checkpoint after the first step of epoch 1, and with `resume` it starts from that.
"""

import itertools
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import ndbatch

torch = pytest.importorskip("torch")

from ndbatch.torch import DataLoader  # noqa: E402

ROWS, EPOCHS = 21, 3
X = np.arange(ROWS, dtype="f4")[:, None]
WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
PLACES = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}


def in_memory(size, shuffle=True, **options):
    return ndbatch.NDArrayIter({"x": X}, None, size, shuffle, **options)


def in_a_file(size):
    if not (path := Path(f"{RANK}.h5")).exists():
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=X, chunks=(2, 1), compression="gzip")
    return ndbatch.NDArrayIter({"x": ndbatch.open_hdf5(path, "x")}, None, size, True, seed=5)


def of_samples(size):
    return ndbatch.DataLoader([{"x": row} for row in X], size, True, num_workers=1)


# On two ranks the last step has 5 rows at size 4, and one row at sizes 1 and 5.
INPUTS = {
    "unseeded": lambda: in_memory(4),
    "a row at a time": lambda: in_memory(1),
    "auto": lambda: in_memory(5, seed=1, num_parts="auto"),
    "HDF5": lambda: in_a_file(4),
}


def true_rows(batch):
    rows = batch["x"][:, 0].long()
    return (rows[batch.mask] if hasattr(batch, "mask") else rows).tolist()


def joined(lists):
    return [each for items in lists for each in items]


def of_all_ranks(value):
    every = [value] * WORLD
    if WORLD > 1:
        torch.distributed.all_gather_object(every, value)
    return every


def middle(loader):
    """The number of steps after which a checkpoint is saved."""
    return len(loader) + 1


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.001)


class Lightning:
    def __init__(self):
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.steps = torch.nn.Linear(1, 1), []

            def training_step(self, batch, _):
                self.steps.append((self.current_epoch, true_rows(batch)))
                return self.layer(batch["x"]).mean()

            def validation_step(self, batch, _):
                x = batch["x"]
                self.log("mean", x.mean(), batch_size=float(len(x)), sync_dist=True)

            test_step = validation_step

            def predict_step(self, batch, _):
                return batch["x"][:, 0].tolist()

            def configure_model(self):
                pass

            def configure_optimizers(self):
                return sgd(self)

        self.Model, self.library = Model, lightning

    def trainer(self, **options):
        quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
        usual = {**PLACES, "max_epochs": EPOCHS, **dict.fromkeys(quiet, False)}
        return self.library.Trainer(**usual | options)

    def fit(self, it, folder, resume, kind=None):
        class Saving(self.library.pytorch.callbacks.ModelCheckpoint):
            def on_train_batch_end(self, trainer, *rest):
                if trainer.global_step == middle(trainer.train_dataloader):
                    super().on_train_batch_end(trainer, *rest)

        saving = Saving(folder, "middle", every_n_train_steps=1)
        trainer = self.trainer(callbacks=[saving], enable_checkpointing=True)
        path, validation = folder / "middle.ckpt" if resume else None, in_memory(4, False)
        trainer.fit(
            model := (kind or self.Model)(), DataLoader(it), DataLoader(validation), ckpt_path=path
        )
        return model.steps

    def predict(self, it):
        return joined(self.trainer().predict(self.Model(), DataLoader(it)))

    def check_means_have_no_filler(self):
        for run, size in itertools.product(("validate", "test"), (4, 5)):
            loader = DataLoader(in_memory(size, False))
            (result,) = getattr(self.trainer(), run)(self.Model(), loader, verbose=False)
            assert result["mean"] == pytest.approx(X.mean())

    def check_prediction_writers_are_told_the_rows(self):
        class Writer(self.library.pytorch.callbacks.BasePredictionWriter):
            def write_on_batch_end(self, trainer, model, prediction, indices, *_):
                told.append(prediction == list(indices))

        told = []
        self.trainer(callbacks=[Writer()]).predict(self.Model(), DataLoader(in_memory(4)))
        assert told and all(told)

    def check_a_cycled_loader_never_repeats_an_order(self):
        class Paired(self.Model):
            def training_step(self, batch, number):
                return super().training_step(batch["short"], number)

        def orders(*saving, path=None):
            loaders = {"long": in_memory(8 // WORLD), "short": in_memory(ROWS)}
            trainer = self.trainer(callbacks=list(saving), enable_checkpointing=bool(saving))
            loaders = {name: DataLoader(it) for name, it in loaders.items()}
            trainer.fit(model := Paired(), loaders, ckpt_path=path)
            return [tuple(rows) for _, rows in model.steps]

        saving = self.library.pytorch.callbacks.ModelCheckpoint
        steps = saving("cycled", "{step}", every_n_train_steps=1, save_top_k=-1)
        unbroken = orders(steps, saving("cycled", "{epoch}", save_top_k=-1))
        assert len(set(unbroken)) == 9
        for name, done in {"epoch=0": 3, "step=3": 3, "step=4": 4, "step=5": 5}.items():
            assert orders(path=f"cycled/{name}.ckpt") == unbroken[done:], name

    def check_a_look_on_one_rank_and_a_schedule_leave_epochs_and_resumes_exact(self):
        class Curious(self.Model):
            def on_train_start(self):
                RANK or next(iter(self.trainer.train_dataloader))

            on_train_epoch_start = on_train_start

            def configure_optimizers(self):
                assert self.trainer.estimated_stepping_batches
                return sgd(self)

        steps = self.fit(in_memory(4), Path("curious"), False, Curious)
        require_each_row_once(of_all_ranks(steps))
        assert (
            self.fit(in_memory(4), Path("curious"), True, Curious) == steps[len(steps) // 3 + 1 :]
        )

    def check_a_hand_written_loop_is_exact_after_one_rank_has_read_more(self):
        loader, steps = DataLoader(in_memory(4, seed=0, num_parts="auto")), []
        for epoch in range(EPOCHS):
            RANK or list(loader)
            loader.sampler.set_epoch(epoch)
            steps += [(epoch, true_rows(batch)) for batch in loader]
        require_each_row_once(of_all_ranks(steps))

    def check_overfitting_has_the_same_rows_in_each_epoch(self):
        self.trainer(overfit_batches=1).fit(model := self.Model(), DataLoader(in_memory(4)))
        assert len(model.steps) == EPOCHS and len({tuple(rows) for _, rows in model.steps}) == 1

    def check_rows_are_never_divided_twice(self):
        own = {"num_parts": 1, "seed": 0}
        trainer = self.trainer(use_distributed_sampler=False, max_epochs=1)
        trainer.fit(model := self.Model(), DataLoader(in_memory(4, **own)))
        assert sorted(joined(rows for _, rows in model.steps)) == list(range(ROWS))
        if WORLD > 1:
            with pytest.raises(ValueError, match="use_distributed_sampler=False"):
                self.trainer().fit(self.Model(), DataLoader(in_memory(4, **own)))

    def check_ranks_that_share_a_model_get_the_same_rows(self):
        if WORLD > 1:
            mesh = {"data_parallel_size": 1, "tensor_parallel_size": 2}
            strategy = self.library.pytorch.strategies.ModelParallelStrategy(**mesh)
            loader = DataLoader(in_memory(4, seed=0, num_parts="auto"))
            self.trainer(strategy=strategy).fit(model := self.Model(), loader)
            assert of_all_ranks(model.steps) == [model.steps] * 2
            require_each_row_once([model.steps])

    def check_plain_iterators_refuse_to_repeat_rows(self):
        for run in ("fit", "validate", "test", "predict"):
            with pytest.raises(TypeError, match=r"ndbatch\.torch\.DataLoader"):
                getattr(self.trainer(), run)(self.Model(), in_memory(4, False, num_parts="auto"))
        if WORLD > 1:
            for start in (list, next, lambda it: next(it.repeat())):
                with pytest.raises(RuntimeError, match=r"'auto'.*num_parts=1.*torch\.DataLoader"):
                    start(in_memory(4))
        own_sampler = ndbatch.DataLoader(X, 4, sampler=range(4))
        assert len(list(own_sampler)) == 1 and len(ndbatch.view(X).read()) == ROWS
        assert len(list(DataLoader(in_memory(4)))) == 6  # No trainer has taken it.


class Fabric:
    def __init__(self):
        import lightning

        self.fabric = lightning.Fabric(**PLACES)
        self.fabric.launch()

    def fit(self, it, folder, resume):
        fabric, steps = self.fabric, []
        model, loader = (
            fabric.setup(torch.nn.Linear(1, 1)),
            fabric.setup_dataloaders(DataLoader(it)),
        )
        state, count = {"loader": loader, "steps": 0}, len(loader)
        if resume:
            fabric.load(folder / "middle.ckpt", state)
        for epoch in range(state["steps"] // count, EPOCHS):
            for batch in loader:
                fabric.backward(model(batch["x"]).mean())
                steps.append((epoch, true_rows(batch)))
                state["steps"] += 1
                if state["steps"] == count + 1:
                    fabric.save(folder / "middle.ckpt", state)
        return steps

    def predict(self, it):
        return joined(map(true_rows, self.fabric.setup_dataloaders(DataLoader(it))))


class Accelerate:
    def __init__(self, **options):
        import accelerate

        config = accelerate.DataLoaderConfiguration(**options)
        self.accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)

    def fit(self, it, folder, resume):
        accelerator, steps = self.accelerator, []
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(it))
        for epoch in range(resume, EPOCHS):
            loader.set_epoch(epoch)
            rest = accelerator.skip_first_batches(loader, 1) if resume and epoch == 1 else loader
            for batch in rest:
                accelerator.backward(model(batch["x"]).mean())
                steps.append((epoch, true_rows(batch)))
        return steps

    def predict(self, it):
        accelerator, found = self.accelerator, []
        for batch in accelerator.prepare(DataLoader(it)):
            found += accelerator.gather_for_metrics(batch["x"][:, 0]).tolist()
        return found[RANK::WORLD]

    def check_its_other_ways_to_deal(self):
        for options in ({"split_batches": True}, {"even_batches": False}):
            loader = Accelerate(**options).accelerator.prepare(DataLoader(in_memory(4)))
            steps = [(epoch, true_rows(batch)) for epoch in range(EPOCHS) for batch in loader]
            require_each_row_once(of_all_ranks(steps))

    def check_named_epochs_keep_their_orders_whatever_else_is_read(self):
        expected = self.fit(in_memory(2), None, False)
        for extra in (1, 3, None):
            loader, steps = self.accelerator.prepare(DataLoader(in_memory(2))), []
            for epoch in range(EPOCHS):
                RANK or list(itertools.islice(loader, extra))
                loader.set_epoch(epoch)
                steps += [(epoch, true_rows(batch)) for batch in loader]
            assert steps == expected, extra

    def check_loops_that_are_left_early_get_new_orders(self):
        loader = self.accelerator.prepare(DataLoader(in_memory(2)))
        assert len({tuple(joined(map(true_rows, itertools.islice(loader, 3)))) for _ in "abc"}) == 3

    def check_dispatching_is_refused(self):
        if WORLD == 1:
            loader = Accelerate(dispatch_batches=True).accelerator.prepare(DataLoader(in_memory(4)))
            with pytest.raises(ValueError, match="Leave them off"):
                list(loader)

    def check_discard_has_no_filler(self):
        loader = self.accelerator.prepare(DataLoader(in_memory(4, last_batch_handle="discard")))
        batches = list(loader)
        assert len(batches) == len(loader) == ROWS // (4 * WORLD)
        assert all(batch.mask.all() for batch in batches)

    def check_a_state_is_refused_with_the_way_to_resume(self):
        list(self.accelerator.prepare(loader := DataLoader(in_memory(4))))
        with pytest.raises(ValueError, match="skip_first_batches"):
            loader.state_dict()


class Transformers:
    def trainer(self, it, folder, steps):
        import transformers

        class Model(torch.nn.Linear):
            def forward(self, x, mask):
                if self.training:
                    steps.append((int(trainer.state.epoch), x[mask, 0].long().tolist()))
                return {"loss": super().forward(x).mean(), "rows": x[:, 0]}

        class Trainer(transformers.Trainer):
            def get_train_dataloader(self, _=None):
                loader = DataLoader(it, lambda batch: {**batch, "mask": batch.mask})
                return self.accelerator.prepare(loader)

            get_test_dataloader = get_train_dataloader

        class Saving(transformers.TrainerCallback):
            def on_step_end(self, _, state, control, train_dataloader, **rest):
                control.should_save = state.global_step == middle(train_dataloader)

        options = {"use_cpu": True, "disable_tqdm": True, "num_train_epochs": EPOCHS}
        options |= {"ddp_backend": "gloo"} if WORLD > 1 else {}
        given = transformers.TrainingArguments(str(folder), save_strategy="no", **options)
        trainer = Trainer(Model(1, 1), given, train_dataset=range(ROWS), callbacks=[Saving()])
        return trainer

    def fit(self, it, folder, resume):
        self.trainer(it, folder, steps := []).train(resume_from_checkpoint=resume)
        return steps

    def predict(self, it):
        outputs = self.trainer(it, "predicted", []).predict(range(ROWS)).predictions
        return (outputs[-1] if isinstance(outputs, tuple) else outputs).tolist()[RANK::WORLD]


def require_each_row_once(ranks):
    orders = [[r for steps in ranks for e, rows in steps if e == n for r in rows] for n in range(3)]
    assert [sorted(order) for order in orders] == [list(range(ROWS))] * EPOCHS, orders
    assert len(set(map(tuple, orders))) == EPOCHS


def run(name):
    trainer = globals()[name]()
    # A batch of samples has no mask, by which to know the rows that accelerate adds.
    samples = {"samples": lambda: of_samples(4)} if name in ("Lightning", "Fabric") else {}
    for kind, make in (INPUTS | samples).items():
        print(name, kind, file=sys.stderr)
        steps = trainer.fit(make(), folder := Path(f"{name}, {kind}"), resume=False)
        require_each_row_once(ranks := of_all_ranks(steps))
        assert len(set(map(len, ranks))) == 1
        assert trainer.fit(make(), folder, resume=True) == steps[len(steps) // EPOCHS + 1 :]
        assert sorted(joined(of_all_ranks(trainer.predict(make())))) == list(range(ROWS))
    for check in (each for each in dir(trainer) if each.startswith("check_")):
        getattr(trainer, check)()
    Path(f"{name} is exact on rank {RANK}").touch()


if __name__ == "__main__":
    for each in sys.argv[1:]:
        run(each)
    if WORLD > 1:
        torch.distributed.barrier()
        os._exit(0)  # gloo's threads sometimes abort a process while Python shuts down.
