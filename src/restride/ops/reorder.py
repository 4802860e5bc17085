"""Moving a tensor from one layout and type to another."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from restride.arrays.buffer import Allocator
from restride.arrays.tracing import untraced
from restride.dtypes import as_dtype
from restride.errors import DTypeError, LayoutError
from restride.layout import Layout
from restride.layout.checks import integers
from restride.problem import ReorderProblem
from restride.problem.compensation import padded_like, tables_in
from restride.problem.options import check_can_saturate, check_options_apply
from restride.problem.parameters import PARAMETERS, Rounding
from restride.runtime.calls import call
from restride.runtime.operands import Given, Operand
from restride.runtime.prepared import Prepared
from restride.runtime.scalars import number
from restride.tensor import Tensor, check_storage


@untraced
def reorder(
    x: Any,
    to: str | Layout | None = None,
    *,
    out: Any = None,
    axes: str | None = None,
    dtype: object = None,
    src_scale: Any = None,
    src_zero_point: Any = None,
    dst_scale: Any = None,
    dst_zero_point: Any = None,
    group_shape: tuple[int, ...] | None = None,
    beta: float = 0,
    fill: Any = None,
    saturate: bool | None = None,
    rounding: Rounding = "even",
    compensation: Mapping[str, Any] | None = None,
) -> Any:
    """Copy `x`, an array, a view or a `Tensor`, into another layout and type, in one pass.

    `to` is a format or a `Layout`, row-major by default, and the result is a new `Tensor` of `dtype`. `axes` names the
    dims of `x` for the format to use. Padding gets `fill`: by default zero bits, or what a vendor's format states.

    `out` is a `Tensor` or any writable view, whose type the values are converted to; together with `to`, it is raw
    storage. It is returned. Its holes are not touched, and it may overlap `x`.

        v   = src_scale * (x - src_zero_point) + beta * dst_scale * (old_out - dst_zero_point)
        out = clamp(round(v / dst_scale) + dst_zero_point)

    A scale or zero point is a number, or an array of the rank of `x` whose extents are 1, the dim, or one for each
    group of `group_shape`, where -1 is a whole dim. `rounding` ("even", "away" or "trunc") is for integers. The f8
    types clamp unless `saturate=False`. An option that would have no effect is refused.

    `compensation` has oneDNN's tables for s8 weights, "s8s8" and "zero_point", which get -128 and -1 times the sums of
    what was written. Each is an s32 array or `Tensor` of the rank of `x`, with an extent of 1 along the summed dims.

    >>> import numpy as np
    >>> image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    >>> reorder(image, "chw", axes="hwc", dtype="f16", src_scale=0.5).data[0].tolist()
    [[0.0, 1.5], [3.0, 4.5]]
    """
    values = {} if fill is None else {"fill": fill}
    if not (src_scale is src_zero_point is dst_scale is dst_zero_point is None):
        for name, value in zip(PARAMETERS, (src_scale, src_zero_point, dst_scale, dst_zero_point)):  # noqa: B905
            if value is not None:
                values[name] = value
    if number(beta, "beta"):
        values["beta"] = beta
    written = how_written(to) if type(to) is Layout else None
    groups = None if group_shape is None else integers(group_shape, "group_shape")
    saturates = None if saturate is None else bool(number(saturate, "saturate"))
    options, outputs = (to, written, axes, dtype, groups, saturates, str(rounding)), () if out is None else (out,)
    if compensation is None:
        return call(prepare, options, (x,), outputs, values)
    tables = tables_in(compensation, fill)
    result = call(prepare, (*options, *tables), (x,), (*outputs, *tables.values()), values)
    return result if out is None else out


def how_written(to: object) -> object:
    """For the cache's key: what equal layouts may differ in."""
    return to._spelling if type(to) is Layout else None


def prepare(
    given: Given,
    to: object,
    _: object,
    axes: object,
    dtype: object,
    groups: Any,
    saturate: bool | None,
    rounding: object,
    *tables: str,
) -> Prepared:
    """The option with no name is for the cache: how a `Layout` was written, which equality leaves out.

    `tables` names the last outputs.
    """
    first_table = len(given.outputs) - len(tables)
    given, further = given._replace(outputs=given.outputs[:first_table]), given.outputs[first_table:]
    (src,) = given.inputs
    layout, allocator, shift = Result.of(given, src.layout, to, dtype, axes)
    if saturate:
        check_can_saturate(layout.dtype)
    terms: dict[str, Any] = {name: shape for name, shape in given.shapes.items() if name in PARAMETERS}
    terms |= {"accumulate": given.accumulates, "group_shape": groups, "rounding": rounding}
    terms["saturate"] = saturate is not False
    terms |= {name: padded_like(each.layout, layout) for name, each in zip(tables, further, strict=True)}
    problem = ReorderProblem(src.layout, layout, **terms)
    check_options_apply(problem)
    shifts = (shift, *[0] * len(tables), 0) if shift else ()
    return Prepared(problem, given, allocator, shifts=shifts, fill=layout._fill)


class Result(NamedTuple):
    """Where a verb writes, by its `to=`, `dtype=` and `out=`."""

    layout: Layout
    allocator: Allocator | None  # unless there is an `out`
    shift: int  # bytes from the address of raw storage, which is slot 0, to the element at index 0

    @staticmethod
    def of(
        given: Given, like: Layout, to: object, dtype: object, axes: object = None, *, is_array: bool = False
    ) -> Result:
        """`like` has its shape and its default type. With no `to`, it is a plain array if `is_array`, and no
        `Tensor`."""
        src = given.inputs[0]
        out = given.outputs[0] if given.outputs else None
        layout = destination(like, to, out, axes, dtype)
        if layout.shape != like.shape:
            raise LayoutError(
                f"The {'source' if like is src.layout else 'result'} has the shape {like.shape} and the destination "
                f"{layout.shape}. A layout changes only where elements lie: transpose, reshape or broadcast one first."
            )
        if out:
            if to is not None and not out.is_tensor:
                _check_shaped_as_storage(out.layout, layout)
            return Result(layout, None, layout._origin - out.layout._origin)
        if not is_array or to is not None:
            return Result(layout, Tensor._allocator(layout, src.library), 0)
        plain = Layout._strided(like.shape, layout.dtype.stored_as_bytes)
        return Result(plain, src.library.allocator(plain.shape, plain.strides or (), layout.dtype), 0)


def _check_shaped_as_storage(array: Layout, layout: Layout) -> None:
    """Refuse raw storage that could be meant as the logical array, since its elements would look scrambled.

    The array's dims may merge or split those of the storage. So storage of (3, 4, 6) may be an array of (72,) or
    (3, 24), but not of (3, 6, 4). It may have the logical shape only if that is also the shape of the storage.
    """
    if array.dtype.bits != layout.dtype.bits or not array.is_contiguous or not array.size or array.ndim < 2:
        return
    if not layout.is_packed or layout.lowest:
        return
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (layout.storage_shape, array.shape))
    looks_logical = array.shape == layout.shape and ours != theirs and not layout.is_contiguous
    if looks_logical or not (ours <= theirs or theirs <= ours):
        raise LayoutError(
            f"With a target, out= is raw storage. The storage of {layout} has the shape {layout.storage_shape}, and "
            f"out= has {array.shape}. For storage, give out.reshape{layout.storage_shape}. To fill out= by its own "
            "indices, leave the target out."
        )


def destination(src: Layout, to: object, out: Operand | None, axes: object, dtype: object) -> Layout:
    """The layout that `reorder` writes."""
    if not isinstance(to, Layout | str | None):
        raise DTypeError(f"The target must be a format such as 'nChw16c' or a Layout, not {to!r}. A buffer is out=.")
    if not isinstance(axes, str | None):
        raise LayoutError(f"axes= gives the dims letters, as in 'hwc', and is not {axes!r}. It permutes nothing.")
    held = out and out.layout.dtype.stored_as_bits
    if to is not None and held == "u8" and not (out and out.is_tensor):
        held = None if not isinstance(to, Layout) or to.dtype != "u8" else held  # bytes are storage for any type
    wanted = held or src.dtype.stored_as_bits if dtype is None else as_dtype(dtype)
    if held not in (None, wanted):
        raise DTypeError(f"dtype= is {wanted}, but out= holds {held}. Leave dtype= out: out= converts by itself.")
    if not isinstance(to, Layout):
        layout = Layout(src.shape, to, dtype=wanted, axes=axes)
    elif axes is not None:
        raise LayoutError("axes= names dims for a format, and a Layout has no use for it. Give it to Layout() instead.")
    elif to.dtype is not wanted:
        raise DTypeError(
            f"The target {to} is not of {wanted}. To convert, say so with dtype='{to.dtype}'; "
            f"if not, give the Layout dtype='{wanted}'."
        )
    else:
        layout = to
    if out and to is not None and not out.is_tensor:
        check_storage(out.layout, layout, exact=None)
    elif out and to is not None and out.layout.rebased() != layout.rebased():
        raise LayoutError(f"The target is {layout}, but out= is a Tensor of {out.layout}. Give only one of them.")
    return out.layout if out and (to is None or out.is_tensor) else layout
