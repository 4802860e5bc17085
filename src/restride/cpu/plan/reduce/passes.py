"""One pass over a tensor: a pipeline for each kind of window, and what fills an output's padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from restride.arithmetic.transfer import Transfer
from restride.blocks import ceil_div
from restride.cpu.plan.machine import LINE, Machine
from restride.cpu.plan.reduce.staging import generic_steps
from restride.cpu.plan.reduce.windows import View, WindowPlanner
from restride.cpu.plan.schedule import Call, Moving, Pipeline, Slot, Step
from restride.nests.loops import DST, Box
from restride.nests.operands import Operand
from restride.nests.windows import Shape, Window, by_whole_bytes, windows_of

Work = Callable[[WindowPlanner, dict[str, View], Shape], object]
"""Plans the calls for a window, given each operand's view of it and the shape of its groups."""


def over_windows(
    planner: Callable[[], WindowPlanner], operands: Mapping[str, Operand], extents: Shape, groups: Shape, work: Work
) -> list[Pipeline]:
    """The first operand is the tensor that is read, and windows follow one another as it lies."""
    given, pipelines = [*operands.values()], []
    moving = tuple([Moving(each.array, each.layout.dtype.bits) for each in given])
    for window in windows_of(given[0].layout.shape, extents, groups, [each.dims for each in given]):
        origin = tuple([at + each.start for at, each in zip(window.box.origin, given, strict=True)])
        boxes = [Box(origin, window.box.loops)]
        for k in (k for k, each in enumerate(moving) if each.bits < 8):
            boxes = [part for box in boxes for part in by_whole_bytes(box, k)]
        for origin, loops in boxes:
            outer = sorted([loop for loop in loops if loop.size > 1], key=lambda o: abs(o.strides[0]) or math.inf)
            placed, calls = window._replace(box=Box(origin, tuple(outer))), planner()
            views = {name: _view(each, k, placed) for k, (name, each) in enumerate(operands.items())}
            work(calls, views, tuple(map(min, groups, window.shape)))
            pipelines.append(Pipeline(*placed.box, moving, tuple(calls.calls), calls.buffer_bytes))
    return pipelines


def _view(operand: Operand, k: int, window: Window) -> View:
    (origin, outer), (_, layout, groups, _) = window.box, operand
    starts = [start // group for start, group in zip(window.starts, groups, strict=True)]
    steps = [each * layout.dtype.bits for each in (origin[k], *[loop.strides[k] for loop in outer])]
    return View(
        Slot(k),
        layout.dtype,
        tuple(map(ceil_div, window.shape, groups)),
        list(zip(layout.dim_blocks, starts, strict=True)),
        half=steps[0] % 8 // 4,
        onward=steps[1] // 8 if outer else 0,
        is_aligned=operand.array == DST and not any(step % (8 * LINE) for step in steps),
    )


def filling(machine: Machine, operand: Operand, boxes: Iterable[Box], bits: int = 0) -> list[Pipeline]:
    """Write `bits` to every slot in some boxes of an output."""
    dtype, moved = operand.layout.dtype, [Box((origin[DST] + operand.start,), loops) for origin, loops in boxes]
    return alone(generic_steps(machine, Transfer.filling(dtype, bits), moved), [operand.array])


def alone(steps: Iterable[Step], arrays: Sequence[int]) -> list[Pipeline]:
    """Steps whose operands are these of the launch's arrays, and not its first ones."""
    moving, slots = tuple([Moving(array, 8) for array in arrays]), tuple(map(Slot, range(len(arrays))))
    return [Pipeline((0,) * len(arrays), (), moving, (Call(step, slots),), 0) for step in steps]
