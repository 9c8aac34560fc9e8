import numpy as np
from sklearn.datasets import load_digits

from ndbatch import NDArrayIter


def test_a_hand_written_module_loop_runs_without_mxnet():
    x, y = load_digits(return_X_y=True)
    train, test = NDArrayIter(x / 16, y, 64, True, seed=0), NDArrayIter(x / 16, y, 100)
    ((name, shape),) = train.provide_data
    weights = np.zeros((shape[1], 10))
    for _ in range(5):
        train.reset()
        for batch in train:
            scores = np.exp(batch.data[0] @ weights)
            errors = scores / scores.sum(1, keepdims=True) - np.eye(10)[batch.label[0]]
            weights -= 0.01 * batch.data[0].T @ errors
    outputs = [(b.data[0] @ weights)[: test.batch_size - b.pad] for b in test]
    assert name == "data" and (np.concatenate(outputs).argmax(1) == y).mean() > 0.9
