import psutil

PRELUDE = """
import os, signal, sys, time, h5py, numpy as np, psutil
from ndbatch import ArrayDataset, DataLoader
options = {"num_workers": 2, "thread_pool": sys.argv[1] == "threads"}
if sys.argv[1] == "after-jax":
    import jax
    jax.numpy.zeros(1).block_until_ready()
if sys.argv[1] != "fork":
    os.register_at_fork(before=lambda: print("forked"))

def workers():
    children = psutil.Process().children(recursive=True)
    return [c for c in children if "resource_tracker" not in " ".join(c.cmdline())]
"""


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
