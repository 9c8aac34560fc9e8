"""Python runs this in each interpreter that a test starts, to import the large libraries faster.

The garbage collector would walk through their objects again and again, and once more at exit,
which is up to 40% of a short program's time. What a program makes afterwards is collected as usual.
"""

import builtins
import gc
import sys

_LARGE = {"accelerate", "jax", "keras", "lightning", "sklearn", "torch", "transformers"}


def _import(name, globals=None, locals=None, fromlist=(), level=0, plain=builtins.__import__):
    package = name.partition(".")[0]
    if level or package not in _LARGE or package in sys.modules or not gc.isenabled():
        return plain(name, globals, locals, fromlist, level)
    gc.disable()
    try:
        return plain(name, globals, locals, fromlist, level)
    finally:
        gc.freeze()
        gc.enable()


builtins.__import__ = _import
