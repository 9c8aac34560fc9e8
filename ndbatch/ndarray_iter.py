"""`NDArrayIter`: arguments in, batches out."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from ndbatch import arguments
from ndbatch.adapters import open_adapter
from ndbatch.arrays import Rows
from ndbatch.batch import DataBatch, DataDesc
from ndbatch.budget import allocate, with_windows
from ndbatch.explain import advice, explain
from ndbatch.fields import Field, common_length, open_fields
from ndbatch.pipeline import Pipeline, Transform
from ndbatch.plan import TAILS, Plan, select
from ndbatch.reader import Reader
from ndbatch.stream import Cursor, Stream, closed_error

_Self = TypeVar("_Self", bound="NDArrayIter")


class NDArrayIter:
    """Mini-batches from arrays, sparse matrices and HDF5 datasets. Each `for` is one epoch.

    >>> it = NDArrayIter([10, 11, 12, 13, 14], batch_size=2)
    >>> [(batch.data[0].tolist(), batch.pad) for batch in it]
    [([10, 11], 0), ([12, 13], 0), ([14, 10], 1)]

    Args:
        data: One input, a list of inputs or a dict of them by name.
        label: The same, or `None`.
        batch_size: The rows in a batch.
        shuffle: True for a new uniform order in every epoch. "chunks" to shuffle storage chunks,
            and then the rows in each window of them that fits the buffer.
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
        transform: `fn(arrays, rng) -> arrays`, run on each batch's dict of numpy or scipy arrays,
            after `dense` and `dtype` and before the backend, possibly on several threads.
        num_workers: Threads that decode and transform ahead. `None` chooses from the inputs.
        buffer_bytes: The memory that reading ahead and caching may hold.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool | str = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        layout: str = "NCHW",
        *,
        seed: int | None = None,
        backend: str = "numpy",
        device: Any = None,
        dtype: Any = None,
        label_dtype: Any = None,
        dense: bool = False,
        rows: Any = None,
        transform: Transform | None = None,
        num_workers: int | None = None,
        buffer_bytes: int = 512 * 2**20,
    ) -> None:
        batch_size = arguments.integer("batch_size", batch_size, 1)
        shuffle = arguments.shuffle(shuffle)
        dense = arguments.flag("dense", dense)
        tail = arguments.choice("last_batch_handle", last_batch_handle, TAILS)
        layout = arguments.layout(layout)
        buffer_bytes = arguments.integer("buffer_bytes", buffer_bytes, 0)
        if num_workers is not None:
            num_workers = arguments.integer("num_workers", num_workers, 0)
        transformed = transform is not None
        if transformed and not callable(transform):
            raise TypeError(
                f"transform={transform!r} is not callable. Pass fn(arrays, rng) -> arrays."
            )
        adapter = open_adapter(backend, device)

        fields = open_fields("data", data, data_name, layout, dtype, dense)
        fields += open_fields("label", label, label_name, layout, label_dtype, dense)
        selection = select(rows, common_length(fields))
        seed = arguments.seed(seed, needed=bool(shuffle) or transformed)
        plan = Plan(selection, batch_size, tail, bool(shuffle), seed)
        self._plan = plan = (
            with_windows(plan, fields, buffer_bytes) if shuffle == "chunks" else plan
        )
        pipeline = Pipeline(fields, layout, plan, transform, adapter)
        reader = Reader(pipeline, plan, allocate(pipeline, plan, num_workers, buffer_bytes))
        for warning in advice(fields, plan, reader.budget):
            warnings.warn(warning, stacklevel=2)
        self._reader: Reader | None = reader
        self._stream = Stream(plan, reader)
        self._descs = pipeline.descs
        self._data_count = sum(field.role == "data" for field in fields)
        inputs = (f"{f.name}={f.batch_shape(f.source.shape[0])} {f.source.dtype}" for f in fields)
        self._summary = (
            f"{', '.join(inputs)}, num_data={plan.size}, batch_size={batch_size}, "
            f"shuffle={shuffle!r}, last_batch_handle={tail!r}, backend={backend!r}"
        )

    @property
    def provide_data(self) -> list[DataDesc]:
        """A `DataDesc` for each data input. With a transform, the first use runs it once."""
        return self._described()[: self._data_count]

    @property
    def provide_label(self) -> list[DataDesc]:
        """A `DataDesc` for each label."""
        return self._described()[self._data_count :]

    @property
    def data(self) -> list[tuple[str, Any]]:
        """The name and the object of each data input, as it was passed."""
        return [(field.name, field.value) for field in self._fields()[: self._data_count]]

    @property
    def label(self) -> list[tuple[str, Any]]:
        """The name and the object of each label, as it was passed."""
        return [(field.name, field.value) for field in self._fields()[self._data_count :]]

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each categorical input, what its codes stand for."""
        return {
            field.name: list(field.source.categories)
            for field in self._fields()
            if field.source.categories is not None
        }

    @property
    def batch_size(self) -> int:
        """The rows in a batch."""
        return self._plan.batch_size

    @property
    def num_data(self) -> int:
        """The number of rows iterated."""
        return self._plan.size

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self._stream.current.epoch.number

    @property
    def idx(self) -> Rows:
        """The current epoch's source rows in delivery order, with carried rows but no filler."""
        epoch = self._stream.current.epoch
        return epoch.rows(0, epoch.real_rows)

    def __len__(self) -> int:
        """The batches in the epoch that a loop is in, or else in the one that it would run."""
        return len(self._stream)

    def __iter__(self) -> Iterator[DataBatch]:
        return Cursor(self._stream)

    def repeat(self, epochs: int | None = None) -> Iterator[DataBatch]:
        """Return one loop over `epochs` epochs, or over epochs without end."""
        epochs = None if epochs is None else arguments.integer("epochs", epochs, 0)
        return Cursor(self._stream, epochs)

    def next(self) -> DataBatch:
        """Take the next batch. At the end, raise StopIteration until the next epoch is started."""
        return self._stream.take()

    def __next__(self) -> DataBatch:
        return self.next()

    def peek(self) -> DataBatch:
        """Return a copy of what `next()` would, without taking it."""
        return self._stream.peek()

    def reset(self) -> None:
        """Start the next epoch, if a batch of this one has been taken."""
        self._stream.reset()

    def hard_reset(self) -> None:
        """As `reset()`, and drop any rows that were rolled over."""
        self._stream.hard_reset()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, as an unbroken run would have had it."""
        self._stream.set_epoch(arguments.integer("epoch", epoch, 0))

    def iter_next(self) -> bool:
        """Take the next batch for `getdata()` and its kin. Return whether there was one."""
        try:
            self.next()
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
        return explain(self._fields(), self._stream.current.epoch, self._open().budget)

    def close(self) -> None:
        """End the threads, and let go of the buffers and the inputs. Your own files stay open."""
        self._stream.close()
        for field in self._fields() if self._reader else ():
            if field.source.opened is not None:
                field.source.opened.close()
        self._reader = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._reader is None else f"epoch={self.epoch}"
        return f"<{type(self).__name__} {self._summary}, {state}>"

    def _open(self) -> Reader:
        if self._reader is None:
            raise closed_error()
        return self._reader

    def _fields(self) -> list[Field]:
        return self._open().pipeline.fields

    def _described(self) -> list[DataDesc]:
        if self._descs is None:
            batch = self._open().one(self._stream.current.epoch, 0)
            self._descs = [*(batch.provide_data or []), *(batch.provide_label or [])]
        return self._descs

    def _last_taken(self) -> DataBatch:
        self._open()
        if (batch := self._stream.current.last_taken) is None:
            raise RuntimeError("No batch of this epoch has been taken. Call iter_next() first.")
        return batch
