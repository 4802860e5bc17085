"""oneDNN's compensation tables, which a reorder to s8 weights can write beside them.

A kernel that adds 128 to its s8 inputs, or whose inputs have a zero point, is off by a multiple of the sum of the
weights that meet in each output. A table holds that sum times a factor, for the kernel to add back.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from restride.errors import DTypeError, LayoutError
from restride.layout import Layout
from restride.problem.base import check_destination

TABLES = {"s8s8": -128, "zero_point": -1}  # the factor of each


def tables_in(compensation: object, fill: object) -> dict[str, Any]:
    """What a caller gave as `compensation=`, in the order of `TABLES`."""
    if not isinstance(compensation, Mapping) or not compensation.keys() <= TABLES.keys():
        given = list(compensation) if isinstance(compensation, Mapping) else f"a {type(compensation).__name__}"
        raise LayoutError(f"compensation= is a dict with the keys 's8s8' or 'zero_point', and not {given}.")
    tables = {name: compensation[name] for name in TABLES if compensation.get(name) is not None}
    if tables:
        check_no_fill(fill is not None)
    return tables


def check_no_fill(has_fill: bool) -> None:
    if has_fill:
        raise LayoutError("Compensation takes the weights' padding to be zero. Leave fill= out.")


def padded_like(table: Layout, weights: Layout) -> Layout:
    """A table may be as long as a padded dim of the weights, as oneDNN's are. The surplus is then its own padding."""
    if table.ndim != weights.ndim:
        return table
    each = zip(table.shape, weights.shape, weights.padded_shape, strict=True)
    shape = [size if extent == padded else extent for extent, size, padded in each]
    return Layout(shape, blocks=table.written_blocks, offset=table.offset, dtype=table.dtype)


def table_groups(tables: Mapping[str, Layout], shape: tuple[int, ...]) -> dict[tuple[int, ...], tuple[str, ...]]:
    """For each group of weights that is summed, the names of its tables."""
    groups = {
        name: tuple([max(1, size) if extent == 1 else 1 for extent, size in zip(table.shape, shape, strict=True)])
        for name, table in tables.items()
    }
    return {group: tuple([name for name in groups if groups[name] == group]) for group in groups.values()}


def check_table(name: str, table: Layout, weights: Layout) -> None:
    if weights.dtype != "s8":
        raise DTypeError(f"Compensation is for s8 weights, and the destination holds {weights.dtype}. Leave it out.")
    if table.dtype != "s32":
        raise DTypeError(f"The {name} table holds {table.dtype}. Give one of s32.")
    if table.ndim != weights.ndim or any(
        n not in (1, size) for n, size in zip(table.shape, weights.shape, strict=True)
    ):
        raise LayoutError(
            f"The {name} table has the shape {table.shape}, which does not fit weights of {weights.shape}. Give it "
            "their rank, with their extent along each dim that is kept and 1 along each that is summed."
        )
    check_destination(table)
