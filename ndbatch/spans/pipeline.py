"""From the rows that were read to the batches that are delivered.

In order: padding, `dense`, `dtype`, `transform`, the backend's dtypes, cutting, the backend.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.adapters import NARROWED, Adapter, Form
from ndbatch.arrays import Array, DType, Rows, Values, scipy_holds, unmasked
from ndbatch.batch import Block, DataBatch, DataDesc, Schema, assemble
from ndbatch.casting import cast, cast_values, same_dtype
from ndbatch.columns import Column, CsrSpec, Cut, RaggedSpec
from ndbatch.plan import Epoch, Plan, transform_rng
from ndbatch.sources import batch_axis
from ndbatch.spans.fields import Field

Transform = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
#: The arguments of `Pipeline.deliver`: each field's array in each batch, and which rows those are.
Prepared = tuple[list[Sequence[Values]], Rows, Epoch, range]

#: The most memory that a kept batch may pin beside its own, and so the size of a block.
PINNED_BYTES = 10**6
# Blocks are sized for average rows, and are shortened if their own are this much larger.
_OVERSIZED = 1.25
# `singly` makes this many batches beforehand.
_BLANKS = 256
_ASKED = "Ask for a wider type with dtype= or label_dtype=."


class Pipeline:
    """The steps for one iterator's fields. It holds no position, and any thread may `prepare`."""

    def __init__(
        self,
        fields: list[Field],
        layout: str,
        plan: Plan,
        transform: Transform | None,
        adapter: Adapter,
    ) -> None:
        self.fields, self.transform = fields, transform
        self._layout, self._plan, self._adapter = layout, plan, adapter
        #: The most batches in a block. A transform may turn a few bytes into many, so it gets one.
        self.most_batches = min(
            adapter.most_batches, *(field.view.source.hints.most_batches for field in fields)
        )
        if transform is not None:
            self.most_batches = 1
        self._schema: Schema | None = None
        # The axis counts and sparseness of the transform's last output, which `_schema` is for.
        self._form: list[tuple[int, bool]] = []
        self._ragged = {f.name: f.spec for f in fields if isinstance(f.spec, RaggedSpec)}
        self._uneven = [field.spec for field in fields if isinstance(field.spec, CsrSpec)]
        # With a transform, the backend's dtypes are applied to its output instead.
        dtypes = [adapter.dtype(f.title, f.dtype) if transform is None else f.dtype for f in fields]
        self._steps = [
            (field.densified, Cut(plan.batch_size, field.axis, _conversion(field, dtype)))
            for field, dtype in zip(fields, dtypes, strict=True)
        ]
        adapter.accept_rows(plan.epoch(0).batch_sizes, plan.selection.extent()[-1])
        if self._ragged and adapter.global_arrays and not plan.buckets:
            raise ValueError(
                f"Each process would pad {next(iter(self._ragged))!r} to a length of its own, and "
                "device= makes one array of their batches. Add buckets=."
            )
        #: The descriptors, which with a transform are not known before it has run.
        self.descs: list[DataDesc] | None = None
        if transform is None:
            shapes = [field.batch_shape(plan.batch_rows) for field in fields]
            self._schema = schema = self._accept(shapes, [field.sparse for field in fields])
            if adapter.global_arrays:
                shapes = [field.batch_shape(plan.global_size) for field in fields]
            described = zip(schema.names, shapes, dtypes, schema.layouts, strict=True)
            self.descs = [DataDesc(*desc) for desc in described]

    @property
    def idle(self) -> bool:
        """Whether a batch is its rows as they are read, after one call of the backend."""
        steps = any(how.convert or how.axis for _, how in self._steps)
        views = any(field.view.finish for field in self.fields)
        if self.transform is not None or steps or views or self._ragged or self._uneven:
            return False
        return all(self._adapter.zero_copy(field.dtype) for field in self.fields)

    def singly(
        self,
        takes: list[tuple[Rows, Callable[[Rows], Array]]],
        rows: Rows,
        epoch: Epoch,
        batches: range,
    ) -> Iterator[list[DataBatch]]:
        """Yield the batches of an idle pipeline, each gathered only when it is asked for.

        Each field has a number for each of `rows`, and the call that takes rows by those.

        A large gather evicts the interpreter from the cache, and each call made between two of
        them then costs about a microsecond. So the batches are made beforehand, and filled in.
        """
        schema, size = self._schema, self._plan.batch_size
        convert = self._adapter.zero_copy(rows.dtype)
        assert schema is not None and convert is not None
        data, labels = takes[: schema.data_count], takes[schema.data_count :]
        for first in range(0, len(batches), _BLANKS):
            block = batches[first : first + _BLANKS]
            its_rows = rows[first * size :][: len(block) * size]
            empty = Block([block] * len(takes), schema, its_rows, {}, size, epoch.pad_of(block))
            blanks = assemble(empty, convert)[::-1]
            for start in range(first * size, first * size + len(its_rows), size):
                batch, own = blanks.pop(), slice(start, start + size)
                for place, (numbers, take) in enumerate(data):
                    batch.data[place] = convert(take(numbers[own]))
                for place, (numbers, take) in enumerate(labels):
                    batch.label[place] = convert(take(numbers[own]))
                yield [batch]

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
        return max(1, min(most, int(_OVERSIZED * PINNED_BYTES) // max(1, largest)))

    def prepare(
        self, rows: Rows, columns: list[Column], epoch: Epoch, block: range, widest: bool
    ) -> Prepared:
        """Turn each field's column into its run of batches. With a transform, `block` is one."""
        arrays = []
        for field, column, (densify, how) in zip(self.fields, columns, self._steps, strict=True):
            if field.width is not None:
                how = Cut(*how[:3], [field.width] if widest else epoch.widths(block))
            arrays.append((column.densified() if densify else column).cut(how))
        if self.transform is not None:
            arrays = self._transformed(self.transform, arrays, len(rows), epoch, block.start)
        return arrays, rows, epoch, block

    def deliver(self, runs: list[Any], rows: Rows, epoch: Epoch, block: range) -> list[DataBatch]:
        """Make the backend's batches. This runs on the loop's thread, whose device they follow."""
        schema = self._schema
        if schema is None or self.transform is not None:
            arrays = [run[0] for run in runs]
            form = [(array.ndim, scipy.sparse.issparse(array)) for array in arrays]
            if schema is None or form != self._form:
                sparse = [sparse for _, sparse in form]
                schema = self._schema = self._accept([array.shape for array in arrays], sparse)
                self._form = form
        lengths = (
            {n: spec.lengths(rows) for n, spec in self._ragged.items()} if self._ragged else {}
        )
        size, pad = self._plan.batch_size, epoch.pad_of(block)
        batches = self._adapter.deliver(Block(runs, schema, rows, lengths, size, pad))
        if self._adapter.global_arrays and block.stop == epoch.batches:
            batches[-1].pad = epoch.line_filler
        if lengths and (widths := epoch.widths(block)):
            for batch, width in zip(batches, widths, strict=True):
                batch.bucket_key = width
        return batches

    def size_of(self, runs: list[Any]) -> int:
        """Return about how much memory a prepared block holds."""
        return sum(
            array.nbytes if hasattr(array, "nbytes") else array.data.nbytes + array.indices.nbytes
            for run in runs
            for array in run
        )

    def _transformed(
        self, transform: Transform, runs: list[Any], rows: int, epoch: Epoch, batch: int
    ) -> list[Any]:
        arrays = {field.name: run[0] for field, run in zip(self.fields, runs, strict=True)}
        rng = transform_rng(epoch.plan.seed, epoch.number, batch, epoch.plan.part)
        try:
            output = transform(arrays, rng)
        except StopIteration as error:  # It would look like the end of the epoch.
            raise RuntimeError("transform raised StopIteration") from error
        self._check_names(output)
        return [[self._checked(field, output[field.name], rows)] for field in self.fields]

    def _accept(self, shapes: list[tuple[int, ...]], sparse: list[bool]) -> Schema:
        forms = []
        for field, shape, is_sparse in zip(self.fields, shapes, sparse, strict=True):
            bound = None
            if is_sparse and isinstance(field.spec, CsrSpec):
                bound = partial(field.spec.stored_bound, self._plan.batch_rows)
            axis = batch_axis(field.title, shape, self._layout)
            forms.append(Form(field.title, shape, axis, is_sparse, bound))
        self._adapter.accept(forms)
        layout = self._layout
        return Schema(
            tuple(field.name for field in self.fields),
            tuple(layout if layout[form.axis] == "N" else "N" for form in forms),
            sum(field.role == "data" for field in self.fields),
        )

    def _check_names(self, output: object) -> None:
        names = [field.name for field in self.fields]
        if not isinstance(output, Mapping):
            raise TypeError(
                f"transform returned a {type(output).__name__}. Return a dict with keys {names}."
            )
        if output.keys() != set(names):
            raise ValueError(
                f"transform returned the keys {list(output)}. Return exactly the keys {names}."
            )

    def _checked(self, field: Field, array: Any, rows: int) -> Values:
        """Check one output of the transform, and make it fit for the backend."""
        title = f"The transform's output for {field.title}"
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
            array = (
                array.copy() if _pinned_beyond(array) > PINNED_BYTES / len(self.fields) else array
            )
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


def _conversion(field: Field, delivered: DType) -> Callable[[Array], Array] | None:
    """Return the casts to the dtype that the user asked for, and from that to the backend's."""
    held = field.spec.working_dtype if isinstance(field.spec, CsrSpec) else field.spec.dtype
    if same_dtype(held, field.dtype) and same_dtype(field.dtype, delivered):
        return None
    return partial(_cast_twice, field.title, field.dtype, delivered)


def _cast_twice(title: str, asked: DType, delivered: DType, values: Array) -> Array:
    return cast(title, cast(title, values, asked, _ASKED), delivered, NARROWED)
