"""From the rows that were read to the batches that are delivered.

In order: padding, `dense`, `dtype`, `transform`, the backend's dtypes, cutting, the backend.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ndbatch.adapters import NARROWED, Adapter, Form
from ndbatch.arrays import Column, DType, Rows, scipy_holds, unmasked
from ndbatch.batch import DataBatch, DataDesc, Schema, assemble
from ndbatch.casting import cast, same_dtype
from ndbatch.plan import Epoch, Plan, transform_rng
from ndbatch.sources import batch_axis, row_lengths, stored_bound
from ndbatch.spans.cutting import cut
from ndbatch.spans.fields import Field

Transform = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
#: The arguments of `Pipeline.deliver`.
Prepared = tuple[list[Any], Rows, Epoch, range]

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
            adapter.most_batches, *(field.source.most_batches for field in fields)
        )
        if transform is not None:
            self.most_batches = 1
        self._schema: Schema | None = None
        # The axis counts and sparseness of the transform's last output, which `_schema` is for.
        self._form: list[tuple[int, bool]] = []
        self._ragged = {
            field.name: field.source.pointers
            for field in fields
            if field.source.ragged and field.source.pointers is not None
        }
        adapter.accept_rows(plan.epoch(0).batch_sizes, plan.selection.extent()[-1])
        if self._ragged and adapter.joins_parts and not plan.buckets:
            raise ValueError(
                f"Each process would pad {next(iter(self._ragged))!r} to a length of its own, and "
                "device= joins their batches into one array. Add buckets=."
            )
        #: The descriptors, which with a transform are not known before it has run.
        self.descs: list[DataDesc] | None = None
        if transform is None:
            self._dtypes = dtypes = [adapter.dtype(field.title, field.dtype) for field in fields]
            self._axes = [field.axis for field in fields]
            self._sizes = [plan.batch_size] * len(fields)
            self._converted = [
                (place, field, dtype)
                for place, (field, dtype) in enumerate(zip(fields, dtypes, strict=True))
                if not (field.as_stored and same_dtype(dtype, field.dtype))
            ]
            shapes = [field.batch_shape(plan.batch_rows) for field in fields]
            self._schema = schema = self._accept(shapes, [field.sparse for field in fields])
            if adapter.joins_parts:
                shapes = [field.batch_shape(plan.global_size) for field in fields]
            described = zip(schema.names, shapes, dtypes, schema.layouts, strict=True)
            self.descs = [DataDesc(*desc) for desc in described]

    @property
    def idle(self) -> bool:
        """Whether a batch is its rows as they are read, after one call of the backend."""
        if self.transform is not None or self._converted or any(self._axes) or self._ragged:
            return False
        return all(self._adapter.sharing(f.dtype) and not f.sparse for f in self.fields)

    def singly(
        self, takes: list[Callable[[Rows], Column]], rows: Rows, epoch: Epoch, block: range
    ) -> Iterator[list[DataBatch]]:
        """Yield the batches of an idle pipeline, each gathered only when it is asked for.

        A large gather evicts the interpreter from the cache, and each call made between two of
        them then costs about a microsecond. So the batches are made beforehand, and filled in.
        """
        share, size = self._adapter.sharing(rows.dtype), self._plan.batch_size
        assert self._schema is not None and share is not None
        pad = epoch.end - epoch.real_rows if block.stop == epoch.batches else 0
        blanks = assemble([block] * len(takes), (self._schema, rows, {}, size, share), pad)[::-1]
        data, labels = takes[: self._schema.data_count], takes[self._schema.data_count :]
        for start in range(0, len(rows), size):
            batch, own = blanks.pop(), rows[start : start + size]
            for place, take in enumerate(data):
                batch.data[place] = share(take(own))
            for place, take in enumerate(labels):
                batch.label[place] = share(take(own))
            yield [batch]

    def prepare(
        self, rows: Rows, columns: list[Column], epoch: Epoch, block: range, widest: bool = False
    ) -> Prepared:
        """Turn each field's column into its run of batches. With a transform, `block` is one."""
        size = self._plan.batch_size
        if self.transform is None and not self._ragged:
            for place, field, dtype in self._converted:
                columns[place] = _delivered(field, dtype, columns[place])
            return list(map(cut, columns, self._axes, self._sizes)), rows, epoch, block
        pieces = []
        for place, (field, column) in enumerate(zip(self.fields, columns, strict=True)):
            convert = partial(_as_asked, field)
            if self.transform is None:
                convert = partial(_delivered, field, self._dtypes[place])
            if field.width is None:
                pieces.append(cut(convert(column), field.axis, size))
                continue
            padded = column.padded(size, [field.width] if widest else epoch.widths(block))
            as_stored = self.transform is None and not self._converted
            pieces.append(padded if as_stored else list(map(convert, padded)))
        if self.transform is not None:
            pieces = self._transformed(self.transform, pieces, len(rows), epoch, block.start)
        return pieces, rows, epoch, block

    def deliver(self, pieces: list[Any], rows: Rows, epoch: Epoch, block: range) -> list[DataBatch]:
        """Make the backend's batches. This runs on the loop's thread, whose device they follow."""
        schema = self._schema
        if schema is None or self.transform is not None:
            arrays = [piece[0] for piece in pieces]
            form = [(array.ndim, scipy.sparse.issparse(array)) for array in arrays]
            if schema is None or form != self._form:
                sparse = [sparse for _, sparse in form]
                schema = self._schema = self._accept([array.shape for array in arrays], sparse)
                self._form = form
        lengths = self._ragged and {n: row_lengths(p, rows) for n, p in self._ragged.items()}
        last = block.stop == epoch.batches
        pad = epoch.end - epoch.real_rows if last else 0
        batches = self._adapter.deliver(pieces, schema, rows, lengths, self._plan.batch_size, pad)
        if last and self._adapter.joins_parts:
            batches[-1].pad = epoch.line_filler
        if lengths and (widths := epoch.widths(block)):
            for batch, width in zip(batches, widths, strict=True):
                batch.bucket_key = width
        return batches

    def _transformed(
        self, transform: Transform, pieces: list[Any], rows: int, epoch: Epoch, batch: int
    ) -> list[Any]:
        arrays = {field.name: piece[0] for field, piece in zip(self.fields, pieces, strict=True)}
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
            source, bound = field.source, None
            if is_sparse and source.sparse and source.pointers is not None:
                bound = partial(stored_bound, source.pointers, self._plan.batch_rows)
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

    def _checked(self, field: Field, array: Any, rows: int) -> Column:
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
        found = array.shape[batch_axis(title, array.shape, self._layout)]
        if found != rows:
            raise ValueError(
                f"{title} has {found} rows, not the {rows} that it was given. A transform keeps "
                "the rows and their order; choose rows with rows=."
            )
        return cast(title, array, self._adapter.dtype(title, array.dtype), NARROWED)


def _as_asked(field: Field, column: Column) -> Column:
    if not field.sparse and not isinstance(column, np.ndarray):
        column = column.toarray()
    return cast(field.title, column, field.dtype, _ASKED)


def _delivered(field: Field, dtype: DType, column: Column) -> Column:
    return cast(field.title, _as_asked(field, column), dtype, NARROWED)
