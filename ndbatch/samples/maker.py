"""Making one batch of a dataset's samples. This is what a `DataLoader`'s workers run."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.plan import Epoch, sample_rng
from ndbatch.samples.datasets import GivenRows, getter
from ndbatch.samples.fetching import SAMPLE_RNG, Collated
from ndbatch.sources.behind import Watch
from ndbatch.stats import Counters


@dataclass(frozen=True, slots=True)
class Task:
    """The samples of one batch, and what fixes their random numbers."""

    indices: list[Any]
    seed: int
    epoch: int
    #: The positions on the epoch's line. A batch_sampler's batch has one for all its samples.
    positions: range
    #: The rows that the loader has read for it, by the place of their source in an `ArrayDataset`.
    rows: GivenRows | None = None

    @classmethod
    def of(cls, epoch: Epoch, batch: int) -> Task:
        """Return the task for a batch of an epoch."""
        plan, start, stop = epoch.plan, epoch.start_of(batch), epoch.start_of(batch + 1)
        rows = epoch.order.groups[batch] if epoch.order.groups else epoch.rows(start, stop)
        positions = range(epoch.on_line(start) + plan.part, epoch.on_line(stop), plan.parts)
        return cls(rows.tolist(), plan.seed, epoch.number, positions)

    def rng(self, place: int) -> np.random.Generator:
        """Return the generator for the sample at `place`."""
        if len(self.positions) < len(self.indices):
            return sample_rng(self.seed, self.epoch, self.positions[0], place)
        return sample_rng(self.seed, self.epoch, self.positions[place])


@dataclass(frozen=True)
class Maker:
    """From a task to its batch, before the backend."""

    dataset: Any
    batchify: Callable[[Any], Any]
    #: The argument that `batchify` came as.
    argument: str
    watch: Watch

    def __call__(self, task: Task) -> Any:
        self.watch.before_reading()
        try:
            samples = self._samples(task)
        finally:  # It explains a failed read too.
            self.watch.after_reading()
        try:
            return self.batchify(samples)
        except Exception as error:
            shown = reprlib.Repr()
            shown.maxlist = 64
            indices = shown.repr(task.indices)
            _blame(error, f"{self.argument}, given the samples at indices {indices}")
            raise

    def counted(self, task: Task) -> tuple[Any, tuple[int, int]]:
        """Return the batch, with the bytes read and the chunks decoded for it."""
        counters = Counters()
        return counters.call(self, task), (counters.bytes_read, counters.chunks_decoded)

    def _samples(self, task: Task) -> Any:
        samples: list[Any] = []
        made: dict[int, np.random.Generator] = {}

        def rng() -> np.random.Generator:
            # One for each sample, or two transforms of it would draw the same numbers.
            if (place := len(samples)) not in made:
                made[place] = task.rng(place)
            return made[place]

        token = SAMPLE_RNG.set(rng)
        try:
            try:
                get = getter(self.dataset, task.indices, given=task.rows)
            except Exception:
                for index in task.indices:  # Find the sample at fault.
                    getter(self.dataset, [index])
                    samples.append(None)
                raise
            if isinstance(get, Collated) and self.argument == "collate_fn":
                return get.batch  # As in torch, it takes whatever `__getitems__` gave.
            for place in range(len(task.indices)):
                samples.append(get(place))
        except Exception as error:
            indices = task.indices[len(samples) : len(samples) + 1] or task.indices
            _blame(error, f"the dataset, for the sample at index {', '.join(map(str, indices))}")
            raise
        finally:
            SAMPLE_RNG.reset(token)
        return samples


def _blame(error: Exception, culprit: str) -> None:
    """Add to an error where it came from."""
    if isinstance(error, StopIteration):  # It would look like the end of the epoch.
        raise RuntimeError(f"StopIteration was raised by {culprit}.") from error
    note = f"Raised by {culprit}."
    if sys.version_info >= (3, 11):
        vars(error).setdefault("__notes__", []).append(note)  # `add_note` fails if it is frozen.
    else:  # Notes are not shown yet, and causes are.
        cause = Exception(note)
        cause.__cause__ = error.__cause__ or error.__context__
        object.__setattr__(error, "__cause__", cause)
