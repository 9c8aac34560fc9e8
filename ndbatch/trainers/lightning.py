"""The states that Lightning has read from a checkpoint, and has not handed to their loaders.

It hands them over only while it sets the loaders up. A model that reads
`trainer.estimated_stepping_batches`, as for a schedule, has that done before they are read.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

from ndbatch.loader import LIGHTNING


def recover_state(dataset: object, check: Callable[[Any], None]) -> None:
    """Have a fit that is starting to read the loader of `dataset` load them, if it resumes."""
    modules = (sys.modules.get(f"{name}.loops.fit_loop") for name in LIGHTNING)
    if not (classes := {module._FitLoop for module in modules if module}):
        return
    # Lightning gives a loader no way to its trainer.
    for loop in [each for each in gc.get_objects() if type(each) in classes]:
        loaders = getattr(loop._combined_loader, "flattened", ())
        stateful = (each for each in loaders if hasattr(each, "load_state_dict"))
        states = getattr(loop, "_combined_loader_states_to_load", ())  # From Lightning 2.2 on.
        for loader, state in zip(stateful, states, strict=False):
            if getattr(loader, "dataset", None) is dataset and loop.trainer.training:
                if loop.restarting:
                    loop._load_combined_loader_states()
                elif not loop.epoch_loop.batch_progress.is_last_batch:  # A stop has cut it short.
                    check(state)
                return
