"""The `layout` and `axis` arguments: on which axis an input has its rows."""

from __future__ import annotations


def batch_axis(title: str, shape: tuple[int, ...] | None, layout: str) -> int:
    """Return the axis on which an input of `shape` has its rows."""
    if not shape:
        raise ValueError(
            f"{title} is a scalar, so it has no rows. Pass an array with at least one axis."
        )
    axis = 0 if len(shape) == 1 else layout.index("N")
    if axis >= len(shape):
        raise ValueError(
            f"{title} has shape {shape}, but layout={layout!r} puts the rows on axis {axis}. "
            "Give it that axis, or change layout."
        )
    return axis


def require_rows_first(title: str, kind: str, layout: str) -> None:
    """Refuse a layout that does not have the rows first, for a sparse or ragged input."""
    if layout[0] != "N":
        raise ValueError(
            f"{title} is {kind}, which needs N first in layout, not {layout!r}. "
            "Put its rows first, and use a layout such as 'NT'."
        )


def row_axis(title: str, kind: str, shape: tuple[int, ...], axis: int) -> int:
    """Return a view's `axis`, counted from the first."""
    count = 1 if kind == "ragged" else len(shape)
    if not -count <= axis < count:
        raise ValueError(
            f"axis={axis} is out of range for {title}, whose shape is {shape[:count]}. "
            f"Pass one from {-count} to {count - 1}."
        )
    if axis % count and kind == "sparse":
        raise ValueError(
            f"axis={axis} would make rows of the columns of {title}, which is sparse. Store its "
            "transpose as CSR."
        )
    return axis % count


def layout_for(axis: int) -> str:
    """Return a layout that has the rows on `axis`, counted from the first."""
    return "C" * axis + "N"
