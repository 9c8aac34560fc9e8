"""What `shuffle="chunks"` costs in the worst case: the digits, in a file sorted by class."""

import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
from digits import evaluate, train
from sklearn.datasets import load_digits

from ndbatch import NDArrayIter, open_array

EPOCHS, SEEDS = 5, range(20)
CASES = [(True, 4), ("chunks", 4), ("chunks", 32), (False, 4)]


def main():
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    held_out = np.arange(len(x)) % 5 == 0
    testing = NDArrayIter(x[held_out], y[held_out], batch_size=360)
    order = np.argsort(y[~held_out], kind="stable")
    x, y = x[~held_out][order], y[~held_out][order]
    warnings.filterwarnings("ignore", "shuffle='chunks' mixes")  # That is the point of one case.

    print("| `shuffle` | rows in a chunk | test accuracy: mean (worst) |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for place, (shuffle, chunk_rows) in enumerate(CASES):
            path, scores = Path(folder) / f"{place}.h5", []
            with h5py.File(path, "w") as file:
                file.create_dataset("x", data=x, chunks=(chunk_rows, 64), compression="gzip")
            for seed in SEEDS:
                source, options = open_array(path, "x"), {"buffer_bytes": x.nbytes // 4}
                with NDArrayIter(source, y, 32, shuffle, seed=seed, **options) as training:
                    right, seen = evaluate(testing, *train(training, EPOCHS, quiet=True))
                scores.append(right / seen)
            print(f"| `{shuffle!r}` | {chunk_rows} | {np.mean(scores):.3f} ({min(scores):.3f}) |")


if __name__ == "__main__":
    main()
