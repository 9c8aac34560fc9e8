"""Floats that are stored as smaller numbers, by the CF conventions that netCDF files follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndbatch.arrays import Array, DType

_SCALING = {"scale_factor": 1, "add_offset": 0}
_MARKERS = ("_FillValue", "missing_value")
ATTRIBUTES = (*_SCALING, *_MARKERS, "_Unsigned")


@dataclass(frozen=True)
class Packing:
    """One variable's attributes. Two are equal if they unpack alike."""

    #: The names of the attributes that it has.
    names: tuple[str, ...]
    stored: DType
    unpacked: DType
    scale: float = 1
    offset: float = 0
    #: The stored values that stand for a missing one. NaN needs no entry.
    markers: tuple[Any, ...] = ()
    #: Whether signed integers are stored for unsigned ones, as netCDF 3 had to.
    unsigned: bool = False
    #: An attribute that cannot be applied, in words.
    fault: str = ""

    @classmethod
    def of(cls, attributes: Mapping[str, Any], stored: DType) -> Packing | None:
        """Return the packing of a variable with these attributes, if they describe one."""
        names = tuple(name for name in ATTRIBUTES if name in attributes)
        if not names or stored.kind not in "iuf":
            return None
        try:
            found = {name: np.ravel(attributes[name]) for name in names if name != "_Unsigned"}
            unsigned = stored.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()
        except (OSError, TypeError) as error:  # The values can be read all the same.
            return cls(names, stored, stored, fault=f"an attribute that cannot be read ({error})")
        for name, values in found.items():
            if values.dtype.kind not in "iuf" or (name in _SCALING and len(values) != 1):
                return cls(names, stored, stored, fault=f"{name}={values.tolist()}")
        scaling = {name: found[name] for name in _SCALING if name in found}
        single = all(
            np.can_cast(t, np.float32) for t in [stored, *(v.dtype for v in scaling.values())]
        )
        listed = [value for name in _MARKERS for value in found.get(name, np.empty(0)).tolist()]
        if unsigned:  # A marker may be written either way.
            top = 2 ** (8 * stored.itemsize)
            listed = [value - top if top // 2 <= value < top else value for value in listed]
        with np.errstate(all="ignore"):
            held = [np.array(value).astype(stored).item() for value in listed]
        # A marker for floats is often written with more digits than they have.
        markers = {
            h for h, v in zip(held, listed, strict=True) if h == (h if stored.kind == "f" else v)
        }
        scale, offset = (scaling.get(n, np.array(d)).item() for n, d in _SCALING.items())
        floats = np.dtype(np.float32 if single else np.float64)
        return cls(names, stored, floats, scale, offset, tuple(sorted(markers)), unsigned)

    @property
    def effect(self) -> tuple[Any, ...]:
        """It is equal for two under which a stored number means the same."""
        return self.scale, self.offset, self.markers, self.unsigned

    def unpack(self, values: Array) -> Array:
        """Return the floats that stored values stand for."""
        values = values.astype(self.stored, copy=False)
        numbers = values.view(values.dtype.str.replace("i", "u")) if self.unsigned else values
        floats = numbers.astype(self.unpacked)
        for marker in self.markers:
            floats[values == values.dtype.type(marker)] = np.nan
        if self.scale != 1:
            floats *= self.scale
        if self.offset:
            floats += self.offset
        return floats
