"""The `data` and `label` arguments: naming each input, and opening them together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import scipy.sparse

from ndbatch.adapters import Adapter
from ndbatch.columns import CsrSpec
from ndbatch.reading.fields import Field, with_dtypes
from ndbatch.sources import batch_axis, is_scalar
from ndbatch.sources.zarr_folders import anchored
from ndbatch.views import in_open_file, open_inputs


def named(role: str, inputs: Any, default_name: str) -> dict[str, Any]:
    """Return the inputs in the `data` or the `label` argument, by name."""
    if not isinstance(default_name, str):
        raise TypeError(f"{role}_name={default_name!r} is not a string. Pass one such as {role!r}.")
    if inputs is None:
        return {}
    # HDF5 groups and scipy's DOK matrices are mappings too, but each is one input.
    if isinstance(inputs, Mapping) and not (
        hasattr(inputs, "attrs") or scipy.sparse.issparse(inputs)
    ):
        for name in inputs:
            if not isinstance(name, str):
                raise TypeError(f"{role} has the key {name!r}. Name each input with a string.")
        return dict(inputs)
    if isinstance(inputs, list | tuple):
        if not inputs:
            return {}
        one_input = is_scalar(inputs[0]) or all(isinstance(item, list | tuple) for item in inputs)
        if not one_input:
            if len(inputs) == 1:
                return {default_name: inputs[0]}
            return {f"_{place}_{default_name}": item for place, item in enumerate(inputs)}
    return {default_name: inputs}


def open_fields(
    inputs: Mapping[str, dict[str, Any]],
    layout: str,
    adapter: Adapter,
    dense: bool = False,
    dtypes: Sequence[Any] = (None, None),
) -> list[Field]:
    """Return the fields for the named inputs of "data" and of "label", each with its `dtypes`."""
    titled = [
        (f"{role} {name!r}", value) for role in inputs for name, value in inputs[role].items()
    ]
    views, fields = iter(open_inputs(titled, layout)), []
    for role, argument, dtype in zip(inputs, ("dtype", "label_dtype"), dtypes, strict=False):
        own = []
        for (name, value), view in zip(inputs[role].items(), views, strict=False):
            axis = batch_axis(f"{role} {name!r}", view.spec.shape, layout)
            sparse = isinstance(view.spec, CsrSpec) and not dense
            own.append(
                Field(
                    role,
                    name,
                    anchored(value),
                    view,
                    axis,
                    view.spec.dtype,
                    sparse,
                    None,
                    in_open_file(value),
                )
            )
        own = with_dtypes(own, argument, dtype, adapter)
        fields += sorted(own, key=lambda field: field.name) if adapter.sorts_names else own
    return fields


def reopened(fields: list[Field], layout: str) -> list[Field]:
    """Return the fields with their inputs opened anew."""
    views = open_inputs([(field.title, field.value) for field in fields], layout)
    return [replace(field, view=view) for field, view in zip(fields, views, strict=True)]
