"""Lazy arrays over any input. Each kind of view rewrites a `Recipe`, and `open` turns those into
sources for the engine.
"""

from ndbatch.views.lazy_array import View, concat, open_array, open_hdf5, view

__all__ = ["View", "concat", "open_array", "open_hdf5", "view"]
