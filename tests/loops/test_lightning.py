"""Lightning, given our iterators as they are."""

import json
import textwrap
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged
from tests.loops.jobs import finished, torchrun
from tests.support import recipes, same

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "error:Lightning has cycled"
)

X, Y = load_digits(return_X_y=True)
X, Y = (X[:50] / 16).astype("f4"), Y[:50]
DOORS = {
    "pad": lambda **o: NDArrayIter(X, np.arange(50), 12, True, backend="torch", **o),
    "discard": lambda **o: NDArrayIter(X, np.arange(50), 12, True, "discard", backend="torch", **o),
    "loader": lambda **o: DataLoader(
        ArrayDataset(X, range(50)).transform_first(abs), 12, True, backend="torch", **o
    ),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.steps, self.validated = torch.nn.Linear(64, 10), [], []

    def loss(self, batch):
        x, rows = batch
        return torch.nn.functional.cross_entropy(self.layer(x), torch.tensor(Y)[rows])

    def training_step(self, batch, _):
        self.steps.append((self.current_epoch, list(batch)[1].tolist()))
        return self.loss(batch)

    def validation_step(self, batch, _):
        self.validated.append(list(batch)[1].tolist())
        self.log("rows", float(len(self.validated[-1])))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def trainer(**options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    usual = {"accelerator": "cpu", "max_epochs": 3, **dict.fromkeys(quiet, False)}
    return lightning.Trainer(**{**usual, **options})


def steps_of(it, limit=None):
    return [(e, list(batch)[1].tolist()) for e in range(3) for batch in list(it)[:limit]]


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("limit", [None, 2])
def test_every_epoch_is_whole_with_sanity_checks_and_limits(door, limit):
    model, fitter = Model(), trainer(limit_train_batches=limit, num_sanity_val_steps=2)
    validation = NDArrayIter(X, np.arange(50), 20, False, "keep", backend="torch")
    fitter.fit(model, DOORS[door](seed=0), validation)
    assert model.steps == steps_of(DOORS[door](seed=0), limit)
    same(np.concatenate(model.validated), [*range(40), *3 * list(range(50))])
    assert fitter.callback_metrics["rows"] == 18  # The mean of 20, 20 and 10, by batch size.


def test_batches_are_moved_and_cast():
    from lightning.fabric.utilities import move_data_to_device

    batch = NDArrayIter(X, Ragged([[1]] * 50), 4, backend="torch").next()
    moved = move_data_to_device(batch, torch.device("meta"))
    assert all(t.is_meta for t in (*moved, moved.index, moved.mask, *moved.lengths.values()))
    trainer(precision="64-true").fit(model := Model(), DOORS["pad"](seed=0))
    assert model.layer.weight.dtype == torch.float64 and len(model.steps) == 15


@pytest.mark.parametrize("door", DOORS)
def test_resuming_from_any_checkpoint_matches_an_unbroken_run(door, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    each_epoch = ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1)
    unbroken = Model()
    fitter = trainer(callbacks=[each_step, each_epoch], enable_checkpointing=True)
    fitter.fit(unbroken, DOORS[door](seed=0))
    count = len(unbroken.steps) // 3
    # Mid-epoch, at the last batch, and at the end of the epoch.
    for name in (2, count, count + 1, 2 * count, f"end-step={count}", f"end-step={2 * count}"):
        path = tmp_path / f"{name if isinstance(name, str) else f'step={name}'}.ckpt"
        trainer().fit(resumed := Model(), DOORS[door](seed=0), ckpt_path=path)
        assert resumed.steps == unbroken.steps[int(str(name).split("=")[-1]) :], name
        assert torch.equal(resumed.layer.weight, unbroken.layer.weight)


@pytest.mark.parametrize("size", [5, 20])
def test_another_batch_size_is_exact_from_an_epochs_end_and_warns_from_its_middle(size, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    middle = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fitter = trainer(
        callbacks=[middle, ModelCheckpoint(tmp_path, "end")],
        max_epochs=1,
        enable_checkpointing=True,
    )
    fitter.fit(Model(), DOORS["pad"](seed=0))

    def make():
        return NDArrayIter(X, np.arange(50), size, True, seed=0, backend="torch")

    trainer().fit(model := Model(), make(), ckpt_path=tmp_path / "end.ckpt")
    assert model.steps == [step for step in steps_of(make()) if step[0]]
    with pytest.warns(UserWarning, match="skip rows"):
        trainer().fit(Model(), make(), ckpt_path=tmp_path / "step=2.ckpt")


def test_lightning_counts_once_so_roll_over_loses_a_batch_of_its_longer_epochs():
    def make():
        return NDArrayIter(X, np.arange(50), 20, False, "roll_over", backend="torch")

    trainer().fit(model := Model(), make())
    expected = steps_of(make())
    assert len(expected) == 7 and model.steps == expected[:4] + expected[5:]


def test_auto_parts_divide_the_rows_under_ddp(tmp_path):
    code = """
        import json
        from tests.loops.test_lightning import DOORS, Model, trainer
        it, model = DOORS["pad"](seed=0, num_parts="auto"), Model()
        (fitter := trainer(strategy="ddp", devices=2)).fit(model, it)
        with open(f"{fitter.global_rank}.json", "w") as file:
            json.dump(model.steps, file)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    finished(torchrun("script.py"), tmp_path)
    for rank in range(2):
        expected = steps_of(DOORS["pad"](seed=0, num_parts=2, part_index=rank))
        assert list(map(tuple, json.loads((tmp_path / f"{rank}.json").read_text()))) == expected


class Paired(Model):
    def training_step(self, batch, number):
        return super().training_step(batch["short"], number)


def fit_paired(kind, fitter, **options):
    """Return the orders of the shorter iterator, which has one batch to the other's three."""
    short = kind(X, np.arange(50), 50, True, seed=0, backend="torch")
    fitter.fit(
        model := Paired(),
        {"long": NDArrayIter(range(3), backend="torch"), "short": short},
        **options,
    )
    return [tuple(rows) for _, rows in model.steps]


def test_a_cycled_iterator_repeats_with_a_warning_and_the_recipe_does_not(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    with pytest.warns(UserWarning, match="subclass `Cycled`"):
        assert len(set(fit_paired(NDArrayIter, trainer()))) == 5
    cycled = recipes("frameworks.md", "class Cycled", NDArrayIter=NDArrayIter)["Cycled"]
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    steps = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    orders = fit_paired(cycled, trainer(callbacks=[saving, steps], enable_checkpointing=True))
    assert len(set(orders)) == 9
    for name, done in {"epoch=0": 3, "step=3": 3, "step=4": 4, "step=5": 5}.items():
        assert fit_paired(cycled, trainer(), ckpt_path=tmp_path / f"{name}.ckpt") == orders[done:]


def test_overfitting_warns_of_a_shuffle_and_has_the_same_rows_without_one():
    with pytest.warns(UserWarning, match="overfit_batches cannot turn off"):
        trainer(overfit_batches=1).fit(Model(), DOORS["pad"](seed=0))
    for it, option in [
        (NDArrayIter(X, np.arange(50), 4, backend="torch"), "overfit_batches"),
        (DataLoader(ArrayDataset(X, range(50)), 4, backend="torch"), "limit_train_batches"),
    ]:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "overfit_batches cannot")
            trainer(**{option: 1}).fit(model := Model(), it)
        assert model.steps == [(epoch, [0, 1, 2, 3]) for epoch in range(3)]


@pytest.mark.parametrize(
    ("tail", "masks", "count"), [("pad", False, 60), ("pad", True, 50), ("keep", False, 50)]
)
def test_predict_has_no_filler_with_keep_or_the_mask(tail, masks, count):
    class Predicting(Model):
        def predict_step(self, batch, _):
            return batch.label[0][batch.mask] if masks else batch.label[0]

    it = NDArrayIter(X, np.arange(50), 12, False, tail, backend="torch")
    same(torch.cat(trainer().predict(Predicting(), it)), np.arange(count) % 50)


def test_a_tensor_parallel_mesh_warns_of_auto_and_the_recipe_gives_its_ranks_one_part(tmp_path):
    code = """
        import json, warnings
        from lightning.pytorch.strategies import ModelParallelStrategy
        from tests.loops.test_lightning import DOORS, Model, recipes, trainer

        class Sharded(Model):
            def configure_model(self):
                pass

            def train_dataloader(self):
                return DOORS["pad"](seed=0, **parts(self.trainer))

        results = []
        recipe = recipes("frameworks.md", "def parts_of")["parts_of"]
        for parts in (recipe, lambda _: {"num_parts": "auto"}):
            strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
            with warnings.catch_warnings(record=True) as said:
                (fitter := trainer(strategy=strategy, devices=2)).fit(model := Sharded())
            results += [model.steps, any("data-parallel" in str(w.message) for w in said)]
        with open(f"{fitter.global_rank}.json", "w") as file:
            json.dump(results, file)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    finished(torchrun("script.py"), tmp_path)
    for rank in range(2):
        steps, warned, _, auto_warned = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(map(tuple, steps)) == steps_of(DOORS["pad"](seed=0))
        assert auto_warned and not warned


def test_torch_neither_seeds_us_nor_sees_our_workers():
    def order():
        torch.manual_seed(0)
        return DataLoader(range(50), 50, True).next().tolist()

    asking = ArrayDataset([0]).transform(lambda _: torch.utils.data.get_worker_info())
    with DataLoader(asking, 1, num_workers=1) as loader:
        assert loader.next() == [None] and order() != order()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_torchs_workers_would_each_give_every_batch():
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (batch.data[0] for batch in NDArrayIter([0, 1]))

    assert [int(b) for b in torch.utils.data.DataLoader(Wrapped(), None, num_workers=2)] == [
        0,
        0,
        1,
        1,
    ]
