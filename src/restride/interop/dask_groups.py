"""Quantising and dequantising Dask arrays, a chunk at a time. Nothing is computed.

Chunks are cut between groups. But a group that takes in a whole dim may be far larger than a chunk. Its scale depends
only on its least and greatest values, so those are found first, and each chunk is quantised with the two beside it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.arrays import Array, numpy_type
from restride.arrays.tracing import untraced
from restride.dtypes import DTYPES
from restride.errors import LayoutError
from restride.interop.chunked import Storage, is_lazy
from restride.interop.dask_ops import at_multiples, cut_like, lazy_inputs
from restride.ir.passes import group_counts
from restride.layout import Layout
from restride.ops import quantize as eager
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.problem import QuantizeProblem
from restride.problem.quantizing import part_layouts
from restride.problem.schemes import Scheme
from restride.quantized import Quantized
from restride.runtime.calls import call
from restride.runtime.scalars import checked_scalar, shape_of
from restride.tensor import Tensor


@untraced
def quantize(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    if not (inputs := lazy_inputs(inputs, outputs, values)):
        return NotImplemented
    import dask.array

    (x,), (scheme, groups, to, scale_to) = inputs, options
    terms: dict[str, Any] = {name: shape_of(value) for name, value in (values or {}).items()}
    problem = QuantizeProblem(x.layout, scheme, group_shape=groups, to=to, scale_to=scale_to, **terms)
    row, groups, logical = problem.parsed_scheme, problem.group_shape, ascontiguous(x.unpack(), "f32")
    if not logical.size:
        raise LayoutError("The Dask array is empty, so nothing is gained by waiting. Compute it, and quantise that.")
    each = zip(groups, x.shape, logical.numblocks, strict=True)
    spanned = [dim for dim, (group, size, count) in enumerate(each) if group == size and count > 1 and not row.inline]
    logical = _between_groups(logical, groups, spanned)
    overall = _overall(logical, row, (values or {}).get("global_scale")) if row.has_global_scale else None
    extremes = [find(spanned, keepdims=True) for find in (logical.min, logical.max)] if spanned else []
    chunks = dask.array.map_blocks(
        functools.partial(_quantized, row.text, groups, spanned), logical, overall, *extremes,
        chunks=logical.chunks, meta=logical._meta, token="restride-quantize",
    )  # fmt: skip

    of_groups = [group_counts(cuts, (group,) * len(cuts)) for cuts, group in zip(logical.chunks, groups, strict=True)]

    def part(name: str, layout: Layout) -> Tensor:
        cuts, asked = (logical.chunks, to) if name == "values" else (of_groups, scale_to)
        found = chunks.map_blocks(_part, name, chunks=cuts, meta=np.empty((0,) * layout.ndim, numpy_type(layout.dtype)))
        return _laid_out(found[tuple(map(slice, layout.shape))], layout, is_asked=asked is not None)

    layouts = part_layouts(x.shape, dataclasses.replace(row, inline=()), groups, to, scale_to)
    parts = {name: part(name, layout) for name, layout in layouts.items() if name != "global_scale"}
    if row.inline and to is scale_to is None:
        cuts = (*of_groups[:-1], tuple([count * row.block_bytes for count in of_groups[-1]]))
        parts["data"] = Tensor(chunks.map_blocks(_part, "data", chunks=cuts, meta=np.empty((0,) * len(cuts), np.uint8)))
    return Quantized._restore(row.text, x.shape, groups, parts | {"global_scale": overall})


def _overall(logical: Any, scheme: Scheme, given: Any) -> Any:
    """The global scale, which is lazy unless it was given as a number."""
    import dask.array

    if given is None:
        finite = dask.array.where(dask.array.isfinite(logical), logical, np.float32(0))
        extremes = dask.array.stack([finite.min(), finite.max()]).rechunk(-1)
        return extremes.map_blocks(_global_scale, scheme.text, drop_axis=0, meta=np.float32(0))
    if is_lazy(given):
        return ascontiguous(given, "f32").reshape(())
    return np.float32(checked_scalar(np.asarray(given).item(), "global_scale", DTYPES["f32"], DTYPES["f32"]))


@untraced
def dequantize(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    if not (inputs := lazy_inputs([*inputs, *(values or {}).values()], outputs, None)):
        return NotImplemented
    import dask.array

    (groups, dtype), (logical, *others) = options, [each.unpack() for each in inputs]
    overall = others.pop() if values else None
    logical = _between_groups(logical, groups, [dim for dim, extent in enumerate(others[0].shape) if extent == 1])
    each = functools.partial(_dequantized, groups, dtype)
    meta = each(None, *[np.empty((0,) * logical.ndim, part.dtype) for part in (logical, *others)])  # which checks them
    others = [cut_like(part, logical, groups) for part in others]
    return dask.array.map_blocks(each, overall, logical, *others, chunks=logical.chunks, meta=meta)


def _between_groups(logical: Any, groups: Sequence[int], spanned: Sequence[int]) -> Any:
    steps = [1 if dim in spanned else group for dim, group in enumerate(groups)]
    return logical.rechunk(tuple(map(at_multiples, logical.chunks, steps)))


def _laid_out(logical: Any, layout: Layout, *, is_asked: bool) -> Tensor:
    """Rows of 4 bits that do not fill whole bytes cannot be cut into chunks, so by default they stay a byte each."""
    try:
        Storage(layout)
    except LayoutError:
        if not is_asked:
            return Tensor(logical)
    tensor: Tensor = reorder(logical, layout, dtype=layout.dtype)
    return tensor


def _global_scale(extremes: Array, scheme: str) -> Array:
    return np.asarray(eager.quantize(extremes, scheme).global_scale)


def _quantized(
    scheme: str, groups: Sequence[int], spanned: Sequence[int], chunk: Array, overall: Any, *extremes: Array
) -> dict[str, Array]:
    """The parts, with an element to a slot."""
    shape = chunk.shape
    if extremes:
        edge = [1 if dim == spanned[0] else size for dim, size in enumerate(shape)]
        chunk = np.concatenate([chunk, *[np.broadcast_to(each, edge) for each in extremes]], spanned[0])
    groups = [-1 if dim in spanned else group for dim, group in enumerate(groups)]
    q = eager.quantize(chunk, scheme, group_shape=groups, global_scale=overall)
    parts = q._parts | q._stored | {"values": q.values[tuple(map(slice, shape))]}
    return {name: part.unpack() for name, part in parts.items()}


def _part(parts: dict[str, Array], name: str) -> Array:
    return parts[name]


def _dequantized(groups: tuple[int, ...], dtype: object, overall: Any, *parts: Array) -> Any:
    values = None if overall is None else {"src_scale": overall}
    return call(eager.prepare_dequantize, (groups, dtype), parts, (), values)
