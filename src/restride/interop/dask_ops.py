"""The verbs on Dask arrays: the eager verb, mapped over chunks that are cut where it allows. Nothing is computed.

Each takes what its verb gave `call`, so its options are the arguments of that verb's `prepare`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays import Array
from restride.arrays.tracing import untraced
from restride.blocks import ceil_div
from restride.errors import LayoutError
from restride.interop.chunked import Storage, is_lazy
from restride.layout import Layout
from restride.layout.checks import integers
from restride.ops import contiguous
from restride.ops import reorder as eager
from restride.ops.pieces import check_options
from restride.ops.results import destination
from restride.ops.softmax import prepare as prepare_softmax
from restride.problem.masks import broadcast, check_matrices
from restride.problem.parameters import PARAMETERS
from restride.runtime.calls import call
from restride.runtime.scalars import as_parameter, shape_of
from restride.tensor import Tensor


def lazy_inputs(inputs: Sequence[Any], outputs: Sequence[Any], values: Any) -> list[Tensor]:
    """All of them as lazy tensors, or none if none is lazy."""
    if not any(map(is_lazy, inputs)):
        return []
    import dask.array

    if outputs or "beta" in (values or ()):
        raise LayoutError("A Dask result is lazy, so it takes no out=, beta or table. Use dask.array.store on it.")
    lazy = [x if is_lazy(x) else dask.array.from_array(_as_numpy(x)) for x in inputs]
    return [x if isinstance(x, Tensor) else Tensor(x) for x in lazy]


def _as_numpy(x: Any) -> Array:
    return arrays.as_numpy(x.unpack() if isinstance(x, Tensor) else x)[0]


@untraced
def ascontiguous(options: Any, *operands: Any) -> Any:
    if not (inputs := lazy_inputs(*operands)):
        return NotImplemented
    logical = inputs[0].unpack()
    meta = contiguous.ascontiguous(np.empty((0,) * logical.ndim, logical.dtype), options[0])  # which checks the type
    each = functools.partial(contiguous.ascontiguous, dtype=meta.dtype)
    return logical.map_blocks(each, meta=meta, token="restride-contiguous")


def reorder(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    if not (inputs := lazy_inputs(inputs, outputs, values)):
        return NotImplemented
    import dask.array

    (x,) = inputs
    to, axes, dtype, groups, saturate, rounding, _ = options
    layout = destination(x.layout, to, None, axes, dtype)
    given = values | {"rounding": rounding}
    given |= {name: value for name, value in (("saturate", saturate), ("group_shape", groups)) if value is not None}
    given |= {name: _parameter(given[name], name) for name in PARAMETERS if name in given}
    check_options(x.layout, layout, given)
    varying = {name: value for name, value in given.items() if name in PARAMETERS and hasattr(value, "shape")}
    fixed = {name: value for name, value in given.items() if name not in varying}
    storage, dims, logical = Storage(layout), range(layout.ndim), x.unpack()
    empty = np.empty((0,) * layout.ndim, logical.dtype)
    ungrouped: dict[str, Any] = fixed | {"group_shape": None}
    eager.reorder(empty, dtype=layout.dtype, **ungrouped)  # which checks the single numbers

    groups = fixed.get("group_shape", (1,) * layout.ndim)
    logical = _cut_for(logical, storage, groups)
    operands = [logical, dims]
    for value in varying.values():
        operands += [cut_like(dask.array.asarray(value), logical, groups), dims[: value.ndim]]
    each = functools.partial(_reordered, storage, list(varying), fixed)
    chunks = dask.array.blockwise(
        each, storage.labels, *operands, align_arrays=False,
        new_axes={label: size for label, size in zip(storage.labels, storage.shape, strict=True) if label not in dims},
        adjust_chunks={dim: tuple(storage.steps(dim, size) for size in logical.chunks[dim]) for dim in dims},
        meta=np.empty((0,) * len(storage.shape), storage.carrier), token="restride-reorder",
    )  # fmt: skip
    return Tensor(chunks, layout)


def _parameter(value: Any, name: str) -> Any:
    if arrays.is_dask(value):
        return value
    value = as_parameter(value, name)
    return _as_numpy(value) if shape_of(value) or isinstance(value, Tensor) else value


def _cut_for(logical: Any, storage: Storage, groups: Sequence[int]) -> Any:
    """At the edges of blocks and of groups. A dim with whole blocks of padding is not cut."""
    layout = storage.layout
    grains = [
        size if padded - size >= grain else math.lcm(grain, group)
        for size, padded, grain, group in zip(layout.shape, layout.padded_shape, storage.grains, groups, strict=True)
    ]
    return logical.rechunk(tuple(map(at_multiples, logical.chunks, grains)))


def cut_like(scales: Any, logical: Any, groups: Sequence[int]) -> Any:
    """So that each chunk of the tensor meets its own scales."""
    cuts = []
    for dim, extent in enumerate(scales.shape):
        step = 1 if extent == logical.shape[dim] else groups[dim]
        cuts.append((1,) if extent == 1 else tuple(ceil_div(size, step) for size in logical.chunks[dim]))
    return scales.rechunk(tuple(cuts))


def _reordered(storage: Storage, names: list[str], options: Any, chunk: Array, *values: Array) -> Any:
    layout, shape = storage.of_chunk(chunk.shape)
    scales: dict[str, Any] = dict(zip(names, values, strict=True))
    return eager.reorder(chunk, layout, dtype=layout.dtype, **options, **scales).data.reshape(shape)


def at_multiples(sizes: Sequence[int], grain: int) -> tuple[int, ...]:
    """The chunks of a dim, with each cut moved to the nearest multiple.

    >>> at_multiples((10, 10, 10, 10, 5), 16)
    (16, 16, 13)
    """
    cuts = {round(cut / grain) * grain for cut in itertools.accumulate(sizes[:-1])} if grain else set()
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < sum(sizes)), sum(sizes)]
    return tuple(stop - start for start, stop in itertools.pairwise(edges))


def _of_chunks(options: Any, values: Any, *chunks: Array) -> Any:
    return call(prepare_softmax, options, chunks, (), values)


@untraced
def softmax(options: Any, given: Any, outputs: Any, values: Any) -> Any:
    """A row is never cut, nor a causal matrix. The result is a Dask array, or for a tensor a lazy one in its layout."""
    if not (inputs := lazy_inputs(given, outputs, values)):
        return NotImplemented
    import dask.array

    (log, axis, dtype, masked, causal, is_backward), like = options, given[0]
    logical = [each.unpack() for each in inputs]
    masks = [logical.pop()] if len(logical) > 1 + is_backward else []
    first, *others = logical
    if any(other.shape != first.shape for other in others):
        raise LayoutError(f"The operands must have one shape, but they have {[each.shape for each in logical]}.")
    empties = [np.empty((0,) * first.ndim, each.dtype) for each in logical + masks]
    meta = _of_chunks((log, axis, dtype, masked, False, is_backward), values, *empties)  # which checks the options
    axes = {each % first.ndim for each in integers(axis, "axis")}
    check_matrices(causal, first.shape, tuple(sorted(axes)))
    whole = axes | {first.ndim - 2} if causal else axes
    if any(len(first.chunks[dim]) > 1 for dim in whole):
        first = first.rechunk({dim: -1 if dim in whole else "auto" for dim in range(first.ndim)})
    others = [other.rechunk(first.chunks) for other in others] + [_mask_for(first, mask) for mask in masks]
    each = functools.partial(_of_chunks, options, values)
    result = dask.array.map_blocks(each, first, *others, chunks=first.chunks, meta=meta, token="restride-softmax")
    return eager.reorder(result, like.layout.packed(meta.dtype)) if isinstance(like, Tensor) else result


def _mask_for(logits: Any, mask: Any) -> Any:
    """Cut as they are, except along the dims that it is broadcast in."""
    broadcast(Layout(mask.shape), logits.shape)  # which refuses one that does not fit
    mask = mask[(None,) * (logits.ndim - mask.ndim)]
    return mask.rechunk(
        tuple(cuts if size == sum(cuts) else -1 for size, cuts in zip(mask.shape, logits.chunks, strict=True))
    )
