"""From a problem to a schedule."""

from __future__ import annotations

import math
import operator

from restride.arithmetic.transfer import transfer_of
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.reduce.rows import schedule_rows
from restride.cpu.plan.reorder.caches import CachePlanner
from restride.cpu.plan.reorder.tiles import TilePlanner
from restride.cpu.plan.schedule import Schedule
from restride.nests.boxes import boxes_of, padding_boxes
from restride.nests.loops import DST, SRC, Box
from restride.problem import PaddingProblem, Problem, ReorderProblem

# Below this many elements even a gather takes only microseconds, which is not worth a kernel made to measure.
_GENERIC_BELOW = 1 << 14


def schedule(problem: Problem, machine: Machine, choices: Choices, *, aligned: bool = True) -> Schedule:
    """`aligned` says whether the destination's element at index 0 starts a cache line."""
    if not isinstance(problem, (ReorderProblem, PaddingProblem)):
        return schedule_rows(problem, machine, choices, aligned=aligned)
    layouts, transfer = [*problem.signature.arrays.values()], transfer_of(problem)
    dst = layouts[DST]
    layouts += [dst] * transfer.accumulates  # as the operand "old"
    if isinstance(problem, PaddingProblem):
        slots, boxes = dst.padding_size, padding_boxes(dst, dst.shape)
        traffic = dst.dtype.nbytes(slots)
    else:
        slots, boxes, src = math.prod(dst.padded_shape), boxes_of(layouts), layouts[SRC]
        traffic = dst.dtype.nbytes(slots) + src.dtype.nbytes(min(math.prod(src.padded_shape), src.span))
    if min(transfer.dst.bits, transfer.type_of("src").bits) < 8:  # an address is a whole byte's
        halves = [layout.offset % 2 if layout.dtype.bits < 8 else 0 for layout in layouts]
        boxes = (Box(tuple(map(operator.add, box.origin, halves)), box.loops) for box in boxes)
    generic = slots < _GENERIC_BELOW if choices.generic is None else choices.generic
    caches = CachePlanner(machine, choices, traffic, aligned)
    return Schedule(tuple(TilePlanner(transfer, machine, choices, caches, generic).steps(boxes)))
