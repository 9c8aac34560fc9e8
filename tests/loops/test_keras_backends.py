"""`ndbatch.keras` on each of Keras's backends, and on several processes.

A process has one backend, so each runs this file's `check_` functions in a new interpreter.
"""

import json
import sys
import textwrap

import numpy as np
import pytest
import scipy.sparse

from ndbatch import ArrayDataset, DataLoader, NDArrayIter, Ragged
from tests.loops.jobs import finished, free_port
from tests.support import needs, same

pytestmark = needs("keras")
X, ROWS = np.random.default_rng(0).random((22, 5), "f4").round(), np.arange(22)


def linear(*before, **options):
    import keras

    model = keras.Sequential([*before, keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def check_sparse_batches_give_what_dense_ones_do():
    from ndbatch.keras import Dataset

    matrix = scipy.sparse.csr_matrix(X)
    backends = ["numpy", *{"torch", "jax"} & {sys.argv[1]}]
    for it in (
        *(NDArrayIter(matrix, ROWS, 8, backend=backend) for backend in backends),
        DataLoader(ArrayDataset(matrix, ROWS), 8),
    ):
        (model := linear()).fit(Dataset(it), epochs=2, verbose=0)
        found, expected = (model.predict(x, verbose=0) for x in (Dataset(it), X))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def check_widths_may_vary_after_the_first_batches_and_fixed_ones_stay_known():
    import keras

    from ndbatch.keras import Dataset

    def cropped(arrays):
        return {**arrays, "data": arrays["data"][:, :2]}

    tokens = Ragged([np.ones((length, 1), "f4") for length in [2] * 16 + [3, 4, 5, 6, 7, 8]])
    pooled, flattened = keras.layers.GlobalMaxPooling1D, keras.layers.Flatten
    for layer, options in [
        (pooled, {"buckets": [2, 4, 8]}),
        (pooled, {"rows": [21] * 8 + [0] * 14}),
        (flattened, {"buckets": [8]}),
        (flattened, {"buckets": [2, 4, 8], "transform": cropped}),
    ]:
        dataset, model = Dataset(NDArrayIter(tokens, ROWS, 4, **options)), linear(layer())
        model.fit(dataset, epochs=2, verbose=0)
        assert np.isfinite(model.evaluate(dataset, verbose=0))
        assert "buckets" in options or model.predict(dataset, verbose=0).shape == (22, 1)


def check_the_epochs_are_the_iterators_whatever_steps_per_execution_is():
    from ndbatch.keras import Dataset

    class Noting(NDArrayIter):
        def getlabel(self):
            seen.append((self.epoch, self.getindex().tolist()))
            return super().getlabel()

    for steps, size in [(1, 4), (4, 4), (9, 4), (1, 11), (1, 22)]:
        seen, twin = [], NDArrayIter(X, ROWS, size, True, seed=0)
        dataset = Dataset(Noting(X, ROWS, size, True, seed=0))
        linear(steps_per_execution=steps).fit(dataset, epochs=3, verbose=0)
        expected = [(epoch, batch.index.tolist()) for epoch in range(3) for batch in twin]
        looked_at = len(seen) - len(expected)
        assert seen == expected[:looked_at] + expected and looked_at <= len(twin), (steps, size)


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=needs(name)) for name in ("jax", "torch", "tensorflow")]
)
def test_sparse_and_ragged_batches_and_long_steps_on_a_backend(backend, tmp_path):
    lines = finished([["-m", __name__, backend]], tmp_path, KERAS_BACKEND=backend)
    assert len(lines) == 3


TWO_PROCESSES = """
    import json, sys, jax, numpy as np
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import keras
    from ndbatch import NDArrayIter
    from ndbatch.keras import Dataset
    from tests.loops.test_keras_backends import X, ROWS, linear

    class Noting(NDArrayIter):
        def getlabel(self):
            seen.extend(self.getindex().tolist())
            return super().getlabel()

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(spread := keras.distribution.DataParallel())
    results = []
    for spread.auto_shard_dataset, options in [
        (True, {"num_parts": "auto"}),
        (False, {"num_parts": "auto"}),
        (True, {}),
        (True, {"num_parts": "auto", "rows": slice(19)}),
    ]:
        seen, it = [], Noting(X, ROWS, 2, True, "keep", seed=0, **options)
        try:
            linear().fit(Dataset(it), epochs=2, verbose=0)
            results.append(seen[2:])  # Keras looks at one batch first.
        except ValueError as error:
            results.append(str(error))
    with open(f"{rank}.json", "w") as file:
        json.dump(results, file)
"""


@needs("jax")
def test_two_processes_train_on_every_row_once_an_epoch_or_refuse(tmp_path):
    address, code = f"127.0.0.1:{free_port()}", textwrap.dedent(TWO_PROCESSES)
    commands = [["-c", code, address, rank] for rank in range(2)]
    finished(commands, tmp_path, JAX_PLATFORMS="cpu", XLA_FLAGS="")
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for run in (0, 1):
        by_epoch = np.hstack([np.reshape(results[run], (2, 11)) for results in ranks])
        same(np.sort(by_epoch), [ROWS, ROWS])
    for results in ranks:
        assert "auto_shard_dataset" in results[2] and "different sizes" in results[3]


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name)
