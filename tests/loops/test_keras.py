"""`ndbatch.keras`, on Keras's JAX backend."""

import doctest

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

from ndbatch import ArrayDataset, DataBatch, DataLoader, NDArrayIter
from tests.support import decodes, same

keras = pytest.importorskip("keras")

import ndbatch.keras  # noqa: E402
from ndbatch.keras import Dataset  # noqa: E402

pytestmark = pytest.mark.jax
X, Y = load_digits(return_X_y=True)
X, Y = (X[:203] / 16).astype("f4"), Y[:203]


class Recording(Dataset):
    def __init__(self, it):
        super().__init__(it)
        self.labels = []

    def __getitem__(self, index):
        batch = super().__getitem__(index)
        self.labels += np.asarray(batch[1]).tolist()
        return batch


def model(classes=10, **options):
    keras.utils.set_random_seed(0)
    built = keras.Sequential([keras.layers.Dense(classes, activation="softmax")])
    built.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", **options)
    return built


def test_the_docstrings_example_runs():
    assert doctest.testmod(ndbatch.keras) == (0, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: NDArrayIter(X, Y, 32, **options),
        lambda **options: NDArrayIter(X, Y, 32, backend="jax", **options),
        lambda **options: NDArrayIter(scipy.sparse.csr_matrix(X), Y, 32, dense=True, **options),
        lambda **options: DataLoader(ArrayDataset(X, Y), 32, **options),
    ],
)
def test_no_filler_reaches_a_loss_or_the_predictions(make):
    trained, test = model(metrics=["accuracy"]), Dataset(make())
    history = trained.fit(
        Dataset(make(shuffle=True, seed=0)), epochs=5, validation_data=test, verbose=0
    )
    expected = trained.evaluate(X, Y, batch_size=len(X), verbose=0)
    assert trained.evaluate(test, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert history.history["val_loss"][-1] == pytest.approx(expected[0], rel=1e-5)
    same(trained.predict(test, verbose=0), trained.predict(X, batch_size=32, verbose=0))
    assert expected[1] > 0.9


@pytest.mark.parametrize("how", [{"epochs": 3}, {"epochs": 21, "steps_per_epoch": 1}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_fit_sees_the_iterators_epochs_whatever_keras_asks_for(how, shuffle):
    def make():
        return NDArrayIter(X, np.arange(203), 32, True, seed=0)

    dataset, twin = Recording(make()), make()
    model(203).fit(dataset, shuffle=shuffle, verbose=0, **how)
    expected = [row for epoch in range(3) for row in (twin.set_epoch(epoch) or twin.idx)]
    assert dataset.labels == expected[:32] + expected  # Keras looks at one batch first.


def test_reading_ahead_is_kept_when_keras_shuffles(stored):
    it = NDArrayIter(stored(X, chunks=(7, 64), compression=1), Y, 8, "chunks", buffer_bytes=30_000)
    trained = model()
    trained.fit(X, Y, verbose=0)  # Built, so that Keras need not look first.
    trained.fit(Dataset(it), epochs=2, shuffle=True, verbose=0)
    assert decodes(it) <= 2 * (29 + 5)  # Filler is read again.


def test_fit_sees_epochs_of_a_chosen_size_and_balance():
    dataset = Recording(NDArrayIter(X, Y, 8, True, epoch_size=20, groups=Y))
    model().fit(dataset, epochs=3, verbose=0)
    assert len(dataset) == 3 and np.bincount(dataset.labels[8:]).tolist() == [6] * 10


def test_predictions_are_in_order_after_a_fit_that_stopped_short():
    dataset, trained = Dataset(NDArrayIter(X, Y, 32)), model()
    trained.fit(dataset, steps_per_epoch=4, verbose=0)
    same(trained.predict(dataset, verbose=0), trained.predict(X, batch_size=32, verbose=0))


def test_predictions_are_in_order_after_a_look_at_one_batch():
    dataset, trained = Dataset(NDArrayIter(X, Y, 32)), model()
    expected = trained.predict(X, batch_size=32, verbose=0)
    assert dataset[3]
    same(trained.predict(dataset, verbose=0), expected)
    with pytest.raises(AttributeError):
        dataset.workers = 2


def test_short_fits_move_on_to_other_rows():
    dataset, trained = Recording(NDArrayIter(X, np.arange(203), 8, True, seed=0)), model(203)
    for _ in range(3):
        trained.fit(dataset, steps_per_epoch=1, verbose=0)
    assert len({tuple(rows) for rows in np.reshape(dataset.labels[8:], (3, 8))}) == 3


def test_several_inputs_keep_their_form():
    (x,) = Dataset(NDArrayIter([X, Y], None, 4))[0]
    named, y = Dataset(NDArrayIter({"a": X, "b": Y}, {"y": Y}, 4))[0]
    assert (type(x), len(x), list(named), list(y)) == (tuple, 2, ["a", "b"], ["y"])


def test_a_subclasss_own_batches_and_a_transforms_keys_reach_keras():
    class ByHand(NDArrayIter):
        def next(self):
            batch = super().next()
            return DataBatch([-batch.data[0]], batch.label, batch.pad)

    x, y = list(Dataset(ByHand({"x": X}, Y, 200)))[1]
    same(x["x"], -X[200:]), same(y, Y[200:])
    (x,) = Dataset(NDArrayIter({"x": X}, Y, 4, transform=lambda a: {"twice": 2 * a["x"]}))[0]
    same(x["twice"], 2 * X[:4])


def test_what_keras_cannot_run_exactly_is_refused():
    loaded = NDArrayIter(X)
    loaded.next()
    loaded.load_state_dict(loaded.state_dict())
    for it, message in [
        (X, "Pass an ndbatch.NDArrayIter"),
        (NDArrayIter(X, None, 2, False, "roll_over"), "counts the batches once"),
        (NDArrayIter(X, num_parts=2), "all filler"),
        (NDArrayIter(X, layout="TN"), "rows first"),
        (loaded, "middle of an epoch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Dataset(it)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"weights": np.ones(203)},
        {"epoch_size": 50},
        {"groups": Y[:203], "shuffle": True},
        {"last_batch_handle": "discard"},
        {"last_batch_handle": "keep", "num_parts": 2},
    ],
)
def test_predict_is_refused_unless_it_gives_every_row_in_order(options):
    dataset, trained = Dataset(NDArrayIter(X, Y, 32, **options)), model()
    trained.evaluate(dataset, verbose=0)
    with pytest.raises(ValueError, match=f"every row once, in order, .* {[*options][-1]}"):
        trained.predict(dataset, verbose=0)
