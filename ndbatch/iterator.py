"""`NDArrayIter`: arguments in, batches out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NoReturn, cast

import numpy as np

from ndbatch import arguments
from ndbatch.backends import Adapter, Backend, open_adapter
from ndbatch.batch import DataBatch, DataDesc
from ndbatch.columns import RaggedSpec
from ndbatch.grouping import epoch_size_of, groups_of
from ndbatch.inputs import named, open_fields, reopened
from ndbatch.loader import Loader
from ndbatch.mistakes import ITERATOR_KEYWORDS, refuse_keywords
from ndbatch.mx_io import GETTERS, STEPS, DataIter, SubclassCursor, overrides, through_getters
from ndbatch.plan import TAILS, Epoch, Plan, file_orders, select, weigh
from ndbatch.reading.batches import Transform, rng_passed
from ndbatch.reading.budget import BUFFER_BYTES, Limits
from ndbatch.reading.explain import advice, explain, readings
from ndbatch.reading.fields import Field, common_length, with_buckets
from ndbatch.reading.reader import Reader, ReaderArguments
from ndbatch.storage.scratch import Scratch
from ndbatch.stream import Stream


class NDArrayIter(Loader[DataBatch], DataIter):
    """Mini-batches from arrays, sparse matrices and HDF5 datasets. Each `for` is one epoch.

    >>> it = NDArrayIter([10, 11, 12, 13, 14], batch_size=2)
    >>> [(batch.data[0].tolist(), batch.pad) for batch in it]
    [([10, 11], 0), ([12, 13], 0), ([14, 10], 1)]

    Args:
        data: One input, a list of inputs or a dict of them by name.
        label: The same, or `None`.
        batch_size: The rows in a batch, for each part.
        shuffle: True for a new uniform order in every epoch. "chunks" to shuffle storage chunks,
            and then the rows in each deck of them that fits the buffer.
        last_batch_handle: What becomes of rows that do not fill a batch: "pad" fills it from the
            epoch's start, "discard" drops them, "roll_over" carries them into the next epoch,
            and "keep" gives a short batch.
        data_name: The name of `data` unless it is a dict.
        label_name: The same for `label`.
        layout: The place of its `N` is the batch axis of every input with more than one axis.
        seed: Fixes the shuffle and the transform's generator. `None` draws one from numpy's
            global generator.
        backend: "numpy", "torch" or "jax".
        device: A torch device, or a JAX device or `NamedSharding`.
        dtype: What `data` is cast to: one dtype, or a dict by name.
        label_dtype: The same for `label`.
        dense: Whether sparse inputs are delivered as dense arrays.
        rows: Iterate over these rows only: integers, a boolean mask or a slice.
        epoch_size: Makes an epoch the next so many rows of an endless run of passes over the data.
        groups: A code for each row, or "segments" or "pieces" of the first input. Each epoch then
            has each group's share of rows.
        weights: With `groups`, one number for each group, or a dict by category. Otherwise one for
            each iterated row, and each epoch then draws its rows by weight, with replacement.
        buckets: Lengths to pad ragged rows to. Rows of like length are batched together.
        transform: `fn(arrays)` or `fn(arrays, rng)`, from each batch's dict of numpy or scipy
            arrays to another. It runs after `dense` and `dtype` and before the backend, possibly
            on several threads.
        num_parts: How many processes share each epoch, or "auto" to ask torch or JAX. `None` is 1,
            and refuses to loop in a group of several.
        part_index: Which of them this is, from 0.
        num_workers: Threads that decode and transform ahead. `None` chooses from the inputs.
        buffer_bytes: The memory that reading ahead may hold.
        scratch: The folder in which decoded rows wait if they outgrow the buffer, or False for
            none. `None` is `NDBATCH_SCRATCH`, or else the temporary folder.
        scratch_bytes: The most that is in that folder at once. `None` shares half of its free
            space with the process's other iterators.
    """

    _own_getters = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._own_getters = overrides(cls, NDArrayIter, GETTERS)

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool | Literal["chunks"] | str = False,
        last_batch_handle: Literal["pad", "discard", "roll_over", "keep"] | str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
        *,
        seed: int | None = None,
        backend: Backend = "numpy",
        device: Any = None,
        dtype: Any = None,
        label_dtype: Any = None,
        dense: bool = False,
        rows: Any = None,
        epoch_size: int | None = None,
        groups: Any = None,
        weights: Any = None,
        buckets: Iterable[int] | None = None,
        transform: Transform | None = None,
        num_parts: int | Literal["auto"] | str | None = None,
        part_index: int = 0,
        num_workers: int | None = None,
        buffer_bytes: int = BUFFER_BYTES,
        scratch: str | os.PathLike[str] | Literal[False] | None = None,
        scratch_bytes: int | None = None,
        **unknown: NoReturn,
    ) -> None:
        refuse_keywords(NDArrayIter, unknown, ITERATOR_KEYWORDS)
        batch_size = arguments.integer("batch_size", batch_size, 1)
        shuffle = arguments.shuffle(shuffle)
        dense = arguments.flag("dense", dense)
        tail = arguments.choice("last_batch_handle", last_batch_handle, TAILS)
        layout = arguments.layout(layout)
        buffer_bytes = arguments.integer("buffer_bytes", buffer_bytes, 0)
        if num_workers is not None:
            num_workers = arguments.integer("num_workers", num_workers, 0)
        limits = Limits(num_workers, buffer_bytes, Scratch.of(scratch, scratch_bytes))
        draws = transform is not None and rng_passed(transform) is not None
        widths = None if buckets is None else arguments.buckets(buckets)
        weighted, bucketed = weights is not None and groups is None, buckets is not None
        epoch_size = epoch_size_of(epoch_size, groups, shuffle, {"buckets": bucketed})
        arguments.exclusive(
            {"weights": weighted, "buckets": bucketed, "shuffle='chunks'": shuffle == "chunks"}
        )
        arguments.exclusive(
            {"buckets": bucketed, "last_batch_handle='roll_over'": tail == "roll_over"}
        )
        adapter = open_adapter(backend, device)

        inputs = {
            "data": named("data", data, data_name),
            "label": named("label", label, label_name),
        }
        fields = open_fields(inputs, layout, adapter, dense, (dtype, label_dtype))
        selection = select(rows, count := common_length(fields))
        first = next(iter(inputs["data"].values()))
        fields, by_length = with_buckets(fields, selection, widths)
        plan = Plan(
            selection,
            batch_size,
            tail,
            shuffle,
            arguments.seed(seed, needed=bool(shuffle) or weighted or draws),
            epoch_size=epoch_size,
            groups=None if groups is None else groups_of(groups, weights, first, selection, count),
            weights=weigh(weights, len(selection)) if weighted else None,
            buckets=by_length,
            files=file_orders(field.view.paths for field in fields),
        )
        self._reader_arguments: ReaderArguments | None = ReaderArguments(
            fields, layout, transform, adapter, limits, reopened
        )
        self._by_name = [
            isinstance(given, Mapping) and all(field.value is not given for field in fields)
            for given in (data, label)
        ]
        forms = (f"{field.name}={field.form}" for field in fields)
        self._summary = (
            f"{', '.join(forms)}, num_data={plan.size}, batch_size={batch_size}, "
            f"shuffle={shuffle!r}, last_batch_handle={tail!r}, backend={adapter.name!r}"
        )
        super().__init__(plan, seed is not None, adapter, num_parts, part_index)

    @property
    def provide_data(self) -> list[DataDesc]:
        """A `DataDesc` for each data input. With a transform, the first use runs it once."""
        return list(self._described()["data"])

    @property
    def provide_label(self) -> list[DataDesc]:
        """A `DataDesc` for each label."""
        return list(self._described()["label"])

    @property
    def data(self) -> list[tuple[str, Any]]:
        """The name and the object of each data input, as it was passed."""
        return [(field.name, field.value) for field in self._fields() if field.role == "data"]

    @property
    def label(self) -> list[tuple[str, Any]]:
        """The name and the object of each label, as it was passed."""
        return [(field.name, field.value) for field in self._fields() if field.role == "label"]

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each categorical input, what its codes stand for."""
        found = {field.name: field.view.meaning.categories for field in self._fields()}
        listed = {name: each.listed() for name, each in found.items() if each}
        return {name: names for name, names in listed.items() if names is not None}

    @property
    def batch_size(self) -> int:
        """The rows in a batch of this part."""
        return self._whole.batch_size

    @property
    def default_bucket_key(self) -> int | None:
        """The largest of the `buckets`, which the descriptors are for, or `None`."""
        buckets = self._whole.buckets
        return int(buckets.widths[-1]) if buckets else None

    def next(self) -> DataBatch:
        """Take the next batch. At the end, raise StopIteration until the next epoch is started.

        The batch holds what a subclass's own `getdata()`, `getlabel()` and `getpad()` return.
        """
        batch = self._stream.take()
        return through_getters(self, batch) if self._own_getters else batch

    def iter_next(self) -> bool:
        """Take the next batch for `getdata()` and its kin. Return whether there was one."""
        try:
            self._stream.take()
        except StopIteration:
            return False
        return True

    def getdata(self) -> list[Any]:
        """Return the `data` of the batch last taken."""
        return self._last_taken().data

    def getlabel(self) -> list[Any]:
        """Return the `label` of the batch last taken."""
        return self._last_taken().label

    def getpad(self) -> int:
        """Return the `pad` of the batch last taken."""
        return int(self._last_taken().pad)

    def getindex(self) -> Any:
        """Return the `index` of the batch last taken."""
        return self._last_taken().index

    def explain(self) -> str:
        """Return, for people to read, how each input is read and why."""
        return explain(self._fields(), self._stream.current.epoch, _reader(self._stream).budget)

    def close(self) -> None:
        """End the threads, and let go of the buffers and the inputs. Your own files stay open."""
        super().close()
        self._reader_arguments = None

    def __copy__(self) -> NDArrayIter:
        twin = super().__copy__()
        twin._reader_arguments = self._reader_arguments and self._reader_arguments.unopened()
        return twin

    def __repr__(self) -> str:
        return self._repr(self._summary)

    def _cursor(self, epochs: int | None) -> Iterator[DataBatch]:
        if overrides(type(self), NDArrayIter, STEPS):
            return SubclassCursor(self, epochs)
        return super()._cursor(epochs)

    def _deliver_by(self, adapter: Adapter) -> None:
        assert self._reader_arguments is not None
        super()._deliver_by(adapter)
        self._reader_arguments = replace(self._reader_arguments, adapter=adapter)

    def _open(self, plan: Plan) -> tuple[Plan, Reader]:
        assert self._reader_arguments is not None
        plan, reader = self._reader_arguments.open(plan)
        for warning in advice(reader.pipeline.fields, plan, reader.leader, reader.budget):
            warnings.warn(warning, stacklevel=5)
        self._descs = reader.pipeline.descs
        return plan, reader

    def _fields(self) -> list[Field]:
        return _reader(self._current).pipeline.fields

    def _described(self) -> dict[str, list[DataDesc]]:
        stream = self._stream
        if self._descs is None:
            epoch = stream.current.epoch
            batch = _look(stream, epoch.plan.epoch(epoch.number), 0, widest=True)
            self._descs = {"data": batch.provide_data or [], "label": batch.provide_label or []}
        return self._descs

    def _last_taken(self) -> DataBatch:
        _reader(self._current)
        if (batch := self._current.current.last_taken) is None:
            raise RuntimeError("No batch of this epoch has been taken. Call iter_next() first.")
        return batch


def given_by_name(it: NDArrayIter) -> list[bool]:
    """Say whether `data`, and `label`, was a dict of inputs. This is for the package's own use."""
    return it._by_name


def varying_axes(it: NDArrayIter) -> list[set[int]]:
    """Return each array's axes that vary with ragged rows. This is for the package's own use."""
    stream, current = it._stream, it._stream.current.epoch
    epoch = current.plan.epoch(current.number)
    if not (ragged := [f.spec for f in it._fields() if isinstance(f.spec, RaggedSpec)]):
        return []
    if widths := epoch.widths(range(epoch.batches)):
        narrowest = _look(stream, epoch, widths.index(min(widths)))
    else:
        rows = epoch.all_rows()
        shortest = rows[np.argmin(sum(spec.lengths(rows) for spec in ragged))]
        narrowest = _look(stream, epoch, 0, only_row=int(shortest))
    return [
        {axis for axis in range(1, array.ndim) if array.shape[axis] != widest.shape[axis]}
        for array, widest in zip(narrowest, _look(stream, epoch, 0, widest=True), strict=True)
    ]


def readings_of(it: NDArrayIter) -> list[str]:
    """Return what `explain()` says of each input. This is for the package's own use."""
    return readings(it._fields(), _reader(it._stream).budget)


def _look(stream: Stream[DataBatch], epoch: Epoch, batch: int, **options: Any) -> DataBatch:
    return stream.counters.call(partial(_reader(stream).one, epoch, batch, **options))


def _reader(stream: Stream[DataBatch]) -> Reader:
    """Return the stream's reader, or raise if it is closed."""
    return cast(Reader, stream.source)
