"""Run in MXNet's venv: time an epoch of `mx.io.NDArrayIter` for each line of standard input."""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np

from benchmarks.data import labels
from benchmarks.peers import tuned_h5py
from benchmarks.race import sampled


def main():
    path, size, cache_bytes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    source = tuned_h5py(path, cache_bytes)["x"] if path.suffix == ".h5" else np.load(path)
    it = mx.io.NDArrayIter(source, labels(len(source)), size, True, "discard")

    def epoch():
        it.reset()
        return ((batch.data[0].wait_to_read(), batch.label[0].wait_to_read()) for batch in it)

    run = sampled(epoch, it.num_data // size, on_disk=path.suffix == ".h5")
    mx.nd.waitall()
    print(f"MXNet {mx.__version__}.", flush=True)
    for _ in sys.stdin:
        print(run(), flush=True)


if __name__ == "__main__":
    main()
