"""Train a small numpy classifier from a gzip HDF5 file.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository: 1,797 labelled 8x8 images.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

from ndbatch import NDArrayIter

EPOCHS, LEARNING_RATE = 30, 0.5


def write_digits(path):
    digits = load_digits()
    with h5py.File(path, "w") as file:
        pixels = (digits.data / 16).astype(np.float32)
        file.create_dataset("x", data=pixels, chunks=(64, 64), compression="gzip", shuffle=True)
        file.create_dataset("y", data=digits.target, chunks=(256,), compression="gzip")


def train(batches, epochs=EPOCHS, quiet=False):
    """Fit a softmax regression by gradient descent, and return its weights and biases."""
    weights, biases = np.zeros((batches.provide_data[0].shape[1], 10)), np.zeros(10)
    for batch in tqdm(batches.repeat(epochs), total=epochs * len(batches), disable=quiet):
        x, y = batch
        scores = x @ weights + biases
        error = np.exp(scores - scores.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(y)), y] -= 1
        error *= batch.mask[:, None] / batch.mask.sum()  # Filler rows do not count.
        weights -= LEARNING_RATE * x.T @ error
        biases -= LEARNING_RATE * error.sum(0)
    return weights, biases


def evaluate(batches, weights, biases):
    """Return the number of rows classified rightly, and the number of rows."""
    right = seen = 0
    for batch in batches:
        x, y = batch
        right += ((x @ weights + biases).argmax(1) == y)[batch.mask].sum()
        seen += batch.mask.sum()
    return right, seen


def main():
    print("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, via scikit-learn")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.h5"
        write_digits(path)
        with h5py.File(path) as file:
            x, y = file["x"], file["y"]
            held_out = np.arange(len(x)) % 5 == 0
            training = NDArrayIter(x, y, batch_size=32, shuffle=True, seed=0, rows=~held_out)
            testing = NDArrayIter(x, y, batch_size=32, rows=held_out)
            print(training.explain(), flush=True)
            right, seen = evaluate(testing, *train(training))
    print(f"Test accuracy: {right / seen:.4f} ({right} of {seen} rows)")


if __name__ == "__main__":
    main()
