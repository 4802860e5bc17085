"""Calls that do what the manual says, and probably not what was meant. Here are the words of their warnings."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

from restride.dtypes import DType, as_dtype
from restride.errors import Option
from restride.layout import Layout
from restride.problem import Problem, ReorderProblem

Words = tuple[object, ...]


def idle_options(problem: Problem) -> dict[str, Words]:
    """The options that change nothing in this problem, by name."""
    if not isinstance(problem, ReorderProblem):
        return {}
    dst, idle = problem.dst.dtype.stored_as_bits, dict[str, Words]()
    if problem.group_shape is not None and not problem.terms.keys() - {"beta"}:
        cause = " does nothing with no scale or zero point, and no scales are computed. Give one for each group as "
        idle["group_shape"] = Option("group_shape"), cause, Option("dst_scale"), " or ", Option("src_scale"), "."
    if problem.rounding != "even" and not dst.is_integer:
        cause = f" is for integer results, and does nothing for {dst}, which is rounded to nearest. Leave it out."
        idle["rounding"] = Option("rounding=", repr(problem.rounding)), cause
    if not problem.saturate and (dst.is_integer or dst == "f4_e2m1"):
        cause = f" is for 8-bit floats, and does nothing for {dst}, which always clamps and never wraps. Leave it out."
        idle["saturate"] = Option("saturate=False"), cause
    return idle


def misread_name(name: object, src: DType) -> Iterator[Words]:
    """NumPy's users may take `i4` for four bytes. That would go unnoticed where it narrows an integer array."""
    if isinstance(name, str) and (short := name.strip().lower()) in ("i4", "u4", "i8", "u8"):
        ours = as_dtype(name)
        if src.is_integer and src.stored_as_bits.bits > ours.bits:
            numpys = as_dtype(f"{short[0]}{8 * ours.bits}")
            yield (
                f"The type {name!r} has {ours.bits} bits here, not NumPy's {ours.bits} bytes, so these "
                f"{src.long_name} values are clamped to it. Say which is meant: {ours.long_name!r} or "
                f"{numpys.long_name!r}.",
            )


def misshapen_storage(array: Layout, layout: Layout) -> Iterator[Words]:
    """An array that is raw storage looks scrambled, unless its dims only merge or split those of the storage.

    So storage of (3, 4, 6) may be an array of (72,) or (3, 24), but not of (3, 6, 4).
    """
    if array.dtype is not layout.dtype or not array.is_contiguous or not array.size or array.ndim < 2:
        return
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (layout.storage_shape, array.shape))
    if layout.is_packed and not (layout.lowest or ours <= theirs or theirs <= ours):
        yield (
            f"With a target, out= is raw storage, and that of {layout} has the shape {layout.storage_shape}, not "
            f"{array.shape}, so the result will look scrambled. Give an array of that shape or a flat one, or leave "
            "the target out to write out= as it lies.",
        )
