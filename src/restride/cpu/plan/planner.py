"""From a problem to a schedule."""

from __future__ import annotations

import math

from restride.arithmetic.transfer import transfer_of
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.machine import Machine
from restride.cpu.plan.map.caches import CachePlanner
from restride.cpu.plan.map.slices import indexed_steps
from restride.cpu.plan.map.tiles import GENERIC_BELOW, TilePlanner
from restride.cpu.plan.reduce.groups import GroupPlanner
from restride.cpu.plan.reduce.rows import schedule_rows
from restride.cpu.plan.schedule import Schedule, Step
from restride.nests.boxes import boxes_of, from_whole_bytes, padding_boxes
from restride.nests.loops import DST, SRC
from restride.problem import (
    DequantizeProblem,
    IndexedProblem,
    PaddingProblem,
    Problem,
    QuantizeProblem,
    ReorderProblem,
    RowProblem,
)
from restride.problem.compensation import TABLES


def schedule(problem: Problem, machine: Machine, choices: Choices, *, aligned: bool = True) -> Schedule:
    """`aligned` says whether the destination's element at index 0 starts a cache line."""
    if isinstance(problem, RowProblem):
        return schedule_rows(problem, machine, choices, aligned=aligned)
    if isinstance(problem, QuantizeProblem):
        return GroupPlanner(problem, machine, choices, aligned).quantizing(problem)
    if isinstance(problem, DequantizeProblem):
        return GroupPlanner(problem, machine, choices, aligned).dequantizing(problem)
    if isinstance(problem, IndexedProblem):
        return Schedule(tuple(indexed_steps(problem, machine, choices, aligned)))
    moves = _moves(problem, machine, choices, aligned)
    if isinstance(problem, ReorderProblem) and problem.tables:
        return GroupPlanner(problem, machine, choices, aligned).compensating(problem, moves)
    return Schedule(tuple(moves))


def _moves(problem: ReorderProblem | PaddingProblem, machine: Machine, choices: Choices, aligned: bool) -> list[Step]:
    layouts = [layout for name, layout in problem.signature.arrays.items() if name not in TABLES]
    transfer = transfer_of(problem)
    dst = layouts[DST]
    layouts += [dst] * transfer.accumulates  # as the operand "old"
    if isinstance(problem, PaddingProblem):
        slots, boxes = dst.padding_size, padding_boxes(dst, dst.shape)
        traffic = dst.dtype.nbytes(slots)
    else:
        slots, boxes, src = math.prod(dst.padded_shape), boxes_of(layouts), layouts[SRC]
        traffic = dst.dtype.nbytes(slots) + src.dtype.nbytes(min(math.prod(src.padded_shape), src.span))
    generic = slots < GENERIC_BELOW if choices.generic is None else choices.generic
    caches = CachePlanner(machine, choices, traffic, aligned)
    return TilePlanner(transfer, machine, choices, caches, generic).steps(from_whole_bytes(boxes, layouts))
