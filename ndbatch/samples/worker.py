"""What a `DataLoader`'s workers run."""

from __future__ import annotations

import copy
import io
import os
import random
import reprlib
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np

from ndbatch.foreign import held_by, reachable
from ndbatch.plan import Epoch, sample_rng, worker_seeds, worker_start_seed
from ndbatch.samples.datasets import SAMPLE_RNG, Collated, GivenRows, getter
from ndbatch.sources.behind import Watch
from ndbatch.stats import Counters
from ndbatch.text import add_note

# --------------------------------------------------------------------------------------------------
# Making one batch of a dataset's samples. This is what a `DataLoader`'s workers run.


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
        rows = listed[batch] if (listed := epoch.order.listed_batches) else epoch.rows(start, stop)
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
    add_note(error, f"Raised by {culprit}.")


# --------------------------------------------------------------------------------------------------
# A dataset in a worker process: its setup there, and its random numbers.

_MOST_OBJECTS = 2**16
# A longer list is taken for one of samples, which are all alike.
_MOST_MEMBERS, _FEW_MEMBERS = 2**12, 2**6
_NUMPYS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
)


@dataclass
class Worker:
    """What each of `count` processes runs. They were started in `epoch`."""

    maker: Maker
    #: The user's own dataset and `worker_init_fn`.
    dataset: Any
    init: Callable[[int], Any] | None
    count: int
    seed: int
    epoch: int
    part: int

    def start(self, number: int) -> None:
        """Set up worker `number`."""
        if self.init is not None:
            seed = worker_start_seed(self.seed, self.epoch, self.part, number)
            _seed_globals(seed, seed, seed)
            with _known_to_torch(
                id=number, num_workers=self.count, seed=seed, dataset=self.dataset
            ):
                self.init(number)
        self._generators, self._first = self._found(), True

    def files(self) -> Iterator[os.stat_result]:
        """Yield the files that the dataset holds open, and reads at a position of the system's."""
        for each in _held(self.maker):
            with suppress(OSError, RuntimeError, ValueError):
                if isinstance(each, io.FileIO):
                    yield os.fstat(each.fileno())
                elif isinstance(each, getattr(sys.modules.get("netCDF4"), "Dataset", ())):
                    yield os.stat(cast(Any, each).filepath())

    def __call__(self, task: Task) -> Any:
        """Make a batch. The first is made again if the dataset has made a generator for it."""
        # Its transforms may write to the rows that came with it.
        batch = self._seeded(copy.deepcopy(task) if self._first else task)
        if self._first:
            self._first, before, self._generators = False, self._generators, self._found()
            if not set(map(id, self._generators)) <= set(map(id, before)):
                return self._seeded(task)
        return batch

    def _found(self) -> list[Any]:
        return [each for each in _held(self.maker) if _is_generator(each)]

    def _seeded(self, task: Task) -> Any:
        """Any worker may get a batch, so every generator is seeded for it."""
        count = 3 + len(self._generators)
        seeds = worker_seeds(task.seed, task.epoch, task.positions[0], count)
        for generator, seed in zip(self._generators, seeds[3:], strict=True):
            _seed(generator, seed)
        _seed_globals(*seeds[:3])
        return self.maker.counted(task)


def _held(maker: Maker) -> Iterator[Any]:
    return reachable((maker.dataset, maker.batchify), _members, _MOST_OBJECTS)


def _members(value: Any) -> Iterable[Any]:
    """The user's code also leads to the globals that it names, and a class to its attributes."""
    if isinstance(value, type):
        own = not _is_library(getattr(sys.modules.get(value.__module__), "__file__", None))
        found = [each for each in vars(value).values() if own or _is_generator(each)]
        return [*found, *value.__bases__]
    if isinstance(value, types.FunctionType) and not _is_library(value.__code__.co_filename):
        return [*held_by(value, _MOST_MEMBERS), *map(value.__globals__.get, _names(value.__code__))]
    many = type(value) in (list, tuple, dict) and len(value) > _MOST_MEMBERS
    return [*held_by(value, _FEW_MEMBERS if many else _MOST_MEMBERS), type(value)]


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


@cache
def _is_library(path: str | None) -> bool:
    """A class of an interactive session has no file, and nor has one that is built in."""
    ours = os.path.dirname(os.path.dirname(__file__))
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE or ours, ours)
    return path is not None and path.startswith((*folders, "<frozen"))


def _is_generator(value: Any) -> bool:
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    if torchs and type(value) is torchs:
        return bool(value.device.type == "cpu")
    # Not `isinstance`, which asks for `__class__`, and so would wake a lazy proxy.
    return issubclass(type(value), (*_NUMPYS, random.Random))


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.RandomState):
        with suppress(TypeError):  # Over any bits but its usual ones, those are seeded instead.
            generator.seed(divmod(seed, 2**32))
    elif isinstance(generator, _NUMPYS):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.__init__(seed)  # To set its state would leave the seeds that it spawns.
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _seed_globals(for_numpy: int, for_python: int, for_torch: int) -> None:
    np.random.seed(divmod(for_numpy, 2**32))
    random.seed(for_python)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)


@contextmanager
def _known_to_torch(**facts: Any) -> Iterator[None]:
    """Let `get_worker_info()` answer. Not for longer, or torch would collate into shared memory."""
    module: Any = sys.modules.get("torch.utils.data._utils.worker") or types.SimpleNamespace()
    module._worker_info = getattr(module, "WorkerInfo", dict)(**facts)
    try:
        yield
    finally:
        module._worker_info = None
