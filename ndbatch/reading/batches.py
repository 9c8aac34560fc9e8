"""From the rows that were read to the batches that are delivered."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from ndbatch import arguments
from ndbatch.arrays import Array, DType, Recycler, Rows, Values, scipy_holds, unmasked
from ndbatch.backends import NARROWED, Adapter, Form
from ndbatch.batch import Block, DataBatch, DataDesc, Schema, assemble
from ndbatch.casting import cast, cast_keeping_integers, cast_values, same_dtype
from ndbatch.columns import Column, CsrSpec, Cut, RaggedSpec
from ndbatch.plan import Epoch, Plan, transform_rng
from ndbatch.reading.fields import Field
from ndbatch.sources import batch_axis
from ndbatch.text import a_type, add_note

# --------------------------------------------------------------------------------------------------
# Calling the user's `transform` on one batch, and checking what it returns.

Transform = (
    Callable[[dict[str, Any]], Mapping[str, Any]]
    | Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
)
#: The name, shape and dtype of each array in an output that has passed all the checks.
Usual = Sequence[tuple[str, tuple[int, ...], DType]]


class Key(NamedTuple):
    """One array of a batch: a field's, or one that the transform added."""

    name: str
    role: str
    field: Field | None

    @property
    def title(self) -> str:
        """Its name in errors."""
        return f"{self.role} {self.name!r}"


def rng_passed(transform: Any) -> Literal["by place", "by name"] | None:
    """Say how `transform` gets a generator, if it does, or raise if it cannot be called.

    It gets one if its second parameter is required or is named `rng`.
    """
    form = "fn(arrays) or fn(arrays, rng)"
    arguments.function("transform", transform, form)
    try:
        second = [*inspect.signature(transform).parameters.values()][1]
    except (IndexError, ValueError):  # Some built-in functions have no signature.
        arguments.takes("transform", transform, 1, form)
        return None
    bound = "rng" in getattr(transform, "keywords", ())  # By `functools.partial`.
    if second.kind is second.KEYWORD_ONLY and second.name == "rng" and not bound:
        arguments.takes("transform", partial(transform, rng=None), 1, form)
        return "by name"
    wanted = second.default is second.empty or second.name == "rng"
    by_place = wanted and second.kind < second.VAR_POSITIONAL
    arguments.takes("transform", transform, 1 + by_place, form)
    return "by place" if by_place else None


class Transformer:
    """Runs a transform on any thread. An output may pin `spare_bytes` beside its own memory."""

    def __init__(
        self, function: Any, fields: list[Field], layout: str, adapter: Adapter, spare_bytes: int
    ) -> None:
        self._function, self._rng_passed = function, rng_passed(function)
        self._layout, self._adapter, self._spare_bytes = layout, adapter, spare_bytes
        self._given = {field.name: Key(field.name, field.role, field) for field in fields}

    def call(self, arrays: Iterable[Values], epoch: Epoch, batch: int) -> Any:
        """Return whatever the function makes of each field's array in one batch."""
        given = dict(zip(self._given, arrays))  # noqa: B905, since a keyword doubles zip's cost.
        try:
            if self._rng_passed:
                plan = epoch.plan
                rng = transform_rng(plan.seed, epoch.number, batch, plan.part)
                by_place = self._rng_passed == "by place"
                output = self._function(given, rng) if by_place else self._function(given, rng=rng)
            else:
                output = self._function(given)
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("transform raised StopIteration") from error
        except (AttributeError, KeyError, TypeError) as error:
            add_note(error, f"transform gets one dict of arrays, with the keys {[*self._given]}.")
            raise
        return output

    def checked(self, output: Any, rows: int, shared: Container[int] = ()) -> dict[str, Values]:
        """Return the output for a batch of `rows` rows, fit for the backend.

        `shared` has the `id` of each array of the block that the batch was cut from, if any.
        """
        if not isinstance(output, Mapping):
            raise TypeError(
                f"transform returned {a_type(output)}. Return a dict of arrays, such as "
                f"the one that it was given, with the keys {list(self._given)}."
            )
        spare = self._spare_bytes / max(1, len(output))
        return {name: self._checked(name, output[name], rows, spare, shared) for name in output}

    def as_usual(self, output: Any, usual: Usual, shared: Container[int]) -> list[Values] | None:
        """Return an output's arrays in the order of `usual`, if `checked` would change nothing."""
        if type(output) is not dict or len(output) != len(usual):
            return None
        arrays: list[Values] = []
        for name, shape, dtype in usual:
            array = output.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
                return None
            base = array.base
            if base is not None and id(base) not in shared and _pinned_beyond(array):
                return None
            arrays.append(array)
        return arrays

    def keys(self, output: Mapping[str, Values]) -> list[Key]:
        """Return an output's keys as they are delivered: kept data, new data, kept labels."""
        kept = [key for name, key in self._given.items() if name in output]
        added = [Key(name, "data", None) for name in output if name not in self._given]
        if not (data := [key for key in kept if key.role == "data"] + added):
            raise ValueError(
                f"transform returned the keys {list(output)}, which leaves the batch no data. "
                "Keep one of the data inputs, or add a key."
            )
        return data + [key for key in kept if key.role != "data"]

    def _checked(
        self, name: Any, array: Any, rows: int, spare: float, shared: Container[int]
    ) -> Values:
        """Check one output, and make it fit for the backend."""
        if not isinstance(name, str):
            raise TypeError(f"transform returned the key {name!r}. Name each array with a string.")
        key = self._given.get(name) or Key(name, "data", None)
        title = f"The transform's output for {key.title}"
        if scipy.sparse.issparse(array):
            if array.ndim != 2 or self._layout[0] != "N" or not scipy_holds(array.dtype):
                raise ValueError(
                    f"{title} is sparse, which needs two axes, N first in layout and a dtype that "
                    f"scipy supports, not {array.shape}, {self._layout!r} and {array.dtype}."
                )
            # The transform may have edited the indices in place, behind scipy's cached flags.
            csr = array.tocsr()
            array = type(csr)((csr.data, csr.indices, csr.indptr), shape=csr.shape, copy=True)
            array.check_format()
            array.sum_duplicates()
        else:
            array = unmasked(title, array)
            if id(array.base) not in shared and _pinned_beyond(array) > spare:
                array = array.copy()
        found = array.shape[batch_axis(title, array.shape, self._layout)]
        if found != rows:
            raise ValueError(
                f"{title} has {found} rows, not the {rows} that it was given. A transform keeps "
                "the rows and their order; choose rows with rows=."
            )
        return cast_values(title, array, self._adapter.dtype(title, array.dtype), NARROWED)


def _pinned_beyond(array: Array) -> float:
    """Return the memory that an array keeps alive beside its own, as a slice does."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if hasattr(owner, "untyped_storage"):  # A torch tensor may be a slice itself.
        return float(owner.untyped_storage().nbytes() - array.nbytes)
    return float(getattr(getattr(owner, "obj", owner), "nbytes", math.inf) - array.nbytes)


# --------------------------------------------------------------------------------------------------
# In order: padding, `dense`, `dtype`, `transform`, the backend's dtypes, cutting, the backend.

#: The arguments of `Pipeline.deliver`: each field's array in each batch, and which rows those are.
Gathered = tuple[list[Sequence[Values]], Rows, Epoch, range]
#: What a transform made of one batch: its arrays by name or, if they are as usual, in their order.
Output = dict[str, Values] | list[Values]
#: The form of the transform's last full batch, if the backend takes such arrays as they are.
UsualForm = tuple[Usual, Schema]

#: The most memory that a kept batch may pin beside its own, and so the size of a block.
PINNED_BYTES = 10**6
# Blocks are sized for average rows, and are shortened if their own are this much larger.
_OVERSIZED = 1.25
_ASKED = "Ask for a wider type with dtype= or label_dtype=."


class Pipeline:
    """The steps for one iterator's fields. It holds no position, and any thread may `cut`."""

    def __init__(
        self,
        fields: list[Field],
        layout: str,
        plan: Plan,
        transform: Transform | None,
        adapter: Adapter,
    ) -> None:
        self.fields = fields
        #: The size of a block. A transform's output may pin it, and as much again of its own.
        self.block_bytes = PINNED_BYTES if transform is None else PINNED_BYTES // 2
        self.transform = (
            None
            if transform is None
            else Transformer(transform, fields, layout, adapter, PINNED_BYTES - self.block_bytes)
        )
        # The arrays of a batch. A transform's are those of the first batch that is delivered.
        self._keys = [Key(f.name, f.role, f) for f in fields] if transform is None else []
        self._layout, self._plan, self._adapter = layout, plan, adapter
        # The one call that gives the backend a new array of a plain dtype, if there is one.
        self._zero_copy = adapter.zero_copy(np.dtype(np.int64))
        #: The most batches in a block.
        sources = (leaf.source for field in fields for leaf in field.view.leaves)
        self.most_batches = min(adapter.most_batches, *(s.hints.most_batches for s in sources))
        self._schema: Schema | None = None
        # The axis counts and sparseness of the transform's last output, which `_schema` is for.
        self._form: list[tuple[int, bool]] = []
        self.usual: UsualForm | None = None
        self._ragged = {f.name: f.spec for f in fields if isinstance(f.spec, RaggedSpec)}
        self._uneven = [field.spec for field in fields if isinstance(field.spec, CsrSpec)]
        # With a transform, the backend's dtypes are applied to its output instead.
        dtypes = [adapter.dtype(f.title, f.dtype) if transform is None else f.dtype for f in fields]
        self._steps = [
            (
                field.densified,
                Cut(plan.batch_size, field.axis, _conversion(field, dtype)),
                field.width,
            )
            for field, dtype in zip(fields, dtypes, strict=True)
        ]
        adapter.accept_rows(plan.epoch(0).batch_sizes, plan.selection.extent()[-1])
        if self._ragged and adapter.global_arrays and not plan.buckets:
            raise ValueError(
                f"Each process would pad {next(iter(self._ragged))!r} to a length of its own, and "
                "device= makes one array of their batches. Add buckets=."
            )
        #: The descriptors of "data" and "label". A transform must run before they are known.
        self.descs: dict[str, list[DataDesc]] | None = None
        if transform is None:
            shapes = [field.batch_shape(plan.batch_rows) for field in fields]
            self._schema = schema = self._accept(shapes, [field.sparse for field in fields])
            if adapter.global_arrays:
                shapes = [field.batch_shape(plan.global_size) for field in fields]
            described = zip(schema.names, shapes, dtypes, schema.layouts, strict=True)
            descs = [DataDesc(*desc) for desc in described]
            self.descs = {"data": descs[: schema.data_count], "label": descs[schema.data_count :]}

    def block_batches(self, rows: Rows, most: int) -> int:
        """Return how many batches of these `rows` fit in a block, if `most` average ones do."""
        if not self._uneven or most == 1:
            return most
        firsts = np.arange(0, len(rows), self._plan.batch_size)
        largest = sum(
            int(np.add.reduceat(spec.lengths(rows), firsts, dtype=np.int64).max())
            * spec.value_bytes
            for spec in self._uneven
        )
        return max(1, min(most, int(_OVERSIZED * self.block_bytes) // max(1, largest)))

    def cut(
        self,
        rows: Rows,
        columns: list[Column],
        epoch: Epoch,
        block: range,
        widest: bool,
        recycler: Recycler | None,
    ) -> Gathered:
        """Turn each field's column into its run of batches."""
        arrays = []
        for place, (densify, how, width) in enumerate(self._steps):
            if width is not None:
                how = Cut(*how[:3], [width] if widest else epoch.widths(block))
            column = columns[place]
            arrays.append((column.densified(recycler) if densify else column).cut(how))
        return arrays, rows, epoch, block

    def single(self, gathered: Gathered) -> DataBatch:
        """Return the one batch of a block."""
        if self.transform is None:
            return self.deliver(*gathered)[0]
        return next(self.delivered(self.outputs(gathered, None), gathered, None))[0]

    def outputs(self, gathered: Gathered, usual: UsualForm | None) -> Iterator[Output]:
        """Yield what the transform makes of each batch of a block. Any thread may run this.

        A transform may turn a few bytes into many, so each batch waits until it is asked for.
        """
        (runs, rows, epoch, block), size = gathered, self._plan.batch_size
        transform, shared = self.transform, _owners(runs) if len(block) > 1 else set[int]()
        assert transform is not None
        short = block.start + len(rows) // size
        for number, given in enumerate(zip(*runs, strict=True), block.start):
            output = transform.call(given, epoch, number)
            if (
                usual
                and number < short
                and (arrays := transform.as_usual(output, usual[0], shared))
            ):
                yield arrays
            else:
                yield transform.checked(
                    output, size if number < short else len(rows) % size, shared
                )

    def delivered(
        self, outputs: Iterator[Output], gathered: Gathered, usual: UsualForm | None
    ) -> Iterator[list[DataBatch]]:
        """Yield the backend's batch for each of a block's `outputs`, in a list of its own."""
        (_, rows, epoch, block), size = gathered, self._plan.batch_size
        # The batches that have all their rows are made beforehand, and filled in.
        blanks, count, convert = [], 0, self._adapter.convert
        if usual and self._zero_copy and len(rows) >= size:
            whole, count = block[: len(rows) // size], usual[1].data_count
            shared = Block(usual[1], rows, {}, size, epoch.pad_of(whole), self._zero_copy)
            blanks = assemble([whole], shared)[::-1]
        for number, output in enumerate(outputs, block.start):
            batch = blanks.pop() if blanks else None
            if batch and type(output) is list:
                arrays: Any = convert(output)
                batch.data, batch.label = arrays[:count], arrays[count:]
                yield [batch]
            else:
                own = rows[(number - block.start) * size :][:size]
                yield self.deliver(output, own, epoch, range(number, number + 1))

    def deliver(self, runs: Any, rows: Rows, epoch: Epoch, block: range) -> list[DataBatch]:
        """Make the backend's batches. This runs on the loop's thread, whose device they follow."""
        schema = self._schema
        if schema is None or self.transform is not None:
            arrays = self._in_order(runs)
            runs = [[array] for array in arrays]
            form = [(len(array.shape), scipy.sparse.issparse(array)) for array in arrays]
            if schema is None or form != self._form:
                sparse = [sparse for _, sparse in form]
                schema = self._schema = self._accept([array.shape for array in arrays], sparse)
                self._form = form
            if len(rows) == self._plan.batch_size:
                usual = self._as_usual(arrays)
                self.usual = (usual, schema) if usual else None
        adapter, lengths, last = self._adapter, {}, block.stop == epoch.batches
        for name in self._ragged:
            lengths[name] = self._ragged[name].lengths(rows)
        pad = epoch.pad_of(block) if last else 0
        shared = Block(schema, rows, lengths, self._plan.batch_size, pad, adapter.to_backend)
        batches = adapter.deliver(runs, shared)
        if last and adapter.global_arrays:
            batches[-1].pad = epoch.line_filler
        if lengths and (widths := epoch.widths(block)):
            for batch, width in zip(batches, widths, strict=True):
                batch.bucket_key = width
        return batches

    def _in_order(self, output: dict[str, Values]) -> list[Values]:
        """Return a transform's arrays in the order of the batch."""
        assert self.transform is not None
        self._keys = self._keys or self.transform.keys(output)
        names = [key.name for key in self._keys]
        if output.keys() != set(names):
            raise ValueError(
                f"transform returned the keys {list(output)}, and for another batch {names}. "
                "Return the same keys for every batch."
            )
        return [output[name] for name in names]

    def _as_usual(self, arrays: list[Values]) -> Usual | None:
        if self._ragged or not self._zero_copy or any(sparse for _, sparse in self._form):
            return None
        if not all(self._adapter.zero_copy(array.dtype) for array in arrays):
            return None
        return [(key.name, a.shape, a.dtype) for key, a in zip(self._keys, arrays, strict=True)]

    def _accept(self, shapes: list[tuple[int, ...]], sparse: list[bool]) -> Schema:
        forms = []
        for key, shape, is_sparse in zip(self._keys, shapes, sparse, strict=True):
            bound = None
            if is_sparse and key.field and isinstance(key.field.spec, CsrSpec):
                bound = partial(key.field.spec.stored_bound, self._plan.batch_rows)
            axis = batch_axis(key.title, shape, self._layout)
            forms.append(Form(key.title, shape, axis, is_sparse, bound))
        self._adapter.accept(forms)
        layout = self._layout
        return Schema(
            tuple(key.name for key in self._keys),
            tuple(layout if layout[form.axis] == "N" else "N" for form in forms),
            sum(key.role == "data" for key in self._keys),
        )


def bytes_of(output: Output) -> int:
    """Return about how much memory a transform's output holds."""
    arrays: Any = output.values() if isinstance(output, dict) else output
    return sum(
        a.nbytes if hasattr(a, "nbytes") else a.data.nbytes + a.indices.nbytes for a in arrays
    )


def _owners(runs: list[Sequence[Values]]) -> set[int]:
    """Return the `id` of each array that a block's dense batches are views of."""
    bases = (getattr(run[0], "base", None) for run in runs)
    return {id(base) for base in bases if base is not None}


def _conversion(field: Field, delivered: DType) -> Callable[[Array], Array] | None:
    """Return the casts to the dtype that the user asked for, and from that to the backend's."""
    held = field.spec.working_dtype if isinstance(field.spec, CsrSpec) else field.spec.dtype
    if same_dtype(held, field.dtype) and same_dtype(field.dtype, delivered):
        return None
    if field.cast_by_default:
        return partial(cast_keeping_integers, field.title, target=delivered)
    return partial(_cast_twice, field.title, field.dtype, delivered)


def _cast_twice(title: str, asked: DType, delivered: DType, values: Array) -> Array:
    return cast(title, cast(title, values, asked, _ASKED), delivered, NARROWED)
