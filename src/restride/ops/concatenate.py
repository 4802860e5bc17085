"""Joining tensors along one dim: a reorder of each into its own part of the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from restride.arrays import READERS, read_other
from restride.arrays.buffer import ADDRESS, Fields, check_within
from restride.arrays.tracing import untraced
from restride.dtypes import DType, check_same_in_numpy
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
from restride.runtime.backends import Executable, executable_on
from restride.runtime.cache import ENTRY_BYTES, cached
from restride.runtime.calls import call
from restride.runtime.operands import Given
from restride.runtime.prepared import Buffers, Converter, Prepared, Run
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
    check_same_in_numpy(dtype)
    layouts = [each.layout for each in given.inputs]
    dim, first = checked_axis(axis, layouts[0].shape), layouts[0].shape
    for k, layout in enumerate(layouts):
        if len(layout.shape) != len(first) or with_size(layout.shape, dim, 0) != with_size(first, dim, 0):
            raise LayoutError(
                f"Tensor {k} has the shape {layout.shape}, and the first {first}. They may differ only in dim {dim}."
            )
    types = list(dict.fromkeys(layout.dtype.stored_as_bits for layout in layouts))
    is_chosen = dtype is not None or (given.outputs and to is None) or any(each.is_tensor for each in given.outputs)
    shape = with_size(first, dim, sum(layout.shape[dim] for layout in layouts))
    joined = Layout._strided(shape, max(types, key=lambda each: each.bits) if is_chosen else _widest(types))
    result = Result.of(given, joined, to, dtype, is_array=not any(each.is_tensor for each in given.inputs))
    for each in types:
        check_convertible(each, result.layout.dtype)
    return _Joining(given, result, dim)


def _widest(types: Sequence[DType]) -> DType:
    for wide in types:
        if all(holds(wide, each) for each in types):
            return wide
    raise DTypeError(f"The tensors hold {' and '.join(map(str, types))}, of which none holds the others. Give dtype=.")


class _Piece(NamedTuple):
    run: Run
    there: int  # bytes from the address of the result to where it goes
    here: int  # and from that of its input to where it lies


class _Joining(Prepared):
    """All is checked before the first part is written, and an input that the output overlaps is copied."""

    def __init__(self, given: Given, result: Result, axis: int) -> None:
        dst, self._given, self._result, self._axis = result.layout, given, result, axis
        check_destination(dst)
        super().__init__(PaddingProblem(dst), given, fill=dst._fill)
        self._pads = dst.is_padded and dst.padded_shape[axis] > dst.shape[axis]
        self._planned = dict[ReorderProblem, Executable]()
        self._starts = [0, *itertools.accumulate(each.layout.shape[axis] for each in given.inputs)]
        self._parts = [self._pieces(each.layout, self._starts[k]) for k, each in enumerate(given.inputs)]
        self.nbytes += ENTRY_BYTES * sum(map(len, self._parts)) + sum(each.nbytes for each in self._planned.values())

    def _pieces(self, src: Layout, start: int) -> list[_Piece]:
        pieces, dst = list[_Piece](), self._result.layout
        for part, place in placed(src, dst, self._axis, start):
            problem = ReorderProblem(part, place)
            if problem not in self._planned:
                self._planned[problem] = executable_on(problem, self._given.device, (), round(dst.size / part.size))
            prepared = Prepared(problem, self._given, None, self._planned[problem], fill=dst._fill)
            pieces.append(_Piece(prepared.run, place._origin - dst._origin, part._origin - src._origin))
        return pieces

    def run(self, buffers: Buffers, values: Values | None) -> Any:
        (_, allocator, shift), pieces = self._result, self._parts
        made = allocator.new() if allocator else None
        if allocator:
            out, inputs = READERS.get(type(made), read_other)(made, False), buffers
        else:
            out = (buffers[0][ADDRESS] + shift, *buffers[0][1:])
            inputs, pieces = self._clear_of(out, buffers[1:])
        address, others = out[ADDRESS], out[1:]
        for buffer, own in zip(inputs, pieces, strict=True):
            for run, there, here in own:
                run(((address + there, *others), (buffer[ADDRESS] + here, *buffer[1:]) if here else buffer), None)
        if self._pads:
            super().run((out,), None)
        return made

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        reports = [each.report(origin, seconds, device) for each in [*self._planned.values()] or [self.executable]]
        strategies = ", ".join(dict.fromkeys(words[0] for words in reports))
        return [f"concatenate {len(self._parts)} into {self._result.layout}", strategies, *reports[0][1:]]

    def _clear_of(self, out: Fields, inputs: Buffers) -> tuple[Buffers, list[list[_Piece]]]:
        """The inputs, checked, with copies for those that the output overlaps; and their pieces."""
        dst, pieces = self._result.layout, self._parts
        check_within(out, *(reach := dst._extent))
        for k, each in enumerate(self._given.inputs):
            (low, end), distance = each.layout._extent, inputs[k][ADDRESS] - out[ADDRESS]
            check_within(inputs[k], low, end)
            if distance + low < reach[1] and reach[0] < distance + end and share_memory(dst, each.layout, distance):
                copy = cached(Converter, each, each.layout.dtype, self._given.device)(inputs[k])
                plain = Layout._strided(each.layout.shape, each.layout.dtype.stored_as_bytes)
                inputs = (*inputs[:k], copy, *inputs[k + 1 :])
                pieces = [*pieces[:k], self._pieces(plain, self._starts[k]), *pieces[k + 1 :]]
        return inputs, pieces
