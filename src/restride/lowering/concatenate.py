"""Lowering a concatenation: a copy of each input into its own part of the destination."""

from __future__ import annotations

from restride.ir.expr import cast
from restride.ir.passes import CALL_FILL, Operand, Pass
from restride.layout import Layout
from restride.lowering.seams import placed
from restride.problem import ConcatenateProblem


def lower_concatenate(problem: ConcatenateProblem) -> list[Pass]:
    """Return a pass for each input, or several where a seam falls inside a block."""
    (axis,) = problem.axis
    dst = Operand.of(0, problem.dst)
    passes = []
    start = 0
    for array, layout in enumerate(problem.srcs, 1):
        src = Operand.of(array, layout)
        value = cast(src.load("src"), problem.dst.dtype)
        for src_part, dst_part in _parts(src, dst, axis, start):
            operands = {"dst": dst_part, "src": src_part}
            passes.append(Pass(src_part.layout.shape, operands, {"dst": value}, fills={"dst": CALL_FILL}))
        start += layout.shape[axis]
    if problem.dst.padded_shape[axis] > problem.dst.shape[axis]:  # No part has the padding along the axis.
        passes.append(Pass(problem.dst.shape, {"dst": dst}, {}, fills={"dst": CALL_FILL}))
    return passes


def _parts(src: Operand, dst: Operand, axis: int, start: int) -> list[tuple[Operand, Operand]]:
    """Return pairs of views, of an input and of where it goes. Between strided layouts there is always one."""
    strides = dst.layout.strides
    if strides is not None and src.layout.strides is not None:
        view = Layout._strided(src.layout.shape, dst.layout.dtype, strides)
        return [(src, dst._replace(layout=view, start=dst.start + start * strides[axis]))]
    views = placed(src.layout, dst.layout, axis, start)
    return [(_part_of(src, src_view), _part_of(dst, dst_view)) for src_view, dst_view in views]


def _part_of(whole: Operand, view: Layout) -> Operand:
    return whole._replace(layout=view, start=whole.start + view.offset - whole.layout.offset)
