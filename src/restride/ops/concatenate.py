"""Joining tensors along one dim: a reorder of each into its own part of the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from restride.arrays import read
from restride.arrays.buffer import ADDRESS, check_within
from restride.arrays.tracing import untraced
from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError
from restride.floats import holds
from restride.layout import Layout
from restride.layout.checks import checked_axis
from restride.layout.overlap import share_memory
from restride.nests.seams import placed
from restride.ops.reorder import Result, how_written
from restride.problem import PaddingProblem, ReorderProblem
from restride.problem.base import check_convertible, check_destination
from restride.problem.indexing import with_size
from restride.runtime.backends import executable_on
from restride.runtime.cache import cached
from restride.runtime.calls import call
from restride.runtime.operands import Given
from restride.runtime.prepared import Buffers, Prepared, Run, converter
from restride.runtime.values import Values


@untraced
def concatenate(
    xs: Iterable[Any], axis: int = 0, *, to: str | Layout | None = None, dtype: object = None, out: Any = None
) -> Any:
    """Join arrays or tensors of any layouts and types along one dim. A seam may fall in the middle of a block.

    The result is a row-major array of the caller's kind, or a `Tensor` if any input is one or `to` is given. `to`,
    `dtype` and `out` are those of `reorder`. By default the type is the one among the inputs' that holds all the
    others.

    >>> import numpy as np
    >>> concatenate([np.int8([[1, 2, 3]]), np.float16([[4, 5]])], 1, to="aB4b").data.tolist()
    [[[1.0, 2.0, 3.0, 4.0], [5.0, 0.0, 0.0, 0.0]]]
    """
    if not isinstance(xs, list | tuple) and (hasattr(xs, "shape") or not isinstance(xs, Iterable)):
        raise DTypeError(f"concatenate takes a list of tensors, not a {type(xs).__name__}. Write concatenate([a, b]).")
    if not (inputs := tuple(xs)):
        raise LayoutError("There is nothing to concatenate. Give at least one tensor.")
    options = axis, type(axis), to, how_written(to), dtype, type(dtype)
    return call(_prepare, options, inputs, () if out is None else (out,))


def _prepare(given: Given, axis: object, _: type, to: object, __: object, dtype: object, ___: type) -> Prepared:
    layouts = [each.layout for each in given.inputs]
    dim, first = checked_axis(axis, layouts[0].shape), layouts[0].shape
    for k, layout in enumerate(layouts):
        if len(layout.shape) != len(first) or with_size(layout.shape, dim, 0) != with_size(first, dim, 0):
            raise LayoutError(
                f"Tensor {k} has the shape {layout.shape}, and the first {first}. They may differ only in dim {dim}."
            )
    types = list(dict.fromkeys(layout.dtype.stored_as_bits for layout in layouts))
    if dtype is None and isinstance(to, Layout) and len(types) > 1:
        dtype = to.dtype
    is_chosen = dtype is not None or (given.outputs and to is None) or any(each.is_tensor for each in given.outputs)
    shape = with_size(first, dim, sum(layout.shape[dim] for layout in layouts))
    joined = Layout._strided(shape, types[0] if is_chosen else _widest(types))
    result = Result.of(given, joined, to, dtype, is_array=not any(each.is_tensor for each in given.inputs))
    for each in types:
        check_convertible(each, result.layout.dtype)
    return _Joining(given, result, dim)


def _widest(types: Sequence[DType]) -> DType:
    for wide in types:
        if all(holds(wide, each) for each in types):
            return wide
    raise DTypeError(f"The tensors hold {' and '.join(map(str, types))}, of which none holds the others. Give dtype=.")


class _Joining(Prepared):
    """All is checked before the first part is written, and an input that the output overlaps is copied."""

    def __init__(self, given: Given, result: Result, axis: int) -> None:
        dst, self._given, self._result, self._axis = result.layout, given, result, axis
        check_destination(dst)
        super().__init__(PaddingProblem(dst), given)
        self.cautions += result.cautions
        self._pads, self._parts, start = dst.is_padded and dst.padded_shape[axis] > dst.shape[axis], [], 0
        for each in given.inputs:
            self._parts.append((start, self._runs(each.layout, start)))
            start += each.layout.shape[axis]

    def _runs(self, src: Layout, start: int) -> list[Run]:
        runs, dst = list[Run](), self._result.layout
        for part, place in placed(src, dst, self._axis, start):
            problem, shifts = ReorderProblem(part, place), (place._origin - dst._origin, part._origin - src._origin)
            planned = cached(executable_on, problem, self._given.device)
            runs.append(Prepared(problem, self._given, None, planned, shifts).run)
        return runs

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        (dst, allocator, shift, _), parts = self._result, self._parts
        made = allocator.new() if allocator else None
        out, *inputs = (
            (read(made), *buffers) if allocator else ((buffers[0][ADDRESS] + shift, *buffers[0][1:]), *buffers[1:])
        )
        if not allocator:
            parts = parts.copy()
            check_within(out, *dst._extent)
            for k, each in enumerate(self._given.inputs):
                check_within(inputs[k], *each.layout._extent)
                if share_memory(dst, each.layout, inputs[k][ADDRESS] - out[ADDRESS]):
                    inputs[k] = cached(converter, each, each.layout.dtype, self._given.device)(inputs[k])
                    copy = Layout._strided(each.layout.shape, each.layout.dtype.stored_as_bytes)
                    parts[k] = parts[k][0], self._runs(copy, parts[k][0])
        for buffer, (_, runs) in zip(inputs, parts, strict=True):
            for run in runs:
                run((out, buffer), None)
        if self._pads:
            super().run((out,), None)
        return made
