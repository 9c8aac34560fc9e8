"""Datasets, which give one sample at a time: `Dataset`, `ArrayDataset` and their transforms."""

from __future__ import annotations

import copy
import inspect
import operator
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import numpy as np

from ndbatch import arguments
from ndbatch.arrays import holds_numbers, is_number, scipy_holds
from ndbatch.batchify.stacking import like
from ndbatch.casting import from_lists
from ndbatch.columns import CsrSpec, RaggedSpec
from ndbatch.foreign import is_from, package_of
from ndbatch.inputs import open_inputs
from ndbatch.mistakes import SUBSET
from ndbatch.reading.reader import Indices, Purpose, SourceRows
from ndbatch.sources import Ragged, SourceView, hdf5, tables
from ndbatch.sources.zarr_files import anchored
from ndbatch.text import a_type
from ndbatch.views import View, view

# --------------------------------------------------------------------------------------------------
# Reading several samples of a dataset that is not ours, by `__getitems__` where it has one.

#: While a loader reads a sample: what returns that sample's generator. It is not an argument, so
#: that it also passes through wrappers such as torch's `ConcatDataset`.
SAMPLE_RNG: ContextVar[Callable[[], np.random.Generator]] = ContextVar("SAMPLE_RNG")
#: From a place in a list of indices to the sample there.
Getter = Callable[[int], Any]


@dataclass(frozen=True)
class Singly:
    """A `Getter` that indexes the dataset for each sample."""

    dataset: Any
    keys: Any

    def __call__(self, place: int) -> Any:
        return self.dataset[self.keys[place]]


@dataclass(frozen=True)
class Collated:
    """A `Getter` for a dataset whose `__getitems__` gave a finished `batch`, and not a list."""

    batch: Any
    get: Callable[[], Getter]

    def __call__(self, place: int) -> Any:
        return self.get()(place)


class _NeedsGenerator(BaseException):
    """A transform wants one sample's generator. The dataset's own `except` must not catch this."""


def is_torch_subset(dataset: Any) -> bool:
    """Say whether `dataset` is torch's `Subset`, and indexes as that does."""
    subset = getattr(sys.modules.get("torch.utils.data"), "Subset", None)
    return _indexing_class(dataset) is subset


def reads_batches(dataset: Any) -> bool:
    """Say whether the dataset's class has `__getitems__`, with no later `__getitem__` above it."""
    return vars(_indexing_class(dataset)).get("__getitems__") is not None


def fetched(dataset: Any, keys: list[Any]) -> Getter:
    """Read the samples at `keys` with `__getitems__`, and return the way to each."""
    token = SAMPLE_RNG.set(_refuse_generator) if len(keys) > 1 else None
    try:
        samples = dataset.__getitems__(list(keys))
    except _NeedsGenerator:  # Each sample has a generator of its own, so they are read apart.
        if _reads_samples(dataset):
            return Singly(dataset, keys)
        return lambda place: fetched(dataset, keys[place : place + 1])(0)
    finally:
        if token is not None:
            SAMPLE_RNG.reset(token)
    if isinstance(samples, list) and len(samples) == len(keys):
        return samples.__getitem__
    return Collated(samples, lambda: _samples_of(dataset, keys, samples))


def _samples_of(dataset: Any, keys: list[Any], batch: Any) -> Getter:
    """Return the way to the samples, if `__getitems__` gave something other than a list of them."""
    count = len(batch) if isinstance(batch, Sized) and not isinstance(batch, Mapping) else None
    fault = (
        f"{type(dataset).__name__}.__getitems__ gave {a_type(batch)}"
        f"{'' if count is None else f' of {count}'} for {len(keys)} indices"
    )
    if _reads_samples(dataset):
        if isinstance(batch, list):
            warnings.warn(f"{fault}, so its samples are read with __getitem__.", stacklevel=2)
        return Singly(dataset, keys)
    if count != len(keys):
        raise ValueError(
            f"{fault}. Return a list with a sample for each index, or pass a collate_fn that "
            "takes what it returns."
        )
    return Singly(batch, range(count))


def _indexing_class(dataset: Any) -> type:
    for owner in type(dataset).__mro__:
        if "__getitems__" in vars(owner) or "__getitem__" in vars(owner):
            return owner
    return object


def _reads_samples(dataset: Any) -> bool:
    """Say whether there is a `__getitem__`, other than that of torch's base class, which raises."""
    base = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
    own = getattr(type(dataset), "__getitem__", None)
    return own is not None and own is not getattr(base, "__getitem__", None)


def _refuse_generator() -> NoReturn:
    raise _NeedsGenerator


if TYPE_CHECKING:
    import typing_extensions

    # With a default, a bare `Dataset` still passes a strict type check.
    Sample = typing_extensions.TypeVar("Sample", covariant=True, default=Any)
else:
    Sample = TypeVar("Sample", covariant=True)
_Made = TypeVar("_Made")

#: By the place of a source in an `ArrayDataset`: its row of each sample in a batch.
GivenRows = Mapping[int, Any]

_BY_COLUMN = ("pandas", "polars", "pyarrow")
_IN_FILES = {"h5netcdf", "h5py", "netCDF4", "zarr"}
_is_stored = is_from(_IN_FILES, {"Array", "BaseVariable", "Dataset", "Variable"})
_is_series = is_from({"pandas"}, {"Series"})


class Dataset(ABC, Generic[Sample]):
    """The base of datasets. Write `__len__` and `__getitem__`, and it adds the rest.

    >>> class Squares(Dataset):
    ...     def __len__(self):
    ...         return 5
    ...     def __getitem__(self, index):
    ...         return index, index**2
    >>> list(Squares().filter(lambda n, square: n % 2).transform_first(str))
    [('1', 1), ('3', 9)]
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: Any) -> Sample: ...

    def __iter__(self) -> Iterator[Sample]:
        for index in range(len(self)):
            yield self[index]

    def transform(self, fn: Callable[..., _Made], *, rng: bool = False) -> Dataset[_Made]:
        """Return a dataset of `fn(sample)`, or of `fn(*sample)` for a tuple, run when it is read.

        With `rng=True`, `fn` also gets `rng=`: a `numpy.random.Generator` that a loader fixes by
        its seed, the epoch and the sample's position in it.
        """
        return _Transformed(self, fn, rng, first=False)

    def transform_first(self, fn: Callable[..., Any], *, rng: bool = False) -> Dataset:
        """As `transform`, for only the first item of a tuple, such as the image before a label."""
        return _Transformed(self, fn, rng, first=True)

    def filter(self, fn: Callable[..., Any]) -> Dataset[Sample]:
        """Return the samples for which `fn` is true. It reads every sample now, once.

        A tuple is spread over `fn`'s arguments, unless `fn` takes only one.
        """
        arguments.function("fn", fn, "a function of a sample")
        whole, kept = _takes_one(fn), []
        ours = type(self).__iter__ is _Batched.__iter__
        for index, sample in enumerate(_pass(self, "all") if ours else self):
            if fn(*sample) if isinstance(sample, tuple) and not whole else fn(sample):
                kept.append(index)
        return _Subset(self, np.array(kept, np.int64))


class _Batched(Dataset[Sample]):
    """A dataset that reads several samples for less than it reads them singly."""

    def __getitem__(self, index: int) -> Sample:
        sample: Sample = self._getter([self._position(index)], "batch")(0)
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return _pass(self, "loop")

    def _position(self, index: int) -> int:
        if isinstance(index, slice | list):
            raise TypeError(f"A dataset takes one index at a time. {SUBSET}")
        number, size = operator.index(index), len(self)
        if not -size <= number < size:
            raise IndexError(f"Index {number} is out of range for a dataset of {size} samples.")
        return number % size

    @abstractmethod
    def _getter(
        self, indices: Indices, purpose: Purpose, given: GivenRows | None = None
    ) -> Getter: ...


def getter(
    dataset: Any, indices: Indices, purpose: Purpose = "batch", given: GivenRows | None = None
) -> Getter:
    """Read what `indices` have in common, and return the way to each of their samples.

    `given` has those rows of the dataset's `stored_columns`, if they have been read already.
    """
    if isinstance(dataset, SourceRows):
        return dataset.getter(indices, purpose)
    keys: Any = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if purpose == "batch" and is_torch_subset(dataset):
        inner, keys = dataset.dataset, [dataset.indices[key] for key in keys]
        keys = list(map(inner._position, keys)) if _is_batched(inner) else keys
        return getter(inner, keys, purpose, given)
    if purpose == "batch" and reads_batches(dataset):
        return fetched(dataset, keys)
    if _is_batched(dataset):
        get: Getter = dataset._getter(indices, purpose, given)
        return get
    return Singly(dataset, keys)


def takes_keys(dataset: Any) -> bool:
    """Say whether a dataset may be indexed by something other than a position."""
    while isinstance(dataset, _Transformed):
        dataset = dataset._dataset
    return isinstance(dataset, _InFile) or not _is_batched(dataset)


def _pass(dataset: Dataset, purpose: Purpose) -> Iterator[Any]:
    get = getter(dataset, range(len(dataset)), purpose)
    for index in range(len(dataset)):
        yield get(index)


def _is_batched(dataset: Any) -> bool:
    # A subclass may have its own.
    return getattr(type(dataset), "__getitem__", None) is _Batched.__getitem__


class ArrayDataset(_Batched[Sample]):
    """Sample `i` is row `i` of each source: a tuple, or with one source the row itself.

    A source is a list of samples, a dataset, or any input of `NDArrayIter`, whose rows come as
    numpy arrays.

    >>> ArrayDataset(np.eye(2), ["a", "b"])[1]
    (array([0., 1.]), 'b')
    """

    def __init__(self, *sources: Any) -> None:
        if not sources:
            raise ValueError("ArrayDataset() has no sources. Pass at least one array or list.")
        self._given = tuple(map(anchored, sources))
        self._columns = [_column(f"source {place}", value) for place, value in enumerate(sources)]
        sizes = list(map(len, self._columns))
        for place, size in enumerate(sizes):
            if size != sizes[0]:
                raise ValueError(
                    f"source {place} has {size} samples but source 0 has {sizes[0]}. "
                    "Every source of an ArrayDataset needs the same length."
                )
        self._size: int = sizes[0]

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_columns"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ArrayDataset.__init__(self, *self._given)

    def _getter(self, indices: Indices, purpose: Purpose, given: GivenRows | None = None) -> Getter:
        gets = [
            given[place].__getitem__ if given and place in given else getter(own, indices, purpose)
            for place, own in enumerate(self._columns)
        ]
        return gets[0] if len(gets) == 1 else lambda place: tuple(get(place) for get in gets)


class _InFile(ArrayDataset[Any]):
    """An array in a file that is itself a loader's dataset, read and checked as any input is."""

    def _getter(self, indices: Indices, purpose: Purpose, given: GivenRows | None = None) -> Getter:
        (array,), (rows,) = self._given, self._columns
        source, keys = rows.view.source, indices if isinstance(indices, list) else list(indices)
        if all(isinstance(key, int | np.integer) for key in keys):
            return super()._getter(indices, purpose, given)
        # They are a sampler's slices, say.
        if rows.view.finish is not None or source.spec.shape != array.shape:
            return lambda place: np.asarray(view(array)[keys[place]])
        samples = [array[key] for key in keys]
        source.check()
        return samples.__getitem__


def stored_columns(dataset: Any, changing: bool) -> tuple[dict[int, SourceView], list[Any]]:
    """Return the views beneath a dataset of which a chunk serves many samples, by their places.

    Also return the indices of each subset on the way there. With `changing`, files that we read
    and that may be written to count as well.
    """
    subsets = []
    while True:
        if is_torch_subset(dataset):
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        elif not _is_batched(dataset) or reads_batches(dataset):
            return {}, []
        elif isinstance(dataset, _Transformed | _Subset):
            subsets += [dataset._indices] if isinstance(dataset, _Subset) else []
            dataset = dataset._dataset
        else:
            break
    found = {}
    for place, column in enumerate(dataset._columns):
        for leaf in column.view.leaves if isinstance(column, SourceRows) else ():
            groups, hints, row_map = leaf.source.groups, leaf.source.hints, leaf.row_map
            shared = row_map and (row_map.length > 1 or row_map.overlapping)
            decoded = groups and groups.decoded_bytes and (groups.rows > 1 or shared)
            writable = groups and not (hints.stable or hints.foreign or hints.in_memory)
            if decoded or (changing and writable):
                found[place] = column.view
    return found, subsets


def by_row(dataset: Any, sampled: bool) -> Any:
    """Return what a loader reads samples from, if a sampler of the user's gives the keys or not."""
    if is_torch_subset(dataset):
        if (inner := by_row(dataset.dataset, False)) is not dataset.dataset:
            dataset = copy.copy(dataset)
            dataset.dataset = inner
        return dataset
    # A subclass may have indexing of its own.
    library = package_of(
        next(c for c in type(dataset).__mro__ if "__getitem__" in vars(c) or c is object)
    )
    if isinstance(dataset, View) or (tables.is_table(dataset) and library in _BY_COLUMN):
        return ArrayDataset(dataset)  # A table's own indexing gives columns.
    if hdf5.cast_in(dataset):
        return ArrayDataset(view(dataset))
    if library == "pandas" and _is_series(dataset) and not sampled:
        return dataset.array
    stored = library in _IN_FILES and _is_stored(dataset) and dataset.shape and dataset.shape[0]
    numbers = stored and isinstance(dataset.dtype, np.dtype) and holds_numbers(dataset.dtype)
    return _InFile(dataset) if numbers else dataset


def joined_paths(dataset: Any) -> Iterator[Sequence[str]]:
    """Yield the files that each of a dataset's inputs is joined from."""
    if isinstance(dataset, SourceRows):
        yield dataset.view.paths
    elif isinstance(dataset, ArrayDataset):
        yield from (paths for column in dataset._columns for paths in joined_paths(column))
    elif isinstance(dataset, _Transformed | _Subset):
        yield from joined_paths(dataset._dataset)
    elif is_torch_subset(dataset):
        yield from joined_paths(dataset.dataset)


def first_input(dataset: Any) -> Any:
    """Return the first source of a dataset that has all its rows, or else the dataset."""
    while isinstance(dataset, _Transformed | ArrayDataset):
        dataset = dataset._dataset if isinstance(dataset, _Transformed) else dataset._given[0]
    return dataset


def plain_arrays(dataset: Any) -> list[Any] | None:
    """Return a dataset's arrays of numbers, if its stacked samples are just their rows."""
    if not (isinstance(dataset, ArrayDataset) and _is_batched(dataset)) or reads_batches(dataset):
        return None
    arrays = []
    for value, column in zip(dataset._given, dataset._columns, strict=True):
        if isinstance(column, SourceRows):
            spec = column.view.spec
            holds = scipy_holds if isinstance(spec, CsrSpec) else is_number
            plain = holds(spec.dtype) and not isinstance(spec, RaggedSpec)
        else:
            kinds = set(map(type, column)) if isinstance(column, list | tuple | range) else set()
            plain = len(kinds) == 1 and issubclass(kind := kinds.pop(), int | float | np.number)
            plain = plain and (value := np.array(column)).dtype == np.dtype(kind)
        if not plain:
            return None
        arrays.append(value)
    return arrays


def _column(title: str, value: Any) -> Any:
    """Return the rows of an input, or else a sequence of samples as it is."""
    is_input = isinstance(value, Ragged) or hasattr(value, "shape") or hasattr(value, "attrs")
    is_input = is_input or package_of(type(value)) == "h5py"  # Its old wrappers have no shape.
    if is_input and not isinstance(value, Dataset):
        return SourceRows(*open_inputs([(title, value)], "N"))
    indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    if not indexed or isinstance(value, Mapping | str | bytes):
        raise TypeError(
            f"{title} is {a_type(value)}. Pass an array, a list of samples or a dataset."
        )
    if isinstance(value, list | tuple) and set(map(type, value)) == {int, float}:
        return from_lists(title, value).tolist()  # Or some batches would be integers.
    return value


class _Transformed(_Batched):
    def __init__(self, dataset: Dataset, fn: Callable[..., Any], rng: bool, first: bool) -> None:
        self._fn = arguments.function("fn", fn, "a function of a sample")
        self._dataset, self._rng, self._first = dataset, arguments.flag("rng", rng), first

    def __len__(self) -> int:
        return len(self._dataset)

    def _getter(self, indices: Indices, purpose: Purpose, given: GivenRows | None = None) -> Getter:
        get = getter(self._dataset, indices, purpose, given)
        return lambda place: self._apply(get(place))

    def _apply(self, sample: Any) -> Any:
        extra = {"rng": SAMPLE_RNG.get(_unfixed_rng)()} if self._rng else {}
        if not isinstance(sample, tuple):
            return self._fn(sample, **extra)
        if self._first:
            return like(sample, (self._fn(sample[0], **extra), *sample[1:]))
        try:
            return self._fn(*sample, **extra)
        except TypeError:
            form = f"fn(*sample), with the {len(sample)} items of a tuple (see transform_first)"
            if not extra:
                arguments.takes("A dataset's transform", self._fn, len(sample), form)
            raise


class _Subset(_Batched):
    def __init__(self, dataset: Dataset, indices: Any) -> None:
        self._dataset, self._indices = dataset, indices

    def __len__(self) -> int:
        return len(self._indices)

    def _getter(self, indices: Indices, purpose: Purpose, given: GivenRows | None = None) -> Getter:
        return getter(self._dataset, self._indices[np.asarray(indices, np.int64)], purpose, given)


def _unfixed_rng() -> np.random.Generator:
    """Outside a loader there is no position, and a fixed generator would repeat in every epoch."""
    return np.random.default_rng(arguments.seed(None, needed=True))


def _takes_one(fn: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return False
    kinds = [p.kind for p in parameters if p.kind <= p.VAR_POSITIONAL]
    return len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL
